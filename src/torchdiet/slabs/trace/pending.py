"""The operations that have been traced and are not yet computed."""

import weakref
from collections.abc import Callable, Sequence, Set
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad

from torchdiet._torch_private.fake_tensors import FakeTensor
from torchdiet._torch_private.subclasses import become
from torchdiet.slabs.geometry import Geometry
from torchdiet.slabs.graph import Graph, WholeOperation
from torchdiet.slabs.nodes import Node, OpaqueOp, SlabOp
from torchdiet.slabs.protocols import Footprint
from torchdiet.slabs.trace.fake_run import distinct_tensors, meta_like
from torchdiet.slabs.trace.lazy import Lazy
from torchdiet.slabs.trace.resident_bytes import ResidentBytes, storages_in


class Segment(NamedTuple):
    """What was traced between two graph breaks. Most models have only one.

    Attributes:
        given: The tensors of the graph's given nodes.
        resident_bytes: The memory that is in use all through the graph.
        parameters: The given nodes whose gradients `resident_bytes` includes.
        breaks: The calls that ran at once, since the segment before this one.
        later_bytes: What the segments after it will need. It is 0 for the last segment, and
            infinite if it is not known.
        deliver: Takes a node's computed tensor, and gives its values to the model's lazy tensors.
    """

    graph: Graph
    given: dict[Node, Tensor]
    resident_bytes: int
    parameters: set[Node]
    breaks: tuple[WholeOperation, ...]
    later_bytes: float
    deliver: Callable[[Node, Any], Any]


class PendingGraph:
    """Collects nodes, and knows which real tensors they depend on.

    Attributes:
        geometry: The geometry of the model's input.
        effects: The nodes that must run even if nothing reads them.
        draws: Whether any of those draws random numbers. Later draws must then wait their turn.
        reads: The ids of the storages that the nodes will read.
        writes: The ids of the storages that the nodes will write, as a batch norm's statistics.
    """

    def __init__(self, resident: ResidentBytes, geometry: Geometry, device: torch.device) -> None:
        self.resident, self.geometry, self.device = resident, geometry, device
        self.draws = False
        self.effects: list[Node] = []
        self.reads: set[int] = set()
        self.writes: set[int] = set()
        self._lazies: list[weakref.ref[Tensor]] = []
        self._given: dict[int, tuple[Tensor, Node]] = {}

    def node_of(self, tensor: Tensor) -> Node:
        """The node of a lazy tensor, or the given node of a real one."""
        if isinstance(tensor, Lazy):
            return tensor.current()
        if id(tensor) not in self._given:
            if forward_ad.unpack_dual(tensor).tangent is not None:
                raise RuntimeError(
                    "a slabwise model has no forward-mode derivative; for jvp, jacfwd or dual "
                    "tensors, use the model that it wraps"
                )
            node = Node(meta_like(tensor), tensor.requires_grad)
            # A copy of an input or of a trained weight would cost too much. If one is overwritten
            # before backward, autograd raises an error.
            is_weight = (
                isinstance(tensor, nn.Parameter) and tensor.requires_grad and tensor.ndim > 1
            )
            node.may_change = self.resident.may_outlive_the_call(tensor) and not is_weight
            self._given[id(tensor)] = tensor, node
            self.reads |= storage_ids([tensor])
        return self._given[id(tensor)][1]

    def track(self, tensor: Tensor) -> Tensor:
        """Note a tensor that is handed to the model. A lazy one must get values if it is kept."""
        if isinstance(tensor, Lazy):
            self._lazies.append(weakref.ref(tensor))
        return tensor

    def given_tensors(self) -> list[Tensor]:
        """The real tensors that the nodes read."""
        return [tensor for tensor, _ in self._given.values()]

    def reserve(self, layer: str, nbytes: int) -> None:
        """Have the plan count memory that a call has taken and freed, as a first, empty step."""
        nothing, footprint = torch.empty(0, device="meta"), Footprint(scratch_bytes=nbytes)
        node = OpaqueOp(nothing, False, layer, function=lambda: None, footprint=footprint)
        node.position = -1 - len(self.effects)  # before every other node
        self.effects.append(node)

    def held(self) -> list[Lazy]:
        """The lazy tensors that the model, its hooks or its caller still hold."""
        alive = distinct_tensors([ref() for ref in self._lazies])
        return [tensor for tensor in alive if isinstance(tensor, Lazy)]

    def segment(
        self, breaks: Sequence[WholeOperation], later_bytes: float, changing: Set[int]
    ) -> Segment:
        """The pending nodes, ready to be planned and computed.

        Args:
            changing: The ids of storages that the model is about to overwrite. Backward will read
                the given tensors again, so those in such a storage are copied.
        """
        holders: dict[float, list[Lazy]] = {}
        for lazy in self.held():
            holders.setdefault(lazy.current().identity(), []).append(lazy)
        graph = Graph((lazy.current() for lazy in self.held()), self.effects, self.device)
        graph = graph.with_plain(SlabOp.is_view)  # a whole view must share its base's memory
        tensors = {node: tensor for tensor, node in self._given.values()}
        copied = [n for n in graph.nodes if n in tensors and touches([tensors[n]], changing)]
        originals = [tensors[node] for node in copied]
        with torch.enable_grad():
            tensors |= {node: tensors[node].clone() for node in copied}
            given = {node: _without_subclass(tensor) for node, tensor in tensors.items()}

        def deliver(node: Node, value: Any) -> Any:
            self.resident.add_activations(value)
            for lazy in holders.pop(node.identity(), []):
                become(lazy, value)
                value = lazy  # so that the gradient passes through the very tensor that was kept
            return value

        nbytes, parameters = self.resident.during(graph, given)
        nbytes += sum(t.nbytes for t in originals if not self.resident.is_activation(t))
        return Segment(graph, given, nbytes, parameters, tuple(breaks), later_bytes, deliver)

    def clear(self) -> None:
        """Forget every node. A held tensor that has not been given values becomes a meta tensor."""
        for lazy in self.held():
            become(lazy, meta_like(lazy))
        self.draws = False
        for pending in (self._lazies, self._given, self.effects, self.reads, self.writes):
            pending.clear()


def storage_ids(tensors: Sequence[Tensor]) -> set[int]:
    """The ids of the storages under the real tensors among these."""
    return set(map(id, storages_in([t for t in tensors if not isinstance(t, Lazy)])))


def touches(tensors: Sequence[Tensor], storages: Set[int]) -> bool:
    """Whether any of the tensors lies in one of these storages."""
    return bool(storages and storages & storage_ids(tensors))


def _without_subclass(tensor: Tensor) -> Tensor:
    """The tensor as a plain one. MONAI's MetaTensor would redo its bookkeeping for every slab."""
    is_plain = type(tensor) in (Tensor, nn.Parameter, FakeTensor)
    return tensor if is_plain else tensor.as_subclass(Tensor)
