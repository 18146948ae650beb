"""Slices of a scan, with its labels and a prediction drawn over them."""

from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from torch import Tensor

from torchdiet.display.style import INK, LABEL_SIZE, BookFigure, new_figure
from torchdiet.lab.data import Subject

_PLANES = ("sagittal", "coronal", "axial")


def labels_and_prediction(subject: Subject, predicted: Tensor, title: str) -> BookFigure:
    """Three planes through the scan, with the labels above and the prediction below."""
    # Matplotlib would read a file name with two dollar signs as a formula.
    figure, unused = new_figure(title, subject.credit.replace("`", "").replace("$", r"\$"), 5.0)
    unused.remove()
    # These widths make the three planes equally tall, unless one is very narrow or very wide.
    aspects = [wide / tall for wide, tall in (_extent(subject, axis) for axis in range(3))]
    grid = figure.subplots(2, 3, width_ratios=np.clip(aspects, 0.5, 2).tolist(), squeeze=False)
    rows = {"labels": subject.labels, "prediction": predicted.cpu().view_as(subject.labels)}
    for panels, (name, labels) in zip(grid, rows.items(), strict=True):
        for axis, axes in enumerate(panels):
            _overlay(axes, subject, labels, axis)
            axes.set(xticks=[], yticks=[], frame_on=False)
        panels[0].set_ylabel(name, color=INK, size=LABEL_SIZE)
    for axes, plane in zip(grid[0], _PLANES, strict=True):
        axes.set_title(plane, color=INK, size=LABEL_SIZE)
    return figure


def side_by_side(label_maps: Mapping[str, Tensor], title: str, source: str) -> BookFigure:
    """The same quarter of an axial slice from each of some (D, H, W) label maps of one size."""
    figure, unused = new_figure(title, source, 4.2)
    unused.remove()
    index = _slice_to_show(next(iter(label_maps.values())), 2)
    (panels,) = figure.subplots(1, len(label_maps), squeeze=False)
    for axes, (name, labels) in zip(panels, label_maps.items(), strict=True):
        classes = labels[: len(labels) // 2, : labels.shape[1] // 2, index].T.cpu().numpy()
        axes.imshow(_colours(classes, opacity=0.9), origin="lower", interpolation="nearest")
        axes.set(xticks=[], yticks=[], frame_on=False)
        axes.set_title(name, color=INK, size=LABEL_SIZE)
    return figure


def _colours(classes: np.ndarray, opacity: float) -> np.ndarray:
    """A colour for each label. The background is transparent."""
    # Steps of the golden ratio give neighbouring classes very different colours.
    colours = colormaps["turbo"](classes * 0.618 % 1)
    colours[..., 3] = np.where(classes > 0, opacity, 0)
    return colours


def _slice_to_show(labels: Tensor, axis: int) -> int:
    """The slice two fifths of the way through the labelled ones.

    The middle slice of a brain would show the gap between the hemispheres.
    """
    labelled = labels.movedim(axis, 0).flatten(1).any(1).nonzero().flatten().tolist()
    return labelled[len(labelled) * 2 // 5] if labelled else labels.shape[axis] // 2


def _extent(subject: Subject, axis: int) -> Sequence[float]:
    """The width and height of a slice across `axis`."""
    return np.delete(np.multiply(subject.labels.shape, subject.spacing), axis).tolist()


def _overlay(axes: Axes, subject: Subject, labels: Tensor, axis: int) -> None:
    """Draw one slice across `axis` of the first channel that is not blank, with `labels` on top."""
    index = _slice_to_show(subject.labels, axis)
    shown = next((channel for channel in subject.channels if channel.any()), subject.channels[0])
    image, classes = (v.select(axis, index).T.numpy() for v in (shown, labels))
    colours = _colours(classes, opacity=0.6)  # the scan shows through the labels
    width, height = _extent(subject, axis)
    extent = (0, width, 0, height)
    axes.imshow(image, cmap="gray", origin="lower", extent=extent)
    axes.imshow(colours, origin="lower", interpolation="nearest", extent=extent)
