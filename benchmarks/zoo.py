"""What `slabwise` gains on the networks that people train, and how well its plans predict it."""

from typing import Any

import torch
from torch import nn

from benchmarks.processes import in_fresh_process
from benchmarks.report import Row, cell
from benchmarks.zoo_networks import ZOO
from torchdiet import BudgetError, estimate, slabwise, track_memory
from torchdiet._torch_private.pytree import tensors_in
from torchdiet.display.units import format_shape

WIDTH = 32


def mean_of_outputs(outputs: Any, _: Any = None) -> torch.Tensor:
    """A loss that takes no memory of its own, besides the outputs' gradients."""
    return torch.stack([output.mean() for output in tensors_in(outputs)]).sum()


def _least_budget(model: nn.Module, x: torch.Tensor) -> int:
    try:
        slabwise(model, budget=1).plan(x)
    except BudgetError as refusal:
        return refusal.least_bytes
    raise AssertionError("no network fits in one byte")


def gains() -> list[Row]:
    """The predicted peaks of each network at its usual size."""
    rows = []
    for name, network in ZOO.items():
        model, x = network.make(WIDTH), torch.empty(1, 1, *network.usual, device="meta")
        default = slabwise(model).plan(x)
        least = slabwise(model, budget=_least_budget(model, x)).plan(x)
        row = {
            "Network": name,
            "Plain": cell(estimate(model, x, loss=mean_of_outputs).peak_bytes, "bytes"),
            "No budget": cell(default.peak_bytes, "bytes"),
            "Work": cell(default.work, "ratio"),
            "Least budget": cell(least.peak_bytes, "bytes"),
            "Its work": cell(least.work, "ratio"),
        }
        rows.append(row)
    return rows


def _measured_peak(model: nn.Module, x: torch.Tensor) -> int:
    """The peak of a step that adds to existing gradients, which is the case that a plan covers."""
    for parameter in model.parameters():
        parameter.grad = torch.zeros_like(parameter)
    with track_memory("cpu") as run:
        outputs = model(x)
        mean_of_outputs(outputs).backward()
    return run.added_bytes + sum(
        t.nbytes for t in (x, *2 * [*model.parameters()], *model.buffers())
    )


def _real_steps(name: str) -> Row:
    network = ZOO[name]
    model, x = network.make(WIDTH), torch.randn(1, 1, *network.moderate)
    row = {"Network": name, "Input": format_shape(network.moderate)}
    row["Plain"] = cell(_measured_peak(model, x), "bytes")
    tight = (_least_budget(model, x) + slabwise(model).plan(x).peak_bytes) // 2
    columns = [("No budget", "Planned / real", None), ("Budget", "Its planned / real", tight)]
    for label, heading, budget in columns:
        wrapped = slabwise(model, budget=budget)
        planned, measured = wrapped.plan(x).peak_bytes, _measured_peak(wrapped, x)
        row[label] = cell(measured, "bytes")
        row[heading] = cell(planned / measured, "ratio")
    return row


def real_steps() -> list[Row]:
    """The measured peaks of each network at a moderate size, beside its plans."""
    return [in_fresh_process(_real_steps, name) for name in ZOO]
