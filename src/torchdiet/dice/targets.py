"""Checks on logits, targets and masks, so that a kernel gets only inputs that it can handle."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from torchdiet.capabilities import copy_to
from torchdiet.dice.task import Task
from torchdiet.dice.tiling import all_classes, boxes, split_voxels

Regions = Sequence[Sequence[int] | int]
Shape = tuple[int, ...]

_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_FEW_OPERATORS = (
    torch.uint16,
    torch.uint32,
    torch.uint64,
)  # PyTorch cannot even take their minimum
# The target's values are checked this many at a time. These are round guesses: the temporary int64
# copy takes 4 MiB on a CPU, and 64 MiB on a GPU, where each piece costs kernel launches.
CPU_PIECE, GPU_PIECE = 2**19, 2**23
_PIECE_BYTES = 32  # the most temporary memory for each element of a piece: four int64 copies
# A round guess at the fewest voxels for which labels are unlikely to look one-hot by chance.
_ENOUGH_VOXELS = 16
# Round tolerances for a dense target. Interpolation may take a value a little outside 0 to 1, and
# rounding to 16 bits may move a voxel's sum over the classes a little away from 1.
_RANGE_TOLERANCE, _SUM_TOLERANCE = 1e-3, 1e-2


def check_input(name: str, tensor: Tensor) -> None:
    """Check that logits or features are a floating-point (B, C, ...) tensor."""
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor, not a {type(tensor).__name__}")
    if tensor.dtype not in _FLOATS:
        raise TypeError(f"{name} must be floating point, not {tensor.dtype}; {name} come first")
    if tensor.ndim < 2 or tensor.numel() == 0:
        raise ValueError(f"{name} must be (B, C, ...) and not empty, but are {tuple(tensor.shape)}")


def checked(task: Task, regions: Regions | None, shape: Shape, device: torch.device) -> Task:
    """Check a task that holds the user's target and mask, against logits of this shape and device.

    It reads no values. The result has the shapes that `Task` describes, and the table of `regions`.
    """
    check_activation(task.activation, task.cross_entropy, regions)
    shape, mask = tuple(shape), task.mask
    if shape[1] == 1 and task.activation == "softmax":
        raise ValueError('logits have one channel, whose softmax is 1; pass activation="sigmoid"')

    target = _with_channel_axis("target", task.target, shape, device)
    if regions is not None and target.shape[1] != 1:
        raise ValueError(f"regions need a label map, but target has shape {tuple(target.shape)}")
    if regions is not None or target.shape[1] != shape[1]:
        target = target.squeeze(1).detach()
    if mask is not None:
        mask = _with_channel_axis("mask", mask, shape, device)
    for name, tensor in (("target", target), ("mask", mask)):
        if tensor is not None and tensor.requires_grad and torch.is_grad_enabled():
            raise ValueError(f"{name} requires a gradient, and would get none; detach it")

    table = None if regions is None else copy_to(_region_table(regions, shape[1]), device)
    return task._replace(target=target, mask=mask, regions=table)


def check_activation(activation: str | None, cross_entropy: bool, regions: Regions | None) -> None:
    """Refuse an unknown activation, or one that the other options rule out."""
    if activation not in ("softmax", "sigmoid", None):
        raise ValueError(f'unknown activation {activation!r}; use "softmax", "sigmoid" or None')
    if activation is None and cross_entropy:
        raise ValueError('cross-entropy needs logits; pass them with "softmax" or "sigmoid"')
    if activation == "softmax" and regions is not None:
        raise ValueError('regions may overlap, which softmax forbids; pass activation="sigmoid"')


def _with_channel_axis(name: str, tensor: Tensor, shape: Shape, device: torch.device) -> Tensor:
    """Check a target or a mask against the logits, and return it as (B, 1, ...) or (B, C, ...)."""
    if not isinstance(tensor, Tensor) or tensor.is_complex():
        kind = getattr(tensor, "dtype", type(tensor))
        raise TypeError(f"{name} must be a real tensor, not {kind}")
    if tensor.device != device:
        raise ValueError(f"logits are on {device} but {name} is on {tensor.device}; move one")
    result = tensor.unsqueeze(1) if tensor.ndim == len(shape) - 1 else tensor
    if tuple(result.shape) != shape and tuple(result.shape) != (shape[0], 1, *shape[2:]):
        raise ValueError(
            f"{name} has shape {tuple(tensor.shape)} but logits of shape {shape} need "
            f"{(shape[0], *shape[2:])}, with or without a channel axis of 1, or their own shape"
        )
    return result


def _region_table(regions: Regions, n_channels: int) -> Tensor:
    """A boolean (labels, C) table, whose row y says which regions hold label y."""
    groups = [[region] if isinstance(region, int) else list(region) for region in regions]
    if len(groups) != n_channels:
        raise ValueError(f"there are {len(groups)} regions but logits have {n_channels} channels")
    if any(not group or min(group) < 0 for group in groups):
        raise ValueError(f"each region must list some labels of 0 or more, but got {regions}")
    labels = range(max(max(group) for group in groups) + 1)
    return torch.tensor([[label in group for group in groups] for label in labels])


def check_values(task: Task, like: Tensor, n_classes: int) -> None:
    """Check the target for (B, C, ...) inputs `like`. On a GPU this waits for the device."""
    if task.target.ndim == like.ndim:
        _check_dense(task.target, task.ignore_index)
    elif task.regions is None:
        check_labels(task.target, n_classes, task.ignore_index, f"logits have {n_classes} classes")
    else:
        end = len(task.regions)
        check_labels(task.target, end, task.ignore_index, f"the regions end at label {end - 1}")


def check_scratch_bytes(task: Task, is_dense: bool) -> int:
    """An upper bound on the temporary memory of `check_values`."""
    if is_dense and task.ignore_index is None and task.target.dtype not in _FEW_OPERATORS:
        return 0  # such a target is read where it lies
    return _PIECE_BYTES * min(task.target.numel(), _piece_length(task.target))


def _piece_length(tensor: Tensor) -> int:
    return CPU_PIECE if tensor.is_cpu else GPU_PIECE


def _pieces(tensor: Tensor) -> Iterator[Tensor]:
    for box in boxes(tensor.shape, _piece_length(tensor)):
        # Widen first: in uint8, an ignore_index of -100 would wrap round and match label 156.
        yield tensor[box] if tensor.is_floating_point() else tensor[box].long()


def _if_stored(ignore_index: int | None, dtype: torch.dtype) -> int | None:
    """The index, or None if this type cannot hold it. It would then be taken for another value."""
    if ignore_index is None:
        return None
    stored = torch.tensor(ignore_index, device="cpu").to(dtype).item()
    return ignore_index if stored == ignore_index else None


def _extremes(values: Tensor, ignore_index: int | None) -> tuple[Tensor, Tensor]:
    if ignore_index is not None:
        values = values.masked_fill(values == ignore_index, 0)
    return values.aminmax()


def _read_all(numbers: list[Tensor]) -> list[float]:
    """The values of these scalar tensors. On a GPU they are read together, so Python waits once."""
    return [x.item() for x in numbers] if numbers[0].is_cpu else torch.stack(numbers).tolist()


def check_labels(
    labels: Tensor, end: int, ignore_index: int | None, limit: str, name: str = "target"
) -> None:
    """Check that each label is whole, and below `end` or ignored. An error quotes `limit`."""
    # Each piece gives its lowest and highest label, and for floats its largest fraction.
    found: list[Tensor] = []
    if labels.is_floating_point():
        ignore_index = _if_stored(ignore_index, labels.dtype)
    for values in _pieces(labels):
        found += _extremes(values, ignore_index)
        if values.is_floating_point():
            found.append(values.frac().abs_().amax())  # NaN, if a value is not finite
    numbers, step = _read_all(found), 3 if labels.is_floating_point() else 2
    if step == 3 and any(numbers[2::3]):
        inexact = next(x for v in _pieces(labels) if len(x := v[v.frac() != 0]))
        raise ValueError(
            f"{name} holds {inexact[0].item():g}, which is not a class label; "
            "resample label maps with nearest-neighbour interpolation, or round them"
        )
    lowest, highest = min(numbers[::step]), max(numbers[1::step])
    if lowest < 0 or highest >= end:
        label = int(lowest if lowest < 0 else highest)
        advice = f"pass ignore_index={label} or " if name == "target" else ""
        raise ValueError(f"{name} holds label {label} but {limit}; {advice}remap the labels")


def is_one_hot(target: Tensor) -> bool:
    """Whether a tensor that might be (B, ...) labels is, by its values, a (B, C, ...) one-hot.

    It is False if there are too few voxels to tell, or if they are all in the same class.
    """
    if target.ndim < 3 or target.numel() < _ENOUGH_VOXELS * target.shape[1]:
        return False
    for box in boxes((len(target), *target.shape[2:]), CPU_PIECE // target.shape[1] + 1):
        part = target[all_classes(box)].float()
        if not (((part.sum(1) - 1).abs() < _SUM_TOLERANCE) & (part.amin(1) >= 0)).all():
            return False
    voxel_axes = (0, *range(2, target.ndim))
    return bool((target.amax(voxel_axes) != target.amin(voxel_axes)).any())


def _check_dense(target: Tensor, ignore_index: int | None) -> None:
    if target.dtype == torch.bool:
        return
    ignore_index, widen = _if_stored(ignore_index, target.dtype), target.dtype in _FEW_OPERATORS
    voxels = target.numel()
    if widen or ignore_index is not None:
        # Each element then needs a boolean, and one copy in its own type or two in int64.
        nbytes = 1 + (2 * torch.long.itemsize if widen else target.itemsize)
        voxels = max(1, _piece_length(target) * _PIECE_BYTES // (nbytes * target.shape[1]))
    found: list[Tensor] = []
    for _, (values,) in split_voxels([target], voxels):
        values = values.long() if widen else values
        if ignore_index is not None:
            values = values.masked_fill(values == ignore_index, 0)
        found += values.amin(), values.amax()  # `aminmax` would copy a channels-last tensor
    for value in _read_all(found):
        if not -_RANGE_TOLERANCE <= value <= 1 + _RANGE_TOLERANCE:
            raise ValueError(
                f"target has the logits' shape, so it must lie from 0 to 1, but it holds "
                f"{value:g}; rescale it, or pass ignore_index if that value marks gaps"
            )
