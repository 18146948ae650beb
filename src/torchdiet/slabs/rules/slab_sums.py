"""A loss whose sums over the voxels add up from slab to slab.

Such a loss becomes three nodes. A slab op computes the sums of each slab of the network's output.
A `Sum` adds those up, and a small opaque op gives the total the shape that the call returns. So the
loss is the target of a sweep, and neither the output nor its gradient need ever be whole.
"""

import dataclasses
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from torchdiet.capabilities import widest_float
from torchdiet.slabs.geometry import AXIS, Geometry
from torchdiet.slabs.nodes import Node, OpaqueOp, SlabOp
from torchdiet.slabs.protocols import Footprint, Rule, SlabInputs, SlabSizes
from torchdiet.slabs.rules.lowering import Call
from torchdiet.slabs.rules.sums import Sum
from torchdiet.slabs.rules.views import lower_view


class SlabSums(Rule):
    """The base class of the rules for losses. Its result is (1, sums, slices).

    The first slice of a slab holds the sums of the whole slab, and the others hold zeros. So the
    result depends on where the slabs begin, but its sum does not, and nothing else reads it.

    Args:
        summed: A meta tensor like the (B, C, ...) output of the network.
        length: Its number of slices.
        count: The number of sums.
        passes: The bytes that a slab reads and writes, as a multiple of its part of `summed`.
    """

    summed: Tensor

    def __init__(self, summed: Tensor, length: int, count: int, passes: float) -> None:
        self.summed, self.length, self.count = summed, length, count
        self.float_bytes = max(summed.itemsize, torch.float32.itemsize)
        self.passes = passes * self.float_bytes * summed.numel() / (8 * count * length)

    def sums(self, inputs: SlabInputs) -> Tensor:
        """The sums of one slab, in any shape."""
        raise NotImplementedError

    def compute(self, inputs: SlabInputs) -> Tensor:
        sums = self.sums(inputs).to(inputs.dtype).reshape(1, -1, 1)
        return F.pad(sums, (0, inputs.want.size - 1))

    def saves_inputs(self, sizes: SlabSizes) -> bool:
        return True

    def voxels(self, sizes: SlabSizes) -> int:
        """The voxels of a slab, over all samples."""
        return self.summed.numel() // (self.summed.shape[1] * self.length) * sizes.want.size

    def op(self, call: Call, volumes: Sequence[Node], *operands: Node | None) -> SlabOp:
        """The slab op that has this rule."""
        shape, dtype = (1, self.count, self.length), widest_float(call.device)
        like = torch.empty(shape, dtype=dtype, device="meta")
        call = dataclasses.replace(call, like=like, geometry=Geometry.of(shape))
        return call.slab_op(self, volumes, *operands)


def total_of(call: Call, op: SlabOp, finish: Callable[[Tensor], Tensor]) -> Node:
    """The node for the call's result, which `finish` makes from the total of each sum."""
    like, shape = call.like, (*op.like.shape[:AXIS], 1)
    total = call.reduced(op, Sum((AXIS,), shape), op.like.new_empty(shape))
    return OpaqueOp(
        *(like, call.requires_grad, call.layer, (total,)),
        function=lambda sums: finish(sums.flatten()).to(like.dtype, copy=True).view(like.shape),
        footprint=Footprint(backward_bytes=2 * total.nbytes),
    )


def is_streamed(output: Node) -> bool:
    """Whether a loss gains from slabs. It does not if the output is whole anyway."""
    return isinstance(output, SlabOp) and output.geometry.axis >= AXIS


def beside(call: Call, target: Node, output: Node) -> Node:
    """A target or a mask that is cut as the output is. Labels get a channel axis of 1."""
    if target.like.ndim < output.like.ndim:
        like, grad = target.like.unsqueeze(1), target.requires_grad
        whole = OpaqueOp(like, grad, call.layer, (target,), function=_with_channel, is_view=True)
        view = dataclasses.replace(call, like=like, requires_grad=grad)
        target = lower_view(view, target, _with_channel) or whole
    return call.volume(target, output.geometry)


def _with_channel(labels: Tensor) -> Tensor:
    return labels.unsqueeze(1)
