"""Graph breaks: computing the pending nodes, so that a call can be made at once."""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from torchdiet._torch_private.autograd_functions import saved_tensor_hooks
from torchdiet._torch_private.dispatch import plain_torch
from torchdiet.measure.layers import layer_names, running_layer
from torchdiet.slabs.graph import WholeOperation
from torchdiet.slabs.trace.deferred_call import name_of
from torchdiet.slabs.trace.fake_run import FakeRun, hidden_from_checkpoint
from torchdiet.slabs.trace.pending import PendingGraph, Segment, storage_ids
from torchdiet.slabs.trace.placeholders import NeedsValues, Placeholders


class Segments:
    """Ends each segment of one call of a model, and makes the calls that come between them.

    Args:
        on_segment: As for `trace`.
        placeholders: Given if the model is only being planned.

    Attributes:
        later_bytes: What a graph break leaves of a budget to the rest of the call.
    """

    def __init__(
        self,
        model: nn.Module,
        pending: PendingGraph,
        on_segment: Callable[[Segment], int],
        placeholders: Placeholders | None,
    ) -> None:
        self.pending, self.placeholders = pending, placeholders
        self.later_bytes = math.inf
        self._on_segment, self._names = on_segment, layer_names(model)
        self._breaks: list[WholeOperation] = []
        # The context of the call as a whole, which the model may change on the way.
        self._outer_hooks = saved_tensor_hooks()
        self._outer_inference_mode = torch.is_inference_mode_enabled()
        self._random_state = _random_state()  # as only the calls that we have seen would leave it

    def is_reseeded(self) -> bool:
        """Whether the model has seeded or rewound the generator, or another thread has used it."""
        return _random_state() != self._random_state

    @contextlib.contextmanager
    def _following_draws(self) -> Iterator[None]:
        is_reseeded = self.is_reseeded()
        yield
        if not is_reseeded:
            self._random_state = _random_state()

    def layer(self) -> str:
        """The name of the layer that is running."""
        return running_layer(self._names)

    def run(self, function: Any, arguments: tuple[Any, Any], known: FakeRun | None = None) -> Any:
        """Make a call now. `known` is as for `Placeholders.run`."""
        with self._without_inner_checkpoint(), self._following_draws():
            if self.placeholders is None:
                return function(*arguments[0], **arguments[1])
            try:
                return self.placeholders.run(function, arguments, known)
            except NeedsValues as error:
                raise ValueError(
                    f"{self.layer()} needs the values of a tensor for {name_of(function)}, so this "
                    "model cannot be planned from a meta tensor; pass a real input"
                ) from error.__cause__

    def break_before(self, name: str, changed: Sequence[Tensor] = ()) -> None:
        """Compute the pending nodes, because the call `name`, which modifies `changed`, is next."""
        self._note_break(name, self._compute_pending(changed))

    def break_and_run(
        self, name: str, function: Any, arguments: Any, changed: Sequence[Tensor] = ()
    ) -> Any:
        """Compute the pending nodes, and then make a call on activations."""
        held = self._compute_pending(changed)
        result = self.run(function, arguments)
        self.pending.resident.add_overwritten(changed)
        if self.placeholders:
            self.placeholders.without_values(changed)
        self._note_break(name, held + self.pending.resident.add_activations(result))
        return result

    def finish(self) -> None:
        """End the last segment."""
        self._end(self.pending.segment(self._breaks, later_bytes=0, changing=set()))

    def _compute_pending(self, changed: Sequence[Tensor]) -> int:
        """End the segment before a call that modifies `changed`. Returns the bytes made whole."""
        pending, held = self.pending, self.pending.held()
        if held or pending.effects:
            changing = storage_ids(changed) - pending.writes
            with contextlib.ExitStack() as stack:
                if self.placeholders:
                    stack.enter_context(self.placeholders.computing(pending.given_tensors()))
                    stack.callback(self.placeholders.without_values, held)
                self._end(pending.segment(self._breaks, self.later_bytes, changing))
        pending.clear()
        return sum(tensor.nbytes for tensor in held)

    def _end(self, segment: Segment) -> None:
        self._breaks = []
        try:
            with (
                torch.inference_mode(self._outer_inference_mode),
                self._without_inner_checkpoint(),
                self._following_draws(),
            ):
                self.pending.resident.add_saved(self._on_segment(segment))
        finally:
            segment.given.clear()  # or the traceback of a refusal would hold them

    def _note_break(self, name: str, nbytes: int) -> None:
        if nbytes:
            self._breaks.append(WholeOperation(name, self.layer(), nbytes))

    def _without_inner_checkpoint(self) -> Any:
        """Switch off a `checkpoint` inside the model, but not one around it."""
        is_inside = saved_tensor_hooks() != self._outer_hooks
        return hidden_from_checkpoint() if is_inside else contextlib.nullcontext()


def _random_state() -> bytes:
    """The state of the CPU's generator, which `manual_seed` and `fork_rng` set on any device."""
    with plain_torch():
        return torch.get_rng_state().numpy().tobytes()
