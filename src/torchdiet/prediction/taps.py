"""Which voxels each resampled voxel comes from, along one axis."""

from typing import NamedTuple

import numpy as np


class Taps(NamedTuple):
    """result[i] = (1 - weight[i]) · source[low[i]] + weight[i] · source[high[i]].

    Neither `low` nor `high` ever decreases, and they differ by at most 1.
    """

    low: np.ndarray
    high: np.ndarray
    weight: np.ndarray

    @classmethod
    def at(cls, positions: np.ndarray, length: int) -> "Taps":
        """The taps that read a source of this length at these positions, in voxels."""
        positions = positions.astype(np.float64).clip(0, length - 1)
        low = np.floor(positions)
        return cls(low.astype(np.int64), np.ceil(positions).astype(np.int64), positions - low)

    @classmethod
    def linear(cls, length: int, new_length: int) -> "Taps":
        """The taps of `F.interpolate` in a linear mode, with `align_corners=False`."""
        return cls.at((np.arange(new_length) + 0.5) * (length / new_length) - 0.5, length)

    def part(self, results: slice, first: int = 0) -> "Taps":
        """The taps of some results, for a part of the source that starts at index `first`."""
        return Taps(self.low[results] - first, self.high[results] - first, self.weight[results])
