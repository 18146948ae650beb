"""The charts: bars, lines, memory against time, and the memory timeline.

Each has a title that states the finding, labels beside the data where they fit, and a footnote
for its source. Heights are in inches. They and the other numbers of the layout were set by eye.
"""

import itertools
import textwrap
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from matplotlib.ticker import MaxNLocator

from torchdiet.display import style
from torchdiet.display.style import BLUE, GREY, INK, LABEL_SIZE, MUTED, PALE, VERMILION, BookFigure
from torchdiet.display.units import byte_unit, format_amount, format_unbroken, time_unit

_LINE_HEIGHT = 1.3 * LABEL_SIZE / 72  # of text, in inches
_LABEL_CHARACTERS = 20  # a label in the right margin wraps at this length
_MAX_MARKERS = 40  # more markers on one line would run together


def _axis_unit(unit: str, largest: float) -> tuple[str, float]:
    """The name and size of the axis unit for "bytes", "seconds" or any counted thing."""
    return {"bytes": byte_unit(largest), "seconds": time_unit(largest)}.get(unit, (unit, 1))


def _label_at_right(figure: BookFigure, labels: Sequence[tuple[str, float, float, str]]) -> None:
    """Write (text, x, y, colour) labels in the right margin, each with a line to its point."""
    (axes,) = figure.axes
    labels = sorted(labels, key=lambda label: label[2])
    texts = [textwrap.fill(label[0], _LABEL_CHARACTERS) for label in labels]
    inches = np.array([_LINE_HEIGHT * (text.count("\n") + 1.4) for text in texts])
    room = max(figure.get_figheight() - 1.7, inches.sum())  # the title and the axis take the rest
    figure.set_figheight(room + 1.7)

    # From the bottom up, each label stands level with its point, unless its neighbours are in the
    # way. Heights are fractions of the axes.
    to_fraction = axes.transScale + axes.transLimits
    sizes, floor = inches / room, 0.0
    for rank, (text, (_, x, y, colour)) in enumerate(zip(texts, labels, strict=True)):
        wanted = to_fraction.transform((x, y))[1] - sizes[rank] / 2
        bottom = min(max(wanted, floor), 1 - sizes[rank:].sum())
        floor = bottom + sizes[rank]
        axes.annotate(
            text,
            (x, y),
            (1.05, bottom + sizes[rank] / 2),
            textcoords="axes fraction",
            va="center",
            size=LABEL_SIZE,
            color=INK,
            annotation_clip=False,
            arrowprops={"arrowstyle": "-", "color": colour, "lw": 1, "relpos": (0, 0.5)},
        )


def bars(
    values: Mapping[str, float],
    *,
    title: str,
    source: str,
    label: str,
    unit: str = "bytes",
    fixes: Collection[str] = (),
    ranges: Mapping[str, tuple[float, float]] | None = None,
    limit: tuple[str, float] | None = None,
) -> BookFigure:
    """Horizontal bars, each under its name.

    The bars named in `fixes` are blue. `ranges` gives each bar a whisker, from low to high.
    `limit` is the name and the value of a black mark that is drawn across every bar.
    """
    figure, axes = style.new_figure(title, source, 1.25 + 0.52 * len(values) + 0.2 * bool(limit))
    ends = [high for _, high in ranges.values()] if ranges else values.values()
    largest = max(*ends, limit[1] if limit else 0) or 1
    unit_name, size = _axis_unit(unit, largest)
    for row, (name, value) in enumerate(values.items()):
        axes.barh(row, value / size, height=0.36, color=BLUE if name in fixes else VERMILION)
        if ranges:
            axes.plot([end / size for end in ranges[name]], [row, row], color=INK, lw=1.2)
        if limit:
            axes.plot([limit[1] / size] * 2, [row - 0.2, row + 0.2], color=INK, lw=2)
        text = f" {name}: {format_amount(value, unit)}"
        axes.text(0, row - 0.25, text, va="bottom", size=LABEL_SIZE, color=INK)
    if limit:
        text = f"Black mark: {limit[0]}, {format_amount(limit[1], unit)}"
        axes.set_title(textwrap.fill(text, 72), loc="left", size=LABEL_SIZE - 1, color=MUTED)
    axes.set(xlim=(0, 1.03 * largest / size), xlabel=textwrap.fill(f"{label} ({unit_name})", 68))
    axes.set(ylim=(len(values) - 0.6, -0.7), yticks=[])
    return figure


def stacked_bars(
    rows: Sequence[tuple[str, Mapping[str, float]]],
    kinds: Sequence[str],
    *,
    title: str,
    source: str,
    label: str,
) -> BookFigure:
    """Horizontal bars of bytes, each under its name, with one colour for each of the `kinds`."""
    figure, axes = style.new_figure(title, source, 1.9 + 0.52 * len(rows))
    totals = [sum(parts.values()) for _, parts in rows]
    largest = max([*totals, 1])
    unit_name, size = byte_unit(largest)
    starts = np.zeros(len(rows))
    for kind, colour in zip(kinds, style.KIND_COLOURS, strict=True):
        widths = np.array([parts.get(kind, 0) for _, parts in rows]) / size
        shown = kind if widths.sum() > largest / size / 200 else None
        axes.barh(range(len(rows)), widths, 0.36, starts, color=colour, label=shown)
        starts = starts + widths
    for row, ((name, _), total) in enumerate(zip(rows, totals, strict=True)):
        text = f" {format_amount(total, 'bytes')}   {name}"
        axes.text(0, row - 0.25, text, va="bottom", size=LABEL_SIZE, color=INK, parse_math=False)
    if any(totals):
        look = {"ncols": 3, "frameon": False, "fontsize": LABEL_SIZE, "labelcolor": INK}
        axes.legend(loc="lower left", bbox_to_anchor=(0, 1), borderaxespad=0, **look)
    axes.set(xlim=(0, 1.03 * largest / size), xlabel=f"{label} ({unit_name})")
    axes.set(ylim=(len(rows) - 0.6, -0.7), yticks=[])
    return figure


def lines(
    x: Sequence[float],
    series: Mapping[str, Sequence[float]],
    *,
    title: str,
    source: str,
    xlabel: str,
    ylabel: str,
    unit: str = "bytes",
    fixes: Collection[str] = (),
    marks: Collection[float] = (),
) -> BookFigure:
    """One labelled line for each series, over whole-numbered `x`.

    The series named in `fixes` are blue. Each value of `x` in `marks` gets a dotted line.
    """
    figure, axes = style.new_figure(title, source, 3.9)
    finite = [value for values in series.values() for value in values if np.isfinite(value)]
    largest = max([*finite, 0]) or 1
    unit_name, size = _axis_unit(unit, largest)
    labels = []
    blues, others = itertools.cycle(style.FIX_COLOURS), itertools.cycle(style.OTHER_COLOURS)
    # Open markers of several shapes keep two lines visible where they coincide.
    styles = itertools.cycle(zip("osD^vP", itertools.cycle(["-", "--", "-."])))
    for (name, values), (marker, dashes) in zip(series.items(), styles, strict=False):
        y, colour = np.asarray(values) / size, next(blues if name in fixes else others)
        marker = marker if len(x) <= _MAX_MARKERS else ""
        axes.plot(x, y, color=colour, ls=dashes, lw=1.8, marker=marker, mfc="none", clip_on=False)
        labels.append((name, x[-1], y[-1] if np.isfinite(y[-1]) else 0, colour))
    axes.update_datalim([(x[-1], 0)], updatey=False)  # the labels point here, even after a NaN
    for mark in marks:
        axes.axvline(mark, color=MUTED, ls=":", lw=1.2, zorder=1)
    axes.set_ylim(0, 1.08 * largest / size)
    axes.set(xlabel=xlabel, ylabel=textwrap.fill(f"{ylabel} ({unit_name})", 30))
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    _label_at_right(figure, labels)
    return figure


def tradeoff(
    points: Mapping[str, tuple[float, float, float]],
    *,
    title: str,
    source: str,
    label: str,
    fixes: Collection[str] = (),
) -> BookFigure:
    """Memory against time. A point is (bytes, seconds, spread), and those in `fixes` are blue."""
    figure, axes = style.new_figure(title, source, 4.2 if len(points) > 2 else 3.2)
    most = max(nbytes for nbytes, _, _ in points.values())
    longest = max(seconds + spread / 2 for _, seconds, spread in points.values())
    (y_name, y_size), (x_name, x_size) = byte_unit(most), time_unit(longest)
    axes.set(xlim=(0, 1.08 * longest / x_size), ylim=(0, 1.1 * most / y_size))
    axes.set(xlabel=f"time of a step ({x_name})", ylabel=textwrap.fill(f"{label} ({y_name})", 30))
    labels = []
    for name, (nbytes, seconds, spread) in points.items():
        colour, marker = (BLUE, "D") if name in fixes else (VERMILION, "o")
        x, y = seconds / x_size, nbytes / y_size
        axes.errorbar(x, y, xerr=spread / 2 / x_size, color=colour, marker=marker, ms=8, zorder=4)
        labels.append((f"{name}, {format_unbroken(nbytes)}", x, y, PALE))
    _label_at_right(figure, labels)
    return figure


class Band(NamedTuple):
    """A named part of a timeline: (bytes, first event, event after the last) for each tensor."""

    name: str
    tensors: Sequence[tuple[int, int, int]]


def timeline(
    levels: Sequence[int],
    bands: Sequence[Band],
    marks: Mapping[str, int],
    *,
    title: str,
    source: str,
) -> BookFigure:
    """Memory in use after each event, with `bands` in colour and all the rest in grey."""
    figure, axes = style.new_figure(title, source, 4.0)
    total = np.asarray(levels, dtype=float)
    peak, highest = int(total.argmax()), max(total.max(), 1)
    unit_name, size = byte_unit(highest)

    # Most events change the total by a few bytes. Only an event that changes it by more than 1/200
    # of the peak gets a full step on the x axis. All the others together get at most two steps.
    moves = np.abs(np.diff(total, append=total[-1]))
    moves = np.maximum(moves, np.roll(moves, 1))
    edges = np.concatenate([[0], np.cumsum(np.where(moves > highest / 200, 1, 2 / len(total)))])

    layers = np.zeros((len(bands), len(total)))
    for band, layer in zip(bands, layers, strict=True):
        for nbytes, start, stop in band.tensors:
            layer[start:stop] += nbytes
    # Memory that was in use at the start is drawn below the bands, and all other memory above them.
    rest = total - layers.sum(0)
    older = np.minimum(rest, total[0])
    names = [band.name for band in bands]
    middle = zip(names, layers, itertools.cycle(style.OTHER_COLOURS), strict=False)
    stack = [("there at the start", older, GREY), *middle, ("everything else", rest - older, PALE)]
    floor, labels = 0 * total, []
    for name, layer, colour in stack:
        low, high = (np.append(y, y[-1]) / size for y in (floor, floor + layer))
        axes.fill_between(edges, low, high, step="post", color=colour, lw=0)
        # A layer that is under 1% of the peak counts as absent. One that is absent at the peak is
        # labelled where it is thickest, with no amount.
        at = peak if layer[peak] > highest / 100 else int(layer.argmax())
        if layer[at] > highest / 100:
            x, y = edges[at : at + 2].mean(), (floor[at] + layer[at] / 2) / size
            text = f"{name}, {format_unbroken(layer[at])}" if at == peak else name
            labels.append((text, x, y, MUTED))
        floor = floor + layer

    for name, event in marks.items():
        axes.axvline(edges[event + 1], color=INK, ls=":", lw=1)
        above = axes.get_xaxis_transform()
        axes.text(edges[event + 1], 1.02, f"{name} →", transform=above, size=10, color=INK)
    axes.set(xlim=(0, edges[-1]), ylim=(0, 1.05 * highest / size), xticks=[])
    axes.set(xlabel="allocations and frees, in order", ylabel=f"memory in use ({unit_name})")
    _label_at_right(figure, labels)
    return figure
