"""The error for a budget that is too small, which says what sets the least one."""

from collections import Counter
from collections.abc import Sequence, Set

from torchdiet.display.units import format_bytes
from torchdiet.slabs.graph import Graph, WholeOperation
from torchdiet.slabs.nodes import Node, OpaqueOp
from torchdiet.slabs.plan.report import BudgetError
from torchdiet.slabs.plan.schedule import Schedule

_MOST_NAMED = 3
_LEAST_SHARE = 0.05  # a smaller part of the peak is not mentioned

# Each part of the peak, and what would lower it.
_RESIDENT = "parameters, their gradients and inputs", "use a smaller model or input"
_OUTPUTS = (
    "outputs and their gradients",
    "give slabwise a loss that it can stream, as in slabwise(net, loss=torchdiet.DiceLoss()), and "
    "keep no activation in a hook or an attribute",
)
_WHOLE = "operations that are computed whole", "move those to a lower resolution"
_STORED = (
    "activations that would take too long to recompute",
    "use autocast, a smaller batch or a smaller input",
)
_SLAB = "the thinnest slab", "use autocast, a smaller batch, or an input with shorter other axes"


def budget_error(
    budget: int, schedule: Schedule, graph: Graph, whole: Sequence[WholeOperation], is_last: bool
) -> BudgetError:
    """The error for a budget below the least that this schedule, the leanest, needs."""
    least = schedule.least_bytes
    message = (
        f"a budget of {format_bytes(budget)} cannot be met for this input; the least that can is "
        f"{format_bytes(least)} (budget={least})"
    )
    if not is_last:
        message += ", as far as the first line that needs a tensor's values"
    if schedule.phases:
        phase, alive = schedule.at_least_peak()
        node, outputs = phase.step.node, {result.bases()[-1] for result in graph.results}
        parts = Counter(
            {_WHOLE if isinstance(node, OpaqueOp) else _SLAB: phase.costs.least_workspace}
        )
        for tensor, nbytes in alive:
            parts[_part_of(tensor, outputs, graph)] += nbytes
        parts[_RESIDENT] += least - parts.total()
        large = [(part, n) for part, n in parts.most_common() if n >= _LEAST_SHARE * least]
        listed = "; ".join(f"{format_bytes(nbytes)} for {name}" for (name, _), nbytes in large)
        direction = "backward" if phase.backward else "forward"
        message += f". The peak comes in the {direction} of {node.layer}: {listed}. "
        message += f"To lower it, {large[0][0][1]}"
    if largest := sorted(whole, key=lambda op: -op.nbytes)[:_MOST_NAMED]:
        listed = ", ".join(f"{op.name} in {op.layer} ({format_bytes(op.nbytes)})" for op in largest)
        message += f". The largest operations that are computed whole: {listed}"
    return BudgetError(message, least)


def _part_of(node: Node, outputs: Set[Node], graph: Graph) -> tuple[str, str]:
    if node in outputs:
        return _OUTPUTS
    if type(node) is Node:
        return _RESIDENT
    return _STORED if graph.is_internal(node) else _WHOLE
