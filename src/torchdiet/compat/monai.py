"""MONAI's Dice losses, in little more memory than their gradient. Only the import changes."""

import warnings
from collections.abc import Sequence
from typing import Any, Literal, get_args

import torch
from torch import Tensor, nn

from torchdiet.capabilities import copy_to
from torchdiet.compat.focal import FocalTerm
from torchdiet.compat.shared import (
    Activation,
    ArgumentError,
    UserActivation,
    cross_entropy,
    sums_of,
)
from torchdiet.dice.formulas import DiceSums, check_non_negative, inverse_volumes
from torchdiet.dice.targets import check_input
from torchdiet.dice.task import ActivationName, working_type

__all__ = ["DiceCELoss", "DiceFocalLoss", "DiceLoss", "GeneralizedDiceLoss", "TverskyLoss"]

ReductionName = Literal["mean", "sum", "none"]
_VOLUME_POWERS = {"uniform": 0, "simple": 1, "square": 2}


def _choice(name: str, value: Any, allowed: Sequence[str]) -> Any:
    """Check that `value`, a string or one of MONAI's enums, is allowed, and return the string."""
    text = getattr(value, "value", value)
    if text not in allowed:
        raise ValueError(f"unknown {name} {value!r}; choose from {', '.join(allowed)}")
    return text


class _OverlapLoss(nn.Module):
    """The base class of MONAI's three overlap losses, each of which supplies `_formula`."""

    check_target = True  # False skips the check of the labels, which makes Python wait for a GPU
    squared_pred = False
    ignore_index: int | None = None

    def __init__(
        self,
        include_background: bool,
        to_onehot_y: bool,
        sigmoid: bool,
        softmax: bool,
        other_act: UserActivation | None,
        reduction: ReductionName,
        smooth_nr: float,
        smooth_dr: float,
        batch: bool,
        soft_label: bool,
    ) -> None:
        super().__init__()
        if other_act is not None and not callable(other_act):
            raise TypeError(f"other_act must be a function or None, not {type(other_act).__name__}")
        if sum(map(bool, (sigmoid, softmax, other_act is not None))) > 1:
            raise ValueError("choose at most one of sigmoid, softmax and other_act")
        self.include_background, self.to_onehot_y = include_background, to_onehot_y
        self.sigmoid, self.softmax, self.other_act = sigmoid, softmax, other_act
        self.reduction = _choice("reduction", reduction, get_args(ReductionName))
        self.smooth_nr, self.smooth_dr = float(smooth_nr), float(smooth_dr)
        self.batch, self.soft_label = batch, soft_label
        self._activation = Activation(other_act)

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        """The loss of (B, C, ...) against a target of that shape, or of (B, 1, ...) labels."""
        return self._loss_and_sums(input, target, fused_activation=None)[0]

    def _loss_and_sums(
        self, input: Tensor, target: Tensor, fused_activation: ActivationName, **focal: Any
    ) -> tuple[Tensor, DiceSums | None]:
        """The loss, and the sums for a second term if the same pass can give them, or else None.

        It can give a cross-entropy if this loss's activation is `fused_activation`. It can give
        the focal term with the options `focal` if the kernels get the input itself.
        """
        check_input("input", input)
        x, activation = self._activate(input)
        dense = self._check_target(x, target)
        mask, ignore_index = self._ignored(x, target, dense)
        fused = activation is not None and activation == fused_activation
        soft = self.soft_label and not self.squared_pred
        options: dict[str, Any] = {"ignore_index": ignore_index, "check_target": self.check_target}
        options |= {"squares": self.squared_pred, "distance": soft}
        focal = focal if x is input else {}
        sums = sums_of(x, target, activation, mask, cross_entropy=fused, **options, **focal)

        hits, predicted, actual = sums.intersection, sums.predicted, sums.actual
        if self.squared_pred:
            predicted, actual = sums.predicted_squares, sums.actual_squares
        elif soft:
            if activation is None:  # MONAI sums absolute values here, and the input may be negative
                predicted = sums_of(x.abs(), target, None, mask, **options).predicted
            hits = (predicted + actual - sums.distance) / 2
        elif mask is not None and mask.is_floating_point():  # MONAI masks both p and g
            hits = sums_of(x, target, activation, mask.square(), check_target=False).intersection
        terms = torch.stack([hits, predicted, actual])
        terms = terms[:, :, 0 if self.include_background or x.shape[1] == 1 else 1 :]
        losses = self._formula(*(terms.sum(1) if self.batch else terms).unbind())
        losses = losses.to(working_type(x, *[target] * dense))
        return self._reduce(losses, x.ndim - 2), sums if fused or focal else None

    def _activate(self, input: Tensor) -> tuple[Tensor, ActivationName]:
        """The input and the activation to pass to `sums_of`."""
        if input.shape[1] == 1 and not torch.compiler.is_compiling():
            options = {"softmax=True": self.softmax, "to_onehot_y=True": self.to_onehot_y}
            options["include_background=False"] = not self.include_background
            for option in filter(options.get, options):
                warnings.warn(f"single channel prediction, so {option} has no effect", stacklevel=3)
        if self.sigmoid:
            return input, "sigmoid"
        if self.softmax and input.shape[1] > 1:
            return input, "softmax"
        return self._activation.split(self.other_act, input)

    def _check_target(self, x: Tensor, target: Tensor) -> bool:
        """Check the target's shape, and return whether it is dense instead of holding labels."""
        dense = not self.to_onehot_y or x.shape[1] == 1
        expected = tuple(x.shape) if dense else (x.shape[0], 1, *x.shape[2:])
        if tuple(target.shape) != expected:
            raise ArgumentError(
                f"target has shape {tuple(target.shape)}, but input of shape {tuple(x.shape)} "
                f"needs {expected} when to_onehot_y={self.to_onehot_y}"
            )
        return dense

    def _ignored(self, x: Tensor, target: Tensor, dense: bool) -> tuple[Tensor | None, int | None]:
        """The mask and the `ignore_index` to pass to `sums_of`. A one-hot target needs a mask."""
        index = self.ignore_index
        if index is None or not dense or x.shape[1] == 1:
            return None, index
        if not 0 <= index < x.shape[1]:
            return target.sum(1, keepdim=True) > 0, None
        if not target.is_floating_point():
            return target[:, index : index + 1] == 0, None
        mask = 1 - target[:, index : index + 1].to(working_type(x, target))
        return mask.square() if self.squared_pred else mask, None  # MONAI masks before it squares

    def _formula(self, hits: Tensor, predicted: Tensor, actual: Tensor) -> Tensor:
        """Losses from I, P and G, which are (B, C), or (C,) for a whole batch."""
        raise NotImplementedError

    def _reduce(self, losses: Tensor, spatial_dims: int) -> Tensor:
        if self.reduction == "none":
            return losses.view(*losses.shape, *[1] * spatial_dims)
        return losses.sum() if self.reduction == "sum" else losses.mean()


class DiceLoss(_OverlapLoss):
    """A drop-in for `monai.losses.DiceLoss` that needs little memory beyond the gradient.

    Call it as `criterion(input, target)`. The input is (B, C, ...). The target has that shape too,
    or holds (B, 1, ...) labels if `to_onehot_y` is set. As in MONAI, there is no activation unless
    you ask for one.

    Args:
        include_background: If False, leave channel 0 out of the loss.
        to_onehot_y: The target holds labels. No one-hot is built, so this takes the least memory.
        sigmoid: Apply a sigmoid to the input.
        softmax: Apply a softmax over the classes to the input.
        other_act: Apply this function instead. Unless it is a plain softmax or sigmoid, it runs on
            the whole input, and less memory is saved.
        squared_pred: Sum the squares of the predictions and of the target in the denominator.
        jaccard: Use the Jaccard index (intersection over union) in place of the Dice score.
        reduction: "mean" or "sum" over samples and classes, or "none" to keep each term.
        smooth_nr: Added to the numerator.
        smooth_dr: Added to the denominator.
        batch: Add the sums over the batch first, as if it were one volume.
        weight: One factor for all classes, or one for each class that is scored. The factors are
            not normalised.
        soft_label: Use the form of the loss that is smallest where the prediction equals a
            soft target.
        ignore_index: Leave out the voxels that have this label.

    Raises:
        ValueError: If two activations are chosen or a weight is negative. In a call, if the target
            has the wrong shape, or a label is negative, fractional, or C or more.

    Example:
        >>> criterion = DiceLoss(softmax=True, to_onehot_y=True)
        >>> round(criterion(torch.zeros(1, 2, 4), torch.tensor([[[0, 0, 1, 1]]])).item(), 3)
        0.5
    """

    class_weight: Tensor | None

    def __init__(
        self,
        include_background: bool = True,
        to_onehot_y: bool = False,
        sigmoid: bool = False,
        softmax: bool = False,
        other_act: UserActivation | None = None,
        squared_pred: bool = False,
        jaccard: bool = False,
        reduction: ReductionName = "mean",
        smooth_nr: float = 1e-5,
        smooth_dr: float = 1e-5,
        batch: bool = False,
        weight: Sequence[float] | float | Tensor | None = None,
        soft_label: bool = False,
        ignore_index: int | None = None,
    ) -> None:
        inputs = include_background, to_onehot_y, sigmoid, softmax, other_act
        super().__init__(*inputs, reduction, smooth_nr, smooth_dr, batch, soft_label)
        self.squared_pred, self.jaccard, self.ignore_index = squared_pred, jaccard, ignore_index
        self.register_buffer("class_weight", None if weight is None else torch.as_tensor(weight))
        if self.class_weight is not None and (self.class_weight < 0).any():
            raise ValueError(f"weight must not be negative, but is {weight}")

    def _formula(self, hits: Tensor, predicted: Tensor, actual: Tensor) -> Tensor:
        errors = (predicted + actual - 2 * hits) * (2 if self.jaccard else 1)
        losses = 1 - (2 * hits + self.smooth_nr) / (2 * hits + errors + self.smooth_dr)
        weight, n_classes = self.class_weight, hits.shape[-1]
        if weight is None or n_classes == 1:
            return losses
        if weight.ndim and weight.shape != (n_classes,):
            raise ValueError(
                f"weight has shape {tuple(weight.shape)} but {n_classes} classes are scored; "
                "with include_background=False, leave the background's weight out"
            )
        return losses * copy_to(weight.to(losses.dtype), losses.device)


class TverskyLoss(_OverlapLoss):
    """A drop-in for `monai.losses.TverskyLoss`, which weighs the two kinds of error separately.

    The call and the other arguments are those of the `DiceLoss` in this module.

    Args:
        alpha: The weight of false positives.
        beta: The weight of false negatives. Raise it if the network misses small structures.

    Example:
        >>> criterion = TverskyLoss(softmax=True, to_onehot_y=True, alpha=0.3, beta=0.7)
        >>> round(criterion(torch.zeros(1, 2, 4), torch.tensor([[[0, 0, 1, 1]]])).item(), 3)
        0.5
    """

    def __init__(
        self,
        include_background: bool = True,
        to_onehot_y: bool = False,
        sigmoid: bool = False,
        softmax: bool = False,
        other_act: UserActivation | None = None,
        alpha: float = 0.5,
        beta: float = 0.5,
        reduction: ReductionName = "mean",
        smooth_nr: float = 1e-5,
        smooth_dr: float = 1e-5,
        batch: bool = False,
        soft_label: bool = False,
        ignore_index: int | None = None,
    ) -> None:
        inputs = include_background, to_onehot_y, sigmoid, softmax, other_act
        super().__init__(*inputs, reduction, smooth_nr, smooth_dr, batch, soft_label)
        self.alpha, self.beta, self.ignore_index = alpha, beta, ignore_index

    def _formula(self, hits: Tensor, predicted: Tensor, actual: Tensor) -> Tensor:
        errors = self.alpha * (predicted - hits) + self.beta * (actual - hits)
        return 1 - (hits + self.smooth_nr) / (hits + errors + self.smooth_dr)

    def _reduce(self, losses: Tensor, spatial_dims: int) -> Tensor:
        return super()._reduce(losses, 0)  # MONAI's Tversky loss adds no spatial axes


class GeneralizedDiceLoss(_OverlapLoss):
    """A drop-in for `monai.losses.GeneralizedDiceLoss`, which gives small classes more weight.

    It computes one score from the weighted sums of all classes. The call and the other arguments
    are those of the `DiceLoss` in this module.

    Args:
        w_type: The weight of a class with V voxels in the target: 1/V² for "square", 1/V for
            "simple", or 1 for "uniform".

    Example:
        >>> criterion = GeneralizedDiceLoss(softmax=True, to_onehot_y=True)
        >>> round(criterion(torch.zeros(1, 2, 4), torch.tensor([[[0, 0, 0, 1]]])).item(), 3)
        0.625
    """

    def __init__(
        self,
        include_background: bool = True,
        to_onehot_y: bool = False,
        sigmoid: bool = False,
        softmax: bool = False,
        other_act: UserActivation | None = None,
        w_type: Literal["uniform", "simple", "square"] = "square",
        reduction: ReductionName = "mean",
        smooth_nr: float = 1e-5,
        smooth_dr: float = 1e-5,
        batch: bool = False,
        soft_label: bool = False,
    ) -> None:
        inputs = include_background, to_onehot_y, sigmoid, softmax, other_act
        super().__init__(*inputs, reduction, smooth_nr, smooth_dr, batch, soft_label)
        self.w_type = _choice("w_type", w_type, list(_VOLUME_POWERS))

    def _formula(self, hits: Tensor, predicted: Tensor, actual: Tensor) -> Tensor:
        weights = inverse_volumes(actual, _VOLUME_POWERS[self.w_type])
        common = (weights * 2 * hits).sum(-1, keepdim=True)
        total = (weights * (predicted + actual)).sum(-1, keepdim=True)
        return 1 - (common + self.smooth_nr) / (total + self.smooth_dr)


class _CompoundLoss(nn.Module):
    """The base class of the losses that add a second term to a Dice loss."""

    dice: DiceLoss

    @property
    def check_target(self) -> bool:
        """False skips the check of the labels, which makes Python wait for a GPU."""
        return self.dice.check_target

    @check_target.setter
    def check_target(self, check: bool) -> None:
        self.dice.check_target = check


class DiceCELoss(_CompoundLoss):
    """A drop-in for `monai.losses.DiceCELoss`: the Dice loss plus the cross-entropy.

    With `softmax=True`, one pass over the logits gives both terms, and the gradient is the only
    large tensor. With a single channel, the second term is the binary cross-entropy. The parts have
    MONAI's names, so a `state_dict` of MONAI's loss loads.

    The call and the other arguments are those of the `DiceLoss` in this module. The activation and
    `include_background` apply to the Dice term only.

    Args:
        reduction: "mean" or "sum", for both terms.
        weight: A tensor of C class weights for both terms, with the background first even if the
            Dice term leaves it out. With a single channel, it is the `pos_weight`.
        lambda_dice: The factor of the Dice term.
        lambda_ce: The factor of the cross-entropy.
        label_smoothing: As in `torch.nn.CrossEntropyLoss`. If it is not 0, PyTorch computes that
            term on the whole logits, and less memory is saved.

    Example:
        >>> criterion = DiceCELoss(softmax=True, to_onehot_y=True)
        >>> round(criterion(torch.zeros(1, 2, 4), torch.tensor([[[0, 0, 1, 1]]])).item(), 3)
        1.193
    """

    def __init__(
        self,
        include_background: bool = True,
        to_onehot_y: bool = False,
        sigmoid: bool = False,
        softmax: bool = False,
        other_act: UserActivation | None = None,
        squared_pred: bool = False,
        jaccard: bool = False,
        reduction: Literal["mean", "sum"] = "mean",
        smooth_nr: float = 1e-5,
        smooth_dr: float = 1e-5,
        batch: bool = False,
        weight: Tensor | None = None,
        lambda_dice: float = 1.0,
        lambda_ce: float = 1.0,
        label_smoothing: float = 0.0,
    ) -> None:
        super().__init__()
        if min(lambda_dice, lambda_ce) < 0:
            raise ValueError(f"lambda_dice={lambda_dice} and lambda_ce={lambda_ce} must be >= 0")
        reduction = _choice("reduction", reduction, ("mean", "sum"))
        inputs = include_background, to_onehot_y, sigmoid, softmax, other_act
        scored = weight if weight is None or include_background else weight[1:]
        self.dice = DiceLoss(
            *inputs, squared_pred, jaccard, reduction, smooth_nr, smooth_dr, batch, scored
        )
        self.cross_entropy = nn.CrossEntropyLoss(
            weight, reduction=reduction, label_smoothing=label_smoothing
        )
        self.binary_cross_entropy = nn.BCEWithLogitsLoss(pos_weight=weight, reduction=reduction)
        self.lambda_dice, self.lambda_ce = lambda_dice, lambda_ce

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        """The loss of (B, C, ...) against a target of that shape, or of (B, 1, ...) labels."""
        if input.shape[1] > 1:
            fusable = not self.cross_entropy.label_smoothing
            dice, sums = self.dice._loss_and_sums(input, target, "softmax" if fusable else None)
            entropy = self._ce(input, target, sums)
        else:
            fusable = self.binary_cross_entropy.pos_weight is None
            dice, sums = self.dice._loss_and_sums(input, target, "sigmoid" if fusable else None)
            if sums is None:
                entropy = self.bce(input, target)
            else:
                size = input.numel() if self.binary_cross_entropy.reduction == "mean" else 1
                entropy = (sums.cross_entropy.sum() / size).to(dice.dtype)
        return self.lambda_dice * dice + self.lambda_ce * entropy

    def ce(self, input: Tensor, target: Tensor) -> Tensor:
        """The cross-entropy term alone."""
        return self._ce(input, target, None)

    def bce(self, input: Tensor, target: Tensor) -> Tensor:
        """The binary cross-entropy term alone, which is used when there is one channel."""
        dtype = working_type(input, target)
        return self.binary_cross_entropy(input.to(dtype), target.to(dtype))

    def _ce(self, input: Tensor, target: Tensor, sums: DiceSums | None) -> Tensor:
        from_labels = target.shape != input.shape
        dtype = working_type(input, *[target] * (not from_labels))
        if self.cross_entropy.label_smoothing:
            wanted = target[:, 0].long() if from_labels else target.to(dtype)
            return self.cross_entropy(input.to(dtype), wanted)
        sums = sums or sums_of(
            input, target, "softmax", None, check_target=self.check_target, cross_entropy=True
        )
        return cross_entropy(sums, self.cross_entropy, from_labels).to(dtype)


class DiceFocalLoss(_CompoundLoss):
    """A drop-in for `monai.losses.DiceFocalLoss`: the Dice loss plus the focal loss.

    One pass over the logits gives both terms. As in MONAI, the focal term takes a sigmoid of each
    logit, even with `softmax=True`. A `state_dict` of MONAI's loss loads.

    The call and the other arguments are those of the `DiceLoss` in this module.
    `include_background` and `weight` apply to both terms.

    Args:
        reduction: "mean", "sum" or "none". "none" keeps a focal term for each voxel and class, so
            less memory is saved.
        gamma: The focal term's exponent. The larger it is, the less the easy voxels count.
        lambda_dice: The factor of the Dice term.
        lambda_focal: The factor of the focal term.
        alpha: In the focal term, weigh the positives by this and the negatives by 1 minus it.

    Example:
        >>> criterion = DiceFocalLoss(softmax=True, to_onehot_y=True)
        >>> round(criterion(torch.zeros(1, 2, 4), torch.tensor([[[0, 0, 1, 1]]])).item(), 3)
        0.673
    """

    def __init__(
        self,
        include_background: bool = True,
        to_onehot_y: bool = False,
        sigmoid: bool = False,
        softmax: bool = False,
        other_act: UserActivation | None = None,
        squared_pred: bool = False,
        jaccard: bool = False,
        reduction: ReductionName = "mean",
        smooth_nr: float = 1e-5,
        smooth_dr: float = 1e-5,
        batch: bool = False,
        gamma: float = 2.0,
        weight: Sequence[float] | float | Tensor | None = None,
        lambda_dice: float = 1.0,
        lambda_focal: float = 1.0,
        alpha: float | None = None,
    ) -> None:
        super().__init__()
        check_non_negative(lambda_dice=lambda_dice, lambda_focal=lambda_focal)
        inputs = include_background, to_onehot_y, sigmoid, softmax, other_act
        self.dice = DiceLoss(
            *inputs, squared_pred, jaccard, reduction, smooth_nr, smooth_dr, batch, weight
        )
        self.focal = FocalTerm(include_background, gamma, weight, alpha, self.dice.reduction)
        self.lambda_dice, self.lambda_focal = lambda_dice, lambda_focal

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        """The loss of (B, C, ...) against a target of that shape, or of (B, 1, ...) labels."""
        dice, sums = self.dice._loss_and_sums(input, target, None, **self.focal.options())
        focal = self.focal(input, target, sums).to(dice.dtype)
        return self.lambda_dice * dice + self.lambda_focal * focal
