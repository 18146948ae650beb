"""Putting a named moment among the profiler's events."""

from torchdiet._torch_private import private_api

with private_api():
    from torch._C._profiler import _RecordFunctionFast as ProfilerRange

OUT_OF_MEMORY = "[OutOfMemory]"  # the name of the event for an allocation that failed


def mark(name: str) -> None:
    """Record an empty range, if the profiler is running. No dispatch mode sees this."""
    with ProfilerRange(name):
        pass
