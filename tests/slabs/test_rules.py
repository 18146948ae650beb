"""The contract that every slab rule keeps: its reach is enough, and its byte bounds hold."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from torchdiet._torch_private.profiler import profiling
from torchdiet.slabs.execute.run_steps import execute
from torchdiet.slabs.geometry import channels_last, cut
from torchdiet.slabs.plan.workspace import sizes_of
from torchdiet.slabs.protocols import Rule, SlabInputs
from torchdiet.slabs.rules.moments import Moments
from torchdiet.slabs.rules.slab_sums import SlabSums
from torchdiet.slabs.rules.sums import Sum
from torchdiet.slabs.steps import Program, StorePolicy, steps_of
from torchdiet.slabs.sweep import Compute
from torchdiet.slabs.trace.tracer import graph_of, trace

CHANNELS = 8


class Call(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.forward = function


class Pair(nn.Module):
    """An operation on the input and on a second volume."""

    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        other = torch.linspace(1, 2, x.numel(), dtype=x.dtype, device=x.device).view(x.shape)
        return self.function(x, other.requires_grad_())


def of_slabs(function):
    """A view is a slab op only between two others."""
    return Call(lambda x: function(x.clone()).clone())


def channels_last_through(layer):
    module = of_slabs(lambda x: layer(x.movedim(1, -1)))
    module.layer = layer
    return module


def flat(layer):
    layer.is_2d = True
    return layer


def dropout(x):
    torch.manual_seed(0)
    return F.dropout(x, 0.3)


# In each, the last slab op that is not a copy is tested. A new rule needs an entry here, with more
# for each branch of its bounds.
LAYERS = {
    "copy": lambda: Call(torch.Tensor.clone),
    "activation": nn.GELU,
    "weighted activation": lambda: nn.PReLU(CHANNELS),
    "softmax": lambda: nn.Softmax(1),
    "sum": lambda: Pair(torch.add),
    "product": lambda: Pair(torch.mul),
    "concatenation": lambda: Pair(lambda x, y: torch.cat([x, y], 1)),
    "convolution": lambda: nn.Conv3d(CHANNELS, 12, 3, padding=1),
    "1×1×1 convolution": lambda: nn.Conv3d(CHANNELS, 3, 1),
    "strided convolution": lambda: nn.Conv3d(CHANNELS, 16, 3, 2, 1),
    "dilated convolution": lambda: nn.Conv3d(CHANNELS, 8, 3, padding=2, dilation=2),
    "depthwise convolution": lambda: nn.Conv3d(CHANNELS, CHANNELS, 3, padding=1, groups=CHANNELS),
    "transposed convolution": lambda: nn.ConvTranspose3d(CHANNELS, 4, 2, 2),
    "overlapping transposed convolution": lambda: nn.ConvTranspose3d(CHANNELS, 4, 3, 2, 1, 1),
    "max pool": lambda: nn.MaxPool3d(3, 2, 1, ceil_mode=True),
    "average pool": lambda: nn.AvgPool3d(2),
    "constant padding": lambda: nn.ConstantPad3d((1, 2, 0, 1, 3, -2), 0.5),
    "reflection": lambda: nn.ReflectionPad3d(3),
    "nearest": lambda: nn.Upsample(scale_factor=2),
    "trilinear": lambda: nn.Upsample(scale_factor=2, mode="trilinear"),
    "trilinear, shrinking": lambda: Call(lambda x: F.interpolate(x, (9, 7, 5), mode="trilinear")),
    "trilinear, longer and narrower": lambda: nn.Upsample(None, (4, 0.25, 0.25), "trilinear"),
    "nearest, shorter and wider": lambda: nn.Upsample(None, (0.25, 3, 0.5)),
    "channel padding": lambda: Call(lambda x: F.pad(x, (0, 0) * 3 + (2, 1))),
    "padded average pool": lambda: nn.AvgPool3d(3, 1, 1),
    "dropout": lambda: Call(dropout),
    "mean of the channels": lambda: Call(lambda x: x.mean(1)),
    "maximum of the channels": lambda: Call(lambda x: x.max(1, keepdim=True).values),
    "softmax in a slice": lambda: nn.Softmax(4),
    "stack": lambda: Pair(lambda x, y: torch.stack([x, y], 1)),
    "repeat": lambda: Call(lambda x: x.repeat(1, 2, 1, 1, 1)),
    "linear": lambda: channels_last_through(nn.Linear(CHANNELS, 20)),
    "layer norm": lambda: channels_last_through(nn.LayerNorm(CHANNELS)),
    "crop": lambda: of_slabs(lambda x: x[:, 2:, 1:-2:2, 1:, :-1]),
    "permutation": lambda: of_slabs(lambda x: x.permute(0, 4, 2, 1, 3)),
    "expansion": lambda: of_slabs(lambda x: x.expand(2, *x.shape)),
    "reshape": lambda: of_slabs(lambda x: x.flatten(2)),
    "another order": lambda: of_slabs(lambda x: x[:, :1, :, :1].transpose(1, 3) * x),
    "2D convolution": lambda: flat(nn.Conv2d(CHANNELS, 12, 3, padding=1)),
    "2D 1×1 convolution": lambda: flat(nn.Conv2d(CHANNELS, 3, 1)),
    "2D transposed convolution": lambda: flat(nn.ConvTranspose2d(CHANNELS, 4, 3, 2, 1, 1)),
    "2D max pool": lambda: flat(nn.MaxPool2d(2)),
    "bilinear": lambda: flat(nn.Upsample(scale_factor=2, mode="bilinear")),
    "scale and shift": lambda: nn.BatchNorm3d(CHANNELS).eval(),
}


def subclasses(cls):
    return {cls}.union(*map(subclasses, cls.__subclasses__()))


def input_for(layer, batch, sides, dtype=torch.float32):
    sides = sides[:2] if hasattr(layer, "is_2d") else sides
    return torch.randn(batch, CHANNELS, *sides, dtype=dtype, requires_grad=True)


def test_every_rule_has_a_layer_here():
    layers = [make() for make in LAYERS.values()]
    graphs = [graph_of(layer, input_for(layer, 1, (12, 8, 8))) for layer in layers]
    found = {type(op.rule) for graph in graphs for op in graph.slab_ops}
    assert found == subclasses(Rule) - subclasses(SlabSums)  # `test_losses.py` has those


def slabs_of(layer, x):
    """For slabs of several thicknesses, at both ends and inside: the op, its inputs and sizes."""
    found = {}

    def keep(segment):
        graph, values = segment.graph, dict(segment.given)
        stored = frozenset(graph.slab_ops)
        steps = steps_of(graph, StorePolicy(stored, stored))
        program = Program(graph, steps, dict.fromkeys(stored, (10**4, 10**4)))
        execute(program, segment.given, values.setdefault, cut)
        found.update(graph=graph, values=values, steps=steps)
        return 0

    trace(layer, ((x,), {}), keep, dry_run=False)
    graph, values, steps = found.values()
    op = max(reversed(graph.slab_ops), key=lambda op: type(op.rule) is not Rule)
    (sweep,) = (step.forward for step in steps if step.node is op)
    for thickness in (1, 2, 5, 10**4):
        spans = cut(graph.length(op), thickness)
        for span in {spans[0], spans[len(spans) // 2], spans[-1]}:
            (action,) = (a for a in sweep.actions(span, graph) if isinstance(a, Compute))
            parts = [node.geometry.slab(values[node].detach(), action.have) for node in op.volumes]
            slabs = [channels_last(part).clone() for part in parts]
            slabs = [slab.requires_grad_(slab.is_floating_point()) for slab in slabs]
            operands = [values[node].detach().requires_grad_() for node in op.operands]
            inputs = SlabInputs(slabs, operands, action.have, span, x.dtype)
            yield op, inputs, sizes_of(action, graph)


@pytest.mark.parametrize("batch", [1, 2])
@pytest.mark.parametrize("name", sorted(LAYERS.keys() - {"another order"}))
def test_the_reach_is_enough(name, batch):
    layer = LAYERS[name]().double()
    x = input_for(layer, batch, (13, 6, 5), torch.float64)
    whole = layer(x)
    for op, inputs, _ in slabs_of(layer, x):
        expected, actual = op.geometry.slab(whole, inputs.want), op.rule.compute(inputs)
        torch.testing.assert_close(actual, expected, rtol=0, atol=1e-12)
        weights = torch.randn_like(expected)
        (plain,) = torch.autograd.grad(expected, x, weights, retain_graph=True)
        (ours,) = torch.autograd.grad(actual, inputs.slabs[0], weights)
        outside = (0, 0) * (x.ndim - 3) + (inputs.have.start, x.shape[2] - inputs.have.stop)
        torch.testing.assert_close(F.pad(ours, outside), plain, rtol=0, atol=1e-12)


def end_and_peak(events):
    """The bytes that a block added. `track_memory` would also scan the heap, for each slab."""
    levels = [0, *itertools.accumulate(event.nbytes for event in events)]
    return levels[-1], max(levels)


@pytest.fixture(params=[1, 4])
def threads(request):
    """The number of threads decides which kernel a convolution gets, and its workspace."""
    before = torch.get_num_threads()
    torch.set_num_threads(request.param)
    yield
    torch.set_num_threads(before)


@pytest.mark.usefixtures("threads")
@pytest.mark.parametrize(
    ("batch", "dtype"), [(1, torch.float32), (2, torch.float32), (1, torch.float64)]
)
@pytest.mark.parametrize("name", LAYERS)
def test_the_byte_bounds_hold(name, batch, dtype):
    layer = LAYERS[name]().to(dtype)
    for op, inputs, sizes in slabs_of(layer, input_for(layer, batch, (24, 20, 16), dtype)):
        rule = op.rule
        saved, scratch = rule.saved_bytes(sizes), rule.scratch_bytes(sizes)
        with profiling() as events:
            result = rule.compute(inputs)
        kept, peak = end_and_peak(events)
        made = sizes.result if rule.passes else 0  # as the planner takes it
        assert kept <= made + saved
        assert peak <= sizes.result + saved + scratch
        gradient = channels_last(torch.ones_like(result))
        with profiling() as events:
            wanted = [t for t in (*inputs.slabs, *inputs.operands) if t.requires_grad]
            torch.autograd.grad(result, wanted, gradient)
        assert end_and_peak(events)[1] <= sizes.inputs + sizes.operands + scratch
        del result  # or it would be freed while the next slab is measured


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("make", [Moments, lambda _: Sum((2, 3), (2, CHANNELS, 1, 1, 16))])
def test_the_byte_bound_of_a_reduction_holds(make, dtype):
    slab = channels_last(torch.randn(2, CHANNELS, 5, 20, 16, dtype=dtype))
    accumulator = (reduction := make(slab)).start(slab.device)
    with profiling() as events:
        accumulator.add(slab)
    kept, peak = end_and_peak(events)
    assert kept == 0
    assert peak <= reduction.scratch_bytes(slab.float().nbytes) + 1024  # for the means themselves


@pytest.mark.parametrize("name", LAYERS)
def test_a_rule_says_which_slabs_it_saves(name):
    layer = LAYERS[name]()
    for op, inputs, sizes in slabs_of(layer, input_for(layer, 2, (12, 8, 8))):
        saved = []
        with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
            result = op.rule.compute(inputs)
        storages = {tensor.untyped_storage() for tensor in saved}
        volumes = [slab for slab in inputs.slabs if slab.requires_grad]
        if any(slab.untyped_storage() in storages for slab in volumes):
            assert op.rule.saves_inputs(sizes)
        if result.untyped_storage() in storages:
            assert op.rule.saves_result
