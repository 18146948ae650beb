"""Running the Triton kernels on torch tensors. Nothing here waits for the device."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
import triton
from torch import Tensor

from torchdiet.dice.kernels.triton_ import kernels
from torchdiet.dice.kernels.triton_.config import KernelConfig, has_classes, make_config
from torchdiet.dice.task import Task, working_type
from torchdiet.dice.tiling import Box, all_classes, has_one_voxel_stride, voxel_boxes

# Triton decides this once, from TRITON_INTERPRET, when the kernels are defined.
INTERPRETED = not isinstance(kernels.forward, triton.JITFunction)

# These three are round guesses, not fitted on a card. A launch aims at this many warps, so that
# even a large card is kept busy.
_BUSY_WARPS = 8192
# The tiles for each program. With fewer, storing its partial sums would be much of its work. With
# more, its float32 running sums would lose precision.
_FEWEST_TILES, _MOST_TILES = 16, 256
_MOST_REGISTERS = 255  # of one thread
# The interpreter takes milliseconds for a tile of any size, so it gets large ones, up to this size.
_INTERPRETED_TILE_ELEMENTS = 2**18


def _plan(logits: Tensor, task: Task, gradient: Tensor | None = None) -> tuple[KernelConfig, int]:
    """The config, and the number of programs for each sample. Neither depends on the card."""
    config, (batch, _, n_voxels) = make_config(logits, task, gradient), logits.shape
    tiles_each = batch * n_voxels * config.warps // (config.width * _BUSY_WARPS)
    tiles_each = min(max(tiles_each, _FEWEST_TILES), _MOST_TILES)
    if INTERPRETED:  # about four tiles, two for each program, so that a program still loops
        widest = _INTERPRETED_TILE_ELEMENTS // config.height
        width = min(triton.next_power_of_2(n_voxels // 4), widest)
        config, tiles_each = config._replace(width=max(config.width, width)), 2
    return config, triton.cdiv(n_voxels, config.width * tiles_each)


def _strided(tensor: Tensor) -> tuple[Tensor, int, int]:
    """A tensor with its strides between samples and classes. An axis of size 1 gets stride 0."""
    return tensor, tensor.stride(0) * (len(tensor) > 1), tensor.stride(1) * has_classes(tensor)


def _run(kernel: Any, logits: Tensor, task: Task, n_programs: int, *rest: Any) -> None:
    """Launch a kernel on (B, C, N) logits. `rest` holds its last arguments, up to the config."""
    # An absent tensor is never read, but the kernel needs some pointer in its place.
    mask = (logits, 0, 0) if task.mask is None else _strided(task.mask)
    regions = logits if task.regions is None else task.regions.contiguous()
    tensors = _strided(logits), _strided(task.target), mask, regions
    numbers = logits.shape[2], n_programs, task.ignore_index or 0
    # Triton launches on the current device, in torch's current stream there. Its interpreter
    # computes with NumPy, which would warn of the NaNs that a tile's padding makes and discards.
    with torch.cuda.device(logits.device) if logits.is_cuda else np.errstate(all="ignore"):
        launch = kernel[(len(logits) * n_programs,)]
        # For the focal term of very many classes, the assembler would rather spill than go past 128
        # registers, unless it is told that it may.
        options = {"maxnreg": _MOST_REGISTERS} if task.focal else {}
        launch(tensors, *numbers, *rest, num_warps=rest[-1].warps, enable_fp_fusion=True, **options)


def _pieces(logits: Tensor, task: Task, *others: Tensor) -> Iterator[tuple[Box, Tensor, Task]]:
    """Yield boxes, with their logits and task flattened to one axis of voxels.

    Contiguous and channels-last tensors make one box of views. A crop or a transposition is
    copied, a chunk at a time.
    """
    dense = task.target.ndim == logits.ndim
    tensors = logits, task.target if dense else task.target[:, None], task.mask, *others
    if all(tensor is None or has_one_voxel_stride(tensor) for tensor in tensors):
        boxes: Any = [(slice(None),)]
    else:
        boxes = voxel_boxes(logits, 2 * (logits.shape[1] + 1))  # copies of two tensors, and labels
    for box in boxes:
        part = task.within(box, logits)
        target = _flat(part.target) if dense else part.target.reshape(len(part.target), -1)
        part = part._replace(target=target, mask=None if part.mask is None else _flat(part.mask))
        yield box, _flat(logits[all_classes(box)]), part


def _flat(tensor: Tensor) -> Tensor:
    return tensor.reshape(*tensor.shape[:2], -1)


def forward(logits: Tensor, task: Task, sums: Tensor) -> None:
    """Add the sums of the logits to `sums`: in float32 within a program, and then in float64."""
    for box, x, part in _pieces(logits, task):
        config, n_programs = _plan(x, part)
        partial_sums = sums.new_empty((len(x), n_programs, config.n_sums, config.n_classes))
        _run(kernels.forward, x, part, n_programs, partial_sums, config)
        sums[: config.n_sums, box[0]].add_(partial_sums.sum(1).transpose(0, 1))


def backward(logits: Tensor, task: Task, grad_sums: Tensor, gradient: Tensor) -> None:
    """Write the gradient of the logits to `gradient`."""
    for box, x, part in _pieces(logits, task, gradient):
        destination = gradient[all_classes(box)]
        # The interpreter truncates to bfloat16 where a card rounds, so it leaves that to torch.
        dtype = torch.float32 if INTERPRETED and x.dtype == torch.bfloat16 else x.dtype
        in_place = has_one_voxel_stride(destination) and dtype == x.dtype
        result = destination.view(x.shape) if in_place else x.new_empty(x.shape, dtype=dtype)
        config, n_programs = _plan(x, part, result)
        d = grad_sums[: config.n_sums, box[0]].transpose(0, 1).to(working_type(x)).contiguous()
        _run(kernels.backward, x, part, n_programs, d, _strided(result), config)
        if not in_place:
            destination.copy_(result.view(destination.shape))
