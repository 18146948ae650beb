"""The plan of a slabwise model for one shape of input, as its user sees it."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from torchdiet.display.tables import PrintsAsTable, Table
from torchdiet.display.units import MiB, format_bytes, format_shape
from torchdiet.slabs.geometry import is_volume
from torchdiet.slabs.graph import LOSS_LAYER, Graph, WholeOperation
from torchdiet.slabs.nodes import Node, OpaqueOp, SlabOp
from torchdiet.slabs.plan.costs import Cost
from torchdiet.slabs.steps import Program, StorePolicy

_MOST_ROWS, _MOST_WHOLE = 12, 6  # so that a printed plan fits on a screen


class BudgetError(ValueError):
    """No plan of a `slabwise` model meets its budget. It is a `ValueError`.

    Attributes:
        least_bytes: The smallest budget that can be met.
    """

    def __init__(self, message: str, least_bytes: int = 0) -> None:
        super().__init__(message)
        self.least_bytes = least_bytes


class Row(NamedTuple):
    """One line of a printed plan, which says what happens to one activation."""

    layer: str
    shape: tuple[int, ...]
    nbytes: int
    treatment: str


@dataclass(frozen=True, repr=False)
class Plan(PrintsAsTable):
    """How a slabwise model will run one shape of input.

    Attributes:
        peak_bytes: The predicted peak of all that a budget counts. It errs on the high side.
        budget_bytes: The budget, or None.
        work: The arithmetic in convolutions and linear layers, as a multiple of the plain model's.
        whole: For each operation that is computed whole, its `name`, its `layer`, and the
            `nbytes` of the whole tensors that it needs. The loss's layer is "loss".
        launches: About how many kernels a step starts on a GPU. For a model on a CPU it is 0.
        is_plain: Whether slabs would save next to nothing, so the model runs as the plain one does.
    """

    peak_bytes: int
    budget_bytes: int | None
    whole: tuple[WholeOperation, ...]
    _rows: tuple[Row, ...] = ()
    _multiply_adds: tuple[float, float] = (0, 0)  # this plan's, and the plain model's
    launches: int = 0
    is_plain: bool = False
    _has_loss: bool = False

    def __setstate__(self, state: dict[str, object]) -> None:
        """Load a pickle. In one from version 0.1, `_multiply_adds` is called `_products`."""
        vars(self).update({"_multiply_adds": state.pop("_products", None)} | state)

    @property
    def work(self) -> float:
        planned, plain = self._multiply_adds
        return planned / plain if plain else 1.0

    def followed_by(self, other: "Plan") -> "Plan":
        """The plan of this part of a model and the next, with a graph break between them."""
        ours, theirs = self._multiply_adds, other._multiply_adds
        return Plan(
            max(self.peak_bytes, other.peak_bytes),
            self.budget_bytes,
            self.whole + other.whole,
            self._rows + other._rows,
            (ours[0] + theirs[0], ours[1] + theirs[1]),
            self.launches + other.launches,
            self.is_plain and other.is_plain,
            self._has_loss,
        )

    def _table(self) -> Table:
        largest = sorted(self._rows, key=lambda row: -row.nbytes)[:_MOST_ROWS]
        rows = [
            (row.layer, format_shape(row.shape), format_bytes(row.nbytes), row.treatment)
            for row in self._rows
            if row in largest
        ]
        if rest := [row for row in self._rows if row not in largest]:
            stored = sum(row.treatment.startswith("stored") for row in rest)
            size = format_bytes(sum(row.nbytes for row in rest))
            rows.append((f"{len(rest)} smaller ones", "", size, f"{stored} stored"))
        whole = sorted(self.whole, key=lambda op: -op.nbytes)
        for op in whole[:_MOST_WHOLE]:
            rows.append((op.layer, "", format_bytes(op.nbytes), f"{op.name}: whole"))
        if others := whole[_MOST_WHOLE:]:
            rows.append((f"{len(others)} more operations", "", "", "whole"))
        budget = self.budget_bytes
        title = (
            f"A peak of up to {format_bytes(self.peak_bytes)}"
            + (f", within the budget of {format_bytes(budget)}" if budget else "")
            + f", for {self.work:.2f}× the plain model's arithmetic."
        )
        if self.is_plain:
            title += " Slabs would save next to nothing here, so it runs as the plain model does."
        elif self._has_loss:
            title += f" {self._on_the_loss()}"
        if self.launches:
            title += f" It takes about {float(f'{self.launches:.2g}'):,.0f} kernel launches."
        loss = "" if self._has_loss else "the loss, "
        note = f"Predicted from shapes; leaves out {loss}optimizer state and the CUDA context."
        return Table(("Layer", "Shape", "Size", "Treatment"), rows, title, note)

    def _on_the_loss(self) -> str:
        if nbytes := sum(op.nbytes for op in self.whole if op.layer == LOSS_LAYER):
            return f"The loss needs about {format_bytes(nbytes)} of whole tensors, plus gradients."
        return "The loss is computed in slabs."


def describe(plan: Plan, program: Program, policy: StorePolicy, costs: list[Cost]) -> Plan:
    """The plan with a row for each activation of its program, and with the predicted costs."""
    graph, rows, plain = program.graph, [], 0.0
    for op in graph.slab_ops:
        # Backward takes twice the arithmetic of forward.
        plain += op.rule.multiply_adds * op.like.numel() * (3 if op.requires_grad else 1)
        has_value, has_gradient = op in policy.values, op in policy.gradients
        if op.rule.summed is not None:
            like, treatment = op.rule.summed, "summed"
        elif op.rule.multiply_adds or has_value or has_gradient:
            like, treatment = op.like, "stored" if has_value else "recomputed"
            if op.requires_grad and has_gradient != has_value:
                treatment += ", gradient " + ("whole" if has_gradient else "in slabs")
        else:
            continue
        if slices := min(filter(None, program.thickness[op]), default=0):
            treatment += f"; {slices} of {graph.length(op)} slices at a time"
        rows.append(Row(op.layer, tuple(like.shape), like.nbytes, treatment))
    work = sum(cost.multiply_adds for cost in costs), plain
    launches = 0 if graph.device.type == "cpu" else sum(cost.launches for cost in costs)
    is_plain = not graph.slab_ops
    return replace(
        plan, _rows=tuple(rows), _multiply_adds=work, launches=launches, is_plain=is_plain
    )


def whole_operations(graph: Graph) -> tuple[WholeOperation, ...]:
    """The opaque ops that are worth reporting: those that are large, or that touch a volume."""
    found = []
    for node in graph.nodes:
        if isinstance(node, OpaqueOp) and node.name:
            if node.is_view and not isinstance(node.operands[0], SlabOp):
                continue  # a view of what is whole already costs nothing
            tensors = [node, *(operand for operand in node.operands if type(operand) is not Node)]
            nbytes = node.footprint.saved_bytes + sum(t.nbytes for t in tensors[node.is_view :])
            if nbytes > MiB or any(is_volume(tensor.like) for tensor in tensors):
                found.append(WholeOperation(node.name, node.layer, nbytes))
    return tuple(found)
