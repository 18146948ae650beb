"""Choose the event that marks a script's steps, and decide when enough has been seen."""

import collections
import contextlib
import sys
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from time import monotonic
from typing import Any, Literal, NamedTuple

import torch

from torchdiet.leaks.report.leak_report import plain_data
from torchdiet.measure.user_code import UserCode
from torchdiet.script.step_events import SIGNALS, EventHooks, Signal, StepEvent
from torchdiet.script.validations import Validations

# After watching all its steps by a less reliable signal, the detector lets the script go on in case
# a better signal appears, up to this many times as many steps. It is a round guess: a larger number
# finds a training loop that starts late, and a smaller one stops the script sooner.
_PATIENCE = 10
_SECONDS_FOR_A_LIBRARY = 30  # and at least this long, if the script may yet call a library's loop

_STEP_IS = {
    "optimizer": "one update by the optimizer",
    "backward": "one call of backward",
    "loop": "one iteration of the loop",
    "forward": "one call of the model",
    "validation": "an epoch with its validation",
}


class StopScript(BaseException):
    """Raised inside the script to end it. The script's `except Exception` does not catch it."""


@dataclass(frozen=True)
class Options:
    """What both commands take. A `device` of None stands for "auto"."""

    steps: int
    warmup: int
    signal: Signal | Literal["auto"]
    device: torch.device | None
    time_limit: float


class Outcome(NamedTuple):
    """What a command found.

    Attributes:
        has_problem: Whether it found what it looks for: a leak, or an out-of-memory error.
        has_verdict: Whether it saw enough for a report.
        text: The report.
        data: The command's own keys of the JSON.
    """

    has_problem: bool
    has_verdict: bool
    text: str
    data: dict[str, Any]


def describe_step(signal: str, event: StepEvent) -> str:
    """The sentence on what was taken to be a step."""
    return f"A step is {_STEP_IS[signal]}{f', at `{event.line}`' if event.line else ''}."


def step_data(signal: str, event: StepEvent) -> dict[str, Any]:
    """The same for JSON."""
    return {"signal": signal, "line": plain_data(event.line)}


class StepDetector:
    """Turns events into steps and validations. Each command is a subclass.

    An event qualifies as the mark of a step once it has happened twice, with a new tensor in
    between. If a more reliable event qualifies later, the steps start again with that one.

    Attributes:
        hooks: The source of the events. The caller installs it.
        mark: The event that marks a step, once one has qualified.
        n_steps: The number of steps to watch, the warm-up included.
        steps_seen: The number that have ended since `begin`.
        stopped: The outcome, once the script has been told to stop.
        timed_out: Whether the time limit was the reason.
        on_stop: Is called each time that `StopScript` is raised.
    """

    def __init__(self, user: UserCode, options: Options) -> None:
        self.user, self.options, self.n_steps = user, options, options.warmup + options.steps
        self.signals = SIGNALS if options.signal == "auto" else (options.signal,)
        self.hooks, self.validations = EventHooks(user, self._on_event), Validations()
        self.mark: StepEvent | None = None
        self.stopped: Outcome | None = None
        self.steps_seen, self.timed_out, self._watched_at = 0, False, 0.0
        self._said = ""
        self.on_stop: Callable[[], None] = lambda: None
        self._occurrences = collections.Counter[Hashable]()
        self._allocations: dict[Hashable, int] = {}  # their count when each event was last checked

    def watching(self) -> contextlib.AbstractContextManager[object]:
        """The block in which the script runs."""
        raise NotImplementedError

    def allocation_count(self) -> int:
        """The number of tensors that have been made so far."""
        raise NotImplementedError

    def begin(self) -> None:
        """Start to watch steps, as `mark` has changed."""
        raise NotImplementedError

    def end_step(self, after_validation: bool) -> None:
        """Note the end of a step. This goes on after the first `n_steps`."""
        raise NotImplementedError

    def validation_call(self, event: StepEvent) -> None:
        """Note that a validation is about to call the model."""

    def has_found_problem(self) -> bool:
        """Whether the steps so far show a problem, so that there is no need to go on."""
        return False

    def has_seen_validations(self) -> bool:
        """Whether enough validations have ended."""
        raise NotImplementedError

    def outcome(self, error: BaseException | None, is_stopping: bool) -> Outcome:
        """The result, when the script is about to be stopped, has ended, or has raised `error`."""
        raise NotImplementedError

    def has_trained(self) -> bool:
        """Whether all the training steps that were asked for have been watched."""
        return self.mark is not None and self.mark.is_training and self.steps_seen >= self.n_steps

    def _on_event(self, event: StepEvent) -> None:
        if self.stopped is None:
            self._follow(event)
            if self._has_seen_enough():
                self.stopped = self.outcome(None, is_stopping=True)
        # It is raised again if the script caught it with a bare `except:`, but not in a `finally`.
        if self.stopped is not None and not isinstance(sys.exception(), StopScript):
            self.on_stop()
            raise StopScript

    def _follow(self, event: StepEvent) -> None:
        validates = self.validations.observe(event)
        if (mark := self.mark) is not None and event.key == mark.key:
            self.steps_seen += 1
            self.end_step(self.validations.end_step() and mark.is_training)
            if self.steps_seen == self.n_steps:
                self._watched_at = monotonic()
        elif event.signal in self.signals and self._is_better(event) and self._qualifies(event):
            self.mark, self.steps_seen = event, 0
            self.validations.restart()
            if event.is_training:
                self.hooks.ignore_loops()
            self.begin()
        elif validates and mark is not None and mark.is_training:
            self.validation_call(event)

    def _qualifies(self, event: StepEvent) -> bool:
        self._occurrences[event.key] += 1
        if self._occurrences[event.key].bit_count() > 1:  # counting is slow, and loops can be long
            return False
        now = self.allocation_count()
        before, self._allocations[event.key] = self._allocations.get(event.key), now
        return before is not None and before < now

    def _is_better(self, event: StepEvent) -> bool:
        if (mark := self.mark) is None:
            return True
        if event.signal == mark.signal == "loop":  # prefer an outer loop, or a later one
            return mark.key not in event.running_loops and event.running_loops != mark.running_loops
        # A loop marks the steps better than a call of the model only if the call is inside it.
        if (event.signal, mark.signal) == ("forward", "loop"):
            return mark.key not in event.running_loops
        if (event.signal, mark.signal) == ("loop", "forward"):
            return event.key in mark.running_loops
        return SIGNALS.index(event.signal) > SIGNALS.index(mark.signal)

    def _say_once(self, message: str) -> None:
        if message != self._said:
            print(f"torchdiet: {message}", file=sys.stderr)
        self._said = message

    def _has_seen_enough(self) -> bool:
        if (mark := self.mark) is None or self.steps_seen < self.n_steps:
            return False
        waited, is_best = monotonic() - self._watched_at, mark.signal == self.signals[-1]
        has_waited_for_better = is_best or self.steps_seen >= _PATIENCE * self.n_steps
        if mark.is_training:
            has_validated = self.validations.is_a_loop and self.has_seen_validations()
            if self.has_found_problem() or (has_waited_for_better and has_validated):
                return True
            self.timed_out = has_waited_for_better and waited >= self.options.time_limit
            return self.timed_out
        # In a script that trains, a plain loop may only be loading the data, so it never stops it.
        if self.hooks.may_train and not is_best and waited > _SECONDS_FOR_A_LIBRARY:
            self._say_once(
                "still waiting for training to start, since the script mentions it. If it never "
                f"trains, pass --signal {mark.signal}"
            )
        if is_best or self.hooks.may_train:
            return is_best
        if mark.signal == "forward" and self.has_found_problem() and not mark.running_loops:
            return True
        if self.hooks.may_start_a_library and waited < _SECONDS_FOR_A_LIBRARY:
            return False
        return has_waited_for_better if mark.signal == "loop" else waited >= self.options.time_limit
