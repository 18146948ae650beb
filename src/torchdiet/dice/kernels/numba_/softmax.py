"""The softmax of a tile."""

from typing import Any

from torchdiet.dice.kernels.numba_.arrays import Array
from torchdiet.dice.kernels.numba_.compiling import inlined, subroutine
from torchdiet.dice.kernels.numba_.exp_log import exp
from torchdiet.dice.kernels.numba_.places import Place, at, fetch
from torchdiet.dice.kernels.numba_.tiles import LARGEST, SCALE, Tile
from torchdiet.dice.kernels.numba_.vectors import LANES, full, load, load_at, store

# The largest term is 1, so e⁻⁶⁰ is negligible. Taking it as 0 avoids slow subnormal products.
_NEGLIGIBLE = -60.0


@inlined
def _term(x: Place, c: int, t: int, largest: Any, e: Array, next_x: Place) -> Any:
    fetch(next_x, c, t)  # there is much arithmetic here, so the wait for memory costs nothing
    term = exp(load_at(at(x, c, t), e) - largest, _NEGLIGIBLE)
    store(e, c, t, term)
    return term


@subroutine
def exponentiate(x: Place, n: int, tile: Tile, next_x: Place) -> None:
    """Fill `tile.e` with exp(x - LARGEST), and the row SCALE with 1 / Σe. So p = e·SCALE."""
    e, voxels = tile.e, tile.voxels
    odd = len(e) % 2
    for t in range(0, n, LANES):
        largest = load_at(at(x, 0, t), e)
        for c in range(1, len(e)):
            largest = max(largest, load_at(at(x, c, t), e))
        store(voxels, LARGEST, t, largest)
        store(voxels, SCALE, t, _term(x, 0, t, largest, e, next_x) if odd else full(e, 0))
    for c in range(odd, len(e), 2):  # two classes at a time share the loads and the store
        for t in range(0, n, LANES):
            largest = load(voxels, LARGEST, t)
            pair = _term(x, c, t, largest, e, next_x) + _term(x, c + 1, t, largest, e, next_x)
            store(voxels, SCALE, t, load(voxels, SCALE, t) + pair)
    for t in range(0, n, LANES):
        store(voxels, SCALE, t, 1 / load(voxels, SCALE, t))
