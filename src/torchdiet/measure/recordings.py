"""Turning the profiler's events into the timeline of one device."""

import collections
import re
import sys
import weakref
from typing import NamedTuple

import torch

from torchdiet._torch_private.dispatch import plain_torch
from torchdiet._torch_private.profiler import BACKWARD_SCOPE, ProfilerEvent
from torchdiet._torch_private.profiler_marks import OUT_OF_MEMORY, mark
from torchdiet._torch_private.storages import address_of
from torchdiet.measure.allocation_origins import Origin
from torchdiet.measure.devices import CPU
from torchdiet.measure.live_tensors import ModelTensors, live_storages, model_tensors
from torchdiet.measure.timeline import OTHER, WORKSPACE, Timeline, TimelineBuilder
from torchdiet.measure.user_code import Line

CUBLAS_WORKSPACE = "cuBLAS workspace"
OTHER_THREADS = "other threads"
# Matrix products, and the convolutions that are made of them when cuDNN is not used.
_CALLS_CUBLAS = re.compile(r"aten::\w*(mm|mv|dot|slow_conv)\w*")
# The default sizes of cuBLAS's workspace, before the Hopper GPUs and since. They are those of
# `parseChosenWorkspaceSize` in PyTorch's CublasHandlePool.cpp.
_USUAL_WORKSPACES = (8_519_680, 32 * 2**20)
_SCALAR_BYTES = 16  # PyTorch wraps the 2 of `x * 2` in a host tensor, at most a complex128


def _block_name(scopes: tuple[str, ...]) -> str:
    """The backward node that was running, or else the operator that the user called."""
    nodes = [s.removeprefix(BACKWARD_SCOPE) for s in scopes if s.startswith(BACKWARD_SCOPE)]
    operators = [scope.partition("::")[2] for scope in scopes if "::" in scope]
    return sys.intern(nodes[-1] if nodes else operators[0] if operators else "tensor")


class HostTensors:
    """The peak of new host tensors, from the profiler's events.

    Scalars are left out, and so is what lives only inside one operator, such as the buffer through
    which a strided tensor is copied to the GPU.
    """

    def __init__(self) -> None:
        self.peak = self._total = 0
        self._alive: dict[int, int] = {}  # sizes, by address

    def read(self, events: list[ProfilerEvent]) -> None:
        """Follow the allocations, and note the total between operators."""
        for event in events:
            depth = sum(scope.startswith("aten::") for scope in event.scopes)
            if depth == 0 or (depth == 1 and event.device is None):  # the start of an operator
                self.peak = max(self.peak, self._total)
            if event.device == CPU:
                self._total -= self._alive.pop(event.address, 0)
                if event.nbytes > _SCALAR_BYTES:
                    self._alive[event.address] = event.nbytes
                    self._total += event.nbytes
        self.peak = max(self.peak, self._total)


class Failure(NamedTuple):
    """An allocation that failed: the last event before it, and what asked for it."""

    event: int
    line: Line | None
    in_backward: bool = False


class Recording:
    """The timeline of one `track_memory` block, in the making. Use it with the profiler off.

    Attributes:
        host: The tensors made on the host meanwhile, if that is not the watched device.
        allocation_count: The number of allocations so far.
        failure: The latest allocation that failed, if any did.
    """

    def __init__(self, device: torch.device, start_bytes: int) -> None:
        self.device, self.allocation_count = device, 0
        self.builder, self.host = TimelineBuilder(start_bytes), HostTensors()
        self.failure: Failure | None = None
        self._operators: dict[int, object] = {}  # the call that made each living block
        # The model's tensors from before the block, by address, and the event that freed each.
        found = model_tensors() if start_bytes else {}
        self._older = {address: tensor for (at, address), tensor in found.items() if at == device}
        self._older_freed: dict[int, int] = {}

    def read(self, events: list[ProfilerEvent], origins: list[Origin]) -> None:
        """Add what happened since the profiler last started."""
        for event, origin in zip(events, origins, strict=True):
            if event.device == self.device:
                self._allocator_call(event, origin)
            elif event.device is None and event.scopes[-1] == OUT_OF_MEMORY:
                last = len(self.builder.levels) - 1
                self.failure = Failure(last, origin.line, event.node is not None)
            elif event.device is None:
                self._range_starts(event.scopes[-1])

    def label(self, tensors: ModelTensors) -> None:
        """Give the living blocks under these tensors their kind."""
        for (device, address), (kind, _) in tensors.items():
            if device == self.device:
                self.builder.change(address, kind=kind)

    def finish(self) -> Timeline:
        """The whole timeline."""
        if self._operators:
            self.label(model_tensors())
        return self.builder.build()

    def older_at(self, event: int, nbytes: int) -> collections.Counter[str]:
        """Split the `nbytes` of tensors from before the block that are alive after an event."""
        kinds = collections.Counter[str]()
        for address, (kind, size) in self._older.items():
            if self._older_freed.get(address, event + 1) > event:
                kinds[kind] += (counted := min(size, nbytes))
                nbytes -= counted
        kinds[OTHER] = nbytes
        return kinds

    def _range_starts(self, name: str) -> None:
        if name.startswith(BACKWARD_SCOPE):
            self.builder.mark("backward")

    def _allocator_call(self, event: ProfilerEvent, origin: Origin) -> None:
        if event.nbytes > 0:
            self.allocation_count += 1
            self._operators[event.address] = event.operator
            self.builder.allocate(event.address, event.nbytes, _block_name(event.scopes), *origin)
        elif event.address in self._operators:
            if self._operators.pop(event.address) == event.operator is not None:
                self.builder.change(event.address, kind=WORKSPACE)  # it lived inside one call
            self.builder.free(event.address)

    def _free_older(self, address: int, nbytes: int) -> None:
        if address in self._older:
            self._older_freed.setdefault(address, len(self.builder.levels))
        self.builder.free(None, nbytes)


class CpuRecording(Recording):
    """The recording of a CPU, whose allocator has no total and omits frees of older blocks.

    So the starting level comes from a search for live tensors. When one of their storages is freed,
    a weak reference leaves a mark, which puts the free in order among the events.
    """

    def __init__(self, device: torch.device) -> None:
        storages = live_storages(device)
        super().__init__(device, sum(storage.nbytes() for storage in storages))
        self._older_blocks: dict[str, tuple[int, int]] = {}  # address and size, by their mark
        with plain_torch():
            self._watchers = [self._watch(storage) for storage in storages]

    def _watch(self, storage: torch.UntypedStorage) -> weakref.ref[torch.UntypedStorage]:
        name = f"free {id(storage)} for {id(self)}"
        self._older_blocks[name] = address_of(storage), storage.nbytes()
        return weakref.ref(storage, lambda _: mark(name))

    def _range_starts(self, name: str) -> None:
        super()._range_starts(name)
        if name in self._older_blocks:
            self._free_older(*self._older_blocks[name])

    def finish(self) -> Timeline:
        """The whole timeline."""
        self._watchers.clear()
        return super().finish()


class CudaRecording(Recording):
    """The recording of a GPU. The levels are the allocator's totals; the profiler adds the names.

    The profiler follows only this thread and autograd's. What other threads allocate shows as a
    gap between the events and the totals, and becomes a block of its own.
    """

    def __init__(self, device: torch.device) -> None:
        torch.cuda.reset_peak_memory_stats(device)
        super().__init__(device, torch.cuda.memory_allocated(device))
        self._from_cublas_calls: set[int] = set()  # addresses of blocks that may be workspace
        self._result_is_next = False  # whether a matrix product has begun and not yet allocated

    def read(self, events: list[ProfilerEvent], origins: list[Origin]) -> None:
        """Add the events. Then add the allocator's peak, since a nested block will reset that."""
        super().read(events, origins)
        self.host.read(events)
        if (peak := torch.cuda.max_memory_allocated(self.device)) > self.builder.peak:
            self._catch_up(peak)
        self._catch_up(torch.cuda.memory_allocated(self.device))

    def _range_starts(self, name: str) -> None:
        super()._range_starts(name)
        self._result_is_next |= bool(_CALLS_CUBLAS.fullmatch(name))

    def _allocator_call(self, event: ProfilerEvent, origin: Origin) -> None:
        if event.nbytes > 0:
            self.builder.free(event.address)  # if the address is taken, another thread freed it
        self._catch_up(event.total - event.nbytes)
        self._from_cublas_calls.discard(event.address)
        if event.nbytes < 0 and event.address not in self._operators:
            self._free_older(event.address, -event.nbytes)
        super()._allocator_call(event, origin)
        if event.nbytes < 0:
            return
        # A product allocates its result first, unless the caller passed one as `out`.
        is_result = self._result_is_next and event.nbytes not in _USUAL_WORKSPACES
        self._result_is_next = False
        if not is_result and event.scopes and _CALLS_CUBLAS.fullmatch(event.scopes[-1]):
            self._from_cublas_calls.add(event.address)

    def _catch_up(self, total: int) -> None:
        """Bring the level to the allocator's total, by resizing the other threads' block."""
        if total == self.builder.levels[-1]:
            return
        self.builder.free(OTHER_THREADS)
        if (gap := total - self.builder.levels[-1]) > 0:
            self.builder.allocate(OTHER_THREADS, gap, OTHER_THREADS, kind=OTHER)
        else:
            self.builder.free(OTHER_THREADS, -gap)

    def finish(self) -> Timeline:
        """The whole timeline. A block that a matrix product left to no tensor is workspace."""
        if self._from_cublas_calls:
            with plain_torch():
                owned = set(map(address_of, live_storages(self.device)))
            for address in self._from_cublas_calls - owned:
                self.builder.change(address, name=CUBLAS_WORKSPACE, kind=WORKSPACE)
        return super().finish()
