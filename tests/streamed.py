"""The losses that `slabwise` streams, each with a maker of its target and its keywords."""

import copy
import functools

import torch
import torch.nn.functional as F
from torch import nn

from torchdiet import DiceLoss, dice_sums, slabwise
from torchdiet.compat import monai, nnunet, smp

CLASSES = 3


def labels(shape, end=CLASSES, channel=False, dtype=torch.long):
    return torch.randint(end, (shape[0], *[1] * channel, *shape[2:])).to(dtype)


def soft(shape):
    return torch.randn(shape, dtype=torch.float64).softmax(1)


def flags(shape):
    return torch.rand(shape) > 0.3


def weights():
    return torch.tensor([0.5, 1.0, 3.0], dtype=torch.float64)


def voxel_mask(shape):
    return {"mask": flags((shape[0], *shape[2:]))}


def masked(function):
    return lambda output, target, mask: (
        (function(output, target, reduction="none") * mask).sum() / mask.sum()
    )


def focal_tversky(output, target):
    return ((1 - dice_sums(output, target).tversky(0.3, 0.7)) ** 0.75).mean()


column = functools.partial(labels, channel=True)
with_gaps = functools.partial(labels, end=CLASSES + 1)
FROM_LABELS = {"softmax": True, "to_onehot_y": True}
BATCH = {"batch_dice": True, "do_bg": False, "smooth": 1e-5}

# Each is a loss, a function from the output's shape to a target, and perhaps one to keywords.
STREAMED = {
    "Dice": (DiceLoss(), labels),
    "Dice + cross-entropy": (DiceLoss(lambda_ce=1.0), functools.partial(column, dtype=torch.uint8)),
    "Dice on torch": (DiceLoss(lambda_ce=1.0, backend="torch"), labels),
    "Dice, ignoring": (DiceLoss(lambda_ce=0.5, ignore_index=CLASSES, skip_absent=True), with_gaps),
    "Dice, masked": (DiceLoss(lambda_ce=1.0, batch_dice=True), labels, voxel_mask),
    "Dice, weighted": (
        DiceLoss(class_weight=weights(), include_background=False),
        functools.partial(labels, dtype=torch.float32),
        lambda shape: {"mask": soft(shape), "class_mask": torch.eye(shape[0], CLASSES) == 0},
    ),
    "Dice, soft": (DiceLoss(lambda_ce=1.0), soft),
    "Dice, regions": (
        DiceLoss(activation="sigmoid", regions=[[1, 2, 3], [2, 3], 3], lambda_ce=1.0),
        with_gaps,
    ),
    "Dice of probabilities": (lambda x, y: DiceLoss(activation=None)(x.sigmoid(), y), flags),
    "Dice of converted labels": (lambda x, y: DiceLoss()(x, y.long()[:, 0].clamp(max=1)), column),
    "a formula of the user's": (focal_tversky, labels),
    "MONAI's Dice + cross-entropy": (monai.DiceCELoss(**FROM_LABELS, weight=weights()), column),
    "MONAI's, smoothed": (monai.DiceCELoss(**FROM_LABELS, label_smoothing=0.1), column),
    "MONAI's, one-hot": (monai.DiceLoss(sigmoid=True, squared_pred=True, ignore_index=1), flags),
    "MONAI's, unreduced": (monai.DiceLoss(other_act=torch.tanh, reduction="none"), soft),
    "MONAI's Tversky": (monai.TverskyLoss(softmax=True, soft_label=True, batch=True), soft),
    "MONAI's generalised": (monai.GeneralizedDiceLoss(**FROM_LABELS), column),
    "MONAI's focal": (monai.DiceFocalLoss(**FROM_LABELS, alpha=0.25, weight=weights()), column),
    "MONAI's focal, apart": (monai.DiceFocalLoss(other_act=torch.tanh, gamma=0.5), soft),
    "smp's Dice": (smp.DiceLoss("multiclass", ignore_index=CLASSES, classes=[1, 2]), with_gaps),
    "smp's Jaccard": (smp.JaccardLoss("multilabel", log_loss=True), soft),
    "smp's Tversky": (smp.TverskyLoss("multiclass", beta=0.7, gamma=2.0), column),
    "smp's, binary": (
        lambda x, y: smp.DiceLoss("binary")(x[:, :1], y),
        functools.partial(labels, end=2),
    ),
    "nnU-Net's top k": (
        nnunet.DC_and_topk_loss(BATCH, {"k": 30}, ignore_label=CLASSES),
        functools.partial(with_gaps, channel=True, dtype=torch.int16),
    ),
    "nnU-Net's": (
        nnunet.DC_and_CE_loss(BATCH, {}, ignore_label=CLASSES),
        functools.partial(with_gaps, channel=True, dtype=torch.int16),
    ),
    "nnU-Net's, regions": (
        nnunet.DC_and_BCE_loss({}, BATCH, use_ignore_label=True),
        lambda shape: flags((shape[0], CLASSES + 1, *shape[2:])),
    ),
    "nnU-Net's Dice alone": (
        nnunet.SoftDiceLoss(nn.Softmax(1)),
        column,
        lambda shape: {"loss_mask": flags((shape[0], 1, *shape[2:]))},
    ),
    "cross-entropy": (F.cross_entropy, labels),
    "cross-entropy, with options": (
        nn.CrossEntropyLoss(weights(), ignore_index=CLASSES, label_smoothing=0.2),
        with_gaps,
    ),
    "cross-entropy, summed": (nn.CrossEntropyLoss(reduction="sum", ignore_index=1), labels),
    "cross-entropy, soft": (nn.CrossEntropyLoss(weights(), label_smoothing=0.1), soft),
    "cross-entropy, masked": (masked(F.cross_entropy), labels, voxel_mask),
    "negative log likelihood": (lambda x, y: F.nll_loss(x.log_softmax(1), y), labels),
    "binary cross-entropy": (nn.BCEWithLogitsLoss(), soft),
    "squared error": (nn.MSELoss(), soft),
    "squared error, weighted": (F.mse_loss, soft, lambda shape: {"weight": soft(shape)}),
    "squared error, masked": (masked(F.mse_loss), soft, lambda shape: {"mask": flags(shape)}),
    "absolute error": (nn.L1Loss(reduction="sum"), soft),
    "absolute error, weighted": (F.l1_loss, soft, lambda shape: {"weight": soft(shape)}),
    "Huber's": (nn.HuberLoss(delta=0.1), soft),
}


def case(name, shape, device="cpu", dtype=torch.float64):
    """The loss, and the keywords of a call with it."""
    loss, target, *others = STREAMED[name]
    keywords = {"target": target(shape), **(others[0](shape) if others else {})}
    loss = copy.deepcopy(loss).to(device, dtype) if isinstance(loss, nn.Module) else loss
    return loss, {
        key: value.to(device, dtype if value.dtype == torch.float64 else None)
        for key, value in keywords.items()
    }


def _trained(module):
    return [parameter for parameter in module.parameters() if parameter.requires_grad]


def assert_same_step(net, x, loss, keywords, **options):
    """The wrapper's loss and gradients are the plain model's to 1e-10. Returns the wrapper."""
    plain, others = copy.deepcopy(net), dict(keywords)
    model = slabwise(net, loss=loss, **options)
    torch.manual_seed(1)
    expected = loss(plain(x), others.pop("target"), **others)
    torch.manual_seed(1)
    actual = model(x, **keywords)
    torch.testing.assert_close(actual, expected, rtol=1e-10, atol=0)
    scale = torch.rand_like(expected) + 0.5
    ours, theirs = (
        torch.autograd.grad(value, _trained(module), scale, materialize_grads=True)
        for value, module in ((actual, net), (expected, plain))
    )
    largest = max(gradient.abs().max().item() for gradient in theirs)
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-10 * largest)
    return model
