"""A sweep is one pass along a volume, slab by slab. This module works out what each needs."""

from collections import Counter
from collections.abc import Set
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from torchdiet.slabs.frame import Span
from torchdiet.slabs.graph import Graph, Node, Recipe, in_order
from torchdiet.slabs.rules.convolution import Convolution
from torchdiet.slabs.rules.pointwise import Affine


class Choice(NamedTuple):
    """Which recipes get a whole tensor for their values, and which for their gradients.

    Without the first, each reader recomputes the values. Without the second, each reader sends its
    share of the gradient on through the recipe, and the shares add up further back.
    """

    values: frozenset[Node]
    gradients: frozenset[Node]

    def has_value(self, node: Node) -> bool:
        """Whether a sweep can read it."""
        return node in self.values or not isinstance(node, Recipe)

    def has_gradient(self, node: Node) -> bool:
        """Whether a sweep can add to its gradient."""
        return node in self.gradients or not isinstance(node, Recipe)


@dataclass(frozen=True)
class Route:
    """The nodes that one direction of a sweep visits for each slab.

    Attributes:
        nodes: All of them, in order. The last is the sweep's target.
        computed: Those that it computes.
        read: Those whose stored values it reads.
        pulled: Those that the gradient passes through.
        skipped: Convolutions among these whose results are stored or not needed.
        sinks: Those where the gradient ends up.
    """

    nodes: tuple[Node, ...]
    computed: frozenset[Node]
    read: frozenset[Node]
    pulled: frozenset[Node] = frozenset()
    skipped: frozenset[Node] = frozenset()
    sinks: frozenset[Node] = frozenset()

    @cached_property
    def last_reader(self) -> dict[Node, Node]:
        """For each node, the one after which its slab is no longer needed."""
        return {v: node for node in self.nodes if node in self.computed for v in node.volumes}

    @cached_property
    def disposable(self) -> set[Node]:
        """The outputs of norms that have one reader, and that backward does not need."""
        readers = Counter(volume for node in self.computed for volume in node.volumes)
        recipes = (node for node in self.computed - self.sinks if isinstance(node, Recipe))
        return {node for node in recipes if isinstance(node.rule, Affine) and readers[node] == 1}

    @cached_property
    def inputs(self) -> list[Node]:
        """All the whole tensors that it needs."""
        return list(dict.fromkeys([*self.operands, *in_order(self.read)]))

    @cached_property
    def operands(self) -> list[Node]:
        """The whole tensors that its rules use."""
        used = (
            operand for node in self.nodes if node in self.computed for operand in node.operands
        )
        return list(dict.fromkeys(used))

    def spans(self, want: Span, graph: Graph) -> dict[Node, Span]:
        """The slices of each node that go into some slices of the target, halos included."""
        spans = {self.nodes[-1]: want}
        for node in reversed(self.nodes):
            if isinstance(node, Recipe) and node in self.computed:
                reach = node.rule.reach(spans[node]).within(graph.length(node.volumes[0]))
                for volume in node.volumes:
                    other = spans.get(volume, reach)
                    spans[volume] = Span(min(reach.start, other.start), max(reach.stop, other.stop))
        return spans


def _values_behind(nodes: Set[Node], choice: Choice) -> tuple[set[Node], set[Node]]:
    """What to compute and what to read, for the values of these nodes."""
    computed, read, unvisited = set(), set(), list(nodes)
    while unvisited:
        if choice.has_value(node := unvisited.pop()):
            read.add(node)
        elif node not in computed:
            computed.add(node)
            unvisited += node.volumes
    return computed, read


def forward_route(target: Node, graph: Graph, choice: Choice) -> Route | None:
    """The route that stores `target` or gathers its moments, if either is wanted."""
    if target not in choice.values and target not in graph.moments:
        return None
    computed, read = _values_behind(set(target.volumes), choice)
    computed.add(target)
    return Route(tuple(in_order(computed | read)), frozenset(computed), frozenset(read))


def backward_route(target: Node, graph: Graph, choice: Choice) -> Route | None:
    """The route that passes on the gradient of `target` and of its moments, if either has one."""
    if not target.requires_grad or (target not in choice.gradients and target not in graph.moments):
        return None
    pulled, ends, unvisited = {target}, set(), list(target.volumes)
    while unvisited:
        node = unvisited.pop()
        if choice.has_gradient(node) or not node.requires_grad:
            ends.add(node)
        elif node not in pulled:
            pulled.add(node)
            unvisited += node.volumes
    needed = pulled if target in graph.moments else pulled - {target}
    skipped = {
        node
        for node in pulled
        if isinstance(node, Recipe)
        and isinstance(node.rule, Convolution)
        and (node in choice.values or node not in needed)
    }
    computed, read = _values_behind(ends, choice)
    computed |= pulled
    read = (read - pulled) | (skipped & needed)
    sinks = {node for node in ends if node.requires_grad}
    groups = (frozenset(group) for group in (computed, read, pulled, skipped, sinks))
    return Route(tuple(in_order(computed | read)), *groups)


@dataclass(frozen=True)
class Sweep:
    """Both directions of the sweep that belongs to one recipe."""

    target: Node
    forward: Route | None
    backward: Route | None

    @cached_property
    def visited(self) -> set[Node]:
        """The nodes on which a new decision would change this sweep."""
        routes = filter(None, (self.forward, self.backward))
        return {self.target}.union(*(route.nodes for route in routes))

    @classmethod
    def of(cls, target: Node, graph: Graph, choice: Choice) -> "Sweep":
        """The sweep under this choice. It is empty if the recipe only runs inside others."""
        return cls(
            target, *(route(target, graph, choice) for route in (forward_route, backward_route))
        )


def cut(length: int, thickness: int) -> list[Span]:
    """The slabs of a volume."""
    return [Span(start, min(start + thickness, length)) for start in range(0, length, thickness)]
