"""`slabwise(net, loss=...)`: the loss inside the sweep."""

import copy
import pickle
import random
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from comparing import any_plan, least_budget, small
from streamed import CLASSES, STREAMED, assert_same_step, case, labels
from support import generated, relative_error, run_on_two_ranks
from torchdiet import (
    DeepSupervision,
    DiceHead,
    DiceLoss,
    UNet3d,
    dice_loss,
    estimate,
    find_leaks,
    slabwise,
    track_memory,
)
from torchdiet._torch_private.compiled import running_eagerly
from torchdiet.compat import nnunet
from torchdiet.slabs.execute import sweep_function
from torchdiet.slabs.trace import losses

pytestmark = pytest.mark.usefixtures("in_slabs")

SHAPE = 2, CLASSES, 6, 14, 8


@pytest.fixture
def x():
    return torch.randn(2, 1, *SHAPE[2:], dtype=torch.float64)


def shallow(dims=3, classes=CLASSES, head=1, bias=True):
    conv = nn.Conv3d if dims == 3 else nn.Conv2d
    layers = conv(1, 4, 3, padding=1), nn.GroupNorm(2, 4), nn.Tanh()
    return nn.Sequential(*layers, conv(4, classes, head, padding=head // 2, bias=bias))


def is_streamed(plan, shape):
    """Whether no tensor as large as the output is whole."""
    size = 4 * torch.Size(shape).numel()
    return all(op.nbytes < size for op in plan.whole) and not plan.is_plain


@pytest.mark.parametrize("name", STREAMED)
def test_each_loss_is_streamed_and_exact(name, device):
    for seed, head in enumerate([1, 3]):  # on a CPU, the first head is fused with a Dice loss
        net = shallow(head=head).to(device, torch.float64)
        x = torch.randn(2, 1, *SHAPE[2:]).to(device, torch.float64)
        loss, keywords = case(name, SHAPE, device)
        with any_plan(random.Random(seed)):
            plan = assert_same_step(net, x, loss, keywords).plan(x, **keywords)
        assert is_streamed(plan, SHAPE), plan.whole


@generated(40)
def test_any_loss_shape_and_plan(choose):
    dims, batch = choose(2, 3), choose(1, 2, 3)
    sides = [choose(2, 3, 5, 11) for _ in range(dims)]
    net = shallow(dims, head=choose(1, 3), bias=choose(True, False)).double()
    net[choose(0, -1)].requires_grad_(choose(True, True, False))
    loss, keywords = case(choose(*STREAMED), (batch, CLASSES, *sides))
    with any_plan(random.Random(choose(*range(100)))):
        assert_same_step(net, torch.randn(batch, 1, *sides).double(), loss, keywords)


@pytest.mark.parametrize("head", [1, 3])
@pytest.mark.parametrize(
    "name",
    [
        *("Dice + cross-entropy", "Dice on torch", "Dice, weighted", "nnU-Net's, regions"),
        *("cross-entropy, with options", "cross-entropy, soft", "cross-entropy, masked"),
        "squared error, masked",
    ],
)
def test_the_budget_counts_the_loss_and_the_target(name, head, device):
    net, x = shallow(head=head).to(device), torch.randn(1, 1, 32, 96, 48, device=device)
    loss, keywords = case(name, (1, CLASSES, *x.shape[2:]), device, torch.float32)
    least = least_budget(net, x, loss, **keywords)
    for budget in (least, 2 * least):
        model = slabwise(net, loss=loss, budget=budget)
        model(x, **keywords).backward()  # cuBLAS keeps a workspace from its first call
        with track_memory(device) as run:
            model(x, **keywords).backward()
        inputs = sum(tensor.nbytes for tensor in (x, *keywords.values()))
        assert run.added_bytes + inputs <= model.plan(x, **keywords).peak_bytes <= budget


@pytest.mark.parametrize(
    "loss",
    [
        DiceLoss(lambda_ce=1.0),
        nn.CrossEntropyLoss(),
        nnunet.DC_and_topk_loss({}, {"weight": torch.linspace(1, 2, 100)}),
    ],
)
def test_a_step_takes_less_memory_than_its_logits(loss, device):
    net, x = shallow(classes=100).to(device), torch.randn(1, 1, 256, 32, 24, device=device)
    target, logits = labels(x.shape, 100).to(device), 100 * x.nbytes
    model = slabwise(net, loss=loss, budget=logits // 3)
    model(x, target=target).backward()
    with track_memory(device) as run:
        model(x, target=target).backward()
    assert run.added_bytes < logits // 3
    ranks = isinstance(loss, nnunet.DC_and_topk_loss)  # which needs one value for each voxel
    summary = "The loss needs about" if ranks else "The loss is computed in slabs"
    assert summary in repr(model.plan(x, target=target))


def test_autocast_is_as_accurate_as_the_plain_models(device):
    dtype = torch.float16 if device.type == "cuda" else torch.bfloat16
    net, x = shallow().to(device), torch.randn(2, 1, *SHAPE[2:], device=device)
    for name in ("Dice + cross-entropy", "cross-entropy", "squared error"):
        loss, keywords = case(name, SHAPE, device, torch.float32)

        def gradient(value):
            parts = torch.autograd.grad(1024 * value, [*net.parameters()])
            return torch.cat([part.flatten() for part in parts])

        exact = gradient(loss(net(x), keywords["target"]))
        with torch.autocast(device.type, dtype), any_plan(random.Random(0)):
            values = loss(net(x), keywords["target"]), slabwise(net, loss=loss)(x, **keywords)
        torch.testing.assert_close(*values, rtol=1e-2, atol=0)
        plain, ours = (relative_error(gradient(value), exact) for value in values)
        assert ours < 2 * max(plain, torch.finfo(dtype).eps)


class Pyramid(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = shallow(classes=4)
        self.heads = nn.ModuleList(nn.Conv3d(4, CLASSES, 1) for _ in range(3))

    def forward(self, x):
        x = self.body(x)
        levels = x, F.avg_pool3d(x, 2), F.interpolate(x, (2, 5, 3))
        return [head(level) for head, level in zip(self.heads, levels, strict=True)]


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("name", ["Dice, masked", "cross-entropy", "nnU-Net's"])
def test_deep_supervision(name, seed, x):
    loss, keywords = case(name, SHAPE)
    with any_plan(random.Random(seed)):
        model = assert_same_step(Pyramid().double(), x, DeepSupervision(loss, [1, 2, 0]), keywords)
        assert is_streamed(model.plan(x, **keywords), SHAPE)


class WithItsOwnLoss(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.net, self.kind = shallow(), kind
        self.head = DiceHead.from_conv(self.net[-1], lambda_ce=1.0)

    def forward(self, x, target):
        if self.kind == "head":
            return self.head(self.net[:-1](x), target)
        logits = self.net(x)
        loss = dice_loss(logits, target) + F.cross_entropy(logits, target)
        if self.kind == "logits too":
            self.logits = logits
            return dice_loss(logits, target)
        return loss


@pytest.mark.parametrize("kind", ["head", "two losses"])
def test_a_loss_in_the_models_own_forward(kind, x):
    net, target = WithItsOwnLoss(kind).double(), labels(SHAPE)
    with any_plan(random.Random(0)):
        model = slabwise(net)
        assert model.plan(x, target=target).whole == ()
        values = model(x, target=target), net(x, target)
    results = [(value, *torch.autograd.grad(value, [*net.parameters()])) for value in values]
    torch.testing.assert_close(*results, rtol=0, atol=1e-12)


def test_logits_that_are_kept_get_their_gradient(x):
    net, target = WithItsOwnLoss("logits too").double(), labels(SHAPE)
    results = [torch.autograd.grad(call(x, target), net.logits) for call in (slabwise(net), net)]
    torch.testing.assert_close(*results, rtol=0, atol=1e-14)


def hardest_tenth(output, target):
    terms = F.cross_entropy(output, target, reduction="none").flatten()
    return terms.topk(len(terms) // 10).values.mean() + output.flip(3).mul(output).mean()


def needs_values(output, target):
    return sum(output[:, c].square().mean() for c in target.unique().tolist())


@pytest.mark.parametrize("loss", [hardest_tenth, needs_values])
def test_any_other_loss_is_right_and_the_plan_says_what_it_costs(loss, x):
    keywords = {"target": labels(SHAPE)}
    plan = assert_same_step(small(), x, loss, keywords).plan(x, **keywords)
    assert "The loss needs about" in repr(plan)
    assert max(op.nbytes for op in plan.whole if op.layer == "loss") >= 3 * x.nbytes


def test_a_loss_that_needs_values_leaves_the_network_its_share_of_the_budget():
    net, x = UNet3d(1, CLASSES, 4), torch.randn(1, 1, 64, 16, 16)
    plan = slabwise(net, loss=needs_values, budget="1GiB").plan(x, target=labels(x.shape))
    assert plan.work < 1.1


@pytest.mark.parametrize(
    "name", ["Dice", "Dice of converted labels", "cross-entropy", "Dice, soft"]
)
def test_a_bad_target_is_found_before_any_layer_runs(name, x):
    net, (loss, keywords) = small(), case(name, SHAPE)
    keywords["target"].view(-1)[-1] = -7
    before = copy.deepcopy(net.state_dict())
    with (
        mock.patch.object(sweep_function, "compute_slab") as compute_slab,
        pytest.raises(ValueError, match=r"holds (label )?-7"),
    ):
        slabwise(net, loss=loss)(x, **keywords)
    assert not compute_slab.called
    torch.testing.assert_close(net.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize(("check_target", "count"), [(True, 1), (False, 0)])
def test_the_labels_are_checked_once(check_target, count, x):
    net, loss, target = small(), DiceLoss(check_target=check_target), labels(SHAPE)
    model = slabwise(net, loss=loss, budget=least_budget(net, x, loss, target=target))
    with (
        mock.patch.object(losses, "check_values") as first,
        mock.patch("torchdiet.dice.operators.check_values") as in_a_slab,
    ):
        model(x, target=target).backward()
    assert (first.call_count, in_a_slab.call_count) == (count, 0)


def test_mistakes_are_named(x):
    with pytest.raises(TypeError, match=r"pass DiceLoss\(\)"):
        slabwise(small(), loss=DiceLoss)
    with pytest.raises(TypeError, match="not a str"):
        slabwise(small(), loss="dice")
    with pytest.raises(ValueError, match="target has shape"):
        slabwise(small(), loss=DiceLoss())(x, target=labels(SHAPE)[..., 1:])
    model, target = slabwise(small(), loss=DiceLoss()), labels(SHAPE)
    with pytest.raises(TypeError, match="target=labels"):
        model(x, target)
    loss = model(x, target=target)
    target.zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_without_a_target_it_is_the_model(x):
    net = small().eval()
    model = slabwise(net, loss=nn.CrossEntropyLoss(torch.ones(CLASSES)))
    torch.testing.assert_close(model(x), net(x))
    assert model.state_dict().keys() == net.state_dict().keys()
    assert "leaves out the loss" in repr(model.plan(x))


def test_keywords_go_to_the_model_if_it_takes_them(x):
    class Scaled(nn.Sequential):
        def forward(self, x, scale=1.0):
            return scale * super().forward(x)

    net, target, mask = Scaled(*shallow()).double(), labels(SHAPE), labels(SHAPE, 2).bool()
    actual = slabwise(net, loss=dice_loss)(x, scale=3.0, target=target, mask=mask, lambda_ce=1.0)
    expected = dice_loss(net(x, 3.0), target, mask=mask, lambda_ce=1.0)
    torch.testing.assert_close(actual, expected)


def test_a_model_that_takes_any_keyword_does_not_swallow_the_mask(x):
    class Lenient(nn.Sequential):
        def forward(self, x, **options):
            return super().forward(x)

    net, target, mask = Lenient(*shallow()).double(), labels(SHAPE), labels(SHAPE, 2).bool()
    actual = slabwise(net, loss=DiceLoss())(x, target=target, mask=mask, verbose=True)
    torch.testing.assert_close(actual, dice_loss(net(x), target, mask=mask))
    with pytest.raises(TypeError, match="'mask' could be for either"):
        slabwise(net, loss=DeepSupervision(DiceLoss()))(x, target=target, mask=mask)


def test_deep_supervision_streams_a_single_output(x):
    model = slabwise(small(), loss=DeepSupervision(DiceLoss()))
    assert model.plan(x, target=labels(SHAPE)).whole == ()


def test_a_weighted_mean_with_a_target_that_broadcasts(x):
    keywords = {"target": torch.rand(SHAPE).double(), "weight": torch.rand(x.shape) > 0.5}
    with pytest.warns(UserWarning, match="target size"):
        assert_same_step(shallow(classes=1).double(), x, F.mse_loss, keywords)


def test_the_budget_counts_a_one_hot_that_the_loss_fills():
    def loss(output, target):
        return (output * torch.zeros(output.shape).scatter_(1, target, 1)).mean()

    net, x = shallow(classes=20), torch.randn(1, 1, 96, 32, 32)
    target, budget = labels(x.shape, channel=True), 32 * 2**20
    with track_memory("cpu") as run:
        slabwise(net, loss=loss, budget=budget)(x, target=target).backward()
    assert run.added_bytes + x.nbytes + target.nbytes <= budget


def test_calls_that_overlap_leave_the_compiler_on():
    first, second = running_eagerly(), running_eagerly()
    first.__enter__()
    second.__enter__()
    first.__exit__(None, None, None)
    second.__exit__(None, None, None)
    compiled = torch.compile(lambda x: x + torch.compiler.is_compiling(), backend="eager")
    assert compiled(torch.zeros(())) == 1


def test_the_loss_is_moved_copied_and_pickled_with_the_wrapper(x):
    model = slabwise(shallow(), loss=nn.CrossEntropyLoss(torch.rand(CLASSES))).double()
    target = labels(SHAPE)
    for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model)), slabwise(model)):
        torch.testing.assert_close(other(x, target=target), model(x, target=target))


def test_learned_class_weights_get_their_gradient(x):
    loss = DiceLoss(class_weight=nn.Parameter(torch.rand(CLASSES).double()), lambda_ce=1.0)
    net, target = shallow().double(), labels(SHAPE)
    values = slabwise(net, loss=loss)(x, target=target), loss(net(x), target)
    torch.testing.assert_close(*(torch.autograd.grad(v, loss.class_weight) for v in values))


def test_validation_can_return_labels_beside_the_loss(x):
    net, target = shallow().double(), labels(SHAPE)
    model = slabwise(net, loss=lambda logits, y: (dice_loss(logits, y), logits.argmax(1)))
    with torch.inference_mode(), any_plan(random.Random(0)):
        expected = dice_loss(net(x), target), net(x).argmax(1)
        torch.testing.assert_close(model(x, target=target), expected)


def test_a_compiled_wrapper_or_loss(x):
    net, loss, keywords = shallow().double(), DiceLoss(), {"target": labels(SHAPE)}
    compiled = torch.compile(slabwise(net, loss=loss), backend="eager")
    torch.testing.assert_close(compiled(x, **keywords), loss(net(x), keywords["target"]))
    model = assert_same_step(net, x, torch.compile(loss, backend="eager"), keywords)
    assert model.plan(x, **keywords).whole == ()


@pytest.mark.parametrize("loss", [DiceLoss(lambda_ce=1.0), nn.CrossEntropyLoss(torch.ones(100))])
def test_an_estimate_takes_the_wrappers_loss(loss):
    net, x = shallow(classes=100), torch.empty(1, 1, 256, 64, 64, device="meta")
    target = torch.empty(1, 256, 64, 64, dtype=torch.long, device="meta")
    model = slabwise(net, loss=loss, budget="100MiB")
    assert target.nbytes < estimate(model, x, target=target).peak_bytes <= 100 * 2**20


def test_steps_do_not_leak(x):
    model, target = slabwise(small(), loss=DiceLoss(lambda_ce=1.0)), labels(SHAPE)
    assert not find_leaks(lambda: model(x, target=target).backward(), steps=4, warmup=2).leaking


def test_two_ranks_match_one_process():
    assert (
        run_on_two_ranks(Path(__file__).with_name("two_ranks_with_a_loss.py")).count("agrees") == 2
    )
