"""A tile's sums and gradient for softmax with labels, in half the instructions that `dense` takes.

Whatever depends on the label or on the weight is computed once for each voxel, and not for each
class. `label_sums` derives the gradient. The arguments are those of `dense`.
"""

from torchdiet.dice.kernels.numba_.arrays import Array
from torchdiet.dice.kernels.numba_.compiling import subroutine
from torchdiet.dice.kernels.numba_.exp_log import log
from torchdiet.dice.kernels.numba_.places import Place, at, fetch
from torchdiet.dice.kernels.numba_.softmax import exponentiate
from torchdiet.dice.kernels.numba_.tiles import AT_LABEL, LARGEST, SCALE, SHIFT, Options, Tile
from torchdiet.dice.kernels.numba_.vectors import (
    LANES,
    full,
    load,
    load_at,
    store,
    store_at,
    total,
    where,
)
from torchdiet.dice.task import CE, COUNT, G, I, P


@subroutine
def add_sums(options: Options, x: Place, n: int, tile: Tile, ahead: tuple, sums: Array) -> None:
    """Add the tile's sums to `sums`, (9, C)."""
    (_, e, labels, w, voxels), (next_x, next_labels) = tile, ahead
    exponentiate(x, n, tile, next_x)
    count = full(e, 0)
    for t in range(0, n, LANES):
        fetch(next_labels, 0, t)
        fetch(next_labels, 0, t + LANES // 2)  # labels may be twice as wide as float32
        scale, weight = load(voxels, SCALE, t), load(w, 0, t)
        store(voxels, SCALE, t, weight * scale)
        count += weight
        if options.cross_entropy:
            # -log p comes from the logit, as p may underflow to 0.
            label, logit = load(labels, 0, t), full(e, 0)
            for c in range(len(e)):
                logit = where(label == c, load_at(at(x, c, t), e), logit)
            store(voxels, AT_LABEL, t, weight * (load(voxels, LARGEST, t) - logit - log(scale)))

    for c in range(len(e)):
        intersection = predicted = actual = entropy = full(e, 0)
        for t in range(0, n, LANES):
            p, hit = load(e, c, t) * load(voxels, SCALE, t), load(labels, 0, t) == c
            predicted += p
            intersection = where(hit, intersection + p, intersection)
            actual = where(hit, actual + load(w, 0, t), actual)
            if options.cross_entropy:
                entropy = where(hit, entropy + load(voxels, AT_LABEL, t), entropy)
        sums[I, c] += total(intersection)
        sums[P, c] += total(predicted)
        sums[G, c] += total(actual)
        sums[COUNT, c] += total(count)
        if options.cross_entropy:
            sums[CE, c] += total(entropy)


@subroutine
def write_gradient(
    options: Options, x: Place, n: int, tile: Tile, ahead: tuple, d: Array, out: Place
) -> None:
    """Write the tile's gradient to `out`, given the gradient `d` of the sums, (9, C)."""
    (_, e, labels, w, voxels), (next_x, next_labels, next_out) = tile, ahead
    exponentiate(x, n, tile, next_x)
    for t in range(0, n, LANES):
        fetch(next_labels, 0, t)
        fetch(next_labels, 0, t + LANES // 2)
        label, scale, weight = load(labels, 0, t), load(voxels, SCALE, t), load(w, 0, t)
        of_predicted = of_intersection = of_entropy = full(e, 0)
        for c in range(len(e)):
            term, hit = load(e, c, t), label == c
            of_predicted += term * d[P, c]
            of_intersection = where(hit, term * d[I, c], of_intersection)
            if options.cross_entropy:
                of_entropy = where(hit, d[CE, c], of_entropy)
        at_label = of_intersection * scale - of_entropy
        store(voxels, AT_LABEL, t, weight * at_label)
        store(voxels, SHIFT, t, 0 - at_label - of_predicted * scale)
        store(voxels, SCALE, t, weight * scale)

    for c in range(len(e)):
        d_predicted = d[P, c]
        for t in range(0, n, LANES):
            fetch(next_out, c, t)
            u = load(e, c, t) * load(voxels, SCALE, t) * (d_predicted + load(voxels, SHIFT, t))
            hit = load(labels, 0, t) == c
            store_at(at(out, c, t), where(hit, u + load(voxels, AT_LABEL, t), u))
