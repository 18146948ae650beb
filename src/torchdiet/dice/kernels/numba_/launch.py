"""Calling the numba kernels on each run, and adding up their partial results.

The partial results are added in the order of the runs, so the total is the same on any number of
threads. The four public functions are those of the `Backend` protocol.
"""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from torchdiet.dice.kernels.numba_ import head_kernels, kernels
from torchdiet.dice.kernels.numba_.arguments import (
    options_of,
    padded,
    round_up,
    tile_around,
    tile_width,
)
from torchdiet.dice.kernels.numba_.arrays import (
    Array,
    Run,
    aligned_zeros,
    as_array,
    ask_for_huge_pages,
    numpy_type,
    writing,
)
from torchdiet.dice.kernels.numba_.gemm import COLUMNS, ROWS
from torchdiet.dice.kernels.numba_.runs import map_runs
from torchdiet.dice.kernels.protocol import Head
from torchdiet.dice.task import N_SUMS, Task, working_type
from torchdiet.dice.tiling import Box


def _add_up(
    kernel: Callable,
    new_arguments: Callable,
    input: Tensor,
    task: Task,
    dtype: torch.dtype,
    sums: Tensor,
) -> None:
    """Add to `sums` what `kernel(run, *new_arguments(), out)` writes to `out` for each run."""
    _, batch, n_classes = sums.shape

    def work(_: Box, run: Run, arguments: tuple) -> Array:
        partial_sums = np.zeros((run.n_samples, N_SUMS, n_classes))
        kernel(run, *arguments, partial_sums)
        return partial_sums

    total = np.zeros((batch, N_SUMS, n_classes))
    for box, partial_sums in map_runs(work, new_arguments, input, task, n_classes, dtype):
        total[box[0]] += partial_sums
    sums += torch.from_numpy(total.transpose(1, 0, 2))


def _by_sample(grad_sums: Tensor, dtype: torch.dtype) -> Array:
    """The gradient of the sums as the kernels take it, (B, 9, C)."""
    return as_array(grad_sums).transpose(1, 0, 2).astype(numpy_type(dtype), order="C")


def _arguments(logits: Tensor, task: Task) -> tuple:
    """One thread's tile, and the options."""
    n_classes, dtype = logits.shape[1], working_type(logits)
    options = options_of(task, logits, dtype)
    x = aligned_zeros(n_classes, tile_width(n_classes, logits), dtype)
    return tile_around(x, task, options, dtype), options


def forward(logits: Tensor, task: Task, sums: Tensor) -> None:
    """Add the sums of the logits to `sums`."""
    dtype = working_type(logits)
    _add_up(kernels.forward, lambda: _arguments(logits, task), logits, task, dtype, sums)


def backward(logits: Tensor, task: Task, grad_sums: Tensor, gradient: Tensor) -> None:
    """Write the gradient of the logits to `gradient`."""
    dtype, out = working_type(logits), as_array(gradient)
    d = _by_sample(grad_sums, dtype)

    def work(box: Box, run: Run, arguments: tuple) -> None:
        with writing(out[box]) as destination:
            kernels.backward(run, *arguments, d[box[0]], destination)

    ask_for_huge_pages(gradient)
    list(map_runs(work, lambda: _arguments(logits, task), logits, task, logits.shape[1], dtype))


def _head_arguments(head: Head, task: Task, layer: tuple, is_backward: bool) -> tuple:
    """One thread's tile, the options, the layer, and that thread's other scratch memory."""
    (n_classes, n_features), dtype = head.weight.shape, working_type(head.features, head.weight)
    options, width = options_of(task, head.features, dtype), tile_width(n_classes, head.features)
    scratch = [aligned_zeros(round_up(n, ROWS), width, dtype) for n in (n_features, n_classes)]
    if is_backward:
        scratch.append(aligned_zeros(width, round_up(n_features, COLUMNS), dtype))
    tile = tile_around(scratch[1][:n_classes], task, options, dtype)
    return tile, options, layer, tuple(scratch)


def head_forward(head: Head, task: Task, sums: Tensor) -> None:
    """Add the sums of the head's logits to `sums`."""
    dtype = working_type(head.features, head.weight)
    layer = padded(head.weight, dtype), padded(head.bias[None], dtype)[0]

    def new_arguments() -> tuple:
        return _head_arguments(head, task, layer, is_backward=False)

    _add_up(head_kernels.forward, new_arguments, head.features, task, dtype, sums)


def head_backward(head: Head, task: Task, grad_sums: Tensor, grads: Head) -> None:
    """Write the gradients of the head's three inputs to `grads`."""
    features, weight, bias = head
    dtype, out = working_type(features, weight), as_array(grads.features)
    layer = padded(weight, dtype), padded(bias[None], dtype)[0], padded(weight.T, dtype)
    d, (n_classes, n_features) = _by_sample(grad_sums, dtype), weight.shape
    padded_shape = round_up(n_classes, ROWS), round_up(n_features, COLUMNS)

    def new_arguments() -> tuple:
        return _head_arguments(head, task, layer, is_backward=True)

    def work(box: Box, run: Run, arguments: tuple) -> tuple[Array, Array]:
        partials = np.zeros(padded_shape, numpy_type(dtype)), np.zeros(n_classes)
        with writing(out[box]) as destination:
            head_kernels.backward(run, *arguments, d[box[0]], destination, partials)
        return partials

    ask_for_huge_pages(grads.features)
    grad_weight, grad_bias = np.zeros(padded_shape), np.zeros(n_classes)
    for _, partials in map_runs(work, new_arguments, features, task, n_classes, dtype):
        grad_weight += partials[0]
        grad_bias += partials[1]
    grads.weight.copy_(torch.from_numpy(grad_weight[:n_classes, :n_features]))
    grads.bias.copy_(torch.from_numpy(grad_bias))
