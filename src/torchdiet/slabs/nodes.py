"""The nodes of a graph. A node describes a tensor, and never holds one."""

import itertools
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from torchdiet.slabs.geometry import Geometry
from torchdiet.slabs.protocols import Footprint, Launches, Reduction, Rule

_counter = itertools.count()


@dataclass(eq=False, repr=False)
class Node:
    """A tensor. A bare `Node` is a *given* one, which exists already, as an input or a weight does.

    Attributes:
        like: A meta tensor with the shape, type and strides that the plain model would give it.
        layer: The name of the module whose code made it.
        operands: The nodes that it needs whole.
        volumes: The nodes that it needs only a slab at a time.
        geometry: How it is cut. A whole tensor has none until a slab op reads it as a volume.
        plain: The opaque op that gets the same values by the model's own call, if this is not it.
        may_change: Whether the plain model would let its user overwrite the tensor before backward.
            A sweep that needs such a tensor in backward keeps a copy of it.
        position: Sorting by it puts nodes in the order of the model's code.
    """

    like: Tensor
    requires_grad: bool
    layer: str = ""
    operands: tuple["Node", ...] = ()
    volumes: tuple["Node", ...] = ()
    geometry: Geometry = None  # type: ignore[assignment]
    plain: "OpaqueOp | None" = None
    may_change: bool = True
    position: float = field(default_factory=_counter.__next__)

    def __post_init__(self) -> None:
        self.nbytes = self.like.nbytes

    def kind(self) -> str:
        """The operation's name, for a printed graph."""
        return "given"

    def identity(self) -> float:
        """A key that the node shares with its plain form, and with their copies in other graphs."""
        return (self.plain or self).position

    def bases(self) -> list["Node"]:
        """The node, and those whose memory it shares, ending with the one that owns the memory."""
        return [self]


@dataclass(eq=False, repr=False, kw_only=True)
class SlabOp(Node):
    """A volume that its rule can compute a slab at a time.

    Attributes:
        is_reduced: Whether a `ReductionOp` reads it.
        fused: An op that does the work of this one and of its first volume together. It takes this
            one's place if nothing else needs that volume.
    """

    rule: Rule
    is_reduced: bool = False
    fused: "SlabOp | None" = None

    def kind(self) -> str:
        return type(self.rule).__name__

    def is_view(self) -> bool:
        """Whether the plain model's tensor is a view of another."""
        plain, base = self.plain, self.volumes[0]
        return bool(plain and plain.is_view and plain.operands[0].identity() == base.identity())


@dataclass(eq=False, repr=False, kw_only=True)
class ReductionOp(Node):
    """A reduction of one slab op, which is accumulated during that op's forward sweep."""

    reduction: Reduction

    def kind(self) -> str:
        return type(self.reduction).__name__


@dataclass(eq=False, repr=False, kw_only=True)
class OpaqueOp(Node):
    """The result of `function(*operands)`, computed whole under ordinary autograd.

    Attributes:
        name: The torch function's name. It is empty for our own small operations.
        launches: The kernels that it starts on a GPU.
        is_view: Whether its result lies in the memory of its first operand.
        in_place: For an in-place call, `function` modifies a copy of the first operand, since
            sweeps may read the old values. This one modifies the operand itself.
        is_check: Whether it only checks its operands, and so runs as early as it can.
        is_collective: Whether it waits for other ranks, and so runs as late as it can.
    """

    function: Callable[..., Any]
    name: str = ""
    footprint: Footprint = Footprint()  # noqa: RUF009
    launches: Launches = Launches(1, 2)  # noqa: RUF009
    is_view: bool = False
    in_place: Callable[..., Any] | None = None
    is_check: bool = False
    is_collective: bool = False

    def kind(self) -> str:
        return f"opaque {self.name}".strip()

    def bases(self) -> list[Node]:
        return [self, *self.operands[0].bases()] if self.is_view else [self]

    def saves(self) -> list[Node]:
        """The nodes that autograd keeps for its backward."""
        operands = [self.operands[index] for index in self.footprint.saved_operands]
        return [*operands, self] if self.footprint.saves_result else operands


def copy_of(volume: Node, layer: str) -> SlabOp:
    """A slab op with the same values."""
    like, grad = volume.like, volume.requires_grad
    return SlabOp(like, grad, layer, (), (volume,), volume.geometry, rule=Rule())


def in_order(nodes: Iterable[Node]) -> list[Node]:
    """Nodes in the order of the model's code, which puts each after those that it needs."""
    return sorted(nodes, key=lambda node: node.position)


def needed_by(nodes: Iterable[Node]) -> list[Node]:
    """These nodes and all that they depend on, in order."""
    found, unvisited = set(), list(nodes)
    while unvisited:
        if (node := unvisited.pop()) not in found:
            found.add(node)
            unvisited += [*node.operands, *node.volumes]
    return in_order(found)
