"""A buffer for the whole scan's logits, against one that rolls along the scan with the windows."""

from typing import Any

from torchdiet.display.style import BLUE, INK, MUTED, VERMILION, BookFigure
from torchdiet.lab.diagrams.canvas import Canvas, Style

_SLABS, _WINDOW = 8, 2  # the lengths of the scan and of a window, in slabs
_LEFT, _SLAB = 18.0, 10.0
_LOGITS, _FEATURES, _LABELS = 11.0, 4.5, 2.0  # heights, which stand for the number of channels
_ABSENT: Style = {"facecolor": "white", "linestyle": (0, (2, 2)), "linewidth": 1}


def draw() -> BookFigure:
    """The usual buffer, three steps of the rolling buffer, and one step with features in it."""
    canvas = Canvas("A slice can get its labels once the last window over it has run", 131)

    canvas.heading(3, "The usual buffer is as long as the scan")
    for slab in range(_SLABS):
        _slab(canvas, slab, 7 + _LOGITS, _LOGITS, colour=VERMILION)
    canvas.text(_LEFT - 2, 7 + _LOGITS / 2, "every\nstep", ha="right")

    canvas.heading(25, "A rolling buffer is as long as a window")
    for step in range(3):
        _step(canvas, 35 + 19 * step, step, _LOGITS)

    canvas.heading(91, "With features in it, it has fewer channels too")
    _step(canvas, 101, 2, _FEATURES)

    canvas.legend((2, 111, 4, 4), "the usual buffer", gap=2, colour=VERMILION)
    canvas.legend((50, 111, 4, 4), "the rolling buffer", gap=2, colour=BLUE)
    canvas.legend((2, 117, 4, 4), "finished labels", gap=2)
    canvas.legend((50, 117, 4, 4), "not in memory", gap=2, **_ABSENT)
    canvas.note(126, "Each box is a slab. Taller boxes have more channels.")
    return canvas.figure


def _slab(canvas: Canvas, index: int, bottom: float, height: float, **style: Any) -> None:
    canvas.box((_LEFT + index * _SLAB + 0.4, bottom - height, _SLAB - 0.8, height), **style)


def _step(canvas: Canvas, top: float, step: int, height: float) -> None:
    """Draw the scan while the windows that start at slab `step` run."""
    canvas.text(_LEFT - 2, top + height / 2, f"step {step + 1}", ha="right")
    for slab in range(_SLABS):
        if slab < step:
            _slab(canvas, slab, top + height, _LABELS)
        elif slab < step + _WINDOW:
            _slab(canvas, slab, top + height, height, colour=BLUE)
        else:
            _slab(canvas, slab, top + height, height, **_ABSENT)
    left, right = _LEFT + step * _SLAB + 0.4, _LEFT + (step + _WINDOW) * _SLAB - 0.4
    y = top - 2
    canvas.axes.plot([left, left, right, right], [y + 1, y, y, y + 1], color=INK, lw=1.2)
    canvas.text((left + right) / 2, y - 2.5, "windows")
    canvas.arrow((right, y - 2.5), (right + 7, y - 2.5), MUTED)
