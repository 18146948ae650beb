"""`DeepSupervision`: one loss over outputs of several resolutions, against one target."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from torchdiet.dice.formulas import check_weights
from torchdiet.dice.targets import is_one_hot
from torchdiet.dice.transforms import is_wrapped


def _resized(volume: Tensor, sides: Sequence[int]) -> Tensor:
    """Resize the last axes as "nearest-exact" interpolation does, but for a tensor of any type."""
    for axis, side in enumerate(sides, start=volume.ndim - len(sides)):
        step, remainder = divmod(old := volume.shape[axis], side)
        if not remainder:  # the usual case needs no copy
            volume = volume[(*[slice(None)] * axis, slice(step // 2, None, step))]
        else:
            centres = (2 * torch.arange(side, device=volume.device) + 1) * old // (2 * side)
            volume = volume.index_select(axis, centres)
    return volume


def _can_read(target: Tensor, outputs: Tensor) -> bool:
    """Whether Python may branch on the target's values, which tracing and `torch.func` forbid."""
    if torch.compiler.is_compiling() or is_wrapped(target) or is_wrapped(outputs):
        return False
    if type(outputs).__torch_dispatch__ is not Tensor.__torch_dispatch__:  # as under `slabwise`
        return False
    return target.untyped_storage().device.type != "meta"  # as it is for a fake tensor, too


def _is_a_stack(outputs: Tensor, target: Tensor, loss_reads_target: bool) -> bool:
    """Whether one tensor is (B, levels, C, ...), as MONAI's DynUNet returns in training.

    `loss_reads_target` says that the loss reads the target's values anyway, so that reading them
    here adds no new wait for a GPU.
    """
    if not isinstance(target, Tensor) or outputs.ndim != target.ndim + 1 or outputs.ndim < 5:
        return False
    if target.shape[1] == 1 != outputs.shape[2]:
        return True
    # By shape, a stack with a one-hot target looks like a single output with one more spatial axis
    # and its labels. Only the target's values can tell the two apart.
    can_read = _can_read(target, outputs)
    if outputs.ndim > 5:  # four spatial axes are rare, so assume a stack unless a label is over 1
        return not can_read or bool(target.max() <= 1)
    if not (can_read and loss_reads_target and outputs.requires_grad):
        return False
    return target.shape[1] == 1 or is_one_hot(target)


class DeepSupervision(nn.Module):
    """The weighted mean of a loss over outputs of several resolutions, against one target.

    Call it as `criterion(outputs, target, **keywords)`, with the largest output first. The target,
    and a `mask` keyword, are resized to each output as by "nearest-exact" interpolation. A single
    tensor, as a network gives in `eval()`, goes straight to the loss. For outputs that are stacked
    as (B, levels, C, ...), pass `outputs.unbind(1)`.

    Args:
        loss: Called as `loss(output, target, **keywords)`.
        weights: One for each output. The default is 1, ½, ¼ and so on.

    Example:
        >>> outputs = [torch.zeros(1, 2, side, side) for side in (8, 4, 2)]
        >>> criterion = DeepSupervision(torchdiet.DiceLoss())
        >>> round(criterion(outputs, torch.ones(1, 8, 8).long()).item(), 3)
        0.667
    """

    def __init__(self, loss: Callable[..., Tensor], weights: Sequence[float] | None = None) -> None:
        super().__init__()
        self.loss = loss
        check_weights("weights", [] if weights is None else weights, "weigh the losses yourself")
        self.weights = None if weights is None else [float(weight) for weight in weights]
        if self.weights is not None and not any(self.weights):
            raise ValueError(f"at least one weight must be above 0, but they are {self.weights}")

    def forward(
        self, outputs: Sequence[Tensor] | Tensor, target: Tensor, **keywords: Any
    ) -> Tensor:
        """The loss of a list of (B, C, ...) outputs."""
        if isinstance(outputs, Tensor):
            if _is_a_stack(outputs, target, getattr(self.loss, "check_target", False)):
                raise ValueError(
                    f"outputs of shape {tuple(outputs.shape)} look like (B, levels, C, ...) beside "
                    f"a target of shape {tuple(target.shape)}; pass outputs.unbind(1), or, if they "
                    "are one output, give the labels a channel axis of 1"
                )
            return self.loss(outputs, target, **keywords)
        if isinstance(outputs, Mapping):
            raise TypeError(
                f"outputs are a mapping with the keys {list(outputs)}; "
                "pass a list of them, with the largest first"
            )
        weights = self.weights or [0.5**level for level in range(max(1, len(outputs)))]
        if len(weights) != len(outputs):
            raise ValueError(f"there are {len(outputs)} outputs but {len(weights)} weights")
        # The target is not resized for the first output, so a wrong shape is still an error.
        terms = [weights[0] * self.loss(outputs[0], target, **keywords)]
        for weight, output in zip(weights[1:], outputs[1:], strict=True):
            if output.ndim != outputs[0].ndim:
                raise ValueError(
                    f"outputs of shapes {tuple(outputs[0].shape)} and {tuple(output.shape)} differ "
                    "in their number of axes; give any that is no segmentation a loss of its own"
                )
            sides, resized = output.shape[2:], dict(keywords)
            if keywords.get("mask") is not None:
                resized["mask"] = _resized(keywords["mask"], sides)
            # An output of weight 0 stays in the graph, as DistributedDataParallel requires.
            terms.append(weight * self.loss(output, _resized(target, sides), **resized))
        return torch.stack(terms).sum(0) / sum(weights)
