"""The geometry of a sliding window, which decides the halo that a slab needs."""

from typing import NamedTuple

from torchdiet.slabs.frame import Span


class Stencil(NamedTuple):
    """A sliding window, with each field in our order of axes."""

    kernel: tuple[int, ...]
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]

    @property
    def extent(self) -> int:
        """The slices that one window covers."""
        return self.dilation[0] * (self.kernel[0] - 1) + 1

    def covered_by(self, windows: Span) -> Span:
        """The slices under these windows."""
        start = windows.start * self.stride[0] - self.padding[0]
        return Span(start, start + (windows.size - 1) * self.stride[0] + self.extent)

    def covering(self, slices: Span) -> Span:
        """The windows that touch these slices."""
        first = -((self.extent - 1 - slices.start - self.padding[0]) // self.stride[0])
        return Span(first, (slices.stop - 1 + self.padding[0]) // self.stride[0] + 1)
