"""`find_leaks` and `watch_leaks`: does memory grow with each step, and what holds it?"""

import contextlib
import inspect
import numbers
import sys
import threading
from collections.abc import Callable, Iterator
from types import FunctionType, MethodType

from torchdiet.leaks.finder import LeakFinder
from torchdiet.leaks.report.leak_report import LeakReport, warn_if_misleading
from torchdiet.leaks.watch.history import FEWEST_STEPS
from torchdiet.measure.devices import DeviceLike, counted_device
from torchdiet.measure.user_code import UserCode, running_shell


def find_leaks(
    step: Callable[[], object], *, steps: int = 10, warmup: int = 3, device: DeviceLike = "auto"
) -> LeakReport:
    """Run a step many times, and report what accumulates, what holds it and what to change.

    It counts live tensors after each step and a garbage collection, including those that only
    autograd holds. The step really runs `warmup + steps` times, so a model in it really trains.

    Choose `steps` so that anything periodic, such as gradient accumulation or a list that you
    trim, repeats well before the end. Until then it looks like a leak.

    If the step raises an exception, the exception propagates. The report on the steps until then
    is printed with it, and is its attribute `leak_report`.

    Args:
        step: One iteration of your loop, as a function with no arguments.
        steps: Steps to watch, at least 3.
        warmup: Steps to run first, in which gradients and optimizer state may appear.
        device: Whose tensors to count. "auto" counts the host's and every accelerator's. With one
            device, such as "cpu", "cuda:1" or "mps", growth on another only gets a warning.

    Example:
        >>> history = []
        >>> report = find_leaks(lambda: history.append(torch.ones(256)), device="cpu")
        >>> report.leaking, report.bytes_per_step, report.findings[0].holder
        (True, 1024.0, 'history')
    """
    if not callable(step):
        raise TypeError(f"step is a {type(step).__name__}; pass the function itself, or a lambda")
    lazy = inspect.isgeneratorfunction, inspect.iscoroutinefunction, inspect.isasyncgenfunction
    if any(is_lazy(step) for is_lazy in lazy):
        raise TypeError(
            "step is a generator or async function, so calling it runs none of its code; "
            "pass a function that advances it, or use watch_leaks"
        )
    check_counts(steps, warmup)
    files = [sys._getframe(1).f_code.co_filename]
    if type(function := step.__func__ if type(step) is MethodType else step) is FunctionType:
        files.append(function.__code__.co_filename)

    finder = LeakFinder(counted_device(device), warmup, UserCode(*files))
    finder.step_function = step
    with _watching(finder, last_step=None, stacklevel=4) as watch:
        for _ in range(warmup + steps):
            step()
            finder.end_step()
    return watch.report


class LeakWatch:
    """The object that `with watch_leaks() as watch` gives. It marks steps and has the report."""

    def __init__(self, finder: LeakFinder, last_step: int | None) -> None:
        self._finder, self._last_step = finder, last_step
        self._report: LeakReport | None = None
        self._thread: int | None = threading.get_ident()

    def step(self) -> None:
        """Mark the end of a step. Call it once in each step, always at the same place."""
        if self._thread is None:
            raise RuntimeError("this watch has ended; call step() inside the with block")
        if self._thread != threading.get_ident():
            raise RuntimeError("call step() on the thread that entered watch_leaks")
        if self._report is None:
            self._finder.end_step()
            if self._finder.history.steps_done == self._last_step:
                self._report = self._finder.report()
                self._finder.pause()
            else:
                self._finder.search_early()

    @property
    def report(self) -> LeakReport:
        """The report on the steps so far. After the `with` block, it is the final report."""
        return self._report or self._finder.report()

    def _end(self, error: BaseException | None = None) -> LeakReport:
        self._thread = None
        self._report = self._report or self._finder.report(error)
        return self._report

    def __repr__(self) -> str:
        return repr(self._report) if self._report else "Still watching for leaks."


@contextlib.contextmanager
def _watching(finder: LeakFinder, last_step: int | None, stacklevel: int) -> Iterator[LeakWatch]:
    """Watch a block. `stacklevel` leads from here, through `contextlib`, to the user's line."""
    with finder:
        finder.begin()
        watch = LeakWatch(finder, last_step)
        try:
            yield watch
        except BaseException as error:
            _attach_report(watch, error)
            raise
        report = watch._end()
    warn_if_misleading(report, stacklevel)


def watch_leaks(
    *, steps: int | None = None, warmup: int = 3, device: DeviceLike = "auto"
) -> contextlib.AbstractContextManager[LeakWatch]:
    """`find_leaks` for a loop that is not a function: call `watch.step()` once per iteration.

    If the block raises, `watch.report` has what was found until then. So has the exception, as its
    attribute `leak_report`.

    Args:
        steps: Steps to watch after the warm-up, at least 3. The rest of the loop then runs
            unwatched. None watches every step. Each count walks every live graph, so a long run
            that leaks then gets slower and slower.
        warmup: The first steps, in which gradients and optimizer state may appear.
        device: Whose tensors to count. "auto" counts the host's and every accelerator's. With one
            device, such as "cpu", "cuda:1" or "mps", growth on another only gets a warning.

    Example:
        >>> weight, total = torch.ones(256, requires_grad=True), 0
        >>> with watch_leaks(device="cpu") as watch:
        ...     for _ in range(10):
        ...         total = total + weight.exp().sum()
        ...         watch.step()
        >>> finding = watch.report.findings[0]
        >>> finding.holder, finding.route
        ('total', 'saved for backward by ExpBackward0')
    """
    check_counts(FEWEST_STEPS if steps is None else steps, warmup)
    user = UserCode(sys._getframe(1).f_code.co_filename)
    finder = LeakFinder(counted_device(device), warmup, user)
    return _watching(finder, None if steps is None else warmup + steps, stacklevel=3)


def check_counts(steps: int, warmup: int) -> None:
    """Raise an error unless these numbers of steps can give a verdict."""
    if not all(isinstance(count, numbers.Integral) for count in (steps, warmup)):
        raise TypeError(f"steps and warmup must be integers, but got {steps!r} and {warmup!r}")
    if steps < FEWEST_STEPS or warmup < 0:
        raise ValueError(f"need steps >= 3 and warmup >= 0, but got {steps} and {warmup}")


def _attach_report(watch: LeakWatch, error: BaseException) -> None:
    """Store the report so far on an exception, and have Python print it under the message."""
    try:
        report = vars(error)["leak_report"] = watch._end(error)
        note = f"\nWhat the leak finder saw before this error:\n{report}"
    except Exception as failure:  # such as a MemoryError, which must not replace the user's error
        note = f"\nThe leak finder could not report: {failure!r}"
    BaseException.add_note(error, note)
    if running_shell() and sys.modules["IPython"].version_info < (8, 14):  # these print no notes
        print(note, file=sys.stderr)
