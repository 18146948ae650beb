"""Measure, predict and limit memory, and compare times.

The four tools, of which `memory.py` is the place to start:

    memory.py            `track_memory`: the measured peak of a block of code
    estimate/            `estimate`: the predicted peak of a step, from fake tensors
    limit.py             `memory_limit`: a cap on a device's memory
    timing.py            `compare_times`: functions timed in turns

What they are built from. The leak finder and `slabwise` use some of these too:

    timeline.py          allocations and frees in order, as a table and as a plot
    peak_lines.py        a peak by line of source, as a table and as a plot
    shared_profiler.py   running the profiler, and reading it in parts
    allocation_origins.py   the line and the kind of tensor for each allocation
    user_code.py         telling the user's files from libraries, and naming a line
    line_tracing.py      following the user's lines as they run
    recordings.py        from the profiler's events to a timeline, for the CPU and for CUDA
    live_tensors.py      the tensors that are alive at one moment
    storage_tracker.py   a running total of the storages that operators return
    graphs/              walking autograd's graph, and where its nodes were made
    dry_run.py           running a call on tensors that have no memory
    module_state.py      putting a model back as it was, after a dry run or a failure
    layers.py            which layer of a model is running
    operators.py         counting operator calls
    devices.py           checking and naming devices
    unwatched.py         noticing work on a device that a tool was not asked to watch

To follow the allocator of another kind of device, add a `Recording` for it, choose that in
`track_memory`, and let `resolve_device` accept the device.
"""

from torchdiet.importing import on_first_use

__getattr__ = on_first_use(__name__)
