"""Operations in which a slice of the result needs only the same slice of each input."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from torchdiet.slabs.frame import AXIS, Frame
from torchdiet.slabs.rules.base import Piece, Rule, Sizes


@dataclass
class Pointwise(Rule):
    """An activation, arithmetic, or a concatenation of channels.

    Attributes:
        function: Takes the slabs, then the operands.
        frame: Set if the operands broadcast against the volumes, and so need our order of axes.
    """

    function: Callable[..., Tensor]
    frame: Frame | None = None
    worth_storing: bool = False
    passes = 2.0

    def compute(self, piece: Piece) -> Tensor:
        operands = list(piece.operands)
        for index, operand in enumerate(operands):
            if self.frame and operand.ndim:
                operand = self.frame.inward(operand[(None,) * (5 - operand.ndim)])
                if operand.shape[AXIS] > 1:
                    operand = operand.narrow(AXIS, piece.want.start, piece.want.size)
                operands[index] = operand
        return self.function(*(tensor.to(piece.dtype) for tensor in (*piece.slabs, *operands)))

    def scratch_bytes(self, sizes: Sizes) -> int:
        return sizes.result


class Affine(Rule):
    """A norm whose statistics are known: a (2, B, C) scale and shift."""

    passes = 3.0

    def compute(self, piece: Piece) -> Tensor:
        scale, shift = piece.operands[0][..., None, None, None]
        return torch.addcmul(shift, piece.slabs[0], scale).to(piece.dtype)

    def scratch_bytes(self, sizes: Sizes) -> int:
        return 2 * sizes.result
