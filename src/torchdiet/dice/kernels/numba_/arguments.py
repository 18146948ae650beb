"""The options and the scratch memory that the numba kernels take, made from a `Task`."""

import math

import numpy as np
import torch
from torch import Tensor

from torchdiet.dice.kernels.numba_.arrays import Array, aligned_zeros, as_array, numpy_type
from torchdiet.dice.kernels.numba_.gemm import ROWS
from torchdiet.dice.kernels.numba_.tiles import N_VOXEL_ROWS, LabelOptions, Options, Tile
from torchdiet.dice.kernels.numba_.vectors import LANES
from torchdiet.dice.task import Task

# A tile has about 96 KiB of float32 logits, so that it stays in the second-level cache. The bounds
# on its width are round guesses: a narrow tile spends its time starting loops, and the rows of a
# wide one no longer stay in the first-level cache.
_TILE_ELEMENTS, _FEWEST_VOXELS, _MOST_VOXELS = 3 * 2**13, 96, 992


def options_of(task: Task, input: Tensor, dtype: torch.dtype) -> Options:
    """The task's options, for (B, C, ...) logits or features and this working type."""
    regions = np.zeros((0, 0)) if task.regions is None else as_array(task.regions).T
    plain_labels = task.is_softmax_of_labels(input) and not (task.squares or task.distance)
    return (LabelOptions if plain_labels else Options)(
        softmax=task.activation == "softmax",
        sigmoid=task.activation == "sigmoid",
        dense=task.target.ndim == input.ndim,
        long_target=task.target.dtype == torch.long,
        regions=regions.astype(numpy_type(dtype), order="C"),
        masked=task.mask is not None,
        ignored=math.nan if task.ignore_index is None else float(task.ignore_index),
        cross_entropy=task.cross_entropy,
        squares=task.squares,
        distance=task.distance,
        focal=task.focal,
        gamma=float(task.focal_gamma or 0),
        balance=task.focal_balance(),
    )


def tile_width(n_classes: int, input: Tensor) -> int:
    """The voxels in a tile. Its vectors are odd, as rows a power of two apart share cache sets."""
    voxels = min(_MOST_VOXELS, max(_FEWEST_VOXELS, _TILE_ELEMENTS // n_classes))
    return (min(voxels, math.prod(input.shape[2:]) + LANES) // LANES | 1) * LANES


def tile_around(x: Array, task: Task, options: Options, dtype: torch.dtype) -> Tile:
    """A tile that keeps its (C, T) logits in `x`."""
    n_classes, width = x.shape
    class_targets = options.dense or task.regions is not None
    class_mask = task.mask is not None and task.mask.shape[1] > 1
    class_weights = class_mask or (options.dense and task.ignore_index is not None)
    return Tile(
        x=x,
        e=aligned_zeros(n_classes if options.softmax else 1, width, dtype),
        g=aligned_zeros(n_classes if class_targets else 1, width, dtype),
        w=aligned_zeros(n_classes if class_weights else 1, width, dtype),
        voxels=aligned_zeros(N_VOXEL_ROWS, width, dtype),
    )


def round_up(n: int, multiple: int) -> int:
    """The least multiple that is at least n."""
    return -(-n // multiple) * multiple


def padded(matrix: Tensor, dtype: torch.dtype) -> Array:
    """A copy with rows of zeros added, so that it holds whole blocks of `gemm`."""
    result = aligned_zeros(round_up(len(matrix), ROWS), matrix.shape[1], dtype)
    torch.from_numpy(result[: len(matrix)]).copy_(matrix.detach())
    return result
