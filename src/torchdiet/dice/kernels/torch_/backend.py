"""The torch back end's implementation of the `Backend` protocol."""

from types import ModuleType

import torch
from torch import Tensor

from torchdiet.dice.kernels.chunked_head import ChunkedHeadBackend
from torchdiet.dice.kernels.torch_ import dense, labels
from torchdiet.dice.task import Task


def _module_for(logits: Tensor, task: Task) -> ModuleType:
    weighted_squares = task.squares and task.mask is not None and task.mask.dtype != torch.bool
    return labels if task.is_softmax_of_labels(logits) and not weighted_squares else dense


class TorchBackend(ChunkedHeadBackend):
    """Accepts every call, and so takes those that the other back ends decline."""

    def accepts(self, logits: Tensor, task: Task) -> bool:
        return True

    def forward(self, logits: Tensor, task: Task, sums: Tensor) -> None:
        _module_for(logits, task).forward(logits, task, sums)

    def backward(self, logits: Tensor, task: Task, grad_sums: Tensor, gradient: Tensor) -> None:
        _module_for(logits, task).backward(logits, task, grad_sums, gradient)
