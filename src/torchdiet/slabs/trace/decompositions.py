"""Functions that need no rule, because they can be written in terms of others that have one.

A decomposition takes the torch function's own arguments, and is traced as the model's code is. It
returns None for a case that it does not cover.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torchdiet.slabs.geometry import AXIS, Geometry
from torchdiet.slabs.nodes import SlabOp
from torchdiet.slabs.rules import dropout
from torchdiet.slabs.rules.elementwise import ELEMENTWISE_LOSSES
from torchdiet.slabs.rules.lowering import accepts, named
from torchdiet.slabs.trace.lazy import Lazy

Decomposition = Callable[..., Tensor | None]

DECOMPOSITIONS: dict[Any, Decomposition] = {}


def _decomposes(*functions: Any, ndim: int = 0) -> Callable[[Decomposition], Decomposition]:
    """Register a decomposition. Given `ndim`, it leaves out an input that has no batch axis."""

    def register(decomposition: Decomposition) -> Decomposition:
        def checked(input: Tensor, *args: Any, **kwargs: Any) -> Tensor | None:
            applies = ndim in (0, input.ndim) and accepts(decomposition, (input, *args), kwargs)
            return decomposition(input, *args, **kwargs) if applies else None

        DECOMPOSITIONS.update(dict.fromkeys(functions, checked))
        return decomposition

    return register


def _geometry(tensor: Tensor) -> Geometry | None:
    """How a tensor is cut, or None if it is whole."""
    node = tensor.current() if isinstance(tensor, Lazy) else None
    return node.geometry if isinstance(node, SlabOp) else None


@_decomposes(F.dropout)
def _dropout(input: Tensor, p: float, training: bool, inplace: bool) -> Tensor | None:
    if p == 1 or input.ndim <= AXIS:
        return None
    axis = geometry.channels if (geometry := _geometry(input)) else 1
    bits = dropout.draw_bits(input, p, axis)
    return dropout.dropout_with(input, bits, p, axis, inplace=inplace)


@_decomposes(F.dropout2d, ndim=4)
@_decomposes(F.dropout3d, ndim=5)
def _channel_dropout(input: Tensor, p: float, training: bool, inplace: bool) -> Tensor | None:
    if p == 1:
        return None
    factors = dropout.draw_channel_factors(input, p)
    return input.mul_(factors) if inplace else input * factors


def _is_global(size: int | Sequence[int]) -> bool:
    return all(n == 1 for n in (size if isinstance(size, Sequence) else [size]))


@_decomposes(F.adaptive_avg_pool2d, ndim=4)
@_decomposes(F.adaptive_avg_pool3d, ndim=5)
def _global_average(input: Tensor, output_size: Any) -> Tensor | None:
    if not (_geometry(input) and _is_global(output_size)):
        return None
    return input.mean(tuple(range(2, input.ndim)), keepdim=True)


@_decomposes(F.adaptive_max_pool2d, ndim=4)
@_decomposes(F.adaptive_max_pool3d, ndim=5)
def _global_maximum(input: Tensor, output_size: Any, return_indices: bool = False) -> Tensor | None:
    geometry = _geometry(input)
    if not (geometry and geometry.axis >= AXIS and _is_global(output_size)):
        return None
    values, places = input.movedim(geometry.axis, AXIS).flatten(AXIS + 1).max(-1)
    # Among equal values the first in the whole volume gets the gradient, as in PyTorch.
    length, inner = values.shape[-1], math.prod(input.shape[geometry.axis + 1 :])
    places = (places // inner * length + torch.arange(length, device=input.device)) * inner
    is_largest = (values == values.amax(-1, keepdim=True)) | values.isnan()
    first = places.masked_fill(~is_largest, input.numel()).argmin(-1, keepdim=True)
    return values.gather(-1, first).view(*input.shape[:AXIS], *[1] * (input.ndim - AXIS))


@_decomposes(*named("var"))
def _variance(
    input: Tensor,
    dim: Any = None,
    unbiased: bool = True,
    keepdim: bool = False,
    *,
    correction: float | None = None,
) -> Tensor | None:
    dims = [dim] if type(dim) is int else list(dim) if isinstance(dim, Sequence) else []
    geometry = _geometry(input)
    if not (geometry and geometry.axis in [d % input.ndim for d in dims]):
        return None
    count = math.prod(input.shape[d] for d in dims) - (
        unbiased if correction is None else correction
    )
    wide = input.to(torch.promote_types(input.dtype, torch.float32))
    squares = (wide - wide.mean(dims, keepdim=True)).square()
    return (squares.sum(dims, keepdim=keepdim) / max(count, 0)).to(input.dtype)


@_decomposes(F.pixel_shuffle, ndim=4)
def _pixel_shuffle(input: Tensor, upscale_factor: int) -> Tensor | None:
    if not _geometry(input):
        return None
    (batch, _, height, width), n = input.shape, upscale_factor
    blocks = input.reshape(batch, -1, n, n, height, width).permute(0, 1, 4, 2, 5, 3)
    return blocks.reshape(batch, -1, height * n, width * n).clone()  # or it might be a view


@_decomposes(F.pixel_unshuffle, ndim=4)
def _pixel_unshuffle(input: Tensor, downscale_factor: int) -> Tensor | None:
    if not _geometry(input):
        return None
    (batch, _, height, width), n = input.shape, downscale_factor
    blocks = input.reshape(batch, -1, height // n, n, width // n, n).permute(0, 1, 3, 5, 2, 4)
    return blocks.reshape(batch, -1, height // n, width // n).clone()


def _mean_or_sum(function: Any, divides_by_weights: bool) -> None:
    """Register a loss that has a term for each element, as those terms and their mean or sum."""

    @_decomposes(function)
    def decomposition(input: Tensor, target: Tensor, reduction: str, **options: Any) -> Any:
        is_legacy = options.get("size_average") is not None or options.get("reduce") is not None
        is_legacy |= reduction not in ("none", "mean", "sum")
        if is_legacy or not (_geometry(input) or _geometry(target)):
            return None
        weight = options.pop("weight", None)
        if reduction == "none" and weight is None:
            return None
        terms = function(input, target, reduction="none", **options)
        terms = terms if weight is None else terms * weight
        if reduction == "mean" and divides_by_weights and weight is not None:
            wide = torch.promote_types(terms.dtype, torch.float32)
            return (terms.sum(dtype=wide) / weight.sum(dtype=wide)).to(terms.dtype)
        return terms if reduction == "none" else getattr(terms, reduction)()


for _loss in ELEMENTWISE_LOSSES:
    _mean_or_sum(_loss, divides_by_weights=_loss in (F.mse_loss, F.l1_loss))

# These use only the shape or the type of their second tensor, which therefore need not be computed.
_decomposes(Tensor.expand_as)(lambda input, other: input.expand(other.shape))
_decomposes(Tensor.view_as)(lambda input, other: input.view(other.shape))
_decomposes(Tensor.reshape_as)(lambda input, other: input.reshape(other.shape))
_decomposes(Tensor.type_as)(lambda input, other: input.to(other.device, other.dtype))


@_decomposes(Tensor.to)
def _to(input: Tensor, other: Any) -> Tensor | None:
    return input.type_as(other) if isinstance(other, Tensor) else None
