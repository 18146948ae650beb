"""Cutting a batch of volumes into boxes, so that temporary tensors need only be a box's size."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor

Box = tuple[slice, ...]  # an index that gives a view of part of a tensor

# The elements in one chunk of work. On a CPU, 8 MiB of float32 can stay in the last-level cache.
CPU_CHUNK = 2**21
# On a GPU, larger chunks mean fewer kernel launches but more temporary memory. The work is cut into
# `_GPU_CHUNKS` chunks, within these limits. All three are round guesses, not fitted on a card.
GPU_CHUNK, SMALLEST_GPU_CHUNK, _GPU_CHUNKS = 2**26, 2**24, 8
# The head's chunks have at least 64 floats for each voxel of the batch. With three copies of the
# logits alive, there is then about one chunk for every 20 classes. The other lower limit is a round
# guess at the size below which a kernel takes no longer than its launch.
_HEAD_FLOATS_PER_VOXEL, _SMALLEST_HEAD_CHUNK = 64, 2**22
_HEAD_LABEL_FLOATS = 8  # a rough allowance for a voxel's label and the values looked up with it
# The most copies of a chunk's logits that a back end holds, and the most floats for each label.
_MOST_COPIES, _MOST_LABEL_FLOATS = 7, 32


def all_classes(box: Box) -> Box:
    """Turn a box of a (B, ...) tensor into the same box of a (B, C, ...) tensor."""
    return (box[0], slice(None), *box[1:])


def _cut(shape: Sequence[int], limit: int) -> tuple[int, int]:
    """The first axis whose slices fit the limit, and how many do. Earlier axes are cut singly."""
    axis = next(a for a in range(len(shape)) if math.prod(shape[a + 1 :]) <= limit)
    return axis, limit // math.prod(shape[axis + 1 :])


def even_limit(shape: Sequence[int], limit: int) -> int:
    """The lowest limit that gives no more `boxes`. Those are then of nearly equal size."""
    axis, step = _cut(shape, limit)
    n_parts = -(-shape[axis] // step)
    return -(-shape[axis] // n_parts) * math.prod(shape[axis + 1 :])


def boxes(shape: Sequence[int], limit: int) -> Iterator[Box]:
    """Boxes that cover `shape` in order, each with at most `limit` elements.

    Slicing, unlike flattening, gives a view whatever the strides are.
    """
    axis, step = _cut(shape, limit)
    for outer in itertools.product(*map(range, shape[:axis])):
        for start in range(0, shape[axis], step):
            yield (*(slice(i, i + 1) for i in outer), slice(start, start + step))


def split_voxels(tensors: Sequence[Any], limit: int) -> Iterator[tuple[slice, Sequence[Any]]]:
    """Cut (B, channels, ...) tensors into even `boxes` of voxels. Yield the samples and the parts.

    One call of `split` makes many views, where indexing calls an operator for each axis of each.
    A tensor other than the first may be None.
    """
    shape = (tensors[0].shape[0], *tensors[0].shape[2:])
    limit = even_limit(shape, limit)
    last, step = _cut(shape, limit)

    def parts(tensor: Tensor, axis: int = 0) -> Iterator[Tensor]:
        size = step if axis == last else 1
        for part in tensor.split(size, axis and axis + 1) if size < shape[axis] else [tensor]:
            yield from [part] if axis == last else parts(part, axis + 1)

    columns = [itertools.repeat(None) if tensor is None else parts(tensor) for tensor in tensors]
    for box, *row in zip(boxes(shape, limit), *columns, strict=False):
        yield box[0], row


def gpu_chunk(total: int) -> int:
    """The elements in one chunk on a GPU, when the whole work has `total` elements."""
    return min(GPU_CHUNK, max(SMALLEST_GPU_CHUNK, -(-total // _GPU_CHUNKS)))


def voxel_limit(tensor: Tensor, floats: int) -> int:
    """The voxels in a chunk of a (B, C, ...) tensor, for work that needs `floats` for each."""
    voxels = tensor.shape[0] * math.prod(tensor.shape[2:])
    return max(1, (CPU_CHUNK if tensor.is_cpu else gpu_chunk(voxels * floats)) // floats)


def voxel_boxes(tensor: Tensor, floats: int) -> Iterator[Box]:
    """Boxes of the voxels of a (B, C, ...) tensor, for work that needs `floats` for each voxel."""
    return boxes((tensor.shape[0], *tensor.shape[2:]), voxel_limit(tensor, floats))


def head_boxes(features: Tensor, n_classes: int, copies: int) -> Iterator[Box]:
    """Boxes of the voxels of (B, F, ...) features, for work on `copies` of their logits.

    On a GPU, the temporary memory depends only on the features, so more classes give smaller boxes.
    """
    batch, n_features, *sides = features.shape
    if features.is_cpu:
        return voxel_boxes(features, 2 * (n_classes + n_features))  # half a chunk
    # Each voxel needs floats for the logits, for the features' gradient and for its label.
    floats = copies * n_classes + n_features + _HEAD_LABEL_FLOATS
    if features.itemsize < 4 or not has_one_voxel_stride(features):
        floats += n_features  # such features are copied before the matrix product
    floor = min(SMALLEST_GPU_CHUNK, _HEAD_FLOATS_PER_VOXEL * batch * math.prod(sides))
    elements = min(GPU_CHUNK, max(_SMALLEST_HEAD_CHUNK, floor, features.numel()))
    return boxes((batch, *sides), max(1, elements // floats))


def scratch_floats(voxels: int, n_classes: int, n_features: int, is_cpu: bool) -> int:
    """An upper bound on any back end's temporary memory, in floats. Logits have no features."""
    total = voxels * (_MOST_COPIES * n_classes + 2 * n_features + _MOST_LABEL_FLOATS)
    if is_cpu:
        return min(total, _MOST_COPIES * CPU_CHUNK // 2)
    return min(total, 2 * max(gpu_chunk(total), min(GPU_CHUNK, voxels * n_features)))


def has_one_voxel_stride(tensor: Tensor) -> bool:
    """Whether one stride steps through all voxels, as in contiguous and channels-last tensors."""
    sizes, strides = tensor.shape[2:], tensor.stride()[2:]
    axes = [(n, step) for n, step in zip(sizes, strides, strict=True) if n > 1]
    return all(outer[1] == inner[0] * inner[1] for outer, inner in itertools.pairwise(axes))
