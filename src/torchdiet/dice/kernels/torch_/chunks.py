"""Cutting the tensors of a task into chunks, and adding up the chunks' sums, in few operators."""

import itertools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from torchdiet.dice.task import Task, working_type
from torchdiet.dice.tiling import split_voxels, voxel_limit

# The chunks whose sums are added in one go. It is a round guess: more would keep more in memory.
_CHUNKS_AT_ONCE = 64


class Chunk(NamedTuple):
    """Some voxels of b samples. Each tensor is (b, C, ...) or (b, 1, ...), with a voxel axis."""

    samples: slice | None  # None if they are the whole batch, as not slicing saves an operator
    logits: Tensor
    target: Tensor
    mask: Tensor | None
    output: Tensor  # to be written, such as the gradient; None if there is none
    buffers: list[Tensor]  # contiguous, of the logits' shape and the working type

    def of_samples(self, tensor: Tensor) -> Tensor:
        """The chunk's part of a (B, ...) tensor."""
        return tensor if self.samples is None else tensor[self.samples]

    def sum(self, terms: Tensor) -> Tensor:
        """The (b, C) sums over the voxels."""
        return terms.sum(tuple(range(2, terms.ndim)))


def chunks(
    logits: Tensor, task: Task, output: Tensor | None, n_buffers: int, floats: int
) -> Iterator[Chunk]:
    """Yield chunks for work that needs `floats` for each voxel, the buffers included.

    All of that takes up to twice the elements that `tiling` gives a chunk.
    """
    target = task.target if task.target.ndim == logits.ndim else task.target.unsqueeze(1)
    tensors = [logits, target, task.mask, output]
    if logits.ndim == 2:
        tensors = [None if tensor is None else tensor.unsqueeze(2) for tensor in tensors]
    # The shape is a tuple, because the `new_empty` of MONAI's MetaTensor takes nothing else.
    buffers = [logits.new_empty((0,), dtype=working_type(logits)) for _ in range(n_buffers)]
    for samples, parts in split_voxels(tensors, voxel_limit(logits, -(-floats // 2))):
        x, target, mask, out = parts
        if buffers[0].shape != x.shape:  # the first chunk is largest, so only it allocates
            for buffer in buffers:
                buffer.resize_(x.shape)
        yield Chunk(None if len(x) == len(logits) else samples, x, target, mask, out, buffers)


def per_class(grad_sums: Tensor, logits: Tensor) -> Tensor:
    """The gradient of the sums as (9, B, C, 1, ...), in the working type."""
    ones = [1] * max(1, logits.ndim - 2)
    return grad_sums.to(working_type(logits)).reshape(*grad_sums.shape, *ones)


def add_up(results: Iterable[tuple[slice | None, dict[int, Tensor]]], sums: Tensor) -> None:
    """Add to `sums`, (9, B, C), what each chunk gave: its samples, and its (b, C) sums by row."""
    totals, rows = torch.zeros_like(sums), []
    groups = itertools.groupby(enumerate(results), lambda x: (x[1][0], x[0] // _CHUNKS_AT_ONCE))
    for (samples, _), group in groups:
        parts = [part for _, (_, part) in group]
        rows = list(parts[0])
        stacked = torch.stack([part[row] for part in parts for row in rows])
        by_chunk = stacked.view(len(parts), len(rows), *stacked.shape[1:])
        totals[: len(rows), samples or slice(None)].add_(by_chunk.sum(0, dtype=sums.dtype))
    for row, total in zip(rows, totals.unbind(), strict=False):
        sums[row].add_(total)
