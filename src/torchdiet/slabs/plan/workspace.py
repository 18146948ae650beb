"""The bytes that a sweep needs for one slab, besides the whole tensors."""

from typing import NamedTuple

from torchdiet.slabs.geometry import Span
from torchdiet.slabs.graph import Graph
from torchdiet.slabs.nodes import Node, SlabOp
from torchdiet.slabs.protocols import SlabSizes
from torchdiet.slabs.sweep import Compute, Read, Sink, Sweep

_FLOAT32_BYTES = 4
# Norms and interpolation compute a half-precision slab in float32. A float32 copy of the input and
# one of the result are together four times the size of the result.
_WIDENED_COPIES = 4
_MARGIN = 1.03  # for small tensors that no rule counts


def slab_bytes(node: Node, span: Span, graph: Graph) -> int:
    """The size of these slices of a volume."""
    return node.nbytes // graph.length(node) * span.size


def widened_bytes(node: Node, span: Span, graph: Graph) -> int:
    """The size of these slices in float32, or in their own type if that is wider."""
    return slab_bytes(node, span, graph) * max(1, _FLOAT32_BYTES // node.like.itemsize)


def is_copied(read: Read, graph: Graph) -> bool:
    """Whether the slices are copied. They are contiguous only in one sample of our own layout."""
    return not (read.node.like.shape[0] == 1 and graph.is_internal(read.node))


def _as_wide_as(node: SlabOp, volume: Node) -> int:
    """How many times larger an input becomes, if it is cast to the wider type of the result."""
    is_cast = volume.like.is_floating_point() and node.rule.summed is None
    return max(1, node.like.itemsize // volume.like.itemsize) if is_cast else 1


def sizes_of(action: Compute, graph: Graph) -> SlabSizes:
    """The sizes from which a rule bounds its memory."""
    node, first = action.node, action.node.volumes[0]
    return SlabSizes(
        sum(
            _as_wide_as(node, volume) * slab_bytes(volume, action.have, graph)
            for volume in node.volumes
        ),
        sum(operand.nbytes for operand in node.operands),
        slab_bytes(node, action.span, graph),
        action.have,
        action.span,
        action.is_padded or first.like.dtype != node.like.dtype,
        node.like.dtype,
        graph.device,
    )


class _Slab:
    """The memory of one slab, and how many variables and autograd nodes hold it."""

    __slots__ = ("holders", "nbytes")

    def __init__(self, nbytes: int) -> None:
        self.nbytes, self.holders = nbytes, 0


class _Memory:
    """A running total of bytes, and its peak."""

    def __init__(self) -> None:
        self.level = self.peak = 0

    def hold(self, slab: _Slab) -> _Slab:
        self.level += 0 if slab.holders else slab.nbytes
        slab.holders += 1
        return slab

    def release(self, slab: _Slab) -> None:
        slab.holders -= 1
        self.level -= 0 if slab.holders else slab.nbytes

    def borrow(self, nbytes: int) -> None:
        """Take more bytes for a moment."""
        if self.level + nbytes > self.peak:
            self.peak = self.level + nbytes


class OpBytes(NamedTuple):
    """What a rule says of its memory for some slices of one op."""

    sizes: SlabSizes
    saved: int
    scratch: int
    saves_inputs: bool

    @classmethod
    def of(cls, action: Compute, graph: Graph) -> "OpBytes":
        """Ask the rule."""
        rule, like, sizes = action.node.rule, action.node.like, sizes_of(action, graph)
        scratch = rule.scratch_bytes(sizes)
        if like.itemsize < _FLOAT32_BYTES and like.is_floating_point():
            scratch += _WIDENED_COPIES * sizes.result
        return cls(sizes, rule.saved_bytes(sizes), scratch, rule.saves_inputs(sizes))


Known = dict[tuple[Node, Span], OpBytes]  # many sweeps compute the same slices of the same op


class _Recorded(NamedTuple):
    """An op that autograd will differentiate, and what it holds until then."""

    action: Compute
    sizes: SlabSizes
    scratch: int
    saved: list[_Slab]


def workspace_bytes(sweep: Sweep, span: Span, graph: Graph, known: Known) -> int:
    """An upper bound on the memory that the sweep takes while it works on these slices."""
    memory, target = _Memory(), sweep.target
    recorded = _forward(sweep, span, graph, known, memory)
    size = widened_bytes(target, span, graph)
    if sweep.needs_gradient:
        # The target's gradient lives throughout. In half precision it has a float32 copy too.
        memory.level += size * (2 if target.like.itemsize < _FLOAT32_BYTES else 1)
        _backward(recorded, graph, memory)
        if span.size < graph.length(target):  # the operands' gradients are summed over the slabs
            memory.peak += sum(
                max(node.nbytes, _FLOAT32_BYTES * node.like.numel())
                for node in sweep.differentiated
            )
    elif reader := graph.reductions.get(target):
        memory.borrow(reader.reduction.scratch_bytes(size))
    return int(_MARGIN * memory.peak)


def _forward(
    sweep: Sweep, span: Span, graph: Graph, known: Known, memory: _Memory
) -> list[_Recorded]:
    slabs: dict[Node, _Slab] = {}
    recorded = []
    for action in sweep.actions(span, graph):
        node = action.node
        if isinstance(action, Read):
            nbytes = slab_bytes(node, action.span, graph) if is_copied(action, graph) else 0
            slabs[node] = memory.hold(_Slab(nbytes))
        elif isinstance(action, Sink):
            memory.hold(slabs[node])
        else:
            if (node, action.span) not in known:
                known[node, action.span] = OpBytes.of(action, graph)
            sizes, saved_bytes, scratch, saves_inputs = known[node, action.span]
            rule, inputs = action.node.rule, [slabs[volume] for volume in node.volumes]
            overwrites = action.may_overwrite and rule.can_overwrite
            if overwrites or not (rule.passes or sizes.copies):
                slabs[node] = memory.hold(inputs[0])
            elif node not in slabs:
                slabs[node] = memory.hold(_Slab(0 if action.gradient_only else sizes.result))
            memory.borrow(saved_bytes + scratch)
            if action.needs_gradient:
                saved = [_Slab(saved_bytes), *(inputs if saves_inputs else [])]
                saved += [slabs[node]] if rule.saves_result else []
                recorded.append(_Recorded(action, sizes, scratch, list(map(memory.hold, saved))))
            for volume in set(action.frees):
                memory.release(slabs[volume])
    return recorded


def _backward(recorded: list[_Recorded], graph: Graph, memory: _Memory) -> None:
    gradients: dict[Node, int] = {}  # those that wait for their op's turn
    for action, sizes, scratch, saved in reversed(recorded):
        node = action.node
        memory.level += sum(operand.nbytes for operand in node.operands if operand.requires_grad)
        needs_inputs = any(volume.requires_grad for volume in node.volumes)
        memory.borrow(sizes.inputs * needs_inputs + scratch)
        for slab in saved:
            memory.release(slab)
        freed = gradients.pop(node, 0)
        for volume, held in zip(node.volumes, action.held, strict=True):
            if volume.requires_grad:
                nbytes = slab_bytes(volume, held, graph)
                if held != action.have or volume in gradients:  # it is padded, or added to another
                    memory.borrow(sizes.inputs + nbytes)
                if volume not in gradients:
                    gradients[volume] = nbytes
                    memory.level += nbytes
        memory.level -= freed
