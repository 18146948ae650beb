"""Where the windows lie, and how much each voxel of a window counts."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

# MONAI's Gaussian has a standard deviation of an eighth of the window, and this least value.
_SIGMA, _LEAST_WEIGHT = 1 / 8, 1e-3


class Windows(NamedTuple):
    """A grid of windows. Along an axis where the scan is too short, it is padded on both sides.

    Attributes:
        starts: For each axis, the increasing positions of the windows in the padded scan.
        weight: The positive weight of each voxel of a window. Its shape is the window's.
    """

    starts: list[list[int]]
    weight: Tensor

    @classmethod
    def like_monai(
        cls, sides: Sequence[int], window: Sequence[int], overlap: Sequence[float]
    ) -> "Windows":
        """The windows of MONAI's `sliding_window_inference` with `mode="gaussian"`."""
        starts = [_starts(*along) for along in zip(sides, window, overlap, strict=True)]
        bells = torch.meshgrid([_bell(side) for side in window], indexing="ij")
        return cls(starts, functools.reduce(torch.mul, bells).clamp(min=_LEAST_WEIGHT))


def _starts(side: int, window: int, overlap: float) -> list[int]:
    """Equal steps, except that the last window ends where the scan does."""
    last, step = max(side - window, 0), max(int(window * (1 - overlap)), 1)
    return [*range(0, last, step), last]


def _bell(side: int) -> Tensor:
    from_centre = torch.arange(side, dtype=torch.float32, device="cpu") - (side - 1) / 2
    return torch.exp(from_centre**2 / (-2 * (_SIGMA * side) ** 2))
