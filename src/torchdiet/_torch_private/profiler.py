"""The profiler's record of each allocation."""

import contextlib
import ctypes
import functools
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.autograd.profiler import profile

from torchdiet._torch_private import private_api
from torchdiet._torch_private.profiler_marks import OUT_OF_MEMORY, ProfilerRange
from torchdiet.patching import patched_environment

with private_api():
    from torch._C._autograd import _disable_profiler, _enable_profiler, _prepare_profiler
    from torch._C._profiler import ProfilerActivity, RecordScope, _EventType

    profiler_is_running = torch._C._autograd._profiler_enabled  # any profiler, on this thread
    _enable_ranges = torch._C._autograd._enable_record_function
    _top_hooks = torch._C._autograd._top_saved_tensors_default_hooks

BACKWARD_SCOPE = "autograd::engine::evaluate_function: "  # the name of a graph node follows
_WHOLE_RUN = "torchdiet profile"


class AnotherProfiler(RuntimeError):
    """The measured code started or stopped a profiler, which discards our record."""

    def __str__(self) -> str:
        return "track_memory uses the profiler, so the code inside it cannot use torch.profiler"


class ProfilerEvent(NamedTuple):
    """An allocation (`nbytes` > 0), a free (< 0), or the start of a named range (0)."""

    time: int
    scopes: tuple[str, ...]  # the enclosing ranges and operators, outermost first
    nbytes: int = 0
    address: int = 0
    device: torch.device | None = None
    total: int = 0  # what the CUDA allocator had handed out, to all threads, after this call
    operator: tuple[str, int] | None = None  # the name and start of the outermost operator
    with_grad: bool = False  # whether that operator was called with gradients on
    node: int | None = None  # in backward, the sequence number of the node that is running


def has_saved_tensor_hooks() -> bool:
    """Whether hooks for saved tensors are set. They run inside operators."""
    return _top_hooks(True) is not None


def ignore_operators() -> None:
    """Record no more ranges on this thread."""
    _enable_ranges(False)


@contextlib.contextmanager
def profiling() -> Iterator[list[ProfilerEvent]]:
    """Record operators and the allocators' calls. The list is filled, in order, on leaving."""
    events: list[ProfilerEvent] = []
    # The profiler logs each start and stop, unless this level is set when it first starts.
    quiet_log = patched_environment(KINETO_LOG_LEVEL=os.environ.get("KINETO_LOG_LEVEL", "6"))
    with quiet_log, _quiet_allocator():
        config = profile(profile_memory=True, use_kineto=True).config()
        _prepare_profiler(config, {ProfilerActivity.CPU})
        # The ranges of `record_function` are left out, so the profiler may stop inside one.
        scopes = {RecordScope.FUNCTION, RecordScope.BACKWARD_FUNCTION}
        _enable_profiler(config, {ProfilerActivity.CPU}, scopes)  # type: ignore[call-arg]
        try:
            # The event tree keeps only those roots that are on the CPU. A GPU tensor that Python
            # frees between two operators would be a root on the GPU, so all get one parent.
            with ProfilerRange(_WHOLE_RUN):
                yield events
        finally:
            result = _disable_profiler() if profiler_is_running() else None
    if result is None:
        raise AnotherProfiler
    with private_api():
        events += sorted(_events_of(result), key=lambda event: event.time)


def _events_of(result: Any) -> Iterator[ProfilerEvent]:
    # Each of the profiler's events comes with our event for the range that it lies in.
    pending = [(root, ProfilerEvent(0, ())) for root in reversed(result.experimental_event_tree())]
    last_node = -1
    while pending:
        event, outer = pending.pop()
        time, tag = event.start_time_ns, event.tag
        if tag == _EventType.Allocation:
            call = event.extra_fields
            fields = call.alloc_size, call.ptr, call.device, call.total_allocated
            yield ProfilerEvent(time, outer.scopes, *fields, *outer[-3:])
        elif tag == _EventType.TorchOp:
            if (name := sys.intern(event.name)) != _WHOLE_RUN:
                operator, with_grad, node = outer[-3:]
                if node is None and name.startswith(BACKWARD_SCOPE):
                    # The node that sets `.grad` has no number, and takes that of the node before.
                    number = event.extra_fields.sequence_number
                    node = last_node = last_node if number < 0 else number
                elif operator is None and name.startswith("aten::"):
                    operator, with_grad = (name, time), event.extra_fields.sequence_number >= 0
                scopes = (*outer.scopes, name)
                outer = ProfilerEvent(time, scopes, 0, 0, None, 0, operator, with_grad, node)
                yield outer
            pending += [(child, outer) for child in reversed(event.children)]
        elif event.name == OUT_OF_MEMORY:
            yield outer._replace(time=time, scopes=(*outer.scopes, OUT_OF_MEMORY))


@functools.cache
def _cpp_log_level() -> ctypes.c_int:
    try:
        library = ctypes.CDLL(str(next(Path(torch.__file__).parent.glob("lib/libc10.*"))))
        return ctypes.c_int.in_dll(library, "FLAGS_caffe2_log_level")
    except (StopIteration, OSError, ValueError):  # the warning stays, and no result changes
        return ctypes.c_int()


@contextlib.contextmanager
def _quiet_allocator() -> Iterator[None]:
    """Mute C++ warnings. A profiled CPU allocator logs one when an older block is freed."""
    level = _cpp_log_level()
    previous = level.value
    level.value = max(previous, 2)  # errors only
    try:
        yield
    finally:
        level.value = previous
