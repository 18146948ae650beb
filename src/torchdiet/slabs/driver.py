"""One call of a slabwise model: trace, plan, execute."""

from typing import Any

from torch import nn

from torchdiet._torch_private.fake_tensors import FakeTensor
from torchdiet.slabs.execute.run_steps import execute
from torchdiet.slabs.geometry import Span, cut
from torchdiet.slabs.plan import Plan, Planner
from torchdiet.slabs.trace.pending import Segment
from torchdiet.slabs.trace.tracer import Loss, trace


def run(
    model: nn.Module, planner: Planner, inputs: Any, loss: Loss | None, *, plan_only: bool
) -> tuple[Any, Plan]:
    """Call the model on `(args, kwargs)` in slabs. Returns its output or its loss, and its plan."""
    total = Plan(0, planner.budget, (), is_plain=True, _has_loss=loss is not None)

    def plan_and_execute(segment: Segment) -> int:
        nonlocal total
        graph, given, resident_bytes, parameters, breaks, later_bytes, deliver = segment
        program, plan = planner.plan(graph, resident_bytes, parameters, later_bytes)
        total = total.followed_by(Plan(0, None, breaks, is_plain=True)).followed_by(plan)
        if later_bytes or not plan_only:  # before a graph break, the model needs values to go on
            is_fake = any(isinstance(tensor, FakeTensor) for tensor in given.values())
            execute(program, given, deliver, _sample_of_slabs if is_fake else cut)
        return program.saved_bytes()

    output = trace(model, inputs, plan_and_execute, dry_run=plan_only, loss=loss)
    return output, total


def _sample_of_slabs(length: int, thickness: int) -> list[Span]:
    """The first two slabs and the last. On fake tensors, as in `estimate`, the rest add nothing."""
    slabs = cut(length, thickness)
    del slabs[2:-1]
    return slabs
