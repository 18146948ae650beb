"""The result for one holder: how much it gains, where that is made, and what to change."""

import collections
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal

import torch

from torchdiet.display.units import format_bytes, format_number
from torchdiet.measure.user_code import Line

FindingKind = Literal["collection", "chain", "swelling", "bounded", "collected", "cycle", "unknown"]

# The routes. Programs compare `Finding.route` with these values. The name of a node follows SAVED.
DIRECT, VIEW, SAVED = "kept directly", "pinned by a view", "saved for backward by "
NODES, HIDDEN = "graph nodes only", "not visible from Python"

_OTHERS_SHOWN = 3  # further holders that are printed by name, so that they fit on about one line


@dataclass(frozen=True)
class Source:
    """The part of a finding that one operation on one line allocates.

    Attributes:
        line: The user's line, or None.
        operation: The operator, such as "convolution", or None.
        route: How the holder keeps this memory, as in `Finding.route`.
        bytes_per_step: The growth of this memory.
        device: The device that it is on.
    """

    line: Line | None
    operation: str | None
    route: str
    bytes_per_step: float
    device: torch.device | None = None


@dataclass(frozen=True, repr=False)
class Finding:
    """One holder, and what it gains at each step.

    Attributes:
        kind: "collection" (it gains items), "chain" (one tensor's graph reaches back through all
            steps), "swelling" (one tensor gets larger), "unknown" (no holder was found),
            "bounded" (a queue that is still filling), "collected" (small results that a library's
            loop gathers) or "cycle" (garbage that waits for `gc`).
        holder: An expression such as "trainer.meter.total". None if no name was found.
        where: A description of the first word of `holder`, such as "a local of `train`".
        others: Further holders of the same sort, such as the other layers' buffers.
        line: The user's line that allocates most of the bytes, or `held_line` if only graph
            nodes grow. None if no operator was seen making them.
        held_line: The line that makes the tensor which the holder itself refers to.
        route: How most of the bytes are held: "kept directly", "pinned by a view",
            "saved for backward by GatherBackward0", "graph nodes only" or
            "not visible from Python". The second is printed as "kept alive by a view", and has
            nothing to do with page-locked memory.
        fix: What to change.
        bytes_per_step: Growth in bytes. For a cycle, the garbage that a step leaves.
        tensors_per_step: Growth in tensors.
        nodes_per_step: Growth in graph nodes.
        view_bytes_per_step: Of the bytes that views keep alive, how many the views show.
        sources: The bytes by line, operation and route, largest first.
        device: The device that has most of the bytes. None if only graph nodes grow.
    """

    kind: FindingKind
    holder: str | None
    where: str
    others: tuple[str, ...]
    line: Line | None
    held_line: Line | None
    route: str
    fix: str
    bytes_per_step: float
    tensors_per_step: float
    nodes_per_step: float
    view_bytes_per_step: float
    sources: tuple[Source, ...]
    device: torch.device | None = None

    @property
    def leak(self) -> bool:
        """Whether it grows without end. A "bounded", "collected" or "cycle" one does not."""
        return self.kind not in ("bounded", "collected", "cycle")

    def _details(self) -> list[tuple[str, str]]:
        holder = f"`{self.holder}`, {self.where}" if self.holder else self.where
        if self.others:
            named, unnamed = self.others[:_OTHERS_SHOWN], self.others[_OTHERS_SHOWN:]
            more = f" and {len(unnamed)} more" if unnamed else ""
            holder += f"; also {', '.join(f'`{name}`' for name in named)}{more}"
        route, nbytes = self.route, bytes_by(self.sources, "route")[self.route]
        if route == VIEW:
            shown = format_bytes(self.view_bytes_per_step)
            route = f"kept alive by a view that shows {shown} of {format_bytes(nbytes)}"
        elif route != NODES and self.sources and (fraction := nbytes / self.bytes_per_step) < 0.99:
            route += f" ({fraction:.0%} of the bytes)"  # left out when it is nearly all of them
        rows = [("Holder", holder), ("Route", route)]
        if len(sizes := bytes_by(self.sources, "device")) > 1:
            parts = [f"{at} ({format_bytes(size)})" for at, size in sizes.most_common()]
            rows.append(("Devices", ", ".join(parts)))
        elif self.device is not None:
            rows.append(("Device", str(self.device)))
        unseen = "not seen: made by compiled code, by another thread or outside PyTorch"
        rows.append(("Made at", f"`{self.line}`" if self.line else unseen))
        if self.held_line not in (None, self.line):
            rows.append(("Held from", f"`{self.held_line}`"))
        return [*rows, ("Fix", self.fix)]

    def __repr__(self) -> str:
        rows = [f"  {label:<10} {text}" for label, text in self._details()]
        return "\n".join([headline(self), *rows])

    def _repr_markdown_(self) -> str:
        rows = [f"- {label}: {text}" for label, text in self._details()]
        return "\n".join([f"**{headline(self)}**", "", *rows])


def headline(finding: Finding) -> str:
    """The sentence with which a finding begins."""
    amounts = [format_bytes(finding.bytes_per_step)] if finding.bytes_per_step else []
    if nodes := finding.nodes_per_step:
        amounts.append(f"{format_number(nodes)} graph node{'s' * (nodes != 1)}")
    amount = " and ".join(amounts) or f"{format_number(finding.tensors_per_step)} empty tensors"
    who = f"`{finding.holder}`" if finding.holder else "Something that has no name"
    if finding.kind == "cycle":
        return f"Not a leak: {who} keeps {amount} a step until `gc` runs."
    if finding.kind == "bounded":
        return f"Not a leak: {who} gains {amount} a step until it is full."
    if finding.kind == "collected":
        return f"Not a leak: {who} gains {amount} a step until its loop ends."
    return f"{who} keeps {amount} a step."


def bytes_by(sources: Iterable[Source], field: str) -> collections.Counter[Any]:
    """The bytes per step of these sources, summed for each value of their attribute `field`."""
    totals: collections.Counter[Any] = collections.Counter()
    for source in sources:
        totals[getattr(source, field)] += source.bytes_per_step  # type: ignore[assignment]
    return totals
