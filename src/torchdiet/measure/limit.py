"""`memory_limit`: run out of memory on purpose, and survive it."""

import contextlib
import gc
import warnings
from collections.abc import Iterator
from typing import Any

import torch

from torchdiet._torch_private.dispatch import OpOverload
from torchdiet._torch_private.profiler_marks import OUT_OF_MEMORY, mark
from torchdiet._torch_private.pytree import tensors_in
from torchdiet._torch_private.storages import storages_of
from torchdiet.display.units import format_bytes, parse_bytes
from torchdiet.measure.devices import CPU, DeviceLike, resolve_device
from torchdiet.measure.dry_run import META, StandInStorages, dry_run, stand_in
from torchdiet.measure.live_tensors import live_storages
from torchdiet.measure.storage_tracker import StorageTracker
from torchdiet.measure.unwatched import AcceleratorUse, listed


def _bytes_needed(op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> int:
    """The new memory that a call's results will take, from a dry run on meta tensors."""
    if "device" in kwargs:
        kwargs = kwargs | {"device": META}
    if "generator" in kwargs:
        kwargs = kwargs | {"generator": None}
    given: StandInStorages = {}
    result = dry_run(op, args, kwargs, lambda tensor: stand_in(tensor, META, given))
    returned = {storage for tensor in tensors_in(result) for storage in storages_of(tensor)}
    # The stand-ins' storages count too, since `resize_` or an `out` argument makes one grow.
    after = returned.difference(given).union(given.values())
    return sum(storage.nbytes() for storage in after) - sum(storage.nbytes() for storage in given)


class _CpuLimit(StorageTracker):
    """Refuses each operator call whose results would take the CPU's tensors over a limit."""

    def __init__(self, limit: int) -> None:
        super().__init__(CPU)
        self.limit = limit
        self.add(live_storages(CPU))

    def run(self, op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        devices = [kwargs["device"]] if kwargs.get("device") else []
        devices = devices or [tensor.device for tensor in tensors_in((args, kwargs))]
        # In inference mode, `reshape` and its like arrive undecomposed: as views that may copy.
        is_view = op.is_view and not torch.is_inference_mode_enabled()
        if is_view or not devices or any(device.type != "cpu" for device in devices):
            return op(*args, **kwargs)
        try:
            needed = _bytes_needed(op, args, kwargs)
        except Exception:
            # The size depends on values (nonzero, unique), or the call is wrong and the real
            # operator should say so. Either way, the check can only come afterwards.
            result = op(*args, **kwargs)
            before = self.nbytes
            self.add_tensors(result)
            try:
                self._check_room(op, self.nbytes - before, before)
                return result
            finally:
                del result  # or the traceback would keep the result alive
        self._check_room(op, needed, self.nbytes)
        return op(*args, **kwargs)

    def _check_room(self, op: OpOverload, needed: int, allocated: int) -> None:
        if needed > 0 and allocated + needed > self.limit:
            mark(OUT_OF_MEMORY)  # as the real allocators do, for `track_memory`
            raise torch.OutOfMemoryError(
                f"Out of memory. Tried to allocate {format_bytes(needed)} for {op} with "
                f"{format_bytes(allocated)} already allocated, "
                f"under a memory_limit of {format_bytes(self.limit)}."
            )


@contextlib.contextmanager
def _cpu_limit(limit: int) -> Iterator[None]:
    with contextlib.closing(_CpuLimit(limit)) as tracker, tracker:
        yield


@contextlib.contextmanager
def _cuda_limit(limit: int, device: torch.device) -> Iterator[None]:
    previous = torch.cuda.get_per_process_memory_fraction(device)
    capacity = torch.cuda.mem_get_info(device)[1]
    torch.cuda.empty_cache()  # the allocator checks the cap only when it needs a new segment
    torch.cuda.set_per_process_memory_fraction(min(previous, limit / capacity), device)
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(previous, device)


def _failed_allocations(device: torch.device) -> int:
    return 0 if device == CPU else torch.cuda.memory_stats(device)["num_ooms"]


@contextlib.contextmanager
def memory_limit(limit: int | str, device: DeviceLike = "auto") -> Iterator[None]:
    """Make a device behave as if it had only `limit` of memory.

    The limit is on the total, so tensors made before the block count. An operation that would
    cross it raises `torch.OutOfMemoryError` before it allocates.

    On CUDA this is the allocator's own cap, on reserved memory. On a CPU it counts the tensors
    that this thread's operators return, but not their workspace, so leave the machine some room.
    An operator whose output size depends on values, such as `nonzero`, is checked after it has
    run. Code runs more slowly under a CPU limit: do not time it there.

    It limits one device. It warns if the block allocated on another accelerator, such as a Mac's
    MPS, or nothing at all on a limited GPU.

    Args:
        limit: Bytes, or text such as "13.5GiB".
        device: "cpu", "cuda", "cuda:N", or "auto" for CUDA where there is one.

    Example:
        >>> with memory_limit("1GiB", "cpu"):
        ...     torch.empty(10**6, 10**6)
        Traceback (most recent call last):
        torch.OutOfMemoryError: Out of memory. Tried to allocate 3.64 TiB ...
    """
    nbytes, where = parse_bytes(limit), resolve_device(device)
    gc.collect()
    with _cuda_limit(nbytes, where) if where.type == "cuda" else _cpu_limit(nbytes):
        use, failures = AcceleratorUse(), _failed_allocations(where)
        yield
    used = use.devices()
    if others := used - {where}:
        warnings.warn(
            f"memory_limit applied to {where} only, but the block allocated on {listed(others)}, "
            "with no limit. It can limit a CPU or a CUDA device: name the one that the code uses.",
            stacklevel=3,
        )
    elif where != CPU and not used and _failed_allocations(where) == failures:
        warnings.warn(
            f"memory_limit had no effect: the block allocated nothing on {where}. If its tensors "
            'are on the CPU, pass device="cpu".',
            stacklevel=3,
        )
