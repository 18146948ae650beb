"""What a watch saw, as text, as a figure and as plain data."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch

from torchdiet.display.tables import Table
from torchdiet.display.units import format_bytes, format_number
from torchdiet.leaks.findings import Finding
from torchdiet.leaks.lines import Line
from torchdiet.measure.devices import measured_on

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True, repr=False)
class LeakReport:
    """What `find_leaks` or `watch_leaks` saw. It refers to no tensor.

    Each series starts at the end of the warm-up, then has one entry per step. If the run ended
    less than three steps after the warm-up, the series start before the first step instead.

    Attributes:
        live_bytes: Bytes in live tensors.
        live_tensors: Live tensors. Views of one storage count once.
        graph_nodes: Live autograd nodes.
        device: The device whose tensors were counted.
        bytes_per_step: Lasting growth in bytes, or 0.
        tensors_per_step: Lasting growth in tensors, or 0.
        nodes_per_step: Lasting growth in graph nodes, or 0.
        findings: One `Finding` for each holder: the leaks first, and the largest of them first.
        notes: A sentence for each look-alike that was seen, under "warm-up", "plateau", "swing",
            "spike", "reserved" or "resident".
        complete: Whether the warm-up and at least three more steps were seen.
    """

    live_bytes: tuple[int, ...]
    live_tensors: tuple[int, ...]
    graph_nodes: tuple[int, ...]
    device: torch.device
    bytes_per_step: float = 0.0
    tensors_per_step: float = 0.0
    nodes_per_step: float = 0.0
    findings: tuple[Finding, ...] = ()
    notes: Mapping[str, str] = dataclasses.field(default_factory=dict, hash=False)
    complete: bool = True

    @property
    def leaking(self) -> bool:
        """Whether bytes, tensors or graph nodes keep growing."""
        return bool(self.bytes_per_step or self.tensors_per_step or self.nodes_per_step)

    def plot(self, *, title: str | None = None) -> "Figure":
        """Draw live bytes against steps, or graph nodes if it is mainly they that grow."""
        from torchdiet.display import figures

        of_nodes = self.bytes_per_step < 64 * self.nodes_per_step  # a node takes more than that
        headline = self.findings[0]._headline() if self.leaking else self._verdict()
        return figures.lines(
            range(len(self.live_bytes)),
            {"live nodes": self.graph_nodes} if of_nodes else {"live tensors": self.live_bytes},
            title=title or headline.replace("`", "").replace("$", r"\$"),
            source=measured_on(self.device),
            xlabel="steps after warm-up" if self.complete else "steps",
            ylabel="graph" if of_nodes else "memory",
            unit="nodes" if of_nodes else "bytes",
        )

    def _verdict(self) -> str:
        n = len(self.live_bytes) - 1
        steps = f"{n} step{'s' * (n != 1)}"
        if not self.complete:
            if self.leaking:
                return f"Leaking, as far as {steps} can show."
            return f"No verdict: the run ended after {steps}."
        if self.leaking:
            return f"Leaking: still growing after {steps}."
        if any(finding.kind == "bounded" for finding in self.findings):
            return f"No leak: over {steps}, only something with a limit kept growing."
        return f"No leak: nothing kept growing over {steps}."

    def _table(self) -> Table:
        rows = [
            (name, spell(series[0]), spell(series[-1]), spell(rate))
            for name, series, rate, spell in [
                ("Memory", self.live_bytes, self.bytes_per_step, format_bytes),
                ("Tensors", self.live_tensors, self.tensors_per_step, format_number),
                ("Graph nodes", self.graph_nodes, self.nodes_per_step, format_number),
            ]
        ]
        first = "After warm-up" if self.complete else "At the start"
        return Table(
            ("", first, "At the end", "Growth per step"), rows, note=measured_on(self.device)
        )

    def _remarks(self) -> list[str]:
        if not self.leaking:
            return [f"{name.capitalize()}: {note}" for name, note in self.notes.items()]
        leaks = [finding for finding in self.findings if finding.leak]
        shared = sum(f.bytes_per_step for f in leaks) > 1.01 * self.bytes_per_step
        overlap = "The findings overlap. Memory is freed only when all of its holders let go."
        return [overlap] if shared and len(leaks) > 1 else []

    def __repr__(self) -> str:
        parts = [*map(repr, self.findings), "\n".join(self._remarks()), self._table().text()]
        return "\n\n".join(filter(None, [self._verdict(), *parts]))

    def _repr_markdown_(self) -> str:
        parts = [finding._repr_markdown_() for finding in self.findings]
        return "\n\n".join([self._verdict(), *parts, *self._remarks(), self._table().markdown()])


def plain_data(value: Any) -> Any:
    """A report, or any part of one, in the types that JSON has."""
    if isinstance(value, Line):
        return {"file": value.file, "number": value.number, "code": value.code}
    if isinstance(value, tuple):
        return [plain_data(item) for item in value]
    if not dataclasses.is_dataclass(value):
        return str(value) if isinstance(value, torch.device) else value
    verdicts = [name for name in ("leaking", "leak") if hasattr(value, name)]
    names = [*verdicts, *(field.name for field in dataclasses.fields(value))]
    return {name: plain_data(getattr(value, name)) for name in names}
