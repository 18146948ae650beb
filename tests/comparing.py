"""Comparing a slabwise model with the plain one."""

import copy
import statistics
from unittest import mock

import pytest
import torch
from torch import nn

from support import relative_error
from torchdiet import slabwise
from torchdiet._torch_private.pytree import tensors_in
from torchdiet.slabs.plan import Plan, Planner, planner
from torchdiet.slabs.plan.report import whole_operations
from torchdiet.slabs.steps import Program, StorePolicy, steps_of


def least_budget(model, x, loss=None, **keywords):
    with pytest.raises(ValueError, match="the least that can") as refusal:
        slabwise(model, loss=loss, budget=1).plan(x, **keywords)
    return refusal.value.least_bytes


def any_plan(random):
    """Replace the planner by chance: every policy and thickness must give the same results."""

    def plan(self, graph, *_):
        def some():
            return {n for n in graph.slab_ops if n in graph.exposed or random.random() < share}

        share = random.choice([0.15, 0.4, 0.8])
        policy = StorePolicy(frozenset(some()), frozenset(n for n in some() if n.requires_grad))
        thickness = {
            node: [-(-graph.length(node) // random.choice([1, 2, 3, 5])) for _ in range(2)]
            for node in graph.slab_ops
        }
        program = Program(graph, steps_of(graph, policy), thickness)
        return program, Plan(0, None, whole_operations(graph))

    return mock.patch.object(Planner, "plan", plan)


def always_slabs():
    """Keep the planner from running the plain model, as it would for the small inputs of tests."""
    return mock.patch.object(planner, "_saves_nothing", return_value=False)


def everything(model, x, call=None):
    """Outputs, gradients and buffers after one seeded step.

    Each layer's gradients stand alone, or a large one could hide an error in a small one. A bias
    stays with its weight, because the bias before a norm has a gradient of only rounding errors.
    """
    x = x.detach().clone().requires_grad_()
    torch.manual_seed(1)
    outputs = tensors_in((model if call is None else call)(x))
    weights = [torch.randn(output.shape).to(output) for output in outputs]
    sum((output * weight).sum() for output, weight in zip(outputs, weights, strict=True)).backward()
    kinds = {
        "outputs": outputs,
        "input gradient": [x.grad],
        "buffers": [b for b in model.buffers() if b.is_floating_point()],
        "counters": [b for b in model.buffers() if not b.is_floating_point()],
    }
    for name, layer in model.named_modules():
        parameters = layer.parameters(recurse=False)
        kinds[f"gradients of layer {name}"] = [p.grad for p in parameters if p.grad is not None]
    return {
        kind: torch.cat([tensor.detach().flatten().double() for tensor in tensors])
        for kind, tensors in kinds.items()
        if tensors
    }


def assert_same(model, x, wrap=slabwise, within=1e-10):
    """`wrap(model)` does what a copy of the plain model does. Returns the wrapper."""
    expected = everything(copy.deepcopy(model), x)
    wrapped = wrap(model)
    actual = everything(model, x, wrapped)
    assert actual.keys() == expected.keys()
    # A norm can all but cancel a layer's gradient, and what is left is then mostly rounding error.
    floor = 1e-4 * max(v.abs().max() for kind, v in expected.items() if "gradient" in kind)
    for kind, values in expected.items():
        scale = max(values.abs().max(), floor if "layer" in kind else 0)
        assert (actual[kind] - values).abs().max() <= within * scale, kind
    return wrapped


def assert_as_accurate(model, x):
    """In float32, the wrapped model's errors are about those of the plain model."""
    model, x = copy.deepcopy(model).float(), x.float()
    exact = everything(copy.deepcopy(model).double(), x.double())
    plain, ours = everything(copy.deepcopy(model), x), everything(model, x, slabwise(model))
    errors = [
        [relative_error(found[kind], exact[kind]) for kind in exact] for found in (plain, ours)
    ]
    for kind, theirs, mine in zip(exact, *errors, strict=True):
        # The plain model's error in one place may be small by luck, so its median counts too.
        assert mine <= 10 * max(theirs, statistics.median(errors[0]), 1e-6), kind


def small(dtype=torch.float64):
    return nn.Sequential(
        *(nn.Conv3d(1, 4, 3, padding=1), nn.BatchNorm3d(4), nn.PReLU(), nn.MaxPool3d(2)),
        nn.Upsample(scale_factor=2, mode="trilinear"),
        *(nn.Conv3d(4, 4, 3, padding=1), nn.GroupNorm(2, 4), nn.Tanh(), nn.Conv3d(4, 3, 1)),
    ).to(dtype)
