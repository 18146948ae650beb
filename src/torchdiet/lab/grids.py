"""Voxel grids: turning them, matching two by their affines, and making one coarser."""

import itertools
import math
from collections.abc import Sequence

import numpy as np
import torch
from nibabel import affines, orientations
from torch import Tensor

from torchdiet.display.units import format_shape
from torchdiet.volumes import Volume

_TOLERANCE = 0.05  # in voxels; headers hold float32, and converters round them further


def has_orientation(affine: np.ndarray) -> bool:
    """False for an affine that is not finite, or that flattens the volume."""
    return bool(np.isfinite(affine).all() and np.linalg.matrix_rank(affine[:3, :3]) == 3)


def reorient(volume: Volume, like: np.ndarray) -> Volume:
    """The same voxels, flipped and transposed until their axes run as those of the affine `like`.

    The identity gives RAS: the axes run to the right, to the front, and up.
    """
    turn = orientations.io_orientation(np.linalg.solve(like, volume.affine))
    affine = volume.affine @ orientations.inv_ornt_aff(turn, volume.data.shape)
    return Volume(_turned(volume.data, turn), affine)


def difference(first: Volume, second: Volume) -> str | None:
    """How two grids differ, or None if every voxel of one lies on the same voxel of the other."""
    shapes = [volume.data.shape for volume in (first, second)]
    sizes = [affines.voxel_sizes(volume.affine) for volume in (first, second)]
    found = []
    if shapes[0] != shapes[1]:
        found.append("their shapes are {} and {}".format(*map(format_shape, shapes)))
    corners = np.array(list(itertools.product(*((0, max(side - 1, 1)) for side in shapes[0]))))
    moved = affines.apply_affine(np.linalg.solve(second.affine, first.affine), corners) - corners
    if np.abs(moved).max() <= _TOLERANCE:
        return found[0] if found else None

    # Name each part that is to blame for a good share of the tolerance.
    reach = corners.max()
    if np.abs(sizes[0] / sizes[1] - 1).max() * reach > _TOLERANCE / 5:
        found.append("their voxels measure {} and {} mm".format(*map(format_spacing, sizes)))
    cosines = (first.affine[:3, :3] / sizes[0] * second.affine[:3, :3] / sizes[1]).sum(0)
    if (angle := math.acos(min(cosines.min(), 1))) * reach > _TOLERANCE / 5:
        found.append(f"their axes are {math.degrees(angle):.3g}° apart")
    if np.abs(moved[0]).max() > _TOLERANCE / 5 or not found:
        shift = np.linalg.norm(first.affine[:3, 3] - second.affine[:3, 3])
        found.append(f"their first voxels are {shift:.3g} mm apart")
    return ", and ".join(found)


def format_spacing(spacing: Sequence[float]) -> str:
    """Such as 1×1×2.5."""
    return "×".join(f"{size:.4g}" for size in spacing)


def shape_within(
    shape: Sequence[int], spacing: Sequence[float], max_voxels: int | None, multiple: int
) -> tuple[int, ...]:
    """A shape for the same field of view, with at most `max_voxels` and sides of a `multiple`.

    The finest axes are made coarser first. A side comes out longer only by being rounded up.
    """
    if max_voxels is not None and max_voxels < multiple**3:
        raise ValueError(f"max_voxels is {max_voxels}, but the least is {multiple}³")
    finest = min(spacing)
    while True:
        sides = (side * min(size / finest, 1) for side, size in zip(shape, spacing, strict=True))
        rounded = tuple(math.ceil(side / multiple) * multiple for side in sides)
        if max_voxels is None or math.prod(rounded) <= max_voxels:
            return rounded
        finest *= 1.005


def nearest(labels: Tensor, shape: Sequence[int]) -> Tensor:
    """Labels on another grid over the same field of view: each voxel takes that of its centre."""
    for axis, (old, new) in enumerate(zip(labels.shape, shape, strict=True)):
        labels = labels.index_select(axis, (2 * torch.arange(new) + 1) * old // (2 * new))
    return labels


def _turned(data: Tensor, turn: np.ndarray) -> Tensor:
    """Apply nibabel's orientation array: row i holds where axis i goes, and -1 to flip it."""
    flipped = [axis for axis in range(3) if turn[axis, 1] < 0]
    data = data.flip(flipped) if flipped else data
    return data.permute(np.argsort(turn[:, 0]).tolist()).contiguous()
