"""The Dice loss, with or without cross-entropy, as a formula over the sums."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from torchdiet.capabilities import copy_to
from torchdiet.dice import formulas
from torchdiet.dice.formulas import DiceSums
from torchdiet.dice.kernels.dispatch import BackendName, check_backend
from torchdiet.dice.ranks import add_over_ranks
from torchdiet.dice.sums import sums_of_logits
from torchdiet.dice.targets import Regions, check_activation, check_input, checked
from torchdiet.dice.task import ActivationName, Task, working_type


def dice_loss(
    logits: Tensor,
    target: Tensor,
    *,
    mask: Tensor | None = None,
    class_mask: Tensor | None = None,
    lambda_ce: float = 0.0,
    activation: ActivationName = "softmax",
    include_background: bool = True,
    batch_dice: bool = False,
    smooth: float = 1e-5,
    ignore_index: int | None = None,
    class_weight: Tensor | Sequence[float] | None = None,
    skip_absent: bool = False,
    regions: Regions | None = None,
    distributed: Any = False,
    check_target: bool = True,
    backend: BackendName = "auto",
) -> Tensor:
    """The Dice loss, whose only large allocation is the gradient.

    By default it is the mean over samples and classes of `1 - (2I + smooth) / (P + G + smooth)`,
    where I = Σpg, P = Σp and G = Σg, for softmax p and one-hot labels g. That is MONAI's
    `DiceLoss(softmax=True, to_onehot_y=True)`, and with `lambda_ce=1` its `DiceCELoss`.

    `DiceLoss` describes the options from `lambda_ce` on, such as `ignore_index=255`.

    Args:
        logits: (B, C, ...), with any number of spatial axes and any strides, in float16,
            bfloat16, float32 or float64. Scale a float16 loss, as its gradients are tiny.
        target: Labels, (B, ...) or (B, 1, ...), as integers, booleans or whole floats. Or, with
            the logits' shape, a one-hot, multi-label or soft target from 0 to 1. For a
            floating-point one, I = (P + G - Σ abs(p - g)) / 2, so that p = g has no Dice loss.
        mask: Each voxel's weight, boolean or not, with either shape of `target`.
        class_mask: (B, C), False where a class was not annotated in a sample. Those terms are
            left out of the means.

    Returns:
        A scalar, float64 for float64 logits, otherwise float32. `backward` has no second
        derivative.

    Raises:
        ValueError: If shapes disagree, or a label is negative, fractional, or C or more.

    Example:
        >>> logits = torch.zeros(1, 2, 4, requires_grad=True)
        >>> round(dice_loss(logits, torch.tensor([[0, 0, 1, 1]])).item(), 3)
        0.5
    """
    return DiceLoss(
        lambda_ce=lambda_ce,
        activation=activation,
        include_background=include_background,
        batch_dice=batch_dice,
        smooth=smooth,
        ignore_index=ignore_index,
        class_weight=class_weight,
        skip_absent=skip_absent,
        regions=regions,
        distributed=distributed,
        check_target=check_target,
        backend=backend,
    ).forward(logits, target, mask=mask, class_mask=class_mask)


class DiceLoss(nn.Module):
    """`dice_loss` as a module: `criterion(logits, target, mask=None, class_mask=None)`.

    It adds nothing to a `state_dict`, unless `class_weight` is a `Parameter`.

    Args:
        lambda_ce: Add this multiple of the mean cross-entropy, computed in the same pass. With
            sigmoid it is the binary cross-entropy.
        activation: "softmax", "sigmoid", or None if the input already is probabilities.
        include_background: If False, leave class 0 out of the Dice mean. It stays in the
            softmax and in the cross-entropy.
        batch_dice: Add the sums over the batch first, as if it were one volume.
        smooth: Added to the numerator and to the denominator.
        ignore_index: Voxels with this target are left out, and get zero gradient.
        class_weight: C non-negative weights, background first even when it is left out. Both
            terms become weighted means, so only the weights' ratios matter. A tensor that
            requires a gradient gets one.
        skip_absent: Leave a class out of the Dice mean where the target has none of it.
        regions: For each channel, the labels that it covers, such as `[[1, 2, 3], [2, 3], [3]]`.
            It needs sigmoid. A label above all that are listed is an error.
        distributed: True, or a process group, to treat the batches of all ranks as one. Every rank
            gets the same loss, and DistributedDataParallel the gradients of that one batch.
            Outside a distributed job it changes nothing.
        check_target: If False, trust the target's values. Python then does not wait for a
            GPU, but a label out of range counts as the nearest class.
        backend: "torch", "numba" (CPU only), "triton" (NVIDIA only), or "auto" for numba on a
            CPU and torch elsewhere.

    Example:
        >>> criterion = DiceLoss(lambda_ce=1.0, ignore_index=255)
        >>> criterion(torch.randn(2, 3, 8, 8), torch.full((2, 8, 8), 255))
        tensor(0.)
    """

    def __init__(
        self,
        *,
        lambda_ce: float = 0.0,
        activation: ActivationName = "softmax",
        include_background: bool = True,
        batch_dice: bool = False,
        smooth: float = 1e-5,
        ignore_index: int | None = None,
        class_weight: Tensor | Sequence[float] | None = None,
        skip_absent: bool = False,
        regions: Regions | None = None,
        distributed: Any = False,
        check_target: bool = True,
        backend: BackendName = "auto",
    ) -> None:
        super().__init__()
        formulas.check_non_negative(lambda_ce=lambda_ce, smooth=smooth)
        check_activation(activation, lambda_ce > 0, regions)
        check_backend(backend)
        self.lambda_ce, self.activation, self.smooth = lambda_ce, activation, smooth
        self.include_background, self.skip_absent = include_background, skip_absent
        self.batch_dice, self.distributed = batch_dice, distributed
        self.ignore_index, self.regions = ignore_index, regions
        self.check_target, self.backend = check_target, backend
        # This is not a buffer, because `.half()` on a model must not round the weights.
        self.class_weight = None if class_weight is None else _as_weights(class_weight)

    def forward(
        self,
        logits: Tensor,
        target: Tensor,
        *,
        mask: Tensor | None = None,
        class_mask: Tensor | None = None,
    ) -> Tensor:
        """The loss. `dice_loss` describes the arguments."""
        check_input("logits", logits)
        task = task_for(self, logits.shape, logits.device, target, mask)
        sums = sums_of_logits(logits, task, self.check_target, self.backend)
        return loss_from_sums(self, sums, task, class_mask).to(working_type(logits))


def task_for(
    loss: DiceLoss, shape: tuple, device: torch.device, target: Tensor, mask: Tensor | None
) -> Task:
    """The checked task whose sums `loss` needs, for logits of this shape and device."""
    check_backend(loss.backend, device)
    floating = isinstance(target, Tensor) and target.is_floating_point() and loss.regions is None
    soft = floating and (shape[1] == 1 or tuple(target.shape) == tuple(shape))
    options = loss.activation, loss.ignore_index, loss.lambda_ce > 0
    return checked(Task(target, mask, None, *options, distance=soft), loss.regions, shape, device)


def loss_from_sums(loss: DiceLoss, sums: DiceSums, task: Task, class_mask: Tensor | None) -> Tensor:
    """The value of `loss`, given the sums of the task that `task_for` made."""
    extras = loss.lambda_ce, loss.batch_dice, loss.skip_absent, loss.distributed, task.distance
    unweighted = loss.include_background and loss.class_weight is None and class_mask is None
    if unweighted and not any(extras):  # a shortcut, as on small inputs each operator's call counts
        return 1 - sums.dice(loss.smooth).mean()

    # Each term of a mean has a weight: its class's, or 0 where the class is masked.
    weights = _term_weights(loss, sums.actual, class_mask)
    total = sums.predicted + sums.actual
    # For soft targets, P + G - Σ abs(p - g) takes the place of 2I, and equals it for hard ones.
    # See Wang et al., "Dice Semimetric Losses", MICCAI 2023.
    common = total - sums.distance if task.distance else 2 * sums.intersection
    actual, scored = sums.actual.detach(), weights
    if loss.batch_dice:
        # Add up the samples in which each class has weight. The class gets their mean weight.
        terms = torch.stack([common, total, actual, weights, torch.ones_like(weights)])
        terms = add_over_ranks((terms * (weights > 0)).sum(1, keepdim=True), loss.distributed)
        common, total, actual, all_weights, samples = terms.unbind()
        scored = all_weights / samples.detach().clamp(min=1)
    if loss.skip_absent:
        scored = scored * (actual > 0)
    losses = 1 - formulas.overlap(common, total, loss.smooth)
    if not loss.include_background:
        losses, scored = losses[:, 1:], scored[:, 1:]
    value = _mean(scored * losses, scored, loss.distributed)

    if loss.lambda_ce > 0:
        # Softmax has one term for each voxel, and sigmoid one for each voxel and class.
        size = sums.actual if loss.activation == "softmax" else sums.count
        cross_entropy = _mean(weights * sums.cross_entropy, weights * size, loss.distributed)
        value = value + loss.lambda_ce * cross_entropy
    return value


def _term_weights(loss: DiceLoss, like: Tensor, class_mask: Tensor | None) -> Tensor:
    """The (B, C) weights of the terms, in the type and on the device of the sums `like`."""
    n_classes, weights = like.shape[1], torch.ones_like(like)
    if n_classes == 1 and not loss.include_background:
        raise ValueError("include_background=False would leave out the only channel")
    if loss.class_weight is not None:
        if loss.class_weight.shape != (n_classes,):
            raise ValueError(
                f"class_weight has shape {tuple(loss.class_weight.shape)} but logits have "
                f"{n_classes} classes; give one weight for each, the background included"
            )
        weights = weights * copy_to(loss.class_weight.to(like.dtype), like.device)
    if class_mask is not None:
        if class_mask.shape != like.shape:
            raise ValueError(
                f"class_mask has shape {tuple(class_mask.shape)} but must be (B, C), "
                f"which is {tuple(like.shape)}"
            )
        weights = weights * copy_to(class_mask != 0, like.device)
    return weights


def _mean(weighted: Tensor, weights: Tensor, group: Any) -> Tensor:
    """The weighted mean, or 0 if all the weights are 0."""
    denominator = add_over_ranks(weights.sum(), group)
    return add_over_ranks(weighted.sum(), group) / denominator.masked_fill(denominator == 0, 1)


def _as_weights(class_weight: Tensor | Sequence[float]) -> Tensor:
    """The weights as a tensor. A tensor's values are checked only if reading them is free."""
    if not isinstance(class_weight, Tensor):
        formulas.check_weights("class_weight", class_weight, "pass them as one tensor")
        return torch.tensor(class_weight, dtype=torch.float64)
    if type(class_weight) is Tensor and class_weight.is_cpu and not torch.compiler.is_compiling():
        _as_weights(class_weight.flatten().tolist())
    return class_weight
