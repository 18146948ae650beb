"""Which layer of a model is running."""

import contextlib
import inspect
from collections.abc import Iterator, Mapping
from contextvars import ContextVar

from torch import nn

_attributed: ContextVar[str | None] = ContextVar("attributed", default=None)


def layer_names(model: nn.Module) -> dict[int, str]:
    """The name of each submodule, by its id. The model itself goes by its class."""
    return {id(module): name or module._get_name() for name, module in model.named_modules()}


def running_layer(names: Mapping[int, str]) -> str:
    """The innermost of these modules that is being called, or ""."""
    if (layer := _attributed.get()) is not None:
        return layer
    frame = inspect.currentframe()
    while frame is not None:
        # Reading a frame's locals can prolong their lives, so only the calling frames are read.
        calling = frame.f_code is nn.Module.__call__.__code__
        if calling and (name := names.get(id(frame.f_locals["self"]))):
            return name
        frame = frame.f_back
    return ""


@contextlib.contextmanager
def attributed_to(layer: str) -> Iterator[None]:
    """Name the layer for work that is done after its call has returned."""
    token = _attributed.set(layer)
    try:
        yield
    finally:
        _attributed.reset(token)
