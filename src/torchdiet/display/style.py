"""The look that all figures share: their colours, their size, and where the text goes."""

import io
import textwrap

from matplotlib.axes import Axes
from matplotlib.figure import Figure

# Okabe and Ito's palette, which readers with any common colour blindness can tell apart.
BLUE, VERMILION, GREEN, PURPLE = "#0072B2", "#D55E00", "#009E73", "#CC79A7"
ORANGE, SKY, YELLOW = "#E69F00", "#56B4E9", "#F0E442"
# Greys from dark to light, for text, for notes, for axes and for backgrounds.
INK, MUTED, GREY, PALE = "#1F2328", "#57606A", "#A3AAB2", "#D5D9DE"
# In a chart, blue always marks a fix, so no other series may use it.
FIX_COLOURS = (BLUE, SKY, "#003A5C")
OTHER_COLOURS = (VERMILION, GREEN, PURPLE, ORANGE, "#8C510A", YELLOW)
KIND_COLOURS = (GREEN, PURPLE, "#8C510A", VERMILION, YELLOW, GREY)  # for the kinds of tensor

WIDTH = 6.4  # inches
LABEL_SIZE = 11  # points


class BookFigure(Figure):
    """A figure that a notebook can show without pyplot, which would keep the figure alive."""

    def png(self) -> bytes:
        """The figure as a PNG file. The white background keeps it legible in a dark theme."""
        file = io.BytesIO()
        # A page shows 100 pixels an inch, so 160 keeps the text sharp on a denser screen.
        self.savefig(file, format="png", dpi=160, facecolor="white")
        return file.getvalue()

    _repr_png_ = png


def new_figure(title: str, source: str, height: float) -> tuple[BookFigure, Axes]:
    """An empty figure and its axes, with `title` above them and `source` as a footnote.

    The figure is `height` inches tall, and taller if either text needs more than one line.
    """
    title, source = textwrap.fill(title, 56), textwrap.fill(source, 92)  # what fits in `WIDTH`
    height += 0.22 * title.count("\n") + 0.15 * source.count("\n")
    figure = BookFigure(figsize=(WIDTH, height), layout="constrained", facecolor="white")
    figure.suptitle(title, x=0.012, ha="left", size=12.5, weight="bold", c=INK)
    figure.supxlabel(source, x=0.012, ha="left", size=9, c=MUTED)
    axes = figure.add_subplot(facecolor="white")
    axes.spines[["top", "right"]].set_visible(False)
    axes.spines[["left", "bottom"]].set_color(GREY)
    axes.tick_params(color=GREY, labelcolor=INK, labelsize=LABEL_SIZE)
    for axis in (axes.xaxis, axes.yaxis):
        axis.label.set(color=INK, size=LABEL_SIZE)
    return figure, axes
