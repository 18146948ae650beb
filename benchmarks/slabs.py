"""`slabwise` beside the plain model, checkpointing, and `torch.compile`'s activation budget."""

import copy
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from benchmarks.networks import five, resolutions
from benchmarks.processes import in_fresh_process, map_large_blocks
from benchmarks.report import Row, cell
from torchdiet import UNet3d, compare_times, slabwise, track_memory
from torchdiet.display.units import format_shape
from torchdiet.lab.recomputing import checkpoint_blocks

Shape = tuple[int, int, int]


def _step(model: nn.Module, x: torch.Tensor, labels: torch.Tensor | None) -> Callable[[], None]:
    """A training step. Its loss is the cross-entropy, or without labels the outputs' mean."""

    def step() -> None:
        outputs = model(x)
        if labels is None:
            loss = sum(o.mean() for o in (outputs if isinstance(outputs, list) else [outputs]))
        else:
            loss = F.cross_entropy(outputs, labels)
        loss.backward()
        model.zero_grad()

    return step


def _peak(step: Callable[[], None], model: nn.Module, *data: torch.Tensor) -> int:
    """The peak of a step with its model and its data, but without the process's other models."""
    with track_memory("cpu") as run:
        step()
    return run.added_bytes + sum(tensor.nbytes for tensor in (*model.parameters(), *data))


def _compiled(model: nn.Module, budget: float, step: Callable[[nn.Module], Any]) -> nn.Module:
    compiled = torch.compile(model)
    with torch._functorch.config.patch(activation_memory_budget=budget):
        step(compiled)()
    return compiled


def _plain_peak(shape: Shape) -> int:
    model, x, labels = UNet3d(1, 2, 32), torch.randn(1, 1, *shape), torch.randint(2, (1, *shape))
    return _peak(_step(model, x, labels), model, x, labels)


def _compare_methods(shape: Shape, with_peers: bool, peak: int) -> list[Row]:
    x, labels = torch.randn(1, 1, *shape), torch.randint(2, (1, *shape))
    plain = UNet3d(1, 2, 32)
    fast = copy.deepcopy(plain).to(memory_format=torch.channels_last_3d)
    models = {"Plain, channels-last": fast}
    if with_peers:
        models["Checkpointed blocks"] = checkpoint_blocks(fast)
        models["Compiled, activation budget 0.25"] = _compiled(
            copy.deepcopy(fast), 0.25, lambda model: _step(model, x, labels)
        )
    models["slabwise"] = slabwise(plain)
    models["slabwise, budget of a quarter"] = slabwise(plain, budget=peak // 4)
    steps = {name: _step(model, x, labels) for name, model in models.items()}
    times = compare_times(steps, repeats=9, warmup=1, device="cpu")
    # The peaks are measured after the times, because the profiler leaves the heap fragmented.
    peaks = {name: _peak(step, plain, x, labels) for name, step in steps.items()}
    return [
        {
            "Volume": format_shape(shape),
            "Method": name,
            "Peak": cell(peaks[name], "bytes"),
            "Against the plain peak": cell(peaks[name] / peak, "ratio"),
            "Time": cell(timing.median, "seconds", timing.spread),
            "Against plain channels-last": cell(
                timing.median / times["Plain, channels-last"].median, "ratio"
            ),
        }
        for name, timing in times.items()
    ]


def speed() -> list[Row]:
    """`UNet3d` at width 32, with the long axis first and last."""
    rows = []
    for shape, with_peers in [((256, 64, 32), True), ((32, 64, 256), False)]:
        peak = in_fresh_process(_plain_peak, shape)
        rows += in_fresh_process(_compare_methods, shape, with_peers, peak, warm=True)
    return rows


def _network(name: str) -> Row:
    model, x = five()[name](), torch.randn(1, 1, 256, 64, 64)

    def peak(variant: nn.Module) -> int:
        return _peak(_step(variant, x, None), model, x)

    plain, weights = peak(model), 2 * sum(parameter.nbytes for parameter in model.parameters())
    budget = weights + (plain - weights) // 3
    tight = slabwise(model, budget=budget)
    return {
        "Network": name,
        "Plain": cell(plain, "bytes"),
        "Checkpointed": cell(peak(checkpoint_blocks(model, resolutions)), "bytes"),
        "slabwise": cell(peak(slabwise(model)), "bytes"),
        "Budget": cell(budget, "bytes"),
        "slabwise with it": cell(peak(tight), "bytes"),
        "Its arithmetic": cell(tight.plan(x).work, "ratio"),
    }


def networks() -> list[Row]:
    """Peaks of MONAI's and nnU-Net's networks."""
    return [in_fresh_process(_network, name) for name in five() if name != "UNet3d"]


def _full_size(budget: str | None) -> Row:
    map_large_blocks()
    model = slabwise(UNet3d(1, 2, 32), budget=budget)
    x, labels = torch.randn(1, 1, 512, 512, 64), torch.randint(2, (1, 512, 512, 64))
    peak = _peak(_step(model, x, labels), model, x, labels)
    plan = model.plan(x)
    return {
        "Budget": budget or "None",
        "Planned, without the loss": cell(plan.peak_bytes, "bytes"),
        "Measured, with the loss": cell(peak, "bytes"),
        "Arithmetic": cell(plan.work, "ratio"),
    }


def full_size() -> list[Row]:
    """One real step of the network and the volume of chapter 3."""
    return [in_fresh_process(_full_size, budget) for budget in (None, "4GiB")]
