"""The plain torch back end for softmax with labels: one chunk at a time, on any device.

A GPU pays a launch for each operator, so a chunk takes as few as it can.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from torchdiet.dice.task import CE, PP, G, I, P, Task, all_classes, working_type
from torchdiet.dice.tiling import voxel_boxes

CPU_BINS, GPU_BINS = 1, 2**15  # shared among all samples and classes; see `_Tally`


class _Chunk(NamedTuple):
    """n voxels in each of b samples."""

    box: tuple[slice, ...]
    activated: Tensor  # (b, C, n); at ignored voxels it may be NaN
    spare: Tensor  # (b, C, n) of scratch
    spare_volume: Tensor  # the same memory, in the shape of the box
    label: Tensor  # (b, 1, n), always a valid class
    ignored: Tensor | None  # (b, 1, n)


def _chunks(logits: Tensor, task: Task, activate: Callable[..., Tensor]) -> Iterator[_Chunk]:
    """Each chunk reuses the memory of the one before."""
    n_classes, labels = logits.shape[1], task.target.unsqueeze(1)
    volume, activated = (logits.new_empty(0, dtype=working_type(logits)) for _ in range(2))
    # The per-voxel vectors here and in the callers weigh about as much as 16 more classes.
    for box in voxel_boxes(logits, n_classes + 16):
        part = all_classes(box)
        source = logits[part]
        if source.shape != volume.shape:  # the first is the largest
            x = volume.resize_(source.shape).view(len(source), n_classes, -1)
            activated.resize_(x.shape)
        volume.copy_(source)
        label = labels[part].reshape(len(x), 1, -1).long()
        ignored = None if task.mask is None else ~task.mask[part].reshape(label.shape)
        if task.ignore_index is not None:
            marked = label == task.ignore_index
            ignored = marked if ignored is None else marked | ignored
        label = label.clamp(0, n_classes - 1)
        yield _Chunk(box, activate(x, 1, out=activated), x, volume, label, ignored)


class _Tally:
    """Sums by label. A product with a one-hot only picks a value from each voxel for its class.

    A GPU's additions to one address wait for each other, and most voxels are background. So there
    each class has several bins, which neighbouring voxels take in turn.
    """

    def __init__(self, sums: Tensor, n_rows: int) -> None:
        _, batch, self._n_classes = sums.shape
        self._bins = max(1, (CPU_BINS if sums.is_cpu else GPU_BINS) // (batch * self._n_classes))
        # One more class collects the voxels that are ignored.
        self._totals = sums.new_zeros(batch, n_rows, (self._n_classes + 1) * self._bins)
        self._ones = self._turns = sums.new_empty(0)

    def add(self, chunk: _Chunk, picked: list[Tensor]) -> None:
        """Count the chunk's voxels, and add up these (b, 1, n) values. It uses up the labels."""
        label = chunk.label
        if self._ones.shape != label.shape:
            self._ones = torch.ones_like(picked[0])
            if self._bins > 1:
                self._turns = torch.arange(label.shape[2], device=label.device) % self._bins
        if chunk.ignored is not None:
            label.masked_fill_(chunk.ignored, self._n_classes)
        if self._bins > 1:
            torch.add(self._turns, label, alpha=self._bins, out=label)
        values = torch.cat([self._ones, *picked], 1).to(self._totals.dtype)
        _of_samples(self._totals, chunk).scatter_add_(2, label.expand_as(values), values)

    def totals(self) -> tuple[Tensor, ...]:
        """The (B, C) counts, and then the sums of each of the values."""
        return self._totals.unflatten(2, (-1, self._bins)).sum(3)[:, :, :-1].unbind(1)


def _of_samples(tensor: Tensor, chunk: _Chunk) -> Tensor:
    return tensor if len(tensor) == len(chunk.label) else tensor[chunk.box[0]]


def forward(logits: Tensor, task: Task, sums: Tensor) -> None:
    """Add each chunk's share of I, P and G, and of CE and PP if they are wanted."""
    rows, tally = sums.unbind(), _Tally(sums, 3 if task.cross_entropy else 2)
    # Cross-entropy takes log p from the logits, as p itself may have been flushed to 0.
    for chunk in _chunks(logits, task, torch.log_softmax if task.cross_entropy else torch.softmax):
        p = chunk.activated
        picked = [p.gather(1, chunk.label)]
        if task.cross_entropy:
            picked.insert(0, p.exp_().gather(1, chunk.label))
        tally.add(chunk, picked)
        if chunk.ignored is not None:
            p.masked_fill_(chunk.ignored, 0)
        _of_samples(rows[P], chunk).add_(p.sum(2))
        if task.squares:
            _of_samples(rows[PP], chunk).add_(p.square_().sum(2))
    for row, total in zip((G, I, CE), tally.totals(), strict=False):
        rows[row].add_(total, alpha=-1 if row == CE else 1)


def backward(logits: Tensor, task: Task, grad_sums: Tensor, gradient: Tensor) -> None:
    """Fill `gradient`, a chunk at a time. The package's docstring derives the formula."""
    grad_sums = grad_sums.to(working_type(logits))
    rows, columns = grad_sums.unsqueeze(2).unbind(), grad_sums.unsqueeze(3).unbind()
    for chunk in _chunks(logits, task, torch.softmax):
        p, label, result = chunk.activated, chunk.label, chunk.spare
        bump = p.gather(1, label).mul_(_of_samples(rows[I], chunk).gather(2, label))
        if task.cross_entropy:
            bump -= _of_samples(rows[CE], chunk).gather(2, label)
        d = _of_samples(columns[P], chunk)
        if task.squares:
            d = torch.addcmul(d, p, _of_samples(columns[PP], chunk), value=2, out=result)
        # With the bump in place, the shift is minus the sum over the classes.
        torch.mul(p, d, out=result).scatter_add_(1, label, bump)
        result.addcmul_(p, result.sum(1, keepdim=True), value=-1)
        if chunk.ignored is not None:
            result.masked_fill_(chunk.ignored, 0)
        gradient[all_classes(chunk.box)].copy_(chunk.spare_volume)
