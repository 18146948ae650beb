"""The one reduction under every Dice loss: from logits and targets to a few (B, C) sums.

Neither the probabilities nor a one-hot ever exists whole. Forward saves only its inputs, and
backward recomputes the activation a tile at a time. A formula over the sums is then plain autograd
on small tensors, so the kernels do not depend on the formula.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from torchdiet.dice import operators  # noqa: F401  (the import registers `torch.ops.torchdiet`)
from torchdiet.dice.formulas import DiceSums, check_non_negative
from torchdiet.dice.kernels.dispatch import BackendName, check_backend
from torchdiet.dice.kernels.protocol import Head
from torchdiet.dice.kernels.torch_.definitions import whole_sums
from torchdiet.dice.targets import Regions, check_input, checked
from torchdiet.dice.task import ActivationName, Task, working_type
from torchdiet.dice.transforms import needs_plain_autograd


def dice_sums(
    logits: Tensor,
    target: Tensor,
    *,
    activation: ActivationName = "softmax",
    regions: Regions | None = None,
    mask: Tensor | None = None,
    ignore_index: int | None = None,
    cross_entropy: bool = False,
    squares: bool = False,
    distance: bool = False,
    focal_gamma: float | None = None,
    focal_alpha: float | None = None,
    check_target: bool = True,
    backend: BackendName = "auto",
) -> DiceSums:
    """The differentiable sums that any Dice-like loss is a short formula over.

    Whatever formula you write, its only large allocation is the gradient of the logits. The
    exceptions are forward-mode derivatives and `torch.func`, which take plain autograd's memory.

    Args:
        logits: (B, C, ...), with any number of spatial axes and any strides, in float16,
            bfloat16, float32 or float64.
        target: Labels, (B, ...) or (B, 1, ...), as integers, booleans or whole floats. Or, with
            the logits' shape, a one-hot, multi-label or soft target from 0 to 1.
        activation: "softmax", "sigmoid", or None if `logits` already are probabilities.
        regions: For each channel, the labels that it covers, such as `[[1, 2, 3], [2, 3], [3]]`.
            It needs sigmoid. A label above all that are listed is an error.
        mask: Each voxel's weight in every sum, boolean or not, with either shape of `target`.
        ignore_index: Voxels with this target are left out, and get zero gradient.
        cross_entropy: Also compute `cross_entropy`.
        squares: Also compute `predicted_squares` and `actual_squares`.
        distance: Also compute `distance`.
        focal_gamma: Also compute `focal`, with this exponent. 2 is the usual value.
        focal_alpha: In `focal`, weigh the positives by this and the negatives by 1 minus it.
        check_target: If False, trust the target's values. Python then does not wait for a
            GPU, but a label out of range counts as the nearest class.
        backend: "torch", "numba" (CPU only), "triton" (NVIDIA GPUs, or a CPU under Triton's
            interpreter), or "auto" for numba on a CPU and torch elsewhere. Each covers every
            option. With more than 2048 classes, Triton leaves the call to the torch back end.

    Raises:
        ValueError: If shapes disagree, or a label is negative, fractional, or C or more.

    Example:
        >>> sums = dice_sums(torch.zeros(1, 2, 4), torch.tensor([[0, 1, 1, 1]]))
        >>> sums.intersection.tolist(), sums.predicted.tolist(), sums.actual.tolist()
        ([[0.5, 1.5]], [[2.0, 2.0]], [[1.0, 3.0]])
        >>> loss = 1 - sums.tversky(alpha=0.3, beta=0.7).mean()
    """
    check_input("logits", logits)
    check_backend(backend, logits.device)
    if focal_gamma is not None:
        check_non_negative(focal_gamma=focal_gamma, focal_alpha=focal_alpha or 0)
    elif focal_alpha is not None:
        raise ValueError("focal_alpha has no effect alone; pass focal_gamma too, such as 2.0")
    options = activation, ignore_index, cross_entropy, squares, distance, focal_gamma, focal_alpha
    task = checked(Task(target, mask, None, *options), regions, logits.shape, logits.device)
    return sums_of_logits(logits, task, check_target, backend)


def sums_of_logits(logits: Tensor, task: Task, check_target: bool, backend: str) -> DiceSums:
    """`dice_sums`, for a task that has been through `targets.checked`."""
    if needs_plain_autograd(logits, task.target, task.mask):
        if check_target:  # under `vmap`, only an operator can read the target's values
            torch.ops.torchdiet.dice_sums(logits.detach(), *task, check_target, backend)
        stacked = whole_sums(logits, task)
    else:
        stacked = torch.ops.torchdiet.dice_sums(logits, *task, check_target, backend)
    return DiceSums(stacked, task.optional_sums())


def sums_of_head(head: Head, task: Task, check_target: bool, backend: str) -> DiceSums:
    """`sums_of_logits`, for the logits `weight @ features + bias`, which never exist whole."""
    if not needs_plain_autograd(*head, task.target, task.mask):
        stacked = torch.ops.torchdiet.head_sums(*head, *task, check_target, backend)
        return DiceSums(stacked, task.optional_sums())
    # Plain autograd does need the whole logits. Unused voxels are zeroed, as they may hold NaN.
    features, weight, bias = head
    dtype, unused = working_type(features, weight), task.unused(features)
    x = (features if unused is None else features.masked_fill(unused, 0)).to(dtype)
    with torch.autocast(features.device.type, enabled=False):
        logits = F.linear(x.movedim(1, -1), weight.to(dtype), bias.to(dtype)).movedim(-1, 1)
    return sums_of_logits(logits, task, check_target, backend)
