"""A module that stands in for another, which needs the inside of `nn.Module`."""

from collections.abc import Callable
from typing import Any, Self

from torch import nn

from torchdiet._torch_private import require

_TABLES = ("_parameters", "_buffers", "_modules", "_non_persistent_buffers_set")
_OF_THE_MODEL = (*_TABLES, "training", *(n for n in vars(nn.Module()) if "state_dict" in n))

require(nn.Module(), *_TABLES, "_apply", "_load_from_state_dict", "_get_name")


class ModuleProxy(nn.Module):
    """Has the attributes, submodules and state of `_model`, and a `forward` of its own.

    It adds no level of names, so a checkpoint fits both. It has no tables of parts of its own, and
    reads the model's each time, because a model may replace them, as `Sequential.pop` does.
    A subclass keeps its own attributes in `vars(self)`, since any others go to the model.
    """

    _model: nn.Module

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.__setstate__({"_model": model})

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        for name in _OF_THE_MODEL:  # `nn.Module` makes these, and an older pickle holds them
            vars(self).pop(name, None)

    def __getattr__(self, name: str) -> Any:
        if name == "_model" or name.startswith("__"):  # pickle and copy ask an empty instance
            raise AttributeError(name)
        return getattr(self._model, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in vars(self) or hasattr(type(self), name) or "_model" not in vars(self):
            object.__setattr__(self, name, value)
        else:
            setattr(self._model, name, value)

    def __delattr__(self, name: str) -> None:
        if name in vars(self):
            object.__delattr__(self, name)
        else:
            delattr(self._model, name)

    # These methods go to the model, because its class may override them.

    def train(self, mode: bool = True) -> Self:
        self._model.train(mode)
        return self

    def apply(self, fn: Callable[[nn.Module], None]) -> Self:
        self._model.apply(fn)
        return self

    def _apply(self, *args: Any, **kwargs: Any) -> Self:
        for module in (self._model, *self._moved_along()):
            module._apply(*args, **kwargs)
        return self

    def _moved_along(self) -> list[nn.Module]:
        """Other modules that `.to`, `.cuda` and the like apply to."""
        return []

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self._model.state_dict(*args, **kwargs)

    def load_state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self._model.load_state_dict(*args, **kwargs)

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        self._model._load_from_state_dict(*args, **kwargs)

    def __getitem__(self, key: Any) -> Any:
        return self._model[key]  # type: ignore[index]

    def __setitem__(self, key: Any, module: nn.Module) -> None:
        self._model[key] = module  # type: ignore[operator]

    def __delitem__(self, key: Any) -> None:
        del self._model[key]  # type: ignore[operator]

    def _get_name(self) -> str:
        return self._model._get_name()

    def _replicate_for_data_parallel(self) -> Any:
        raise TypeError("DataParallel cannot copy a slabwise model; use DistributedDataParallel")
