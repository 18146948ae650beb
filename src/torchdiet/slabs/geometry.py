"""Where a slab lies in its volume.

Inside a sweep, tensors are in *slab order*: (B, C, L, ...), where L is the axis that is cut. The
channels come last in memory, so a slab of one sample is contiguous.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

AXIS = 2  # the axis that is cut, in slab order
_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


class Span(NamedTuple):
    """The slices from `start` up to, but not including, `stop`."""

    start: int
    stop: int

    @property
    def size(self) -> int:
        """The number of slices."""
        return self.stop - self.start

    def within(self, length: int) -> "Span":
        """The part that lies in a volume of this length. If none does, the nearest slice."""
        start = min(max(self.start, 0), length - 1)
        return Span(start, max(min(self.stop, length), start + 1))


def cut(length: int, thickness: int) -> list[Span]:
    """The slabs of a volume of this length. The last may be thinner than the others."""
    return [Span(start, min(start + thickness, length)) for start in range(0, length, thickness)]


@dataclass(frozen=True)
class Geometry:
    """Converts between the user's order of a tensor's axes and slab order.

    Each volume has its own, so a `permute` in the model changes the geometry and not the slab.

    Attributes:
        order: The user's axes, listed in slab order.
    """

    order: tuple[int, ...]

    @classmethod
    def of(cls, shape: Sequence[int]) -> "Geometry":
        """The geometry that cuts the longest spatial axis of a (B, C, ...) tensor."""
        return cls((0, 1, *sorted(range(2, len(shape)), key=lambda axis: -shape[axis])))

    @classmethod
    def along(cls, axis: int, ndim: int) -> "Geometry":
        """A geometry that cuts this axis. If that is one of the first two, channels come last."""
        first, *others = (other for other in range(ndim) if other != axis)
        channels = others.pop(0 if axis >= AXIS else -1)
        return cls((first, channels, axis, *others))

    @classmethod
    def in_memory(cls, ndim: int) -> "Geometry":
        """The geometry whose user order is (B, L, ..., C), in which a slab is contiguous."""
        return cls((0, ndim - 1, *range(1, ndim - 1)))

    @property
    def axis(self) -> int:
        """The user's axis that is cut."""
        return self.order[AXIS]

    @property
    def channels(self) -> int:
        """The user's axis that comes last in a slab's memory."""
        return self.order[1]

    @cached_property
    def _inverse(self) -> list[int]:
        return sorted(range(len(self.order)), key=self.order.__getitem__)

    def spatial(self, value: Any) -> tuple[Any, ...]:
        """An argument such as `stride`, given once or once for each spatial axis, in slab order."""
        values = list(value) if isinstance(value, Sequence) else [value]
        return tuple(values[(axis - 2) % len(values)] for axis in self.order[2:])

    def shape_of(self, tensor: Tensor) -> tuple[int, ...]:
        """The shape of the user's volume in slab order."""
        return tuple(tensor.shape[axis] for axis in self.order)

    def to_slab_order(self, tensor: Tensor) -> Tensor:
        """A view of the user's volume, or of a convolution's weight, in slab order."""
        return tensor.permute(self.order)

    def to_user_order(self, tensor: Tensor) -> Tensor:
        """The inverse of `to_slab_order`."""
        return tensor.permute(self._inverse)

    def slab(self, volume: Tensor, span: Span) -> Tensor:
        """A view of some slices of the user's volume, in slab order."""
        return self.to_slab_order(volume).narrow(AXIS, span.start, span.size)

    def empty(self, like: Tensor, device: torch.device) -> Tensor:
        """A new volume with the user's axes, laid out so that its slabs need no copy."""
        batch, channels, *others = self.shape_of(like)
        volume = torch.empty(batch, *others, channels, dtype=like.dtype, device=device)
        return self.to_user_order(volume.movedim(-1, 1))


def is_volume(tensor: Tensor) -> bool:
    """Whether the tensor is (B, C, H, W) or (B, C, D, H, W), with more than one voxel."""
    return tensor.ndim in _CHANNELS_LAST and tensor.shape[2:].numel() > 1


def channels_last(slab: Tensor) -> Tensor:
    """The slab in the layout in which convolutions are fastest. It may have gaps in memory."""
    layout = _CHANNELS_LAST.get(slab.ndim)
    return slab.to(memory_format=layout) if layout else contiguous(slab)


def contiguous(slab: Tensor) -> Tensor:
    """The slab with its channels last, and no gaps in memory."""
    return slab.movedim(1, -1).contiguous().movedim(-1, 1)


def crop_or_pad(slab: Tensor, have: Span, want: Span, fill: float = 0.0) -> Tensor:
    """Turn a slab that holds the slices `have` into one that holds `want`, padding with `fill`."""
    if have == want:
        return slab
    start = min(max(want.start, have.start), have.stop)
    size = max(min(want.stop, have.stop) - start, 0)
    # Work on a (B, L, ..., C) view, so that the gradient of a crop has its channels last too.
    slab = slab.movedim(1, -1)
    if size < have.size:
        slab = slab.narrow(1, start - have.start, size)
    if size < want.size:
        # `F.pad` would fill all of its result first, and would copy the gradient too.
        before = start - want.start if size else 0
        padding = slab.new_full((len(slab), want.size - size, *slab.shape[2:]), fill)
        slab = torch.cat([padding[:, :before], slab, padding[:, before:]], dim=1)
    return slab.movedim(-1, 1)
