"""Where the rows of a tile lie in memory, whether in a tensor or in scratch memory."""

from typing import Any

import numpy as np

from torchdiet.dice.kernels.numba_.arrays import Array, Strided
from torchdiet.dice.kernels.numba_.compiling import inlined
from torchdiet.dice.kernels.numba_.vectors import LANES, prefetch

Place = tuple[Any, int, int]  # an address, and the bytes to the next row and to the next column

_CACHE_LINE = 64  # bytes


@inlined
def place_in(tensor: Strided, sample: int, first: int, width: int) -> Place:
    """The place of the tile that starts at voxel `first` of a sample."""
    array, sample_stride, channel_stride, voxel_stride = tensor
    size = array.itemsize
    address = np.intp(array.ctypes.data) + (sample * sample_stride + first * voxel_stride) * size
    # A channels-last tile is one block, which is only ever fetched. Its "rows" are parts of that.
    return address, (channel_stride if voxel_stride == 1 else width * channel_stride) * size, size


@inlined
def place_of(rows: Array) -> Place:
    """The place of a contiguous matrix."""
    return np.intp(rows.ctypes.data), rows.strides[0], rows.itemsize


@inlined
def at(place: Place, row: int, column: int) -> int:
    """The address of one element."""
    return place[0] + row * place[1] + column * place[2]


@inlined
def fetch(place: Place, row: int, column: int) -> None:
    """Start loading one vector of float32 into the cache, and do not wait for it."""
    for offset in range(0, 4 * LANES, _CACHE_LINE):
        prefetch(at(place, row, column) + offset)
