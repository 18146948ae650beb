"""Notes on memory that looks like a leak and is not one."""

from collections.abc import Sequence

from torchdiet.display.units import MiB, format_bytes
from torchdiet.leaks.findings import SAVED, Finding
from torchdiet.leaks.watch.history import Snapshot
from torchdiet.leaks.watch.trends import grows, slope

# Resident memory gets a note if it rises by more than this per step, while tensors gain less than
# 1 MiB in all. Both are round guesses, meant to lie above the small drift of any Python process.
_RESIDENT_RISE = MiB / 4


def _graphs_kept_for_a_while(early: Sequence[Finding]) -> str:
    """Warn of a total that is reset at each epoch. It is no leak, but may still fill the device."""
    return "".join(
        f" But for a while `{f.holder}` kept {format_bytes(f.bytes_per_step)} more at each step, in"
        f" graphs from `{f.held_line}`. Unless a later backward needs them, detach what it keeps."
        for f in early
        if f.leak and f.holder and f.held_line and f.route.startswith(SAVED)
    )


def lookalike_notes(
    first: Snapshot, judged: Sequence[Snapshot], leaking: bool, early: Sequence[Finding]
) -> dict[str, str]:
    """A note for each harmless pattern that the run shows, by the name of the pattern.

    Args:
        first: The snapshot from before the first step.
        judged: The snapshots from the end of the warm-up onwards.
        leaking: Whether a real leak was found.
        early: The findings of a search partway through the run.
    """
    sizes, notes = [snapshot.nbytes for snapshot in judged], {}
    if (gained := sizes[0] - first.nbytes) > 0 and not leaking:
        notes["warm-up"] = (
            f"{format_bytes(gained)} appeared during the warm-up, as gradients and optimizer "
            "state do."
        )
    if not leaking and len(sizes) > 2 and sizes == sorted(sizes) and sizes[0] < sizes[-1]:
        if sizes[-2] == sizes[-1]:
            notes["plateau"] = (
                f"Memory rose by {format_bytes(sizes[-1] - sizes[0])} until step "
                f"{sizes.index(sizes[-1])}, and then stayed level, as a queue or a cache does. "
                "If it may rise again later, watch more steps."
            )
    elif not leaking and sizes != sorted(sizes):
        notes["swing"] = (
            f"Between steps, memory moves within {format_bytes(max(sizes) - min(sizes))} and "
            "does not build up, as with gradient accumulation or inputs of varying size."
        ) + _graphs_kept_for_a_while(early)
    if (spike := max((snapshot.peak for snapshot in judged[1:]), default=0) - max(sizes)) > 0:
        notes["spike"] = (
            f"Within a step, tensors take up to {format_bytes(spike)} more, and give it back. "
            "Operators' workspace comes on top: `torchdiet memory` and `track_memory` show the "
            "true peak."
        )
    if unused := judged[-1].unused:
        notes["reserved"] = (
            f"CUDA's allocator has reserved {format_bytes(unused)} that no tensor uses. "
            "nvidia-smi counts it, but it is a cache, and later steps reuse it."
        )
    resident = [snapshot.resident for snapshot in judged]
    tensors_are_level = not leaking and sizes[-1] - sizes[0] < MiB
    if tensors_are_level and grows(resident) and slope(resident) > _RESIDENT_RISE:
        notes["resident"] = (
            f"The process's resident memory (RSS) rose by {format_bytes(slope(resident))} a step "
            "while tensors did not. That is memory outside tensors: NumPy arrays, Python objects, "
            "or the caches of the allocator and of the convolution library, which keeps a plan "
            "for each input shape. If shapes vary, pad them to a few sizes."
        )
    workers = [snapshot.workers for snapshot in judged]
    if grows(workers) and slope(workers) > _RESIDENT_RISE:
        notes["workers"] = (
            f"Memory grows in the worker processes, by {format_bytes(slope(workers))} a step. A "
            "data loader's worker copies each Python object of the dataset that it reads, so keep "
            "long lists in a NumPy array or a tensor. Also look for a cache in `__getitem__`."
        )
    return notes
