"""Find the objects that hold memory from steps all through the run.

Each growing storage or node is marked with the step that made it. The marks are passed from each
object to its parent in the heap, and a holder is the first object whose marks span the run.

Take a list `trainer.logs["loss"]` that gains a tensor at each step. Each tensor has the mark of one
step, so the marks first meet in the list. They stop there, so the dict and the trainer are not
blamed. The method knows no particular container, and works for any data structure.
"""

from collections.abc import Iterable

from torchdiet.leaks.explain.chained_graphs import Links
from torchdiet.leaks.explain.heap import TORCH_KINDS, Heap, Kind
from torchdiet.leaks.explain.introspection import is_a
from torchdiet.leaks.watch.allocations import Allocations
from torchdiet.leaks.watch.trends import Growth, step_range

# The most references that may lead from one cell of a linked list to the next, not counting the
# last. A guess, which allows for a `__dict__` and a small container between the two cells.
_MOST_BETWEEN_CELLS = 3


class StepMarks:
    """The marks on the objects of an explored heap. Each is a bit mask of steps.

    Args:
        heap: The program's objects. An argument `at` is a position in it.
        growth: What grows.
        growing: The storages and nodes that are part of the growth, by their `id`.
        links: The newest link of each chain, by its `id`.

    Attributes:
        own: The marks of each object itself. Only tensors, storages and nodes have any.
        below: The marks of each object, and of everything that was first reached through it.
        nbytes: For each object, the bytes of the growing storages among those.
    """

    def __init__(self, heap: Heap, growth: Growth, growing: Allocations, links: Links) -> None:
        self.heap, self.growth, self.growing, self.links = heap, growth, growing, links
        self._steps = {key: growth.steps_of(allocation) for key, allocation in growing.items()}
        self.own = [
            self._mark(at) if kind in TORCH_KINDS else 0 for at, kind in enumerate(heap.kinds)
        ]
        self.below = self.own.copy()
        self.nbytes = [growing[id(x)].nbytes if id(x) in growing else 0 for x in heap.objects]
        for at in reversed(range(len(heap.objects))):
            if self.below[at] and (parent := heap.parents[at]) >= 0:
                self.below[parent] |= self.below[at]
                self.nbytes[parent] += self.nbytes[at]

    def node_of(self, at: int) -> int:
        """The `id` of a tensor's `grad_fn`, or 0 if the object has none."""
        heap = self.heap
        parts = heap.edges[at] if heap.kinds[at] is Kind.TENSOR else ()
        return next((id(heap.objects[to]) for to in parts if heap.kinds[to] is Kind.NODE), 0)

    def _mark(self, at: int) -> int:
        """A tensor has the marks of its storage and its node. A chain's newest link has all."""
        heap = self.heap
        if heap.kinds[at] is not Kind.TENSOR:
            return self._steps.get(id(heap.objects[at]), 0)
        if self.node_of(at) in self.links:
            return step_range(0, self.growth.end)
        return self.steps_of([id(heap.objects[part]) for part in heap.edges[at]])

    def steps_of(self, keys: Iterable[int]) -> int:
        """The marks of these storages and nodes, which are given by their `id`."""
        steps = 0
        for key in keys:
            steps |= self._steps.get(key, 0)
        return steps

    def span_the_run(self, keys: Iterable[int]) -> bool:
        """Whether these storages and nodes come from steps all through the run."""
        return self.growth.spans(self.steps_of(keys))

    def holders(self) -> list[int]:
        """The objects furthest from the roots whose marks span the run."""
        heap, spans = self.heap, self.growth.spans
        # A tensor's storage and whatever is inside a graph have no names, so they are not holders.
        unnamed: set[int] = set()
        for at, parent in enumerate(heap.parents):
            if parent >= 0 and (parent in unnamed or heap.kinds[parent] in TORCH_KINDS):
                under_tensor = heap.kinds[parent] is Kind.TENSOR and parent not in unnamed
                if not under_tensor or heap.kinds[at] in (Kind.STORAGE, Kind.NODE):
                    unnamed.add(at)

        items = {at for at, steps in enumerate(self.below) if steps and not spans(steps)}
        marks, found = self.own.copy(), []
        for at in reversed(range(len(heap.objects))):
            # A container gets the marks of all its items, even those that have another parent.
            shared = items.intersection(heap.edges[at])
            if shared and at not in unnamed and heap.kinds[at] not in TORCH_KINDS:
                for item in shared:
                    marks[at] |= self.below[item]
            for_parent = marks[at]
            if for_parent and at not in unnamed and spans(for_parent):
                found.append(at)
                for_parent = 0 if spans(self.own[at]) else self.own[at]
            if for_parent and (parent := heap.parents[at]) >= 0:
                marks[parent] |= for_parent
        return sorted({self._head_of_list(at, marks) for at in found})

    def _head_of_list(self, at: int, marks: list[int]) -> int:
        """The first cell of the linked list that an object is part of, or else the object itself.

        In a linked list, the marks already span the run at some cell partway along.
        """
        heap, cells, steps = self.heap, [at], marks[at]
        if heap.kinds[at] in TORCH_KINDS:
            return at
        distance, between = 0, 0
        for earlier in heap.ancestors(at):
            distance, between = distance + 1, between | marks[earlier]
            if type(heap.objects[earlier]) is type(heap.objects[at]) and between & ~steps:
                cells.append(earlier)
                distance, steps = 0, steps | between
            elif distance > _MOST_BETWEEN_CELLS:
                break
        # One list inside another, or one dict inside another, is not a linked list.
        nested_once = len(cells) == 2 and is_a(heap.objects[at], list, dict)
        return at if nested_once else cells[-1]
