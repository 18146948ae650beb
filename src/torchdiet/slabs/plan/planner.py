"""From a graph and a budget to the program that the executor runs."""

import math
from collections.abc import Set
from typing import NamedTuple

from torchdiet._torch_private.devices import cpu_kernel_settings
from torchdiet.caching import LruCache
from torchdiet.patching import no_collections
from torchdiet.slabs.graph import Graph
from torchdiet.slabs.nodes import Node
from torchdiet.slabs.plan import costs
from torchdiet.slabs.plan.forms import without_idle_slabs
from torchdiet.slabs.plan.progress import Progress
from torchdiet.slabs.plan.refusal import budget_error
from torchdiet.slabs.plan.report import Plan, describe, whole_operations
from torchdiet.slabs.plan.schedule import Scheduler
from torchdiet.slabs.plan.search import PolicySearch, default_schedule
from torchdiet.slabs.steps import Program, StorePolicy, steps_of

# A job needs one plan for each input shape, mode and graph break. Each takes a few kilobytes.
_CACHED_PLANS = 64
# Both peaks err on the high side, so a smaller saving than this share may be none at all.
_LEAST_SAVING = 0.1


class _CachedPlan(NamedTuple):
    """Each call traces new nodes, so a cached plan names a node by its index in the graph."""

    values: list[int]
    gradients: list[int]
    thickness: dict[int, tuple[int, int]]
    plan: Plan

    def program(self, graph: Graph) -> Program:
        node = graph.nodes.__getitem__
        policy = StorePolicy(*(frozenset(map(node, s)) for s in (self.values, self.gradients)))
        thickness = {node(index): both for index, both in self.thickness.items()}
        return Program(graph, steps_of(graph, policy), thickness)


class Planner:
    """Plans each graph of one model, and remembers the latest plans."""

    def __init__(self, budget: int | None) -> None:
        self.budget = budget
        self._cache: LruCache[_CachedPlan] = LruCache(_CACHED_PLANS)

    def __reduce__(self) -> tuple[type, tuple[int | None]]:
        return Planner, (self.budget,)  # a pickled model plans afresh

    def __deepcopy__(self, memo: object) -> "Planner":
        return self  # plans depend on shapes alone, so copies of a model can share them

    def plan(
        self, graph: Graph, resident_bytes: int, parameters: Set[Node], later_bytes: float
    ) -> tuple[Program, Plan]:
        """The program for a graph, and its description for the user.

        `resident_bytes` and `parameters` are as for `Scheduler`. The graph leaves `later_bytes` of
        a budget to the graphs that follow it, or else as much as it can. For the last graph that is
        0. If slabs would take no less than the plain model, the program is the plain model's.

        Raises:
            BudgetError: If no plan meets the budget.
        """
        key = graph.signature(), resident_bytes, later_bytes, cpu_kernel_settings()
        if (cached := self._cache.get(key)) is None:
            with no_collections():  # scanning the search's many small objects would take long
                cached = self._cache.put(
                    key, self._search(graph, resident_bytes, parameters, later_bytes)
                )
        form = graph.plain() if cached.plan.is_plain else without_idle_slabs(graph)
        return cached.program(form), cached.plan

    def _search(
        self, traced: Graph, resident_bytes: int, parameters: Set[Node], later_bytes: float
    ) -> _CachedPlan:
        speeds = costs.CPU if traced.device.type == "cpu" else costs.GPU
        limit, tick, whole = self.budget, Progress(traced).tick, whole_operations(traced)
        slabs, plain = (
            Scheduler(form, resident_bytes, parameters, speeds, tick)
            for form in (without_idle_slabs(traced), traced.plain())
        )
        if limit is None:
            schedule, limit = default_schedule(slabs)
            aim = limit
        else:
            schedule = PolicySearch(slabs).within(aim := int(max(limit - later_bytes, 0)))
        graph, unsliced = slabs.graph, plain.schedule(StorePolicy(frozenset(), frozenset()))
        room = math.inf if self.budget is None else aim
        if (
            _saves_nothing(schedule.peak_bytes(aim), unsliced.least_bytes, room)
            or not graph.slab_ops
        ):
            graph, schedule = plain.graph, unsliced
        if self.budget is not None and schedule.least_bytes > limit:
            raise budget_error(limit, schedule, graph, whole, is_last=not later_bytes)
        chosen = schedule.chosen_costs(limit)
        pairs = zip(schedule.phases, chosen, strict=True)
        slices = {(phase.step.node, phase.backward): cost.thickness for phase, cost in pairs}
        thickness: dict[Node, tuple[int, int]] = {
            op: (slices.get((op, False), 0), slices.get((op, True), 0)) for op in graph.slab_ops
        }
        program = Program(graph, schedule.steps, thickness)
        summary = Plan(schedule.peak_bytes(limit), self.budget, whole)
        plan = describe(summary, program, schedule.policy, chosen)
        index = {node: number for number, node in enumerate(graph.nodes)}
        values, gradients = ([index[node] for node in stored] for stored in schedule.policy)
        return _CachedPlan(values, gradients, {index[n]: t for n, t in thickness.items()}, plan)


def _saves_nothing(in_slabs: int, plain: int, room: float) -> bool:
    """Whether the plain model's peak is the lower, or is nearly so and fits in the room."""
    return plain <= in_slabs or (1 - _LEAST_SAVING) * plain <= in_slabs <= plain <= room
