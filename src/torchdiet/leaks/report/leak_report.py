"""The report on a run, as text, as a figure and as data for JSON."""

import dataclasses
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch

from torchdiet.display.tables import Table
from torchdiet.display.units import format_amount
from torchdiet.leaks.findings import Finding, headline
from torchdiet.leaks.report.devices import DeviceMemory, is_misleading
from torchdiet.measure.devices import CPU, measured_on
from torchdiet.measure.user_code import Line

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# A low guess at the host memory of one graph node. The plot shows nodes if the tensors gain fewer
# bytes than this for each new node, since the nodes are then the larger part of the leak.
_NODE_BYTES = 64


@dataclass(frozen=True, repr=False)
class LeakReport:
    """What `find_leaks` or `watch_leaks` saw. It refers to no tensor.

    Each series starts at the end of the warm-up, then has one entry per step. If the run ended
    less than three steps after the warm-up, the series start before the first step instead.

    Attributes:
        live_bytes: Bytes in the live tensors of `device`.
        live_tensors: Their number. Views of one storage count once.
        graph_nodes: Live autograd nodes.
        device: The device that was asked for. With "auto", the accelerator that the steps used,
            unless only the host's tensors grew.
        bytes_per_step: Lasting growth in bytes on `device`, or 0.
        tensors_per_step: Lasting growth in its tensors, or 0.
        nodes_per_step: Lasting growth in graph nodes, or 0.
        findings: One `Finding` for each holder: the leaks first, and the largest of them first.
        notes: An explanation of each harmless pattern that may look like a leak. The keys are
            "warm-up", "plateau", "swing", "spike", "reserved" and "resident", "workers" for
            growth in child processes, and "unwatched" for work on another device.
        complete: Whether the warm-up and at least three more steps were seen.
        devices: A `DeviceMemory` for each device that had tensors, `device` first.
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
    devices: tuple[DeviceMemory, ...] = ()

    @property
    def leaking(self) -> bool:
        """Whether bytes, tensors or graph nodes keep growing."""
        return bool(self.bytes_per_step or self.tensors_per_step or self.nodes_per_step)

    def plot(self, *, title: str | None = None) -> "Figure":
        """Draw live bytes against steps, or graph nodes if the nodes are the main growth.

        A leak is drawn as the gain above the lowest count, since a slow leak on top of a large
        model would look flat on an axis that starts at zero. With no leak, the totals are drawn.
        """
        from torchdiet.display import figures

        of_nodes = self.bytes_per_step < _NODE_BYTES * self.nodes_per_step
        summary = headline(self.findings[0]) if self.leaking else self._verdict()
        memory = {f"live tensors{on}": counts for on, counts, _ in self._memory_rows()}
        series = {"live nodes": self.graph_nodes} if of_nodes else memory
        unit = "nodes" if of_nodes else "bytes"
        if self.leaking:
            series = dict(_as_gain(name, counts, unit) for name, counts in series.items())
        return figures.lines(
            range(len(self.live_bytes)),
            series,
            title=title or summary.replace("`", "").replace("$", r"\$"),
            source=self._source(),
            xlabel="steps after warm-up" if self.complete else "steps",
            ylabel="graph" if of_nodes else "memory gained" if self.leaking else "memory",
            unit=unit,
        )

    def _others_shown(self) -> list[DeviceMemory]:
        """The watched devices, besides the first, on which anything happened."""
        return [d for d in self.devices[1:] if d.watched and d.allocated_bytes]

    def _memory_rows(self) -> list[tuple[str, tuple[int, ...], float]]:
        """For each device shown: a suffix such as " on cuda:0", the live bytes and their growth."""
        if not (others := self._others_shown()):
            on = "" if self.device == CPU else f" on {self.device}"
            return [(on, self.live_bytes, self.bytes_per_step)]
        shown = [self.devices[0], *others]
        return [(f" on {d.device}", d.live_bytes, d.bytes_per_step) for d in shown]

    def _source(self) -> str:
        return measured_on(self.device, *(other.device for other in self._others_shown()))

    def _verdict(self) -> str:
        n = len(self.live_bytes) - 1
        steps = f"{n} step{'s' * (n != 1)}"
        if not self.complete:
            if self.leaking:
                return f"Leaking, as far as {steps} can show."
            return f"No verdict: the run ended after {steps}."
        if self.leaking:
            growing = [d.device for d in self.devices if d.watched and d.bytes_per_step]
            several = self.device != CPU or self._others_shown()
            on = f" on {' and '.join(map(str, growing))}" if growing and several else ""
            return f"Leaking{on}: still growing after {steps}."
        if is_misleading(self.devices):
            return f"Nothing kept growing on {self.device} over {steps}. {self.notes['unwatched']}"
        if "workers" in self.notes:
            return f"No tensor kept growing in this process over {steps}. {self.notes['workers']}"
        on = f" on {self.device}" if "unwatched" in self.notes else ""
        if any(finding.kind in ("bounded", "collected") for finding in self.findings):
            return f"No leak{on}: over {steps}, only something with a limit kept growing."
        return f"No leak{on}: nothing kept growing over {steps}."

    def _table(self) -> Table:
        others = self._others_shown()
        counts = zip(self.live_tensors, *(other.live_tensors for other in others), strict=True)
        tensors = tuple(map(sum, counts))
        more_tensors = self.tensors_per_step + sum(other.tensors_per_step for other in others)
        rows = [(f"Memory{on}", sizes, rate, "bytes") for on, sizes, rate in self._memory_rows()]
        rows.append(("Tensors", tensors, more_tensors, "tensors"))
        rows.append(("Graph nodes", self.graph_nodes, self.nodes_per_step, "nodes"))
        cells = [
            (name, *(format_amount(value, unit) for value in (series[0], series[-1], rate)))
            for name, series, rate, unit in rows
        ]
        first = "After warm-up" if self.complete else "At the start"
        return Table(("", first, "At the end", "Growth per step"), cells, note=self._source())

    def _remarks(self) -> list[str]:
        remarks = [
            f"{name.capitalize()}: {note}"
            for name, note in self.notes.items()
            if (name in ("unwatched", "workers") or not self.leaking)
            and note not in self._verdict()
        ]
        leaks = [finding for finding in self.findings if finding.leak]
        growth = sum(rate for _, _, rate in self._memory_rows())
        shared = sum(f.bytes_per_step for f in leaks) > 1.01 * growth  # 1% allows for rounding
        overlap = "The findings overlap. Memory is freed only when all of its holders let go."
        return [overlap, *remarks] if shared and len(leaks) > 1 else remarks

    def __repr__(self) -> str:
        parts = [*map(repr, self.findings), "\n".join(self._remarks()), self._table().text()]
        return "\n\n".join(filter(None, [self._verdict(), *parts]))

    def _repr_markdown_(self) -> str:
        parts = [finding._repr_markdown_() for finding in self.findings]
        return "\n\n".join([self._verdict(), *parts, *self._remarks(), self._table().markdown()])


def _as_gain(name: str, counts: tuple[int, ...], unit: str) -> tuple[str, tuple[int, ...]]:
    """The label and the values of a series that is drawn as its gain above its lowest count."""
    low = min(counts)
    return f"{name}, gain above {format_amount(low, unit)}", tuple(n - low for n in counts)


def warn_if_misleading(report: LeakReport, stacklevel: int) -> None:
    """Warn if the wrong device was watched, since the caller may read only `report.leaking`."""
    if not report.leaking and is_misleading(report.devices):
        warnings.warn(report.notes["unwatched"], stacklevel=stacklevel + 1)


def plain_data(value: Any) -> Any:
    """Convert a report, or any part of one, into the types that JSON has."""
    if isinstance(value, Line):
        return {"file": value.file, "number": value.number, "code": value.code}
    if isinstance(value, tuple):
        return [plain_data(item) for item in value]
    if not dataclasses.is_dataclass(value):
        return str(value) if isinstance(value, torch.device) else value
    verdicts = [name for name in ("leaking", "leak") if hasattr(value, name)]
    names = [*verdicts, *(field.name for field in dataclasses.fields(value))]
    return {name: plain_data(getattr(value, name)) for name in names}
