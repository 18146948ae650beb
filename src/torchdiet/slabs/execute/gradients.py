"""One gradient buffer for each volume, to which all of its readers add their slabs.

Left to autograd, each reader would return a whole gradient of its own, and autograd would add them.
"""

from typing import Any

import torch
from torch import Tensor

from torchdiet._torch_private.autograd_functions import current_backward_id
from torchdiet.slabs.geometry import AXIS, Span
from torchdiet.slabs.nodes import Node


class WholeGradient:
    """The gradient of one volume during a call of `backward`."""

    def __init__(self, node: Node, device: torch.device) -> None:
        self._node, self._device = node, device
        self._buffer: Tensor | None = None
        self._backward_id = -1
        self._filled = 0  # the buffer has values up to this slice

    def token(self, volume: Tensor) -> Tensor:
        """An empty tensor that the volume's readers take as an input, in place of the volume.

        Autograd reaches the token after the last reader. The buffer then becomes the volume's
        gradient.
        """
        return _Collect.apply(volume, self)

    def add(self, span: Span, part: Tensor) -> None:
        """Add a slab. Slices that get their first part are overwritten, and so need no zeros."""
        if not self._is_current():
            self._buffer = self._node.geometry.empty(self._node.like, self._device)
            self._backward_id, self._filled = current_backward_id(), 0
        self._fill_with_zeros(span.start)
        middle = min(self._filled, span.stop)
        if old := middle - span.start:
            self._slices(span.start, middle).add_(part.narrow(AXIS, 0, old))
        if new := span.stop - middle:
            self._slices(middle, span.stop).copy_(part.narrow(AXIS, old, new))
            self._filled = span.stop

    def take(self) -> Tensor | None:
        """Give the buffer away. It is None if this call of `backward` has added nothing."""
        if not self._is_current():
            self._buffer = None
            return None
        self._fill_with_zeros(self._node.like.shape[self._node.geometry.axis])
        buffer, self._buffer = self._buffer, None
        return buffer

    def _is_current(self) -> bool:
        """Whether this call of `backward` has a buffer. An earlier one may have left its own."""
        return self._buffer is not None and self._backward_id == current_backward_id()

    def _fill_with_zeros(self, stop: int) -> None:
        if self._filled < stop:
            self._slices(self._filled, stop).zero_()
            self._filled = stop

    def _slices(self, start: int, stop: int) -> Tensor:
        assert self._buffer is not None
        return self._node.geometry.slab(self._buffer, Span(start, stop))


class _Collect(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, volume: Tensor, gradient: WholeGradient) -> Tensor:
        ctx.gradient = gradient
        ctx.set_materialize_grads(False)
        return volume.new_empty(0)

    @staticmethod
    def backward(ctx: Any, _: None) -> tuple[Tensor | None, None]:
        return ctx.gradient.take(), None
