"""The losses, `edit` and prediction on Apple's GPU, and on a CPU that is held to its limits."""

import contextlib
import copy
from pathlib import Path

import pytest
import torch

import torchdiet
from mps import NotOnMPS, like_mps
from support import relative_error
from ties import assert_labels_of, resampled
from torchdiet import DeepSupervision, DiceHead, DiceLoss, capabilities, dice_sums, edit
from torchdiet.compat import monai, nnunet, smp
from torchdiet.dice import tiling
from torchdiet.dice.kernels import dispatch, label_sums
from torchdiet.dice.kernels.torch_.backend import TorchBackend
from torchdiet.dice.task import Task

SHAPE = (2, 3, 6, 10, 7)


@pytest.fixture(params=["imitated", pytest.param("real", marks=pytest.mark.mps)])
def apple(request, monkeypatch):
    """A device, and the context in which to use it. Chunks are small, so there are several."""
    monkeypatch.setattr(tiling, "GPU_CHUNK", 3000)
    if request.param == "imitated":
        return "cpu", like_mps
    return "mps", contextlib.nullcontext


def assert_matches_float64(apple, function, dtype=torch.float32, tolerance=2e-5):
    """`function(x, labels)`, and its gradients, against the CPU's in float64."""
    x, labels = torch.randn(SHAPE).to(dtype), torch.randint(3, (2, 1, *SHAPE[2:]))

    def run(x, where, context):
        call, parameters = function, []
        if isinstance(function, torch.nn.Module):
            call = copy.deepcopy(function).to(where)
            parameters = list(call.parameters())
        with context():
            value = call(x.requires_grad_(), labels.to(x.device))
            return value, *torch.autograd.grad(1024 * value.sum(), [x, *parameters])

    device, context = apple
    expected = run(x.double(), torch.float64, contextlib.nullcontext)
    actual = run(x.to(device), device, context)
    assert {tensor.device.type for tensor in actual} == {device}
    assert max(map(relative_error, actual, expected)) <= tolerance


def one_hot(labels):
    return labels == torch.arange(3, device=labels.device).view(3, 1, 1, 1)


def formulas(x, y):
    sums = dice_sums(x, y, squares=True, distance=True, cross_entropy=True)
    scores = sums.jaccard() + sums.squared_dice() + sums.over_batch().tversky(0.3, 0.7)
    return scores + sums.generalized_dice()[:, None] + (sums.distance + sums.cross_entropy) / 420


FROM_LABELS = {"softmax": True, "to_onehot_y": True}
LOSSES = {
    "plain": lambda: DiceLoss(),
    "ignoring": lambda: DiceLoss(lambda_ce=1.0, ignore_index=1, include_background=False),
    "weighted": lambda: DiceLoss(lambda_ce=1.0, class_weight=[1, 2, 3], batch_dice=True),
    "regions": lambda: DiceLoss(activation="sigmoid", regions=[[1, 2], 2, 0], lambda_ce=1.0),
    "masks": lambda: (
        lambda x, y: torchdiet.dice_loss(
            x, y.float(), mask=(y + 1) / 4, class_mask=torch.eye(2, 3), skip_absent=True
        )
    ),
    "soft": lambda: lambda x, y: torchdiet.dice_loss(x, one_hot(y) / 2 + 0.125, lambda_ce=1.0),
    "channels-last": lambda: (
        lambda x, y: torchdiet.dice_loss(x.to(memory_format=torch.channels_last_3d), y.byte())
    ),
    "formulas": lambda: formulas,
    "levels": lambda: lambda x, y: DeepSupervision(DiceLoss())([x, x[..., ::2, ::2, ::2]], y),
    "head": lambda: DiceHead(3, 5, lambda_ce=1.0, ignore_index=1),
    "sigmoid head": lambda: DiceHead(3, 2, activation="sigmoid", regions=[[1, 2], 2]),
    "coefficient": lambda: lambda x, y: torchdiet.dice_coefficient(x.sigmoid(), one_hot(y)),
    "monai Dice": lambda: monai.DiceLoss(**FROM_LABELS, squared_pred=True, weight=[1.0, 2.0, 3.0]),
    "monai DiceCE": lambda: monai.DiceCELoss(**FROM_LABELS, weight=torch.rand(3) + 1),
    "monai Tversky": lambda: monai.TverskyLoss(**FROM_LABELS, soft_label=True),
    "monai generalised": lambda: monai.GeneralizedDiceLoss(**FROM_LABELS),
    "monai focal": lambda: monai.DiceFocalLoss(**FROM_LABELS, gamma=0.5, alpha=0.25, weight=2.0),
    "smp": lambda: smp.TverskyLoss("multiclass", classes=[1, 2], class_weights=[1.0, 2.0, 3.0]),
    "nnunet top k": lambda: nnunet.DC_and_topk_loss({}, {}, ignore_label=2),
    "nnunet Dice": lambda: nnunet.SoftDiceLoss(torch.nn.Softmax(1), clip_tp=1.0),
    "nnunet CE": lambda: nnunet.DC_and_CE_loss({"batch_dice": True}, {}, ignore_label=2),
    "nnunet BCE": lambda: lambda x, y: nnunet.DC_and_BCE_loss({}, {})(x, one_hot(y)),
}


@pytest.mark.parametrize("name", LOSSES)
def test_each_loss(apple, name):
    assert_matches_float64(apple, LOSSES[name]())


@pytest.mark.parametrize("name", ["ignoring", "regions", "head"])
def test_half_precision(apple, name):
    assert_matches_float64(apple, LOSSES[name](), torch.float16, 2e-3)


def test_predictions_and_their_score(apple):
    device, context = apple
    head, features = DiceHead(3, 4), torch.randn(SHAPE)
    labels = torch.randint(-1, 4, (2, *SHAPE[2:]))
    expected = torchdiet.dice_score(head.predict(features), labels, 4, ignore_index=-1)
    with context():
        predicted = head.to(device).predict(features.to(device))
        actual = torchdiet.dice_score(predicted, labels.to(device), 4, ignore_index=-1)
    torch.testing.assert_close(actual.cpu(), expected)


@pytest.mark.parametrize("activation", ["softmax", "sigmoid"])
def test_labels_from_logits_and_from_windows(apple, activation):
    device, context = apple
    net, image = torch.nn.Conv3d(3, 5, 1), torch.randn(SHAPE)
    logits, options = net(image), {"size": (9, 9, 9), "activation": activation}
    with context():
        net, image = net.to(device), image.to(device)
        results = [
            torchdiet.labels_from_logits(logits.to(device), **options),
            torchdiet.predict(net, image, window=4, mirror=[0], **options),
        ]
    for labels in results:
        assert_labels_of(labels, resampled(logits, options["size"]), 1e-5)


def test_edit_with_repeated_points_and_snapshots(apple):
    def program(x, labels):
        points = edit(x)
        points[:, :, [0, 1, 0], [2, 2, 2]] = points[:, :, [3, 4, 5], [0, 1, 2]].sin()
        early = points.tensor()
        points[labels.flatten()[:9] % 2, 1] = 2 * points[0, 2]
        points[0, 0, 0, 0, ::2] = 0.5
        points[x.detach() > 1] = 3.0
        return early.square() + points.tensor()

    assert_matches_float64(apple, program)


@pytest.mark.parametrize(
    "operation",
    [
        lambda x: x.double(),
        lambda x: x.sum(dtype=torch.float64),
        lambda x: x.take(torch.tensor([0])),
        lambda x: torch._lazy_clone(x),
        lambda x: x.to(torch.float16, non_blocking=True),
        lambda x: x.copy_(x + 1, non_blocking=True),
    ],
)
def test_the_imitation_refuses(operation):
    with like_mps(), pytest.raises(NotOnMPS):
        operation(torch.ones(3))


def test_the_imitation_takes_the_branches_of_mps_and_sees_inside_our_operators(monkeypatch):
    logits, labels, cpu = torch.zeros(1, 2, 4), torch.zeros(1, 4), torch.device("cpu")
    with like_mps():
        assert dice_sums(logits, labels).actual.dtype == torch.float32
        task = Task(labels, None, None, "softmax", None, False, False, False)
        assert type(dispatch.choose("auto", [logits], task)) is TorchBackend
        for answer in (capabilities.widest_float, capabilities.can_clone_lazily):
            assert answer(cpu) == answer(torch.device("mps"))
        monkeypatch.setattr(label_sums, "complete", lambda _, sums: sums.double())
        with pytest.raises(NotOnMPS):
            dice_sums(logits, labels)
    assert logits.is_cpu


def test_only_one_function_makes_non_blocking_copies():
    """From the CPU to the CPU such a copy does nothing, so the imitation cannot see it."""
    sources = Path(torchdiet.__file__).parent.rglob("*.py")
    assert [p.name for p in sources if "non_blocking=" in p.read_text()] == ["capabilities.py"]
