"""Notice a validation between two training steps."""

import collections
from collections.abc import Hashable

from torchdiet.script.step_events import StepEvent

# Fewer calls than this may be a preview, or with gradients on, the crops of one training step.
_CALLS_OF_A_LOOP = 3


class Validations:
    """Tells the calls of a model that validate from those that belong to each training step.

    A call validates if it is in eval mode or has gradients off, or if it keeps repeating with no
    backward. But a place that makes such calls in two steps in a row, as for a frozen teacher
    network, is part of training. If several places validate, the one with the most calls counts.

    Attributes:
        count: The validations at that place that have ended.
        first: The first call there, once one has ended.
        running: The first call of the validation that is going on at any place, if one is.
    """

    def __init__(self) -> None:
        self.count = self._calls = self._most_calls = 0
        self.first: StepEvent | None = None
        self.running: StepEvent | None = None
        self._since_backward = collections.Counter[Hashable]()
        self._this_step: set[Hashable] = set()
        self._last_step: set[Hashable] = set()
        self._every_step: set[Hashable] = set()

    @property
    def is_a_loop(self) -> bool:
        """Whether the validation has several batches. If not, the real one may be yet to come."""
        return self._most_calls >= _CALLS_OF_A_LOOP

    def observe(self, event: StepEvent) -> bool:
        """Take any event, and return whether it is a call that validates."""
        if event.is_training:
            self._since_backward.clear()
        if not event.has_parameters:
            return False
        self._since_backward[event.key] += 1
        if not event.is_evaluating and self._since_backward[event.key] < _CALLS_OF_A_LOOP:
            return False
        self._this_step.add(place := (event.stack, event.is_evaluating))
        if place in self._last_step or place in self._every_step:
            return False
        # A preview may come just before the validation, which is the place that repeats.
        if self.running is None or self._since_backward[event.key] > self._calls:
            is_same = self.running is not None and self.running.key == event.key
            self.running = self.running if is_same else event
            self._calls = self._since_backward[event.key]
        return True

    def end_step(self) -> bool:
        """Note the end of a training step, and return whether it had a validation before it."""
        self._every_step |= self._last_step & self._this_step
        self._last_step, self._this_step = self._this_step, set()
        ended, self.running = self.running, None
        if ended is None:
            return False
        is_usual = self.first is not None and ended.stack == self.first.stack
        if not is_usual and self._calls > self._most_calls:
            self.first, self.count, self._most_calls, is_usual = ended, 0, self._calls, True
        self.count += is_usual
        return True

    def restart(self) -> None:
        """Take all calls so far for those of one step, and forget the validations among them."""
        self._last_step, self._this_step = self._last_step | self._this_step, set()
        self.count, self._most_calls, self.first, self.running = 0, 0, None, None
