"""The search from growth to findings."""

from collections.abc import Iterator

from torch import Tensor

from torchdiet.leaks.explain import chained_graphs, holders
from torchdiet.leaks.explain.causes import Evidence
from torchdiet.leaks.explain.heap import Heap, Rank
from torchdiet.leaks.explain.names import Name
from torchdiet.leaks.explain.reference_cycles import held_by_cycles
from torchdiet.leaks.explain.step_marks import StepMarks
from torchdiet.leaks.explain.summary import Held, make_finding
from torchdiet.leaks.findings import HIDDEN, NODES, Finding
from torchdiet.leaks.watch.allocations import AllocationTracker
from torchdiet.leaks.watch.trends import Growth, Rates
from torchdiet.measure.graphs.walk import follow_graphs

_NOT_FOUND = Name("", "not found among closures, locals, globals or what they refer to")


def explain_growth(
    heap: Heap, growth: Growth, tracker: AllocationTracker, scan: list[Tensor], in_libraries: bool
) -> list[Finding]:
    """Account for all of the growth: one finding for each holder, and one for what has none.

    Args:
        heap: The program's variables, not explored yet.
        growth: What grows.
        tracker: Knows where and when each storage and node was made.
        scan: The tensors that Python can see.
        in_libraries: Whether the search may go on into the global variables of libraries.
    """
    tensors, nodes = follow_graphs(scan)
    alive = dict(zip(map(id, nodes), tracker.add_scanned(tensors, nodes), strict=True))
    alive |= tracker.storages
    growing = {key: allocation for key, allocation in alive.items() if growth.steps_of(allocation)}
    links = chained_graphs.newest_links(nodes, alive, growth)

    # Libraries have a million objects. Search them only for what the user's code does not explain.
    for rank in [Rank.GRAPHS, Rank.LIBRARY_LOCALS, *[Rank.LIBRARIES] * in_libraries]:
        heap.explore(rank)
        marks = StepMarks(heap, growth, growing, links)
        groups = holders.group_holders(marks)
        unexplained = set(growing).difference(*(group.held for group in groups))
        link_is_missing = any(group.evidence.is_computed_from_chain for group in groups)
        if not link_is_missing and not marks.span_the_run(unexplained):
            break

    found = []
    lasting = set[int]().union(*(g.held for g in groups if g.evidence.kind != "bounded"))
    for group in groups:
        held = group.held
        if group.evidence.kind == "bounded":  # what a real leak holds too is charged to that leak
            held = {key: item for key, item in held.items() if key not in lasting}
        found.append((group.evidence, holders.names_of(marks, group.members), held))
    if marks.span_the_run(unexplained):
        found += _without_a_variable(marks, unexplained, tensors)
    return [
        make_finding(evidence, names, held.values(), growth.rates_of)
        for evidence, names, held in found
        if marks.span_the_run(held)
    ]


def _without_a_variable(
    marks: StepMarks, keys: set[int], tensors: list[Tensor]
) -> Iterator[tuple[Evidence, list[Name], dict[int, Held]]]:
    """Account for growth that no variable holds: first by reference cycles, then as unknown."""
    growing = {key: marks.growing[key] for key in keys}
    cycles = held_by_cycles(tensors, growing, lambda item, _: marks.heap.is_unreached(item))
    for name, held in cycles.items():
        if marks.span_the_run(held):
            yield Evidence("collection" if name.text else "unknown", in_cycle=True), [name], held
            keys -= held.keys()
    newest_first = sorted(keys, key=lambda key: -growing[key].step)
    held = {k: Held(growing[k], NODES if growing[k].site.is_node else HIDDEN) for k in newest_first}
    yield Evidence("unknown"), [_NOT_FOUND], held


def freed_before_the_search(rates: Rates) -> Finding:
    """The finding for growth that was counted, but was gone when the search ran."""
    name = Name("", "not found: the memory was freed before the search")
    return make_finding(Evidence("unknown"), [name], [], lambda _: rates)
