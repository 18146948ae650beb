"""Resampling in chunks, on any device."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from torchdiet.capabilities import copy_to
from torchdiet.dice.tiling import Box, boxes
from torchdiet.prediction.taps import Taps


def resampled_chunks(logits: Tensor, taps: list[Taps], limit: int) -> Iterator[tuple[Box, Tensor]]:
    """Resample (D, C, H, W) logits. Each chunk is a box of (D', H'), and its (d, C, h, W') logits.

    Args:
        limit: About the most elements in a chunk. It has at least one row.
    """
    _, n_classes, _, width = logits.shape
    along_z, along_y, along_x = taps
    n_rows = max(1, limit // (n_classes * max(width, len(along_x.low))))
    for box in boxes((len(along_z.low), len(along_y.low)), n_rows):
        rows = box[1] if len(box) > 1 else slice(None)
        first, last = along_y.low[rows][0], along_y.high[rows][-1]
        chunk = _resample(logits[:, :, first : last + 1], 0, along_z.part(box[0]))
        chunk = _resample(chunk, 3, along_x)  # the slowest axis, so before there are more rows
        yield (box[0], rows), _resample(chunk, 2, along_y.part(rows, first))


def _resample(x: Tensor, axis: int, taps: Taps) -> Tensor:
    if np.array_equal(taps.low + taps.weight, np.arange(x.shape[axis])):
        return x
    low, high = copy_to(torch.stack([*map(torch.from_numpy, taps[:2])]), x.device)
    below = _select(x, axis, low)
    if not taps.weight.any():
        return below
    weight = copy_to(torch.from_numpy(taps.weight).to(x.dtype), x.device)
    return below.lerp_(_select(x, axis, high), weight.view(-1, *[1] * (x.ndim - 1 - axis)))


def _select(x: Tensor, axis: int, index: Tensor) -> Tensor:
    if axis < x.ndim - 1:
        return x.index_select(axis, index)
    return x.gather(axis, index.expand(*x.shape[:-1], -1))  # faster than index_select on a CPU
