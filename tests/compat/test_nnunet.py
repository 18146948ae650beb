import copy
import functools
import inspect
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from support import MiB, assert_same_loss, value_and_gradient
from torchdiet import track_memory
from torchdiet.compat import nnunet as ours
from torchdiet.compat.shared import recognise
from torchdiet.dice import tiling

pytest.importorskip("nnunetv2", reason="pip install --no-deps nnunetv2")
from nnunetv2.training.loss import compound_losses, dice
from nnunetv2.utilities.helpers import softmax_helper_dim1


def peer(name):
    return getattr(dice if "Soft" in name else compound_losses, name)


class Doubled(dice.MemoryEfficientSoftDiceLoss):
    def forward(self, x, y, loss_mask=None):
        return 2 * super().forward(x, y, loss_mask)


def draw_case(data):
    def choose(*options):
        return data.draw(st.sampled_from(options))

    torch.manual_seed(data.draw(st.integers(0, 999)))
    shape = (choose(2, 1), 3, *data.draw(st.lists(st.integers(3, 7), min_size=2, max_size=3)))
    logits = torch.randn(shape, dtype=choose(torch.float32, torch.float64))
    labels = torch.randint(choose(3, 2), (shape[0], 1, *shape[2:]))
    options = {"batch_dice": choose(False, True), "do_bg": choose(True, False), "ddp": False}
    return choose, logits, labels, options | {"smooth": choose(1.0, 1e-5, 0)}


@pytest.mark.parametrize("name", ours.__all__)
def test_the_same_arguments_and_defaults(name):
    actual, expected = (
        [
            (p.name, getattr(p.default, "__name__", p.default))
            for function in (kind, kind.forward)
            for p in inspect.signature(function).parameters.values()
        ]
        for kind in (getattr(ours, name), peer(name))
    )
    assert actual == expected


@settings(max_examples=200)
@given(st.data())
def test_the_dice_losses_match(data):
    choose, logits, labels, options = draw_case(data)
    name = choose("MemoryEfficientSoftDiceLoss", "SoftDiceLoss")
    if name == "SoftDiceLoss":
        options["clip_tp"] = choose(None, 3.0)
    options["apply_nonlin"] = choose(softmax_helper_dim1, torch.sigmoid, None, F.softplus)
    logits = logits if options["apply_nonlin"] else logits.sigmoid()
    dense = torch.rand(logits.shape)
    target = choose(
        labels, labels[:, 0], labels.to(torch.int16), labels.float(), dense, dense < 0.5
    )
    mask = choose(None, torch.rand(labels.shape) < 0.7, torch.rand(labels.shape))
    assert_same_loss(getattr(ours, name)(**options), peer(name)(**options), logits, target, mask)


def assert_compounds_match(choose, name, options, logits, target):
    options |= {"weight_ce": choose(1, 0, 0.5), "weight_dice": choose(1, 2.0)}
    options |= choose({}, *({"dice_class": k} for k in (dice.MemoryEfficientSoftDiceLoss, Doubled)))
    losses = (kind(**copy.deepcopy(options)) for kind in (getattr(ours, name), peer(name)))
    # From float64 logits, nnU-Net's sum is float32 or float64 depending on the target's values.
    assert_same_loss(*losses, logits, target, check_dtype=logits.dtype == torch.float32)


@settings(max_examples=200)
@given(st.data())
def test_dice_and_cross_entropy_matches(data):
    choose, logits, labels, dice_options = draw_case(data)
    weight = torch.rand(3, dtype=logits.dtype) + 0.1
    extras = [
        {"weight": weight},
        {"label_smoothing": 0.1},
        {"reduction": "sum"},
        {"ignore_index": 2},
    ]
    options = {"soft_dice_kwargs": dice_options, "ce_kwargs": choose({}, *extras)}
    if (ignored := choose(None, 3, 255)) is not None:
        options["ignore_label"] = labels[torch.rand(labels.shape) < choose(0.3, 1.0)] = ignored
    assert_compounds_match(
        choose, "DC_and_CE_loss", options, logits, choose(labels, labels.float())
    )


@settings(max_examples=200)
@given(st.data())
def test_dice_and_binary_cross_entropy_matches(data):
    choose, logits, labels, dice_options = draw_case(data)
    extras = [{"pos_weight": torch.rand(3, *[1] * (logits.ndim - 2))}, {"reduction": "sum"}]
    options = {"soft_dice_kwargs": dice_options, "bce_kwargs": choose({}, {}, *extras)}
    target = torch.rand(logits.shape) < 0.4
    if choose(False, True):
        options["use_ignore_label"] = True
        target = torch.cat([target, torch.rand(labels.shape) < choose(0.3, 1.0)], dim=1)
    assert_compounds_match(
        choose, "DC_and_BCE_loss", options, logits, choose(target, target.float())
    )


def as_the_trainer_builds_it():
    options = {"batch_dice": True, "smooth": 1e-5, "do_bg": False, "ddp": False}
    loss = ours.DC_and_CE_loss(
        options, {}, ignore_label=40, dice_class=dice.MemoryEfficientSoftDiceLoss
    )
    loss.dc = torch.compile(loss.dc, backend="eager")
    return loss


@pytest.mark.parametrize(
    "make",
    [as_the_trainer_builds_it, lambda: ours.MemoryEfficientSoftDiceLoss(softmax_helper_dim1)],
)
def test_the_common_cases_allocate_only_the_gradient(make):
    logits = torch.randn(1, 40, 96, 96, 64).half().requires_grad_()
    labels, loss = torch.randint(40, (1, 1, 96, 96, 64), dtype=torch.int16), make()
    with track_memory("cpu") as run:
        loss(logits, labels).backward()
    assert run.added_bytes <= logits.nbytes + 12 * MiB


def test_compiles_to_one_graph():
    logits, labels = torch.randn(2, 3, 8, 8), torch.randint(4, (2, 1, 8, 8))
    loss = ours.DC_and_CE_loss({}, {}, ignore_label=3)
    assert_same_loss(torch.compile(loss, fullgraph=True, backend="aot_eager"), loss, logits, labels)
    compiled = torch.compile(loss.dc, fullgraph=True, backend="aot_eager")
    assert_same_loss(compiled, loss.dc, logits, labels % 3, labels < 3)


@pytest.mark.parametrize(
    ("function", "name"),
    [
        (softmax_helper_dim1, "softmax"),
        (lambda x: F.softmax(x, dim=1), "softmax"),
        (functools.partial(torch.softmax, dim=1), "softmax"),
        (torch.nn.Softmax(1), "softmax"),
        (F.sigmoid, "sigmoid"),
        (torch.sigmoid, "sigmoid"),
        (lambda x: x.softmax(2), None),
        (lambda x: x.softmax(1, dtype=torch.float16), None),
        (lambda x: x.clamp(-50, 50).softmax(1), None),
        (lambda x: x.softmax(1) if x.shape[1] > 1 else x.sigmoid(), None),
        (lambda x: x, None),
    ],
)
def test_only_a_plain_activation_is_fused(function, name):
    assert recognise(function) == name


def test_a_mask_that_needs_a_gradient_gets_it_even_where_it_is_zero():
    logits, labels = torch.randn(2, 3, 8), torch.randint(3, (2, 1, 8))
    mask = (torch.rand(2, 1, 8) * (torch.arange(8) % 2)).requires_grad_()
    g = F.one_hot(labels[:, 0], 3).mT
    hits, predicted, actual = (
        (mask * x).sum(2) for x in (logits.softmax(1) * g, logits.softmax(1), g)
    )
    expected = -((2 * hits + 1) / (predicted + actual + 1)).mean()
    loss = ours.MemoryEfficientSoftDiceLoss(softmax_helper_dim1)(logits, labels, mask)
    torch.testing.assert_close(*(torch.autograd.grad(x, mask) for x in (loss, expected)))


def test_a_replaced_activation_is_honoured():
    losses = ours.MemoryEfficientSoftDiceLoss(torch.sigmoid), dice.MemoryEfficientSoftDiceLoss()
    for loss in losses:
        loss.apply_nonlin = F.softplus
    assert_same_loss(*losses, torch.randn(2, 3, 8), torch.randint(3, (2, 1, 8)))


def test_an_activation_that_changes_with_its_state_is_honoured():
    temperature = [1]

    def activation(x):
        return (x if temperature == [1] else x / temperature[0]).softmax(1)

    losses = [side.MemoryEfficientSoftDiceLoss(activation) for side in (ours, dice)]
    temperature[0] = 0.1
    assert_same_loss(*losses, torch.randn(2, 3, 8), torch.randint(3, (2, 1, 8)))


def test_labels_of_another_shape_are_an_error():
    with pytest.raises(ValueError, match=r"\(2, 1, 4\) but logits of shape \(2, 3, 8\)"):
        ours.MemoryEfficientSoftDiceLoss()(torch.rand(2, 3, 8), torch.zeros(2, 1, 4))


@pytest.mark.parametrize("label", [255, -1, 0.5])
def test_with_a_learned_mask_a_label_that_is_no_class_counts_for_none(label):
    logits, labels = torch.randn(2, 3, 8), torch.randint(3, (2, 1, 8)).float()
    labels[..., :2] = label
    one_hot, mask = (labels == torch.arange(3)[:, None]).float(), torch.rand(2, 1, 8)
    loss = ours.SoftDiceLoss(torch.nn.Softmax(1), ddp=False)
    expected = loss(logits, one_hot, mask)
    torch.testing.assert_close(loss(logits, labels, mask.requires_grad_()), expected)


@pytest.mark.filterwarnings("ignore:size_average and reduce")
@settings(max_examples=200)
@given(st.data())
def test_dice_and_top_k_matches(data):
    choose, logits, labels, dice_options = draw_case(data)
    weight = torch.rand(3, dtype=logits.dtype) + 0.1
    extras = choose({}, {"weight": weight}, {"label_smoothing": 0.1}, {"ignore_index": 2})
    options = {"weight_ce": choose(1, 0, 0.5), "weight_dice": choose(1, 2.0, 0)}
    options["weight_dice"] += not options["weight_ce"]  # nnU-Net's loss must be a tensor
    options |= {"soft_dice_kwargs": dice_options, "ce_kwargs": {"k": choose(15, 100)} | extras}
    if choose(False, True):
        options["ignore_label"], share = 3, choose(0.3, 0.95)
        labels.flatten()[1:][torch.rand(labels.numel() - 1) < share] = 3
    logits = choose(logits, logits.movedim(1, -1).contiguous().movedim(-1, 1))
    target = choose(labels, labels.float(), labels.to(torch.int16))
    kinds = ours.DC_and_topk_loss, peer("DC_and_topk_loss")
    with mock.patch.object(tiling, "CPU_CHUNK", choose(2**21, 400)):
        losses = (kind(**copy.deepcopy(options)) for kind in kinds)
        assert_same_loss(*losses, logits, target, check_dtype=logits.dtype == torch.float32)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_top_k_makes_one_gradient_and_a_few_values_for_each_voxel(dtype):
    logits = torch.randn(1, 80, 96, 96, 64).to(dtype).requires_grad_()
    labels = torch.randint(81, (1, 1, 96, 96, 64))
    loss = ours.DC_and_topk_loss({}, {}, ignore_label=80)
    with track_memory("cpu") as run:
        loss(logits, labels).backward()
    assert run.added_bytes <= logits.nbytes + 8 * labels.numel() + 20 * MiB


def test_top_k_ignores_nan_at_ignored_voxels_and_backward_can_be_repeated(device):
    logits, labels = torch.randn(2, 3, 20), torch.randint(3, (2, 1, 20))
    loss, labels[..., :5] = ours.DC_and_topk_loss({}, {"k": 50}, ignore_label=3), 3
    expected = value_and_gradient(loss, logits, labels)
    logits[..., :5] = torch.nan
    x = logits.to(device).requires_grad_()
    value = loss(x, labels.to(device))
    for _ in range(2):
        actual = value, *torch.autograd.grad(value, x, retain_graph=True)
        torch.testing.assert_close(actual, expected, check_device=False)


def test_top_k_works_compiled_and_under_torch_func():
    logits, labels = torch.randn(2, 3, 8, 8), torch.randint(3, (2, 1, 8, 8))
    loss = ours.DC_and_topk_loss({}, {})
    assert_same_loss(torch.compile(loss, fullgraph=True, backend="aot_eager"), loss, logits, labels)
    expected = value_and_gradient(loss, logits, labels)[1]
    torch.testing.assert_close(torch.func.grad(loss)(logits, labels), expected)
    torch.testing.assert_close(
        torch.vmap(loss)(logits[None], labels[None])[0], loss(logits, labels)
    )


@pytest.mark.filterwarnings("ignore:size_average and reduce")
def test_the_top_k_term_can_be_called_or_replaced():
    logits, labels = torch.randn(2, 3, 8, 8), torch.randint(3, (2, 1, 8, 8))
    loss, stock = ours.DC_and_topk_loss({}, {}), peer("DC_and_topk_loss")({}, {"k": 20})
    assert_same_loss(loss.ce, peer("TopKLoss")(), logits, labels)
    loss.ce = stock.ce
    assert_same_loss(loss, stock, logits, labels)


@pytest.mark.parametrize(
    ("options", "target", "message"),
    [
        ({"k": 0}, torch.zeros(1, 1, 4), "k is a percentage"),
        ({"weight": torch.ones(2)}, torch.zeros(1, 1, 4), "there are 3 classes"),
        ({}, torch.zeros(1, 3, 4), r"needs labels of shape \(1, 1, 4\)"),
        ({}, torch.full((1, 1, 4), 7), "label 7"),
    ],
)
def test_bad_input_to_top_k_is_explained(options, target, message):
    with pytest.raises(ValueError, match=message):
        ours.DC_and_topk_loss({}, options)(torch.zeros(1, 3, 4), target)
