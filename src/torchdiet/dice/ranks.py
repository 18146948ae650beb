"""Adding small tensors over the processes of a distributed job."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


class AllReduce(torch.autograd.Function):
    """The sum over all ranks. Its backward is also a sum, as every rank's loss uses the total.

    With the same loss on all W ranks, each rank gets W times the gradient of its own samples.
    DistributedDataParallel then averages, which leaves exactly the gradient of one big batch.
    """

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, group: Any) -> Tensor:
        ctx.group = group
        total = tensor.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=group)
        return total

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return AllReduce.forward(ctx, gradient, ctx.group), None


def add_over_ranks(tensor: Tensor, group: Any) -> Tensor:
    """The differentiable sum over a process group, or over all ranks if `group` is True.

    If `group` is False or None, or there is no distributed job, it is the tensor itself.
    """
    if group is False or group is None or not (dist.is_available() and dist.is_initialized()):
        return tensor
    return AllReduce.apply(tensor, None if group is True else group)
