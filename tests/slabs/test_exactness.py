"""Outputs, gradients and buffers against the plain model."""

import copy
import functools
import random

import pytest
import torch
import torch.nn.functional as F
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from torch import nn

from benchmarks.zoo_networks import ZOO
from comparing import always_slabs, any_plan, assert_as_accurate, assert_same, least_budget
from generated import LAYERS, Function, any_view, layer_class, sides
from networks import NETWORKS
from torchdiet import slabwise

SHAPES = {"UNet3d": (17, 16, 35), "BasicUNet": (19, 34, 16), "UNet": (8, 24, 16)}


@pytest.mark.parametrize("name", NETWORKS)
def test_the_five_networks(name, device):
    model = NETWORKS[name](2).to(device, torch.float64)
    x = torch.randn(1, 1, *SHAPES.get(name, (16, 32, 16)), dtype=torch.float64, device=device)
    with always_slabs():
        assert assert_same(model, x).plan(x).whole == ()
    model.zero_grad()
    with any_plan(random.Random(name)):
        assert_same(model, x)


@pytest.mark.parametrize("name", ZOO)
def test_a_narrow_copy_of_each_network_of_the_zoo(name):
    model = ZOO[name].make(2).double()
    x = torch.randn(1, 1, *ZOO[name].small, dtype=torch.float64)
    with any_plan(random.Random(name)):
        plan = assert_same(model, x).plan(x)
    assert ZOO[name].has_attention or plan.whole == ()


class Chain(nn.Sequential):
    def forward(self, x):
        outputs = [x := layer(x) for layer in self]
        return outputs[len(outputs) // 2], x


def generated(first, data):
    """A network that begins with this kind of layer, and an input for it."""
    draw, ndim = data.draw, data.draw(st.sampled_from([3, 3, 2]))
    names = [first, *draw(st.lists(st.sampled_from(list(LAYERS)), max_size=3))]
    stem, head = (layer_class("Conv", ndim)(*channels, 1) for channels in [(2, 4), (4, 1)])
    model = Chain(stem, *(LAYERS[name](draw, ndim) for name in names), head).double()
    x = torch.randn(draw(st.integers(1, 2)), 2, *draw(sides(ndim, 3, 9)), dtype=torch.float64)
    shapes = []
    try:
        with torch.no_grad():
            y = x
            shapes = [(y := layer(y)).shape[2:] for layer in copy.deepcopy(model)]
    except (RuntimeError, ValueError):  # the volume has shrunk to nothing
        assume(False)
    assume(all(min(shape) > 1 and shape.numel() < 5000 for shape in shapes))
    return model, x


@pytest.mark.parametrize("first", LAYERS)
@settings(max_examples=10)
@given(data=st.data(), seed=st.integers(0, 999))
def test_generated_networks_under_any_plan(first, data, seed):
    torch.manual_seed(seed)
    model, x = generated(first, data)
    with any_plan(random.Random(seed)):
        assert assert_same(model, x).plan(x).whole == ()


@pytest.mark.parametrize("first", LAYERS)
@settings(max_examples=3)
@given(data=st.data(), seed=st.integers(0, 999))
def test_generated_networks_are_as_accurate_in_float32_as_the_plain_ones(first, data, seed):
    torch.manual_seed(seed)
    model, x = generated(first, data)
    with any_plan(random.Random(seed)):
        assert_as_accurate(model, x)


@pytest.mark.parametrize(("mean", "spread"), [(0, 1), (1000, 300), (3000, 30)])
@pytest.mark.parametrize("norm", [nn.BatchNorm3d(4), nn.GroupNorm(4, 4)], ids=["batch", "group"])
def test_the_intensities_of_a_ct_scan_at_batch_1(norm, mean, spread):
    model = nn.Sequential(nn.Conv3d(1, 4, 3), norm, nn.Tanh(), nn.Conv3d(4, 2, 3))
    # At this shape the plain model uses oneDNN, as the slabs do. On a smaller one it uses im2col,
    # whose weight gradients are up to ten times as exact on some CPUs.
    with always_slabs():
        assert_as_accurate(model, torch.randn(1, 1, 160, 132, 8) * spread + mean)


@given(data=st.data(), seed=st.integers(0, 999))
@settings(max_examples=150)
def test_any_chain_of_views(data, seed):
    x = torch.randn(
        data.draw(st.tuples(*[st.sampled_from([1, 2, 3, 4, 6])] * 5)), dtype=torch.float64
    )
    views, y = [], x
    for _ in range(data.draw(st.integers(1, 4))):
        views.append(any_view(data.draw, y.shape))
        y = views[-1](y)
    model = Function(lambda x: functools.reduce(lambda y, view: view(y), views, x.sin()).cos())
    with any_plan(random.Random(seed)):
        assert_same(model, x)


@pytest.mark.parametrize("shape", [(4, 6, 10), (10, 6, 4), (4, 10, 6)])
def test_ties_in_a_global_maximum_go_the_same_way(shape):
    model = nn.Sequential(nn.Tanh(), nn.AdaptiveMaxPool3d(1))
    x = (torch.rand(2, 8, *shape) > 0.95).double()
    with any_plan(random.Random(0)):
        assert assert_same(model, x).plan(x).whole == ()


def test_mixed_types_under_autocast_are_promoted_as_pytorch_does():
    class Mixed(nn.Conv3d):
        def forward(self, x):
            y = super().forward(x)  # in bfloat16
            y -= x  # computed in float32, and only then rounded
            return (
                y,
                y * x,
                torch.where(x > 1000, y, x),
                y + x.mean(),
                x > y,
                F.adaptive_max_pool3d(y, 1),
            )

    model, x = Mixed(1, 1, 1), torch.randn(1, 1, 16, 4, 4) + 1000
    nn.init.ones_(model.weight)
    nn.init.zeros_(model.bias)
    with torch.autocast("cpu", torch.bfloat16), any_plan(random.Random(0)):
        torch.testing.assert_close(slabwise(model)(x), model(x), rtol=0, atol=0)


def test_argmax_runs_in_slabs():
    model = nn.Sequential(nn.Conv3d(1, 30, 3), Function(lambda x: x.softmax(1).argmax(1))).double()
    x = torch.randn(1, 1, 128, 16, 16, dtype=torch.float64)
    with torch.no_grad():
        assert torch.equal(slabwise(model)(x), model(x))
        assert least_budget(model, x) < 30 * x.nbytes / 4


def test_ties_in_a_max_pool_go_the_same_way():
    x = torch.randint(2, (1, 2, 4, 6, 10)).double()
    with any_plan(random.Random(0)):
        assert_same(nn.MaxPool3d(2), x, within=0)


def test_a_large_mean_does_not_upset_the_variance():
    x = torch.randn(1, 2, 40, 8, 8) + 1000
    with any_plan(random.Random(0)):
        wrapped = assert_same(nn.InstanceNorm3d(2), x.double())
        assert (wrapped(x) - wrapped(x.double())).abs().max() < 1e-3
