"""The numba back end: gives each thread its scratch, and adds up what the kernels return.

Runs are added in a fixed order, so the result is the same on any number of threads.
"""

from collections.abc import Callable
from types import ModuleType

import numpy as np
import torch
from torch import Tensor

from torchdiet.dice.kernels import head_tiles, tiles, two_classes
from torchdiet.dice.kernels.products import COLUMNS, ROWS
from torchdiet.dice.kernels.runs import Flat, Run, Runs, scratch, writing
from torchdiet.dice.task import N_SUMS, Task, working_type

_TILE_ELEMENTS = 2**14  # a tile stays in the second-level cache


def _new_tile(n_classes: int, dtype: torch.dtype) -> np.ndarray:
    # An odd multiple of the widest vector loop. Rows a power of two apart would share cache sets.
    width = 32 * min(31, max(3, _TILE_ELEMENTS // n_classes // 32 | 1))
    return scratch(n_classes + tiles.SPARE_ROWS, width, dtype)


def _kernels_for(n_classes: int, *tensors: Flat) -> ModuleType:
    return two_classes if n_classes == 2 and all(x.strides[1] == 1 for x in tensors) else tiles


def _add_up(
    runs: Runs, new_worker: Callable[[], Callable[[Run], np.ndarray]], sums: Tensor
) -> None:
    total = np.zeros(sums.shape)
    for sample, share in runs.each(new_worker):
        total[:, sample] += share
    sums += torch.from_numpy(total)


def _by_sample(grad_sums: Tensor, dtype: torch.dtype) -> np.ndarray:
    return grad_sums.detach().transpose(0, 1).to(dtype).contiguous().numpy()


def forward(logits: Tensor, task: Task, sums: Tensor) -> None:
    """Add to `sums`."""
    source, n_classes = Flat(logits), logits.shape[1]
    kernel = _kernels_for(n_classes, source).forward

    def new_worker() -> Callable[[Run], np.ndarray]:
        tile = _new_tile(n_classes, working_type(logits))

        def work(run: Run) -> np.ndarray:
            x, share = source.starting_at(run.sample, run.start), np.zeros((N_SUMS, n_classes))
            kernel(x, source.strides, run.labels, tile, task.cross_entropy, task.squares, share)
            return share

        return work

    _add_up(Runs(task, n_classes), new_worker, sums)


def backward(logits: Tensor, task: Task, grad_sums: Tensor, gradient: Tensor) -> None:
    """Fill `gradient`."""
    source, n_classes = Flat(logits), logits.shape[1]
    grads = _by_sample(grad_sums, working_type(logits))

    def new_worker() -> Callable[[Run], None]:
        tile = _new_tile(n_classes, working_type(logits))

        def work(run: Run) -> None:
            x, y = (flat.starting_at(run.sample, run.start) for flat in (source, out))
            kernel(
                x, source.strides, run.labels, tile, task.squares, grads[run.sample], y, out.strides
            )

        return work

    with writing(gradient) as out:
        kernel = _kernels_for(n_classes, source, out).backward
        for _ in Runs(task, n_classes).each(new_worker):
            pass


def _round_up(n: int, multiple: int) -> int:
    return -(-n // multiple) * multiple


def _padded(matrix: Tensor, dtype: torch.dtype) -> np.ndarray:
    result = scratch(_round_up(len(matrix), ROWS), matrix.shape[1], dtype)
    torch.from_numpy(result[: len(matrix)]).copy_(matrix.detach())
    return result


def _head_scratch(weight: Tensor, dtype: torch.dtype) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """A tile, and room for its features and its logits."""
    tile = _new_tile(len(weight), dtype)
    logits, x = (scratch(_round_up(n, ROWS), tile.shape[1], dtype) for n in weight.shape)
    return tile, x, logits


def head_forward(features: Tensor, weight: Tensor, bias: Tensor, task: Task, sums: Tensor) -> None:
    """`forward`, for the logits `weight @ features + bias`."""
    source, dtype = Flat(features), working_type(features, weight)
    layer = _padded(weight, dtype), _padded(bias[None], dtype)[0]

    def new_worker() -> Callable[[Run], np.ndarray]:
        room = _head_scratch(weight, dtype)

        def work(run: Run) -> np.ndarray:
            x, share = source.starting_at(run.sample, run.start), np.zeros((N_SUMS, len(weight)))
            head_tiles.forward(
                x, source.strides, run.labels, layer, room, task.cross_entropy, share
            )
            return share

        return work

    _add_up(Runs(task, len(weight)), new_worker, sums)


def head_backward(
    features: Tensor,
    weight: Tensor,
    bias: Tensor,
    task: Task,
    grad_sums: Tensor,
    grad_features: Tensor,
) -> tuple[Tensor, Tensor]:
    """Fill `grad_features`, and return the gradients of the weight and the bias."""
    source, dtype = Flat(features), working_type(features, weight)
    layer = _padded(weight, dtype), _padded(bias[None], dtype)[0], _padded(weight.T, dtype)
    grads, (n_classes, n_features) = _by_sample(grad_sums, dtype), weight.shape
    padded = _round_up(n_classes, ROWS), _round_up(n_features, COLUMNS)

    def new_worker() -> Callable[[Run], tuple[np.ndarray, np.ndarray]]:
        room = _head_scratch(weight, dtype)
        by_voxel = scratch(room[0].shape[1], padded[1], dtype)

        def work(run: Run) -> tuple[np.ndarray, np.ndarray]:
            x, y = (flat.starting_at(run.sample, run.start) for flat in (source, out))
            share = np.zeros(padded, by_voxel.dtype), np.zeros(n_classes)
            head_tiles.backward(
                x,
                source.strides,
                run.labels,
                layer,
                (*room, by_voxel),
                grads[run.sample],
                y,
                out.strides,
                share,
            )
            return share

        return work

    grad_weight, grad_bias = np.zeros(padded), np.zeros(n_classes)
    with writing(grad_features) as out:
        for _, (weight_share, bias_share) in Runs(task, n_classes).each(new_worker):
            grad_weight += weight_share
            grad_bias += bias_share
    return torch.from_numpy(grad_weight[:n_classes, :n_features]), torch.from_numpy(grad_bias)
