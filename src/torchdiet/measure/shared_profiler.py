"""The one profiler of all nested `track_memory` blocks, since profilers cannot nest.

When the profiler stops, it needs about 2 KiB for each operator, allocation and free that it has
seen. So a long block stops it several times a second, reads its events and starts it again.
"""

import contextlib
import os
import sys
import threading
import weakref
from collections.abc import Iterator
from pathlib import Path
from time import monotonic
from traceback import walk_stack
from types import CodeType, FrameType

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from torchdiet._torch_private.autograd_graph import current_backward_node
from torchdiet._torch_private.profiler import (
    ProfilerEvent,
    has_saved_tensor_hooks,
    ignore_operators,
    profiling,
)
from torchdiet.measure.allocation_origins import LineMarks
from torchdiet.measure.line_tracing import following_lines, is_traced_by_another, untraced
from torchdiet.measure.live_tensors import model_tensors, with_subclasses
from torchdiet.measure.recordings import Recording
from torchdiet.measure.user_code import UserCode

_SECONDS_BETWEEN_READS = 0.1  # a round guess; each read has a fixed cost of a few milliseconds
_LINES_OF_A_CALLBACK = 10  # a finalizer, which may run inside an operator, is shorter than this
_TORCH = str(Path(torch.__file__).parent) + os.sep
_PLAIN_PYTHON = tuple(
    os.path.join(_TORCH, *path.split("/"))
    for path in ("nn/", "optim/", "amp/", "utils/data/", "utils/_contextlib.py")
)


def _forward_codes() -> Iterator[CodeType | None]:
    """The code that each custom Function runs in the forward pass.

    From torch 2.14, `apply` is written in C++, so no frame of PyTorch's own shows that it runs.
    """
    for function in with_subclasses(torch.autograd.Function):
        for method in ("forward", "setup_context"):
            yield getattr(getattr(function, method), "__code__", None)


def _may_be_inside_an_operator() -> bool:
    """Whether PyTorch may have called the running code, as in backward or a custom Function.

    The profiler must not stop there: the operator would write its end into a freed record.
    """
    codes = [frame.f_code for frame, _ in walk_stack(sys._getframe(1))]
    return (
        current_backward_node() is not None
        or has_saved_tensor_hooks()
        or not set(codes).isdisjoint(_forward_codes())
        or any(code.co_name == "__torch_dispatch__" for code in codes)
        or any(
            code.co_filename.startswith(_TORCH) and not code.co_filename.startswith(_PLAIN_PYTHON)
            for code in codes
        )
    )


class SharedProfiler:
    """Runs the profiler while there are recordings, and hands them its events.

    Attributes:
        has_lines: False if a debugger kept the lines from being followed.
    """

    def __init__(self) -> None:
        self.recordings: list[Recording] = []
        self.watched: set[torch.device] = set()  # by the outermost run, or by any inside it
        self.owner = threading.RLock()
        self.has_lines = True
        self._profiler, self._hooks = contextlib.ExitStack(), contextlib.ExitStack()
        self._events: list[ProfilerEvent] = []
        self._marks: LineMarks | None = None
        self._thread, self._read_at = 0, 0.0
        self._lines_run = 0
        self._called_at: dict[int, int] = {}  # `_lines_run` at the start of each running frame
        self._optimizers = weakref.WeakSet[torch.optim.Optimizer]()

    def follow(self, user: UserCode, frame: FrameType) -> None:
        """Start to follow lines and optimizers, unless an outer block does. Call it when paused."""
        if self._marks is not None:
            return
        self.has_lines, self._thread = not is_traced_by_another(), threading.get_ident()
        self._marks = LineMarks(user, frame if self.has_lines else None)
        self._hooks.enter_context(register_optimizer_step_post_hook(self._on_optimizer_step))
        if self.has_lines:
            self._hooks.enter_context(following_lines(user, self._on_line))

    @contextlib.contextmanager
    def paused(self, ending: Recording | None = None) -> Iterator[None]:
        """Stop the profiler and give each recording its events. Restart it if any is left.

        The recording `ending` is removed, even if reading the events fails.
        """
        self._read_at = float("inf")  # so that no line that runs meanwhile starts another read
        try:
            if self._marks is not None:
                self._marks.end_line()
                with untraced():
                    self._profiler.close()
                    origins = self._marks.origins(self._events)
                    for recording in self.recordings:
                        recording.read(self._events, origins)
            yield
        finally:
            self.recordings = [other for other in self.recordings if other is not ending]
            self._events = self._profiler.enter_context(profiling()) if self.recordings else []
            self._read_at = monotonic()
            if not self.recordings:
                self._hooks.close()
                self._marks, self._called_at = None, {}
                self._optimizers.clear()

    def read(self, label: bool = False) -> None:
        """Bring the recordings up to date, if the profiler can stop here.

        With `label`, they also note which of their tensors are parameters or optimizer state.
        """
        is_running = self.recordings and threading.get_ident() == self._thread
        if not is_running or _may_be_inside_an_operator():
            self._read_at = monotonic()
            return
        with self.paused():
            kinds = model_tensors() if label else {}
            for recording in self.recordings:
                recording.label(kinds)

    def _on_line(self, frame: FrameType, event: str) -> None:
        self._lines_run += 1
        if event == "call":
            self._called_at[id(frame)] = self._lines_run
        elif event == "return":
            self._called_at.pop(id(frame), None)
        elif monotonic() - self._read_at > _SECONDS_BETWEEN_READS:
            called_at = self._called_at.get(id(frame), -_LINES_OF_A_CALLBACK)
            if self._lines_run - called_at >= _LINES_OF_A_CALLBACK:
                self.read()
        if self._marks is not None:
            self._marks.on_line(frame, event)

    def _on_optimizer_step(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        if torch.compiler.is_compiling() or threading.get_ident() != self._thread:
            return
        if self._marks is not None:
            self._marks.end_line(is_optimizer_step=True)
            # The model may be gone when the block ends, so look at it while it is in use.
            is_new = optimizer not in self._optimizers
            self._optimizers.add(optimizer)
            if is_new or monotonic() - self._read_at > _SECONDS_BETWEEN_READS:
                self.read(label=is_new)

    def stop_in_child(self) -> None:
        """Record nothing in a forked process, such as a data loader's worker."""
        if self._marks is not None:
            self._hooks.close()
            ignore_operators()


shared = SharedProfiler()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=shared.stop_in_child)
