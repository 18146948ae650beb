"""What a kernel is asked to compute: a `Task`, and the rows of its (9, B, C) result.

Each row is a sum over the voxels of one sample, for one class, of probabilities p and targets g:

    I      Σ p·g          COUNT     Σ 1
    P      Σ p            PP        Σ p²
    G      Σ g            GG        Σ g²
    CE     Σ -g·log p     DISTANCE  Σ abs(p - g)

With a mask, each term is multiplied by the voxel's weight. With sigmoid, CE is the binary form.

The last row, FOCAL, is the binary focal loss (Lin et al., ICCV 2017) of the logits x. As in MONAI's
`DiceFocalLoss`, it takes each logit's own sigmoid, whatever the activation is:

    FOCAL  Σ balance · miss^gamma · binary cross-entropy(x, g)
    miss = sigmoid(x·(1 - 2g)), which is the probability of the wrong answer
    balance = alpha·g + (1 - alpha)·(1 - g), or 1 if there is no alpha
"""

from typing import Literal, NamedTuple

import torch
from torch import Tensor

from torchdiet.capabilities import widest_float
from torchdiet.dice.tiling import Box, all_classes

N_SUMS = 9
I, P, G, CE, COUNT, PP, GG, DISTANCE, FOCAL = range(N_SUMS)  # noqa: E741

ActivationName = Literal["softmax", "sigmoid", None]  # None means that the input is probabilities


class Task(NamedTuple):
    """Every input of the sums but the logits. The registered operators take the same fields.

    Attributes:
        target: (B, ...) labels, or a dense target, which has a value for each class: (B, C, ...).
        mask: (B, 1, ...) or (B, C, ...) weights of the voxels.
        regions: (labels, C). Row y is the dense target of label y.
        activation: "softmax", "sigmoid" or None.
        ignore_index: Voxels with this target are left out of every sum.
        cross_entropy: Whether to fill row CE.
        squares: Whether to fill rows PP and GG.
        distance: Whether to fill row DISTANCE.
        focal_gamma: The exponent in row FOCAL, or None to leave that row out.
        focal_alpha: The weight of the positives in row FOCAL.
    """

    target: Tensor
    mask: Tensor | None
    regions: Tensor | None
    activation: ActivationName
    ignore_index: int | None = None
    cross_entropy: bool = False
    squares: bool = False
    distance: bool = False
    focal_gamma: float | None = None
    focal_alpha: float | None = None

    @property
    def focal(self) -> bool:
        """Whether to fill row FOCAL."""
        return self.focal_gamma is not None

    def focal_balance(self) -> tuple[float, float]:
        """The numbers a and b for which the focal term's balance is a + b·g."""
        alpha = self.focal_alpha
        return (1.0, 0.0) if alpha is None else (1 - alpha, 2 * alpha - 1)

    def within(self, box: Box, logits: Tensor) -> "Task":
        """The task for one box of (B, ...) voxels of `logits`."""
        with_classes = all_classes(box)
        target = self.target[with_classes if self.target.ndim == logits.ndim else box]
        mask = None if self.mask is None else self.mask[with_classes]
        return self._replace(target=target, mask=mask)

    def unused(self, logits: Tensor) -> Tensor | None:
        """A (B, 1, ...) mask of the voxels that every class leaves out, or None if none can be."""
        gaps = None if self.mask is None else self.mask == 0
        if self.ignore_index is not None:
            target = self.target if self.target.ndim == logits.ndim else self.target.unsqueeze(1)
            marked = (target if target.is_floating_point() else target.long()) == self.ignore_index
            gaps = marked if gaps is None else marked | gaps
        return None if gaps is None else gaps.all(1, keepdim=True)

    def is_softmax_of_labels(self, logits: Tensor) -> bool:
        """Whether only a voxel's own class has a target: see `kernels.label_sums`."""
        labels = self.target.ndim < logits.ndim and self.regions is None
        one_weight = self.mask is None or self.mask.shape[1] == 1
        return self.activation == "softmax" and labels and one_weight and not self.focal

    def optional_sums(self) -> tuple[str, ...]:
        """The names of the options that ask for more sums, and are set."""
        options = "cross_entropy", "squares", "distance", "focal"
        return tuple(option for option in options if getattr(self, option))


# The fields of `Task`, in the language in which PyTorch declares an operator's arguments.
SCHEMA = (
    "Tensor target, Tensor? mask, Tensor? regions, str? activation, int? ignore_index, "
    "bool cross_entropy, bool squares, bool distance, float? focal_gamma, float? focal_alpha"
)


def working_type(*tensors: Tensor) -> torch.dtype:
    """The type for arithmetic on these tensors: float64 if any of them is, or else float32."""
    return torch.float64 if any(t.dtype == torch.float64 for t in tensors) else torch.float32


def new_sums(like: Tensor, n_classes: int) -> Tensor:
    """(9, B, C) zeros on the device of the (B, ...) tensor `like`, in float64 if it has that."""
    dtype = widest_float(like.device)
    return like.new_zeros((N_SUMS, like.shape[0], n_classes), dtype=dtype)
