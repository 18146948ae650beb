"""Cutting a batch into runs of voxels, and handing them to numba kernels on several threads.

The threads are our own, and the kernels release the GIL. numba's `parallel=True` is no option: its
OpenMP layer kills forked DataLoader workers, and its fallback aborts when two threads call it.
"""

import contextlib
import ctypes
import functools
import itertools
import math
import mmap
import os
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from types import SimpleNamespace
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from torchdiet.dice.kernels import tiles
from torchdiet.dice.task import Task
from torchdiet.dice.tiling import has_one_voxel_stride

Result = TypeVar("Result")

_ROUND = 64
_RUN_ELEMENTS = 2**22  # logits in one piece of work
_RUN_VOXELS = 2**17
_ELEMENTS_PER_THREAD = 2**20  # below this, waking a thread costs more than it saves

_NUMPY_TYPES = {
    torch.float64: np.float64,
    torch.float32: np.float32,
    torch.float16: np.int16,  # the kernels take 16-bit floats as bits
    torch.bfloat16: np.uint16,
}


@functools.cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(os.cpu_count(), thread_name_prefix="torchdiet")


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_pool.cache_clear)  # threads do not survive a fork


def _flat_array(tensor: Tensor, length: int) -> np.ndarray:
    """The tensor's memory as an array. `.numpy()` would forbid resizing it ever after."""
    dtype = np.dtype(_NUMPY_TYPES[tensor.dtype])
    interface = {"data": (tensor.data_ptr(), False), "shape": (length,), "typestr": dtype.str}
    return np.asarray(SimpleNamespace(owner=tensor, __array_interface__=interface | {"version": 3}))


class Flat:
    """A (B, C, *spatial) tensor as the flat array and the strides that the kernels take."""

    def __init__(self, tensor: Tensor) -> None:
        tensor = tensor.detach() if has_one_voxel_stride(tensor) else tensor.detach().contiguous()
        tensor = tensor.view(*tensor.shape[:2], -1)
        last = sum((n - 1) * s for n, s in zip(tensor.shape, tensor.stride(), strict=True))
        self._array = _flat_array(tensor, last + 1)
        self._sample_stride = tensor.stride(0)
        self.strides = tensor.stride(1), tensor.stride(2)

    def starting_at(self, sample: int, voxel: int) -> np.ndarray:
        return self._array[sample * self._sample_stride + voxel * self.strides[1] :]


@contextlib.contextmanager
def writing(gradient: Tensor) -> Iterator[Flat]:
    """A freshly allocated gradient, for the kernels to fill."""
    result = gradient if has_one_voxel_stride(gradient) else gradient.new_empty(gradient.shape)
    _ask_for_huge_pages(result)
    yield Flat(result)
    if result is not gradient:
        gradient.copy_(result)


def _ask_for_huge_pages(fresh: Tensor) -> None:
    """Touching new memory costs a fault for each page, so ask Linux for pages of 2 MiB."""
    if sys.platform == "linux" and fresh.nbytes >= 2**25:
        skip = -fresh.data_ptr() % mmap.PAGESIZE
        length = (fresh.nbytes - skip) // mmap.PAGESIZE * mmap.PAGESIZE
        start = ctypes.c_void_p(fresh.data_ptr() + skip)
        ctypes.CDLL(None).madvise(start, ctypes.c_size_t(length), mmap.MADV_HUGEPAGE)


def scratch(rows: int, columns: int, dtype: torch.dtype) -> np.ndarray:
    """A zeroed matrix. torch aligns it to a cache line, which NumPy would not."""
    matrix = torch.empty(rows, columns, dtype=dtype, device="cpu").numpy()
    matrix.fill(0)
    return matrix


class Run(NamedTuple):
    """Some consecutive voxels of one sample."""

    sample: int
    start: int
    labels: np.ndarray  # int32, with -1 at each voxel that does not count


class Runs:
    """The voxels of a batch, in runs. The cuts do not depend on the number of threads."""

    def __init__(self, task: Task, n_classes: int) -> None:
        self._task, self._n_classes = task, n_classes
        self._length = min(_RUN_VOXELS, _RUN_ELEMENTS // n_classes // 1024 * 1024 + 1024)
        self._labels = _array(task.target)
        self._mask = None if task.mask is None else _array(task.mask)
        voxels = math.prod(task.target.shape[1:])
        self._runs = list(
            itertools.product(range(len(task.target)), range(0, voxels, self._length))
        )
        busy = task.target.numel() * n_classes // _ELEMENTS_PER_THREAD
        self._threads = max(1, min(torch.get_num_threads(), busy))

    def each(
        self, new_worker: Callable[[], Callable[[Run], Result]]
    ) -> Iterator[tuple[int, Result]]:
        """Yield each run's sample and result, in order. Each thread makes a worker of its own."""
        workers = [new_worker() for _ in range(self._threads)]
        # A round at a time, so that the results waiting to be added up stay few.
        for first in range(0, len(self._runs), _ROUND):
            runs = self._runs[first : first + _ROUND]
            yield from zip((sample for sample, _ in runs), self._round(runs, workers), strict=True)

    def _round(
        self, runs: list[tuple[int, int]], workers: list[Callable[[Run], Result]]
    ) -> list[Result]:
        results: dict[int, Result] = {}
        pending = enumerate(runs)  # `next` on it is atomic

        def drain(work: Callable[[Run], Result]) -> None:
            for number, (sample, start) in pending:
                results[number] = work(Run(sample, start, self._labels_of(sample, start)))

        helpers: list[Future[None]] = []
        with contextlib.suppress(RuntimeError):  # the pool closes when the main thread ends
            helpers += (_pool().submit(drain, work) for work in workers[1:])
        try:
            drain(workers[0])
        finally:
            started = [helper for helper in helpers if not helper.cancel()]
            wait(started)
        for helper in started:
            helper.result()
        return [results[number] for number in range(len(runs))]

    def _labels_of(self, sample: int, start: int) -> np.ndarray:
        given, ignored = self._part(self._labels, sample, start), self._task.ignore_index
        if self._task.target.dtype == torch.bfloat16:  # the upper half of a float32
            given = (given.astype(np.uint32) << 16).view(np.float32)
        labels = np.empty(len(given), np.int32)
        given = np.require(given, np.int64, ["C", "W"])
        tiles.read_labels(given, self._n_classes, ignored is not None, ignored or 0, labels)
        if self._mask is not None:
            np.copyto(labels, -1, where=~self._part(self._mask, sample, start))
        return labels

    def _part(self, array: np.ndarray, sample: int, start: int) -> np.ndarray:
        volume = array[sample, ...]
        voxels = volume.reshape(-1) if volume.flags.c_contiguous else volume.flat
        return voxels[start : start + self._length]


def _array(tensor: Tensor) -> np.ndarray:
    return np.from_dlpack(tensor.view(torch.uint16) if tensor.dtype == torch.bfloat16 else tensor)
