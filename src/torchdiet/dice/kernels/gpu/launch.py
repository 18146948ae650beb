"""Running the Triton kernels on torch tensors. Nothing here waits for the device."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from triton.runtime import JITFunction

from torchdiet.dice.kernels.gpu import programs
from torchdiet.dice.kernels.gpu.form import Form, Tile, choose_tile, make_form, power_of_two
from torchdiet.dice.task import Task, all_classes, working_type
from torchdiet.dice.tiling import has_one_voxel_stride, voxel_boxes

# Triton decides this once, from TRITON_INTERPRET, when the kernels are defined.
INTERPRETED = not isinstance(programs.forward, JITFunction)

_BUSY_WARPS = 8192  # a few times what the largest cards run at once
# Tiles for each program: enough to be worth its row of sums, few enough to add up in float32.
_FEWEST_TILES, _MOST_TILES = 16, 256


def _plan(logits: Tensor, task: Task) -> tuple[Tile, int]:
    """The tile, and the programs for each sample. Neither depends on the card."""
    tile, (batch, _, n_voxels) = choose_tile(logits, task), logits.shape
    each = batch * n_voxels * tile.warps // (tile.width * _BUSY_WARPS)
    each = min(max(each, _FEWEST_TILES), _MOST_TILES)
    if INTERPRETED:  # where any tile takes milliseconds, so a large input gets wider ones
        width = min(power_of_two(n_voxels // 4), 2**18 // tile.height)
        tile, each = tile._replace(width=max(tile.width, width)), 2
    return tile, -(-n_voxels // (tile.width * each))


def _strided(tensor: Tensor) -> tuple[Tensor, int, int]:
    """A tensor with its strides between samples and classes. One that is never taken is 0."""
    by_class = tensor.ndim == 3 and tensor.shape[1] > 1
    return tensor, tensor.stride(0) * (len(tensor) > 1), tensor.stride(1) * by_class


def _run(
    kernel: Any, logits: Tensor, task: Task, tile: Tile, n_programs: int, form: Form, *rest: Any
) -> None:
    # An absent tensor is never read, but the kernel needs some pointer in its place.
    mask = (logits, 0, 0) if task.mask is None else _strided(task.mask)
    regions = logits if task.regions is None else task.regions.contiguous()
    inputs = *_strided(logits), *_strided(task.target), *mask, regions
    numbers = logits.shape[2], n_programs, task.ignore_index or 0
    # Triton launches on the current device, in torch's current stream there. Its interpreter
    # computes with NumPy, which would warn of the NaNs that a tile's padding makes and discards.
    with torch.cuda.device(logits.device) if logits.is_cuda else np.errstate(all="ignore"):
        launch = kernel[(len(logits) * n_programs,)]
        launch(*inputs, *numbers, *rest, form, num_warps=tile.warps, enable_fp_fusion=True)


def _pieces(
    logits: Tensor, task: Task, *others: Tensor
) -> Iterator[tuple[tuple[slice, ...], Tensor, Task]]:
    """Boxes, with their logits and task flattened to one axis of voxels.

    Contiguous and channels-last tensors make one box of views. A crop or a transposition is
    copied, a chunk at a time.
    """
    dense = task.target.ndim == logits.ndim
    tensors = logits, task.target if dense else task.target[:, None], task.mask, *others
    if all(tensor is None or has_one_voxel_stride(tensor) for tensor in tensors):
        boxes: Any = [(slice(None),)]
    else:
        boxes = voxel_boxes(logits, 2 * (logits.shape[1] + 1))
    for box in boxes:
        part = task.within(box, logits)
        target = _flat(part.target) if dense else part.target.reshape(len(part.target), -1)
        part = part._replace(target=target, mask=None if part.mask is None else _flat(part.mask))
        yield box, _flat(logits[all_classes(box)]), part


def _flat(tensor: Tensor) -> Tensor:
    return tensor.reshape(*tensor.shape[:2], -1)


def forward(logits: Tensor, task: Task, sums: Tensor) -> None:
    """Add to `sums`: in float32 within a program, and in float64 across them."""
    for box, x, part in _pieces(logits, task):
        tile, n_programs = _plan(x, part)
        form = make_form(x, part, tile)
        shares = sums.new_empty(len(x), n_programs, form.n_sums, form.n_classes)
        _run(programs.forward, x, part, tile, n_programs, form, shares)
        sums[: form.n_sums, box[0]].add_(shares.sum(1).transpose(0, 1))


def backward(logits: Tensor, task: Task, grad_sums: Tensor, gradient: Tensor) -> None:
    """Fill `gradient`."""
    for box, x, part in _pieces(logits, task, gradient):
        destination = gradient[all_classes(box)]
        # The interpreter would cut bfloat16 short where a card rounds it, so there torch rounds.
        dtype = torch.float32 if INTERPRETED and x.dtype == torch.bfloat16 else x.dtype
        in_place = has_one_voxel_stride(destination) and dtype == x.dtype
        result = destination.view(x.shape) if in_place else x.new_empty(x.shape, dtype=dtype)
        tile, n_programs = _plan(x, part)
        form = make_form(x, part, tile, result)
        d = grad_sums[: form.n_sums, box[0]].transpose(0, 1).to(working_type(x)).contiguous()
        _run(programs.backward, x, part, tile, n_programs, form, d, *_strided(result))
        if not in_place:
            destination.copy_(result.view(destination.shape))
