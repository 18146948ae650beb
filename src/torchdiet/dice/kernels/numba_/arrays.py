"""Tensors as the NumPy arrays that the numba kernels take."""

import contextlib
import ctypes
import mmap
import sys
from collections.abc import Iterator
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

Array = np.ndarray
# A (samples, channels, voxels) tensor, as a flat array and its three strides. Channel c of voxel v
# of sample b is `array[b * sample_stride + c * channel_stride + v * voxel_stride]`.
Strided = tuple[Array, int, int, int]

# The kernels take 16-bit floats as integers; see `halves`.
_HALVES = {torch.float16: "int16", torch.bfloat16: "uint16"}
# A round guess at the size from which a gradient is new memory, and not reused by the allocator.
_HUGE_PAGES_FROM_BYTES = 2**25


class Run(NamedTuple):
    """Consecutive voxels of one sample, or several whole samples."""

    input: Strided  # the logits, or the head's features
    # A target is in the working type, or else in int64, the usual type of labels. Any other has
    # been converted, as each type here would compile the kernels again. Only one of them is read.
    target: Strided
    long_target: Strided
    mask: Strided  # in the working type. It is not read if the task has no mask
    n_samples: int
    n_voxels: int


def numpy_type(dtype: torch.dtype) -> np.dtype:
    """The NumPy type in which the kernels get a tensor of this type."""
    return np.dtype(_HALVES.get(dtype) or str(dtype).removeprefix("torch."))


def _wrap(owner: object, address: int, dtype: np.dtype, shape: tuple, strides: tuple) -> Array:
    """An array over this memory, which keeps its owner alive."""
    interface = {"data": (address, False), "shape": shape, "strides": strides, "typestr": dtype.str}
    return np.asarray(SimpleNamespace(owner=owner, __array_interface__=interface | {"version": 3}))


def as_array(tensor: Tensor) -> Array:
    """A view of the tensor. `.numpy()` would stop the tensor from ever being resized."""
    strides = tuple(stride * tensor.itemsize for stride in tensor.stride())
    return _wrap(tensor, tensor.data_ptr(), numpy_type(tensor.dtype), tuple(tensor.shape), strides)


def as_floats(array: Array, given: torch.dtype, wanted: np.dtype) -> Array:
    """The values of part of a tensor of the type `given`. It is copied only if the types differ."""
    if given == torch.bfloat16:  # its bits are the upper half of a float32
        array = (array.astype(np.uint32) << 16).view(np.float32)
    return (array.view(np.float16) if given == torch.float16 else array).astype(wanted, copy=False)


def flat_voxels(array: Array) -> Array:
    """A (b, C, ...) array as (b, C, n). Only a crop or a transposition is copied."""
    return array.reshape(*array.shape[:2], -1)


def strided(array: Array) -> Strided:
    """A view of a (b, C, n) array. An axis of length 1 gets a stride of 0, and so broadcasts."""
    (b, c, n), size = array.shape, array.itemsize
    per_sample, per_channel, per_voxel = array.strides
    strides = (b > 1) * per_sample // size, (c > 1) * per_channel // size, per_voxel // size
    last = (b - 1) * strides[0] + (c - 1) * strides[1] + (n - 1) * strides[2]
    return _wrap(array, array.ctypes.data, array.dtype, (last + 1,), (size,)), *strides


@contextlib.contextmanager
def writing(destination: Array) -> Iterator[Strided]:
    """Memory for a kernel to fill. When the block ends, `destination` holds what it wrote."""
    result = flat_voxels(destination)
    yield strided(result)
    if not np.may_share_memory(result, destination):
        destination[...] = result.reshape(destination.shape)


def ask_for_huge_pages(fresh: Tensor) -> None:
    """Ask Linux for pages of 2 MiB, because the first write to each new page costs a page fault."""
    if sys.platform == "linux" and fresh.nbytes >= _HUGE_PAGES_FROM_BYTES:
        skip = -fresh.data_ptr() % mmap.PAGESIZE
        length = (fresh.nbytes - skip) // mmap.PAGESIZE * mmap.PAGESIZE
        start = ctypes.c_void_p(fresh.data_ptr() + skip)
        ctypes.CDLL(None).madvise(start, ctypes.c_size_t(length), mmap.MADV_HUGEPAGE)


def aligned_zeros(rows: int, columns: int, dtype: torch.dtype) -> Array:
    """A matrix of zeros. torch allocates it, because NumPy would not align it to a cache line."""
    matrix = torch.empty(rows, columns, dtype=dtype, device="cpu").numpy()
    matrix.fill(0)
    return matrix
