"""The sums and their gradient for softmax with labels, with no one-hot.

The softmax is written out, as p = e·scale with e = exp(x - max). That takes one buffer, and
lets a voxel's weight and cross-entropy be applied to one value instead of to every class.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchdiet.dice.kernels import label_sums
from torchdiet.dice.kernels.torch_.chunks import Chunk, add_up, chunks, per_class
from torchdiet.dice.task import CE, PP, G, I, P, Task

# The bins of `_LabelHistogram`, over all samples and classes. A GPU's number is a round guess:
# more bins mean fewer collisions between atomic additions, but more memory to zero and to sum.
CPU_BINS, GPU_BINS = 1, 2**15
_VOXEL_FLOATS = 32  # a rough allowance for all the (b, 1, ...) tensors of a chunk


class _Labels(NamedTuple):
    """The (b, 1, ...) tensors of a chunk."""

    label: Tensor  # always a valid class
    ignored: Any  # None if the task has no mask and ignores no label
    weight: Any  # None unless the task has a mask of numbers


def shifted_chunks(
    logits: Tensor, task: Task, output: Tensor | None, n_buffers: int
) -> Iterator[tuple[Chunk, _Labels]]:
    """Yield the chunks, with x - max in the first buffer. At ignored voxels it may be NaN."""
    n_classes = logits.shape[1]
    for chunk in chunks(logits, task, output, n_buffers, 2 * n_classes + _VOXEL_FLOATS):
        x, label, mask, shifted = chunk.logits, chunk.target, chunk.mask, chunk.buffers[0]
        if x.is_cpu or x.dtype != shifted.dtype:  # a CPU reads memory fastest in a plain copy
            x = shifted.copy_(x)
        torch.sub(x, x.amax(1, keepdim=True), out=shifted)
        label = label if label.dtype == torch.long else label.long()
        ignored = None if mask is None else mask == 0
        if task.ignore_index is not None:
            marked = label == task.ignore_index
            ignored = marked if ignored is None else marked | ignored
        weight = None if mask is None or mask.dtype == torch.bool else mask.to(shifted.dtype)
        yield chunk, _Labels(label.clamp(0, n_classes - 1), ignored, weight)


class _LabelHistogram:
    """Sums of per-voxel values, grouped by label. This equals summing their product with a one-hot.

    On a GPU, atomic additions to one address wait for each other, and most voxels are background.
    So there each class has several bins, and neighbouring voxels use different ones.
    """

    def __init__(self, sums: Tensor, n_rows: int) -> None:
        _, batch, self._n_classes = sums.shape
        self._bins = max(1, (CPU_BINS if sums.is_cpu else GPU_BINS) // (batch * self._n_classes))
        # One more class collects the voxels that are ignored.
        self._totals = sums.new_zeros(batch, n_rows, (self._n_classes + 1) * self._bins)
        self._bin_of_voxel = sums.new_empty((0,))

    def _allocate(self, label: Tensor) -> None:
        """Make the tensors that all chunks of this shape reuse, each flat and in that shape."""
        (batch, _, *sides), n_rows = label.shape, self._totals.shape[1]
        voxels = torch.arange(math.prod(sides), device=label.device)
        self._bin_of_voxel = voxels.remainder_(self._bins).view(1, 1, *sides).expand(label.shape)
        self._index = label.new_empty(label.shape)
        self._flat_index = self._index.flatten(2).expand(-1, n_rows, -1)
        self._flat_values = self._totals.new_ones(self._flat_index.shape)
        self._values = self._flat_values.view(batch, n_rows, *sides)
        self._rows = self._values.split(1, 1)

    def rows_for(self, label: Tensor) -> tuple[Tensor, ...]:
        """The (b, 1, ...) tensors in which to put the values that `add` should sum."""
        if self._bin_of_voxel.shape != label.shape:
            self._allocate(label)
        return self._rows[1:]

    def add(self, chunk: Chunk, labels: _Labels) -> None:
        """Sum the weights and the weighted values by label. Overwrites `labels.label`."""
        if labels.ignored is not None:
            labels.label.masked_fill_(labels.ignored, self._n_classes)
        torch.add(self._bin_of_voxel, labels.label, alpha=self._bins, out=self._index)
        if labels.weight is not None:
            self._rows[0].fill_(1)
            self._values *= labels.weight
        chunk.of_samples(self._totals).scatter_add_(2, self._flat_index, self._flat_values)

    def totals(self) -> tuple[Tensor, ...]:
        """The (B, C) sums of the weights, and then of each of the values."""
        return self._totals.unflatten(2, (-1, self._bins)).sum(3)[:, :, :-1].unbind(1)


def _sums(chunk: Chunk, labels: _Labels, task: Task, histogram: _LabelHistogram) -> dict:
    """A chunk's (b, C) sums of p and p², by row. Its other sums go to the histogram."""
    e = chunk.buffers[0]
    at_label = e.gather(1, labels.label)
    total = e.exp_().sum(1, keepdim=True)
    p, *log_p = histogram.rows_for(labels.label)
    if task.cross_entropy:  # log p comes from the logit, because p itself may underflow to 0
        torch.sub(at_label, total.log(), out=log_p[0])
    torch.div(at_label.exp_(), total, out=p)
    histogram.add(chunk, labels)
    weighted_p = e.div_(total if labels.weight is None else total / labels.weight)
    if labels.ignored is not None:
        weighted_p.masked_fill_(labels.ignored, 0)
    sums = {P: chunk.sum(weighted_p)}
    if task.squares:
        sums[PP] = chunk.sum(weighted_p.square_())  # the weights are then 0 or 1
    return sums


def forward(logits: Tensor, task: Task, sums: Tensor) -> None:
    """Add the sums of the logits to `sums`, a chunk at a time."""
    histogram = _LabelHistogram(sums, 3 if task.cross_entropy else 2)
    parts = shifted_chunks(logits, task, None, n_buffers=1)
    add_up(
        ((chunk.samples, _sums(chunk, labels, task, histogram)) for chunk, labels in parts), sums
    )
    for row, total in zip((G, I, CE), histogram.totals(), strict=False):
        sums[row].add_(total, alpha=-1 if row == CE else 1)
    label_sums.complete(task, sums)


def backward(logits: Tensor, task: Task, grad_sums: Tensor, gradient: Tensor) -> None:
    """Write the gradient of the logits to `gradient`. `label_sums` derives the formula."""
    d = per_class(label_sums.complete_backward(task, grad_sums), logits).unbind()
    # These two are looked up by label. `gather` needs them at least as large as a chunk.
    sides = logits.shape[2:] or (1,)
    d_intersection, d_entropy = (d[row].expand(-1, -1, *sides) for row in (I, CE))
    for chunk, (label, ignored, weight) in shifted_chunks(logits, task, gradient, n_buffers=2):
        p, u = chunk.buffers
        p.div_(p.exp_().sum(1, keepdim=True))
        at_label = p.gather(1, label).mul_(chunk.of_samples(d_intersection).gather(1, label))
        if task.cross_entropy:
            at_label -= chunk.of_samples(d_entropy).gather(1, label)
        d_p = chunk.of_samples(d[P])
        if task.squares:
            d_p = torch.addcmul(d_p, p, chunk.of_samples(d[PP]), value=2, out=u)
        # Once `at_label` has been added, the formula's shift is minus the sum over the classes.
        torch.mul(p, d_p, out=u).scatter_add_(1, label, at_label)
        out = chunk.output if chunk.output.dtype == u.dtype else u
        torch.addcmul(u, p, u.sum(1, keepdim=True), value=-1, out=out)
        if weight is not None:
            out *= weight
        if ignored is not None:
            out.masked_fill_(ignored, 0)
        if out is u:
            chunk.output.copy_(u)
