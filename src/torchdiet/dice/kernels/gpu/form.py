"""What a Triton kernel knows when it is compiled: the task's options, and the shape of its tile.

A tile is all classes of a few voxels, so that a softmax needs no second read. It has to fit in
registers, which is what limits the classes. `tests/dice/compile_kernels.py` reports what each
choice here costs.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from torchdiet.dice.task import COUNT, GG, N_SUMS, Task, working_type

MOST_CLASSES = 2048

_WARP = 32
_MOST_WARPS = 8  # with more, a thread could no longer have all 255 registers


class Tile(NamedTuple):
    """The piece of the logits that a program holds at one time.

    Attributes:
        height: Classes, padded to a power of two.
        width: Voxels.
        fold: Neighbouring voxels that one thread holds. It adds them up at once, which takes no
            word with other threads and makes the running sums that much smaller.
        warps: Groups of 32 threads that share the tile.
    """

    height: int
    width: int
    fold: int
    warps: int


class Form(NamedTuple):
    """Each distinct form is compiled once, with no trace of the options that it does not use."""

    n_classes: int
    height: int
    width: int
    fold: int
    activation: str
    dense: bool  # the target has a value for each class
    regions: bool
    masked: bool
    class_mask: bool  # the mask has a value for each class
    ignoring: bool
    n_labels: int
    cross_entropy: bool
    squares: bool
    distance: bool
    n_sums: int  # the rows from the first to the last that is wanted
    double: bool
    # Strides from voxel to voxel. Known in advance, they let channels-last loads be wide too.
    logits_step: int
    target_step: int
    mask_step: int
    gradient_step: int


def power_of_two(n: int) -> int:
    """The least that is at least n."""
    return 1 << max(0, n - 1).bit_length()


def _is_aligned(tensor: Tensor) -> bool:
    """Whether Triton can prove that each class starts on 16 bytes, and so loads 16 at a time."""
    batch, _, n_voxels = tensor.shape
    numbers = tensor.data_ptr(), tensor.stride(0) * (batch > 1), tensor.stride(1), n_voxels
    return tensor.stride(2) == 1 and all(n % 16 == 0 for n in numbers)


def _by_class(tensor: Tensor | None) -> bool:
    return tensor is not None and tensor.ndim == 3 and tensor.shape[1] > 1


def choose_tile(logits: Tensor, task: Task) -> Tile:
    """The tile for (B, C, N) logits: its memory in long runs, and no register spilled."""
    height = power_of_two(logits.shape[1])
    channels_last = logits.stride(1) == 1 and height > 1
    extras = _by_class(task.target) or _by_class(task.mask) or task.regions is not None
    vector = 16 // logits.itemsize if _is_aligned(logits) else 1

    # Logits for each thread. Whatever else needs registers for each of them leaves room for fewer.
    share = 32 if vector > 1 and not extras else 16
    share //= 2 if extras or task.squares or task.distance else 1
    share //= 2 if working_type(logits) == torch.float64 else 1

    if channels_last:
        # A warp that holds whole voxels takes their softmax without waiting for other warps.
        warps = min(_MOST_WARPS, max(1, height // (8 * _WARP)))
        width = max(1, min(share * warps * _WARP // height, 4 * _WARP))
        return Tile(height, width, width if height >= 2 * _WARP else 1, warps)

    warps = 4 if height <= 128 else _MOST_WARPS
    threads, pair = warps * _WARP, min(2, vector)
    if height * pair <= share:
        # So few classes that one thread holds whole voxels, and needs no other for their softmax.
        voxels = min(8, max(pair, share // (2 * height)))
        return Tile(height, voxels * threads, pair, warps)
    # With fewer voxels than threads, Triton lets each thread load the labels that it needs.
    width = max(1, min(share * threads // height, threads // 2))
    return Tile(height, width, min(vector, width), warps)


def make_form(logits: Tensor, task: Task, tile: Tile, gradient: Tensor | None = None) -> Form:
    """The form for (B, C, N) tensors."""
    return Form(
        n_classes=logits.shape[1],
        height=tile.height,
        width=tile.width,
        fold=tile.fold,
        activation=task.activation,
        dense=task.target.ndim == 3,
        regions=task.regions is not None,
        masked=task.mask is not None,
        class_mask=_by_class(task.mask),
        ignoring=task.ignore_index is not None,
        n_labels=logits.shape[1] if task.regions is None else len(task.regions),
        cross_entropy=task.cross_entropy,
        squares=task.squares,
        distance=task.distance,
        n_sums=N_SUMS if task.distance else 1 + (GG if task.squares else COUNT),
        double=working_type(logits) == torch.float64,
        logits_step=logits.stride(-1),
        target_step=task.target.stride(-1),
        mask_step=0 if task.mask is None else task.mask.stride(-1),
        gradient_step=0 if gradient is None else gradient.stride(-1),
    )
