"""Replacing the loss that a trainer has built by drop-ins with the same settings."""

import sys
from typing import Any

from nnunetv2.training.loss import compound_losses, dice
from nnunetv2.training.loss.deep_supervision import DeepSupervisionWrapper
from nnunetv2.training.loss.robust_ce_loss import RobustCrossEntropyLoss, TopKLoss
from torch import nn

from torchdiet._torch_private.compiled import uncompiled
from torchdiet.compat import nnunet as drop_ins

_DICE_LOSSES = (dice.MemoryEfficientSoftDiceLoss, dice.SoftDiceLoss)


def with_drop_ins(loss: Any, uses_every_output: bool) -> Any:
    """The same loss, made of drop-ins where there are any. A loss of another class stays.

    Args:
        uses_every_output: Whether an output of weight 0 must get a gradient of zeros, as
            DistributedDataParallel requires.
    """
    if type(loss) is DeepSupervisionWrapper:
        # The wrapper skips a weight of 0. It keeps the smallest float64, which is 0 in float32.
        least = sys.float_info.min if uses_every_output else 0.0
        weights = [float(weight) or least for weight in loss.weight_factors]
        return DeepSupervisionWrapper(with_drop_ins(loss.loss, uses_every_output), weights)
    if type(uncompiled(loss)) in _DICE_LOSSES:
        loss = uncompiled(loss)
        return getattr(drop_ins, type(loss).__name__)(loss.apply_nonlin, **_dice_options(loss))
    if type(dc := uncompiled(getattr(loss, "dc", None))) not in _DICE_LOSSES:
        return loss
    if type(loss) is compound_losses.DC_and_CE_loss and type(loss.ce) is RobustCrossEntropyLoss:
        options = _options(loss.ce, "weight ignore_index reduction label_smoothing")
        factors = loss.weight_ce, loss.weight_dice, loss.ignore_label
        return drop_ins.DC_and_CE_loss(_dice_options(dc), options, *factors, type(dc))
    is_top_k = type(loss) is compound_losses.DC_and_topk_loss and type(loss.ce) is TopKLoss
    if is_top_k and type(dc) is dice.SoftDiceLoss:
        options = _options(loss.ce, "weight ignore_index k label_smoothing")
        factors = loss.weight_ce, loss.weight_dice, loss.ignore_label
        return drop_ins.DC_and_topk_loss(_dice_options(dc), options, *factors)
    if type(loss) is compound_losses.DC_and_BCE_loss and type(loss.ce) is nn.BCEWithLogitsLoss:
        options = _options(loss.ce, "weight reduction pos_weight")
        factors = loss.weight_ce, loss.weight_dice, loss.use_ignore_label
        return drop_ins.DC_and_BCE_loss(options, _dice_options(dc), *factors, type(dc))
    return loss


def _dice_options(loss: nn.Module) -> dict[str, Any]:
    return _options(loss, "batch_dice do_bg smooth ddp clip_tp")


def _options(module: nn.Module, names: str) -> dict[str, Any]:
    return {name: getattr(module, name) for name in names.split() if hasattr(module, name)}
