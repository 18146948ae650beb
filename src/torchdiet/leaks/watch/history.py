"""The counts at the end of each step."""

import collections
import contextlib
import mmap
import multiprocessing
import re
from pathlib import Path
from typing import NamedTuple

import torch

from torchdiet.leaks.watch.allocations import Allocation, AllocationTracker, Site
from torchdiet.leaks.watch.trends import Growth, Tally

FEWEST_STEPS = 3  # growth is judged by comparing the three thirds of a run


class DeviceCount(NamedTuple):
    """One device at the end of one step. `allocated` is the total of all bytes allocated so far."""

    nbytes: int = 0
    tensors: int = 0
    allocated: int = 0


class Snapshot(NamedTuple):
    """The counts at the end of one step.

    Attributes:
        tally: The number of live nodes and watched storages, for each site and size.
        devices: The totals of each device that has had a tensor, whether it is watched or not.
        nbytes: The bytes in live storages on the watched devices.
        nodes: The number of live graph nodes.
        peak: The largest value of `nbytes` during the step, read between operators.
        resident: The process's resident memory (RSS), in bytes.
        unused: The bytes that CUDA's allocator has reserved and no tensor uses.
        workers: The memory that child processes, such as a data loader's, do not share with it.
    """

    tally: Tally
    devices: dict[torch.device, DeviceCount]
    nbytes: int
    nodes: int
    peak: int
    resident: int
    unused: int
    workers: int


class History:
    """The snapshots of one run. It keeps no tensor alive.

    Attributes:
        snapshots: One from before the first step, and then one from the end of each step.
        warmup: The number of first steps that do not count towards the verdict.
    """

    def __init__(self, warmup: int) -> None:
        self.snapshots: list[Snapshot] = []
        self.warmup = warmup
        self._live_steps: dict[Site, int] = {}

    @property
    def steps_done(self) -> int:
        """The number of steps that have ended, the warm-up included."""
        return len(self.snapshots) - 1

    @property
    def complete(self) -> bool:
        """Whether enough steps have followed the warm-up for a verdict."""
        return self.steps_done >= self.warmup + FEWEST_STEPS

    def record(self, tracker: AllocationTracker, nodes: list[Allocation]) -> None:
        """Add a snapshot of the tracker's live storages and of these live graph nodes."""
        tally: dict[tuple[Site, int], int] = collections.defaultdict(int)
        self._live_steps = collections.defaultdict(int)
        nbytes, tensors = collections.Counter[object](), collections.Counter[object]()  # by device
        alive = collections.Counter([*tracker.storages.copy().values(), *nodes])
        for (site, step, size), count in alive.items():
            nbytes[site.device] += size * count
            tensors[site.device] += count
            if tracker.watches(site.device):
                tally[site, size] += count
                self._live_steps[site] |= 1 << step
        # Equal tallies share one object. Otherwise a long watch would itself use ever more memory.
        unchanged = self.snapshots and tally == self.snapshots[-1].tally
        kept = self.snapshots[-1].tally if unchanged else tally

        allocated = tracker.allocated_bytes.copy()  # another thread may add a device
        devices = {at: DeviceCount(nbytes[at], tensors[at], allocated[at]) for at in allocated}
        unused = sum(map(unused_bytes, [tracker.watched] if tracker.watched else devices))
        totals = tracker.watched_bytes, len(nodes), tracker.peak, resident_bytes(), unused
        self.snapshots.append(Snapshot(kept, devices, *totals, workers_bytes()))

    def growth(self) -> Growth:
        """What keeps growing after the warm-up. A run that is too short is judged as a whole."""
        start = self.warmup if self.complete else 0
        tallies = [snapshot.tally for snapshot in self.snapshots[start:]]
        return Growth(tallies, start, self._live_steps)


def resident_bytes() -> int:
    """The process's resident memory (RSS), or 0 on a system that does not publish it."""
    with contextlib.suppress(OSError):
        return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE
    return 0


def workers_bytes() -> int:
    """The memory that child processes have written to, or 0 on a system that does not publish it.

    Their RSS would miss the usual growth, in which a page that was shared becomes a worker's copy.
    """
    total = 0
    for child in multiprocessing.active_children():
        with contextlib.suppress(OSError):
            summary = Path(f"/proc/{child.pid}/smaps_rollup").read_text()
            total += 1024 * sum(map(int, re.findall(r"Private_Dirty: +(\d+) kB", summary)))
    return total


def unused_bytes(device: torch.device) -> int:
    """The bytes that CUDA's allocator has reserved and no tensor uses, or 0 on another device."""
    if device.type != "cuda":
        return 0
    return torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
