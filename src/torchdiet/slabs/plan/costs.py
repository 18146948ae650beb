"""The time of a sweep, for each thickness of slab.

Thin slabs need less memory but more time, since each recomputes its halo and pays for its calls.
"""

import math
from functools import cache, cached_property
from typing import NamedTuple

from torchdiet.display.units import MiB
from torchdiet.slabs.geometry import Span
from torchdiet.slabs.graph import Graph
from torchdiet.slabs.nodes import Node
from torchdiet.slabs.plan import workspace
from torchdiet.slabs.sweep import Compute, Read, Sweep

# Memory traffic is counted in passes: reads or writes of as many bytes as a tensor has. These are
# rough counts of what the code does, with an extra pass for strided access or for fresh pages.
_PASSES_TO_COPY = 3  # a slab or a weight into another layout, or a slab into a whole gradient
_PASSES_TO_FILL = 4  # a newly allocated whole tensor
_PASSES_TO_STORE = 2  # a slab of the target, in forward
_PASSES_TO_START_BACKWARD = 4  # reading or computing the gradient of a slab of the target
_SAMPLED_SLABS = 3  # the middle one, and one at each end
_MOST_SLABS = 4096  # in one sweep; thinner slabs would save next to nothing, and take long


class Speeds(NamedTuple):
    """A model of how long a device takes.

    Attributes:
        multiply_adds: Per second.
        bytes: Read or written per second.
        call: Seconds for each call of a rule, during which nothing is computed.
        launch: Seconds for Python to queue a kernel, during which earlier kernels run.
        cache_bytes: Tensors larger than this move at half the speed.
    """

    multiply_adds: float
    bytes: float
    call: float = 0.0
    launch: float = 0.0
    cache_bytes: float = math.inf

    def seconds_to_fill(self, nbytes: int) -> float:
        """The time to allocate and fill whole tensors of this size."""
        return _PASSES_TO_FILL * nbytes / self.bytes

    def slowdown(self, nbytes: int) -> int:
        """How many times longer a byte takes in a tensor of this size than in a small one."""
        return 2 if nbytes > self.cache_bytes else 1


# Round figures for a CPU with a few cores and a last-level cache of some tens of MiB.
CPU = Speeds(5e10, 1.5e10, call=3e-4, cache_bytes=24 * MiB)
# The data sheet of Colab's T4 gives 8.1 TFLOPS in float32, and 320 GB/s. A launch gets a tenth of
# `CPU.call`, which covers several kernels and oneDNN's set-up. None of this is fitted to a GPU.
GPU = Speeds(4e12, 3.2e11, launch=3e-5)


class Cost(NamedTuple):
    """What a sweep costs at one thickness of slab, or what an opaque op costs."""

    seconds: float
    workspace: int
    thickness: int = 0
    multiply_adds: float = 0.0
    launches: int = 0


_Work = tuple[float, float, int]  # seconds, multiply-adds and launches


class WorkModel:
    """The work for one slab of a sweep. Many sweeps compute the same slices of the same op."""

    def __init__(self, graph: Graph, speeds: Speeds) -> None:
        self.graph, self.speeds = graph, speeds
        self.op_bytes: workspace.Known = {}
        self._known: dict[tuple[Node, Span, bool, bool], _Work] = {}

    def of_slab(self, sweep: Sweep, slab: Span) -> _Work:
        """The work to get these slices of the target."""
        spans = sweep.spans(slab, self.graph)
        parts = [self._of_moving(sweep, spans)]
        for op in sweep.ops:
            key = op, spans[op], op in sweep.needs_gradient, op in sweep.gradient_only
            if (work := self._known.get(key)) is None:
                work = self._known[key] = self._of_computing(sweep.compute(op, spans, self.graph))
            parts.append(work)
        seconds, multiply_adds, launches = map(sum, zip(*parts, strict=True))
        return seconds, multiply_adds, launches

    def _of_computing(self, action: Compute) -> _Work:
        rule, sizes, speeds = action.node.rule, workspace.sizes_of(action, self.graph), self.speeds
        times = (not action.gradient_only) + rule.backward_work * action.needs_gradient
        copied = rule.copied_bytes(sizes)  # written once and read once
        moved = (
            rule.passes * sizes.result * speeds.slowdown(max(sizes.result, sizes.inputs))
            + _PASSES_TO_COPY * sizes.operands
            + 2 * copied * speeds.slowdown(copied)
        )
        multiply_adds = rule.multiply_adds * sizes.result / action.node.like.itemsize
        seconds = multiply_adds / speeds.multiply_adds + moved / speeds.bytes + speeds.call
        launches = rule.launches.forward + rule.launches.backward * action.needs_gradient
        return times * seconds, times * multiply_adds, launches

    def _of_moving(self, sweep: Sweep, spans: dict[Node, Span]) -> _Work:
        """The work to take slabs from whole tensors, and to put them back."""
        graph = self.graph
        copied = [n for n in sweep.read if workspace.is_copied(Read(n, spans[n]), graph)]
        copied += sweep.sinks
        moved = _PASSES_TO_COPY * sum(workspace.slab_bytes(n, spans[n], graph) for n in copied)
        launches = len(copied)
        size = workspace.widened_bytes(sweep.target, spans[sweep.target], graph)
        if sweep.needs_gradient:
            # It takes in the target's gradient, and adds to the gradient of each operand.
            moved += _PASSES_TO_START_BACKWARD * size
            launches += 2 + len(sweep.differentiated)
        else:
            moved += _PASSES_TO_STORE * size
            launches += 1
            if reader := graph.reductions.get(sweep.target):
                moved += 2 * reader.reduction.scratch_bytes(size)  # written once and read once
                launches += reader.reduction.launches
        return moved / self.speeds.bytes, 0.0, launches


class FixedCost:
    """The one way to run an opaque op. It has the attributes of `SweepCosts`."""

    def __init__(self, cost: Cost) -> None:
        self._cost, self.least_seconds = cost, cost.seconds
        self.least_workspace = self.rough_workspace = cost.workspace

    def within(self, room: float) -> Cost:
        """Its cost, whatever the room."""
        return self._cost


class SweepCosts:
    """The ways to run a sweep. Most sweeps are soon rejected, so each figure is found on demand.

    Attributes:
        rough_workspace: The bytes for the middle one of the thinnest slabs. It ranks policies.
    """

    def __init__(self, sweep: Sweep, work: WorkModel) -> None:
        self._sweep, self._graph, self._work = sweep, work.graph, work
        self._length = work.graph.length(sweep.target)
        self._thicknesses = _thicknesses(self._length)
        self._workspaces: dict[int, tuple[int, int]] = {}  # the bytes, and the slabs tried so far
        self.rough_workspace = self._workspace(self._thicknesses[0], room=0)

    @cached_property
    def least_workspace(self) -> int:
        """The bytes that the thinnest slabs need."""
        return self._workspace(self._thicknesses[0])

    @cached_property
    def least_seconds(self) -> float:
        """The time with the fastest slabs."""
        return self._by_speed[0].seconds

    def within(self, room: float) -> Cost:
        """The fastest cost whose workspace fits in these bytes, or is no more than the least."""
        room = max(room, self.least_workspace)
        for seconds, _, thickness, multiply_adds, launches in self._by_speed:
            if (nbytes := self._workspace(thickness, room)) <= room:
                return Cost(seconds, nbytes, thickness, multiply_adds, launches)
        raise AssertionError("the thinnest slabs always fit")

    @cached_property
    def _by_speed(self) -> list[Cost]:
        return sorted(map(self._time, self._thicknesses))

    def _slabs(self, thickness: int) -> list[Span]:
        """The middle slab, and then those at the ends."""
        last = (self._length - 1) // thickness
        starts = {last // 2 * thickness: None, 0: None, last * thickness: None}
        return [Span(start, min(start + thickness, self._length)) for start in starts]

    def _time(self, thickness: int) -> Cost:
        """The cost without its workspace. The middle slab stands for all."""
        middle = self._slabs(thickness)[0]
        seconds, multiply_adds, launches = self._work.of_slab(self._sweep, middle)
        count = math.ceil(share := self._length / thickness)
        full_slabs = (count + share) / 2  # a thinner last slab counts for less than one
        # A GPU computes while the host launches kernels, so the slower of the two sets the pace.
        seconds = max(seconds * full_slabs, launches * count * self._work.speeds.launch)
        return Cost(seconds, 0, thickness, multiply_adds * share, launches * count)

    def _workspace(self, thickness: int, room: float = math.inf) -> int:
        """The most that any slab needs, or the first figure that is found to exceed the room.

        The end slabs are padded, so they may need more bytes than the middle one.
        """
        most, count = self._workspaces.get(thickness, (0, 0))
        while count < _SAMPLED_SLABS and most <= room:
            for slab in self._slabs(thickness)[count : count + 1]:
                most = max(
                    most,
                    workspace.workspace_bytes(self._sweep, slab, self._graph, self._work.op_bytes),
                )
            count += 1
            self._workspaces[thickness] = most, count
        return most


@cache
def _thicknesses(length: int) -> list[int]:
    """1, 2, 3, 4, 6, 8, 12 and so on: few to price, and at most 1.5 times apart after the first."""
    series = {1} | {base << shift for base in (2, 3) for shift in range(length.bit_length())}
    return sorted({min(each, length) for each in series if each * _MOST_SLABS >= length})
