"""Tracing one call of a model."""

import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from torchdiet._torch_private.pytree import map_tensors, tensors_in
from torchdiet.display.units import format_shape
from torchdiet.measure.layers import attributed_to
from torchdiet.measure.module_state import restoring_state
from torchdiet.slabs.geometry import Geometry
from torchdiet.slabs.graph import LOSS_LAYER, Graph
from torchdiet.slabs.trace.mode import TraceMode
from torchdiet.slabs.trace.pending import PendingGraph, Segment
from torchdiet.slabs.trace.placeholders import Placeholders
from torchdiet.slabs.trace.resident_bytes import ResidentBytes
from torchdiet.slabs.trace.segments import Segments

# A loss that needs values ends the network's segment before the rest of it has been seen. This many
# float32 copies of the outputs are then left for it. MONAI's DiceCELoss takes five.
_COPIES_FOR_A_LOSS = 6


class Loss(NamedTuple):
    """A loss, and what it is called with besides the model's output."""

    function: Callable[..., Any]
    target: Any
    keywords: dict[str, Any]

    def of(self, output: Any) -> Any:
        """Call it."""
        return self.function(output, self.target, **self.keywords)


def trace(
    model: nn.Module,
    inputs: Any,
    on_segment: Callable[[Segment], int],
    *,
    dry_run: bool,
    loss: Loss | None = None,
) -> Any:
    """Call the model, and return its output, or the loss of that. A dry run returns nothing.

    Args:
        inputs: The pair `(args, kwargs)`.
        on_segment: Called at each graph break, and at the end. It must compute the segment, unless
            that is the last one of a dry run. It returns the bytes that the segment saves for
            backward, besides the tensors that it delivers.
        dry_run: Whether to restore the model's state afterwards. Meta inputs are then allowed.
    """
    volume = _largest_volume(inputs)
    device = next(model.parameters(), volume).device if volume.is_meta else volume.device
    with contextlib.ExitStack() as stack:
        placeholders = stack.enter_context(contextlib.closing(Placeholders())) if dry_run else None
        if placeholders and any(tensor.is_meta for tensor in tensors_in((inputs, loss))):
            inputs, loss = map_tensors(
                lambda t: placeholders.input(t, device) if t.is_meta else t, (inputs, loss)
            )
        args, kwargs = inputs
        resident = ResidentBytes(model, (inputs, loss))
        pending = PendingGraph(resident, Geometry.of(volume.shape), device)
        segments = Segments(model, pending, on_segment, placeholders)
        if loss and isinstance(loss.function, nn.Module):
            stack.enter_context(restoring_state(loss.function, always=dry_run))
        with restoring_state(model, always=dry_run), TraceMode(segments).tracing():
            # Whatever `result` holds when the last segment ends is stored whole.
            result = model(*args, **kwargs)
            if loss:
                elements = sum(output.numel() for output in tensors_in(result))
                segments.later_bytes = (
                    _COPIES_FOR_A_LOSS * torch.float32.itemsize * max(elements, 1)
                )
                with attributed_to(LOSS_LAYER):
                    result = loss.of(result)
        if dry_run:
            result = None
    return result


def graph_of(model: nn.Module, *args: Any) -> Graph:
    """The graph of a model that has no graph break, to print or to test."""
    graphs: list[Graph] = []

    def keep(segment: Segment) -> int:
        graphs.append(segment.graph)
        return 0

    trace(model, (map_tensors(lambda t: t.to("meta"), args), {}), keep, dry_run=True)
    return graphs[-1]


def _largest_volume(inputs: Any) -> Tensor:
    tensors = tensors_in(inputs)
    if volumes := [tensor for tensor in tensors if tensor.ndim in (4, 5)]:
        return max(volumes, key=lambda tensor: (tensor.ndim, tensor.numel()))
    shapes = ", ".join(format_shape(tensor.shape) for tensor in tensors) or "no tensor"
    raise ValueError(
        f"a slabwise model takes a (B, C, D, H, W) volume or a (B, C, H, W) image, but got "
        f"{shapes}; pass it as an argument or in a list or dict, with its batch and channel axes"
    )
