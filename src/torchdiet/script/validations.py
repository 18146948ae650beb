"""Notice a validation between two training steps."""

from collections.abc import Hashable

from torchdiet.script.step_events import StepEvent


class Validations:
    """Tells the calls of a model that validate from those that belong to each training step.

    A call validates if it is in eval mode or has gradients off, or if it repeats with no backward
    in between. But a place that makes such calls in two steps in a row, as for a frozen teacher
    network, is part of training.

    Attributes:
        count: The validations that have ended.
        first: The first call of the first validation, if there has been one.
        running: The first call of the validation that is going on, if one is.
    """

    def __init__(self) -> None:
        self.count = 0
        self.first: StepEvent | None = None
        self.running: StepEvent | None = None
        self._since_backward: set[Hashable] = set()
        self._this_step: set[Hashable] = set()
        self._last_step: set[Hashable] = set()
        self._every_step: set[Hashable] = set()

    def observe(self, event: StepEvent) -> bool:
        """Take any event, and return whether it is a call that validates."""
        if event.signal != "forward":
            if event.is_training:
                self._since_backward.clear()
            return False
        place, repeats = (event.stack, event.is_evaluating), event.key in self._since_backward
        self._since_backward.add(event.key)
        if not (event.is_evaluating or repeats):
            return False
        self._this_step.add(place)
        if place in self._last_step or place in self._every_step:
            return False
        self.running, self.first = self.running or event, self.first or event
        return True

    def end_step(self) -> bool:
        """Note the end of a training step, and return whether it had a validation before it."""
        self._every_step |= self._last_step & self._this_step
        self._last_step, self._this_step = self._this_step, set()
        validated, self.running = self.running is not None, None
        self.count += validated
        return validated

    def restart(self) -> None:
        """Take all calls so far for those of one step, and forget the validations among them."""
        self._last_step, self._this_step = self._last_step | self._this_step, set()
        self.count, self.first, self.running = 0, None, None
