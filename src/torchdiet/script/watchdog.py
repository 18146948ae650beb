"""End the process if a script that was told to stop goes on, or waits for its threads."""

import multiprocessing
import os
import queue
import sys
import threading
import time
from collections.abc import Callable
from traceback import walk_stack
from types import FrameType
from typing import Any, NoReturn

from torchdiet.script.step_detector import StopScript

_SECONDS_OF_GRACE = 10  # a round guess at what a thread needs to finish its work
_MOST_CATCHES = 20  # nested handlers may each take a step or two before they let the script end
_WAITING = threading.__file__, queue.__file__, os.path.dirname(multiprocessing.__file__)


def _waits(frame: FrameType) -> bool:
    return frame.f_code.co_filename.startswith(_WAITING)


class Watchdog:
    """Create it before the script starts, on the script's thread.

    Args:
        conclude: Prints the report, unless it has already, and returns the exit code.
    """

    def __init__(self, conclude: Callable[[], int]) -> None:
        self._conclude, self._stops = conclude, 0
        self._thread, self._older = threading.get_ident(), set(threading.enumerate())
        self._script_ended = False

    def script_is_stopping(self) -> None:
        """Call this each time that `StopScript` is raised."""
        self._stops += 1
        if self._stops == 1:
            threading.Thread(target=self._watch, daemon=True).start()
        elif self._stops > _MOST_CATCHES:
            self._exit("the script goes on after it was told to stop, as under a bare `except:`")

    def script_has_ended(self) -> None:
        """From now on, only its threads and processes can keep Python from exiting."""
        self._script_ended = True

    def _watch(self) -> None:
        seconds = 0
        while seconds < _SECONDS_OF_GRACE:
            time.sleep(1)
            left: list[Any] = [*(set(threading.enumerate()) - self._older)]
            left += multiprocessing.active_children()
            if self._script_ended and all(task.daemon for task in left):
                return
            seconds = seconds + 1 if self._is_stuck() else 0
        self._exit(f"the script or a thread of it still ran {seconds} s after it was told to stop")

    def _is_stuck(self) -> bool:
        """False while a `finally` block is at work, since it may be saving a model."""
        if (top := sys._current_frames().get(self._thread)) is None:
            return False
        if self._script_ended:  # is Python waiting for threads, on its way out?
            return _waits([frame for frame, _ in walk_stack(top)][-1])
        handled = sys._current_exceptions().get(self._thread)
        error = handled[1] if isinstance(handled, tuple) else handled  # a tuple before Python 3.12
        return _waits(top) or not isinstance(error, StopScript)

    def _exit(self, reason: str) -> NoReturn:
        print(f"torchdiet: {reason}, so the process is ended", file=sys.stderr, flush=True)
        code = self._conclude()
        for child in multiprocessing.active_children():
            child.terminate()
        os._exit(code)
