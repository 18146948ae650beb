"""Convolution: each slice of the result comes from a window of slices of the input."""

import math
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torchdiet.slabs.geometry import AXIS, Geometry, Span, channels_last, crop_or_pad
from torchdiet.slabs.nodes import Node, SlabOp
from torchdiet.slabs.protocols import Launches, Rule, SlabInputs, SlabSizes
from torchdiet.slabs.rules import cpu_convolution as cpu
from torchdiet.slabs.rules.lowering import Call, lowers_spatial
from torchdiet.slabs.rules.padding import ConstantPad
from torchdiet.slabs.rules.sliding_window import SlidingWindow


@dataclass
class Convolution(Rule):
    """The rule for `conv2d` and `conv3d`.

    Attributes:
        input_shape: The shape of the whole input, in slab order.
        shape: The shape of the whole result, in slab order.
        output_padding: Empty, except in a transposed convolution.
    """

    geometry: Geometry
    window: SlidingWindow
    groups: int
    input_shape: tuple[int, ...]
    shape: tuple[int, ...]
    output_padding: tuple[int, ...] = ()
    passes = 2.0
    launches = Launches(2, 4)
    worth_storing = True
    can_skip_forward = True  # its backward needs only its input and its weight

    def __post_init__(self) -> None:
        self.multiply_adds = self.input_shape[1] // self.groups * math.prod(self.window.kernel)

    def reach(self, want: Span) -> Span:
        return self.window.slices_under(want)

    def compute(self, inputs: SlabInputs) -> Tensor:
        weight, bias = self._weight_and_bias(inputs)
        x, have, want = inputs.slab, inputs.have, inputs.want
        parts = cpu.halves(want) if self._folds(have, x.device) else [want]
        # Only a slab at an end of the volume is padded. The others have real neighbours.
        x = cpu.fold([crop_or_pad(x, have, self.reach(part)) for part in parts])
        y = self._convolve(x, weight, bias, parts[0].size, inputs.gradient_only)
        if len(parts) == 1:
            return y
        return crop_or_pad(cpu.unfold(y), Span(want.start, parts[1].stop), want)

    def _weight_and_bias(self, inputs: SlabInputs) -> tuple[Tensor, Tensor | None]:
        weight, *bias = (operand.to(inputs.dtype) for operand in inputs.operands)
        return weight, bias[0] if bias else None

    def _folds(self, have: Span, device: torch.device) -> bool:
        return cpu.should_fold(self.input_shape, have.size, device)

    def _convolve(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, length: int, gradient_only: bool
    ) -> Tensor:
        """Convolve with no padding along the axis that is cut, giving `length` slices."""
        _, stride, padding, dilation = self.window
        extra = (0, *self.output_padding[1:]) if self.output_padding else (0,) * len(stride)
        options = stride, (0, *padding[1:]), dilation, bool(self.output_padding), extra, self.groups
        x, weight = channels_last(x), channels_last(self.geometry.to_slab_order(weight))
        if gradient_only:
            shape = (len(x), self.shape[1], length, *self.shape[AXIS + 1 :])
            return _GradientOnly.apply(x, weight, bias, shape, options)
        return channels_last(torch.convolution(x, weight, bias, *options))

    def signature(self) -> object:
        return super().signature(), self.window, self.groups, self.output_padding

    def saves_inputs(self, sizes: SlabSizes) -> bool:
        return not (sizes.copies or self._folds(sizes.have, sizes.device))

    def saved_bytes(self, sizes: SlabSizes) -> int:
        """The reordered weight, and a copy of the input if it is padded, folded or cast."""
        halo = (self.window.extent - 1) * sizes.inputs // sizes.have.size
        if self._folds(sizes.have, sizes.device):  # an odd slab is folded with one slice too many
            extra = max(2 * halo, sizes.inputs // sizes.have.size) + sizes.result // sizes.want.size
            return sizes.operands + sizes.inputs + extra
        return sizes.operands + (sizes.inputs + halo if sizes.copies else 0)

    def scratch_bytes(self, sizes: SlabSizes) -> int:
        if sizes.device.type != "cpu":  # cuDNN chooses its own algorithm, so leave room for copies
            return 2 * (sizes.inputs + sizes.result + sizes.operands)
        is_folded, matrix = self._folds(sizes.have, sizes.device), self._im2col(sizes)
        return cpu.scratch_bytes(
            sizes, self.window, self.groups, self.output_padding, is_folded, matrix
        )

    def copied_bytes(self, sizes: SlabSizes) -> int:
        folded = self.saved_bytes(sizes) if self._folds(sizes.have, sizes.device) else 0
        return folded + (self._im2col(sizes)[0] if cpu.always_unrolls(sizes) else 0)

    def _im2col(self, sizes: SlabSizes) -> tuple[int, int]:
        """The bytes of the matrix with a column for each window, and the slices that it spans."""
        column = self.input_shape[1] * math.prod(self.window.kernel)
        return sizes.result // self.shape[1] * column, sizes.want.size


class _GradientOnly(torch.autograd.Function):
    """A convolution whose values nobody needs. Forward is skipped, and backward is the usual."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Any, shape: Any, options: Any) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.options = options
        return x.new_empty(()).expand(shape)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        needed = ctx.needs_input_grad[:3]
        gradients = torch.ops.aten.convolution_backward(
            gradient, *ctx.saved_tensors, [gradient.shape[1]], *ctx.options, needed
        )
        return *(g if need else None for g, need in zip(gradients, needed, strict=True)), None, None


@lowers_spatial(F.conv2d, ndim=4)
@lowers_spatial(F.conv3d, ndim=5)
def _convolution(
    call: Call,
    input: Node,
    weight: Node,
    bias: Node | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Node:
    spatial = call.geometry.spatial
    kernel, dilation = spatial(weight.like.shape[2:]), spatial(dilation)
    if padding == "same":
        totals = [d * (k - 1) for d, k in zip(dilation, kernel, strict=True)]
        if any(total % 2 for total in totals):  # PyTorch puts the odd zero at the far end
            input = _padded_at_the_end(call, input, [total % 2 for total in totals])
        padding = tuple(total // 2 for total in totals)
    else:
        padding = spatial(0 if padding == "valid" else padding)
    window = SlidingWindow(kernel, spatial(stride), padding, dilation)
    before, after = (call.geometry.shape_of(like) for like in (input.like, call.like))
    rule = Convolution(call.geometry, window, groups, before, after)
    return call.slab_op(rule, [input], weight, bias)


def _padded_at_the_end(call: Call, input: Node, zeros: list[int]) -> Node:
    sides = call.geometry.shape_of(input.like)
    shape = (*sides[:2], *(side + n for side, n in zip(sides[2:], zeros, strict=True)))
    like = call.geometry.to_user_order(input.like.new_empty(shape))
    pad = ConstantPad(tuple((0, n) for n in (0, 0, *zeros)), 0.0)
    return SlabOp(like, input.requires_grad, call.layer, (), (input,), call.geometry, rule=pad)
