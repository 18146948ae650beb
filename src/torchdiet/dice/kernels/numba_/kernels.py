"""The numba kernels for logits. Each call takes one run, and works through it a tile at a time."""

from collections.abc import Callable
from typing import Any

from numba.extending import overload

from torchdiet.dice.kernels.numba_ import dense, labels
from torchdiet.dice.kernels.numba_.arrays import Array, Run, Strided
from torchdiet.dice.kernels.numba_.compiling import entry_point
from torchdiet.dice.kernels.numba_.places import place_in, place_of
from torchdiet.dice.kernels.numba_.tiles import (
    LabelOptions,
    Options,
    Tile,
    needs_no_copy,
    next_target,
    read_tile,
    write,
)


def add_sums(options: Options, *arguments: Any) -> None:
    """The function of this name in `dense` or in `labels`."""


def write_gradient(options: Options, *arguments: Any) -> None:
    """The function of this name in `dense` or in `labels`."""


def _choose_by_options(function: Callable) -> None:
    """Let the class of the options choose a function's module. Only that one is then compiled."""

    @overload(function, strict=False, jit_options={"forceinline": True, "_nrt": False})
    def _(options: Any, *arguments: Any) -> Callable:
        module = labels if options.instance_class is LabelOptions else dense
        chosen = getattr(module, function.__name__)
        return lambda options, *arguments: chosen(options, *arguments)


_choose_by_options(add_sums)
_choose_by_options(write_gradient)


@entry_point
def forward(run: Run, tile: Tile, options: Options, sums: Array) -> None:
    """Add the run's sums to `sums`, (samples, 9, C)."""
    width = tile.x.shape[1]
    for sample in range(run.n_samples):
        for first in range(0, run.n_voxels, width):
            n = min(width, run.n_voxels - first)
            x = read_tile(run, sample, first, n, tile, options)
            next_x = place_in(run.input, sample, first + width, width)
            ahead = next_x, next_target(run, sample, first, width, options)
            add_sums(options, x, n, tile, ahead, sums[sample])


@entry_point
def backward(run: Run, tile: Tile, options: Options, grad_sums: Array, gradient: Strided) -> None:
    """Write the run's gradient, given `grad_sums`, (samples, 9, C)."""
    width = tile.x.shape[1]
    for sample in range(run.n_samples):
        for first in range(0, run.n_voxels, width):
            n = min(width, run.n_voxels - first)
            x = read_tile(run, sample, first, n, tile, options)
            next_x = place_in(run.input, sample, first + width, width)
            next_out = place_in(gradient, sample, first + width, width)
            ahead = next_x, next_target(run, sample, first, width, options), next_out
            is_direct = needs_no_copy(gradient, n, tile)
            out = place_in(gradient, sample, first, n) if is_direct else place_of(tile.x)
            write_gradient(options, x, n, tile, ahead, grad_sums[sample], out)
            if not is_direct:
                write(tile.x, n, gradient, sample, first)
