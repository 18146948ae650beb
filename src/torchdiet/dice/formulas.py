"""`DiceSums` and the formulas over it. The tensors are (B, C) or smaller, so autograd is cheap."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchdiet.dice.ranks import add_over_ranks
from torchdiet.dice.task import CE, COUNT, DISTANCE, FOCAL, GG, PP, G, I, P
from torchdiet.display.tables import PrintsAsTable, Table
from torchdiet.display.units import format_number


def check_non_negative(**values: float) -> None:
    """Refuse any option that is negative, infinite or NaN."""
    for name, value in values.items():
        if not 0 <= value < math.inf:
            raise ValueError(f"{name} must be finite and at least 0, but is {value}")


def check_weights(name: str, weights: Sequence[Any], advice: str) -> None:
    """Check weights that will become Python numbers, and so cannot get a gradient."""
    if any(isinstance(weight, Tensor) and weight.requires_grad for weight in weights):
        raise ValueError(f"the numbers in {name} require a gradient, and would get none; {advice}")
    for weight in weights:
        check_non_negative(**{name: float(weight)})


def ratio(numerator: Tensor, denominator: Tensor, *, empty: float) -> Tensor:
    """The quotient, or `empty` where the denominator is 0, with no NaN in the gradient."""
    is_zero = denominator == 0
    return torch.where(is_zero, empty, numerator / denominator.masked_fill(is_zero, 1))


def overlap(common: Tensor, total: Tensor, smooth: float) -> Tensor:
    """(common + smooth) / (total + smooth). It is 1 where prediction and target are both empty."""
    return (common + smooth) / (total + smooth) if smooth else ratio(common, total, empty=1.0)


def inverse_volumes(actual: Tensor, power: int) -> Tensor:
    """The class weights 1 / G^power of the generalised Dice loss (Sudre et al., DLMIA 2017).

    An absent class would have an infinite weight, so it gets the largest in its sample.
    """
    weights = ratio(torch.ones_like(actual), actual**power, empty=0.0)
    return torch.where(actual**power == 0, weights.amax(-1, keepdim=True), weights)


class DiceSums(PrintsAsTable):
    """What `dice_sums` returns: sums over each sample's voxels, for probabilities p and targets g.

    Each is (B, C), and float64 on devices that have it. The formulas give scores, so a loss is
    `1 - score.mean()`.
    """

    def __init__(self, stacked: Tensor, asked_for: tuple[str, ...]) -> None:
        self._stacked, self._rows, self._asked_for = stacked, stacked.unbind(), asked_for

    def _optional(self, row: int, option: str) -> Tensor:
        if option not in self._asked_for:
            argument = "focal_gamma=2.0" if option == "focal" else f"{option}=True"
            raise ValueError(f"this sum was not computed; pass {argument} to dice_sums")
        return self._rows[row]

    @property
    def intersection(self) -> Tensor:
        """I = Σ p·g."""
        return self._rows[I]

    @property
    def predicted(self) -> Tensor:
        """P = Σ p."""
        return self._rows[P]

    @property
    def actual(self) -> Tensor:
        """G = Σ g."""
        return self._rows[G]

    @property
    def count(self) -> Tensor:
        """Σ 1: the voxels that were counted, or the sum of their weights."""
        return self._rows[COUNT]

    @property
    def cross_entropy(self) -> Tensor:
        """Σ -g·log p. With sigmoid, the binary form, which adds Σ -(1 - g)·log(1 - p)."""
        return self._optional(CE, "cross_entropy")

    @property
    def predicted_squares(self) -> Tensor:
        """Σ p²."""
        return self._optional(PP, "squares")

    @property
    def actual_squares(self) -> Tensor:
        """Σ g²."""
        return self._optional(GG, "squares")

    @property
    def distance(self) -> Tensor:
        """Σ abs(p - g). For soft targets, (P + G - distance) / 2 is the better intersection."""
        return self._optional(DISTANCE, "distance")

    @property
    def focal(self) -> Tensor:
        """The binary focal loss, summed. It takes each logit's sigmoid, whatever the activation."""
        return self._optional(FOCAL, "focal")

    def over_batch(self) -> "DiceSums":
        """The (1, C) sums of the whole batch, as if it were one volume."""
        return DiceSums(self._stacked.sum(1, keepdim=True), self._asked_for)

    def over_ranks(self, group: Any = None) -> "DiceSums":
        """The (1, C) sums of the batches of all ranks in a process group, by default the world.

        Every rank must call it, and run backward. Gradients come out right for
        DistributedDataParallel, which averages them.
        """
        total = add_over_ranks(self.over_batch()._stacked, True if group is None else group)
        return DiceSums(total, self._asked_for)

    def dice(self, smooth: float = 1e-5) -> Tensor:
        """(B, C): 2I / (P + G). Each formula adds `smooth` to its numerator and denominator."""
        return overlap(2 * self.intersection, self.predicted + self.actual, smooth)

    def jaccard(self, smooth: float = 1e-5) -> Tensor:
        """(B, C): I / (P + G - I), the intersection over the union."""
        return self.tversky(1.0, 1.0, smooth)

    def tversky(self, alpha: float, beta: float, smooth: float = 1e-5) -> Tensor:
        """(B, C): I / (I + alpha·false positives + beta·false negatives)."""
        hits = self.intersection
        misses = alpha * (self.predicted - hits) + beta * (self.actual - hits)
        return overlap(hits, hits + misses, smooth)

    def squared_dice(self, smooth: float = 1e-5) -> Tensor:
        """(B, C): 2I / (Σp² + Σg²). It needs `squares=True`."""
        return overlap(2 * self.intersection, self.predicted_squares + self.actual_squares, smooth)

    def generalized_dice(self, smooth: float = 1e-5) -> Tensor:
        """(B,): one Dice over all classes, each weighted by 1 / G²."""
        weights = inverse_volumes(self.actual, power=2)
        total = self.predicted + self.actual
        return overlap(2 * (weights * self.intersection).sum(1), (weights * total).sum(1), smooth)

    def _table(self) -> Table:
        totals = self._stacked.detach().sum(1)[[I, P, G]].T.tolist()
        return Table(
            ("Class", "Intersection", "Predicted", "Actual"),
            [(c, *map(format_number, values)) for c, values in enumerate(totals)],
            f"Dice sums of shape {tuple(self.actual.shape)}, shown added over the batch.",
        )
