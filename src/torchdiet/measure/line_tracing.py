"""Follow the user's lines as they run, with `sys.settrace`.

A dispatch mode could find the line of each operator too. But PyTorch takes other paths under a
mode, and those need more memory. Python has room for one trace function, so its listeners share it.
"""

import contextlib
import sys
from collections.abc import Callable, Iterator
from traceback import walk_stack
from types import FrameType
from typing import Any

from torchdiet.measure.user_code import UserCode

Listener = Callable[[FrameType, str], None]  # takes a frame, and "call", "line" or "return"


class _Tracer:
    def __init__(self, user: UserCode) -> None:
        self.owns = user.owns
        self.listeners: list[Listener] = []
        self.outer = sys.gettrace()

    def on_call(self, frame: FrameType, event: str, _: object) -> Any:
        """Python calls this for every function. It asks for the lines of the user's ones only."""
        return self.on_line(frame, event, None) if self.owns(frame.f_code.co_filename) else None

    def on_line(self, frame: FrameType, event: str, _: object) -> Any:
        if event != "exception":
            for listener in self.listeners:
                listener(frame, event)
        return self.on_line


def _own_tracer() -> _Tracer | None:
    owner = getattr(sys.gettrace(), "__self__", None)
    return owner if isinstance(owner, _Tracer) else None


def is_traced_by_another() -> bool:
    """Whether a debugger or a coverage tool is following this thread."""
    return sys.gettrace() is not None and _own_tracer() is None


@contextlib.contextmanager
def untraced() -> Iterator[None]:
    """Run torchdiet's own code at full speed. Tracing slows all code, not only the user's."""
    if tracer := _own_tracer():
        sys.settrace(None)
    try:
        yield
    finally:
        if tracer:
            sys.settrace(tracer.on_call)


@contextlib.contextmanager
def following_lines(user: UserCode, listener: Listener) -> Iterator[None]:
    """Tell `listener` of the user's lines on this thread, in functions already running too."""
    tracer = _own_tracer() or _Tracer(user)
    if not tracer.listeners:
        sys.settrace(tracer.on_call)
        for frame, _ in walk_stack(sys._getframe(1)):
            if frame.f_trace is None and user.owns(frame.f_code.co_filename):
                frame.f_trace = tracer.on_line
    tracer.listeners = [*tracer.listeners, listener]  # a new list, as `on_line` may be reading it
    try:
        yield
    finally:
        tracer.listeners = [other for other in tracer.listeners if other != listener]
        if not tracer.listeners:
            sys.settrace(tracer.outer)
            for frame, _ in walk_stack(sys._getframe(1)):
                if frame.f_trace == tracer.on_line:
                    frame.f_trace = None
