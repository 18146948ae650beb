"""Group similar holders, drop those that are not to blame, and choose the names to report."""

import collections
from typing import NamedTuple

from torchdiet.leaks.explain.causes import Evidence, advice, examine
from torchdiet.leaks.explain.heap import Kind
from torchdiet.leaks.explain.introspection import is_a
from torchdiet.leaks.explain.names import Name, name_of
from torchdiet.leaks.explain.step_marks import StepMarks
from torchdiet.leaks.explain.summary import Held, held_by
from torchdiet.measure.user_code import Line

_CONTAINERS = (list, tuple, dict, set, collections.deque)
_DEEPEST_ITEM = 8  # references from a holder to its nearest tensor; a guess at the deepest nesting
_MOST_VARIABLES = 3  # a scope with at most this many marked variables is reported by their names


class HolderGroup(NamedTuple):
    """Holders that make one finding, such as the same buffer in each layer.

    Attributes:
        evidence: What is known about the first of the holders.
        members: Their positions in the heap.
        held: The growing storages and nodes that they keep alive, by their `id`.
        first_step: The step that made the oldest of those.
    """

    evidence: Evidence
    members: list[int]
    held: dict[int, Held]
    first_step: int


def group_holders(marks: StepMarks) -> list[HolderGroup]:
    """The holders that are to blame. Those that differ only in an index or a layer are grouped."""
    holders = marks.holders()
    groups: dict[object, tuple[Evidence, list[int]]] = {}
    for at in holders:
        evidence = examine(marks, at)
        name = name_of(evidence.path).text
        if evidence.kind == "chain":
            role: object = None
        elif name.endswith("]"):
            role = name.rpartition("[")[0]  # `logs["loss"]` goes with `logs["dice"]`
        else:
            role = name.rpartition(".")[1:]  # `encoder.outputs` goes with `decoder.outputs`
        key = evidence.kind, advice(evidence), role, _nearest_line(marks, at)
        groups.setdefault(key, (evidence, []))[1].append(at)
    found = [
        HolderGroup(evidence, members, held, min(item.allocation.step for item in held.values()))
        for evidence, members in groups.values()
        if (held := _held_by_members(marks, members, set(holders)))
    ]
    return [one for one in found if not any(_explains(marks, other, one) for other in found)]


def _nearest_line(marks: StepMarks, at: int) -> Line | None:
    """The line that made a holder's nearest item. This is much cheaper than finding all items."""
    for _ in range(_DEEPEST_ITEM):
        for key in (marks.node_of(at), id(marks.heap.objects[at])):
            if key in marks.growing:
                return marks.growing[key].site.line
        at = next((to for to in marks.heap.edges[at] if marks.below[to]), at)
    return None


def _held_by_members(marks: StepMarks, members: list[int], holders: set[int]) -> dict[int, Held]:
    """What the members of one group keep alive. `holders` has the members of all groups."""
    heap, below, inside = marks.heap, marks.below, set(members)

    def enters(at: int) -> bool:
        """Stay out of other holders, and out of an owner that one of the items refers back to."""
        if heap.kinds[at] in (Kind.NODE, Kind.STORAGE):
            return True
        if at in holders:
            return False
        if below[at] and marks.growth.spans(below[at]):
            is_part = heap.parents[at] in inside or heap.kinds[heap.parents[at]] is Kind.NODE
            if is_part:
                inside.add(at)
            return is_part
        return bool(below[at]) or heap.kinds[at] is Kind.TENSOR

    return held_by(heap, members, marks.growing, enters)


def _explains(marks: StepMarks, other: HolderGroup, group: HolderGroup) -> bool:
    """Whether `other` is the real holder of the memory that `group` only refers to."""
    if other is group or other.evidence.is_computed_from_chain:
        return False
    unshared = marks.steps_of(group.held.keys() - other.held.keys())
    if group.evidence.is_computed_from_chain:
        return not marks.growth.spans(unshared)
    if group.evidence.kind in ("chain", "swelling") or unshared & ~(1 << marks.growth.end):
        return False
    if not is_a(group.evidence.path[-1], *_CONTAINERS):
        # Variables such as `first`, `best` and `last` may span the run together by chance.
        return marks.steps_of(group.held).bit_count() < marks.steps_of(other.held).bit_count()
    # A list that the program trims has dropped its oldest items, and the real holder has not.
    return other.evidence.kind != "bounded" and group.first_step > other.first_step


def names_of(marks: StepMarks, members: list[int]) -> list[Name]:
    """The names under which to report the members of a group, the main one first."""
    heap = marks.heap

    def first_mark(at: int) -> int:
        return marks.below[at] & -marks.below[at]  # the lowest bit, which is the earliest step

    if heap.kinds[members[0]] is Kind.SCOPE:
        # The marks of a short run may first meet in a scope: after two steps, `history` has the
        # first step's tensor and `loss` has the second's. Name the variables, the oldest first.
        variables = [at for at in dict.fromkeys(heap.edges[members[0]]) if marks.below[at]]
        if 0 < len(variables) <= _MOST_VARIABLES:
            return [name_of(heap.path(at)) for at in sorted(variables, key=first_mark)]
    names = [name_of(heap.path(at)) for at in sorted(members, key=lambda at: -marks.nbytes[at])]
    if len({name.text for name in names}) == 1 and len(set(map(first_mark, members))) > 2:
        # Each step has added one more holder of the same name, so blame the object that has them.
        shared = set.intersection(*(set(heap.ancestors(at)) for at in members))
        if shared and heap.kinds[owner := max(shared)] is not Kind.SCOPE:
            return [name_of(heap.path(owner))]
    # Several holders in one list or dict are reported under the name of that list or dict.
    parents = {heap.parents[at] for at in members}
    if len(members) > 1 and len(parents) == 1 and all(n.text.endswith("]") for n in names):
        return [name_of(heap.path(parents.pop()))]
    return names
