"""The numba back end's implementation of the `Backend` protocol. numba is imported on first use."""

import torch
from torch import Tensor

from torchdiet.dice.kernels.lazy import can_load, load
from torchdiet.dice.kernels.protocol import Backend, Head
from torchdiet.dice.task import Task


class NumbaBackend(Backend):
    """Accepts any task on a CPU."""

    @staticmethod
    def check_device(device: torch.device) -> None:
        if device.type != "cpu":
            raise ValueError(f"backend 'numba' needs CPU tensors, not {device}; use backend='auto'")

    def accepts(self, logits: Tensor, task: Task) -> bool:
        return self.by_name or (logits.is_cpu and can_load("numba"))

    def forward(self, logits: Tensor, task: Task, sums: Tensor) -> None:
        load("numba").forward(logits, task, sums)

    def backward(self, logits: Tensor, task: Task, grad_sums: Tensor, gradient: Tensor) -> None:
        load("numba").backward(logits, task, grad_sums, gradient)

    def head_forward(self, head: Head, task: Task, sums: Tensor) -> None:
        load("numba").head_forward(head, task, sums)

    def head_backward(self, head: Head, task: Task, grad_sums: Tensor, grads: Head) -> None:
        load("numba").head_backward(head, task, grad_sums, grads)
