"""The checks on the arguments of `predict` and `labels_from_logits`."""

import operator
from collections.abc import Iterable, Sequence
from numbers import Real
from typing import Any

from torch import Tensor, nn

from torchdiet.prediction.ensemble import Network


def checked_volume(name: str, tensor: Tensor) -> Tensor:
    """A batch of images or volumes, as a plain tensor."""
    if not isinstance(tensor, Tensor):
        kind = type(tensor).__name__
        raise TypeError(f"{name} must be a tensor, not {kind}; try torch.as_tensor({name})")
    if tensor.ndim not in (4, 5) or tensor.numel() == 0:
        raise ValueError(
            f"{name} must be (B, C, H, W) or (B, C, D, H, W) and not empty, but the shape is "
            f"{tuple(tensor.shape)}; a missing batch axis can be added with {name}[None]"
        )
    return tensor.detach().as_subclass(Tensor)


def checked_sides(name: str, value: Any, ndim: int) -> tuple[int, ...]:
    """A `size` or a `window`."""
    try:
        sides = _for_each_axis(name, value, ndim)
        whole = tuple(operator.index(side) for side in sides if not isinstance(side, bool))
    except TypeError:
        whole = ()
    if len(whole) != ndim or min(whole) < 1:
        raise ValueError(f"{name} must be whole numbers of voxels, each at least 1, not {value!r}")
    return whole


def checked_overlap(value: Any, ndim: int) -> tuple[float, ...]:
    """The share of a window that the next one covers too, for each axis."""
    shares = _for_each_axis("overlap", value, ndim)
    if not all(isinstance(share, Real) and 0 <= float(share) < 1 for share in shares):
        raise ValueError(
            f"overlap must be a share of the window, at least 0 and less than 1, not {value!r}"
        )
    return shares


def _for_each_axis(name: str, value: Any, ndim: int) -> tuple[Any, ...]:
    value = value.tolist() if hasattr(value, "tolist") else value
    values = tuple(value) if isinstance(value, list | tuple) else (value,) * ndim
    if len(values) != ndim:
        raise ValueError(
            f"{name} has {len(values)} numbers, {values}, but the input has {ndim} spatial axes "
            "after its batch and channel axes; if it has no batch axis, add one with [None]"
        )
    return values


def checked_mirror(value: Any, ndim: int) -> tuple[int, ...]:
    """The spatial axes to flip."""
    if isinstance(value, bool):
        return tuple(range(ndim * value))
    axes = tuple(value) if isinstance(value, Iterable) else (None,)
    if len(set(axes) & set(range(ndim))) != len(axes):
        raise ValueError(
            f"mirror must be True, False or a list of different spatial axes from 0 to {ndim - 1}, "
            f"not {value!r}"
        )
    return tuple(map(int, axes))


def check_activation(activation: str) -> None:
    """Refuse an unknown activation."""
    if activation not in ("softmax", "sigmoid"):
        raise ValueError(f'activation must be "softmax" or "sigmoid", not {activation!r}')


def checked_networks(net: Any) -> Sequence[Network]:
    """One network, or an ensemble, as a list."""
    nets = list(net) if isinstance(net, list | tuple) or type(net) is nn.ModuleList else [net]
    if not nets or not all(map(callable, nets)):
        kinds = ", ".join(type(one).__name__ for one in nets) or "an empty list"
        raise TypeError(f"net must be a network or a list of networks, not {kinds}")
    return nets
