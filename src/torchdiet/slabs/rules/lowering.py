"""Lowering: turning a call of a torch function into a slab op.

A lowering function takes a `Call` and then the torch function's own arguments, with nodes in place
of tensors. It returns the result's node, or None for a case that its rule cannot do in slabs. The
call then becomes an opaque op.
"""

import contextlib
import functools
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from torchdiet._torch_private.pytree import tree_flatten, tree_leaves, tree_unflatten
from torchdiet.slabs.geometry import AXIS, Geometry, contiguous, is_volume
from torchdiet.slabs.nodes import Node, OpaqueOp, ReductionOp, SlabOp, copy_of
from torchdiet.slabs.protocols import Footprint, Launches, Reduction, Rule, SlabInputs

Lowering = Callable[..., Node | None]
Decorated = TypeVar("Decorated", bound=Lowering)

LOWERINGS: dict[Any, Lowering] = {}
_signature = functools.cache(inspect.signature)


@dataclass
class Call:
    """A call of a torch function, and one of its results.

    Attributes:
        like: A meta tensor with the shape, type and strides of the result.
        default: The geometry of the model's input, which whole tensors like it are given too.
        footprint: The memory that the call takes when it is computed whole.
        index: Which of the call's results this is.
        autocast: Makes a context with the autocast mode that the call was made in.
        geometry: The geometry of the result, which the lowering chooses.
        has_effect: A lowering sets this if the node must run even when its result is not used.
    """

    function: Any
    like: Tensor
    requires_grad: bool
    layer: str
    default: Geometry
    footprint: Footprint = Footprint()  # noqa: RUF009
    index: int = 0
    autocast: Callable[[], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext
    is_in_place: bool = False
    device: torch.device = None  # type: ignore[assignment]
    geometry: Geometry = None  # type: ignore[assignment]
    has_effect: bool = False

    def slab_op(self, rule: Rule, volumes: Sequence[Node], *operands: Node | None) -> SlabOp:
        """The node for the result. Operands that are None, such as a missing bias, are left out."""
        inputs = tuple(filter(None, operands)), tuple(volumes)
        return SlabOp(self.like, self.requires_grad, self.layer, *inputs, self.geometry, rule=rule)

    def geometry_of(self, node: Node) -> Geometry | None:
        """How a tensor would be cut, or None if it is whole and unlike the model's input."""
        if isinstance(node, SlabOp):
            return node.geometry
        is_like_input = is_volume(node.like) and node.like.ndim == len(self.default.order)
        return self.default if is_like_input else None

    def spatial_geometry_of(self, node: Node) -> Geometry:
        """How to cut a (B, C, ...) tensor so that its batch and its channels come first."""
        geometry = self.geometry_of(node)
        if geometry is None or geometry.axis < AXIS:
            return Geometry.of(node.like.shape)
        is_in_order = geometry.order[:AXIS] == (0, 1)
        return geometry if is_in_order else Geometry.along(geometry.axis, node.like.ndim)

    def volume(self, node: Node, geometry: Geometry) -> Node:
        """The node, or one with the same values, in this geometry."""
        node.geometry = node.geometry or geometry
        if node.geometry == geometry:
            return node
        like, grad = node.like, node.requires_grad
        if isinstance(node, SlabOp) and node.geometry.axis == geometry.axis:
            rule = Reorder(node.geometry, geometry)
            return SlabOp(like, grad, self.layer, (), (node,), geometry, rule=rule)
        # To be cut along another axis, it must be whole.
        alias = torch.ops.aten.alias
        name = "a cut along another axis" if isinstance(node, SlabOp) else ""
        return OpaqueOp(
            like, grad, self.layer, (node,), (), geometry, function=alias, name=name, is_view=True
        )

    def reduced(self, volume: Node, reduction: Reduction, like: Tensor) -> ReductionOp:
        """The node for a reduction of a volume."""
        # A reduction runs in the sweep of a slab op, and each sweep serves only one.
        if not isinstance(volume, SlabOp) or volume.is_reduced or volume.is_view():
            volume = copy_of(volume, self.layer)
        volume.is_reduced = True
        grad = volume.requires_grad and self.requires_grad
        return ReductionOp(like, grad, self.layer, volumes=(volume,), reduction=reduction)


@dataclass
class Reorder(Rule):
    """Puts a slab into another geometry that cuts the same axis."""

    before: Geometry
    after: Geometry
    passes = 3.0
    launches = Launches(1, 0)

    def compute(self, inputs: SlabInputs) -> Tensor:
        return contiguous(self.after.to_slab_order(self.before.to_user_order(inputs.slab)))


def named(names: str, namespaces: Sequence[Any] = (torch, F, Tensor)) -> list[Any]:
    """The functions and methods with these names, wherever they exist."""
    pairs = ((space, name) for space in namespaces for name in names.split())
    return [getattr(space, name) for space, name in pairs if hasattr(space, name)]


def lowers(*functions: Any) -> Callable[[Decorated], Decorated]:
    """Register the decorated function as the lowering of these torch functions."""

    def register(lowering: Decorated) -> Decorated:
        LOWERINGS.update(dict.fromkeys(functions, lowering))
        return lowering

    return register


def lowers_spatial(*functions: Any, ndim: int = 0) -> Callable[[Decorated], Decorated]:
    """As `lowers`, for functions of a (B, C, ...) volume, which must be cut along a spatial axis.

    The lowering finds `call.geometry` set, and its `input` in that geometry.

    Args:
        ndim: If given, an input with another number of axes is not lowered. It has no batch axis.
    """

    def register(lowering: Decorated) -> Decorated:
        def with_geometry(call: Call, input: Node, *args: Any, **kwargs: Any) -> Node | None:
            like = input.like
            is_supported = like.is_floating_point() and like.ndim == (ndim or like.ndim)
            if not (is_supported and is_volume(like) and is_volume(call.like)):
                return None
            call.geometry = call.spatial_geometry_of(input)
            return lower(lowering, call, (call.volume(input, call.geometry), *args), kwargs)

        lowers(*functions)(with_geometry)
        return lowering

    return register


def lower(lowering: Lowering, call: Call, args: Any, kwargs: dict[str, Any]) -> Node | None:
    """The node that a lowering makes, or None."""
    return lowering(call, *args, **kwargs) if accepts(lowering, (call, *args), kwargs) else None


def accepts(function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> bool:
    """Whether a lowering or a decomposition knows every parameter that a call uses."""
    try:
        _signature(function).bind(*args, **kwargs)
    except TypeError:
        return False
    return kwargs.get("out") is None


def nodes_in(nest: Any) -> list[Node]:
    """The distinct nodes in a nest of arguments."""
    return list(dict.fromkeys(leaf for leaf in tree_leaves(nest) if isinstance(leaf, Node)))


def binder(nest: Any, nodes: Sequence[Node]) -> Callable[..., Any]:
    """A function that takes a tensor for each of `nodes`, and gives `nest` with them in place."""
    leaves, structure = tree_flatten(nest)
    places = {i: nodes.index(leaf) for i, leaf in enumerate(leaves) if isinstance(leaf, Node)}

    def bind(*tensors: Tensor) -> Any:
        bound = [tensors[places[i]] if i in places else leaf for i, leaf in enumerate(leaves)]
        return tree_unflatten(bound, structure)

    return bind
