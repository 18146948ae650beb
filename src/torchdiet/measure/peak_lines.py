"""The memory at one moment, split by the user's line of source and by the kind of tensor."""

import collections
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from torchdiet.display.tables import PrintsAsTable, Table
from torchdiet.display.units import format_bytes
from torchdiet.measure.timeline import KINDS, Block
from torchdiet.measure.user_code import Line

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# These keep a table or a plot readable. They are round guesses, and change no total.
_MOST_ROWS, _SMALL = 10, 1 / 100
_LABEL_CHARACTERS = 56


@dataclass(frozen=True)
class LineMemory:
    """The memory that one line is responsible for.

    Attributes:
        line: Your line. None for tensors that are older than the block, or that no line of yours
            was seen making.
        nbytes: Its bytes.
        parts: The same bytes by kind of tensor, largest first.
    """

    line: Line | None
    nbytes: int
    parts: Mapping[str, int]


class MemoryLines(PrintsAsTable, Sequence[LineMemory]):
    """A peak as a sequence of `LineMemory`, largest first. The one without a line comes last.

    Attributes:
        nbytes: The peak, which is the sum of all lines.
        parts: The same bytes as "parameters", "gradients", "optimizer state", "activations",
            "workspace" and "other tensors", such as your data.
    """

    def __init__(
        self, blocks: Iterable[Block], older: Mapping[str, int], title: str, source: str
    ) -> None:
        by_line = collections.defaultdict[Line | None, Any](collections.Counter)
        # Of two lines of equal size, the one that added to the peak last comes first.
        for block in sorted(blocks, key=lambda block: -block.born):
            by_line[block.line][block.kind] += block.nbytes
        self._no_line = "no line of yours, or older" if None in by_line else "older tensors"
        by_line[None].update(older)
        rows = [LineMemory(at, n.total(), dict((+n).most_common())) for at, n in by_line.items()]
        rows.sort(key=lambda row: (row.line is None, -row.nbytes))
        self._rows = [row for row in rows if row.nbytes]
        self.parts = _sum_of(self._rows)
        self.nbytes = sum(self.parts.values())
        self._title, self._source = title.format(format_bytes(self.nbytes)), source

    def __getitem__(self, index: Any) -> Any:
        return self._rows[index]

    def __len__(self) -> int:
        return len(self._rows)

    def _shown(self) -> list[tuple[Line | str, Mapping[str, int]]]:
        """The large lines, then the small ones together, then the memory that has no line."""
        lines = [row for row in self._rows if row.line]
        added = sum(row.nbytes for row in lines)
        large = [row for row in lines[:_MOST_ROWS] if row.nbytes >= added * _SMALL]
        large = lines if len(large) == len(lines) - 1 else large
        shown = [(row.line or "", row.parts) for row in large]
        if small := lines[len(large) :]:
            shown.append((f"({len(small)} more lines)", _sum_of(small)))
        return shown + [(f"({self._no_line})", row.parts) for row in self._rows if not row.line]

    def plot(self, *, title: str | None = None) -> "Figure":
        """Draw a bar for each large line, coloured by the kind of tensor."""
        from torchdiet.display import figures

        bars = [(_shortened(name), parts) for name, parts in self._shown()]
        return figures.stacked_bars(
            bars, KINDS, title=title or self._title, source=self._source, label="memory"
        )

    def _table(self, as_markdown: bool = False) -> Table:
        rows = []
        for name, parts in self._shown():
            nbytes = sum(parts.values())
            place = _as_code(name) if as_markdown and isinstance(name, Line) else name
            mostly = max(parts, key=parts.__getitem__)
            rows.append((format_bytes(nbytes), f"{nbytes / self.nbytes:.0%}", mostly, place))
        largest = collections.Counter(self.parts).most_common()
        kinds = ", ".join(f"{kind} {format_bytes(n)}" for kind, n in largest if n)
        title = f"{self._title}: {kinds}." if kinds else f"{self._title}."
        return Table(("Memory", "Share", "Mostly", "Line"), rows, title, self._source)

    def _repr_markdown_(self) -> str:
        return self._table(as_markdown=True).markdown()


def _sum_of(rows: Sequence[LineMemory]) -> dict[str, int]:
    return {kind: sum(row.parts.get(kind, 0) for row in rows) for kind in KINDS}


def _shortened(text: str) -> str:
    return text if len(text) <= _LABEL_CHARACTERS else f"{text[: _LABEL_CHARACTERS - 1]}…"


def _as_code(text: str) -> str:
    """Markdown for a line of source, which may have backticks of its own."""
    fence = "`" + max(re.findall("`+", text), default="")
    return f"{fence} {text} {fence}"
