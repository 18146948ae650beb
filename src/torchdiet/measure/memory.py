"""`track_memory`: the true peak of a block of code, and the tensors behind it.

It listens to the allocator through PyTorch's profiler. Unlike a dispatch mode, that sees the
workspace inside operators, and does not change how autograd accumulates gradients.
"""

import contextlib
import gc
import threading
import weakref
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING

import torch
from torch.autograd.profiler import record_function

from torchdiet import _torch_private as private
from torchdiet.display.tables import PrintsAsTable, Table
from torchdiet.measure.census import take_census
from torchdiet.measure.devices import DeviceLike, measured_on, resolve_device
from torchdiet.measure.timeline import Timeline, TimelineBuilder, peak_table, plot_timeline

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_BACKWARD = "autograd::engine::evaluate_function: "


class MemoryRun(PrintsAsTable):
    """What `track_memory` measured. Read it after the `with` block has ended.

    Attributes:
        device: The device that was watched.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._timeline: Timeline | None = None
        # On CUDA the allocator keeps totals of its own, which also cover other threads.
        self._allocator_peak = 0
        self._allocator_end: int | None = None

    @property
    def timeline(self) -> Timeline:
        """Every allocation and free."""
        if self._timeline is None:
            raise RuntimeError("the measurement is still running; read it after the with block")
        return self._timeline

    @property
    def peak_bytes(self) -> int:
        """The most memory in use at once, tensors from before the block included."""
        return max(*self.timeline.levels, self._allocator_peak)

    @property
    def added_bytes(self) -> int:
        """The peak above the start."""
        return self.peak_bytes - self.timeline.levels[0]

    @property
    def retained_bytes(self) -> int:
        """The end above the start. It is negative if the block freed more than it kept."""
        levels = self.timeline.levels
        return (levels[-1] if self._allocator_end is None else self._allocator_end) - levels[0]

    def plot(self, *, title: str | None = None, names: Mapping[str, str] | None = None) -> "Figure":
        """Draw the timeline. `names` replaces operator names: `{"softmax": "probabilities"}`."""
        return plot_timeline(self.timeline, measured_on(self.device), title, names)

    def _table(self) -> Table:
        if self._timeline is None:
            return Table((), (), f"Still measuring on {self.device}.")
        return peak_table(self.timeline, measured_on(self.device))


def _block_name(scopes: tuple[str, ...]) -> str:
    """The backward node that was running, or else the operator that the user called."""
    nodes = [scope.removeprefix(_BACKWARD) for scope in scopes if scope.startswith(_BACKWARD)]
    operators = [scope.partition("::")[2] for scope in scopes if "::" in scope]
    return nodes[-1] if nodes else operators[0] if operators else "tensor"


class _Recording:
    """Turns profiler events into one run's timeline."""

    def __init__(self, run: MemoryRun) -> None:
        self.run = run
        self.on_cuda = run.device.type == "cuda"
        self.older_blocks: dict[str, int] = {}
        self.watchers: list[weakref.ref[torch.UntypedStorage]] = []
        if self.on_cuda:
            torch.cuda.reset_peak_memory_stats(run.device)
            self.builder = TimelineBuilder(torch.cuda.memory_allocated(run.device))
        else:
            # The CPU allocator keeps no total, and is silent about blocks older than the profile.
            census = take_census(run.device)
            self.builder = TimelineBuilder(census.nbytes)
            for storage in census.storages:
                self._watch(storage)

    def _watch(self, storage: torch.UntypedStorage) -> None:
        label = f"free {id(storage)} for {id(self)}"

        def announce(_: object) -> None:
            with private.plain_torch(), record_function(label):
                pass

        self.older_blocks[label] = storage.nbytes()
        self.watchers.append(weakref.ref(storage, announce))

    def read(self, events: list[private.ProfilerEvent]) -> None:
        for event in events:
            if event.device is None:
                name = event.scopes[-1]
                if name in self.older_blocks:
                    self.builder.free(name, self.older_blocks[name])
                elif name.startswith(_BACKWARD):
                    self.builder.mark("backward")
            elif event.device != self.run.device:
                continue
            elif event.nbytes > 0:
                self.builder.allocate(event.address, event.nbytes, _block_name(event.scopes))
            else:
                self.builder.free(event.address, -event.nbytes if self.on_cuda else 0)
        if self.on_cuda:  # read at each pause, before a nested run resets the peak
            self.run._allocator_end = torch.cuda.memory_allocated(self.run.device)
            peak = torch.cuda.max_memory_allocated(self.run.device)
            self.run._allocator_peak = max(self.run._allocator_peak, peak)

    def finish(self) -> None:
        self.watchers.clear()
        self.run._timeline = self.builder.build()


class _SharedProfiler:
    """Profilers do not nest, so nested runs share one, which restarts at each boundary."""

    def __init__(self) -> None:
        self.recordings: list[_Recording] = []
        self.owner = threading.RLock()
        self._profiler: torch.autograd.profiler.profile | None = None

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        if self._profiler is not None:
            profiler, self._profiler = self._profiler, None
            events = private.stop_profiler(profiler)
            for recording in self.recordings:
                recording.read(events)
        try:
            yield
        finally:
            if self.recordings:
                self._profiler = private.start_profiler()


_shared = _SharedProfiler()


@contextlib.contextmanager
def track_memory(device: DeviceLike = "auto") -> Iterator[MemoryRun]:
    """Measure the memory that PyTorch allocates inside a `with` block.

    The figures include operators' workspace. They leave out NumPy arrays, and on CUDA the
    context and the allocator's cache. On a CPU, tensors that your own threads allocate are
    missed. On CUDA, the device's peak statistics are reset.

    Blocks may nest. If the code raises, the run still holds what happened until then.

    Args:
        device: "cpu", "cuda", "cuda:N", or "auto" for CUDA where there is one.

    Raises:
        RuntimeError: If `torch.profiler` is running, or another thread is measuring.

    Example:
        >>> with track_memory("cpu") as run:
        ...     total = torch.ones(1024, 1024).exp().sum()
        >>> run.added_bytes // 2**20
        8
    """
    run = MemoryRun(resolve_device(device))
    if not _shared.owner.acquire(blocking=False):
        raise RuntimeError("another thread is inside track_memory; measure one at a time")
    try:
        if not _shared.recordings and private.profiler_is_running():
            raise RuntimeError("track_memory uses the profiler; move it out of torch.profiler")
        gc.collect()  # or old garbage could be freed in the block, and hide part of its peak
        with _shared.paused():
            recording = _Recording(run)
            _shared.recordings.append(recording)
        try:
            with private.quiet_allocator():  # we account for the older blocks ourselves
                yield run
        finally:
            with _shared.paused():
                _shared.recordings.remove(recording)
                recording.finish()
    finally:
        _shared.owner.release()
