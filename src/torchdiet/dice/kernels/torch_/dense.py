"""The sums of `definitions` and their gradient, for any task, in three buffers.

Nothing is zeroed before the arithmetic, so an unused voxel may give NaN. That is replaced by 0
before any sum can spread it.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from torchdiet.dice.kernels.torch_ import binary
from torchdiet.dice.kernels.torch_.chunks import Chunk, add_up, chunks, per_class
from torchdiet.dice.task import CE, COUNT, DISTANCE, FOCAL, GG, PP, G, I, P, Task

_BUFFERS = 3
_HUGE = 1e38  # about the largest float32


class _Weights(NamedTuple):
    """The weights of a chunk's voxels. Each is (b, 1, ...), (b, C, ...) or None."""

    unused: Tensor | None  # where the weight is 0
    factors: Tensor | None  # the weights, if they may be other than 0 and 1

    def zero_unused(self, terms: Tensor) -> Tensor:
        return terms if self.unused is None else terms.masked_fill_(self.unused, 0)

    def scale(self, terms: Tensor) -> Tensor:
        return terms if self.factors is None else terms.mul_(self.factors)

    def apply(self, terms: Tensor) -> Tensor:
        return self.zero_unused(self.scale(terms))


def _chunks(
    logits: Tensor, task: Task, gradient: Tensor | None
) -> Iterator[tuple[Chunk, _Weights]]:
    """Yield the chunks, with the dense target in the first buffer."""
    n_classes, dense = logits.shape[1], task.target.ndim == logits.ndim
    # Each of these needs a boolean for every class, and the last chunk's is alive beside the next.
    by_class = task.mask is not None and task.mask.shape[1] > 1
    booleans = by_class + (dense and task.ignore_index is not None) + (task.regions is not None)
    # A voxel needs up to four more floats for its label, and two for sums and masks.
    of_voxel = 4 * (not dense) + 2 * (n_classes > 1 or task.mask is not None)
    floats = _BUFFERS * n_classes + -(-booleans * n_classes // 2) + of_voxel
    for chunk in chunks(logits, task, gradient, _BUFFERS, floats):
        yield chunk, _read_target(chunk, task, dense)


def _read_target(chunk: Chunk, task: Task, dense: bool) -> _Weights:
    """Write the target to the first buffer. Unless it is `dense` already, it holds labels."""
    g, target, mask = chunk.buffers[0], chunk.target, chunk.mask
    if dense:
        target = g.copy_(target)
    else:
        target = target if target.dtype == torch.long else target.long()
        if task.regions is None:
            g.zero_().scatter_(1, target.clamp(0, g.shape[1] - 1), 1)
        else:
            label = target.clamp(0, len(task.regions) - 1)
            g.copy_(task.regions[label].transpose(1, -1).squeeze(-1))
    unused = None if task.ignore_index is None else target == task.ignore_index
    if mask is not None and unused is not None:
        unused = unused.logical_or_(mask == 0) if dense else unused | (mask == 0)
    elif mask is not None:
        unused = mask == 0
    return _Weights(unused, None if mask is None or mask.dtype == torch.bool else mask)


def _probabilities(x: Tensor, task: Task, out: Tensor, spare: Tensor) -> Tensor:
    if task.activation == "softmax":  # which would make a copy of its own if x is not contiguous
        return torch.softmax(spare.copy_(x), 1, out=out)
    return binary.sigmoid(x, out) if task.activation else out.copy_(x)


def _sums(chunk: Chunk, weights: _Weights, task: Task) -> dict[int, Tensor]:
    """A chunk's (b, C) sums, by row."""
    x, (g, p, terms), sums = chunk.logits, chunk.buffers, {}
    if task.focal:
        sums[FOCAL] = chunk.sum(weights.apply(binary.focal(x, g, task, terms, p)))
    if task.cross_entropy and task.activation == "sigmoid":
        sums[CE] = chunk.sum(weights.apply(binary.cross_entropy(x, g, terms)))
    weights.zero_unused(g)
    if task.squares:
        sums[GG] = chunk.sum(weights.scale(torch.mul(g, g, out=terms)))

    sums[G] = chunk.sum(weights.scale(g))  # g holds the weights from here on
    if task.cross_entropy and task.activation == "softmax":
        # log p comes from the logits, as p may underflow. It may be -inf where g is 0, or NaN at an
        # unused voxel, so the sum skips NaN. `forward` puts back any NaN that counts.
        torch.exp(torch.log_softmax(p.copy_(x), 1, out=terms), out=p)
        sums[CE] = terms.mul_(g).nansum(tuple(range(2, g.ndim)))
    else:
        _probabilities(x, task, p, terms)
    sums[I] = chunk.sum(torch.mul(weights.zero_unused(p), g, out=terms))
    if task.squares:
        sums[PP] = chunk.sum(weights.scale(torch.mul(p, p, out=terms)))

    sums[P] = chunk.sum(weights.scale(p))  # and so does p
    if task.distance:
        p.sub_(g)  # w·abs(p - g) has the sign of w
        sums[DISTANCE] = chunk.sum(
            p.abs_() if weights.factors is None else p.copysign_(weights.factors)
        )
    if weights.unused is not None:
        count = terms if weights.unused.shape[1] == terms.shape[1] else terms[:, :1]
        count = count.fill_(1) if weights.factors is None else count.copy_(weights.factors)
        sums[COUNT] = chunk.sum(weights.zero_unused(count)).expand_as(sums[P])
    return sums


def forward(logits: Tensor, task: Task, sums: Tensor) -> None:
    """Add the sums of the logits to `sums`, a chunk at a time."""
    new, parts = torch.zeros_like(sums), _chunks(logits, task, None)
    add_up(((chunk.samples, _sums(chunk, weights, task)) for chunk, weights in parts), new)
    if task.mask is None and task.ignore_index is None:
        new[COUNT] = logits.shape[2:].numel()
    if task.cross_entropy and task.activation == "softmax":
        new[CE].neg_().masked_fill_(new[I].isnan(), math.nan)  # the chunks summed g·log p
    if task.focal:
        new[FOCAL].mul_(binary.focal_scale(task))
    sums += new


def _write_gradient(
    chunk: Chunk, weights: _Weights, task: Task, d: Sequence[Tensor], one: Tensor
) -> None:
    """Write the gradient of a chunk's logits through all rows but FOCAL, given theirs in `d`.

    `u` starts as the gradient of p, and is then taken back through the activation in place.
    """
    g, p, u = chunk.buffers
    _probabilities(chunk.logits, task, p, u)
    if task.distance:
        # abs(p - g) has no slope at p = g. If both are 0 or 1, p can move only one way, so use the
        # slope on that side, 1 - 2g. The gradient then equals that for a hard label. So the slope
        # is 1 - 2g plus a huge multiple of p - g, cut to -1, 0 or 1.
        torch.add(g, torch.sub(p, g, out=u), alpha=-_HUGE, out=u)
        slope = torch.sub(one, u, alpha=2, out=u).clamp_(-1, 1).trunc_()
        torch.addcmul(d[P], slope, d[DISTANCE], out=u).addcmul_(g, d[I])
    else:
        torch.addcmul(d[P], g, d[I], out=u)
    if task.squares:
        u.addcmul_(p, d[PP], value=2)

    out = chunk.output if chunk.output.dtype == u.dtype else u  # the last step writes it directly
    if task.activation == "softmax":
        u *= p  # this is the gradient of log p, to which cross-entropy adds directly
        if task.cross_entropy:
            u.addcmul_(g, d[CE], value=-1)
        if weights.unused is not None and weights.unused.shape[1] > 1:
            weights.apply(u)  # softmax mixes the classes, so their own weights come first
            weights = _Weights(weights.unused.all(1, keepdim=True), None)
        u = torch.addcmul(u, p, u.sum(1, keepdim=True), value=-1, out=out)
    elif task.activation == "sigmoid" and task.cross_entropy:
        u.addcmul_(u, p, value=-1).mul_(p)
        u = torch.addcmul(u, p.sub_(g), d[CE], out=out)
    elif task.activation == "sigmoid":
        u = torch.mul(u.addcmul_(u, p, value=-1), p, out=out)
    if weights.apply(u) is not chunk.output:
        chunk.output.copy_(u)


def backward(logits: Tensor, task: Task, grad_sums: Tensor, gradient: Tensor) -> None:
    """Write the gradient of the logits to `gradient`, a chunk at a time."""
    if task.focal and gradient is logits:  # the focal term reads the logits after the first write
        logits = logits.clone()
    grad_sums = per_class(grad_sums, logits)
    of_batch, one = grad_sums.unbind(), grad_sums.new_ones(())
    for chunk, weights in _chunks(logits, task, gradient):
        d = of_batch if chunk.samples is None else grad_sums[:, chunk.samples].unbind()
        _write_gradient(chunk, weights, task, d, one)
        if task.focal:
            g, *spare = chunk.buffers
            slope = weights.apply(binary.focal_slope(chunk.logits, g, task, *spare))
            chunk.output.addcmul_(slope, d[FOCAL], value=binary.focal_scale(task))
