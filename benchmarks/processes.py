"""Measuring time and resident memory in a fresh process, with known settings of its allocator."""

import ctypes
import multiprocessing
import os
import re
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, TypeVar
from unittest import mock

from benchmarks.report import Row, cell
from torchdiet import compare_times

T = TypeVar("T")

# The "warm" allocator. With these settings, glibc never returns memory to the system, so a repeated
# step takes no page faults.
_WARM = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": "64000000000"}
_M_MMAP_THRESHOLD = -3  # a parameter of glibc's `mallopt`, from malloc.h


def in_fresh_process(function: Callable[..., T], *arguments: Any, warm: bool = False) -> T:
    """Call a module-level function in a new interpreter, with the warm or the default allocator."""
    environment = {name: value for name, value in os.environ.items() if name not in _WARM}
    with (
        mock.patch.dict(os.environ, environment | (_WARM if warm else {}), clear=True),
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool,
    ):
        return pool.submit(function, *arguments).result()


def map_large_blocks() -> None:
    """Give every block of 1 MiB or more its own mapping, before a large step is tracked.

    On the heap, the profiler's small records would lie between the freed slabs, and glibc could
    reuse few of those.
    """
    ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 2**20)


def resident_bytes(field: str = "VmRSS") -> int:
    """This process's resident memory, or with "VmHWM" its high-water mark."""
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def added_by_rss(function: Callable[[], object]) -> int:
    """How far a call lifts resident memory above where it was."""
    ctypes.CDLL(None).malloc_trim(0)  # or the call could reuse freed pages unseen
    start = resident_bytes()
    Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
    function()
    return resident_bytes("VmHWM") - start


def _time(make: Callable[..., dict[str, Any]], arguments: tuple[Any, ...], options: Any) -> Any:
    return dict(compare_times(make(*arguments), device="cpu", **options))


def timing_rows(make: Callable[..., dict[str, Any]], *arguments: Any, **options: Any) -> list[Row]:
    """Time the functions that `make(*arguments)` returns, under both allocators.

    Each row also gives its time as a multiple of the first function's. `options` are passed to
    `compare_times`.
    """
    rows: dict[str, Row] = {}
    for allocator, warm in [("Warm", True), ("Default", False)]:
        times = in_fresh_process(_time, make, arguments, options, warm=warm)
        ours = next(iter(times.values())).median
        for name, timing in times.items():
            row = rows.setdefault(name, {"": name})
            row[f"{allocator} allocator"] = cell(timing.median, "seconds", timing.spread)
            row[f"{allocator}, against ours"] = cell(timing.median / ours, "ratio")
    return list(rows.values())
