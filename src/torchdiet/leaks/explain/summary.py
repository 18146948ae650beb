"""What a holder keeps alive and by which route, summed up in a `Finding`."""

import collections
from collections.abc import Callable, Collection, Iterable
from typing import Any, NamedTuple

from torchdiet._torch_private.storages import element_bytes, storages_of
from torchdiet.leaks.explain.causes import Evidence, advice, settle
from torchdiet.leaks.explain.heap import Heap, Kind
from torchdiet.leaks.explain.names import Name
from torchdiet.leaks.findings import DIRECT, NODES, SAVED, VIEW, Finding, Source, bytes_by
from torchdiet.leaks.watch.allocations import Allocation, Allocations
from torchdiet.leaks.watch.trends import Rates

RatesOf = Callable[[Iterable[Allocation]], Rates]

_SCALAR_BYTES = 16  # a complex128, the largest tensor in which PyTorch wraps a Python number


class Held(NamedTuple):
    """A storage or a node, and its route. `shown_bytes` is how much of a storage its views show."""

    allocation: Allocation
    route: str
    shown_bytes: int = 0


def held_by(
    heap: Heap, starts: Iterable[int], wanted: Allocations, enters: Callable[[int], bool] | None
) -> dict[int, Held]:
    """The `wanted` storages and nodes that `starts` lead to, by their `id`, nearest first.

    If `enters` is given, the walk passes only through positions of the heap for which it is true.
    """
    before = heap.reach(starts, enters)
    saved_by: dict[int, str | None] = {-1: None}  # the last node on the way to each object
    shown: collections.Counter[int] = collections.Counter()
    for at, previous in before.items():
        is_node = heap.kinds[at] is Kind.NODE and previous >= 0
        saved_by[at] = type(heap.objects[at]).__name__ if is_node else saved_by[previous]
        if heap.kinds[at] is Kind.TENSOR and saved_by[at] is None:
            for storage in storages_of(heap.objects[at]):
                shown[id(storage)] += element_bytes(heap.objects[at])

    found = {}
    for at in before:
        if (allocation := wanted.get(key := id(heap.objects[at]))) is None:
            continue
        if allocation.site.is_node:
            found[key] = Held(allocation, NODES)
        elif saved_by[at] is not None:
            found[key] = Held(allocation, f"{SAVED}{saved_by[at]}")
        # A view is blamed only if it shows at most half of its storage, so that a copy would pay.
        elif key in shown and 2 * shown[key] <= allocation.nbytes and allocation.nbytes:
            found[key] = Held(allocation, VIEW, shown[key])
        else:
            found[key] = Held(allocation, DIRECT)
    return found


def make_finding(
    evidence: Evidence, names: list[Name], held: Collection[Held], rates_of: RatesOf
) -> Finding:
    """The finding for one holder, or for a group of similar holders.

    Args:
        evidence: What is known about the holder so far.
        names: The holder's name, and then those of the other holders in its group.
        held: The storages and nodes that the holder keeps alive, nearest to it first.
        rates_of: Gives the growth per step that some storages and nodes make up.
    """
    groups = collections.defaultdict(list)
    for allocation, route, _ in held:
        if not allocation.site.is_node:
            groups[allocation.site, route].append(allocation)
    sources = [
        Source(site.line, site.operation, route, nbytes, site.device)
        for (site, route), allocations in groups.items()
        if (nbytes := rates_of(allocations).nbytes)
    ]
    sources.sort(key=lambda source: -source.bytes_per_step)
    rates = rates_of(item.allocation for item in held)

    views = [item for item in held if item.route == VIEW]
    shown = sum(v.shown_bytes for v in views) / max(sum(v.allocation.nbytes for v in views), 1)

    def largest(field: str) -> Any:
        return bytes_by(sources, field).most_common(1)[0][0]

    # The line that makes the tensors which the holder itself refers to. A node's line is preferred
    # to a storage's, because after `total += loss` only the node is new.
    nearest = min(held, key=lambda item: not item.allocation.site.is_node, default=None)
    held_line = nearest.allocation.site.line if nearest else None
    line, main_route = held_line, NODES if rates.nodes else DIRECT
    # A node may save a Python number, such as the 0.9 of a moving average, in a tensor that has no
    # line. If such scalars are all the bytes that grow, the finding is about the nodes.
    if any(source.line for source in sources) or rates.nbytes > _SCALAR_BYTES * rates.nodes:
        line, main_route = largest("line"), largest("route")
    evidence = settle(evidence._replace(name=names[0].text, sources=sources, rates=rates))
    return Finding(
        kind=evidence.kind,
        holder=names[0].text or None,
        where=names[0].where,
        others=tuple(dict.fromkeys(name.text for name in names if name.text != names[0].text)),
        line=line,
        held_line=held_line,
        route=main_route,
        fix=advice(evidence),
        bytes_per_step=rates.nbytes,
        tensors_per_step=rates.tensors,
        nodes_per_step=rates.nodes,
        view_bytes_per_step=bytes_by(sources, "route")[VIEW] * shown,
        sources=tuple(sources),
        device=largest("device") if sources else None,
    )
