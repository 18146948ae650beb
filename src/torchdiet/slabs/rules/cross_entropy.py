"""PyTorch's `cross_entropy` and `nll_loss`, with any of their options."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torchdiet.slabs.geometry import AXIS, Geometry
from torchdiet.slabs.nodes import Node
from torchdiet.slabs.protocols import Launches, SlabInputs, SlabSizes
from torchdiet.slabs.rules.lowering import Call, lowers, nodes_in
from torchdiet.slabs.rules.slab_sums import SlabSums, beside, is_streamed, total_of
from torchdiet.slabs.rules.slicewise import slicewise

_PASSES = 6.0
_LABEL_FLOATS = 12  # an allowance for a voxel's label, its weight and its term


class CrossEntropySums(SlabSums):
    """Sums the voxels' terms, and their weights, by which the mean divides.

    Its volumes are the logits and the target. Its operand is the classes' weights, if any.
    """

    launches = Launches(10, 6)

    def __init__(self, function: Any, logits: Node, has_labels: bool, options: Any) -> None:
        super().__init__(logits.like, logits.like.shape[logits.geometry.axis], 2, _PASSES)
        self.function, self.has_labels, self.options = function, has_labels, options

    def sums(self, inputs: SlabInputs) -> Tensor:
        # With a row for each voxel, the logits need no copy.
        x, target = (slab.movedim(1, -1).flatten(0, -2) for slab in inputs.slabs)
        x = x.to(torch.promote_types(x.dtype, torch.float32))
        weight = inputs.operands[0].to(x.dtype) if inputs.operands else None
        target = target.squeeze(1).long() if self.has_labels else target.to(x.dtype)
        terms = self.function(x, target, weight, reduction="none", **self.options)
        if not self.has_labels:
            size = terms.new_full((), len(terms), dtype=inputs.dtype)
        else:
            is_used = target != self.options["ignore_index"]
            weights = is_used if weight is None else weight[target * is_used] * is_used
            size = weights.sum(dtype=inputs.dtype)
        return torch.stack([terms.sum().to(inputs.dtype), size])

    def signature(self) -> object:
        return super().signature(), self.has_labels

    def _bytes(self, copies: int, sizes: SlabSizes) -> int:
        """The bytes of so many float32 copies of the logits, and of what each voxel needs."""
        floats = copies * self.summed.shape[1] + _LABEL_FLOATS
        return self.voxels(sizes) * floats * self.float_bytes + 2 * sizes.operands

    def saved_bytes(self, sizes: SlabSizes) -> int:
        return self._bytes(1 if self.has_labels else 4, sizes) + sizes.result

    def scratch_bytes(self, sizes: SlabSizes) -> int:
        return self._bytes(3, sizes)


@lowers(F.cross_entropy, F.nll_loss)
def _cross_entropy(call: Call, input: Node, target: Node, **options: Any) -> Node | None:
    is_legacy = options["size_average"] is not None or options["reduce"] is not None
    if is_legacy or not is_streamed(input):
        return None
    has_labels = target.like.ndim < input.like.ndim
    if options["reduction"] == "none":
        return _unreduced(call, input, target, has_labels, options)
    input = call.volume(input, call.spatial_geometry_of(input))
    passed_on = {key: options[key] for key in ("ignore_index", "label_smoothing") if key in options}
    rule = CrossEntropySums(call.function, input, has_labels, passed_on)
    op = rule.op(call, [input, beside(call, target, input)], options["weight"])
    if options["reduction"] == "sum":
        return total_of(call, op, lambda sums: sums[0])
    return total_of(call, op, lambda sums: sums[0] / sums[1].detach())


def _unreduced(
    call: Call, input: Node, target: Node, has_labels: bool, options: dict[str, Any]
) -> Node | None:
    if call.like.ndim <= AXIS:
        return None
    call.geometry = Geometry.along(input.geometry.axis - 1, call.like.ndim)
    volumes = {input: input.geometry, target: call.geometry if has_labels else input.geometry}
    arguments = (input, target), options
    rule, node = slicewise(call, call.function, arguments, volumes, nodes_in(options))
    rule.copies = True
    return node
