"""Turning the slabs of one scan's logits, as they arrive, into labels of another size."""

from collections.abc import Iterable, Sequence
from typing import Literal

import torch
from torch import Tensor

from torchdiet.dice.kernels.lazy import can_load
from torchdiet.prediction.head import Head
from torchdiet.prediction.taps import Taps
from torchdiet.prediction.torch_kernel import resampled_chunks

Activation = Literal["softmax", "sigmoid"]

# The logits that are worked on at once. These are round guesses: 16 MiB of float32 can stay in a
# CPU's last-level cache, and on a GPU larger chunks mean fewer kernel launches.
_CPU_CHUNK, _GPU_CHUNK = 2**22, 2**24
NAN_MESSAGE = (
    "the logits hold NaN or +inf, which have no label; look for NaN in the scan and in the "
    "weights, and for an overflow in float16"
)


def label_type(n_classes: int, activation: Activation) -> torch.dtype:
    """The smallest type for the result. It refuses a softmax of one class, which says nothing."""
    if activation == "sigmoid":
        return torch.bool
    if n_classes == 1:
        raise ValueError('logits have one channel, whose argmax is 0; pass activation="sigmoid"')
    return torch.uint8 if n_classes <= 2**8 else torch.int16 if n_classes <= 2**15 else torch.int32


def labels_of_slabs(
    slabs: Iterable[Tensor],
    axis: int,
    taps: Sequence[Taps],
    activation: Activation,
    head: Head | None = None,
) -> Tensor:
    """The labels of one scan. With sigmoid, they are a (C, ...) mask.

    Args:
        slabs: The (C, ...) logits, cut along the spatial `axis`, in order.
        taps: For each spatial axis, where the result's voxels come from.
        head: If given, the slabs hold features, and this makes logits of them.
    """
    labeller = None
    for slab in slabs:
        n_classes = len(head.weight) if head else len(slab)
        labeller = labeller or _Labeller(n_classes, slab.device, axis, taps, activation)
        slab = slab.movedim(1 + axis, 0)  # (slices, C, ...)
        slab = slab.unsqueeze(2) if len(taps) == 2 else slab  # a row of an image is a flat slice
        step = max(1, labeller.limit // (n_classes * slab.shape[2] * slab.shape[3]))
        for piece in slab.split(step):
            labeller.add(piece, head)
    assert labeller
    return labeller.result


class _Labeller:
    """Writes each slice of the result once the one or two slices that it needs have arrived."""

    def __init__(
        self,
        n_classes: int,
        device: torch.device,
        axis: int,
        taps: Sequence[Taps],
        activation: Activation,
    ) -> None:
        self._is_mask, self._n_classes = activation == "sigmoid", n_classes
        shape = [n_classes] * self._is_mask + [len(along.low) for along in taps]
        self.result = torch.empty(shape, dtype=label_type(n_classes, activation), device=device)
        self.limit = _CPU_CHUNK if device.type == "cpu" else _GPU_CHUNK

        # From here on, there are three axes, and the one that is cut comes first.
        self._slices = self.result.movedim(self._is_mask + axis, 0)
        self._taps = [taps[axis], *taps[:axis], *taps[axis + 1 :]]
        if len(taps) == 2:
            self._slices = self._slices.unsqueeze(-2)
            self._taps.insert(1, Taps.linear(1, 1))
        self._memory: Tensor | None = None
        self._held = self._received = self._written = 0

    def add(self, piece: Tensor, head: Head | None) -> None:
        """Take the next (slices, channels, H, W) of the source."""
        logits = self._with_room_for(piece)
        new = logits[-len(piece) :]
        if head:
            head.write_logits(piece, new)
        else:
            new.copy_(piece)
        _make_finite(new)

        self._received += len(piece)
        ready = slice(self._written, int(self._taps[0].high.searchsorted(self._received)))
        self._written = ready.stop
        if ready.start < ready.stop:
            along_z = self._taps[0].part(ready, self._received - len(logits))
            self._write(logits, [along_z, *self._taps[1:]], self._slices[ready])

    def _with_room_for(self, piece: Tensor) -> Tensor:
        """Contiguous logits: the last slice that arrived, if any, and then room for the piece's."""
        kept = min(self._held, 1)
        old, needed = self._memory, kept + len(piece)
        memory = old
        if memory is None or len(memory) < needed:
            shape = 1 + len(piece), self._n_classes, *piece.shape[2:]
            memory = piece.new_empty(shape, dtype=torch.promote_types(piece.dtype, torch.float32))
        if old is not None:
            memory[0] = old[self._held - 1]
        self._memory, self._held = memory, needed
        return memory[:needed]

    def _write(self, logits: Tensor, taps: list[Taps], out: Tensor) -> None:
        if logits.is_cpu and not self._is_mask and can_load("numba"):
            from torchdiet.prediction.numba_kernel import best_classes  # numba is slow to import

            out.copy_(best_classes(logits, taps))
            return
        for (slices, rows), chunk in resampled_chunks(logits, taps, self.limit):
            out[slices, ..., rows, :] = chunk > 0 if self._is_mask else chunk.max(1).indices


def lowest_logit(dtype: torch.dtype) -> float:
    """What stands for -inf in resampling, where a weight of 0 would turn that into NaN."""
    return torch.finfo(dtype).min / 4


def _make_finite(logits: Tensor) -> None:
    """Refuse NaN, and +inf, which comes from an overflow. With -inf, a class is ruled out."""
    if not logits.sum().isfinite():
        if not logits.max() < torch.inf:
            raise ValueError(NAN_MESSAGE)
        logits.clamp_(min=lowest_logit(logits.dtype))
