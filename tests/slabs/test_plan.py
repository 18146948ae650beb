"""Budgets, by the allocator's own count."""

import copy
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from benchmarks.zoo_networks import ZOO
from comparing import least_budget
from generated import Function
from networks import NETWORKS
from support import MiB
from torchdiet import BudgetError, UNet3d, estimate, slabwise, track_memory
from torchdiet._torch_private.pytree import tensors_in
from torchdiet.slabs.plan import planner


def measured_peak(model, x):
    """Of all that a budget counts."""
    model.zero_grad()
    with track_memory(x.device) as run:
        outputs = tensors_in(model(x))
        if torch.is_grad_enabled():
            sum(output.mean() for output in outputs).backward()  # whose gradients are whole
    return run.added_bytes + sum(t.nbytes for t in (x, *model.parameters(), *model.buffers()))


def shallow(middle=None):
    return nn.Sequential(
        *(nn.Conv3d(1, 8, 3, padding=1), nn.BatchNorm3d(8), middle or nn.ReLU(inplace=True)),
        *(nn.Conv3d(8, 8, 3, padding=1), nn.BatchNorm3d(8), nn.ReLU(), nn.Conv3d(8, 1, 1)),
    )


@pytest.mark.parametrize("name", ["UNet3d", "UNet", "PlainConvUNet"])
def test_half_the_plain_peak_is_met(name):
    model, x = NETWORKS[name](4), torch.randn(1, 1, 32, 96, 32)
    budget = estimate(model, x).peak_bytes // 2
    wrapped = slabwise(model, budget=budget)
    assert measured_peak(wrapped, x) <= wrapped.plan(x).peak_bytes <= budget


@pytest.mark.parametrize(
    ("batch", "dtype", "middle", "training"),
    [
        (1, torch.float32, None, True),
        (2, torch.float32, None, False),
        (1, torch.float64, None, True),
        (1, torch.bfloat16, None, True),
        (2, torch.float32, nn.Dropout(), True),
        (1, torch.float32, nn.Conv3d(8, 8, 3, padding=2, dilation=2), True),
        (1, torch.float32, nn.ConvTranspose3d(8, 8, 5, (1, 1, 2), 2), True),
    ],
)
def test_the_least_budget_is_met_and_is_the_least(batch, dtype, middle, training):
    model, x = shallow(middle).to(dtype), torch.randn(batch, 1, 16, 24, 48, dtype=dtype)
    with torch.set_grad_enabled(training):
        least = least_budget(model, x)
        assert measured_peak(slabwise(model, budget=least), x) <= least
        with pytest.raises(ValueError, match=f"budget={least}"):
            slabwise(model, budget=least - 1)(x)


def test_a_refusal_comes_before_any_compute_and_changes_nothing():
    model, x = shallow(nn.AlphaDropout()), torch.randn(1, 1, 64, 64, 64)
    state, random_state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    with (
        track_memory("cpu") as run,
        pytest.raises(ValueError, match=r"whole: alpha_dropout in 2 \("),
    ):
        slabwise(model, budget="2MiB")(x)
    assert run.added_bytes < MiB / 10
    slabwise(model).plan(x)
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), random_state)


@pytest.mark.parametrize(
    ("middle", "n_classes", "cause", "remedy"),
    [
        (None, 100, "outputs and their gradients", "a loss that it can stream"),
        (nn.AlphaDropout(), 1, "operations that are computed whole", "lower resolution"),
        (nn.Conv3d(8, 8, 41, padding=20), 1, "the thinnest slab", "shorter other axes"),
    ],
)
def test_a_refusal_names_its_cause_and_a_remedy(middle, n_classes, cause, remedy):
    model = nn.Sequential(shallow(middle), nn.Conv3d(1, n_classes, 1))
    with pytest.raises(
        BudgetError, match=f"of [0-9.]+: [^;]* for {cause}.*To lower it, .*{remedy}"
    ):
        slabwise(model, budget=1).plan(torch.empty(1, 1, 64, 64, 64, device="meta"))


def attention(x, stem, head):
    tokens = stem(x).flatten(2).mT.reshape(-1, 4, 256, 8)
    for _ in range(3):
        scores = (tokens @ tokens.mT).view(-1, 1, 4, 256, 256) * 0.3 + 1
        tokens = tokens + scores.softmax(-1).view(-1, 4, 256, 256) @ tokens
    return head(tokens.reshape(1, -1, 8))


def test_attention_takes_no_more_than_in_the_plain_model():
    model = Function(attention, nn.Conv3d(1, 8, 2, stride=2), nn.Linear(8, 2))
    x, wrapped = torch.randn(1, 1, 64, 32, 32), slabwise(model)
    plain, measured = measured_peak(model, x), measured_peak(wrapped, x)
    assert measured <= plain
    assert measured <= wrapped.plan(x).peak_bytes <= 1.1 * measured


def transformer(x, stem, layer):
    return layer(stem(x).flatten(2).mT)


WHOLE = {
    "a transformer layer": lambda: Function(
        transformer, nn.Conv3d(1, 8, 4, 4), nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    ),
    "a roll": lambda: shallow(Function(lambda x: x.roll((1, 2, 3), (2, 3, 4)))),
}


@pytest.mark.parametrize("name", WHOLE)
def test_the_least_budget_covers_whole_operations(name):
    model, x = WHOLE[name](), torch.randn(1, 1, 64, 32, 32)
    least = least_budget(model, x)
    assert measured_peak(slabwise(model, budget=least), x) <= least


def test_the_plain_model_runs_if_slabs_would_save_nothing():
    model = nn.Sequential(nn.Flatten(), nn.Linear(256, 2048), nn.ReLU(True), nn.Linear(2048, 8))
    x, wrapped = torch.randn(512, 1, 16, 16), slabwise(model)
    plan = wrapped.plan(x)
    assert plan.is_plain
    assert "Slabs would save next to nothing" in repr(plan)
    assert measured_peak(wrapped, x) <= min(measured_peak(model, x), plan.peak_bytes)
    assert torch.equal(wrapped(x), model(x))
    assert not slabwise(shallow()).plan(torch.empty(1, 1, 64, 64, 64, device="meta")).is_plain


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_inside_the_model_does_not_cost_the_saving(reentrant):
    def checkpointed(x, stem, block):
        return checkpoint(block, stem(x), use_reentrant=reentrant)

    layers, x = (nn.Conv3d(1, 1, 1), shallow()), torch.empty(1, 1, 128, 64, 64, device="meta")
    assert least_budget(Function(checkpointed, *layers), x) == least_budget(
        nn.Sequential(*layers), x
    )


def test_upsampling_a_long_axis_stays_within_the_budget():
    model = nn.Sequential(nn.Conv3d(1, 1, 1), nn.Upsample(None, 2, "trilinear"), nn.Conv3d(1, 1, 1))
    assert measured_peak(slabwise(model, budget=8 * MiB), torch.randn(1, 1, 3001, 4, 4)) <= 8 * MiB


def test_a_large_image():
    model, x = ZOO["BasicUNet in 2D"].make(32), torch.empty(1, 1, 2000, 5000, device="meta")
    assert slabwise(model, budget="8GiB").plan(x).whole == ()


@pytest.mark.parametrize("name", ZOO)
def test_each_network_of_the_zoo_meets_its_budget(name):
    """A quarter of the plain model's activations, or with attention no more than all of them."""
    model, x = ZOO[name].make(32), torch.empty(1, 1, *ZOO[name].usual, device="meta")
    outputs = []

    def loss(result, _=None):
        outputs[:] = tensors_in(result)
        return sum(output.mean() for output in outputs)

    plain = estimate(model, x, loss=loss).peak_bytes
    fixed = x.nbytes + 2 * sum(tensor.nbytes for tensor in (*outputs, *model.parameters()))
    budget = plain if ZOO[name].has_attention else fixed + (plain - fixed) // 4
    assert slabwise(model, budget=budget).plan(x).peak_bytes <= budget


def test_a_larger_budget_never_takes_more_arithmetic():
    model, x = shallow(), torch.empty(1, 1, 512, 128, 128, device="meta")
    least = least_budget(model, x)
    work = [slabwise(model, budget=int(least * n)).plan(x).work for n in (1, 2, 4, 40)]
    assert work == sorted(work, reverse=True)
    assert work[0] > 1.5
    assert work[-1] < 1.05


# Each ceiling, in MiB, is about a tenth above the predicted figure, so that a worse planner fails.
@pytest.mark.parametrize(
    ("name", "ceiling"),
    {
        "UNet3d": 1800,
        "BasicUNet": 1700,
        "UNet": 400,
        "DynUNet": 1900,
        "PlainConvUNet": 1900,
    }.items(),
)
def test_the_default_plan_of_a_real_network_stays_under_its_ceiling(name, ceiling):
    with torch.device("meta"):  # planned as on a GPU, where the number of threads does not matter
        model, x = NETWORKS[name](32), torch.empty(1, 1, 128, 128, 128)
    plan = slabwise(model).plan(x)
    assert plan.whole == ()
    assert plan.peak_bytes < ceiling * MiB
    # MONAI's UNet is so light that launches set its time, and the plan spends arithmetic on fewer.
    assert plan.work < (1.35 if name == "UNet" else 1.2)


@pytest.fixture
def searches():
    with mock.patch.object(planner, "describe", wraps=planner.describe) as scheduler:
        yield scheduler


def test_a_plan_is_made_once_for_each_shape_type_and_mode(searches):
    wrapped, x = slabwise(shallow()), torch.randn(1, 1, 12, 8, 8)
    calls = [
        lambda: wrapped(x),
        lambda: wrapped(x[:, :, 2:]),
        lambda: wrapped(x.clone().requires_grad_()),
        torch.no_grad()(lambda: wrapped(x)),
        torch.autocast("cpu", torch.bfloat16)(lambda: wrapped(x)),
        lambda: copy.deepcopy(wrapped).eval()(x),
    ]
    for count, call in enumerate(calls, 1):
        call()
        assert searches.call_count == count
    for call in calls:
        call()
    assert searches.call_count == len(calls)


def test_a_cached_plan_runs_on_the_new_weights_and_not_on_a_changed_layer(searches):
    model, x = shallow().double().eval(), torch.randn(1, 1, 12, 8, 8, dtype=torch.float64)
    wrapped = slabwise(model)
    wrapped(x)
    for layer, count in [(nn.Conv3d(8, 8, 3, padding=1), 1), (nn.Conv3d(8, 8, 5, padding=2), 2)]:
        model[3] = layer.double()
        torch.testing.assert_close(wrapped(x), model(x))
        assert searches.call_count == count


def test_only_the_latest_plans_are_kept(searches, monkeypatch):
    monkeypatch.setattr(planner, "_CACHED_PLANS", 2)
    wrapped = slabwise(nn.Conv3d(1, 2, 3))
    for length, count in [(5, 1), (6, 2), (5, 2), (7, 3), (5, 3), (6, 4)]:
        wrapped(torch.randn(1, 1, length, 4, 4))
        assert searches.call_count == count


def test_the_volume_of_chapter_3():
    x = torch.empty(1, 1, 512, 512, 64, device="meta")
    labels = torch.empty(1, 512, 512, 64, dtype=torch.long, device="meta")
    model = slabwise(UNet3d(1, 2, 32))
    plan = model.plan(x)
    assert plan.work < 1.1
    assert "body.stem.0" in repr(plan)
    assert "recomputed" in plan._repr_markdown_()
    predicted = estimate(model, x, target=labels, loss=F.cross_entropy)
    assert 0.8 * plan.peak_bytes < predicted.peak_bytes < 13.5 * 2**30
    assert next(iter(predicted.layers)).startswith("body.up.3.block")
