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
# # 3. UNet out of memory: OOM with a tiny 3D U-Net
#
# Why does a 3D U-Net run out of memory on a 16 GB GPU, even when it is only one channel wide?
#
# ## The short answer
#
# > RuntimeError: CUDA out of memory. Tried to allocate 64.00 MiB (GPU 0; 14.76 GiB total capacity;
# > 13.42 GiB already allocated; 47.75 MiB free; 13.48 GiB reserved in total by PyTorch)
#
# The forward pass of such a narrow U-Net needs only about 1 GiB on a 512×512×64 scan, so the rest
# was probably **left over from earlier cells**. A notebook keeps the tensors of the last cell that
# failed, and every result that it has displayed. `torch.cuda.empty_cache()` cannot free them,
# because they still count as in use.
#
# 1. **To get the memory back,** restart the kernel. Or, to keep your variables, run `1/0` in one
#    cell, to cause a new error, and then `import gc; gc.collect()` in another. The new error
#    replaces the old one, and the failed cell's tensors are freed.
# 2. **To try a model,** run it under `torch.no_grad()` and catch the error, as `try_forward` does
#    below. Then nothing is left behind.
# 3. **To train a wider U-Net,** wrap each of its blocks in `Checkpointed`. The block then computes
#    its intermediate results again in backward, instead of keeping them.

# %%
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint


def try_forward(model, x):
    try:
        with torch.no_grad():
            return f"fits, with output shape {tuple(model(x).shape)}"
    except torch.cuda.OutOfMemoryError:
        return "does not fit"


class Checkpointed(nn.Module):
    def __init__(self, block):
        super().__init__()
        self.block = block

    def forward(self, *inputs):
        return checkpoint(self.block, *inputs, use_reentrant=False)


# The rest is a demonstration, on one block of a U-Net.
def double_conv(a, b):
    return nn.Sequential(
        *[nn.Conv3d(a, b, 3, padding=1), nn.GroupNorm(1, b), nn.ReLU(True)],
        *[nn.Conv3d(b, b, 3, padding=1), nn.GroupNorm(1, b), nn.ReLU(True)],
    )


def saved_mib(model, x):
    """The size of the tensors that a forward pass saves for backward."""
    sizes = {}

    def note(tensor):
        sizes[tensor.data_ptr()] = tensor.nbytes
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda t: t):
        model(x)
    return sum(sizes.values()) / 2**20


block, sample = double_conv(1, 8), torch.randn(1, 1, 32, 32, 32)
print("The block", try_forward(block, sample))
print(f"Plain, it stores {saved_mib(block, sample):.1f} MiB")
print(f"Checkpointed, it stores {saved_mib(Checkpointed(block), sample):.1f} MiB")

# %% [markdown]
# `try_forward` tells you only whether inference fits, and training needs more. A whole U-Net gains
# much less from checkpointing than this one block does: its peak memory falls by about a third. If
# that is not enough, go on to [chapter 6](06_making_it_fit.ipynb).
#
# With this book's library, `torchdiet.release_notebook()` frees the tensors of both the failed cell
# and the displayed results, and `torchdiet.estimate` predicts a training step without running it.
# If a script of yours fails, [`torchdiet memory train.py`](../book/peak.md) lists the lines whose
# tensors were alive at that moment.
#
# The next two cells set up the rest of the chapter. `chapter` is a helper that picks sizes for your
# machine, draws the figures, and checks each claim against the run.

# %% tags=["parameters"]
import os

# The profile sets the sizes: "smoke", "laptop" or "full".
profile = os.environ.get("TORCHDIET_PROFILE", "laptop")
device = "auto"  # or "cpu", "cuda"
seed = 0

# %%
import copy
import itertools
import math

import torch.nn.functional as F
from torch.utils.flop_counter import FlopCounterMode

import torchdiet
from torchdiet.display.units import GiB, MiB, format_bytes, format_shape
from torchdiet.lab import Chapter
from torchdiet.lab.diagrams import unet as diagram
from torchdiet.lab.recomputing import StoreConvolutions

chapter = Chapter("03_unet_oom", profile, device, seed)
device = chapter.device

# %% [markdown]
# ## The asker's U-Net failed at its smallest width
#
# On the PyTorch Forums, someone wanted to segment 512×512×N scans into two classes on Colab. They
# ran one forward pass on a 1×1×512×512×64 tensor, as the last line of a cell, and got the error
# above. `empty_cache()` did not help, and the question received no answer.
#
# Here is their network, written compactly. `n_channels` is the number of channels at full
# resolution, and the lower levels have multiples of it. This book calls that number the **width**.
# The asker had set it to 1.


# %%
class Up(nn.Module):
    def __init__(self, a, b):
        super().__init__()
        self.block = double_conv(a, b)

    def forward(self, x, skip):
        x = F.interpolate(x, scale_factor=2, mode="trilinear", align_corners=True)
        # Pooling rounds an odd side down, so pad x to the size of the skip.
        gaps = [skip.shape[axis] - x.shape[axis] for axis in (4, 3, 2)]
        x = F.pad(x, [side for gap in gaps for side in (gap // 2, gap - gap // 2)])
        return self.block(torch.cat([skip, x], dim=1))


class UNet(nn.Module):
    def __init__(self, n_channels):
        super().__init__()
        n = n_channels
        self.stem = double_conv(1, n)
        self.down = nn.ModuleList(
            nn.Sequential(nn.MaxPool3d(2), double_conv(a * n, b * n))
            for a, b in [(1, 2), (2, 4), (4, 8), (8, 8)]
        )
        self.up = nn.ModuleList(
            Up(a * n, b * n) for a, b in [(16, 4), (8, 2), (4, 1), (2, 1)]
        )
        self.head = nn.Conv3d(n, 2, kernel_size=1)

    def forward(self, x):
        levels = [self.stem(x)]
        for down in self.down:
            levels.append(down(levels[-1]))
        x = levels[-1]
        for up, skip in zip(self.up, reversed(levels[:-1]), strict=True):
            x = up(x, skip)
        return self.head(x)


# %% [markdown]
# Later chapters import the same network as `torchdiet.UNet3d`, where `n_channels` is called
# `width`. With the same weights, the two give the same output.


# %%
def as_unet3d(net):
    twin = torchdiet.UNet3d(1, 2, width=net.head.in_channels).to(net.head.weight)
    weights = zip(twin.state_dict(), net.state_dict().values(), strict=True)
    twin.load_state_dict(dict(weights))
    return twin


with torch.no_grad():
    tiny, odd = UNet(n_channels=2), torch.randn(1, 1, 16, 17, 19)
    difference = (tiny(odd) - as_unet3d(tiny)(odd)).abs().max().item()
print("Largest difference:", difference)
del tiny, odd

# %% [markdown]
# ## At width 1, the forward pass needs about 1 GiB
#
# The output of a layer is called an [activation](../book/glossary.md#activation). During the
# forward pass, PyTorch saves every activation that backward will need. We can count them by hand.
#
# One channel at full resolution takes 512 × 512 × 64 × 4 bytes, which is 64 MiB. We call this
# amount a *volume*. A block (`double_conv`) saves four activations: the outputs of its two
# convolutions and of its two norms. The ReLUs work in place, so they add nothing.
#
# | Saved for each unit of width | Volumes |
# | --- | --- |
# | The first block | 4 |
# | The last concatenation | 2 |
# | The last block | 4 |
# | All four lower levels | about 3 |
#
# The lower levels add little, because each has an eighth of the voxels (3D pixels) of the level
# above it, and at most twice the channels. The picture shows this at width 32, a common choice.

# %% cellView="form" jupyter={"source_hidden": true} tags=["remove-input"]
# @title Draw the U-Net
chapter.show(
    diagram.draw(),
    "The five levels of the U-Net, with each saved tensor drawn to scale. The two blocks and "
    "the concatenation at full resolution hold about three quarters of the bytes. Each lower "
    "level holds a quarter as much as the level above it, or less.",
)

# %% [markdown]
# The table adds up to 13 volumes for each unit of the width $n$. The input and the two-class output
# add 3 volumes, whatever the width. So the forward pass should need about
#
# $$
# (13\,n + 3) \times 64 \text{ MiB}
# $$
#
# which is 1 GiB at width 1. `torchdiet.estimate` makes this count exactly. It runs the network on
# [fake tensors](../book/glossary.md#fake-tensor), which have shapes but no data
# ([chapter 0](00_measuring.ipynb)). Its peak also includes temporary tensors.

# %%
THREAD_SHAPE = (512, 512, 64)


def predict_forward(width, shape=THREAD_SHAPE):
    """The memory in use after each allocation or free of a forward pass."""
    x = torch.empty(1, 1, *shape, device="meta")
    timeline = torchdiet.estimate(UNet(width), x).timeline
    return timeline.levels[: timeline.marks["backward"]]


forward = {width: predict_forward(width) for width in (1, 32)}
for width, levels in forward.items():
    by_hand = format_bytes((13 * width + 3) * 64 * MiB)
    print(f"Width {width}: {by_hand} by hand")
    print(f"  predicted at the end:  {format_bytes(levels[-1])}")
    print(f"  predicted at the peak: {format_bytes(max(levels))}")

# %% [markdown]
# Now we measure a real forward pass at width 1. Unless the profile is `full`, it uses a smaller
# input. The measured peak includes [workspace](../book/glossary.md#workspace), the scratch memory
# that a convolution uses while it runs, which no prediction counts. For so narrow a network on a
# CPU, workspace can be larger than the tensors, but it is freed as soon as the convolution returns.

# %%
# A CPU gets the smaller size, because a Mac's convolutions need a lot of workspace.
side = 256 if device.type == "cuda" else 128
shape = chapter.pick(smoke=(64, 64, 32), laptop=(side, side, 32), full=THREAD_SHAPE)
UNet(1).to(device)(torch.randn(1, 1, 16, 16, 16, device=device))  # warm up

with torchdiet.track_memory(device) as posted:
    output = UNet(1).to(device)(torch.randn(1, 1, *shape, device=device))
del output

expected = predict_forward(1, shape)[-1]
print(f"In use after a forward pass at {format_shape(shape)}")
print("  predicted:", format_bytes(expected))
print("  measured: ", format_bytes(posted.retained_bytes))
print("Measured peak:", format_bytes(posted.added_bytes))

# %% [markdown]
# At the asker's size, width 1 needs about 1 GiB, so the posted cell alone cannot explain the 13.42
# GiB in the message. Could the width have been larger than the asker thought? We can follow each
# width's predicted allocations, and find the first that does not fit.
#
# The GPU had 14.76 GiB, but PyTorch could reserve only **13.48 GiB** of it, because the
# [CUDA context](../book/glossary.md#cuda-context) and other overheads take a share. This chapter
# and chapter 6 use 13.48 GiB as the *room* on that GPU: the most memory that tensors can take.

# %%
ROOM = 13.48 * GiB


def first_failure(levels, room):
    """The first request that does not fit, and what is allocated by then."""
    for before, after in itertools.pairwise(levels):
        if after > room:
            return after - before, before
    return None


widths = chapter.pick(smoke=(1, 32), laptop=range(1, 41), full=range(1, 41))
failures = {}
for width in widths:
    levels = forward.get(width) or predict_forward(width)
    if failure := first_failure(levels, ROOM):
        failures[width] = failure
matching = [width for width in failures if failures[width][0] == 64 * MiB]
print(f"Of {len(widths)} widths, the narrowest that fails is {min(failures)}.")
print("Widths that fail on a request of 64 MiB:", matching or "none")

# %% cellView="form" jupyter={"source_hidden": true} tags=["remove-input"]
# @title Check the claims above
chapter.check(
    "A checkpointed block saves only its input",
    saved_mib(Checkpointed(block), sample) * MiB == sample.nbytes,
)
chapter.check_error(
    "The chapter's `UNet` gives the same output as `UNet3d`", difference, 1e-6
)
chapter.check_bytes(
    "The posted forward pass is predicted to need about 1 GiB", max(forward[1]), GiB
)
chapter.check_bytes(
    "At width 32, the count by hand matches what is in use after the forward pass",
    forward[32][-1],
    (13 * 32 + 3) * 64 * MiB,
)
chapter.check_bytes(
    "The tensors in the diagram add up to what is in use after the forward pass",
    sum(saved.nbytes for saved in diagram.saved_activations(32, THREAD_SHAPE)),
    forward[32][-1],
    within=0.02,
)
chapter.check_bytes(
    "After a real forward pass, the output and its graph hold what was predicted",
    posted.retained_bytes,
    expected,
    within=0.1,
)
chapter.check(
    "In a fresh process, no width that we tried is predicted to fail on a request of 64 MiB",
    not matching,
    f"{len(widths)} widths were tried, up to {max(widths)}",
)

# %% [markdown]
# ## A failed cell can make the next cell fail
#
# The asker's error was for a request of 64 MiB, and none of those widths fails on a request of that
# size. But 64 MiB is exactly one channel, so the narrow network probably was running, and most of
# the 13.42 GiB belonged to something else.
#
# Think of how someone arrives at width 1: they try a sensible width first, and it fails. Let us do
# the same. `run_cell` runs code as a notebook cell, but hides its result or error, so that *Run
# all* can continue. `memory_limit` imitates the asker's GPU. We reduce the room by the same factor
# as the input.


# %%
def in_use():
    """The bytes that tensors take now, after Python's garbage collector has run."""
    with torchdiet.track_memory(device) as now:
        pass
    return now.peak_bytes


# %% tags=["needs-IPython"]
from unittest import mock

from IPython import get_ipython
from IPython.display import display


def run_cell(code):
    """Run code as a cell, and return the message of its error, if it has one."""
    shell = get_ipython()

    def hide(*args):
        pass

    with (
        mock.patch.object(shell, "_showtraceback", hide),
        mock.patch.object(shell.displayhook, "write_format_data", hide),
    ):
        error = shell.run_cell(code).error_in_exec
    return str(error).partition(" If reserved")[0] if error else ""


def posted_cell(width):
    return f"UNet({width}).to(device)(torch.randn(1, 1, *shape, device=device))"


# %% tags=["needs-IPython"]
# The room shrinks with the input, but the parameters keep their size.
scale = math.prod(shape) / math.prod(THREAD_SHAPE)
parameters = sum(p.nbytes for p in UNet(32).parameters())
limit = in_use() + int(scale * ROOM + (1 - scale) * parameters)

errors = []
for width in (32, 1, 1):
    with torchdiet.memory_limit(limit, device):
        errors.append(run_cell(posted_cell(width)))
    print(f"Width {width}: {errors[-1] or 'It fits.'}")

released = torchdiet.release_notebook(device)  # clean up for the next experiment

# %% [markdown]
# Width 32 fails, as it should. Then width 1 fails too, because the tensors of width 32 are still in
# memory. A second attempt at width 1 fits, and the next section explains why. (On a GPU, the
# message shows our limit as "allowed", and "free" refers to the real GPU.)
#
# The predicted allocations let us repeat the two failures at the asker's own size.

# %%
left_behind = failures[32][1]
request, allocated = first_failure(forward[1], ROOM - left_behind)
print(f"Width 32 would leave {left_behind / GiB:.2f} GiB behind.")
print(f"Width 1 would then fail to allocate {format_bytes(request)},")
print(f"with {(left_behind + allocated) / GiB:.2f} GiB already allocated.")

# %% cellView="form" jupyter={"source_hidden": true} tags=["remove-input", "needs-IPython"]
# @title Check the claims above
ran_out = ["out of memory" in error.lower() for error in errors]
chapter.check("Width 32 runs out of memory", ran_out[0])
chapter.check(
    "After width 32 has failed, width 1 runs out of memory too", ran_out[1]
)
chapter.check("Width 1 fits when its cell is run a second time", not errors[2])
chapter.check(
    "At the thread's size, width 1 is predicted to fail on the thread's request of 64 MiB",
    request == 64 * MiB,
)
chapter.record(
    "thread's size, left by a failed cell", left_behind, "bytes", "predicted"
)

# %% [markdown]
# The asker's error reports 64 MiB and 13.42 GiB. So this explanation fits the post, but it is not
# proof, for two reasons.
#
# - A small request fails only when the GPU is nearly full. The allocated amount would therefore
#   be close to 13.4 GiB whatever had filled it.
# - Our second attempt at width 1 succeeded. If the asker's cell failed again and again, something
#   else probably held the memory, such as a variable or many displayed results.
#
# ## A notebook keeps the last traceback and every displayed result
#
# When a cell raises an error, IPython, the shell behind Jupyter and Colab, keeps the *traceback*,
# the record of where the error happened, so that you can run `%debug`. The traceback refers to the
# local variables of every function that was running. Those tensors refer to the
# [autograd graph](../book/glossary.md#autograd-graph), which holds the saved activations. So the
# whole unfinished forward pass stays in memory, although no variable of yours names it.
#
# Only the *last* traceback is kept. The first failure at width 1 replaced the large traceback of
# width 32 with a small one, and that is why the second attempt fitted.
#
# There is a second hiding place. When a cell ends with an expression, the notebook displays the
# result and also stores it in `Out[]`. A network's output is stored with its whole graph, so each
# successful run of the posted cell costs another 1 GiB.
#
# Here we fill both places. `notebook_memory` lists the *holders*, the objects that keep tensors
# alive. The column *Hidden* is the memory that no variable of yours holds. Then `release_notebook`
# frees that memory.


# %% tags=["needs-IPython"]
def leave_tensors_behind():
    run_cell(posted_cell(1))  # succeeds, so its result goes into Out[]
    with torchdiet.memory_limit(limit, device):
        run_cell(posted_cell(32))  # fails, so its traceback is kept


leave_tensors_behind()
stale = torchdiet.notebook_memory(device)
display(stale)

released = torchdiet.release_notebook(device)
print("release_notebook freed", format_bytes(released.freed_bytes))

# %% [markdown]
# ## A new error frees the traceback, but `empty_cache()` does not
#
# `empty_cache()` gives back only memory that PyTorch has *reserved* but no tensor uses. In the
# asker's message, that is 13.48 − 13.42 = 0.06 GiB, so it could not help. Neither could
# `max_split_size_mb`, a setting that makes better use of the same unused memory.
#
# We leave the same tensors behind again, and try four remedies that need no library, in turn. Each
# is run as a cell, and is followed by `gc.collect()`. The last, `%xdel _`, is an IPython command
# that deletes the last displayed result. (On a CPU, `empty_cache()` does nothing, so only a run on
# a GPU tests it.)

# %% tags=["needs-IPython"]
remedies = [
    "torch.cuda.empty_cache()",
    "import sys; sys.last_traceback = sys.last_value = sys.last_exc = None",
    "1/0",
    "%xdel _",
]

leave_tensors_behind()
freed, before = {}, in_use()
for remedy in remedies:
    run_cell(remedy)
    after = in_use()  # this calls gc.collect() first
    freed[remedy], before = before - after, after
    print(f"{format_bytes(freed[remedy]):>9} freed by {remedy}")

# %% cellView="form" jupyter={"source_hidden": true} tags=["remove-input", "needs-IPython"]
# @title Check the claims above
hidden = {row.kind: row.hidden_bytes for row in stale.holdings}
chapter.check_bytes(
    "A displayed output keeps its whole graph",
    hidden["output"],
    posted.retained_bytes,
)
chapter.check(
    "The output and the traceback fill most of the room, and no variable names them",
    stale.hidden_bytes > 0.75 * scale * ROOM and stale.variable_bytes < MiB,
    f"they hold {format_bytes(stale.hidden_bytes)}",
)
chapter.check_bytes(
    "`release_notebook` frees both the output and the traceback",
    released.freed_bytes,
    stale.hidden_bytes,
    within=0.01,
)
chapter.check(
    "Neither `empty_cache()` nor clearing `sys.last_traceback` frees them",
    freed[remedies[0]] + freed[remedies[1]] < 0.01 * stale.hidden_bytes,
)
for claim, remedy, kind in [
    ("A cell with `1/0` frees the earlier traceback", "1/0", "traceback"),
    ("`%xdel _` frees the last displayed output", "%xdel _", "output"),
]:
    chapter.check_bytes(claim, freed[remedy], hidden[kind], within=0.01)
    chapter.record(f"freed by {remedy}", freed[remedy], "bytes")

# %% [markdown]
# Clearing `sys.last_traceback` frees nothing, because IPython keeps another reference of its own.
# For the same reason, `%reset -f out`, which empties `Out[]`, can miss the latest displayed result.
# These remedies work:
#
# | Remedy | What it frees |
# | --- | --- |
# | Restarting the kernel | Everything, including your variables |
# | A cell with `1/0`, then `gc.collect()` | The earlier traceback |
# | `%xdel _` | The last displayed result (`%xdel _7` frees `Out[7]`) |
# | `torchdiet.release_notebook()` | The traceback and all displayed tensors |
#
# In your own notebook, `1/0` prints a `ZeroDivisionError`. That is its purpose: the new traceback
# holds no tensors, and it replaces the one that does. Do not skip `gc.collect()`. The old traceback
# is part of a cycle of references, so it stays until Python's garbage collector runs. (Before our
# second attempt at width 1, `memory_limit` ran the collector for us.)
#
# > **Takeaway.** After an out-of-memory error in a notebook, free the failed cell's tensors before
# > you try a smaller model. Otherwise the next error may say nothing about that model.
#
# ## A trial under `no_grad` needs half the memory, and leaves nothing behind
#
# Under `torch.no_grad()`, PyTorch builds no graph and saves nothing for backward. Each activation
# is freed as soon as your code no longer refers to it. In a U-Net, the skip connections stay, and
# the peak comes in the last block.

# %%
scan = torch.empty(1, 1, *THREAD_SHAPE, device="meta")
inference = torchdiet.estimate(UNet(32), scan, train=False).peak_bytes
print("Predicted peak of a forward pass at width 32")
print("  with gradients:", format_bytes(max(forward[32])))
print("  under no_grad: ", format_bytes(inference))

# %% [markdown]
# That is only just below 13.48 GiB, so with workspace it may still fail. If it does, `try_forward`
# from the top of the page catches the error, and the notebook never stores a traceback. It also
# returns text, so no tensor goes into `Out[]`. To show this, we try a smaller model with far too
# little memory.

# %%
model, x = UNet(8).to(device), torch.randn(1, 1, *shape, device=device)
before = in_use()
with torchdiet.memory_limit(before + 12 * x.nbytes, device):
    verdict = try_forward(model, x)
kept = in_use() - before
print(f"The model {verdict}, and the trial left {format_bytes(kept)} behind.")
del model, x

# %% [markdown]
# ## Training needs the activations, so compute them again
#
# Width 1 is too narrow to be useful, and `no_grad` is no help in training. We predict a training
# step at width 32, with a cross-entropy loss. Each label in the plot gives the size of a group of
# tensors at the peak, and "×4" means that the group has four tensors.


# %%
def predict_step(model, shape=THREAD_SHAPE):
    x = torch.empty(1, 1, *shape, device="meta")
    labels = torch.empty(1, *shape, dtype=torch.long, device="meta")
    return torchdiet.estimate(model, x, target=labels, loss=F.cross_entropy)


plain_step = predict_step(UNet(32))
print("Predicted peak:", format_bytes(plain_step.peak_bytes))
print("Of that, parameters:", format_bytes(plain_step.parts["parameters"]))

# %% cellView="form" jupyter={"source_hidden": true} tags=["remove-input"]
# @title Draw the timeline
chapter.show(
    plain_step.plot(
        title="At width 32, nearly all of the peak is activations saved for backward",
        names={
            "convolution": "convolution output",
            "native_group_norm": "norm output",
            "cat": "concatenation",
            "max_pool3d_with_indices": "pooling",
            "ConvolutionBackward0": "gradients",
            "ReluBackward0": "gradients",
        },
    ),
    "Predicted memory timeline of a training step. Convolution outputs, norm outputs and "
    "concatenations build up during forward, and the peak comes as backward starts.",
)

# %% [markdown]
# ### Checkpointing stores only each block's inputs
#
# [Activation checkpointing](../book/glossary.md#checkpointing), also called gradient
# checkpointing, trades time for memory. It has nothing to do with saving a model to a file.
#
# 1. In forward, `checkpoint(block, x)` runs the block, and saves only its input `x`.
# 2. When backward reaches the block, PyTorch runs the block again from `x`, and this time keeps
#    the activations.
# 3. Backward uses those activations and frees them, before it goes on to the next block.
#
# So only one block's activations exist at a time, at the price of a second forward pass. Always
# pass `use_reentrant=False`. With `True`, a block's parameters get no gradients when none of its
# inputs requires a gradient. That is usually the case for the first block.
#
# We wrap each block together with its pooling or upsampling, so that the concatenation is
# recomputed too.


# %%
def checkpoint_blocks(net):
    net = copy.deepcopy(net)
    net.stem = Checkpointed(net.stem)
    net.down = nn.ModuleList(map(Checkpointed, net.down))
    net.up = nn.ModuleList(map(Checkpointed, net.up))
    return net


# %% [markdown]
# ### Storing only convolution outputs needs even less memory
#
# The last block and its concatenation hold 6 of the 13 volumes, and backward rebuilds all 6 at
# once. To go lower, we need smaller checkpoints, with well-chosen boundaries.
# `StoreConvolutions`, in `torchdiet/lab/recomputing.py`, makes three changes to the same network.
#
# - **Each checkpoint runs from one convolution's output to the next.** So only those outputs are
#   stored, and the cheap norms, ReLUs, poolings and upsamplings are recomputed. The expensive
#   convolution does not run again, because its backward needs its input but not its output.
# - **The concatenation is never built.** A convolution sums over its input channels. So we can
#   convolve the skip connection and the upsampled tensor separately, each with half of the
#   weights, and add the results.
# - **The very first convolution is recomputed too.** It has one input channel, so it is cheap.

# %%
methods = {
    "plain": copy.deepcopy,
    "checkpoint each block": checkpoint_blocks,
    "store only convolutions": lambda net: StoreConvolutions(as_unet3d(net)),
}
peaks = {}
for width in (16, 32):
    for name, method in methods.items():
        peaks[width, name] = predict_step(method(UNet(width))).peak_bytes
        fits = "fits" if peaks[width, name] < ROOM else "does not fit"
        print(f"Width {width}, {name}: {fits}")

# %% cellView="form" jupyter={"source_hidden": true} tags=["remove-input"]
# @title Draw the predicted peaks
bars = {f"width {width}, {name}": peak for (width, name), peak in peaks.items()}
chapter.bars(
    bars,
    fixes=[name for name in bars if "plain" not in name],
    limit=("the room on the asker's GPU", ROOM),
    title="Recomputing makes width 16 fit, but not width 32",
    label="peak of a training step at 512×512×64",
    source="predicted",
)

# %% cellView="form" jupyter={"source_hidden": true} tags=["remove-input"]
# @title Check the claims above
plain, blocks, lean = (peaks[32, name] for name in methods)
chapter.check(
    "Under `no_grad`, width 32 needs less than half as much, and just fits in 13.48 GiB",
    0.9 * ROOM < inference < min(ROOM, max(forward[32]) / 2),
    f"the predicted peak is {format_bytes(inference)}",
)
chapter.check(
    "A trial that fails in `try_forward` leaves no tensor behind",
    verdict == "does not fit" and kept <= 0,
)
chapter.check(
    "Checkpointing each block lowers the peak of a training step by about a third",
    0.3 < 1 - blocks / plain < 0.4,
    f"the predicted peak falls by {1 - blocks / plain:.0%}",
)
chapter.check(
    "Storing only convolution outputs lowers that peak by more than half",
    lean < plain / 2,
    f"the predicted peak falls by {1 - lean / plain:.0%}",
)
chapter.check(
    "Width 16 is predicted to train in 13.48 GiB with either method, and not without",
    [peaks[16, name] < ROOM for name in methods] == [False, True, True],
)
chapter.check(
    "Width 32 is predicted not to train in 13.48 GiB with either method",
    min(blocks, lean) > ROOM,
    f"the lower peak is {format_bytes(lean)}",
)
chapter.headline(
    "Peak memory of training a 3D U-Net on a 512×512×64 scan, with checkpointing",
    plain,
    blocks,
    "bytes",
    "predicted",
)

# %% [markdown]
# ## Recomputing gives the same gradients, for some extra arithmetic
#
# We compare the gradients of all parameters in float64, where rounding errors are tiny. PyTorch's
# `FlopCounterMode` counts the arithmetic of the convolutions at the same time.


# %%
def training_step(model, shape, dtype=torch.float32):
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(1, 1, *shape, generator=generator).to(device, dtype)
    labels = (x[:, 0] > 0).long()
    return lambda: torch.autograd.grad(
        F.cross_entropy(model(x), labels), list(model.parameters())
    )


small = UNet(2).to(device, torch.float64)
gradients, work = {}, {}
for name, method in methods.items():
    with FlopCounterMode(display=False) as counter:
        parts = training_step(method(small), (16, 32, 16), torch.float64)()
    gradients[name] = torch.cat([part.flatten() for part in parts])
    work[name] = counter.get_total_flops()
    error = (gradients[name] - gradients["plain"]).abs().max()
    print(f"{name}:\n  gradients differ by {error:.0e}")
    print(f"  {work[name] / work['plain']:.2f} times the arithmetic")

# %% [markdown]
# Last, we measure the memory and the time of real steps, at sizes where the plain network fits too.
# Workspace is included here, so the saving can be smaller than predicted.

# %%
width, step_shape = chapter.pick(
    smoke=(8, (64, 64, 16)), laptop=(32, (128, 64, 32)), full=(8, THREAD_SHAPE)
)
models = {name: method(UNet(width)).to(device) for name, method in methods.items()}
measured = {}
print(
    f"Peak above parameters and inputs, width {width}, {format_shape(step_shape)}"
)
for name, model in models.items():
    step = training_step(model, step_shape)
    with torchdiet.track_memory(device) as run:
        step()
    measured[name] = run.added_bytes
    print(f"{format_bytes(run.added_bytes):>9}  {name}")

timed_shape = chapter.pick(
    smoke=(32, 32, 16), laptop=(64, 64, 32), full=(256, 64, 32)
)
steps = {name: training_step(model, timed_shape) for name, model in models.items()}
times = torchdiet.compare_times(steps, repeats=3, warmup=1, device=device)
chapter.times({format_shape(timed_shape): times}, across="Time of a step")

# %% cellView="form" jupyter={"source_hidden": true} tags=["remove-input"]
# @title Check the claims above
for name, subject in [
    ("checkpoint each block", "Checkpointing each block"),
    ("store only convolutions", "Storing only convolution outputs"),
]:
    claim = f"{subject} gives the gradients of the plain network"
    chapter.check_close(claim, gradients[name], gradients["plain"], within=1e-10)
    chapter.check(
        f"{subject} lowers the measured peak", measured[name] < measured["plain"]
    )
chapter.check(
    "Checkpointing each block adds about a third to the arithmetic of the convolutions",
    1.3 < work["checkpoint each block"] / work["plain"] < 1.4,
)
chapter.check(
    "Storing only convolution outputs adds less than 5% to that arithmetic",
    work["store only convolutions"] < 1.05 * work["plain"],
)
for name, peak in measured.items():
    chapter.record(f"peak above parameters and inputs: {name}", peak, "bytes")

# %% [markdown]
# ## Recomputing has limits
#
# - **Several whole activations remain.** The backward of one layer needs its input and two
#   gradients at once. To go lower, the network must work on part of the scan at a time, which is
#   the subject of [chapter 6](06_making_it_fit.ipynb). That chapter also covers half precision and
#   autocast.
# - **A prediction that only just fits may fail.** It leaves out workspace and
#   [fragmentation](../book/glossary.md#fragmentation), which is free memory in gaps too small to
#   use. We also left out the optimizer, which adds little to a network with so few parameters. Pass
#   `optimizer=` to `estimate` to count it.
# - **A checkpointed block runs twice, and so do its side effects.** Group norm has none, but batch
#   norm would update its running statistics twice in each step.
# - **Wrapping a block renames its parameters.** `stem.0.weight` becomes `stem.block.0.weight`, so
#   load saved weights before you wrap.
# - **`StoreConvolutions` is written for this one network,** with sides that are multiples of 16.
#   For other networks, `torch.compile` can choose what to recompute. The
#   [benchmarks](../book/benchmarks.md) compare it with checkpointing.
#
# ## Exercises
#
# **1.** People often call `model.eval()` before inference. Does that stop PyTorch from saving
# activations?

# %%
trial = copy.deepcopy(block)
trial.train()  # change this line
print(f"Saved for backward: {saved_mib(trial, sample):.1f} MiB")

# %% [markdown]
# <details><summary>Answer</summary>
#
# No. `eval()` changes how layers such as dropout and batch norm behave, but PyTorch still builds
# the graph and saves the activations. For inference, use both `eval()` and `no_grad()`.
#
# </details>

# %% cellView="form" jupyter={"source_hidden": true, "outputs_hidden": true} tags=["solution"]
# @title Solution
in_eval = saved_mib(copy.deepcopy(block).eval(), sample)
with torch.no_grad():
    in_no_grad = saved_mib(block, sample)
print(f"eval(): {in_eval:.1f} MiB. no_grad(): {in_no_grad:.1f} MiB.")
chapter.check(
    "`eval()` saves as many activations as training does, and `no_grad()` saves none",
    in_eval == saved_mib(block, sample) and in_no_grad == 0,
)

# %% [markdown]
# **2.** The asker's scans have N slices. At width 32, with each block checkpointed, what is the
# largest N for which a training step fits in 13.48 GiB? Use a multiple of 16. Work it out from the
# bar chart first.

# %%
slices = 16  # change this line
peak = predict_step(checkpoint_blocks(UNet(32)), (512, 512, slices)).peak_bytes
print(f"Predicted peak for {slices} slices: {format_bytes(peak)}")

# %% [markdown]
# <details><summary>Answer</summary>
#
# It can train on 32 slices. Apart from the parameters, memory is proportional to the number of
# voxels. The bar chart is for 64 slices. So 32 slices need half of that memory, which fits, and 48
# slices need three quarters of it, which does not.
#
# </details>

# %% cellView="form" jupyter={"source_hidden": true, "outputs_hidden": true} tags=["solution"]
# @title Solution
wrapped = checkpoint_blocks(UNet(32))
by_slices = {n: predict_step(wrapped, (512, 512, n)).peak_bytes for n in (32, 48)}
for n, nbytes in by_slices.items():
    print(f"Predicted peak for {n} slices: {format_bytes(nbytes)}")
chapter.check(
    "With checkpointing, width 32 is predicted to train on 32 slices, but not on 48",
    by_slices[32] < ROOM < by_slices[48],
)

# %% [markdown]
# **3.** It would be simpler to wrap the whole network in a single `Checkpointed`. The forward pass
# would then save only the input. What happens to the peak?

# %%
candidate = UNet(32)  # change this line
print("Predicted peak:", format_bytes(predict_step(candidate).peak_bytes))

# %% [markdown]
# <details><summary>Answer</summary>
#
# The peak does not fall. Backward begins by running the whole network again, and keeps all of its
# activations at once, just as the plain forward pass did. Checkpointing helps only when backward
# can finish with one block before it rebuilds the next.
#
# </details>

# %% cellView="form" jupyter={"source_hidden": true, "outputs_hidden": true} tags=["solution"]
# @title Solution
whole = predict_step(Checkpointed(UNet(32))).peak_bytes
print("Predicted peak with one checkpoint:", format_bytes(whole))
chapter.check_bytes(
    "One checkpoint round the whole network leaves the predicted peak as it was",
    whole,
    plain_step.peak_bytes,
    within=0.02,
)

# %% [markdown]
# ## Further reading
#
# - We have no link to the original question.
#   [This search of the PyTorch Forums](https://discuss.pytorch.org/search?q=3D%20UNet%20CUDA%20out%20of%20memory)
#   looks for questions like it.
# - PyTorch's [FAQ](https://docs.pytorch.org/docs/stable/notes/faq.html) explains why an `except`
#   block still holds the failed tensors, so that you must retry after the block, not inside it.
#   [IPython's pull request 11572](https://github.com/ipython/ipython/pull/11572) discusses the
#   stored traceback.
# - [`torch.utils.checkpoint`](https://docs.pytorch.org/docs/stable/checkpoint.html), and PyTorch's
#   [survey of checkpointing techniques](https://pytorch.org/blog/activation-checkpointing-techniques/),
#   which includes choosing by operator what to store.
# - Chen and others, [Training Deep Nets with Sublinear Memory Cost](https://arxiv.org/abs/1604.06174)
#   (2016), on checkpointing. Çiçek and others, [3D U-Net](https://arxiv.org/abs/1606.06650) (2016).
# - In this book, [Read your error](../book/out_of_memory.md) interprets a message that you paste,
#   and [chapter 4](04_tensor_growth.ipynb) finds memory that grows with every step.

# %% cellView="form" jupyter={"source_hidden": true} tags=["remove-input"]
# @title List the checked claims
chapter.finish()
