"""The sums under every Dice loss, computed by the loss's own kernels a slab at a time."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchdiet.dice.task import N_SUMS, Task
from torchdiet.dice.tiling import scratch_floats
from torchdiet.slabs.nodes import Node, SlabOp
from torchdiet.slabs.protocols import Launches, SlabInputs, SlabSizes
from torchdiet.slabs.rules.convolution import Convolution
from torchdiet.slabs.rules.lowering import Call, lowers
from torchdiet.slabs.rules.slab_sums import SlabSums, beside, is_streamed, total_of

_OPERATORS = torch.ops.torchdiet
_TABLE_BYTES = 2**20  # an allowance for a kernel's tiles and histograms
# Rough counts of the passes over the logits. numba's kernels keep theirs in the cache.
_PASSES_OF_NUMBA, _PASSES_OF_TORCH = 2.0, 12.0


class DiceSlabSums(SlabSums):
    """The rule for the operators `dice_sums` and `head_sums`.

    Its volumes are the logits or the head's features, the target, and any mask. Its operands are
    any table of regions, and then the head's weight and any bias.

    Args:
        task: The call's task, with nodes in place of tensors.
        n_features: The channels of the head's features, or 0 if it is given logits.
    """

    launches = Launches(40, 25)
    can_skip_forward = True  # the kernels' backward needs only their inputs

    def __init__(self, call: Call, input: Node, task: Any, backend: str, n_features: int) -> None:
        _, batch, n_classes = call.like.shape
        logits = input.like.new_empty(batch, n_classes, *input.like.shape[2:])
        length, count = logits.shape[input.geometry.axis], call.like.numel()
        self.has_labels = task.target.like.ndim < logits.ndim
        is_fast = call.device.type == "cpu"
        super().__init__(logits, length, count, _PASSES_OF_NUMBA if is_fast else _PASSES_OF_TORCH)
        self.has_regions, self.n_features = task.regions is not None, n_features
        self.options, self.backend = task[3:], backend
        self.multiply_adds = n_features * logits.numel() / (count * length)
        self.backward_work = 3 if n_features else 2  # the head's backward needs the logits again

    def sums(self, inputs: SlabInputs) -> Tensor:
        (x, target, *mask), operands = inputs.slabs, list(inputs.operands)
        regions = operands.pop(0) if self.has_regions else None
        target = target.squeeze(1) if self.has_labels else target
        task = Task(target.detach(), mask[0].detach() if mask else None, regions, *self.options)
        name, tensors = "dice_sums", [x]
        if self.n_features:
            weight, *bias = operands
            bias = bias or [weight.new_zeros(len(weight))]
            name, tensors = "head_sums", [x, weight.flatten(1), *bias]
        if inputs.gradient_only:
            zeros = x.new_zeros(N_SUMS, *self.summed.shape[:2], dtype=inputs.dtype)
            return _GradientOnly.apply(name, task, self.backend, zeros, *tensors)
        return getattr(_OPERATORS, name)(*tensors, *task, False, self.backend)

    def signature(self) -> object:
        return super().signature(), self.summed.shape, self.n_features

    def scratch_bytes(self, sizes: SlabSizes) -> int:
        n_classes, is_cpu = self.summed.shape[1], sizes.device.type == "cpu"
        floats = scratch_floats(self.voxels(sizes), n_classes, self.n_features, is_cpu)
        return floats * self.float_bytes + _TABLE_BYTES + 8 * sizes.operands + 4 * sizes.result


class _GradientOnly(torch.autograd.Function):
    """Sums whose values nobody needs. Forward is skipped, and backward is the operator's."""

    @staticmethod
    def forward(ctx: Any, name: str, task: Task, backend: str, zeros: Tensor, *inputs: Any) -> Any:
        ctx.save_for_backward(*inputs, *task[:3])
        ctx.name, ctx.options, ctx.backend = name, task[3:], backend
        return zeros.clone()

    @staticmethod
    def backward(ctx: Any, grad_sums: Tensor) -> tuple[Tensor | None, ...]:
        operator = getattr(_OPERATORS, f"{ctx.name}_backward")
        gradients = operator(*ctx.saved_tensors, *ctx.options, grad_sums.contiguous(), ctx.backend)
        return None, None, None, None, *gradients


def _op(call: Call, input: Node, head: Sequence[Node], arguments: Sequence[Any]) -> SlabOp:
    """The slab op for logits, or for features and a head's weight and bias."""
    task: Any = Task(*arguments[:-2])
    input = call.volume(input, call.spatial_geometry_of(input))
    rule = DiceSlabSums(call, input, task, arguments[-1], input.like.shape[1] if head else 0)
    others = (beside(call, node, input) for node in (task.target, task.mask) if node)
    return rule.op(call, [input, *others], task.regions, *head)


def _is_a_head(logits: SlabOp) -> bool:
    """Whether the logits come from a 1×1×1 convolution that the kernels can do themselves."""
    rule, types = logits.rule, {n.like.dtype for n in (logits, *logits.volumes, *logits.operands)}
    if type(rule) is not Convolution or types not in ({torch.float32}, {torch.float64}):
        return False
    kernel, stride, padding, _ = rule.window
    return rule.groups == 1 and max(kernel + stride) == 1 and not any(padding)


@lowers(_OPERATORS.dice_sums)
def _dice_sums(call: Call, logits: Node, *arguments: Any) -> Node | None:
    if not is_streamed(logits):
        return None
    assert isinstance(logits, SlabOp)
    op = _op(call, logits, [], arguments)
    # On a CPU, a tile of logits then never leaves the cache.
    if (
        call.device.type == "cpu"
        and _is_a_head(logits)
        and logits.requires_grad == op.requires_grad
    ):
        op.fused = _op(call, logits.volumes[0], logits.operands, arguments)
    return total_of(call, op, lambda sums: sums)


@lowers(_OPERATORS.head_sums)
def _head_sums(
    call: Call, features: Node, weight: Node, bias: Node, *arguments: Any
) -> Node | None:
    if not is_streamed(features):
        return None
    return total_of(call, _op(call, features, [weight, bias], arguments), lambda sums: sums)
