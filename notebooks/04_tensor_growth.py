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
# # 4. A memory leak: GPU memory grows at every step
#
# Your training loop uses a little more memory at every step, until it runs out. What is it keeping?
#
# ## The short answer
#
# A thread on the PyTorch Forums describes the symptom like this:
#
# > Number of allocated tensors starts to grow if 3D grid size is above (110, 110, 110)
#
# The usual cause of growth is a list or a running total that keeps a tensor from each step, most
# often the loss. A loss looks like a single number, but it also holds its *autograd graph*, which is
# PyTorch's record of how the loss was computed. Until `backward()` has run, that graph holds the
# large intermediate tensors of the forward pass.
#
# Such a mistake leaks at any input size, so **it does not explain why the growth in the thread starts
# only above size 110**. The thread's training loop was never posted, and we cannot know what went
# wrong in it.
#
# **To fix the usual cause, keep `loss.item()` instead of `loss`, and validate under
# `torch.no_grad()`.** The loop below does both. It also prints the memory in use after each epoch, so
# that you can see any growth.

# %%
import gc

import torch
from torch import nn


def loss_of(model, x, y):
    return (model(x) - y).square().mean()


def train_step(model, optimizer, x, y):
    model.train()
    optimizer.zero_grad()
    loss = loss_of(model, x, y)
    loss.backward()
    optimizer.step()
    return loss.item()  # a Python number, which holds no graph


@torch.no_grad()  # no backward pass follows, so build no graph
def validation_step(model, x, y):
    model.eval()
    return loss_of(model, x, y).item()


def bytes_in_use(device):
    if torch.device(device).type == "cuda":
        return torch.cuda.memory_allocated(device)
    # A CPU has no such counter, so add up the tensors that Python can see.
    tensors = [o for o in gc.get_objects() if type(o) is torch.Tensor]
    return sum(t.numel() * t.element_size() for t in tensors)


device = "cuda" if torch.cuda.is_available() else "cpu"
model = nn.Sequential(nn.Linear(64, 256), nn.Tanh(), nn.Linear(256, 1)).to(device)
optimizer = torch.optim.Adam(model.parameters())
inputs = torch.randn(5, 1024, 64, device=device)  # five batches
batches = [(x, x[:, :1].sin()) for x in inputs]

history = []
for epoch in range(4):
    train_losses = [train_step(model, optimizer, x, y) for x, y in batches[:4]]
    history.append(validation_step(model, *batches[4]))
    used = bytes_in_use(device) / 2**20
    print(f"epoch {epoch}: loss {history[-1]:.3f}, {used:.2f} MiB")

# %% [markdown]
# The memory stays level, so this loop does not leak. In your own loop, take the reading at the same
# place in each step or epoch. Ignore a jump at the start, when the gradients and the optimizer's state
# are created. A reading that rises every time after that is a leak. On a CPU the reading is rough,
# because Python cannot see every tensor that a graph holds.
#
# On a GPU, `.item()` makes Python wait until the loss is ready. If that slows a very fast loop, add up
# `loss.detach()`, which is a tensor with no graph, and call `.item()` once at the end of the epoch.
#
# If memory still grows, use `torchdiet.find_leaks(step)` from this book's library. It runs your step
# a few times and names the variable that keeps the memory. `torchdiet leaks train.py` does that
# for a whole script, validation included, and the [guide to leaks](../book/leaks.md) lists the less
# common causes. If memory is level but too high, run [`torchdiet memory train.py`](../book/peak.md).
#
# The rest of the chapter runs from the block above and the next two cells. `chapter` picks the sizes,
# shows the figures, and checks the text's claims against this run.

# %% tags=["parameters"]
import os

# The profile sets the sizes: "smoke", "laptop" or "full".
profile = os.environ.get("TORCHDIET_PROFILE", "laptop")
device = "auto"  # or "cpu", "cuda"
seed = 0

# %%
import copy

import torchdiet
from torchdiet.display.units import GiB, format_bytes
from torchdiet.lab import Chapter

chapter = Chapter("04_tensor_growth", profile, device, seed)
device = chapter.device

# %% [markdown]
# ## The thread's model does not leak in this run
#
# The asker's input has the shape 1×16×S×S×S. At S = 115, the number of tensors on the GPU rose with each
# `backward()`. At S = 110 it did not. It also did not rise when the model was cut short before its
# convolution from 8 to 4 channels.
#
# Here is that model. The thread gives no loss and no optimizer, so we use a mean squared error and SGD.
# `Loop` gathers the variables of a training loop, so that each experiment can start afresh.


# %%
class Model(nn.Module):
    def __init__(self, channels=(32, 16, 8, 4, 1)):
        super().__init__()
        self.first = nn.Sequential(
            nn.ReplicationPad3d(1), nn.Conv3d(16, 16, 3), nn.Tanh()
        )
        self.rest = nn.Sequential()
        for a, b in zip(channels, channels[1:], strict=False):
            self.rest.extend([nn.Conv3d(a, b, 1), nn.Tanh()])

    def forward(self, x):
        return self.rest(torch.cat([self.first(x), x], dim=1))


class Loop:
    def __init__(self, size, model=None):
        self.model = (model or Model()).to(device)
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.1)
        self.x = torch.randn(1, 16, size, size, size, device=device)
        self.y = torch.rand(1, 1, size, size, size, device=device)
        self.history, self.total = [], 0

    def loss(self):
        return loss_of(self.model, self.x, self.y)

    def train(self, retain_graph=False):
        """Like train_step, but it returns the loss as a tensor."""
        self.optimizer.zero_grad()
        loss = self.loss()
        loss.backward(retain_graph=retain_graph)
        self.optimizer.step()
        return loss


# %% [markdown]
# The usual way to count tensors is to ask Python's garbage collector, `gc`. We count after each of three
# training steps, and measure the bytes with `track_memory` from [chapter 0](00_measuring.ipynb). The
# `laptop` and `full` profiles use sizes on both sides of the reported threshold.


# %%
def tensor_count():
    return sum(type(o) in (torch.Tensor, nn.Parameter) for o in gc.get_objects())


def train_and_count(size):
    loop, counts = Loop(size), []
    loop.train()  # the first step creates the gradients
    with torchdiet.track_memory(device) as run:
        for _ in range(3):
            loop.train()
            counts.append(tensor_count())
    return counts, run


THREAD_SIZES = [110, 115, 125]
sizes = chapter.pick(smoke=[20, 24], laptop=THREAD_SIZES, full=THREAD_SIZES)
trained = {size: train_and_count(size) for size in sizes}
chapter.table(
    ["S", "Tensors after each step", "Peak added", "Left behind"],
    [
        [s, counts, format_bytes(run.added_bytes), format_bytes(run.retained_bytes)]
        for s, (counts, run) in trained.items()
    ],
)

# %% cellView="form" jupyter={"source_hidden": true} tags=["remove-input"]
# @title Check the claims above
for s, (_, run) in trained.items():
    chapter.record(f"peak added by a step at S = {s}", run.added_bytes, "bytes")
chapter.check(
    "On this device and this version of torch, training the thread's model leaves "
    "no tensors and no bytes behind",
    all(
        len(set(n)) == 1 and run.retained_bytes == 0 for n, run in trained.values()
    ),
    f"tried at S = {', '.join(map(str, sizes))}",
)
if chapter.unrolls:
    chapter.say(
        "Most of each peak here is workspace, the scratch memory of one operation. This CPU build "
        "has no oneDNN, as on a Mac, so the 3×3×3 convolution copies its input 27 times over, and "
        "frees the copies when it returns."
    )

# %% [markdown]
# "Peak added" is the most memory that the steps added at any moment, and "Left behind" is what they
# still held at the end. The count is level and nothing is left behind, so there is no leak. That
# result holds only for the device and the version of torch that are named under the table. The asker
# had another machine and a much older PyTorch, so a bug in that software remains possible. So does a
# mistake in their training loop, which was not posted. The rest of this chapter is about such
# mistakes, because they are the part that you can fix.
#
# ## A loss holds its saved tensors until backward has run
#
# During the forward pass, PyTorch adds a *node* to the
# [autograd graph](../book/glossary.md#autograd-graph) for each operation whose result needs a gradient.
# The node knows how to compute that operation's gradient, and it keeps the tensors that its formula
# needs. These are its [saved tensors](../book/glossary.md#saved-tensor). For example, a convolution saves
# its input, and `tanh` saves its output.
#
# The loss refers to the last node through `loss.grad_fn`, and each node refers to the nodes before it.
# Python frees an object only when nothing refers to it, so the loss keeps the whole graph alive.
# `backward()` frees each node's saved tensors once it has used them, but it leaves the nodes in place.

# %% cellView="form" jupyter={"source_hidden": true} tags=["remove-input"]
# @title Draw the graph
from torchdiet.lab.diagrams import graph, graph_list

chapter.show(
    graph.draw(),
    "The autograd graph of the model, drawn twice as a chain of nodes that hangs from the loss. "
    "Before backward, the nodes hold eight saved tensors, of which the concatenation is the largest. "
    "After backward, the same nodes remain and all eight tensors are freed.",
)

# %% [markdown]
# We can predict the size of this graph from the shapes. From the bottom of the picture upwards, it saves:
#
# - the padded input, with 16 channels of (S + 2)³ voxels (3D pixels);
# - the first `tanh` output and the concatenation, with 16 and 32 channels of S³ voxels;
# - the other four `tanh` outputs, with 16, 8, 4 and 1 channels;
# - the difference from the target, with 1 channel, which `square` needs.
#
# Each float32 value takes 4 bytes. The picture is for S = 115. The next cell picks a size that runs
# quickly, and compares the sum with a measurement. After backward, only the loss's own value should
# remain.


# %%
def graph_bytes(size):
    channels = 16 + 32 + 16 + 8 + 4 + 1 + 1
    return 4 * (16 * (size + 2) ** 3 + channels * size**3)


def held_by_a_loss(loop):
    with torchdiet.track_memory(device) as forward:
        loss = loop.loss()
    with torchdiet.track_memory(device) as backward:
        loss.backward()
        loop.optimizer.zero_grad()  # leave the gradients out of the count
    return forward.retained_bytes, forward.retained_bytes + backward.retained_bytes


size = chapter.pick(smoke=24, laptop=48, full=115)
before, after = held_by_a_loss(Loop(size))
print(f"predicted at S = {size}:", format_bytes(graph_bytes(size)))
print("held before backward:", format_bytes(before))
print("held after backward:", format_bytes(after))

# %% cellView="form" jupyter={"source_hidden": true} tags=["remove-input"]
# @title Check the claims above
chapter.check_bytes(
    "Before backward, a loss holds the saved tensors that we predicted from the shapes",
    before,
    graph_bytes(size),
)
chapter.check(
    "After backward, a loss holds less than 1 KiB of tensors",
    0 < after < 1024,
    f"it holds {format_bytes(after)}",
)

# %% [markdown]
# ## A list of losses keeps one graph for each step
#
# Normally the loss goes away at the next step, and its graph goes with it. A list prevents that. So does
# a running total, because `total + loss` adds a node that refers to the graphs of both the old total
# and the new loss. The cost of each step depends on whether backward has freed the saved tensors.

# %% cellView="form" jupyter={"source_hidden": true} tags=["remove-input"]
# @title Draw what a list keeps alive
chapter.show(
    graph_list.draw(),
    "Three lists after three steps. With no backward, each loss in the list holds a graph with all "
    "its saved tensors. After backward, each loss holds only the graph's nodes. With loss.item(), "
    "the list holds three Python numbers and no graph.",
)

# %% [markdown]
# Here are five common mistakes, each one line long. Two of them keep a whole graph, with its saved
# tensors, at each step. Can you tell which before you read the table? We measure them with
# `torchdiet.find_leaks`, which runs a step several times and counts what is alive after each run.


# %%
def append_loss(loop):
    loop.history.append(loop.train())


def sum_losses(loop):
    loop.total = loop.total + loop.train()


def append_retained(loop):
    loop.history.append(loop.train(retain_graph=True))


def sum_validation(loop):
    loop.total = loop.total + loop.loss()


def append_output(loop):
    loop.history.append(loop.model(loop.x).detach())


def growth_of(step, size, model=None):
    loop = Loop(size, model)
    return torchdiet.find_leaks(lambda: step(loop), steps=3, warmup=1)


mistakes = [append_loss, sum_losses, append_retained, sum_validation, append_output]
growth = {step.__name__: growth_of(step, size) for step in mistakes}
chapter.table(
    [f"Added by each step, S = {size}", "Memory", "Tensors", "Nodes"],
    [
        [
            f"`{name}`",
            format_bytes(report.bytes_per_step),
            round(report.tensors_per_step),
            round(report.nodes_per_step),
        ]
        for name, report in growth.items()
    ],
)

# %% cellView="form" jupyter={"source_hidden": true} tags=["remove-input"]
# @title Check the claims above
chapter.check(
    "All five mistakes leak, and `find_leaks` traces each to its list or its total",
    [[f.holder for f in report.findings] for report in growth.values()]
    == [*[["loop.history"], ["loop.total"]] * 2, ["loop.history"]],
)
chapter.check(
    "A loss that is appended or summed after backward keeps graph nodes, and less than "
    "1 KiB of tensors",
    all(
        growth[name].bytes_per_step < 1024 and growth[name].nodes_per_step
        for name in ("append_loss", "sum_losses")
    ),
)
for name in ("append_retained", "sum_validation"):
    chapter.check_bytes(
        f"`{name}` keeps one whole graph at each step",
        growth[name].bytes_per_step,
        graph_bytes(size),
    )
chapter.check_bytes(
    "`append_output` keeps one output at each step",
    growth["append_output"].bytes_per_step,
    4 * size**3,
)
storage = nn.functional.mse_loss(
    torch.ones(1000), torch.zeros(1000)
).untyped_storage()
chapter.check(
    "On a CPU, the number that `mse_loss` returns sits in a block as large as its input",
    storage.nbytes() == 4 * 1000,
    f"a block of {storage.nbytes():,} bytes for 1,000 float32 values",
)
chapter.check(
    "The diagrams show as many nodes and saved bytes as the model's graph has",
    len(graph.NODES) == growth["append_loss"].nodes_per_step
    and graph.saved_bytes(size) == graph_bytes(size),
)

# %% [markdown]
# The "Memory" column counts only tensors, and not the nodes. The mistakes fall into three groups.
#
# - **A whole graph.** `sum_validation` never calls backward, and `append_retained` tells backward not to
#   free the saved tensors. These two fill a GPU quickly.
# - **Only the nodes.** `append_loss` and `sum_losses` keep the loss after backward. The nodes are small,
#   and they live in the computer's main memory, so this is a slow leak that `bytes_in_use` hardly shows.
#   Some built-in losses leak more. On a CPU, `mse_loss` returns its one number inside a block of
#   memory as large as the model's output, so a list of such losses keeps all those blocks.
# - **Only the tensor.** `detach()` gives a tensor with no graph, so `append_output` keeps just the output.
#   That still adds up over a large data set.
#
# Let us follow `sum_validation` for three steps, and print `tensor_count` and `bytes_in_use` after
# each. The figure comes from `track_memory`, which also sees the tensors that Python cannot, so on a
# CPU it rises higher than the printed readings.


# %%
def three_steps(step):
    loop, readings = Loop(size), []
    with torchdiet.track_memory(device) as run:
        for _ in range(3):
            step(loop)
            readings.append((tensor_count(), bytes_in_use(device)))
    for count, used in readings:
        print(f"{count} tensors, {format_bytes(used)}")
    return readings, run


leaky_readings, leaky_run = three_steps(sum_validation)

# %% cellView="form" jupyter={"source_hidden": true} tags=["remove-input"]
# @title Draw the timeline
from torchdiet.display import figures

blocks, end = leaky_run.timeline.blocks, len(leaky_run.timeline.levels)
starts = [block.born for block in blocks if block.name == "pad"]
kept = [(block.nbytes, block.born, end) for block in blocks if block.freed is None]
# Only what stays is drawn, since the convolutions' workspace would dwarf it.
at_start = leaky_run.timeline.levels[0]
chapter.show(
    figures.timeline(
        [at_start + sum(n for n, born, _ in kept if born <= e) for e in range(end)],
        [
            figures.Band(f"graph of step {n}", [k for k in kept if a <= k[1] < b])
            for n, (a, b) in enumerate(
                zip(starts, [*starts[1:], end], strict=True), 1
            )
        ],
        {f"step {n}": start - 1 for n, start in enumerate(starts, 1)},
        title="Each validation step leaves its graph on top of the last",
        source=f"{chapter.source('measured')} Temporary memory is left out.",
    ),
    "Memory timeline of three validation steps, with the start of each marked. Memory climbs "
    "during each step, and each step's graph stays as a layer until the end.",
)

# %% cellView="form" jupyter={"source_hidden": true} tags=["remove-input"]
# @title Compare the readings with the true growth
(count_2, used_2), (count_3, used_3) = leaky_readings[1:]
true = growth["sum_validation"]
chapter.say(
    f"Both printed readings rise, and the asker saw a rising count too. In the last step, `bytes_in_use` "
    f"rose by {format_bytes(used_3 - used_2)}, where `find_leaks` found "
    f"{format_bytes(true.bytes_per_step)}. The garbage collector saw {count_3 - count_2} of the "
    f"{true.tensors_per_step:.0f} new tensors. It cannot see a tensor that is saved only as the output "
    "of an operation. A count also treats a 4-byte loss and a huge tensor alike, so bytes are "
    "the better reading."
)
chapter.check(
    "The garbage collector's count rises, as in the thread, but it misses part of a kept graph",
    0 < count_3 - count_2 < true.tensors_per_step,
    f"it sees {count_3 - count_2} of {true.tensors_per_step:.0f} new tensors",
)
chapter.check(
    "`bytes_in_use` shows most of the growth from a kept graph",
    used_3 - used_2 > true.bytes_per_step / 2,
    f"it shows {format_bytes(used_3 - used_2)} of {format_bytes(true.bytes_per_step)}",
)

# %% [markdown]
# ## The size decides when memory runs out, not whether it grows
#
# Could such a mistake start to leak only above some size, or only in a deeper model? We run
# `append_retained` again at half the size, and then also without the last two convolutions.

# %%
variants = {
    f"S = {size}": growth["append_retained"],
    f"S = {size // 2}": growth_of(append_retained, size // 2),
    "shallower": growth_of(append_retained, size // 2, Model((32, 16, 8))),
}
for name, report in variants.items():
    print(f"{name}: {report.tensors_per_step:.0f} more tensors at each step")

# %% [markdown]
# It leaks in every case. The size changes only how many steps fit before memory runs out. We can predict
# that number at the thread's sizes with `torchdiet.estimate`, which runs a training step on
# [fake tensors](../book/glossary.md#fake-tensor). They have shapes but take no memory. The prediction
# leaves out *workspace*, the scratch memory of one operation, so its peaks can be lower than measured
# ones.


# %%
def predicted_peak(step, size):
    x = torch.empty(1, 16, size, size, size, device="meta")
    y = torch.empty(1, 1, size, size, size, device="meta")
    return torchdiet.estimate(step, Model(), x, y).peak_bytes


peaks = {s: predicted_peak(loss_of, s) for s in THREAD_SIZES}
chapter.table(
    ["S", "Peak of one step", "One kept graph", "Steps that fit in 12 GiB"],
    [
        [
            s,
            format_bytes(peak),
            format_bytes(graph_bytes(s)),
            1 + (12 * GiB - peak) // graph_bytes(s),
        ]
        for s, peak in peaks.items()
    ],
    "predicted",
)

# %% cellView="form" jupyter={"source_hidden": true} tags=["remove-input"]
# @title Check the claims above
whole, half, shallower = variants.values()
chapter.check(
    "`append_retained` leaks as many tensors at half the size, and it leaks in the "
    "shallower model too",
    half.tensors_per_step == whole.tensors_per_step and shallower.leaking,
)
for s in THREAD_SIZES:
    chapter.record(f"one graph at S = {s}", graph_bytes(s), "bytes", "predicted")

# %% [markdown]
# A short run can therefore finish at one size and fail at the next, which looks like a threshold. But the
# asker reported a count that stayed level at S = 110, and a leak of this kind would raise it there too.
# So the reported threshold stays unexplained.
#
# ## The thread's test never calls backward
#
# The thread's one answer ran 100 forward passes at each of the three sizes, on torch 1.4, and found no
# leak. That was a fair first test, but the asker saw the growth in `backward()`, which the test never
# calls. Here is the same loop with three passes.


# %%
def forward_only(model, x, y):  # y is unused, since there is no loss
    for _ in range(3):
        output = model(x)
    return output


loop = Loop(size)
with torchdiet.track_memory(device) as answer:
    forward_only(loop.model, loop.x, loop.y)
answer_peak = predicted_peak(forward_only, 115)
print("left behind:", format_bytes(answer.retained_bytes))
print("predicted peak at S = 115")
print("  this loop:", format_bytes(answer_peak))
print("  a training step:", format_bytes(peaks[115]))

# %% cellView="form" jupyter={"source_hidden": true} tags=["remove-input"]
# @title Check the claims above
# Read the level at the last output, since the peak also has the convolutions' workspace.
levels, last_output = answer.timeline.levels, answer.timeline.blocks[-1]
# This loop has no loss, so its graph does not save the difference from a target.
graphs = (levels[last_output.born] - levels[0]) / (graph_bytes(size) - 4 * size**3)
chapter.check(
    "The forward-only loop holds two graphs at once, but leaves nothing behind",
    graphs > 1.95 and answer.retained_bytes == 0,
    f"{graphs:.1f} graphs are alive as the last pass ends",
)
chapter.check(
    "The forward-only loop is predicted to need more memory than a training step",
    answer_peak > peaks[115],
    f"{format_bytes(answer_peak)} against {format_bytes(peaks[115])}",
)

# %% [markdown]
# The loop does not leak, yet its predicted peak is higher than that of training. In
# `output = model(x)`, Python replaces the old `output` only when the new one is complete, so two
# graphs are alive at once. Running such a loop under `torch.no_grad()` avoids both graphs.
#
# ## Keeping numbers stops the growth, and changes no result
#
# Now we put `train_step` and `validation_step` from the short answer through the same measurement.


# %%
def append_number(loop):
    loop.history.append(train_step(loop.model, loop.optimizer, loop.x, loop.y))


def sum_numbers(loop):
    loop.total = loop.total + validation_step(loop.model, loop.x, loop.y)


fixed = {s.__name__: growth_of(s, size) for s in (append_number, sum_numbers)}
for name, report in fixed.items():
    nbytes, nodes = format_bytes(report.bytes_per_step), report.nodes_per_step
    print(f"{name} adds {nbytes} and {nodes:.0f} nodes")

# %% cellView="form" jupyter={"source_hidden": true} tags=["remove-input"]
# @title Draw the growth before and after the fix
compared = {
    "summing loss tensors": growth["sum_validation"].live_bytes,
    "summing numbers, under no_grad": fixed["sum_numbers"].live_bytes,
}
chapter.lines(
    range(4),
    {name: [n - live[0] for n in live] for name, live in compared.items()},
    title="With the fix, validation gains no memory",
    xlabel="validation steps after the first",
    ylabel="memory gained",
    fixes=["summing numbers, under no_grad"],
)
chapter.check(
    "Neither `train_step` nor `validation_step` leaks tensors or graph nodes",
    not any(report.leaking for report in fixed.values()),
)
chapter.headline(
    f"Memory leaked by each validation step, on a {size}³ volume",
    growth["sum_validation"].bytes_per_step,
    fixed["sum_numbers"].bytes_per_step,
    "bytes",
)

# %% [markdown]
# The fix changes what the loop keeps, and not what it computes. To confirm that, we train two copies of
# one model, the first with the two worst mistakes and the second with the fix.

# %%
leaky = Loop(16)
clean = copy.deepcopy(leaky)
for _ in range(5):
    append_retained(leaky)
    sum_validation(leaky)
    append_number(clean)
    sum_numbers(clean)
print(f"total loss, leaky: {leaky.total.item():.6f}")
print(f"total loss, fixed: {clean.total:.6f}")

# %% cellView="form" jupyter={"source_hidden": true} tags=["remove-input"]
# @title Check the claims above
chapter.check_close(
    "The fixed loop logs the same losses as the leaky loop",
    torch.tensor([*clean.history, clean.total]),
    [*leaky.history, leaky.total],
    within=1e-4,
)
chapter.check_close(
    "The fixed loop ends with the same parameters as the leaky loop",
    list(clean.model.parameters()),
    list(leaky.model.parameters()),
    within=1e-4,
)

# %% [markdown]
# > **Takeaway.** To find a leak, measure how much memory each step adds, not how much is in use. A small
# > input is enough for that. Then keep numbers instead of tensors, and build no graph that you will not use.
#
# ## `find_leaks` names the variable that keeps the memory
#
# In a real program the mistake is harder to see. This trainer keeps a smoothed loss, a preview image and
# the largest error. All three cause a leak, each in a different way. Try to see how before you read
# the report.


# %%
class Trainer(Loop):
    def __init__(self, size):
        super().__init__(size)
        self.smoothed, self.previews, self.errors = 0, [], []

    def step(self):
        self.smoothed = 0.9 * self.smoothed + 0.1 * self.train()
        with torch.no_grad():
            features = self.model.first(self.x)
        self.previews.append(features[0, 0, 0])
        self.errors.append((self.model(self.x) - self.y).abs().max())


trainer = Trainer(size)
case = torchdiet.find_leaks(trainer.step, steps=3, warmup=1)
del trainer  # give the leaked memory back
case

# %% cellView="form" jupyter={"source_hidden": true} tags=["remove-input"]
# @title Check the claims above
chapter.check(
    "`find_leaks` names the trainer's three holders, largest first",
    [finding.holder for finding in case.findings]
    == ["trainer.errors", "trainer.previews", "trainer.smoothed"],
)
errors, previews, smoothed = case.findings
chapter.check_bytes(
    "Each of the trainer's errors keeps a whole graph",
    errors.bytes_per_step,
    graph_bytes(size),
)
chapter.check(
    "Each preview shows one slice of one channel, but keeps all 16 channels alive",
    (previews.view_bytes_per_step, previews.bytes_per_step)
    == (4 * size**2, 4 * 16 * size**3),
)
chapter.check(
    "The smoothed loss keeps graph nodes, and less than 1 KiB of tensors, at each step",
    smoothed.nodes_per_step > 0 and smoothed.bytes_per_step < 1024,
)

# %% [markdown]
# The *holder* is the variable, such as a list, that keeps each step's tensors alive. The line marked
# "Route" says how it keeps them, for example through a convolution's node, `ConvolutionBackward0`.
# "Made at" is the line of code that allocated most of the memory, and "Held from" is the line that
# made the tensor which you stored. The report found three holders:
#
# - `trainer.errors` is a list of single numbers. But each was computed with gradients on and never went
#   through backward, so each keeps a whole graph. The memory was allocated inside the model, which is why
#   "Made at" points there. The line to change is the one marked "Held from".
# - `trainer.previews` holds no graph. But `features[0, 0, 0]` is a [view](../book/glossary.md#view): it
#   shares its memory with `features`. So each small preview keeps the whole of that tensor alive.
# - `trainer.smoothed` is computed from its own earlier value, so its graph reaches back through every
#   step. Backward has freed the saved tensors, and only the nodes pile up.
#
# You fix these three in exercise 3. The [guide to leaks](../book/leaks.md) shows how to watch a loop that
# is not a function, or a script that you would rather not edit.
# [Special cases](../book/special_cases.md#the-leak-finder) lists the tool's limits.
#
# ## Memory can also rise without a leak
#
# - **One operation can need a lot of memory for a moment.** On a GPU, the
#   [workspace](../book/glossary.md#workspace), or scratch memory, of a 3D convolution can jump when the
#   shape changes a little (PyTorch issues [128947](https://github.com/pytorch/pytorch/issues/128947) and
#   [136479](https://github.com/pytorch/pytorch/issues/136479)). That does give a size threshold, but the
#   memory comes back when the operation ends. If you run this chapter on a GPU, such a jump would
#   show in the "Peak added" column of the first table.
# - **`nvidia-smi` or your system monitor can rise while the tensors stay level**, because allocators and
#   convolution libraries keep caches. [Chapter 0](00_measuring.ipynb) explains what each reading counts.
# - **Some growth is intended.** A list that you empty after each epoch looks like a leak within the
#   epoch, so compare readings that are a whole epoch apart.
#
# ## Exercises
#
# **1.** Does `retain_graph=True` leak by itself? Change the loop so that it keeps nothing, and predict
# the result before you run it.

# %%
loop = Loop(16)
for _ in range(3):
    loop.history.append(loop.train(retain_graph=True))  # change this line
    print(format_bytes(bytes_in_use(device)))

# %% [markdown]
# <details><summary>Answer</summary>
#
# No. `retain_graph=True` only stops backward from freeing the saved tensors. When nothing refers to the
# loss any more, Python frees the loss, and the graph and its tensors go with it.
#
# </details>

# %% cellView="form" jupyter={"source_hidden": true, "outputs_hidden": true} tags=["solution"]
# @title Solution
alone = growth_of(lambda loop: loop.train(retain_graph=True), 16)
print(format_bytes(alone.bytes_per_step), "at each step")
chapter.check("`retain_graph=True` does not leak by itself", not alone.leaking)

# %% [markdown]
# **2.** To save GPU memory, someone copies each output to the CPU before storing it. (`.clone()`
# makes it a copy even if you have no GPU.) Why does each step still keep a whole graph? Change the
# line so that it keeps only the output.


# %%
def copying_step(loop):
    loop.history.append(loop.model(loop.x).cpu().clone())  # change this line


copied = growth_of(copying_step, 16)
print(format_bytes(copied.bytes_per_step), "at each step, on", copied.device)

# %% [markdown]
# <details><summary>Answer</summary>
#
# Gradients can flow through a copy, so the copy has a `grad_fn` that leads back to the whole graph. Call
# `detach()` first. The outputs then still pile up, but in main memory, where `nvidia-smi` does not show them.
#
# </details>


# %% cellView="form" jupyter={"source_hidden": true, "outputs_hidden": true} tags=["solution"]
# @title Solution
def detaching_step(loop):
    loop.history.append(loop.model(loop.x).detach().cpu())


detached = growth_of(detaching_step, 16)
print(format_bytes(detached.bytes_per_step), "at each step, on", detached.device)
chapter.check(
    "An output that is detached and moved to the CPU keeps only itself, in main memory",
    (detached.device.type, detached.bytes_per_step) == ("cpu", 4 * 16**3),
)
if copied.nodes_per_step:  # unless you have already fixed the cell above
    chapter.check_bytes(
        "A copy of an output that is not detached keeps a whole graph",
        copied.bytes_per_step,
        graph_bytes(16),
    )

# %% [markdown]
# **3.** Fix the trainer's three leaks. It should still record the same three things. How much
# does each step still add?


# %%
class MyTrainer(Trainer):
    def step(self):
        self.smoothed = 0.9 * self.smoothed + 0.1 * self.train()  # change this line
        with torch.no_grad():
            features = self.model.first(self.x)
        self.previews.append(features[0, 0, 0])  # and this one
        error = (self.model(self.x) - self.y).abs().max()  # and this one
        self.errors.append(error)


mine = torchdiet.find_leaks(MyTrainer(16).step, steps=3, warmup=1)
print(format_bytes(mine.bytes_per_step), f"and {mine.nodes_per_step:.0f} nodes")

# %% [markdown]
# <details><summary>Answer</summary>
#
# Call `.item()` on the loss and on the error, and compute the error under `torch.no_grad()`. Call
# `.clone()` on the preview, so that it has its own memory. What remains is one preview at each step, which
# is 16 × 16 × 4 bytes = 1 KiB. `find_leaks` still reports it, since it cannot know that you meant to keep it.
#
# </details>


# %% cellView="form" jupyter={"source_hidden": true, "outputs_hidden": true} tags=["solution"]
# @title Solution
class FixedTrainer(Trainer):
    def step(self):
        self.smoothed = 0.9 * self.smoothed + 0.1 * self.train().item()
        with torch.no_grad():
            self.previews.append(self.model.first(self.x)[0, 0, 0].clone())
            self.errors.append((self.model(self.x) - self.y).abs().max().item())


trainer = FixedTrainer(16)
rest = torchdiet.find_leaks(trainer.step, steps=3, warmup=1)
print(format_bytes(rest.bytes_per_step), f"and {rest.nodes_per_step:.0f} nodes")
chapter.check(
    "In the fixed trainer, only the previews themselves still grow",
    [(f.holder, f.bytes_per_step) for f in rest.findings]
    == [("trainer.previews", 4 * 16**2)],
)

# %% [markdown]
# ## Further reading
#
# - The thread: [Number of allocated tensors starts to grow if 3D grid size is above (110, 110, 110)](https://discuss.pytorch.org/search?q=Number%20of%20allocated%20tensors%20starts%20to%20grow%20if%203D%20grid%20size%20is%20above%20%28110%2C%20110%2C%20110%29).
# - PyTorch's [FAQ](https://docs.pytorch.org/docs/stable/notes/faq.html) warns against summing loss tensors,
#   and [Autograd mechanics](https://docs.pytorch.org/docs/stable/notes/autograd.html) describes the graph
#   and its saved tensors.
# - [Understanding GPU Memory 2](https://pytorch.org/blog/understanding-gpu-memory-2/), on PyTorch's blog,
#   uses PyTorch's own tools to find tensors that are held by reference cycles.
# - Our [guide to leaks](../book/leaks.md) goes from each symptom to its cause.
#   [Chapter 3](03_unet_oom.ipynb) covers what a notebook keeps alive, and
#   [chapter 5](05_gather_scatter.ipynb) a graph that grows inside one forward pass.

# %% cellView="form" jupyter={"source_hidden": true} tags=["remove-input"]
# @title List the checked claims
chapter.finish()
