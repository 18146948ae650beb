"""Resampling and argmax in one pass on a CPU. Importing this module imports numba.

For each row of the result, the kernel blends the four source rows around it, and finds the best
class at each source column. Those loops run along the row, so they vectorise. A class that is best
at two neighbouring columns is best everywhere between them, since each logit is linear there. So
only the voxels on a boundary between two labels need their classes read again.
"""

import numpy as np
import torch
from torch import Tensor

from torchdiet.dice.kernels.numba_.compiling import kernel
from torchdiet.dice.kernels.numba_.threads import map_in_threads
from torchdiet.prediction.taps import Taps

_ELEMENTS_PER_THREAD = 2**18  # a round guess at the least work that repays waking a thread


def best_classes(logits: Tensor, taps: list[Taps]) -> Tensor:
    """The (D', H', W') int32 labels of contiguous (D, C, H, W) logits with finite values."""
    source = logits.numpy()
    labels = torch.empty([len(axis.low) for axis in taps], dtype=torch.int32, device="cpu")
    tables = [(axis.low, axis.high, axis.weight.astype(source.dtype)) for axis in taps]
    _, n_classes, _, width = source.shape
    rows = labels.view(-1, labels.shape[2]).numpy()
    enough_for = len(rows) * n_classes * width // _ELEMENTS_PER_THREAD
    n_threads = max(1, min(torch.get_num_threads(), enough_for))

    def work(thread: int, blended: np.ndarray) -> None:
        start, stop = (len(rows) * number // n_threads for number in (thread, thread + 1))
        _label_rows(source, *tables, start, stop, blended, rows)

    scratches = [np.empty((n_classes, width), source.dtype) for _ in range(n_threads)]
    map_in_threads(work, range(n_threads), scratches)
    return labels


@kernel
def _label_rows(
    source: np.ndarray,
    along_z: Taps,
    along_y: Taps,
    along_x: Taps,
    start: int,
    stop: int,
    blended: np.ndarray,
    rows: np.ndarray,
) -> None:
    (low_z, high_z, weight_z), (low_y, high_y, weight_y) = along_z, along_y
    low_x, high_x, weight_x = along_x
    n_classes, width = blended.shape
    best, best_class = np.empty(width, source.dtype), np.empty(width, np.int32)
    one = source.dtype.type(1)
    for row in range(start, stop):
        z, y = divmod(row, len(low_y))
        below, above, wz = source[low_z[z]], source[high_z[z]], weight_z[z]
        y0, y1, wy = low_y[y], high_y[y], weight_y[y]
        w00, w01, w10, w11 = (one - wz) * (one - wy), (one - wz) * wy, wz * (one - wy), wz * wy
        best[:] = -np.inf
        for c in range(n_classes):
            for x in range(width):
                value = w00 * below[c, y0, x] + w01 * below[c, y1, x]
                value += w10 * above[c, y0, x] + w11 * above[c, y1, x]
                blended[c, x] = value
                is_better = value > best[x]
                best_class[x] = np.int32(c) if is_better else best_class[x]
                best[x] = value if is_better else best[x]

        for x in range(len(low_x)):
            x0, x1, wx = low_x[x], high_x[x], weight_x[x]
            label = best_class[x0]
            if label != best_class[x1]:
                most = source.dtype.type(-np.inf)
                for c in range(n_classes):
                    value = (one - wx) * blended[c, x0] + wx * blended[c, x1]
                    if value > most:
                        most, label = value, np.int32(c)
            rows[row, x] = label
