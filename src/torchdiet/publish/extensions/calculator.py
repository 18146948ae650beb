"""The numbers behind the "Will it fit?" calculator, from one `estimate` for each case.

At any moment of a step, the memory in use is `fixed + voxels * (each + classes * each_class)`
bytes, where the voxels are those of the whole batch. The peak is the largest of these terms.

One estimate of a sample step gives all three factors. The sample's number of voxels is a multiple
of 7, and it has 11 classes. No layer's size has either prime as a factor. So a block of memory
grows with the voxels if 7 divides its size, and with the classes too if 11 does.

For a prediction, the terms are those of the network on a batch of windows. The calculator's script
adds the buffers, whose sizes follow from the scan's shape.
"""

import math
from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from torchdiet import DiceLoss, estimate, slabwise
from torchdiet.measure.estimate import Estimate
from torchdiet.measure.timeline import Block, Timeline
from torchdiet.prediction.labeller import _GPU_CHUNK
from torchdiet.publish.extensions.calculator_networks import NETWORKS, NetworkChoice

_VOXEL_PRIME, _CLASSES = 7, 11
# Slabs are cut along the longest side. The 7 is in another side, so it divides a slab's size too.
_PATCH = (256, 32 * _VOXEL_PRIME, 192)
_VOXELS = math.prod(_PATCH)
_ADAM_AVERAGES = 2  # Adam keeps two running averages of each parameter, in its type

TYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16}
# The ranges that the calculator accepts. On a patch of fewer voxels, the plan for slabs would
# differ too much from the sample's.
LIMITS = {
    "side": (32, 1024),
    "scanSide": (32, 4096),
    "batch": (1, 16),
    "classes": (2, 128),
    "leastVoxels": 64**3,
}


class MemoryTerm(NamedTuple):
    """The bytes in use at one moment."""

    fixed: float
    each: float
    each_class: float


def plain_loss(logits: Tensor, labels: Tensor) -> Tensor:
    """Dice plus cross-entropy in ordinary PyTorch, with a one-hot target."""
    p = logits.softmax(1)
    one_hot = torch.zeros_like(p).scatter_(1, labels[:, None], 1)
    axes = (2, 3, 4)
    dice = 2 * (p * one_hot).sum(axes) / (p.sum(axes) + one_hot.sum(axes))
    return 1 - dice.mean() + F.cross_entropy(logits, labels)


def _estimate_sample(network: NetworkChoice, dtype: torch.dtype, fix: str) -> Estimate:
    """Estimate the sample step. With an optimizer, `estimate` would have to run two steps."""
    with torch.device("meta"):
        model = network.make(_CLASSES).to(dtype)
        volume = torch.empty(1, 1, *_PATCH, dtype=dtype)
        labels = torch.empty(1, *_PATCH, dtype=torch.long)
    model = slabwise(model) if fix == "slabwise" else model
    loss = plain_loss if fix == "plain" else DiceLoss(lambda_ce=1.0)
    return estimate(model, volume, target=labels, loss=loss, device="cpu")


def _start(step: Estimate) -> MemoryTerm:
    """What exists before the step: parameters, Adam's state, the input and the labels."""
    fixed = (1 + _ADAM_AVERAGES) * step.parts["parameters"]
    return MemoryTerm(fixed, each=step.parts["inputs"] / _VOXELS, each_class=0)


def _growth(timeline: Timeline, by_class: Collection[Block] | None = None) -> np.ndarray:
    """(events, 3): the factors of what the step has added, after each event.

    `by_class` names the blocks that grow with the classes, where their size cannot tell.
    """
    changes = np.zeros((len(timeline.levels), 3))
    for block in timeline.blocks:
        if block.nbytes % _VOXEL_PRIME:
            term = MemoryTerm(block.nbytes, 0, 0)
        elif block.nbytes % _CLASSES or (by_class and block not in by_class):
            term = MemoryTerm(0, block.nbytes / _VOXELS, 0)
        else:
            term = MemoryTerm(0, 0, block.nbytes / _VOXELS / _CLASSES)
        changes[block.born] += term
        if block.freed is not None:
            changes[block.freed] -= term
    return changes.cumsum(0)


def _growth_in_slabs(timeline: Timeline) -> np.ndarray:
    """Like `_growth` for a float32 step, from the last moment of the logits' gradient.

    The earlier events hold slabs of the logits. They are left out because those slabs do not grow
    with the classes: given more classes, the plan makes them thinner. Only the whole logits and
    their gradient grow with the classes. These two are named, because 11 would also divide the size
    of a slab that happens to be 11 slices thick.
    """
    backward = timeline.marks["backward"]
    alike = [block for block in timeline.blocks if block.nbytes == 4 * _VOXELS * _CLASSES]
    logits, gradient = [b for b in alike if b.freed is None or b.freed > backward][:2]
    assert gradient.freed is not None
    return _growth(timeline, (logits, gradient))[gradient.freed - 1 :]


def _possible_peaks(terms: np.ndarray) -> list[MemoryTerm]:
    """The terms that no other term matches or exceeds in all three factors."""
    kept: list[MemoryTerm] = []
    for row in np.unique(terms.round(1), axis=0)[::-1]:
        if not any((row <= other).all() for other in kept):
            kept.append(MemoryTerm(*row.tolist()))
    return kept


def _terms(network: NetworkChoice) -> dict[str, dict[str, list[MemoryTerm]]]:
    # An estimate in slabs takes seconds. So it is made once, in float32, and scaled to each type.
    slabs = _growth_in_slabs(_estimate_sample(network, torch.float32, "slabwise").timeline)
    terms = {}
    for name, dtype in TYPES.items():
        plain, lean = (_estimate_sample(network, dtype, fix) for fix in ("plain", "dice_loss"))
        growths = {
            "plain": _growth(plain.timeline),
            "dice_loss": _growth(lean.timeline),
            "slabwise": slabs * dtype.itemsize / torch.float32.itemsize,
        }
        terms[name] = {fix: _possible_peaks(g + _start(plain)) for fix, g in growths.items()}
    return terms


def _windows(network: NetworkChoice) -> dict[str, Any]:
    """The network without gradients, in float32, and the number of features that its head reads."""
    with torch.device("meta"):
        model, volume = network.make(_CLASSES), torch.empty(1, 1, *_PATCH)
    step = estimate(model, volume, train=False, device="cpu")
    start = MemoryTerm(step.parts["parameters"], step.parts["inputs"] / _VOXELS, 0)
    return {
        "terms": _possible_peaks(_growth(step.timeline) + start),
        "parameters": start.fixed,
        "features": model.get_parameter("head.weight").shape[1],
    }


def figures() -> dict[str, Any]:
    """All that the calculator's script needs, ready for JSON."""
    networks = {
        name: {
            "label": network.label,
            "multiple": network.multiple,
            "terms": _terms(network),
            "windows": _windows(network),
        }
        for name, network in NETWORKS.items()
    }
    return {"torch": torch.__version__, "limits": LIMITS, "chunk": _GPU_CHUNK, "networks": networks}
