"""The focal term of MONAI's `DiceFocalLoss`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from torchdiet.capabilities import copy_to
from torchdiet.compat.shared import sums_of
from torchdiet.dice.formulas import DiceSums, check_non_negative
from torchdiet.dice.kernels.torch_.definitions import focal_terms
from torchdiet.dice.task import working_type


class FocalTerm(nn.Module):
    """MONAI's `FocalLoss` with a sigmoid. The target is dense, or holds (B, 1, ...) labels."""

    class_weight: Tensor | None

    def __init__(
        self, include_background: bool, gamma: float, weight: Any, alpha: Any, reduction: str
    ) -> None:
        super().__init__()
        check_non_negative(gamma=gamma)
        self.include_background, self.gamma, self.reduction = include_background, gamma, reduction
        by_class = isinstance(alpha, Sequence) or getattr(alpha, "ndim", 0) > 0
        self.alpha = torch.as_tensor(alpha) if by_class else None if alpha is None else float(alpha)
        self.register_buffer("class_weight", None if weight is None else torch.as_tensor(weight))

    def options(self) -> dict[str, Any]:
        """The arguments that add this term to `sums_of`. There are none if it needs each voxel."""
        if self.reduction == "none" or isinstance(self.alpha, Tensor):
            return {}
        return {"focal_gamma": float(self.gamma), "focal_alpha": self.alpha}

    def forward(self, input: Tensor, target: Tensor, sums: DiceSums | None = None) -> Tensor:
        """The term, from `sums` if they have it."""
        first = 0 if self.include_background or input.shape[1] == 1 else 1
        if options := self.options():
            sums = sums or sums_of(input, target, None, None, check_target=False, **options)
            terms = sums.focal[:, first:] / input.shape[2:].numel()
        else:
            terms = self._whole_terms(input, target, first)
        if self.class_weight is not None:
            terms = terms * self._by_class("weight", self.class_weight, terms)
        if self.reduction == "none":
            return terms
        # MONAI's "sum" is over the samples and classes only. It takes the mean over the voxels.
        return terms.mean() * (terms.shape[:2].numel() if self.reduction == "sum" else 1)

    def _whole_terms(self, input: Tensor, target: Tensor, first: int) -> Tensor:
        if target.shape != input.shape:
            classes = torch.arange(input.shape[1], device=input.device)
            target = target == classes.view(-1, *[1] * (input.ndim - 2))
        x, g = (tensor[:, first:].to(working_type(input)) for tensor in (input, target))
        terms = focal_terms(x, g, self.gamma)
        if isinstance(self.alpha, Tensor):  # MONAI then weighs the positives only
            return terms * torch.where(g == 1, self._by_class("alpha", self.alpha, terms), 1)
        return (
            terms if self.alpha is None else terms * (self.alpha * g + (1 - self.alpha) * (1 - g))
        )

    def _by_class(self, name: str, factors: Tensor, terms: Tensor) -> Tensor:
        """One factor, or one for each class, in a shape that broadcasts to (B, C, ...) terms."""
        if factors.ndim and factors.shape != terms.shape[1:2]:
            raise ValueError(
                f"{name} has shape {tuple(factors.shape)} but {terms.shape[1]} classes are scored; "
                f"with include_background=False, leave the background's {name} out"
            )
        return copy_to(factors.to(terms.dtype), terms.device).view(-1, *[1] * (terms.ndim - 2))
