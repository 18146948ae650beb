"""What a back end must do."""

from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from torchdiet.dice.task import Task


class Head(NamedTuple):
    """The inputs of `DiceHead`, whose logits are `weight @ features + bias`, or their gradients."""

    features: Tensor  # (B, F, ...)
    weight: Tensor  # (C, F)
    bias: Tensor  # (C,)


class Backend(Protocol):
    """One implementation of the Dice sums and their gradient. An instance serves one call.

    `logits` and `gradient` are (B, C, ...). `sums` and `grad_sums` are (9, B, C), with the rows
    that `dice.task` lists. The shapes have been checked, but a label may still be out of range.

    Attributes:
        by_name: Whether the user named this back end, instead of passing "auto".
    """

    by_name: bool

    def __init__(self, by_name: bool) -> None:
        self.by_name = by_name

    @staticmethod
    def check_device(device: torch.device) -> None:
        """Raise a ValueError if the user named this back end, but it cannot run on `device`."""
        return None

    def accepts(self, logits: Tensor, task: Task) -> bool:
        """Whether this back end takes the call. It must not read the values of the logits."""

    def forward(self, logits: Tensor, task: Task, sums: Tensor) -> None:
        """Add the sums of the logits to `sums`."""

    def backward(self, logits: Tensor, task: Task, grad_sums: Tensor, gradient: Tensor) -> None:
        """Write the gradient of the logits to `gradient`, which may be `logits` itself."""

    def head_forward(self, head: Head, task: Task, sums: Tensor) -> None:
        """Add the sums of the head's logits to `sums`, without holding the logits whole."""

    def head_backward(self, head: Head, task: Task, grad_sums: Tensor, grads: Head) -> None:
        """Write the gradients of the head's three inputs to `grads`."""
