"""The definitions of the sums, for any activation, target and mask, on whole tensors.

They serve the calls that the kernels cannot differentiate, and take plain autograd's memory.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from torchdiet.capabilities import widest_float
from torchdiet.dice import task as rows
from torchdiet.dice.task import Task, working_type


def focal_terms(x: Tensor, g: Tensor, gamma: float) -> Tensor:
    """miss^gamma times the binary cross-entropy, for each logit. See `dice.task`."""
    entropy = F.binary_cross_entropy_with_logits(x, g, reduction="none")
    return (gamma * F.logsigmoid(x * (1 - 2 * g))).exp() * entropy


def _read(logits: Tensor, task: Task, learned: bool) -> tuple[Tensor, Tensor, Tensor | None]:
    """The logits x, dense targets g and weights of the n voxels of B samples.

    Each is (B, C, n), but the weights may be (B, 1, n), or None if all are 1.
    """
    n_classes, dtype = logits.shape[1], working_type(logits)
    x = logits.reshape(len(logits), n_classes, -1).to(dtype)
    g = task.target.reshape(len(x), -1, x.shape[2])
    dense = task.target.ndim == logits.ndim
    g = g if (dense or learned) and g.is_floating_point() else g.long()

    weight = None if task.mask is None else task.mask.reshape(len(x), -1, x.shape[2])
    if task.ignore_index is not None:
        weight = _weighted(g != task.ignore_index, weight)
    weight = None if weight is None else weight.to(dtype)
    if weight is not None and not learned:
        # Zero the inputs that have no weight, because 0 times NaN is NaN. A softmax mixes the
        # classes, so there a logit is unused only if all classes of its voxel have no weight.
        unused = weight == 0
        x = x.masked_fill(unused.all(1, True) if task.activation == "softmax" else unused, 0)
        g = g.masked_fill(unused, 0) if dense else g

    if task.regions is not None:
        g = task.regions[g[:, 0].clamp(0, len(task.regions) - 1)].mT
    elif not dense:
        g = g if learned else g.clamp(0, n_classes - 1)  # as the kernels do
        g = g == torch.arange(n_classes, device=g.device)[:, None]
    return x, g.to(dtype), weight


def _weighted(terms: Tensor, weight: Tensor | None) -> Tensor:
    return terms if weight is None else weight * terms


def whole_sums(logits: Tensor, task: Task, learned: bool = False) -> Tensor:
    """The (9, B, C) sums, which autograd can differentiate in any mode and order.

    Pass `learned` if the target or the mask needs a gradient. Values are then not zeroed to guard
    against NaN, since that would also zero the gradient wherever the target or the mask is 0.
    """
    x, g, weight = _read(logits, task, learned)
    p = x.softmax(1) if task.activation == "softmax" else x.sigmoid() if task.activation else x

    def total(terms: Tensor) -> Tensor:
        return _weighted(terms, weight).sum(2)

    sums = {rows.I: total(p * g), rows.P: total(p), rows.G: total(g)}
    zeros = torch.zeros_like(sums[rows.P])
    sums[rows.COUNT] = zeros + (x.shape[2] if weight is None else weight.sum(2))
    if task.cross_entropy and task.activation == "softmax":
        # A logit may be -inf where g is 0, and their product would be NaN.
        log_p = x.log_softmax(1)
        log_p = log_p if learned else log_p.masked_fill(_weighted(g, weight) == 0, 0)
        sums[rows.CE] = -total(g * log_p)
    elif task.cross_entropy:
        sums[rows.CE] = total(F.binary_cross_entropy_with_logits(x, g, reduction="none"))
    if task.squares:
        sums[rows.PP], sums[rows.GG] = total(p * p), total(g * g)
    if task.distance:
        sums[rows.DISTANCE] = total((p - g).abs())
    if task.focal_gamma is not None:
        a, b = task.focal_balance()
        sums[rows.FOCAL] = total((a + b * g) * focal_terms(x, g, task.focal_gamma))
    stacked = torch.stack([sums.get(row, zeros) for row in range(rows.N_SUMS)])
    return stacked.to(widest_float(logits.device))
