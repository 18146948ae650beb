"""Blending the windows' outputs in a buffer that rolls along the scan.

The windows run in order along one axis. A slice is finished once the last window over it has run,
and its place in the buffer can then be reused. So the buffer is one window long on that axis.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from torchdiet.prediction.ensemble import Ensemble
from torchdiet.prediction.labeller import Activation, labels_of_slabs
from torchdiet.prediction.taps import Taps
from torchdiet.prediction.windows import Windows

Corner = tuple[int, ...]


def labels_by_windows(
    ensemble: Ensemble,
    scan: Tensor,
    windows: Windows,
    taps: Sequence[Taps],
    activation: Activation,
    *,
    batch_size: int = 1,
    on_windows: Callable[[int], object] | None = None,
    slicewise: bool = False,
) -> Tensor:
    """The labels of one (channels, ...) scan. They and the buffer are on the scan's device.

    Args:
        on_windows: Called after each batch with its number of windows.
        slicewise: Whether the networks are 2D, and each window is one slice of a 3D scan.
    """
    window, sides = windows.weight.shape, scan.shape[1:]
    axis = max(range(len(sides)), key=lambda a: sides[a] / window[a])  # for the smallest buffer
    corners = sorted(itertools.product(*windows.starts), key=lambda corner: corner[axis])

    def inputs_at(some: Sequence[Corner]) -> Tensor:
        batch = torch.stack([_cut_out(scan, corner, window) for corner in some])
        return ensemble.as_input(batch.squeeze(2) if slicewise else batch)

    def finished_slabs() -> Iterator[Tensor]:
        buffer = None
        for first in range(0, len(corners), batch_size):
            some = corners[first : first + batch_size]
            outputs = ensemble(inputs_at(some)).as_subclass(Tensor).to(scan.device)
            outputs = outputs.unsqueeze(2) if slicewise else outputs
            buffer = buffer or _RollingBuffer(outputs, sides, windows.weight, axis)
            for index, corner in enumerate(some):
                yield from buffer.finish_before(corner[axis])
                buffer.add(outputs[index], corner)
            del outputs  # before the next batch runs
            if on_windows:
                on_windows(len(some))
        assert buffer
        yield from buffer.finish_before(max(sides[axis], window[axis]))

    if len(corners) * len(ensemble.flips) > 1:  # or the search would double the time
        ensemble.skip_heads(inputs_at(corners[:1]))
    return labels_of_slabs(finished_slabs(), axis, taps, activation, ensemble.head)


def count_windows(windows: Windows) -> int:
    """The number of windows in one scan."""
    return math.prod(map(len, windows.starts))


def _margin(side: int, window: int) -> int:
    """The zeros in front of a scan that is shorter than the window."""
    return max(window - side, 0) // 2


def _cut_out(scan: Tensor, corner: Corner, window: Sequence[int]) -> Tensor:
    part = scan[:, *(slice(start, start + n) for start, n in zip(corner, window, strict=True))]
    padding: list[int] = []
    for side, n in zip(part.shape[1:], window, strict=True):
        padding[:0] = _margin(side, n), n - side - _margin(side, n)  # the last axis comes first
    return F.pad(part, padding)


class _RollingBuffer:
    """The weighted sums of the unfinished slices. Slice i of the scan is at i modulo the length."""

    def __init__(self, outputs: Tensor, sides: Sequence[int], weight: Tensor, axis: int) -> None:
        dtype = torch.promote_types(outputs.dtype, torch.float32)
        shape = [max(pair) for pair in zip(sides, weight.shape, strict=True)]
        shape[axis] = self._length = weight.shape[axis]
        self._sums = outputs.new_zeros((outputs.shape[1], *shape), dtype=dtype)
        self._weights = outputs.new_zeros((1, *shape), dtype=dtype)
        self._weight = weight[None].to(self._sums)
        self._axis, self._finished = axis, 0
        margins = [_margin(*pair) for pair in zip(sides, weight.shape, strict=True)]
        self._unpadded = [slice(m, m + side) for m, side in zip(margins, sides, strict=True)]

    def add(self, output: Tensor, corner: Corner) -> None:
        """Add the (channels, ...) output of the window at this corner."""
        box = [slice(at, at + n) for at, n in zip(corner, output.shape[1:], strict=True)]
        start = corner[self._axis]
        for first, place in self._places(start, start + self._length):
            box[self._axis] = place
            part, weight = (
                tensor.narrow(1 + self._axis, first - start, place.stop - place.start)
                for tensor in (output, self._weight)
            )
            self._sums[:, *box].addcmul_(part, weight)
            self._weights[:, *box].add_(weight)

    def finish_before(self, stop: int) -> Iterator[Tensor]:
        """Yield the means of the slices before `stop`. Each slab is valid until the next one."""
        box, unpadded = list(self._unpadded), self._unpadded[self._axis]
        start, self._finished = max(self._finished, unpadded.start), stop
        for _, place in self._places(start, min(stop, unpadded.stop)):
            box[self._axis] = place
            yield self._sums[:, *box].div_(self._weights[:, *box])
            for tensor in (self._sums, self._weights):
                tensor.narrow(1 + self._axis, place.start, place.stop - place.start).zero_()

    def _places(self, start: int, stop: int) -> Iterator[tuple[int, slice]]:
        """These slices of the scan in up to two runs: the first of each, and where the run is."""
        while start < stop:
            at = start % self._length
            count = min(stop - start, self._length - at)
            yield start, slice(at, at + count)
            start += count
