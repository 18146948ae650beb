"""What a Triton kernel knows at compile time: the task's options, and the shape of its tile.

A tile is all classes of a few voxels, so that a softmax needs no second read. It must fit in
registers, which limits the number of classes. The sizes in `_choose_tile` compile with
no register spills, as `tests/dice/compile_kernels.py` reports. They have not been timed on a card.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from triton import next_power_of_2

from torchdiet.dice.task import COUNT, DISTANCE, FOCAL, GG, Task, working_type

_WARP = 32  # threads
_MOST_WARPS = 8  # with more, a thread could no longer have all 255 registers
_VECTOR_BYTES = 16  # the widest load of one thread


class KernelConfig(NamedTuple):
    """A kernel's constants. Each distinct config is compiled once, without its unused branches."""

    height: int  # the tile's classes, padded to a power of two
    width: int  # the tile's voxels
    # The neighbouring voxels that one thread holds. The thread sums them first, which needs no
    # communication with other threads and makes the running sums this many times smaller.
    group: int
    warps: int  # the warps, of 32 threads each, that work on a tile
    n_classes: int
    activation: str | None
    dense: bool  # the target has a value for each class
    regions: bool
    masked: bool
    class_mask: bool  # the mask has a value for each class
    ignoring: bool
    n_labels: int  # labels are clamped to below this
    cross_entropy: bool
    squares: bool
    distance: bool
    focal: bool
    gamma: float
    balance_of_negatives: float  # the focal term's balance is this, plus g times the next
    balance_slope: float
    n_sums: int  # the rows of sums up to the last one that is asked for
    double: bool  # compute in float64
    # Strides from voxel to voxel. As constants, they let Triton vectorise channels-last loads too.
    logits_step: int
    target_step: int
    mask_step: int
    gradient_step: int


def _is_aligned(tensor: Tensor) -> bool:
    """Whether Triton can prove that each class is aligned, and so loads 16 bytes at a time."""
    batch, _, n_voxels = tensor.shape
    # Triton learns only which of a kernel's pointers and integers are multiples of 16.
    numbers = tensor.data_ptr(), tensor.stride(0) * (batch > 1), tensor.stride(1), n_voxels
    return tensor.stride(2) == 1 and all(n % 16 == 0 for n in numbers)


def has_classes(tensor: Tensor | None) -> bool:
    """Whether a target or a mask has a value for each class."""
    return tensor is not None and tensor.ndim == 3 and tensor.shape[1] > 1


def _choose_tile(logits: Tensor, task: Task) -> tuple[int, int, int, int]:
    """The height, width, group and warps of a tile for (B, C, N) logits.

    The aim is to read long stretches of memory, and to spill no register.
    """
    height = next_power_of_2(logits.shape[1])
    channels_last = logits.stride(1) == 1 and height > 1
    extras = has_classes(task.target) or has_classes(task.mask) or task.regions is not None
    vector = _VECTOR_BYTES // logits.itemsize if _is_aligned(logits) else 1

    # The logits that one thread holds. Each option that needs more registers per logit halves it.
    per_thread = 32 if vector > 1 and not extras else 16
    per_thread //= 2 if extras or task.squares or task.distance or task.focal else 1
    per_thread //= 2 if working_type(logits) == torch.float64 else 1

    if channels_last:
        # A warp that holds whole voxels takes their softmax without waiting for other warps.
        warps = min(_MOST_WARPS, max(1, height // (8 * _WARP)))
        width = max(1, min(per_thread * warps * _WARP // height, 4 * _WARP))
        return height, width, width if height >= 2 * _WARP else 1, warps

    warps = 4 if height <= 128 else _MOST_WARPS
    threads, pair = warps * _WARP, min(2, vector)
    if height * pair <= per_thread:
        # The classes are so few that one thread holds whole voxels, and takes their softmax alone.
        voxels = min(8, max(pair, per_thread // (2 * height)))
        return height, voxels * threads, pair, warps
    # With fewer voxels than threads, Triton lets each thread load the labels that it needs.
    width = max(1, min(per_thread * threads // height, threads // 2))
    return height, width, min(vector, width), warps


def make_config(logits: Tensor, task: Task, gradient: Tensor | None) -> KernelConfig:
    """The config for (B, C, N) tensors."""
    return KernelConfig(
        *_choose_tile(logits, task),
        n_classes=logits.shape[1],
        activation=task.activation,
        dense=task.target.ndim == 3,
        regions=task.regions is not None,
        masked=task.mask is not None,
        class_mask=has_classes(task.mask),
        ignoring=task.ignore_index is not None,
        n_labels=logits.shape[1] if task.regions is None else len(task.regions),
        cross_entropy=task.cross_entropy,
        squares=task.squares,
        distance=task.distance,
        focal=task.focal,
        gamma=float(task.focal_gamma or 0),
        balance_of_negatives=task.focal_balance()[0],
        balance_slope=task.focal_balance()[1],
        n_sums=1 + max(COUNT, GG * task.squares, DISTANCE * task.distance, FOCAL * task.focal),
        double=working_type(logits) == torch.float64,
        logits_step=logits.stride(-1),
        target_step=task.target.stride(-1),
        mask_step=0 if task.mask is None else task.mask.stride(-1),
        gradient_step=0 if gradient is None else gradient.stride(-1),
    )
