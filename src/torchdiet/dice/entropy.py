"""The cross-entropy of each voxel beside a Dice loss, with one gradient for both."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from torchdiet.dice.kernels.torch_.labels import shifted_chunks
from torchdiet.dice.task import Task, working_type


class VoxelCrossEntropy(torch.autograd.Function):
    """`apply(logits, labels, ignore_index)` returns the logits, and the (B, ...) cross-entropies.

    Compute the Dice loss from the logits that it returns, and use them for nothing else. Backward
    then receives the Dice loss's gradient, and adds its own to that in place, a chunk at a time. So
    no second tensor of the logits' size ever exists.
    """

    @staticmethod
    def forward(ctx: Any, logits: Tensor, labels: Tensor, ignore_index: int) -> Any:
        ctx.save_for_backward(logits, labels)
        ctx.ignore_index = ignore_index
        task = Task(labels, None, None, "softmax", ignore_index)
        terms = logits.new_empty(labels.shape, dtype=working_type(logits))
        for chunk, voxels in shifted_chunks(logits.detach(), task, terms.unsqueeze(1), n_buffers=1):
            (shifted,) = chunk.buffers
            at_label = shifted.gather(1, voxels.label)
            torch.sub(shifted.exp_().sum(1, keepdim=True).log_(), at_label, out=chunk.output)
            chunk.output.masked_fill_(voxels.ignored, 0)
        return logits, terms

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor, grad_terms: Tensor) -> tuple[Tensor, None, None]:
        logits, labels = ctx.saved_tensors
        task = Task(labels, grad_terms.unsqueeze(1), None, "softmax", ctx.ignore_index)
        minus_one = grad_terms.new_full((), -1)
        for chunk, voxels in shifted_chunks(logits.detach(), task, gradient, n_buffers=1):
            (p,) = chunk.buffers
            p.div_(p.exp_().sum(1, keepdim=True))
            p.scatter_add_(1, voxels.label, minus_one.expand_as(voxels.label))  # p - one-hot
            chunk.output.addcmul_(p.masked_fill_(voxels.ignored, 0), voxels.weight)
        return gradient, None, None


def plain_cross_entropy(logits: Tensor, labels: Tensor, ignore_index: int) -> tuple[Tensor, Tensor]:
    """The same results from PyTorch's own function, which `slabwise` computes in slabs."""
    x = logits.to(working_type(logits))
    return logits, F.cross_entropy(x, labels.long(), ignore_index=ignore_index, reduction="none")
