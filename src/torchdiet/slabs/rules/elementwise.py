"""Activations, arithmetic, comparisons and casts.

There is no list of these. The tracer sees which operators a call runs, and PyTorch tags those that
work element by element.
"""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torchdiet.slabs.geometry import AXIS, Geometry
from torchdiet.slabs.nodes import Node, SlabOp
from torchdiet.slabs.protocols import Rule
from torchdiet.slabs.rules.lowering import Call, lowers, named, nodes_in
from torchdiet.slabs.rules.slicewise import slicewise

ELEMENTWISE_LOSSES = named(
    "mse_loss l1_loss smooth_l1_loss huber_loss binary_cross_entropy_with_logits", [F]
)


# `repeat` qualifies too, so long as it leaves the length of the axis that is cut as it is.
@lowers(*named("zeros_like ones_like full_like repeat tile"))
def elementwise(call: Call, *args: Any, **kwargs: Any) -> Node | None:
    """The lowering for a function that broadcasts its arguments against each other."""
    if (function := _out_of_place(call.function)) is None:
        return None
    kwargs.pop("inplace", None)
    shape, nodes = call.like.shape, nodes_in((args, kwargs))

    def spans(node: Node, axis: int) -> bool:
        """Whether the node is as long as the result, along an axis that is counted from the end."""
        return node.like.ndim >= -axis and node.like.shape[axis] == shape[axis]

    # Follow the largest argument that is cut already.
    for leader in sorted(nodes, key=lambda node: (not isinstance(node, SlabOp), -node.nbytes)):
        geometry = call.geometry_of(leader)
        if geometry and spans(leader, axis := geometry.axis - leader.like.ndim):
            break
    else:
        return None

    def geometry_for(like: Tensor) -> Geometry:
        same = like.ndim == leader.like.ndim
        return geometry if geometry and same else Geometry.along(axis + like.ndim, like.ndim)

    call.geometry = geometry_for(call.like)
    volumes = {n: geometry_for(n.like) for n in nodes if spans(n, axis) and n.like.ndim > AXIS}
    operands = [node for node in nodes if node not in volumes]
    rule, node = slicewise(call, function, (args, kwargs), volumes, operands)
    rule.spanning = {index: axis for index, other in enumerate(operands) if spans(other, axis)}
    rule.copies = function.__name__ in ("repeat", "tile")
    # Storing a residual sum spares its readers from recomputing both of its branches.
    rule.worth_storing = (
        sum(volume.requires_grad or type(volume) is not Node for volume in volumes) > 1
    )
    if function.__name__ == "relu":
        rule.in_place = torch.relu_
    elif function is F.leaky_relu and (slope := kwargs.get("negative_slope", 0)) > 0:
        rule.in_place = functools.partial(F.leaky_relu_, negative_slope=slope)
    rule.can_overwrite = rule.in_place is not None
    return node


@lowers(*ELEMENTWISE_LOSSES)
def _unreduced_loss(call: Call, *args: Any, **kwargs: Any) -> Node | None:
    return elementwise(call, *args, **kwargs) if call.like.ndim else None


@functools.cache
def _out_of_place(function: Any) -> Any:
    """A node never changes, so an in-place function is lowered as its out-of-place form."""
    name = function.__name__
    if not name.endswith("_") or (name.endswith("__") and not name.startswith("__i")):
        return function
    if name == "__invert__":
        return function
    space = next((s for s in (Tensor, torch, F) if getattr(s, name, None) == function), None)
    return getattr(space, name.replace("__i", "__") if name.endswith("__") else name[:-1], None)


@lowers(*named("clone contiguous to float double half bfloat16 bool long int", [Tensor]))
def _copy(call: Call, input: Node, *args: Any, **kwargs: Any) -> Node | None:
    if (geometry := call.geometry_of(input)) is None:
        return None
    call.geometry = geometry  # the node has the new type and strides
    return call.slab_op(Rule(), [call.volume(input, geometry)])
