"""A tile's sums and gradient, for any task. The formulas are those of `torch_.definitions`.

The outer loops run over the classes, and the inner ones over the tile's n voxels, a vector at a
time. An option is a branch in the inner loop. It goes the same way every time, so it costs little,
and no combination of options has to be compiled separately.

`x` is the place of the logits. `ahead` holds the places of the next tile's logits, target and, in
backward, gradient. The loops fetch those from memory while they compute.
"""

from typing import Any

from torchdiet.dice.kernels.numba_.arrays import Array
from torchdiet.dice.kernels.numba_.compiling import inlined, subroutine
from torchdiet.dice.kernels.numba_.exp_log import LOWEST_NORMAL, exp, log
from torchdiet.dice.kernels.numba_.places import Place, at, fetch
from torchdiet.dice.kernels.numba_.softmax import exponentiate
from torchdiet.dice.kernels.numba_.tiles import LARGEST, SCALE, SHIFT, Options, Tile
from torchdiet.dice.kernels.numba_.vectors import (
    LANES,
    absolute,
    full,
    load,
    load_at,
    store,
    store_at,
    total,
    truncate,
    where,
)
from torchdiet.dice.task import CE, COUNT, DISTANCE, FOCAL, GG, PP, G, I, P


@inlined
def _sigmoid(x: Any) -> tuple[Any, Any]:
    """sigmoid(x), and exp(-abs(x)), which cannot overflow."""
    e = exp(0 - absolute(x), LOWEST_NORMAL)
    return where(x < 0, e, 1) / (1 + e), e


@inlined
def _softplus(x: Any, e: Any, g: Any) -> Any:
    """log(1 + eˣ) - g·x, the binary cross-entropy of a target g, given e = exp(-abs(x))."""
    lost = e - ((1 + e) - 1)  # what rounding 1 + e loses of a small e
    return (max(0, x) - g * x) + (log(1 + e) + lost)


@inlined
def _focal(x: Any, g: Any, options: Options) -> tuple[Any, Any]:
    """The focal term and its derivative. LLVM drops the one that a caller does not use."""
    sign = 1 - 2 * g
    (p, e), (correct, e_of_miss) = _sigmoid(x), _sigmoid(0 - sign * x)
    log_miss = 0 - _softplus(0 - sign * x, e_of_miss, 0)
    balance = options.balance[0] + options.balance[1] * g
    factor = balance * exp(options.gamma * log_miss, LOWEST_NORMAL)
    entropy = _softplus(x, e, g)
    return factor * entropy, factor * (p - g + options.gamma * sign * correct * entropy)


@inlined
def _targets_and_weights(tile: Tile, c: int, t: int, options: Options) -> tuple[Any, Any]:
    w = load(tile.w, min(c, len(tile.w) - 1), t)
    if options.dense or len(options.regions):
        return load(tile.g, c, t), w
    return where(load(tile.g, 0, t) == c, full(w, 1), 0), w


@subroutine
def add_sums(options: Options, x: Place, n: int, tile: Tile, ahead: tuple, sums: Array) -> None:
    """Add the tile's sums to `sums`, (9, C). So they are added in float64 from tile to tile."""
    e, voxels, (next_x, next_target) = tile.e, tile.voxels, ahead
    if options.softmax:
        exponentiate(x, n, tile, next_x)
        for t in range(0, n if options.cross_entropy else 0, LANES):
            store(voxels, SHIFT, t, log(load(voxels, SCALE, t)))

    for c in range(len(tile.x)):
        intersection = predicted = actual = count = full(e, 0)
        entropy = p_squares = g_squares = distance = focal = full(e, 0)
        for t in range(0, n, LANES):
            fetch(next_target, c, t)
            p = logit = load_at(at(x, c, t), e)
            g, w = _targets_and_weights(tile, c, t, options)
            if options.softmax:
                p = load(e, c, t) * load(voxels, SCALE, t)
                if options.cross_entropy:
                    # -log p comes from the logit, as p may underflow. Where g is 0 it may be inf.
                    nll = (load(voxels, LARGEST, t) - logit) - load(voxels, SHIFT, t)
                    entropy += w * g * where(g == 0, 0, nll)
            else:
                fetch(next_x, c, t)
            if options.sigmoid:
                p, small = _sigmoid(logit)
                if options.cross_entropy:
                    entropy += w * _softplus(logit, small, g)

            intersection += w * g * p
            predicted += w * p
            actual += w * g
            count += w
            if options.squares:
                p_squares += w * p * p
                g_squares += w * g * g
            if options.distance:
                distance += w * absolute(p - g)
            if options.focal:
                focal += w * _focal(logit, g, options)[0]

        sums[I, c] += total(intersection)
        sums[P, c] += total(predicted)
        sums[G, c] += total(actual)
        sums[COUNT, c] += total(count)
        sums[CE, c] += total(entropy)
        sums[PP, c] += total(p_squares)
        sums[GG, c] += total(g_squares)
        sums[DISTANCE, c] += total(distance)
        sums[FOCAL, c] += total(focal)


@inlined
def _gradient_of_p(p: Any, g: Any, d: Array, c: int, options: Options) -> Any:
    u = d[P, c] + g * d[I, c]
    if options.squares:
        u += (p + p) * d[PP, c]
    if options.distance:
        # At p = g = 0 or 1, p can move only one way, so use the slope on that side.
        slope = where(p == g, truncate(1 - 2 * g), where(p < g, full(p, -1), 1))
        u += slope * d[DISTANCE, c]
    return u


@subroutine
def write_gradient(
    options: Options, x: Place, n: int, tile: Tile, ahead: tuple, d: Array, out: Place
) -> None:
    """Write the tile's gradient to `out`, given the gradient `d` of the sums, (9, C)."""
    e, voxels, (next_x, next_target, next_out) = tile.e, tile.voxels, ahead
    if options.softmax:
        # If u is the gradient of log p, then that of the logits is u - p·Σu. This finds Σu.
        exponentiate(x, n, tile, next_x)
        for t in range(0, n, LANES):
            store(voxels, SHIFT, t, full(e, 0))
        for c in range(len(e)):
            for t in range(0, n, LANES):
                fetch(next_target, c, t)
                g, w = _targets_and_weights(tile, c, t, options)
                p = load(e, c, t) * load(voxels, SCALE, t)
                u = w * (p * _gradient_of_p(p, g, d, c, options) - g * d[CE, c])
                store(voxels, SHIFT, t, load(voxels, SHIFT, t) + u)

    for c in range(len(tile.x)):
        for t in range(0, n, LANES):
            fetch(next_out, c, t)
            logit = load_at(at(x, c, t), e)
            g, w = _targets_and_weights(tile, c, t, options)
            if options.softmax:
                p = load(e, c, t) * load(voxels, SCALE, t)
                u = w * (p * _gradient_of_p(p, g, d, c, options) - g * d[CE, c])
                u -= p * load(voxels, SHIFT, t)
            else:
                fetch(next_x, c, t)
                fetch(next_target, c, t)
                p = _sigmoid(logit)[0] if options.sigmoid else logit
                u = _gradient_of_p(p, g, d, c, options)
                u = w * (u * p * (1 - p) + (p - g) * d[CE, c] if options.sigmoid else u)
            if options.focal:
                u += w * d[FOCAL, c] * _focal(logit, g, options)[1]
            store_at(at(out, c, t), u)
