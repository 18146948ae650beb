"""The axes as a slab sees them: (B, C, L, H, W), cut along L, with the channels last in memory."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

AXIS = 2


class Span(NamedTuple):
    """The slices from `start` up to, but not including, `stop`."""

    start: int
    stop: int

    @property
    def size(self) -> int:
        """The number of slices."""
        return self.stop - self.start

    def within(self, length: int) -> "Span":
        """The part that lies in a volume of this length, or else its nearest slice."""
        start = min(max(self.start, 0), length - 1)
        return Span(start, max(min(self.stop, length), start + 1))


@dataclass(frozen=True)
class Frame:
    """An order of the three spatial axes. The longest comes first, so a slab is contiguous."""

    order: tuple[int, ...]

    @classmethod
    def of(cls, shape: Sequence[int]) -> "Frame":
        """The frame for a (B, C, ., ., .) volume."""
        return cls(tuple(sorted(range(3), key=lambda axis: -shape[2 + axis])))

    def triple(self, value: Any) -> tuple[Any, ...]:
        """An argument such as `stride`, given once or for each of the user's axes, in our order."""
        values = list(value) if isinstance(value, Sequence) else [value]
        return tuple(values[axis % len(values)] for axis in self.order)

    def inward(self, tensor: Tensor) -> Tensor:
        """A view of the user's volume, or of a convolution's weight, in our order."""
        return tensor.permute(0, 1, *(2 + axis for axis in self.order))

    def outward(self, tensor: Tensor) -> Tensor:
        """The inverse of `inward`."""
        return tensor.permute(0, 1, *(2 + self.order.index(axis) for axis in range(3)))

    def slab(self, volume: Tensor, span: Span) -> Tensor:
        """A view of some slices of the user's volume, in our order."""
        return self.inward(volume).narrow(AXIS, span.start, span.size)

    def empty(self, like: Tensor, device: torch.device) -> Tensor:
        """A new volume with the user's axes, laid out so that its slabs need no copy."""
        shape, layout = self.inward(like).shape, torch.channels_last_3d
        return self.outward(
            torch.empty(shape, dtype=like.dtype, device=device, memory_format=layout)
        )


def is_volume(tensor: Tensor) -> bool:
    """Whether it is (B, C, ., ., .) with more than one voxel."""
    return tensor.ndim == 5 and tensor.shape[2:].numel() > 1


def channels_last(slab: Tensor) -> Tensor:
    """The slab in the layout in which convolutions are fastest."""
    return slab.to(memory_format=torch.channels_last_3d)


def window(slab: Tensor, have: Span, want: Span, fill: float = 0.0) -> Tensor:
    """Crop or extend a slab that holds the slices `have`, so that it holds `want`."""
    if have == want:
        return slab
    start = min(max(want.start, have.start), have.stop)
    size = max(min(want.stop, have.stop) - start, 0)
    # On a (B, L, H, W, C) view, so that the gradient of a crop has its channels last too.
    slab = slab.movedim(1, -1)
    if size < have.size:
        slab = slab.narrow(1, start - have.start, size)
    if size < want.size:
        before = start - want.start if size else 0
        slab = F.pad(slab, (0, 0) * 3 + (before, want.size - size - before), value=fill)
    return slab.movedim(-1, 1)
