"""What the torch back end costs with the chunk sizes that it uses on CUDA, counted on a CPU."""

from unittest import mock

import torch

from benchmarks.forms import FORMS, on_the_torch_back_end, with_classes
from benchmarks.processes import in_fresh_process
from benchmarks.report import Row, cell
from torchdiet import track_memory
from torchdiet._torch_private.profiler import profiling
from torchdiet.dice import targets, tiling
from torchdiet.dice.kernels.torch_ import labels as label_kernels

SHAPE = (1, 117, 160, 192, 160)


def _is_a_call(scopes: tuple[str, ...]) -> bool:
    """Whether this is an ATen operator that no other one called."""
    return [scope.startswith("aten::") for scope in scopes] == [False] * (len(scopes) - 1) + [True]


def _cost_of(name: str) -> Row:
    shape = with_classes(FORMS[name], SHAPE)
    logits = torch.zeros(shape).requires_grad_()  # counts and bytes do not depend on the values
    loss, inputs = FORMS[name].loss, FORMS[name].inputs(shape)
    with (
        on_the_torch_back_end(),
        mock.patch.object(tiling, "CPU_CHUNK", tiling.gpu_chunk(logits.numel())),
        mock.patch.object(label_kernels, "CPU_BINS", label_kernels.GPU_BINS),
        mock.patch.object(targets, "CPU_PIECE", targets.GPU_PIECE),
    ):
        with profiling() as events:
            torch.autograd.grad(loss(logits, *inputs), logits)
        calls = sum(e.device is None and _is_a_call(e.scopes) for e in events)
        with track_memory("cpu") as run:
            torch.autograd.grad(loss(logits, *inputs), logits)
    return {
        "": name,
        "Operator calls": cell(calls, "count"),
        "Beyond the gradient, by allocator": cell(run.added_bytes - logits.nbytes, "bytes"),
    }


def cost() -> list[Row]:
    """Forward + backward at 1×117×160×192×160, label check included."""
    return [in_fresh_process(_cost_of, name) for name in FORMS]
