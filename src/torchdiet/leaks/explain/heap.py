"""The graph of references between objects, through Python's objects and autograd's graphs.

Python's garbage collector lists most references. This module adds those that lie in C++: from a
tensor to its storage, gradient and node, and from a node to its parents and saved tensors.
"""

import collections
import enum
import gc
import types
import weakref
from collections.abc import Callable, Container, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from torchdiet._torch_private.autograd_graph import SavedTensor, autograd_links, is_node_type
from torchdiet._torch_private.dispatch import plain_torch
from torchdiet._torch_private.storages import storages_of
from torchdiet.leaks.explain.introspection import class_dict
from torchdiet.measure.graphs.walk import node_links


class Kind(enum.Enum):
    """The kinds of object that the search treats differently."""

    LEAF = enum.auto()  # the search does not follow its references, if it has any
    SCOPE = enum.auto()
    TENSOR = enum.auto()
    STORAGE = enum.auto()
    NODE = enum.auto()
    ARRAY = enum.auto()
    SAVED = enum.auto()  # autograd's wrapper around a tensor that is saved for backward
    CODE = enum.auto()  # a class or a function
    INDIRECT = enum.auto()  # names through it are poor: `optimizer.param_groups[0]['params'][3]`
    OTHER = enum.auto()


TORCH_KINDS = (Kind.TENSOR, Kind.STORAGE, Kind.NODE)
Filter = Callable[[Any, Kind], bool] | None


class Rank(enum.IntEnum):
    """The order of the search. An object is named after the first path that reaches it."""

    VARIABLES = 0  # the user's variables, and the data that they lead to
    INDIRECT = 1  # what gives poorer names: classes, functions, optimizers and other threads
    GRAPHS = 2  # the inside of autograd's graphs
    LIBRARY_LOCALS = 3  # the local variables of libraries' running functions
    LIBRARIES = 4  # the global variables, classes and functions of libraries


@dataclass(frozen=True, eq=False)
class Scope:
    """Variables from which the search starts, such as the locals of a frame.

    Attributes:
        variables: The objects, by name.
        where: A description of the variables, such as "a local of `train`".
        prefix: What to write before a variable's name, such as "utils.".
        rank: When the search gets to these variables.
    """

    variables: dict[str, Any]
    where: str
    prefix: str = ""
    rank: Rank = Rank.VARIABLES


_KINDS: list[tuple[Any, Kind]] = [
    (Scope, Kind.SCOPE),
    (Tensor, Kind.TENSOR),
    (torch.UntypedStorage, Kind.STORAGE),
    (np.ndarray, Kind.ARRAY),
    # A module is a leaf because its variables are searched as a scope of their own.
    ((types.ModuleType, types.CodeType, np.generic, weakref.ReferenceType), Kind.LEAF),
    ((types.GetSetDescriptorType, types.MemberDescriptorType, property), Kind.LEAF),
    ((types.WrapperDescriptorType, types.MethodDescriptorType), Kind.LEAF),
    (SavedTensor, Kind.SAVED),
    ((type, types.FunctionType), Kind.CODE),
    ((torch.optim.Optimizer, types.MethodType), Kind.INDIRECT),
]
_PLAIN_VALUES = (str, bytes, int, float, complex, bool, type(None), range)
_LEAST_RANKS = {Kind.CODE: Rank.INDIRECT, Kind.INDIRECT: Rank.INDIRECT, Kind.NODE: Rank.GRAPHS}
_ARRAY: Any = np.ndarray


def _classify(cls: type) -> Kind:
    if any(cls is plain for plain in _PLAIN_VALUES):
        return Kind.LEAF
    if is_node_type(cls):
        return Kind.NODE
    return next((kind for bases, kind in _KINDS if issubclass(cls, bases)), Kind.OTHER)


def _referents(item: Any, kind: Kind) -> Iterable[Any]:
    """The objects that this one keeps alive."""
    if kind is Kind.OTHER or kind is Kind.CODE:
        return gc.get_referents(item)
    if kind is Kind.SCOPE:
        return list(dict.values(item.variables))
    if kind is Kind.SAVED:
        return [getattr(item, "data", None), getattr(item, "unpack_hook", None)]
    if kind is Kind.STORAGE:
        return ()
    found = gc.get_referents(item)
    if kind is Kind.TENSOR:
        nodes, grad = autograd_links(item)
        found += [*storages_of(item), *nodes, grad]
    elif kind is Kind.NODE:
        parents, held = node_links(item, with_hooks=True)
        found += parents + held
    elif kind is Kind.ARRAY:  # the collector does not know that `tensor.numpy()` keeps the tensor
        found.append(_ARRAY.base.__get__(item))
        if _ARRAY.dtype.__get__(item).kind == "O":
            found += _ARRAY.flat.__get__(item)
    return found


def _module_of(code: Any) -> str | None:
    """The module of a class or a function. None for a closure, which may hold the user's data."""
    if type(code) is types.FunctionType:
        name = None if code.__closure__ else dict.get(code.__globals__, "__name__")
    else:
        name = class_dict(code).get("__module__", "builtins")
    return name if type(name) is str else None


class Heap:
    """The objects that a breadth-first search has found. The search can be resumed.

    An object is identified by its position in the lists below, which arguments call `at`. A parent
    comes before its children. The heap keeps all its objects alive, so drop it soon.

    Args:
        excluded: The `id` of each object that the search must not enter.
        admits: If given, the search enters only objects for which this function is true.
        libraries: The names of modules whose classes and functions are searched last.

    Attributes:
        objects: The objects that were found.
        kinds: The kind of each object.
        parents: For each object, the position of the one through which it was first reached, or -1.
        edges: For each object, the positions of those that it refers to.
        positions: The position of each object, by its `id`.
    """

    def __init__(
        self, excluded: Container[int] = (), admits: Filter = None, libraries: Container[str] = ()
    ) -> None:
        self.objects: list[Any] = []
        self.kinds: list[Kind] = []
        self.parents: list[int] = []
        self.edges: list[tuple[int, ...]] = []
        self.positions: dict[int, int] = {}
        self._excluded, self._admits, self._libraries = excluded, admits, libraries
        self._kind_of_type: dict[int, Kind] = {}
        self._leaf_types: set[int] = set()
        self._queues: list[collections.deque[int]] = [collections.deque() for _ in Rank]

    def add(self, item: Any, parent: int = -1, rank: int = Rank.VARIABLES) -> int | None:
        """Queue an object to be explored. Return its position, or None if it is left out."""
        if (kind := self._kind_of_type.get(id(type(item)))) is None:
            kind = self._kind_of_type[id(type(item))] = _classify(type(item))
        if kind is Kind.LEAF:
            self._leaf_types.add(id(type(item)))
            return None
        if (at := self.positions.get(id(item))) is not None:
            return at
        if id(item) in self._excluded or (self._admits and not self._admits(item, kind)):
            return None
        if kind is not Kind.OTHER:  # most objects are of that kind, and keep their parent's rank
            is_library = kind is Kind.CODE and _module_of(item) in self._libraries
            least = Rank.LIBRARIES if is_library else _LEAST_RANKS.get(kind, rank)
            rank = item.rank if kind is Kind.SCOPE else max(rank, least)
        at = self.positions[id(item)] = len(self.objects)
        self.objects.append(item)
        self.kinds.append(kind)
        self.parents.append(parent)
        self.edges.append(())
        self._queues[rank].append(at)
        return at

    def start_from(self, roots: Iterable[Any]) -> Self:
        """Queue these objects as roots, and return the heap."""
        for root in roots:
            self.add(root)
        return self

    def explore(self, up_to: Rank = Rank.LIBRARIES) -> None:
        """Follow the references of the queued objects, one rank after another."""
        # Most references lead to a leaf or to a known object. Both cases avoid a call of `add`.
        leaf_types, known = self._leaf_types, self.positions.get
        with plain_torch():
            for rank, queue in enumerate(self._queues[: up_to + 1]):
                while queue:
                    at = queue.popleft()
                    referents = _referents(self.objects[at], self.kinds[at])
                    reached = [
                        known(id(item)) or self.add(item, at, rank)
                        for item in referents
                        if id(type(item)) not in leaf_types
                    ]
                    self.edges[at] = tuple([to for to in reached if to is not None])

    def is_unreached(self, item: Any) -> bool:
        """Whether this object is not excluded, and yet the search has not found it."""
        return id(item) not in self.positions and id(item) not in self._excluded

    def referrers(self) -> list[list[int]]:
        """For each object, the positions of those that refer to it."""
        found: list[list[int]] = [[] for _ in self.edges]
        for at, edges in enumerate(self.edges):
            for to in edges:
                found[to].append(at)
        return found

    def ancestors(self, at: int) -> Iterator[int]:
        """The positions of an object's parent, of that one's parent, and so on."""
        while (at := self.parents[at]) >= 0:
            yield at

    def path(self, at: int) -> list[Any]:
        """The objects on the first path to this one, from its root to the object itself."""
        return [self.objects[step] for step in reversed([at, *self.ancestors(at)])]

    def reach(
        self, starts: Iterable[int], enters: Callable[[int], bool] | None, backwards: bool = False
    ) -> dict[int, int]:
        """Map each position that `starts` lead to onto the one before it on the way, or onto -1.

        If `enters` is given, the walk passes only through positions for which it is true. The walk
        prefers a way that enters no autograd graph. With `backwards`, it follows referrers.
        """
        before, edges = dict.fromkeys(starts, -1), self.referrers() if backwards else self.edges
        plain, nodes = collections.deque(before), collections.deque[int]()
        while plain or nodes:
            at = (plain or nodes).popleft()
            for to in edges[at]:
                if to not in before and (enters is None or enters(to)):
                    before[to] = at
                    (nodes if self.kinds[to] is Kind.NODE else plain).append(to)
        return before
