"""Cutting a batch into runs of voxels, which are the threads' units of work."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchdiet.dice.kernels.numba_.arrays import (
    Array,
    Run,
    Strided,
    as_array,
    as_floats,
    flat_voxels,
    numpy_type,
    strided,
)
from torchdiet.dice.kernels.numba_.threads import map_in_threads
from torchdiet.dice.task import Task
from torchdiet.dice.tiling import Box, all_classes, boxes, even_limit, has_one_voxel_stride

# The fewest and the most logits in a run. Between them, a batch has `_RUNS` runs. These are round
# guesses: a longer run spends less of its time in Python, but the threads' loads are less even.
_SHORTEST_RUN, _LONGEST_RUN, _RUNS = 2**18, 2**23, 16
_MOST_COPIED = 2**18  # elements of any one tensor that a run copies: 1 MiB, which stays in a cache
_ELEMENTS_PER_THREAD = 2**19  # a round guess at the least work that repays waking a thread
# The threads finish this many runs before any result is yielded. It is a round guess: more would
# keep more results in memory, and fewer would make the threads wait for each other more often.
_RUNS_AT_ONCE = 64


def map_runs(
    work: Callable[[Box, Run, Any], Any],
    new_scratch: Callable[[], Any],
    input: Tensor,
    task: Task,
    n_classes: int,
    dtype: torch.dtype,
) -> Iterator[tuple[Box, Any]]:
    """Yield each run's box of the (B, C, ...) input with `work(box, run, scratch)`, in order.

    Each thread has its own scratch memory. The runs do not depend on the number of threads.
    """
    target = task.target if task.target.ndim == input.ndim else task.target.unsqueeze(1)
    mask, is_long = task.mask, target.dtype == torch.long
    inputs, targets = as_array(input), as_array(target)
    masks = targets if mask is None else as_array(mask)
    no_floats, no_longs = (strided(np.zeros((1, 1, 1), t)) for t in (numpy_type(dtype), np.int64))

    def floats(array: Array, like: Tensor) -> Strided:
        return strided(flat_voxels(as_floats(array, like.dtype, numpy_type(dtype))))

    def read_and_work(box: Box, scratch: Any) -> Any:
        x = flat_voxels(inputs[box])
        run = Run(
            input=strided(x),
            target=no_floats if is_long else floats(targets[box], target),
            long_target=strided(flat_voxels(targets[box])) if is_long else no_longs,
            mask=no_floats if mask is None else floats(masks[box], mask),
            n_samples=len(x),
            n_voxels=x.shape[2],
        )
        return work(box, run, scratch)

    n_logits = input.numel() // input.shape[1] * n_classes
    length = min(_LONGEST_RUN, max(_SHORTEST_RUN, n_logits // _RUNS)) // n_classes
    for tensor, kept in [
        (input, input.dtype),
        (target, torch.long if is_long else dtype),
        (mask, dtype),
    ]:
        if tensor is not None and (tensor.dtype != kept or not has_one_voxel_stride(tensor)):
            length = min(length, _MOST_COPIED // tensor.shape[1])
    shape = (len(input), *input.shape[2:])
    runs = [all_classes(box) for box in boxes(shape, even_limit(shape, max(1, length)))]

    n_threads = max(1, min(torch.get_num_threads(), n_logits // _ELEMENTS_PER_THREAD))
    scratches = [new_scratch() for _ in range(n_threads)]
    for first in range(0, len(runs), _RUNS_AT_ONCE):
        some = runs[first : first + _RUNS_AT_ONCE]
        yield from zip(some, map_in_threads(read_and_work, some, scratches), strict=True)
