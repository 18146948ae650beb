"""Where nnU-Net puts its windows, and how it takes a prediction back to the original scan."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from acvl_utils.cropping_and_padding.bounding_boxes import insert_crop_into_image
from nnunetv2.inference.sliding_window_prediction import (
    compute_gaussian,
    compute_steps_for_sliding_window,
)

from torchdiet.prediction.taps import Taps
from torchdiet.prediction.windows import Windows

Properties = dict[str, Any]  # what nnU-Net's preprocessing records about a scan


def windows_for(sides: Sequence[int], patch: Sequence[int], step: float, gaussian: bool) -> Windows:
    """nnU-Net's windows on a 3D scan. With a 2D patch, each window is one slice thick."""
    patch = tuple(patch)
    padded = [max(pair) for pair in zip(sides[-len(patch) :], patch, strict=True)]
    starts = compute_steps_for_sliding_window(padded, patch, step)
    if gaussian:
        weight = compute_gaussian(patch, 1 / 8, 10, device=torch.device("cpu")).float()
    else:
        weight = torch.ones(patch, device="cpu")
    if len(patch) == 2:
        return Windows([list(range(sides[0])), *starts], weight[None])
    return Windows(starts, weight)


def resamples_linearly(configuration: Any) -> bool:
    """Whether the plans resample logits by linear or nearest-neighbour interpolation alone."""
    resample = configuration.resampling_fn_probabilities
    name, options = resample.func.__name__, resample.keywords
    if options.get("is_seg"):
        return False
    if name == "resample_data_or_seg_to_shape":
        return max(options.get("order", 3), options.get("order_z", 0)) <= 1
    if name == "resample_torch_fornnunet":
        modes = {options.get(key, "linear") for key in ("mode", "aniso_axis_mode")}
        return modes <= {"linear", "nearest", "nearest-exact"}
    return name == "no_resampling_hack"


def taps_for(
    sides: Sequence[int], properties: Properties, plans: Any, configuration: Any
) -> list[Taps]:
    """Which of the preprocessed voxels each voxel of the original scan comes from.

    Along the coarse axis of an anisotropic scan, nnU-Net takes the nearest slice. To follow such
    rules exactly, we let its own function resample the voxels' indices, one axis at a time.
    """
    new_sides = properties["shape_after_cropping_and_before_resampling"]
    new_spacing = [properties["spacing"][axis] for axis in plans.transpose_forward]
    spacing = [*new_spacing[: 3 - len(configuration.spacing)], *configuration.spacing]
    taps = []
    for axis, (side, new_side) in enumerate(zip(sides, new_sides, strict=True)):
        shape, new_shape = ([n if a == axis else 1 for a in range(3)] for n in (side, new_side))
        indices = np.arange(side, dtype=np.float64).reshape(1, *shape)
        positions = configuration.resampling_fn_probabilities(
            indices, new_shape, spacing, new_spacing
        )
        # Rounding must not make a position step backwards.
        taps.append(Taps.at(np.maximum.accumulate(positions.ravel()), side))
    return taps


def in_original_scan(
    labels: np.ndarray, properties: Properties, plans: Any, n_foreground_labels: int
) -> np.ndarray:
    """Undo the cropping and the transposition. The type is the one that nnU-Net would choose."""
    dtype = np.uint8 if n_foreground_labels < 255 else np.uint16
    whole = np.zeros(properties["shape_before_cropping"], dtype)
    whole = insert_crop_into_image(whole, labels, properties["bbox_used_for_cropping"])
    return whole.transpose(plans.transpose_backward)
