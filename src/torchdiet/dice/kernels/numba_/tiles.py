"""Moving the voxels of a tile between the tensors and the cache.

A tile brings every input to one form: a matrix in the working type, with a row for each class and
a column for each voxel. So the arithmetic is the same for every type, layout and kind of target.
"""

from typing import NamedTuple

import numpy as np

from torchdiet.dice.kernels.numba_.arrays import Array, Run, Strided
from torchdiet.dice.kernels.numba_.compiling import inlined, subroutine
from torchdiet.dice.kernels.numba_.halves import get, put
from torchdiet.dice.kernels.numba_.places import Place, place_in, place_of
from torchdiet.dice.kernels.numba_.vectors import (
    LANES,
    absolute,
    full,
    load,
    store,
    total,
    truncate,
    where,
)

# The rows of `Tile.voxels`.
N_VOXEL_ROWS = 4
LARGEST, SCALE, SHIFT, AT_LABEL = range(N_VOXEL_ROWS)


class Tile(NamedTuple):
    """One thread's scratch memory, for C classes of T voxels."""

    x: Array  # (C, T) logits, and then their gradient, unless those can stay in their tensors
    e: Array  # (C, T) exponentials of a softmax
    g: Array  # (1, T) labels, or (C, T) dense targets
    w: Array  # (1, T) or (C, T) weights
    voxels: Array  # (N_VOXEL_ROWS, T) values that belong to a voxel


class Options(NamedTuple):
    """A `Task` as numba takes it. Each field has one type, so that a kernel compiles only once."""

    softmax: bool
    sigmoid: bool
    dense: bool
    long_target: bool  # the target is in `Run.long_target`
    regions: Array  # (C, labels), or empty
    masked: bool
    ignored: float  # NaN if no target is ignored
    cross_entropy: bool
    squares: bool
    distance: bool
    focal: bool
    gamma: float
    balance: tuple[float, float]


class LabelOptions(Options):
    """The options of a task that the faster functions in `labels` can take."""


@subroutine
def read(source: Strided, sample: int, first: int, n: int, rows: Array) -> None:
    """Copy n voxels of a sample, from voxel `first` on, to the first columns of `rows`."""
    array, sample_stride, channel_stride, voxel_stride = source
    for c in range(len(rows)):
        start = sample * sample_stride + c * channel_stride + first * voxel_stride
        if voxel_stride == 1:  # the loop is written twice, as only a known stride vectorises
            for t in range(n):
                rows[c, t] = get(array, np.uintp(start + t))  # numba would test a signed index
        else:
            for t in range(n):
                rows[c, t] = get(array, np.uintp(start + t * voxel_stride))


@subroutine
def write(rows: Array, n: int, destination: Strided, sample: int, first: int) -> None:
    """The reverse of `read`."""
    array, sample_stride, channel_stride, voxel_stride = destination
    for c in range(len(rows)):
        start = sample * sample_stride + c * channel_stride + first * voxel_stride
        if voxel_stride == 1:
            for t in range(n):
                put(array, np.uintp(start + t), rows[c, t])
        else:
            for t in range(n):
                put(array, np.uintp(start + t * voxel_stride), rows[c, t])


@inlined
def needs_no_copy(tensor: Strided, n: int, tile: Tile) -> bool:
    """Whether n voxels of the logits or of their gradient are whole vectors of the working type."""
    array, _, _, voxel_stride = tensor
    return array.itemsize == tile.x.itemsize and voxel_stride == 1 and n % LANES == 0


@inlined
def next_target(run: Run, sample: int, first: int, width: int, options: Options) -> Place:
    """The place of the target for the tile after this one."""
    if options.long_target:
        return place_in(run.long_target, sample, first + width, width)
    return place_in(run.target, sample, first + width, width)


@subroutine
def read_target(run: Run, sample: int, first: int, n: int, tile: Tile, options: Options) -> bool:
    """Fill the tile's targets and weights, and return whether any weight is 0.

    The last vector may reach past voxel n. Its weights are 0 there.
    """
    x, _, g, w, _ = tile
    given, end = g if options.dense else g[:1], n + -n % LANES
    if options.long_target:
        read(run.long_target, sample, first, n, given)
    else:
        read(run.target, sample, first, n, given)
    if options.masked:
        read(run.mask, sample, first, n, w)

    gaps = full(x, 0)
    for c in range(len(w)):
        for t in range(0, n, LANES):
            is_ignored = load(given, min(c, len(given) - 1), t) == options.ignored
            weight = where(is_ignored, 0, load(w, c, t) if options.masked else full(w, 1))
            store(w, c, t, weight)
            gaps = where(weight == 0, 1, gaps)
        for t in range(n, end):
            w[c, t] = 0

    if not options.dense:
        n_labels = options.regions.shape[1] or len(x)
        for t in range(0, n, LANES):  # no label is trusted, because it may become an index
            store(g, 0, t, truncate(min(max(load(g, 0, t), 0), n_labels - 1)))
        for c in range(len(options.regions) - 1, -1, -1):  # the labels' row is overwritten last
            for t in range(end):
                g[c, t] = options.regions[c, np.uintp(np.int32(g[0, t]))]
    return n != end or total(gaps) != 0


@subroutine
def zero_unused(n: int, tile: Tile, options: Options) -> None:
    """Zero the tile's logits and dense targets where they have no weight, as 0 times NaN is NaN.

    A softmax mixes the classes, so there a logit is unused only if its whole voxel has no weight.
    """
    x, _, g, w, _ = tile
    for t in range(0, n, LANES):
        of_voxel = full(w, 0)
        for c in range(len(w)):
            of_voxel += absolute(load(w, c, t))
        for c in range(len(x)):
            weight = load(w, min(c, len(w) - 1), t)
            is_unused = (of_voxel if options.softmax else weight) == 0
            store(x, c, t, where(is_unused, 0, load(x, c, t)))
            if options.dense:
                store(g, c, t, where(weight == 0, 0, load(g, c, t)))


@inlined
def read_tile(run: Run, sample: int, first: int, n: int, tile: Tile, options: Options) -> Place:
    """Fill the tile, and return the place of its logits. They stay in their tensor if they can."""
    has_gaps = read_target(run, sample, first, n, tile, options)
    if needs_no_copy(run.input, n, tile) and not has_gaps:
        return place_in(run.input, sample, first, n)
    read(run.input, sample, first, n, tile.x)
    if has_gaps:
        zero_unused(n, tile, options)
    return place_of(tile.x)
