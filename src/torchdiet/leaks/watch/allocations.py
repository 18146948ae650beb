"""Note the line and the step that made each storage and each graph node."""

import collections
import sys
import threading
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import Node

from torchdiet._torch_private.autograd_graph import sequence_number
from torchdiet._torch_private.dispatch import WRAPS_NEW_STORAGE, operator_name
from torchdiet._torch_private.storages import storages_of
from torchdiet.measure.devices import CPU, has_memory
from torchdiet.measure.graphs.origins import NodeOrigins
from torchdiet.measure.graphs.walk import leaf_of
from torchdiet.measure.storage_tracker import StorageTracker
from torchdiet.measure.user_code import Line, UserCode


class Site(NamedTuple):
    """A place that makes storages or, with `is_node`, graph nodes. None stands for not known."""

    line: Line | None
    operation: str | None  # the name of the operator, or of the node's class
    is_node: bool = False
    device: torch.device | None = None  # that of a storage


class Allocation(NamedTuple):
    """A storage or a node. `step` counts from 1, and is 0 for what is older than the watch."""

    site: Site
    step: int
    nbytes: int = 0


Allocations = Mapping[int, Allocation]  # storages and nodes, by their `id`

_UNSEEN = Site(None, None)  # made by another thread, by compiled code, or from a NumPy array
_OLDER = Site(None, "before the watch")


def _tensors(values: Iterable[Any]) -> list[Tensor]:
    """The tensors in nested lists and tuples. This runs for each operator, so it avoids pytrees."""
    found = []
    for value in values:
        if issubclass(type(value), Tensor):
            found.append(value)
        elif type(value) in (list, tuple):
            found += _tensors(value)
    return found


class AllocationTracker(StorageTracker):
    """A storage tracker that also notes the user's line for each operator. It keeps nothing alive.

    Attributes:
        step: The step that is running.
        storages: Each live storage on any device, by its `id`.
        watched: The device whose storages count towards the verdict, or None for all devices.
        watched_bytes: The bytes in the live storages of the watched devices.
        peak: The largest value of `watched_bytes` during this step.
        allocation_count: The number of storages that have been made on the watched devices.
        allocated_bytes: For each device, watched or not, all the bytes allocated on it so far.
        paused: If true, operators run without being recorded.
    """

    supports_higher_order_operators = True

    def __init__(self, watched: torch.device | None, user: UserCode) -> None:
        super().__init__(watched or CPU)
        self.watched, self.paused = watched, False
        self.allocated_bytes: collections.Counter[Any] = collections.Counter()
        self.step = self.watched_bytes = self.peak = self.allocation_count = 0
        self.storages: dict[int, Allocation] = {}
        self._user, self._thread, self._site = user, threading.get_ident(), _UNSEEN
        self._nodes: dict[tuple[int, str], Allocation] = {}  # by sequence number and class name
        self._lines_of_new_nodes = NodeOrigins[Line | None]()

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Let compiled code stay compiled. Otherwise it would run eagerly while it is watched."""
        return True

    def __torch_dispatch__(
        self, op: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if self.paused:
            return op(*args, **(kwargs or {}))
        line = self._user.line_in(sys._getframe(1))
        if line is None and threading.get_ident() != self._thread:
            # On CUDA, backward runs on a thread of its own while the user's thread waits for it.
            line = self._user.line_in(sys._current_frames().get(self._thread))
        self._lines_of_new_nodes.note(line)

        result = op(*args, **(kwargs or {}))
        if made := self._uncounted(_tensors([result])):
            name = operator_name(op)
            if name not in WRAPS_NEW_STORAGE:
                # A result that is a view of an argument was not allocated by this operator.
                older = self._uncounted(_tensors(args))
                self._count((s for s in older if id(s) not in self.storages), _UNSEEN)
            self._count(made, Site(line, name))
        return result

    def _uncounted(self, tensors: Iterable[Tensor]) -> list[torch.UntypedStorage]:
        """The storages of these tensors that are new or have been resized."""
        return [
            storage
            for tensor in tensors
            for storage in storages_of(tensor)
            if self.size_of(storage) != storage.nbytes() and has_memory(storage.device)
        ]

    def _count(self, storages: Iterable[torch.UntypedStorage], site: Site) -> None:
        """Count storages as made at `site`."""
        for storage in storages:
            self._site = site._replace(device=storage.device)  # `add` passes it to `allocated`
            self.add([storage])

    def watches(self, device: torch.device | None) -> bool:
        """Whether a device counts towards the verdict. None, the device of a node, always does."""
        return self.watched is None or device is None or device == self.watched

    def allocated(self, key: int, nbytes: int) -> None:
        self.storages[key] = Allocation(site := self._site, self.step, nbytes)
        self.allocated_bytes[site.device] += nbytes
        if self.watches(site.device):
            self.watched_bytes += nbytes
            self.peak = max(self.peak, self.watched_bytes)
            self.allocation_count += 1

    def freed(self, key: int) -> None:
        if (gone := self.storages.pop(key, None)) and self.watches(gone.site.device):
            self.watched_bytes -= gone.nbytes

    def add_scanned(self, tensors: Iterable[Tensor], nodes: list[Node]) -> list[Allocation]:
        """Count what a scan of all live tensors and nodes has found. Describe each of the nodes."""
        self._count(self._uncounted(tensors), _UNSEEN)
        known, self._nodes = self._nodes, {}
        found = []
        for node in nodes:
            name = type(node).__name__
            if (leaf := leaf_of(node)) is not None:
                # A leaf's node has no sequence number, so it takes the leaf's line and step.
                first = next((id(s) for s in storages_of(leaf) if self.watches(s.device)), 0)
                site, step, _ = self.storages.get(first, Allocation(_OLDER, 0))
                found.append(Allocation(Site(site.line, name, True), step))
                continue
            key = sequence_number(node), name
            if (allocation := known.get(key)) is None:
                lines = set(self._lines_of_new_nodes.candidates(node))
                line = lines.pop() if len(lines) == 1 else None
                allocation = Allocation(Site(line, name, True), self.step)
            self._nodes[key] = allocation
            found.append(allocation)
        return found

    def next_step(self) -> None:
        """Begin a step. Call `add_scanned` first, because this forgets the lines of new nodes."""
        self.step, self.peak = self.step + 1, 0
        self._lines_of_new_nodes = NodeOrigins()

    def restart(self) -> None:
        """Go back to step 0, and count everything that is alive as older than the watch."""
        for key, (site, _, nbytes) in self.storages.copy().items():
            if key in self.storages:  # another thread may have freed it
                self.storages[key] = Allocation(_OLDER._replace(device=site.device), 0, nbytes)
        self.step, self._nodes, self._lines_of_new_nodes = 0, {}, NodeOrigins()
