"""The life of each block of memory, in the order of allocations and frees."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from torchdiet.display.units import format_bytes
from torchdiet.measure.user_code import Line

if TYPE_CHECKING:
    from matplotlib.figure import Figure

KINDS = "parameters", "gradients", "optimizer state", "activations", "workspace", "other tensors"
PARAMETERS, GRADIENTS, OPTIMIZER_STATE, ACTIVATIONS, WORKSPACE, OTHER = KINDS

# These three keep a table or a plot readable. They are round guesses, and change no total.
_MOST_NAMES = 7
_LARGE = 1 / 50  # the fraction of the added memory from which a block is worth naming
_TINY = 1 / 10_000  # the fraction of the largest block of its name up to which one is not counted


@dataclass(frozen=True)
class Block:
    """One allocation.

    Attributes:
        name: The operator or backward node that asked for it, such as "softmax".
        nbytes: Its size.
        born: The event that allocated it, as an index into `Timeline.levels`.
        freed: The event that freed it, or None if it outlived the timeline.
        line: Your line that made it, or in backward the line that made the node. None if it is
            not known, as in an estimate.
        kind: One of the keys of `MemoryLines.parts`. None in an estimate.
    """

    name: str
    nbytes: int
    born: int
    freed: int | None = None
    line: Line | None = None
    kind: str | None = None


@dataclass(frozen=True, repr=False)
class Timeline:
    """Memory in use, event by event.

    Attributes:
        levels: Total bytes at the start, then after each allocation or free.
        blocks: Every allocation, in order.
        marks: Named moments, such as "backward", each with the last event before it.
    """

    levels: tuple[int, ...]
    blocks: tuple[Block, ...]
    marks: Mapping[str, int]

    def __repr__(self) -> str:
        return f"<Timeline of {len(self.blocks)} blocks, peak {format_bytes(max(self.levels))}>"

    def at_peak(self) -> list[Block]:
        """The blocks that are alive at the peak, largest first."""
        return alive_at(self, self.levels.index(max(self.levels)))


def alive_at(timeline: Timeline, event: int) -> list[Block]:
    """The blocks that are alive after an event, largest first."""
    alive = [b for b in timeline.blocks if b.born <= event and (b.freed is None or b.freed > event)]
    return sorted(alive, key=lambda block: -block.nbytes)


def large_blocks(timeline: Timeline, names: Mapping[str, str]) -> list[tuple[str, list[Block]]]:
    """The large blocks at the peak, oldest first, each with the name to show.

    If they are too many, or explain less than half of the added memory, blocks of one name merge.
    """
    added = max(timeline.levels) - timeline.levels[0]
    alive = timeline.at_peak()
    large = [block for block in alive if block.nbytes >= added * _LARGE]
    if len(large) <= _MOST_NAMES and _size(large) >= added / 2:
        groups = [(names.get(block.name, block.name), [block]) for block in large]
    else:
        by_name: dict[str, list[Block]] = {}
        for block in alive:
            by_name.setdefault(names.get(block.name, block.name), []).append(block)
        largest = sorted(by_name.items(), key=lambda item: -_size(item[1]))[:_MOST_NAMES]
        groups = [
            (_with_count(name, blocks), blocks)
            for name, blocks in largest
            if _size(blocks) >= added * _LARGE
        ]
    return sorted(groups, key=lambda group: min(block.born for block in group[1]))


def _with_count(name: str, blocks: list[Block]) -> str:
    """A name with its count: "group_norm (×18)". Tiny blocks, such as a mean, are left out."""
    largest = max(block.nbytes for block in blocks)
    count = sum(block.nbytes > largest * _TINY for block in blocks)
    return f"{name} (×{count})" if count > 1 else name


def _size(blocks: list[Block]) -> int:
    return sum(block.nbytes for block in blocks)


def describe_peak(timeline: Timeline) -> str:
    """The sentence above a result's table."""
    start, peak = timeline.levels[0], max(timeline.levels)
    return (
        f"Peak {format_bytes(peak)}: {format_bytes(start)} at the start, "
        f"{format_bytes(peak - start)} added."
    )


def plot_timeline(
    timeline: Timeline, source: str, title: str | None, names: Mapping[str, str] | None
) -> "Figure":
    """Draw the timeline, with the large blocks of its peak in colour."""
    from torchdiet.display import figures

    end = len(timeline.levels)
    bands = [
        figures.Band(name, [(block.nbytes, block.born, block.freed or end) for block in blocks])
        for name, blocks in large_blocks(timeline, names or {})
    ]
    title = title or f"Memory peaks at {format_bytes(max(timeline.levels))}"
    return figures.timeline(timeline.levels, bands, timeline.marks, title=title, source=source)


class TimelineBuilder:
    """Collects events as they come. A `key` is whatever identifies a block while it lives.

    Attributes:
        levels: Total bytes at the start, then after each event so far.
        peak: The highest of them.
    """

    def __init__(self, start_bytes: int = 0) -> None:
        self.levels, self.peak = [start_bytes], start_bytes
        self._blocks: list[Block] = []
        self._marks: dict[str, int] = {}
        self._alive: dict[Hashable, int] = {}  # indices into `_blocks`

    def change(self, key: Hashable, **fields: Any) -> None:
        """Change fields of a living block, such as its name. Any other key is ignored."""
        if (index := self._alive.get(key)) is not None:
            self._blocks[index] = replace(self._blocks[index], **fields)

    def allocate(
        self,
        key: Hashable,
        nbytes: int,
        name: str,
        line: Line | None = None,
        kind: str | None = None,
    ) -> None:
        """Record a new block."""
        self._alive[key] = len(self._blocks)
        self._blocks.append(Block(name, nbytes, len(self.levels), None, line, kind))
        self.levels.append(self.levels[-1] + nbytes)
        self.peak = max(self.peak, self.levels[-1])

    def free(self, key: Hashable, older_bytes: int = 0) -> None:
        """Record a free. A block that predates the timeline has no entry: pass its size."""
        if (index := self._alive.pop(key, None)) is not None:
            self._blocks[index] = replace(self._blocks[index], freed=len(self.levels))
            self.levels.append(self.levels[-1] - self._blocks[index].nbytes)
        elif older_bytes:
            self.levels.append(self.levels[-1] - older_bytes)

    def mark(self, name: str) -> None:
        """Name this moment, unless an earlier one has the name."""
        self._marks.setdefault(name, len(self.levels) - 1)

    def build(self) -> Timeline:
        """The timeline so far."""
        return Timeline(tuple(self.levels), tuple(self._blocks), dict(self._marks))
