"""The overlap losses of segmentation_models_pytorch, in little more memory than their gradient."""

from collections.abc import Sequence
from typing import Literal, get_args

import torch
from torch import Tensor, nn

from torchdiet.capabilities import copy_to
from torchdiet.compat.shared import ArgumentError, sums_of
from torchdiet.dice.targets import check_input
from torchdiet.dice.task import ActivationName, working_type

__all__ = ["DiceLoss", "JaccardLoss", "TverskyLoss"]

Mode = Literal["binary", "multiclass", "multilabel"]


class DiceLoss(nn.Module):
    """A drop-in for `segmentation_models_pytorch.losses.DiceLoss`.

    Call it as `criterion(y_pred, y_true)`, with a (B, C, ...) prediction. As in the original, the
    sums run over the whole batch, and a class that the target lacks has a loss of 0.

    Args:
        mode: "multiclass" for a softmax and (B, ...) labels. "multilabel" for a sigmoid and a
            target of the prediction's shape. "binary" for the same with one channel.
        classes: The channels to take the mean over. By default, all.
        log_loss: Use minus the logarithm of the score, in place of 1 minus the score.
        from_logits: If False, the prediction holds probabilities.
        smooth: Added to I and to (P + G) / 2, whose quotient is the score.
        ignore_index: Leave out the voxels that have this target.
        eps: The least value of the denominator, and of the score under the logarithm.
        class_weights: C weights, which make the mean a weighted one.

    Raises:
        ValueError: If the mode is unknown, or is "binary" with `classes` or `class_weights`. In a
            call, if the sizes disagree, or a label is negative, fractional, or C or more.

    Example:
        >>> criterion = DiceLoss("multiclass")
        >>> round(criterion(torch.zeros(1, 2, 4), torch.tensor([[0, 0, 1, 1]])).item(), 3)
        0.5
    """

    check_target = True  # False skips the check of the labels, which makes Python wait for a GPU
    # Each of the three losses is a Tversky loss, with these weights of the two kinds of error.
    alpha, beta, gamma = 0.5, 0.5, 1.0

    def __init__(
        self,
        mode: Mode,
        classes: Sequence[int] | None = None,
        log_loss: bool = False,
        from_logits: bool = True,
        smooth: float = 0.0,
        ignore_index: int | None = None,
        eps: float = 1e-7,
        class_weights: Sequence[float] | None = None,
    ) -> None:
        super().__init__()
        if mode not in get_args(Mode):
            raise ArgumentError(f"unknown mode {mode!r}; choose from {', '.join(get_args(Mode))}")
        if mode == "binary" and not (classes is None and class_weights is None):
            raise ArgumentError('mode "binary" has one class, so drop classes and class_weights')
        self.mode, self.log_loss, self.from_logits = mode, log_loss, from_logits
        self.smooth, self.ignore_index, self.eps = smooth, ignore_index, eps
        self.classes = None if classes is None else torch.as_tensor(classes).long()
        self.class_weights = (
            None if class_weights is None else torch.as_tensor(class_weights).float()
        )

    def forward(self, y_pred: Tensor, y_true: Tensor) -> Tensor:
        """The loss of a (B, C, ...) prediction."""
        check_input("y_pred", y_pred)
        x, target = self._shaped(y_pred, y_true)
        activation: ActivationName = "softmax" if self.mode == "multiclass" else "sigmoid"
        activation = activation if self.from_logits else None
        # The original's intersection is (P + G - Σ abs(p - g)) / 2. For labels that is Σ p·g.
        soft = activation != "softmax"
        options = {"ignore_index": self.ignore_index, "check_target": self.check_target}
        sums = sums_of(x, target, activation, None, distance=soft, **options).over_batch()
        predicted, actual = sums.predicted[0], sums.actual[0]
        hits = (predicted + actual - sums.distance[0]) / 2 if soft else sums.intersection[0]

        errors = self.alpha * (predicted - hits) + self.beta * (actual - hits)
        scores = (hits + self.smooth) / (hits + errors + self.smooth).clamp(min=self.eps)
        losses = -scores.clamp(min=self.eps).log() if self.log_loss else 1 - scores
        return (self._mean(losses * (actual > 0)) ** self.gamma).to(working_type(x))

    def _shaped(self, x: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        """The inputs of `sums_of`. The original flattens both, so only their sizes must agree."""
        if self.mode == "binary" and x.shape[1] != 1:
            x = x.unsqueeze(1)
        if self.mode == "multiclass" and x.shape[1] == 1:
            raise ValueError('y_pred has one channel, whose softmax is 1; use mode "binary"')
        shape = torch.Size([len(x), *x.shape[2:]]) if self.mode == "multiclass" else x.shape
        if target.shape[:1] != shape[:1] or target.numel() != shape.numel():
            raise ArgumentError(
                f"y_true has shape {tuple(target.shape)}, but in mode {self.mode!r} "
                f"this y_pred needs {tuple(shape)}"
            )
        return x, target if target.shape == shape else target.reshape(shape)

    def _mean(self, losses: Tensor) -> Tensor:
        """The mean of the (C,) losses, over `classes` and with `class_weights`."""
        weights = self.class_weights
        if weights is not None and weights.shape != losses.shape:
            raise ValueError(
                f"class_weights has shape {tuple(weights.shape)} but y_pred has {len(losses)} "
                "channels; give one weight for each, even for those that `classes` leaves out"
            )
        weights = torch.ones_like(losses) if weights is None else copy_to(weights, losses.device)
        if self.classes is not None:
            chosen = copy_to(self.classes, losses.device)
            losses, weights = losses[chosen], weights[chosen]
        return (losses * weights).sum() / weights.sum()


class JaccardLoss(DiceLoss):
    """A drop-in for `segmentation_models_pytorch.losses.JaccardLoss`.

    Its score is the intersection over the union. The call and the arguments are those of the
    `DiceLoss` in this module.

    Example:
        >>> criterion = JaccardLoss("binary")
        >>> round(criterion(torch.zeros(1, 1, 4), torch.tensor([[0, 0, 1, 1]])).item(), 3)
        0.667
    """

    alpha, beta = 1.0, 1.0


class TverskyLoss(DiceLoss):
    """A drop-in for `segmentation_models_pytorch.losses.TverskyLoss`.

    The call and the other arguments are those of the `DiceLoss` in this module.

    Args:
        alpha: The weight of false positives.
        beta: The weight of false negatives. Raise it if the network misses small structures.
        gamma: The mean loss is raised to this power.

    Example:
        >>> criterion = TverskyLoss("multiclass", alpha=0.3, beta=0.7, gamma=2.0)
        >>> round(criterion(torch.zeros(1, 2, 4), torch.tensor([[0, 0, 1, 1]])).item(), 3)
        0.25
    """

    def __init__(
        self,
        mode: Mode,
        classes: Sequence[int] | None = None,
        log_loss: bool = False,
        from_logits: bool = True,
        smooth: float = 0.0,
        ignore_index: int | None = None,
        eps: float = 1e-7,
        alpha: float = 0.5,
        beta: float = 0.5,
        gamma: float = 1.0,
        class_weights: Sequence[float] | None = None,
    ) -> None:
        options = log_loss, from_logits, smooth, ignore_index, eps
        super().__init__(mode, classes, *options, class_weights)
        self.alpha, self.beta, self.gamma = alpha, beta, gamma
