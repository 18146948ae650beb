"""What a forward pass is going to compute."""

import dataclasses
from collections import Counter
from collections.abc import Callable, Iterable, Sequence, Set
from typing import NamedTuple

import torch

from torchdiet.display.units import format_shape
from torchdiet.slabs.nodes import Node, OpaqueOp, ReductionOp, SlabOp, copy_of, needed_by
from torchdiet.slabs.order import running_order

LOSS_LAYER = "loss"  # the layer to which the operations of a wrapper's loss are attributed


class WholeOperation(NamedTuple):
    """An opaque op or a graph break, as a plan reports it, and the bytes that it needs whole."""

    name: str
    layer: str
    nbytes: int


class Graph:
    """The nodes that `results` and `effects` depend on, in the order in which they will run.

    Args:
        results: The nodes of tensors that the model or its hooks still hold.
        effects: Nodes that must run even if nothing reads them, such as a batch norm.

    Attributes:
        exposed: The nodes that code other than a sweep reads, which must be stored whole.
        reductions: The reduction of each slab op that has one.
        shared: The nodes whose memory the user can reach, and may overwrite before backward.
    """

    def __init__(
        self, results: Iterable[Node], effects: Sequence[Node], device: torch.device
    ) -> None:
        self.results, self.effects, self.device = set(results), list(effects), device
        nodes = needed_by([*self.results, *effects])
        if _fuse(nodes, self.results):
            nodes = needed_by([*self.results, *effects])
        self.nodes = running_order(nodes, effects)
        # Hooks and `autograd.grad` must see a result's whole gradient. The part that comes through
        # a reduction is added inside the sweep, out of their sight, so a copy is reduced instead.
        reductions = [node for node in self.nodes if isinstance(node, ReductionOp)]
        owners = {node.bases()[-1] for node in self.results}
        for node in reductions:
            if node.volumes[0] in owners:
                node.volumes = (copy_of(node.volumes[0], node.layer),)
                node.volumes[0].position = node.position - 0.5
                self.nodes.insert(self.nodes.index(node), node.volumes[0])
        self.slab_ops = [node for node in self.nodes if isinstance(node, SlabOp)]
        self.exposed = self.results.union(*(node.operands for node in self.nodes))
        self.reductions = {node.volumes[0]: node for node in reductions}
        owners.update(node for node in self.nodes if type(node) is Node)
        self.shared = {n for n in self.nodes if (o := n.bases()[-1]) in owners and o.may_change}
        # The planner asks for these many thousands of times.
        volumes = (node for op in self.slab_ops for node in (op, *op.volumes))
        self._lengths = {node: node.like.shape[node.geometry.axis] for node in volumes}

    def length(self, volume: Node) -> int:
        """The number of slices along the axis that is cut."""
        return self._lengths[volume]

    def is_internal(self, node: Node) -> bool:
        """Whether only sweeps read the node, so that it is stored in the layout that suits them."""
        return isinstance(node, SlabOp) and node not in self.exposed

    def with_plain(self, chosen: Callable[[SlabOp], bool]) -> "Graph":
        """The graph in which the chosen slab ops are opaque, wherever they must be whole anyway.

        That makes their inputs whole too, so each of those is considered in turn.
        """
        exposed, replaced = set(self.exposed), set()
        for op in reversed(self.slab_ops):
            if op in exposed and op.plain and op not in self.reductions and chosen(op):
                replaced.add(op)
                exposed.update(op.volumes, op.plain.operands)
        return self._replacing(replaced.__contains__) if replaced else self

    def plain(self) -> "Graph":
        """The graph of the plain model, which has only opaque ops."""
        return self._replacing(lambda _: True, in_place=True)

    def _replacing(self, is_replaced: Callable[[Node], bool], in_place: bool = False) -> "Graph":
        """A copy in which some nodes have their plain forms.

        Args:
            in_place: Whether in-place calls may modify their operands, as no sweep will read those.
        """
        # A plain form names its operands as they were traced, and this graph may hold copies.
        ours = {node.identity(): node for node in self.nodes}
        copies: dict[float, Node] = {}

        def copies_of(nodes: Iterable[Node]) -> tuple[Node, ...]:
            return tuple(copies[node.identity()] for node in nodes)

        unvisited = [*self.results, *self.effects]
        while unvisited:  # not by recursion, since a graph can be thousands of nodes deep
            key = unvisited[-1].identity()
            node = ours.get(key, unvisited[-1])
            old = node.plain if node.plain and is_replaced(node) else node
            if missing := [n for n in (*old.operands, *old.volumes) if n.identity() not in copies]:
                unvisited += missing
                continue
            unvisited.pop()
            if key not in copies:
                copies[key] = new = old if type(old) is Node else dataclasses.replace(old)
                new.operands, new.volumes = copies_of(old.operands), copies_of(old.volumes)
                new.geometry, new.may_change = node.geometry, node.may_change
                if in_place and isinstance(new, OpaqueOp) and new.in_place:
                    new.function, new.is_view = new.in_place, True
        return Graph(copies_of(self.results), copies_of(self.effects), self.device)

    def signature(self) -> tuple[object, ...]:
        """A key that is equal for two graphs that can share a plan."""
        index = {node: number for number, node in enumerate(self.nodes)}
        nodes = tuple(
            (
                node.rule.signature() if isinstance(node, SlabOp) else node.kind(),
                getattr(node.plain or node, "footprint", None),
                (node.like.shape, node.like.dtype, node.requires_grad, node.geometry),
                (node in self.results, node in self.shared),
                tuple(index[other] for other in node.operands + node.volumes),
            )
            for node in self.nodes
        )
        return self.device, nodes

    def __str__(self) -> str:
        names = {node: f"%{number}" for number, node in enumerate(self.nodes)}
        lines = []
        for node, name in names.items():
            inputs = ", ".join(names[other] for other in node.volumes + node.operands)
            lines.append(f"{name}: {format_shape(node.like.shape)} = {node.kind()}({inputs})")
        return "\n".join(lines)


def _fuse(nodes: Sequence[Node], results: Set[Node]) -> bool:
    """Point reductions at the fused forms of their ops, where that is allowed. Says if any was."""
    readers = Counter(other for node in nodes for other in (*node.operands, *node.volumes))
    found = False
    for node in nodes:
        op = node.volumes[0] if isinstance(node, ReductionOp) else None
        if not (isinstance(op, SlabOp) and op.fused):
            continue
        if readers[op.volumes[0]] == 1 and op.volumes[0] not in results:
            node.volumes, found = (op.fused,), True
    return found
