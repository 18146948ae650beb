# ---
# jupyter:
#   jupytext:
#     cell_metadata_filter: tags,jupyter,cellView,-all
#     formats: ipynb,py:percent
#     notebook_metadata_filter: kernelspec,jupytext,-jupytext.text_representation.jupytext_version
#     text_representation:
#       extension: .py
#       format_name: percent
#       format_version: '1.3'
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% cellView="form" jupyter={"source_hidden": true} tags=["remove-cell"]
# @title Set-up: install the library if it is missing
import importlib.util
import os
import subprocess
import sys

REPOSITORY = ""  # the published notebooks have the address here

# An uninstalled package can leave a folder of caches behind, which has no origin.
if not getattr(importlib.util.find_spec("torchdiet"), "origin", None):
    if not REPOSITORY and not os.path.isdir("../src/torchdiet"):
        raise RuntimeError(
            "torchdiet is missing: set REPOSITORY to the book's git address"
        )
    source = f"git+{REPOSITORY}" if REPOSITORY else ".."
    subprocess.run(
        [sys.executable, "-m", "pip", "install", "--quiet", source], check=True
    )
    importlib.invalidate_caches()

# %% [markdown]
# # 0. How to measure GPU memory and time in PyTorch
#
# How much memory does a training step need, and why does `nvidia-smi` show a different number?
#
# ## The short answer
#
# > CUDA out of memory. Tried to allocate 64.00 MiB (GPU 0; 14.76 GiB total capacity; 13.42 GiB
# > already allocated; 47.75 MiB free; 13.48 GiB reserved in total by PyTorch)
#
# The numbers in this error count different things. *Allocated* memory holds your tensors.
# *Reserved* memory also includes what PyTorch keeps for reuse, and `nvidia-smi` adds CUDA's own
# memory and other processes. If you have such a message now, paste it into
# [Read your error](../book/out_of_memory.md).
#
# Most tensors are freed before a step ends, so a reading after the step misses them. Measure the
# *peak* instead, which is the highest value that allocated memory reaches during the step. Paste
# this block, and put your own training step in `step`.

# %%
import gc
import os
from itertools import accumulate

import torch

os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # silences the profiler's log


def peak_memory(step, device):
    """The most bytes that step() adds to the device at any moment."""
    if torch.device(device).type == "cuda":
        gc.collect()  # free old garbage now, or it could hide part of the peak
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        step()
        return torch.cuda.max_memory_allocated(device) - before
    # A CPU has no such counters, so add up each allocation (+) and free (-).
    with torch.autograd.profiler.profile(profile_memory=True) as profiler:
        step()
    events = sorted(profiler.kineto_results.events(), key=lambda e: e.start_ns())
    return max(accumulate((e.nbytes() for e in events), initial=0))


def step():
    x.tanh().tanh().tanh().tanh().sum().backward()
    x.grad = None  # as optimizer.zero_grad() does


device = "cuda" if torch.cuda.is_available() else "cpu"
x = torch.randn(2**20, device=device, requires_grad=True)  # 4 MiB
print(f"The step adds {peak_memory(step, device) / 2**20:.0f} MiB on {device}.")

# %% [markdown]
# The result leaves out what existed before the step, such as the model's weights. On a GPU it
# comes from PyTorch's own counter. On a CPU it comes from the profiler's raw events, which are not
# a documented interface. If your step frees a tensor that was made before the step, these events
# miss it, and the result can be too high.
#
# This chapter first teaches PyTorch's four instruments: the counters, the profiler, the memory
# snapshot and CUDA events. Then it shows what this book's library, `torchdiet`, adds to them.
#
# The rest of the chapter runs from the next two cells. `chapter` is a helper that draws the
# figures, and checks what the text claims against this run.

# %% tags=["parameters"]
import os

# The profile sets the sizes: "smoke", "laptop" or "full".
profile = os.environ.get("TORCHDIET_PROFILE", "laptop")
device = "auto"  # or "cpu", "cuda"
seed = 0

# %%
import statistics
import time

import psutil
import torch
from torch import nn

import torchdiet
from torchdiet.display.units import MiB, format_bytes, format_seconds
from torchdiet.lab import Chapter
from torchdiet.lab.files import output_path, where

chapter = Chapter("00_measuring", profile, device, seed)
device = chapter.device
on_gpu = device.type == "cuda"

# %% [markdown]
# ## Allocated memory is only a part of what nvidia-smi shows
#
# Asking the GPU's driver for memory is slow. So PyTorch's
# [caching allocator](../book/glossary.md#caching-allocator) asks for large segments, places
# tensors inside them, and keeps the segments when the tensors are freed. The segments are the
# *reserved* memory, and the tensors in them are the *allocated* memory.

# %% cellView="form" jupyter={"source_hidden": true} tags=["remove-input"]
# @title Draw the GPU's memory
from torchdiet.lab.diagrams import allocator

chapter.show(
    allocator.draw(),
    "A GPU's memory as a bar. Tensors and the gaps between them make up reserved memory. Beside "
    "it lie the CUDA context, other processes and free memory. memory_allocated reads the "
    "tensors, memory_reserved adds the gaps, and nvidia-smi adds the context and other "
    "processes. A new tensor that is larger than every gap fits nowhere.",
)

# %% [markdown]
# The [CUDA context](../book/glossary.md#cuda-context) is the memory that CUDA itself needs in
# each process that uses the GPU, from a few hundred MiB to more than 1 GiB. PyTorch's counters do
# not include it.
#
# A tensor needs one unbroken range of memory. It can therefore fail to fit even when the gaps add
# up to more than its size, which is called [fragmentation](../book/glossary.md#fragmentation).
# Suspect it when reserved memory is far above allocated memory at the moment of the error.
# The usual remedy is to set the environment variable
# `PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True` before Python starts.
#
# We can now read the message at the top, which is quoted from the forum question in
# [chapter 3](03_unet_oom.ipynb). The gaps were only 13.48 − 13.42 = 0.06 GiB, so the GPU was
# full of tensors that were still in use. About 1.2 GiB was neither reserved nor free, so it was
# used outside PyTorch's allocator, for example by the CUDA context.
#
# To see the counters move, make a tensor of 256 MiB, fill it and delete it. The table shows what
# to expect on a GPU, in MiB above the start. The cell below it measures the device of this run.
#
# | After | Allocated | Reserved |
# | --- | --- | --- |
# | `torch.empty` | 256 | 256 |
# | `fill_` | 256 | 256 |
# | `del` | 0 | 256 |
# | `empty_cache` | 0 | 0 |


# %%
def read_counters():
    if not on_gpu:
        return {"RSS": psutil.Process().memory_info().rss}
    free, total = torch.cuda.mem_get_info(device)  # what nvidia-smi sees
    return {
        "allocated": torch.cuda.memory_allocated(device),
        "reserved": torch.cuda.memory_reserved(device),
        "whole GPU": total - free,
    }


def report(stage):
    change = {k: round((v - start[k]) / MiB) for k, v in read_counters().items()}
    print(f"{stage:12}", ", ".join(f"{k} {v:+} MiB" for k, v in change.items()))
    changes.append(change)


if not on_gpu:
    print("This run uses no GPU, so it reads the RAM of the process (RSS).")
torch.cuda.empty_cache()
start, changes = read_counters(), []
block = torch.empty(256 * MiB, dtype=torch.uint8, device=device)
report("torch.empty")
block.fill_(1)
report("fill_")
del block
report("del")
torch.cuda.empty_cache()
report("empty_cache")

# %% cellView="form" jupyter={"source_hidden": true} tags=["remove-input"]
# @title Check the claims above
if on_gpu:
    for claim, counter, expected in [
        ("Allocated memory falls at `del`", "allocated", [256, 256, 0, 0]),
        ("Reserved memory falls at `empty_cache`", "reserved", [256, 256, 256, 0]),
    ]:
        found = [change[counter] for change in changes]
        chapter.check(claim, found == expected, f"changes of {found} MiB")

# %% [markdown]
# On a GPU, `del` returns the memory to PyTorch's cache and not to the driver, so `nvidia-smi` goes
# on showing it. `empty_cache()` hands unused segments back to the driver. That helps other
# processes, but it rarely cures your own error, because the allocator already empties its cache
# before it gives up.
#
# On a CPU, the nearest thing to `nvidia-smi` is the [resident set size](../book/glossary.md#rss)
# (RSS), which is the RAM that the operating system has given to the process. It can mislead too.
# It counts memory only after its first use, so it rises at `fill_` and not at `torch.empty`. It
# can also stay high after `del`, because the system's allocator may keep freed memory for reuse.
#
# ## Readings before and after the step miss the peak
#
# It is a good habit to predict memory from shapes before you measure it. Our `step` applies
# `tanh` four times. The derivative of $y = \tanh x$ is $1 - y^2$, so autograd saves each of the
# four outputs for the backward pass. The backward pass starts by making one gradient of the same
# size, and after that it frees at least as much as it makes. So the peak should be
# **five times the size of `x`**.
#
# We make a new `x`, whose size depends on the profile. Then we compare `peak_memory` with another
# popular method, which adds up the tensors that Python's garbage collector (`gc`) can find.


# %%
def chain(x, depth=4):
    """The forward pass of step(), with any number of layers."""
    for _ in range(depth):
        x = x.tanh()
    return x.sum()


def bytes_that_gc_finds():
    kinds = torch.Tensor, nn.Parameter
    storages = [t.untyped_storage() for t in gc.get_objects() if type(t) in kinds]
    return sum({s.data_ptr(): s.nbytes() for s in storages}.values())


length = chapter.pick(smoke=2**20, laptop=2**22, full=2**24)
x = torch.randn(length, device=device, requires_grad=True)
peak = peak_memory(step, device)

before = bytes_that_gc_finds()
loss = chain(x)  # the four saved outputs are alive now
found_by_gc = bytes_that_gc_finds() - before
del loss

print("size of x:     ", format_bytes(x.nbytes))
print("predicted peak:", format_bytes(5 * x.nbytes))
print("measured peak: ", format_bytes(peak))
print("found by gc:   ", format_bytes(found_by_gc))

# %% cellView="form" jupyter={"source_hidden": true} tags=["remove-input"]
# @title Check the claims above
chapter.record("peak added by one step", peak, "bytes")
chapter.check_bytes(
    "The step's peak is five times the size of `x`", peak, 5 * x.nbytes
)
chapter.check(
    "The garbage collector finds none of the saved outputs",
    found_by_gc < x.nbytes / 2,
    f"it found {format_bytes(found_by_gc)} of new tensors",
)

# %% [markdown]
# The garbage collector finds only the loss, which is one number. It misses the four saved outputs,
# because autograd keeps their memory but not their Python objects. A reading of
# `memory_allocated()` after the step would miss them too, because the backward pass has freed
# them by then.
#
# > **Takeaway.** Predict the peak of allocated memory from shapes, and then measure it. If the
# > two disagree, there is a tensor that you do not know about yet.
#
# ## The profiler shows which operators allocate memory
#
# The peak tells you how much memory you need, but not what it is for. With
# `profile_memory=True`, PyTorch's profiler records what each *operator* allocates. An operator is
# one of PyTorch's basic functions, and the profiler writes `aten::` before its name. The profiler
# works on a CPU and on a GPU.

# %%
# acc_events=True only avoids a warning in some versions of PyTorch.
with torch.profiler.profile(profile_memory=True, acc_events=True) as profiler:
    step()

# "Self" leaves out what the operator's inner calls allocate.
column = "self_device_memory_usage" if on_gpu else "self_cpu_memory_usage"
by_operator = {row.key: getattr(row, column) for row in profiler.key_averages()}
for name in sorted(by_operator, key=by_operator.get, reverse=True)[:3]:
    print(f"{name:22}{format_bytes(by_operator[name])}")

# %% cellView="form" jupyter={"source_hidden": true} tags=["remove-input"]
# @title Check the claims above
for operator in ("aten::tanh", "aten::tanh_backward"):
    chapter.check_bytes(
        f"The profiler charges `{operator}` with four times the size of `x`",
        by_operator.get(operator, 0),
        4 * x.nbytes,
    )

# %% [markdown]
# Each row is a total over all the calls of one operator. The first two rows add up to eight times
# the size of `x`, which is more than the peak, because the four gradients are never all alive
# together. For the full table, with times, print `profiler.key_averages().table(sort_by=column)`.
#
# ## The memory snapshot shows which line made each tensor
#
# On a GPU, the allocator can record every allocation together with the Python stack that asked
# for it. This record is the *memory snapshot*, and it is a good first tool for an out-of-memory
# error that you do not understand. The functions' names start with an underscore, so they may
# change, but PyTorch's documentation teaches them.


# %%
def save_snapshot(step, path):
    torch.cuda.memory._record_memory_history(max_entries=100_000, stacks="python")
    try:
        step()
    finally:  # so that the file is written even if the step runs out of memory
        torch.cuda.memory._dump_snapshot(path)
        torch.cuda.memory._record_memory_history(enabled=None)


if on_gpu:
    path = output_path("snapshot.pickle")  # any file name will do
    save_snapshot(step, path)
    chapter.say(f"The snapshot is in {where(path)}.")
else:
    print("Not run: the memory snapshot needs a CUDA GPU, and this run uses none.")

# %% cellView="form" jupyter={"source_hidden": true} tags=["remove-input"]
# @title Check the snapshot
if on_gpu:
    import pickle

    recorded = sum(
        entry["action"] == "alloc" and entry["size"] == x.nbytes
        for trace in pickle.loads(path.read_bytes())["device_traces"]
        for entry in trace
    )
    chapter.check(
        "The snapshot records the four outputs and the four gradients",
        recorded == 8,
        f"{recorded} allocations of the size of `x`",
    )

# %% [markdown]
# Drag the file onto [pytorch.org/memory_viz](https://pytorch.org/memory_viz), which draws it in
# your browser. In its *Active Memory Timeline*, each tensor is a band that lasts from its
# allocation until it is freed. Find the highest point, and click the thickest bands there to see
# the lines that made them. Its *Allocator State History* shows the segments and their gaps, so
# look there for fragmentation.
#
# ## To time a GPU, wait for it or use CUDA events
#
# A call on a GPU returns as soon as its work is in the GPU's queue. A clock around the call
# therefore measures only how long it took to queue the work. There are two remedies. You can call
# `torch.cuda.synchronize()`, which waits until the queue is empty, before each reading of the
# clock. Or you can put two *CUDA events* in the queue. They are markers, and the GPU notes the
# time at which it reaches each one.
#
# On any device, the first call also pays for work that happens only once, such as loading code
# and choosing an algorithm. So leave it out, repeat the call, and take the median.


# %%
def time_with_clock(function, wait=True):
    if on_gpu:
        torch.cuda.synchronize(device)  # let earlier work finish
    start = time.perf_counter()
    function()
    if on_gpu and wait:
        torch.cuda.synchronize(device)
    return time.perf_counter() - start


def time_with_events(function):
    start = torch.cuda.Event(enable_timing=True)
    end = torch.cuda.Event(enable_timing=True)
    start.record()
    function()
    end.record()
    end.synchronize()  # wait until the GPU has reached the second event
    return start.elapsed_time(end) / 1000  # elapsed_time is in milliseconds


def print_median(name, timer, **options):
    seconds = [timer(lambda: conv(images), **options) for _ in range(9)]
    median, low, high = (
        format_seconds(pick(seconds)) for pick in (statistics.median, min, max)
    )
    print(f"{name:13}{median} (from {low} to {high})")


side = chapter.pick(smoke=64, laptop=256, full=512)
images = torch.randn(4, 16, side, side, device=device)
conv = nn.Conv2d(16, 16, 3, padding=1).to(device).requires_grad_(False)

print(f"{'first call':13}{format_seconds(time_with_clock(lambda: conv(images)))}")
print_median("later calls", time_with_clock)
if on_gpu:
    print_median("CUDA events", time_with_events)
    print_median("no waiting", time_with_clock, wait=False)  # the mistake
else:
    print("Not run: CUDA events need a GPU, and a CPU has no queue to wait for.")

# %% [markdown]
# Events are the better choice for one part of a longer step, because you can read them after the
# step and need not stop the GPU in the middle.
#
# ## `compare_times` makes a comparison fair
#
# The instruments so far are PyTorch's own, and with a GPU they are often all that you need. The
# four tools in `torchdiet` add to them, and you call them in the same way on a CPU and on a GPU.
#
# The first tool compares times. A machine's speed drifts as it heats up or runs other programs. If
# you time A ten times and then B ten times, that drift looks like a difference between A and B.
# `compare_times` lets the functions take turns instead. It also warms them up, waits for the GPU
# and pauses the garbage collector. Here it times one convolution on the same images in two
# *layouts*, which store the same numbers in a different order in memory.

# %%
channels_last = images.contiguous(memory_format=torch.channels_last)
layouts = {
    "channels first": lambda: conv(images),
    "channels last": lambda: conv(channels_last),
}
times = torchdiet.compare_times(layouts, device=device)
chapter.times({"One convolution": times}, across="Layout")

# %% cellView="form" jupyter={"source_hidden": true} tags=["remove-input"]
# @title Check that the comparison is fair
chapter.check_close(
    "The convolution gives the same result in both layouts",
    conv(channels_last),
    conv(images),
    within=2e-3,
)

# %% [markdown]
# The percentage is the *spread*: the width of the middle half of the times, as a share of their
# median. Trust a difference only when it is larger than the two spreads together. For example, 100
# ms (20%) and 50 ms (10%) have spreads of 20 ms and 5 ms, so you can trust their difference of 50
# ms.
#
# ## `track_memory` names the tensors that make the peak
#
# `track_memory` does the work of `peak_memory`, and on a CPU it also follows the tensors that are
# older than the step. It draws a timeline like the snapshot's, but inside the notebook and on
# either device. It names each tensor after the operator that made it.

# %%
with torchdiet.track_memory(device) as run:
    step()

print("peak above the start:", format_bytes(run.added_bytes))
print("end above the start: ", format_bytes(run.retained_bytes))

# %% cellView="form" jupyter={"source_hidden": true} tags=["remove-input"]
# @title Draw the timeline
chapter.show(
    run.plot(
        title="The peak comes as the backward pass starts, and is gone when the step ends",
        names={"tanh": "saved output", "TanhBackward0": "first gradient"},
    ),
    "Memory timeline. Four tanh outputs stack up in the forward pass, one gradient joins them as "
    "the backward pass starts, and then they are freed one by one.",
)
chapter.check_bytes(
    "`track_memory` finds the same peak as `peak_memory`", run.added_bytes, peak
)
chapter.check(
    "A reading after the step shows none of its tensors",
    abs(run.retained_bytes) < x.nbytes / 100,
    f"{format_bytes(run.retained_bytes)} above the start",
)

# %% [markdown]
# This is the picture that we predicted, with four saved outputs and one gradient at the peak. They
# stand on a grey band, which is `x` and the other tensors from earlier cells. The printed peak
# leaves that band out. The pale blocks ("everything else") are the later gradients. `run.plot()`
# draws this figure for your own code, and `print(run)` lists the same tensors as text.
#
# `run.lines` splits the same peak by line of code.

# %%
run.lines

# %% cellView="form" jupyter={"source_hidden": true} tags=["remove-input"]
# @title Check the claim below
if run.lines[0].line:  # a debugger leaves no lines
    chapter.check_bytes(
        "The line with the four `tanh` calls is charged with five times the size of `x`",
        run.lines[0].nbytes,
        5 * x.nbytes,
    )

# %% [markdown]
# Here forward and backward share a line, so it gets all five tensors. If they did not, the gradient
# would still go to the line with `tanh`, since that line caused it.
#
# To get this table for your own script without changing it, run `torchdiet memory train.py`. The
# [guide to the peak](../book/peak.md) explains the report.
#
# ## Fake tensors predict the peak of a step that does not fit
#
# You cannot measure a step that is too large to run. But the size of most operators' outputs
# depends only on the shapes of their inputs, so the values are not needed. A tensor on PyTorch's
# `"meta"` device has a shape and a dtype but no memory, and an operator on it works out only the
# shape of its result.
#
# A [fake tensor](../book/glossary.md#fake-tensor) is a meta tensor that also pretends to be on a
# real device, so that PyTorch follows that device's rules. `estimate` runs the forward and
# backward passes on fake tensors, and adds up the sizes of those that are alive at each moment.
# We try it on `x`, where we know the answer, and then on an input of 256 GiB.

# %%
predicted = torchdiet.estimate(chain, x)
print("predicted for x:      ", format_bytes(predicted.added_bytes))

huge_x = torch.empty(2**36, device="meta", requires_grad=True)
huge = torchdiet.estimate(chain, huge_x)
print("predicted for 256 GiB:", format_bytes(huge.added_bytes))

# %% cellView="form" jupyter={"source_hidden": true} tags=["remove-input"]
# @title Check the claims above
chapter.check_bytes(
    "Fake tensors predict the peak that `track_memory` measured",
    predicted.added_bytes,
    run.added_bytes,
)
chapter.record("peak for 2**36 elements", huge.peak_bytes, "bytes", "predicted")

# %% [markdown]
# The book uses such predictions for sizes that are too large to run, and says so each time. Fake
# tensors have no values, so they cannot run code that needs one, such as `if loss > 0` or
# `x[x > 0]`. In that case `estimate` raises an error that names the line.
#
# ## Workspace can make the real peak higher than the prediction
#
# Some operators borrow extra memory while they run, and return it before they finish. This is
# their [workspace](../book/glossary.md#workspace). A convolution, for example, may copy its input
# and output into a layout that is faster to compute with. Workspace counts as allocated memory,
# and it can cause an out-of-memory error. But fake tensors never run the operator's real code, so
# a prediction leaves it out. That matters most when the tensors themselves are small, as in this
# convolution with one channel.

# %%
narrow = nn.Conv3d(1, 1, 3, padding=1).to(device)
volume = torch.randn(1, 1, 256, 128, 16, device=device)

output_only = torchdiet.estimate(narrow, volume, train=False).added_bytes
with torchdiet.track_memory(device) as narrow_run, torch.no_grad():
    narrow(volume)

print("predicted (the output):", format_bytes(output_only))
print("measured:              ", format_bytes(narrow_run.added_bytes))
print("difference:            ", format_bytes(narrow_run.added_bytes - output_only))

# %% cellView="form" jupyter={"source_hidden": true} tags=["remove-input"]
# @title Check the claims above
if chapter.unrolls:
    chapter.say(
        "This build of PyTorch does not use the oneDNN library, as on a Mac. Its convolution first "
        "copies every 3×3×3 window of the input into a matrix, which is 27 times as large as the "
        "input."
    )
    chapter.check_bytes(
        "Without oneDNN, the workspace is 27 times the size of the input",
        narrow_run.added_bytes - output_only,
        27 * volume.nbytes,
    )
chapter.check_bytes(
    "The prediction for the convolution is its output", output_only, volume.nbytes
)
chapter.check(
    "The convolution needs at least as much memory as was predicted",
    output_only <= narrow_run.added_bytes,
    f"{format_bytes(narrow_run.added_bytes)} measured, {format_bytes(output_only)} predicted",
)

# %% [markdown]
# The difference is the workspace. Its size depends on the device and on the algorithm, so its size
# on a CPU says nothing about a GPU. Treat a prediction as a lower bound, and leave some room. On
# a GPU, three more things can surprise you:
#
# - The allocator rounds sizes up, by as much as 1 MiB for a large tensor.
# - cuDNN, NVIDIA's library for convolutions, chooses an algorithm for each shape. A slightly
#   larger input can therefore need much more workspace.
# - cuBLAS, its library for matrix products, keeps its workspace. The first product of the forward
#   pass and the first of the backward pass each allocate several MiB, which later steps reuse.
#   This is not a leak. To leave it out, run one step before you measure.
#
# ## `memory_limit` reproduces an out-of-memory error safely
#
# To study someone else's error, you need a device as small as theirs. On a GPU, PyTorch offers
# `torch.cuda.set_per_process_memory_fraction`. `memory_limit` sets that cap for one `with` block,
# and imitates it on a CPU, where running out of memory would otherwise kill the notebook. The limit
# also counts the tensors that already exist. Here we set it to the top of the timeline above, which
# had four `tanh` layers, and then run forty layers.

# %%
message = None
try:
    with torchdiet.memory_limit(run.peak_bytes, device):
        chain(x, depth=40)
except torch.OutOfMemoryError as error:
    message = str(error)
print(message)

# %% cellView="form" jupyter={"source_hidden": true} tags=["remove-input"]
# @title Check the claim above
chapter.check("Forty layers run out of memory under the limit for four", message)

# %% [markdown]
# ## Some memory is invisible to these tools
#
# - They see only what PyTorch allocates. NumPy arrays, the CUDA context and other processes are
#   left out. If RSS or `nvidia-smi` grows while PyTorch's counters stay flat, look there.
# - On a CPU, `memory_limit` counts tensors but not workspace, so leave the machine some room.
# - `track_memory` and `memory_limit` watch one device, which is a CPU or a CUDA GPU. If your code
#   allocates on another, such as a Mac's GPU, they tell you that their results leave it out. The
#   [guide to devices](../book/devices.md) has the details.
#
# ## Exercises
#
# **1.** This chain has eight layers. Predict its peak. Then replace `y.tanh()` with `y * 2`, and
# predict the peak again before you run the cell.


# %%
def deeper_step():
    y = x
    for _ in range(8):
        y = y.tanh()  # change this line
    y = y.sum()
    y.backward()
    x.grad = None


print(f"The peak is {peak_memory(deeper_step, device) / x.nbytes:.1f} times x.")

# %% [markdown]
# <details><summary>Answer</summary>
#
# With `tanh`, the peak is nine times the size of `x`: eight saved outputs and one gradient. With
# `y * 2`, it is twice the size of `x`, at any depth. The derivative of `y * 2` is a constant, so
# autograd saves no output, and only one layer's input and output are alive together.
#
# </details>


# %% cellView="form" jupyter={"source_hidden": true, "outputs_hidden": true} tags=["solution"]
# @title Solution
def doubling_step():
    y = x
    for _ in range(8):
        y = y * 2
    y = y.sum()
    y.backward()
    x.grad = None


doubling_peak = peak_memory(doubling_step, device)
print(f"The peak is {doubling_peak / x.nbytes:.1f} times x.")
chapter.check_bytes(
    "A chain of `y * 2` peaks at twice the size of `x`", doubling_peak, 2 * x.nbytes
)
chapter.check_bytes(
    "A chain of eight `tanh` layers peaks at nine times the size of `x`",
    peak_memory(lambda: torch.autograd.grad(chain(x, depth=8), x), device),
    9 * x.nbytes,
)

# %% [markdown]
# **2.** You keep ten numbers from a large result, to log them later. Why do they hold so much
# memory? Change one line so that they do not.

# %%
kept = None  # forget the result of any earlier run
with torchdiet.track_memory(device) as keeping:
    kept = x.tanh()[:10].detach()  # change this line
print("Ten numbers hold", format_bytes(keeping.retained_bytes))

# %% [markdown]
# <details><summary>Answer</summary>
#
# `[:10]` gives a [view](../book/glossary.md#view), which is a tensor that shares the memory of
# another. `detach()` shares that memory too. The memory is freed only as a whole, so the ten
# numbers keep the entire result alive. Add `.clone()` to copy them into memory of their own.
#
# </details>

# %% cellView="form" jupyter={"source_hidden": true, "outputs_hidden": true} tags=["solution"]
# @title Solution
view = x.tanh()[:10].detach()
copy = view.clone()
held = view.untyped_storage().nbytes(), copy.untyped_storage().nbytes()
print("The view holds {}, and the copy holds {}.".format(*map(format_bytes, held)))
chapter.check(
    "A view of ten numbers holds the whole result, and a clone holds only the ten",
    held == (x.nbytes, 40),
    f"they hold {format_bytes(held[0])} and {format_bytes(held[1])}",
)
del view

# %% [markdown]
# ## Further reading
#
# - PyTorch's documentation on
#   [CUDA memory management](https://docs.pytorch.org/docs/stable/notes/cuda.html#memory-management),
#   [the memory snapshot](https://docs.pytorch.org/docs/stable/torch_cuda_memory.html),
#   [the profiler](https://docs.pytorch.org/docs/stable/profiler.html) and
#   [the meta device](https://docs.pytorch.org/docs/stable/meta.html).
# - [`torch.utils.benchmark`](https://docs.pytorch.org/docs/stable/benchmark_utils.html) is
#   PyTorch's own timer. It also warms up and waits for the GPU.
# - [Understanding GPU Memory](https://pytorch.org/blog/understanding-gpu-memory-1/), on the
#   PyTorch blog, has pictures of real snapshots.
# - Zachary DeVito's
#   [guide to the caching allocator](https://zdevito.github.io/2022/08/04/cuda-caching-allocator.html)
#   explains how segments are split and reused.
# - In this book, the [cheat sheet](../book/cheat_sheet.md) has these checks on one page, and the
#   [API reference](../book/api.md) has every option of the four tools.

# %% cellView="form" jupyter={"source_hidden": true} tags=["remove-input"]
# @title List the checks
chapter.finish()
