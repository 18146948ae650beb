"""nnU-Net's Dice losses, in little more memory than their gradient. Only the import changes."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from torchdiet.capabilities import copy_to
from torchdiet.compat.shared import Activation, UserActivation, cross_entropy, sums_of
from torchdiet.dice.entropy import VoxelCrossEntropy
from torchdiet.dice.formulas import DiceSums, ratio
from torchdiet.dice.targets import check_input
from torchdiet.dice.task import working_type
from torchdiet.dice.transforms import is_wrapped, needs_plain_autograd

__all__ = [
    "DC_and_BCE_loss",
    "DC_and_CE_loss",
    "DC_and_topk_loss",
    "MemoryEfficientSoftDiceLoss",
    "SoftDiceLoss",
]

_SMALLEST_DENOMINATOR = 1e-8  # as in nnunetv2/training/loss/dice.py


class MemoryEfficientSoftDiceLoss(nn.Module):
    """A drop-in for nnU-Net's class of this name, which returns minus the mean Dice score.

    The original is in `nnunetv2.training.loss.dice`. Call it as `criterion(x, y, loss_mask=None)`.
    The prediction `x` is (B, C, ...). The target `y` holds labels, (B, ...) or (B, 1, ...), or has
    the shape of `x`. Only the voxels where `loss_mask` is set count.

    Args:
        apply_nonlin: The activation, or None if `x` holds probabilities. Unless it is a plain
            softmax over axis 1 or a sigmoid, it runs on the whole of `x`, and less memory is saved.
        batch_dice: Add the sums over the batch first, as if it were one volume.
        do_bg: If False, leave channel 0, the background, out of the mean.
        smooth: Added to the numerator and to the denominator.
        ddp: With `batch_dice`, also add the sums over all processes of a distributed job.

    Raises:
        ValueError: In a call, if the shapes disagree, or a label is negative, fractional, or C or
            more.

    Example:
        >>> criterion = MemoryEfficientSoftDiceLoss(torch.nn.Softmax(1), smooth=1e-5)
        >>> round(criterion(torch.zeros(1, 2, 4), torch.tensor([[[0, 0, 1, 1]]])).item(), 3)
        -0.5
    """

    check_target = True  # False skips the check of the labels, which makes Python wait for a GPU
    clip_tp: float | None = None

    def __init__(
        self,
        apply_nonlin: UserActivation | None = None,
        batch_dice: bool = False,
        do_bg: bool = True,
        smooth: float = 1.0,
        ddp: bool = True,
    ) -> None:
        super().__init__()
        self.apply_nonlin, self.batch_dice, self.do_bg = apply_nonlin, batch_dice, do_bg
        self.smooth, self.ddp = smooth, ddp
        self._activation = Activation(apply_nonlin)

    def forward(self, x: Tensor, y: Tensor, loss_mask: Tensor | None = None) -> Tensor:
        """The loss of (B, C, ...) against labels or a dense target, where `loss_mask` is set."""
        check_input("x", x)
        x, activation = self._activation.split(self.apply_nonlin, x)
        if loss_mask is not None:
            loss_mask = self._expanded(loss_mask, x)
        sums = sums_of(x, y.detach(), activation, loss_mask, check_target=self.check_target)
        return self.from_sums(sums)

    def _expanded(self, mask: Tensor, x: Tensor) -> Tensor:
        """The mask for `x`. nnU-Net's mask may broadcast, and may lack the background's channel."""
        if mask.ndim != x.ndim:
            return mask
        if not self.do_bg and 1 < mask.shape[1] == x.shape[1] - 1:
            mask = torch.cat([mask[:, :1], mask], dim=1)
        return mask.expand(x.shape[0], -1, *x.shape[2:])

    def from_sums(self, sums: DiceSums) -> Tensor:
        """The loss, given the sums. The compound losses call this to share one pass."""
        if self.batch_dice:
            sums = sums.over_ranks() if self.ddp else sums.over_batch()
        common, total = 2 * sums.intersection, sums.predicted + sums.actual
        if self.clip_tp is not None:
            clipped = common.clamp(min=2 * self.clip_tp)
            common, total = clipped, total - common + clipped
        scores = (common + self.smooth) / (total + self.smooth).clamp(min=_SMALLEST_DENOMINATOR)
        if scores.shape[1] == 1 and not self.do_bg:
            raise ValueError("do_bg=False would leave out the only channel")
        return -scores[:, 0 if self.do_bg else 1 :].mean().float()


class SoftDiceLoss(MemoryEfficientSoftDiceLoss):
    """A drop-in for `nnunetv2.training.loss.dice.SoftDiceLoss`.

    It takes the call and the arguments of `MemoryEfficientSoftDiceLoss`, and as little memory.

    Args:
        clip_tp: If given, each class's sum of true positives is raised to at least this value.
    """

    def __init__(
        self,
        apply_nonlin: UserActivation | None = None,
        batch_dice: bool = False,
        do_bg: bool = True,
        smooth: float = 1.0,
        ddp: bool = True,
        clip_tp: float | None = None,
    ) -> None:
        super().__init__(apply_nonlin, batch_dice, do_bg, smooth, ddp)
        self.clip_tp = clip_tp


def _softmax(x: Tensor) -> Tensor:
    return x.softmax(1)


def _formula_of(dice: Any, activation: UserActivation) -> Callable[[DiceSums], Tensor] | None:
    """The function from sums to the loss `dice`, if that is one of the above with this activation.

    A compound loss can then compute both of its terms from one pass over the logits.
    """
    # nnU-Net's trainer wraps the loss in `torch.compile`. The wrapper passes attributes through, so
    # a bound method leads to the loss inside.
    formula = getattr(dice, "from_sums", None)
    kind = type(getattr(formula, "__self__", None))
    is_ours = kind is MemoryEfficientSoftDiceLoss or kind is SoftDiceLoss
    return formula if is_ours and dice.apply_nonlin is activation else None


class _CompoundLoss(nn.Module):
    """The base class of the losses that add a cross-entropy to a Dice loss, `dc`."""

    check_target = True

    def __init__(self, dice_class: Any, activation: UserActivation, options: dict) -> None:
        super().__init__()
        ours = {kind.__name__: kind for kind in (MemoryEfficientSoftDiceLoss, SoftDiceLoss)}
        if getattr(dice_class, "__module__", None) == "nnunetv2.training.loss.dice":
            dice_class = ours.get(dice_class.__name__, dice_class)
        self.dc = dice_class(apply_nonlin=activation, **options)
        self._activation = activation


class _LabelLoss(_CompoundLoss):
    """The base class of the compound losses that take a softmax and labels."""

    ignore_label: int | None

    def _dice(self, sums: DiceSums, net_output: Tensor, target: Tensor) -> Tensor:
        if (formula := _formula_of(self.dc, self._activation)) is not None:
            return formula(sums)
        if self.ignore_label is None:
            return self.dc(net_output, target, loss_mask=None)
        counted = target != self.ignore_label
        return self.dc(net_output, target * counted, loss_mask=counted)


class DC_and_CE_loss(_LabelLoss):
    """A drop-in for nnU-Net's usual loss: the cross-entropy minus the Dice score, after a softmax.

    The original is in `nnunetv2.training.loss.compound_losses`. Call it as
    `criterion(net_output, target)`, with (B, C, ...) logits and (B, 1, ...) labels. One pass over
    the logits gives both terms.

    Args:
        soft_dice_kwargs: Arguments for `dice_class`, such as `{"batch_dice": True}`.
        ce_kwargs: Arguments for `torch.nn.CrossEntropyLoss`. `label_smoothing` saves less memory.
        weight_ce: The factor of the cross-entropy.
        weight_dice: The factor of the Dice term.
        ignore_label: Leave the voxels that have this label out of both terms.
        dice_class: `SoftDiceLoss` or `MemoryEfficientSoftDiceLoss`, ours or nnU-Net's. Any other
            class is called as it is, and takes the memory that it needs.

    Example:
        >>> criterion = DC_and_CE_loss({"smooth": 1e-5}, {})
        >>> round(criterion(torch.zeros(1, 2, 4), torch.tensor([[[0, 0, 1, 1]]])).item(), 3)
        0.193
    """

    def __init__(
        self,
        soft_dice_kwargs: dict[str, Any],
        ce_kwargs: dict[str, Any],
        weight_ce: float = 1,
        weight_dice: float = 1,
        ignore_label: int | None = None,
        dice_class: Any = SoftDiceLoss,
    ) -> None:
        super().__init__(dice_class, _softmax, soft_dice_kwargs)
        self.weight_ce, self.weight_dice = weight_ce, weight_dice
        self.ignore_label = ignore_label
        ignoring: dict[str, Any] = {} if ignore_label is None else {"ignore_index": ignore_label}
        self.ce = nn.CrossEntropyLoss(**ce_kwargs | ignoring)

    def forward(self, net_output: Tensor, target: Tensor) -> Tensor:
        """The loss of (B, C, ...) logits against (B, 1, ...) labels."""
        if target.shape == net_output.shape and (self.weight_ce or self.ignore_label is not None):
            raise ValueError(f"target must be a label map, but has shape {tuple(target.shape)}")
        fused = self.weight_ce != 0 and not self.ce.label_smoothing and self.ce.reduction != "none"
        options = {"check_target": self.check_target, "ignore_index": self.ignore_label}
        sums = sums_of(net_output, target.detach(), "softmax", None, cross_entropy=fused, **options)
        dtype = working_type(net_output)

        loss = net_output.new_zeros((), dtype=dtype)
        if self.weight_dice != 0:
            loss = loss + self.weight_dice * self._dice(sums, net_output, target)
        if fused:
            loss = loss + self.weight_ce * cross_entropy(sums, self.ce, from_labels=True).to(dtype)
        elif self.weight_ce != 0:
            labels = target.reshape(net_output.shape[0], *net_output.shape[2:]).long()
            entropy = self.ce(net_output.to(dtype), labels)
            loss = loss + self.weight_ce * entropy.where(sums.actual.any(), 0)
        return loss


class DC_and_BCE_loss(_CompoundLoss):
    """A drop-in for nnU-Net's loss for regions: the binary cross-entropy minus the Dice score.

    The original is in `nnunetv2.training.loss.compound_losses`. Call it as
    `criterion(net_output, target)`. Both are (B, C, ...), with a channel for each region. The loss
    applies a sigmoid, so the regions may overlap.

    Args:
        bce_kwargs: Arguments for `torch.nn.BCEWithLogitsLoss`. `weight` and `pos_weight` save less
            memory.
        soft_dice_kwargs: Arguments for `dice_class`, such as `{"batch_dice": True}`.
        weight_ce: The factor of the binary cross-entropy.
        weight_dice: The factor of the Dice term.
        use_ignore_label: The target has one more channel, which is 1 at the voxels to leave out.
        dice_class: As in `DC_and_CE_loss`.

    Example:
        >>> criterion = DC_and_BCE_loss({}, {"smooth": 1e-5})
        >>> round(criterion(torch.zeros(1, 1, 4), torch.tensor([[[0, 0, 1, 1]]])).item(), 3)
        0.193
    """

    def __init__(
        self,
        bce_kwargs: dict[str, Any],
        soft_dice_kwargs: dict[str, Any],
        weight_ce: float = 1,
        weight_dice: float = 1,
        use_ignore_label: bool = False,
        dice_class: Any = MemoryEfficientSoftDiceLoss,
    ) -> None:
        super().__init__(dice_class, torch.sigmoid, soft_dice_kwargs)
        self.weight_ce, self.weight_dice = weight_ce, weight_dice
        self.use_ignore_label = use_ignore_label
        unreduced: dict[str, Any] = {"reduction": "none"} if use_ignore_label else {}
        self.ce = nn.BCEWithLogitsLoss(**bce_kwargs | unreduced)

    def forward(self, net_output: Tensor, target: Tensor) -> Tensor:
        """The loss against (B, C, ...) regions. `use_ignore_label` adds one more channel."""
        mask = None
        if self.use_ignore_label:
            target, mask = target[:, :-1], target[:, -1:] != 1
        if target.shape != net_output.shape:
            raise ValueError(
                f"the regions in target have shape {tuple(target.shape)} "
                f"but net_output has shape {tuple(net_output.shape)}"
            )
        plain = self.ce.weight is None and self.ce.pos_weight is None and not target.requires_grad
        fused = plain and (mask is not None or self.ce.reduction == "mean")
        options = {"check_target": False, "cross_entropy": fused}
        sums = sums_of(net_output, target.detach(), "sigmoid", mask, **options)
        formula = _formula_of(self.dc, self._activation)
        dice = self.dc(net_output, target, loss_mask=mask) if formula is None else formula(sums)

        dtype = working_type(net_output)
        # With a mask, nnU-Net divides by the voxels alone, and not by the regions too.
        size = sums.count.sum() if mask is None else sums.count[:, 0].sum()
        if fused:
            entropy = ratio(sums.cross_entropy.sum(), size, empty=0.0)
        else:
            entropy = self.ce(net_output.to(dtype), target.to(dtype))
            entropy = entropy if mask is None else ratio((entropy * mask).sum(), size, empty=0.0)
        return self.weight_ce * entropy.to(dtype) + self.weight_dice * dice


class _TopKLoss(nn.CrossEntropyLoss):
    """nnU-Net's `TopKLoss`: the mean cross-entropy of the hardest k percent of the voxels."""

    def __init__(
        self,
        weight: Tensor | None = None,
        ignore_index: int = -100,
        k: float = 10,
        label_smoothing: float = 0,
    ) -> None:
        super().__init__(weight, None, ignore_index, None, "none", label_smoothing)
        if not 0 < k <= 100:
            raise ValueError(f"k is a percentage, so it must be above 0 and at most 100, not {k}")
        self.k = k

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        """The loss against (B, 1, ...) labels, by PyTorch's own cross-entropy."""
        terms = super().forward(input.to(working_type(input)), target[:, 0].long())
        return self.mean_of_largest(terms)

    def weighted(self, terms: Tensor, labels: Tensor, n_classes: int) -> Tensor:
        """Multiply each voxel's term by the weight of its label."""
        if self.weight is None:
            return terms
        if self.weight.shape != (n_classes,):
            shape = tuple(self.weight.shape)
            raise ValueError(f"weight has shape {shape} but there are {n_classes} classes")
        weights = copy_to(self.weight.to(terms.dtype), terms.device)
        return terms * weights[labels.long().clamp(0, n_classes - 1)]

    def mean_of_largest(self, terms: Tensor) -> Tensor:
        """The mean of the largest k percent of the terms, of which there is at least one."""
        count = max(1, int(terms.numel() * self.k / 100))
        return terms.flatten().topk(count, sorted=False).values.mean()


class DC_and_topk_loss(_LabelLoss):
    """A drop-in for nnU-Net's loss that takes the cross-entropy of the hardest voxels only.

    The original is in `nnunetv2.training.loss.compound_losses`. The call and the other arguments
    are those of `DC_and_CE_loss`. To rank the voxels it keeps one value for each, but the gradient
    is still the only tensor of the logits' size.

    Args:
        soft_dice_kwargs: Arguments for `SoftDiceLoss`.
        ce_kwargs: `k`, the percentage of the batch's voxels that count, which is 10 by default.
            Also `weight`, `ignore_index`, and `label_smoothing`, which saves less memory.

    Example:
        >>> criterion = DC_and_topk_loss({"smooth": 1e-5}, {"k": 50})
        >>> round(criterion(torch.zeros(1, 2, 4), torch.tensor([[[0, 0, 1, 1]]])).item(), 3)
        0.193
    """

    def __init__(
        self,
        soft_dice_kwargs: dict[str, Any],
        ce_kwargs: dict[str, Any],
        weight_ce: float = 1,
        weight_dice: float = 1,
        ignore_label: int | None = None,
    ) -> None:
        super().__init__(SoftDiceLoss, _softmax, soft_dice_kwargs)
        self.weight_ce, self.weight_dice = weight_ce, weight_dice
        self.ignore_label = ignore_label
        ignoring: dict[str, Any] = {} if ignore_label is None else {"ignore_index": ignore_label}
        self.ce = _TopKLoss(**ce_kwargs | ignoring)

    def forward(self, net_output: Tensor, target: Tensor) -> Tensor:
        """The loss of (B, C, ...) logits against (B, 1, ...) labels."""
        check_input("net_output", net_output)
        (batch, n_classes, *sides), dtype = net_output.shape, working_type(net_output)
        if tuple(target.shape) not in ((batch, 1, *sides), (batch, *sides)):
            raise ValueError(
                f"target has shape {tuple(target.shape)}, but net_output of shape "
                f"{tuple(net_output.shape)} needs labels of shape {(batch, 1, *sides)}"
            )
        if n_classes == 1:
            raise ValueError("net_output has one channel, whose softmax is 1; use DC_and_BCE_loss")
        labels = target.detach() if target.ndim < net_output.ndim else target.detach()[:, 0]
        x, terms = net_output, None
        if self.weight_ce != 0 and self._can_share_the_gradient(x, labels):
            x, terms = VoxelCrossEntropy.apply(x, labels, self.ce.ignore_index)
        options = {"check_target": self.check_target, "ignore_index": self.ignore_label}
        sums = sums_of(x, labels, "softmax", None, **options)

        loss = net_output.new_zeros((), dtype=dtype)
        if self.weight_dice != 0:
            loss = loss + self.weight_dice * self._dice(sums, net_output, target)
        if terms is not None:
            terms = self.ce.weighted(terms, labels, n_classes)
            loss = loss + self.weight_ce * self.ce.mean_of_largest(terms)
        elif self.weight_ce != 0:
            loss = loss + self.weight_ce * self.ce(net_output, labels.unsqueeze(1))
        return loss

    def _can_share_the_gradient(self, x: Tensor, labels: Tensor) -> bool:
        """Whether `VoxelCrossEntropy` can take the place of `self.ce`."""
        if (
            type(self.ce) is not _TopKLoss
            or self.ce.label_smoothing
            or torch.compiler.is_compiling()
        ):
            return False
        return not (is_wrapped(x) or is_wrapped(labels) or needs_plain_autograd(x))
