"""The forms in which people use the Dice loss, each with the peer that it replaces."""

import copy
import importlib
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor

from benchmarks.baselines import smp_losses
from torchdiet import DiceLoss
from torchdiet.compat import monai, nnunet, smp
from torchdiet.dice.kernels.numba_.backend import NumbaBackend

Shape = tuple[int, ...]


class Form(NamedTuple):
    """A loss and its target.

    Attributes:
        loss: Takes the logits and the inputs.
        inputs: For a shape of logits, the target and any mask, on the default device.
        shape: A shape at which people use this form.
        peer: Makes the loss that ours replaces, if there is one.
    """

    loss: Callable[..., Tensor]
    inputs: Callable[[Shape], tuple[Tensor, ...]]
    shape: Shape
    peer: Callable[[], Callable[..., Tensor]] | None = None


def on_the_torch_back_end() -> AbstractContextManager:
    """Make the drop-ins, which take no `backend`, use the one that a GPU gets."""

    def decline(*_: Any) -> bool:  # a Mock would keep its arguments alive
        return False

    return mock.patch.object(NumbaBackend, "accepts", decline)


def _labels(shape: Shape, extra: int = 0) -> tuple[Tensor]:
    return (torch.randint(shape[1] + extra, (shape[0], 1, *shape[2:])),)


def _with_gaps(shape: Shape) -> tuple[Tensor]:
    """Labels of which a few are -1."""
    return (_labels(shape, extra=1)[0] - 1,)


def _one_hot(shape: Shape) -> tuple[Tensor]:
    return (torch.zeros(shape).scatter_(1, *_labels(shape), 1),)


def _flags(shape: Shape) -> tuple[Tensor]:
    return (torch.empty(shape).bernoulli_(0.3),)


def _regions_and_gaps(shape: Shape) -> tuple[Tensor]:
    return (torch.empty(shape[0], shape[1] + 1, *shape[2:], dtype=torch.bool).bernoulli_(0.3),)


def _soft(shape: Shape) -> tuple[Tensor]:
    return (torch.rand(shape),)


def _weighted(inputs: Callable[[Shape], tuple[Tensor]]) -> Callable[[Shape], tuple[Tensor, ...]]:
    return lambda shape: (*inputs(shape), torch.rand(shape[0], 1, *shape[2:]))


def _drop_in(kind: type, inputs: Callable, shape: Shape, *arguments: Any, **options: Any) -> Form:
    def peer() -> Callable[..., Tensor]:
        if kind.__module__ == smp.__name__:
            module = smp_losses()
        elif kind.__module__ == monai.__name__:
            module = importlib.import_module("monai.losses")
        else:  # which imports nnU-Net's Dice losses too
            module = importlib.import_module("nnunetv2.training.loss.compound_losses")
        return getattr(module, kind.__name__)(*copy.deepcopy(arguments), **options)

    return Form(kind(*arguments, **options), inputs, shape, peer)


def with_classes(form: Form, shape: Shape) -> Shape:
    """This shape of logits, or for a binary form as many logits in one channel."""
    return (shape[0] * shape[1], 1, *shape[2:]) if form.shape[1] == 1 else shape


def _regions(logits: Tensor, labels: Tensor) -> Tensor:
    regions = [[0, label] for label in range(logits.shape[1])]
    return DiceLoss(activation="sigmoid", regions=regions, lambda_ce=1.0)(logits, labels)


def _masked(logits: Tensor, target: Tensor, mask: Tensor) -> Tensor:
    return DiceLoss(lambda_ce=1.0)(logits, target, mask=mask)


_ORGANS, _TUMOURS, _PICTURES = (2, 14, 96, 96, 96), (2, 3, 128, 128, 128), (16, 1, 512, 512)
_FROM_LABELS = {"softmax": True, "to_onehot_y": True}
_AS_TRAINED = {"batch_dice": True, "smooth": 1e-5, "do_bg": False, "ddp": False}

FORMS = {
    "Dice, labels": Form(DiceLoss(), _labels, _ORGANS),
    "Dice + CE, labels with gaps": Form(
        DiceLoss(lambda_ce=1.0, ignore_index=-1), _with_gaps, _ORGANS
    ),
    "The same with sigmoid": Form(
        DiceLoss(lambda_ce=1.0, ignore_index=-1, activation="sigmoid"), _with_gaps, _ORGANS
    ),
    "Dice + BCE, regions from labels": Form(_regions, _labels, _TUMOURS),
    "Dice + CE, soft target, float mask": Form(_masked, _weighted(_soft), _ORGANS),
    "Dice + BCE, soft target with gaps": Form(
        DiceLoss(lambda_ce=1.0, ignore_index=-1, activation="sigmoid"), _soft, _ORGANS
    ),
    "MONAI: Dice + CE, labels": _drop_in(monai.DiceCELoss, _labels, _ORGANS, **_FROM_LABELS),
    "MONAI: Dice + CE, one-hot target": _drop_in(monai.DiceCELoss, _one_hot, _ORGANS, softmax=True),
    "MONAI: sigmoid, squared": _drop_in(
        monai.DiceLoss, _flags, _TUMOURS, sigmoid=True, squared_pred=True
    ),
    "MONAI: binary Dice + BCE": _drop_in(monai.DiceCELoss, _flags, _PICTURES, sigmoid=True),
    "MONAI: Dice + focal, labels": _drop_in(monai.DiceFocalLoss, _labels, _ORGANS, **_FROM_LABELS),
    "MONAI: soft target": _drop_in(monai.DiceLoss, _soft, _ORGANS, softmax=True, soft_label=True),
    "nnU-Net: Dice, float mask": _drop_in(
        nnunet.MemoryEfficientSoftDiceLoss,
        _weighted(_labels),
        _ORGANS,
        torch.nn.Softmax(1),
        **_AS_TRAINED,
    ),
    "nnU-Net: Dice + BCE, regions with gaps": _drop_in(
        nnunet.DC_and_BCE_loss, _regions_and_gaps, _TUMOURS, {}, _AS_TRAINED, use_ignore_label=True
    ),
    "nnU-Net: Dice + top-k CE": _drop_in(
        nnunet.DC_and_topk_loss, _labels, _ORGANS, _AS_TRAINED, {}
    ),
    "smp: multiclass Dice": _drop_in(smp.DiceLoss, _labels, (16, 14, 256, 256), "multiclass"),
    "smp: binary Jaccard": _drop_in(smp.JaccardLoss, _flags, _PICTURES, "binary"),
}
