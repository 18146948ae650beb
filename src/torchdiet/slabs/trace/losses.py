"""The two parts of a loss that would otherwise be graph breaks, or would come too late.

A graph break stores every activation that a variable holds, and inside a loss the logits are one.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torchdiet._torch_private.fake_tensors import FakeTensor
from torchdiet.dice.ranks import AllReduce
from torchdiet.dice.targets import check_scratch_bytes, check_values
from torchdiet.dice.task import Task
from torchdiet.slabs.nodes import OpaqueOp
from torchdiet.slabs.protocols import Footprint, Launches
from torchdiet.slabs.trace.lazy import Lazy
from torchdiet.slabs.trace.pending import PendingGraph

_INPUT_COUNTS = {torch.ops.torchdiet.dice_sums: 1, torch.ops.torchdiet.head_sums: 3}


def check_first(function: Any, arguments: Any, layer: str, pending: PendingGraph) -> Any:
    """If the call is a loss with a target to check, give the check a node of its own.

    That node runs before any layer, and once for all slabs. Returns the arguments for the call.
    """
    args, kwargs = arguments
    if (count := _INPUT_COUNTS.get(function)) and args[-2]:
        n_classes = args[0].shape[1] if count == 1 else len(args[1])
        _add_check(Task(*args[count:-2]), args[0].shape, n_classes, layer, pending)
        return (*args[:-2], False, args[-1]), kwargs
    if function in (F.cross_entropy, F.nll_loss) and args[0].ndim > args[1].ndim > 1:
        task = Task(args[1], None, None, "softmax", kwargs["ignore_index"])
        _add_check(task, args[0].shape, args[0].shape[1], layer, pending)
    return arguments


def _add_check(
    task: Task, shape: torch.Size, n_classes: int, layer: str, pending: PendingGraph
) -> None:
    def meta(*sizes: int) -> Tensor:
        return torch.empty(sizes, device="meta")

    # A node must hold no tensor, and the check needs only the shapes of these.
    regions = None if task.regions is None else meta(*task.regions.shape)
    like, options = meta(*shape), task._replace(target=meta(0), mask=None, regions=regions)

    def check(target: Tensor) -> None:
        if not isinstance(target, FakeTensor):
            check_values(options._replace(target=target), like, n_classes)

    node = OpaqueOp(meta(0), False, layer, (pending.node_of(task.target),), function=check)
    node.footprint = Footprint(
        scratch_bytes=check_scratch_bytes(task, task.target.ndim == like.ndim)
    )
    node.launches, node.is_check = Launches(8, 0), True
    pending.effects.append(node)


def all_reduce(tensor: Lazy, group: Any, layer: str, pending: PendingGraph) -> Tensor:
    """`AllReduce.apply`, as a node."""
    like = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
    grad = torch.is_grad_enabled() and tensor.current().requires_grad
    node = OpaqueOp(
        like, grad, layer, (tensor.current(),), function=lambda part: AllReduce.apply(part, group)
    )
    node.footprint, node.is_collective = Footprint(backward_bytes=like.nbytes), True
    return pending.track(Lazy.of(node, tensor.device))
