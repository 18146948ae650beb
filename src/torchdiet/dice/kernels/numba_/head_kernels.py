"""The numba kernels for `DiceHead`. They compute a tile's logits, and pass them to `kernels`.

A tile has T voxels. C' and F' are the numbers of classes and features, padded with zeros to whole
blocks of `gemm`. The arrays are:

    layer    `weight` (C', F), `bias` (C,) and, in backward, `transposed` (F', C)
    scratch  `features` (F', T), `logits` (C', T) and, in backward, `by_voxel` (T, F')

`tile.x` is a view of the first C rows of `logits`.
"""

from torchdiet.dice.kernels.numba_.arrays import Array, Run, Strided
from torchdiet.dice.kernels.numba_.compiling import entry_point, inlined
from torchdiet.dice.kernels.numba_.gemm import add_product
from torchdiet.dice.kernels.numba_.kernels import add_sums, write_gradient
from torchdiet.dice.kernels.numba_.places import fetch, place_in, place_of
from torchdiet.dice.kernels.numba_.tiles import (
    Options,
    Tile,
    next_target,
    read,
    read_target,
    write,
    zero_unused,
)
from torchdiet.dice.kernels.numba_.vectors import LANES, full, load, store, total

Arrays = tuple[Array, ...]


@inlined
def _project(run: Run, sample: int, first: int, n: int, layer: Arrays, scratch: Arrays) -> None:
    """Load the features of n voxels, and compute their logits."""
    weight, bias, features, logits = layer[0], layer[1], scratch[0], scratch[1]
    n_features, width = weight.shape[1], logits.shape[1]
    read(run.input, sample, first, n, features[:n_features])
    next_features = place_in(run.input, sample, first + width, width)
    for f in range(n_features):
        for t in range(0, n, LANES):
            fetch(next_features, f, t)
    for c in range(len(bias)):
        for t in range(0, n, LANES):
            store(logits, c, t, full(logits, bias[c]))
    add_product(weight, features, logits, n_features, n)


@entry_point
def forward(
    run: Run, tile: Tile, options: Options, layer: Arrays, scratch: Arrays, sums: Array
) -> None:
    """Add the run's sums to `sums`, (samples, 9, C)."""
    x, width = place_of(tile.x), tile.x.shape[1]
    for sample in range(run.n_samples):
        for first in range(0, run.n_voxels, width):
            n = min(width, run.n_voxels - first)
            _project(run, sample, first, n, layer, scratch)
            if read_target(run, sample, first, n, tile, options):
                zero_unused(n, tile, options)
            ahead = x, next_target(run, sample, first, width, options)
            add_sums(options, x, n, tile, ahead, sums[sample])


@inlined
def _add_layer_gradients(n: int, w: Array, n_features: int, scratch: Arrays, grads: Arrays) -> None:
    """Add to the gradients of the weight and the bias. `logits` holds the logits' gradient."""
    (features, logits, by_voxel), (grad_weight, grad_bias) = scratch, grads
    for t in range(n):
        is_used = False
        for c in range(len(w)):
            is_used |= w[c, t] != 0
        if is_used:
            for f in range(n_features):
                by_voxel[t, f] = features[f, t]
        else:  # the gradient is 0 here, but 0 times a NaN feature would be NaN
            for f in range(n_features):
                by_voxel[t, f] = 0
    add_product(logits, by_voxel, grad_weight, n, n_features)
    for c in range(len(grad_bias)):
        of_class = full(logits, 0)
        for t in range(0, n, LANES):
            of_class += load(logits, c, t)
        grad_bias[c] += total(of_class)


@entry_point
def backward(
    run: Run,
    tile: Tile,
    options: Options,
    layer: Arrays,
    scratch: Arrays,
    grad_sums: Array,
    grad_features: Strided,
    grad_layer: Arrays,
) -> None:
    """Write the gradient of the run's features, and add to those of the weight and the bias."""
    (weight, bias, transposed), (features, logits, _) = layer, scratch
    x, width, n_features = place_of(tile.x), tile.x.shape[1], weight.shape[1]
    for sample in range(run.n_samples):
        for first in range(0, run.n_voxels, width):
            n = min(width, run.n_voxels - first)
            _project(run, sample, first, n, layer, scratch)
            if read_target(run, sample, first, n, tile, options):
                zero_unused(n, tile, options)
            ahead = x, next_target(run, sample, first, width, options), x
            write_gradient(options, x, n, tile, ahead, grad_sums[sample], x)
            _add_layer_gradients(n, tile.w, n_features, scratch, grad_layer)

            # The features' gradient is `weight.T @ logits`. It overwrites the features.
            for f in range(len(features)):
                for t in range(0, n, LANES):
                    store(features, f, t, full(features, 0))
            add_product(transposed, logits, features, len(bias), n)
            write(features[:n_features], n, grad_features, sample, first)
