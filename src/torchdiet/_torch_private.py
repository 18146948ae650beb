"""Every use of a private PyTorch API, behind functions that say what it is for.

When a PyTorch release moves one of them, `tests/test_torch_private.py` names it, and this
is the only file to mend.
"""

import contextlib
import ctypes
import functools
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._C._profiler import _EventType
from torch._ops import OpOverload
from torch._subclasses import fake_tensor
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.autograd.graph import Node
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

__all__ = [
    "NEEDS_VALUES",
    "FakeTensor",
    "FakeTensorMode",
    "OpOverload",
    "ProfilerEvent",
    "TorchDispatchMode",
    "address_of",
    "current_backward_node",
    "hollow_tensor",
    "lazy_clone",
    "map_tensors",
    "no_dispatch_modes",
    "plain_torch",
    "profiler_is_running",
    "quiet_allocator",
    "saved_tensors",
    "start_profiler",
    "stop_profiler",
    "storages_of",
    "tensors_in",
    "version_of",
    "written_tensors",
]

# What a fake tensor raises when an operation needs its values, or a shape that depends on them.
NEEDS_VALUES = (fake_tensor.DataDependentOutputException, fake_tensor.DynamicOutputShapeException)


def tensors_in(nested: Any) -> list[Tensor]:
    """The tensors in any nest of lists, tuples and dicts."""
    return [leaf for leaf in tree_leaves(nested) if isinstance(leaf, Tensor)]


def map_tensors(function: Any, nested: Any) -> Any:
    """The same nest, with `function` applied to each tensor."""
    return tree_map_only(Tensor, function, nested)


def written_tensors(op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor]:
    """The arguments that an operator call modifies in place."""
    parameters = op._schema.arguments
    given = dict(zip((p.name for p in parameters), args, strict=False)) | kwargs
    return tensors_in([given.get(p.name) for p in parameters if p.is_write])


def storages_of(tensor: Tensor) -> list[torch.UntypedStorage]:
    """The blocks of memory under a tensor: usually one, several if it is sparse."""
    if tensor.layout == torch.sparse_coo:
        return [tensor._indices().untyped_storage(), tensor._values().untyped_storage()]
    try:
        return [tensor.untyped_storage()]
    except (RuntimeError, ValueError):  # opaque layouts and lazy parameters have none
        return []


@contextlib.contextmanager
def plain_torch() -> Iterator[None]:
    """Hide our own bookkeeping from dispatch modes and from tensor subclasses."""
    with _disable_current_modes(), torch._C.DisableTorchFunction():
        yield


def no_dispatch_modes() -> contextlib.AbstractContextManager[Any]:
    """Suspend the dispatch modes that are active now."""
    return _disable_current_modes()


def address_of(storage: torch.UntypedStorage) -> int:
    """Where its data lies. `data_ptr()` would make a lazy clone take its own copy."""
    probe = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
    return torch._C._data_address(probe)  # type: ignore[attr-defined, unused-ignore]


def hollow_tensor(kind: Any, like: Tensor, device: torch.device) -> Any:
    """An instance of a tensor subclass with the shape and type of `like`, and no memory."""
    return Tensor._make_wrapper_subclass(kind, like.shape, dtype=like.dtype, device=device)


def version_of(tensor: Tensor) -> int:
    """A count that rises whenever the tensor is modified in place. Inference tensors have none."""
    return 0 if tensor.is_inference() else tensor._version


def lazy_clone(tensor: Tensor) -> Tensor:
    """A copy that shares the original's memory until either is written to."""
    return torch._lazy_clone(tensor)


def current_backward_node() -> Node | None:
    """The graph node that autograd is running on this thread, if any."""
    return torch._C._current_autograd_node()


@functools.cache
def _saved_slots(node_type: type) -> tuple[str, ...]:
    return tuple(name for name in dir(node_type) if name.startswith("_raw_saved_"))


def saved_tensors(node: Node) -> list[Tensor]:
    """What a graph node holds for backward. Unpack hooks do not run, so nothing is recomputed."""
    found = []
    for name in _saved_slots(type(node)):
        with contextlib.suppress(RuntimeError):  # backward has released this slot
            slot = getattr(node, name)
            for saved in slot if isinstance(slot, tuple) else (slot,):
                found += tensors_in(getattr(saved, "data", None))
    return found


class ProfilerEvent(NamedTuple):
    """An allocation (`nbytes` > 0), a free (< 0), or the start of a named range (0)."""

    time: int
    scopes: tuple[str, ...]  # the enclosing ranges and operators, outermost first
    nbytes: int = 0
    address: int = 0
    device: torch.device | None = None


def profiler_is_running() -> bool:
    """Whether any PyTorch profiler is recording this thread."""
    return torch._C._autograd._profiler_enabled()


@contextlib.contextmanager
def quiet_allocator() -> Iterator[None]:
    """Mute C++ log warnings. A profiled CPU allocator logs one when an older block is freed."""
    try:
        library = ctypes.CDLL(str(next(Path(torch.__file__).parent.glob("lib/libc10.*"))))
        level = ctypes.c_int.in_dll(library, "FLAGS_caffe2_log_level")
    except (StopIteration, OSError, ValueError):  # in such a build, the warning stays
        level = ctypes.c_int()
    previous = level.value
    level.value = max(previous, 2)  # errors only
    try:
        yield
    finally:
        level.value = previous


def start_profiler() -> torch.autograd.profiler.profile:
    """Record operators and the allocator's calls, on every device."""
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or it logs each start and stop
    profiler = torch.autograd.profiler.profile(profile_memory=True, use_kineto=True)
    profiler.__enter__()
    return profiler


def stop_profiler(profiler: torch.autograd.profiler.profile) -> list[ProfilerEvent]:
    """Stop recording, and return the events in the order in which they happened."""
    profiler.__exit__(None, None, None)
    assert profiler.kineto_results is not None
    events = []
    pending: list[tuple[Any, tuple[str, ...]]] = [
        (root, ()) for root in reversed(profiler.kineto_results.experimental_event_tree())
    ]
    while pending:
        event, scopes = pending.pop()
        if event.tag == _EventType.Allocation:
            call = event.extra_fields
            events.append(
                ProfilerEvent(event.start_time_ns, scopes, call.alloc_size, call.ptr, call.device)
            )
        elif event.tag == _EventType.TorchOp:
            scopes = (*scopes, event.name)
            events.append(ProfilerEvent(event.start_time_ns, scopes))
            pending += [(child, scopes) for child in reversed(event.children)]
    return sorted(events, key=lambda event: event.time)
