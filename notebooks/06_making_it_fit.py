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
# # 6. Training a 3D UNet that is out of memory (OOM) at batch size 1
#
# Your 3D U-Net needs twice the memory that your GPU has, and the batch size is already 1. How can
# you train it without making the network or the scan smaller?
#
# ## The short answer
#
# > torch.OutOfMemoryError: CUDA out of memory. Tried to allocate …
#
# Nearly all of the memory holds *activations*: the outputs of the layers, which PyTorch saves for
# the backward pass. In a 3D network, a single activation can take several GiB.
#
# Try plain PyTorch first. Converting the model and its input to half precision saves up to half of
# the memory (`torch.autocast` may not). [Checkpointing](03_unet_oom.ipynb), which recomputes
# activations instead of keeping them, saves about a third. Training on patches (small sub-volumes)
# saves much more, but it changes what the network computes.
#
# If you need the whole volume and it still does not fit, compute it in *slabs*, a few slices at a
# time. The outputs and the gradients stay the same, but a step takes longer.

# %%
import torch
import torch.nn.functional as F

import torchdiet

device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)
net = torchdiet.UNet3d(1, 2, width=8).to(device)  # or your own 3D network
x = torch.randn(1, 1, 96, 32, 32, device=device)
labels = torch.randint(2, (1, 96, 32, 32), device=device)

in_less_memory = torchdiet.slabwise(net)  # the fix; it shares net's parameters

for name, model in [("plain", net), ("slabs", in_less_memory)]:
    model.zero_grad()
    with torchdiet.track_memory(device) as run:
        loss = F.cross_entropy(model(x), labels)
        loss.backward()
    peak = run.added_bytes / 2**20
    print(f"{name}: loss {loss.item():.4f}, peak {peak:.0f} MiB on {device}")

# %% [markdown]
# This block needs the book's library, `torchdiet` ([how to install it](../book/running.md)). If the
# step is still too large, set a limit, as in `slabwise(net, budget="4GiB")`. A lower budget takes
# more time. `slabwise` is made for convolutional networks, in 2D or 3D, and saves no memory in
# attention. We have [not yet measured it on a GPU](../book/devices.md).
#
# The rest of the chapter runs from the next two cells. `chapter` is a helper that picks the sizes,
# draws the figures, and checks the claims in the text against this run.

# %% tags=["parameters"]
import os

# The profile sets the sizes: "smoke", "laptop" or "full".
profile = os.environ.get("TORCHDIET_PROFILE", "laptop")
device = "auto"  # or "cpu", "cuda"
seed = 0

# %%
import copy
from functools import partial

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import torchdiet
from torchdiet import UNet3d, slabwise
from torchdiet.display.units import GiB, format_bytes, format_shape
from torchdiet.lab import Chapter, fast_half_type, phantom
from torchdiet.lab.diagrams import halo, two_passes
from torchdiet.lab.recomputing import StoreConvolutions, checkpoint_blocks
from torchdiet.measure.operators import count_computing_operators

chapter = Chapter("06_making_it_fit", profile, device, seed)
device = chapter.device

# %% [markdown]
# ## Activations are nearly all of the peak
#
# We continue with the problem of [chapter 3](03_unet_oom.ipynb). The scan has 512×512×64 voxels,
# and the U-Net has *width* 32, which means 32 channels at full resolution. PyTorch could reserve
# 13.48 GiB of the GPU's 14.76 GiB, so a training step has to fit in **13.48 GiB**.
#
# What is the memory used for? `estimate` runs the step on
# [fake tensors](../book/glossary.md#fake-tensor), which have shapes but no data, so it needs
# neither the GPU nor the scan. The *peak* is the most memory in use at any moment of the step.

# %%
SCAN, ROOM = (512, 512, 64), 13.48 * GiB


def predict(model, dtype=torch.float32, shape=SCAN):
    x = torch.empty(1, 1, *shape, dtype=dtype, device="meta")
    labels = torch.empty(1, *shape, dtype=torch.long, device="meta")
    return torchdiet.estimate(model, x, target=labels, loss=F.cross_entropy)


wide = UNet3d(1, 2, width=32)
plain = predict(wide)
print(f"predicted peak: {format_bytes(plain.peak_bytes)}, of which")
for part in ("activations", "inputs", "parameters"):
    print(f"  {part}: {format_bytes(plain.parts[part])}")

# %% [markdown]
# Most of those bytes are at full resolution, where one activation takes 32 × 512 × 512 × 64 × 4 bytes
# = 2 GiB. [Chapter 3](03_unet_oom.ipynb) draws the network with the bytes at each resolution.
#
# This rules out much of the advice written for language models. Adam's state is only twice the
# size of the parameters, so a smaller optimizer would save almost nothing. Nor would dividing the
# parameters between GPUs. Gradient accumulation needs a batch that can be split. We need smaller
# activations, or fewer.
#
# ## With half precision, checkpointing is enough for this scan
#
# *Half precision* stores each value in 2 bytes instead of 4, which makes the activations smaller.
# To use it everywhere, convert both the model and the input with `.to(torch.bfloat16)`.
#
# Chapter 3 has two methods that keep fewer activations, and recompute the others in backward. One
# checkpoints each block, and the other stores only the convolutions' outputs. Here are their
# predicted peaks in both precisions.

# %%
methods = {
    "plain": lambda net: net,
    "checkpoint each block": checkpoint_blocks,
    "store only convolutions": StoreConvolutions,
}
wide_half = copy.deepcopy(wide).to(torch.bfloat16)
in_float32, in_half = {}, {}
for name, method in methods.items():
    in_float32[name] = predict(method(wide)).peak_bytes
    in_half[name] = predict(method(wide_half), torch.bfloat16).peak_bytes


def spell(peak):
    return format_bytes(peak) + (" (fits)" if peak < ROOM else "")


rows = [[name, spell(in_float32[name]), spell(in_half[name])] for name in methods]
chapter.table(["Method", "float32", "Half precision"], rows, source="predicted")

# %% cellView="form" jupyter={"source_hidden": true} tags=["remove-input"]
# @title Check the claims above
share = plain.parts["activations"] / plain.peak_bytes
chapter.check(
    "Activations are over 95% of the plain network's predicted peak",
    share > 0.95,
    f"{share:.1%} of a peak of {format_bytes(plain.peak_bytes)}",
)
full_resolution = sum(
    nbytes
    for layer, nbytes in plain.layers.items()
    if layer.startswith(("body.stem", "body.up.3", "head"))
)
chapter.check(
    "Most of the activations' bytes are at full resolution",
    full_resolution > plain.parts["activations"] / 2,
    f"{format_bytes(full_resolution)} of {format_bytes(plain.parts['activations'])}",
)
kept = [in_half[name] / in_float32[name] for name in methods]
chapter.check(
    "Half precision halves the predicted peak of each method",
    all(0.45 < part < 0.55 for part in kept),
    f"it leaves {min(kept):.0%} to {max(kept):.0%} of the float32 peak",
)
saved = 1 - in_float32["checkpoint each block"] / in_float32["plain"]
chapter.check(
    "Checkpointing each block saves about a third of the predicted peak",
    0.28 < saved < 0.4,
    f"it saves {saved:.0%}",
)
chapter.check(
    "In float32, neither method of chapter 3 fits in 13.48 GiB",
    min(in_float32.values()) > ROOM,
    f"the lowest predicted peak is {format_bytes(min(in_float32.values()))}",
)
unaided, *recomputing = in_half.values()
chapter.check(
    "In half precision, both methods of chapter 3 fit, but the plain network does not",
    max(recomputing) < ROOM < unaided,
    f"their predicted peaks are {' and '.join(map(format_bytes, recomputing))}, "
    f"and its peak is {format_bytes(unaided)}",
)

# %% [markdown]
# The predictions leave out the [workspace](../book/glossary.md#workspace), which a convolution borrows
# while it runs, and the [CUDA context](../book/glossary.md#cuda-context), which is CUDA's own memory.
#
# In float32 nothing fits, although storing only the convolutions' outputs comes close. In half
# precision both methods fit. If your network trains well in half precision, you can stop here. But
# each of the two half-precision types has a cost:
#
# - **bfloat16** has the range of float32, but only two or three significant digits, so a small
#   update to a weight can round to nothing. NVIDIA's GPUs support it from the Ampere generation
#   (A100, RTX 30 series). The T4, which is common on Colab, has float16 but no native bfloat16.
# - **float16** has one more digit but a narrow range, so small gradients become zero. The remedy is
#   *loss scaling*: multiply the loss by a large number before backward, and divide the gradients by
#   it afterwards (see exercise 1). PyTorch's `GradScaler` does this, but it does not accept float16
#   parameters, so you have to keep a float32 copy of them for the optimizer.
#
# ## Autocast may save nothing in this network
#
# Because of these costs, most people use `torch.autocast` instead. It leaves the parameters in
# float32, and chooses a precision for each operation. On CUDA, it runs convolutions in half
# precision, but group norm and upsampling in float32.
#
# Our network alternates between the two kinds. For each value, a group norm saves its float32
# input (4 bytes), the ReLU saves its float32 output (4 bytes), and the next convolution saves a
# half-precision copy of that output (2 bytes). That makes 10 bytes. Plain float32 needs only 8,
# because it makes no copy.
# Autocast does not move batch norm or instance norm to float32, so networks that use those do
# better.
#
# From here on we run real steps, on a synthetic scan that is small enough for every method. On a
# GPU, this cell also measures autocast.

# %%
width, shape = chapter.pick(
    smoke=(4, (128, 32, 32)),
    # On a Mac's CPU, a convolution needs far more memory and time.
    laptop=(8, (192, 32, 32)) if chapter.unrolls else (16, (256, 48, 32)),
    full=(32, (256, 128, 64)),
)
subject = phantom(shape, n_classes=2)
x, labels = subject.image[None, None].to(device), subject.labels[None].to(device)
torch.manual_seed(seed)  # the same weights each time that this cell runs
net = UNet3d(1, 2, width).to(device)
if device.type == "cpu":  # the layout in which a CPU convolves fastest
    net.to(memory_format=torch.channels_last_3d)


def train(model, x=x, labels=labels):
    F.cross_entropy(model(x).float(), labels).backward()
    model.zero_grad()


def train_under_autocast():
    with torch.autocast("cuda", torch.float16):
        loss = F.cross_entropy(net(x), labels)
    loss.backward()
    net.zero_grad()


def peak_of(step):
    """The measured peak of step(), with the scan, the labels and the parameters."""
    with torchdiet.track_memory(device) as run:
        step()
    return run.added_bytes + sum(t.nbytes for t in (x, labels, *net.parameters()))


plain_peak = peak_of(partial(train, net))
print(f"width {width}, {format_shape(shape)}, measured on {device}")
print(f"float32: {format_bytes(plain_peak)}")
if device.type == "cuda":
    mixed_peak = peak_of(train_under_autocast)
    chapter.record("plain step under float16 autocast", mixed_peak, "bytes")
    print(f"float16 autocast: {format_bytes(mixed_peak)}")
else:
    print("autocast: not confirmed by this run, which has no CUDA GPU")

# %% [markdown]
# ## Patches fit, but they change the result
#
# All the methods so far need a few whole activations at once, so a larger scan will not fit. To
# save more, we have to cut the volume. The usual way is to cut it into *patches*, and to treat each
# patch as an input of its own. For prediction the patches often overlap and their outputs are
# averaged, which is called a *sliding window*.
#
# How much does that change the output? We run the same **untrained** network on the whole volume,
# on four patches, and on overlapping patches. We also try slabs, which the next sections explain. A
# *slice* is one index along the axis that we cut. The error is the difference from the output for the
# whole volume, as a percentage of that output's standard deviation.

# %%
PATCH = shape[0] // 4


def sliding_window(model, stride):
    total, votes = x.new_zeros(1, 2, *shape), x.new_zeros(shape[0], 1, 1)
    for start in range(0, shape[0] - PATCH + 1, stride):
        window = slice(start, start + PATCH)
        total[:, :, window] += model(x[:, :, window])
        votes[window] += 1
    return total / votes


with torch.no_grad():
    whole = net(x)
    outputs = {
        "patches": sliding_window(net, PATCH),
        "overlapping patches": sliding_window(net, PATCH // 2),
        "slabs": slabwise(net)(x),
    }

errors = {}  # the root mean square for each slice, over the output's own spread
for name, output in outputs.items():
    errors[name] = (output - whole).square().mean((0, 1, 3, 4)).sqrt() / whole.std()
    print(f"{name}: mean error {errors[name].mean():.1%}")

# %% cellView="form" jupyter={"source_hidden": true} tags=["remove-input"]
# @title Draw the error in each slice
grouped = {
    name: error.square().view(64, -1).mean(1).sqrt()
    for name, error in errors.items()
}
group = shape[0] // 64
chapter.lines(
    range(group // 2, shape[0], group),
    {name: (100 * error).tolist() for name, error in grouped.items()},
    title="Patches change an untrained network's output in every slice, "
    "not only at the cuts (dotted lines)",
    xlabel="slice",
    ylabel="error",
    unit="% of the output's standard deviation",
    fixes=["slabs"],
    marks=range(PATCH, shape[0], PATCH),
)
least = min(grouped["patches"].min(), grouped["overlapping patches"].min())
chapter.check(
    "Patches, overlapping or not, change the untrained network's output by over 1% "
    "all along the volume",
    least > 0.01,
    f"the smallest error is {least:.1%} of the output's standard deviation",
)

# %% [markdown]
# The error has two main causes. Near a cut, a convolution reads zeros where the volume had
# neighbouring voxels. That makes the spikes, and overlapping patches have more of them, because they
# also have cuts halfway between the dotted lines. And everywhere in a patch, each normalisation layer
# (*norm*) uses the mean and variance of that patch, in place of those of the volume.
#
# The figure shows that patches compute a different function. It does not show that they segment
# worse: a network that is trained on patches adapts to both effects, and many of the best
# segmentation models are trained that way. But such a network cannot use anything outside its patch,
# such as the same organ on the other side of the body. If you need that, both causes can be removed.
#
# ## A halo makes the convolutions exact
#
# A 3×3×3 convolution reads one slice beyond each side of the slices that it computes. So we give it
# those extra slices, which are called the *halo*. A *slab* is a run of neighbouring slices that is
# computed with a halo, so that its result is exact.

# %% cellView="form" jupyter={"source_hidden": true} tags=["remove-input"]
# @title Draw the halo
chapter.show(
    halo.draw(),
    "Three diagrams of six slices passing through two convolutions. A patch reads zeros "
    "beyond its cuts, and each convolution makes one more slice wrong on each side. A slab "
    "reads two more slices of the input on each side, and all its outputs are correct. With "
    "a pooling between the convolutions, it reads three more on each side.",
)

# %% [markdown]
# The halo grows with each convolution, and it grows faster after pooling, because one pooled slice
# covers two slices of the input. If convolution $i$ works at a resolution that has been halved $p_i$
# times, the halo on each side of the input is
#
# $$
# h = \sum_i 2^{p_i}.
# $$
#
# Our U-Net has five resolutions, with two convolutions at the lowest and four at each of the others.
# So its convolutions alone need 4 × (1 + 2 + 4 + 8) + 2 × 16 = 92 slices on each side, which is far
# too many. The true halo is wider still, because upsampling also reads a neighbouring slice, and a
# slab must not cut through a pooling window.
#
# The solution is to store the low-resolution activations whole, since they are small.
# A halo then only has to reach back to the nearest stored activation.
#
# ## Two passes make the norm exact
#
# No halo is wide enough for a norm, because it needs the mean $\mu$ and the variance $\sigma^2$ of the
# whole volume. But both follow from two sums over the $N$ values of its input $y$, and a sum can be
# added up one slab at a time:
#
# $$
# \mu = \frac{1}{N} \sum y
# $$
#
# $$
# \sigma^2 = \frac{1}{N} \sum y^2 - \mu^2
# $$
#
# So we make two passes over the slabs. The first computes the sums. After that, the norm only scales
# and shifts each value, which the second pass can do one slab at a time.

# %% cellView="form" jupyter={"source_hidden": true} tags=["remove-input"]
# @title Draw the two passes
chapter.show(
    two_passes.draw(),
    "Pass 1 convolves one slab at a time and keeps only a sum and a sum of squares. These "
    "give the mean and the variance. Pass 2 convolves each slab again, applies the norm, the "
    "ReLU and the second convolution, and keeps the output. Only one slab of the wide "
    "activations is ever in memory.",
)

# %% [markdown]
# Here are both ideas in plain PyTorch, for one sample and the four layers of the diagram.
# `checkpoint` frees each slab's activations, and recomputes them when backward reaches that slab.


# %%
def make_block(channels):
    return nn.Sequential(
        nn.Conv3d(1, channels, 3, padding=1),
        nn.GroupNorm(1, channels),
        nn.ReLU(),
        nn.Conv3d(channels, 2, 3, padding=1),
    )


def in_slabs(block, x, thickness):
    first, norm, relu, second = block
    length = x.shape[2]
    slabs = [(i, min(i + thickness, length)) for i in range(0, length, thickness)]
    recompute = partial(checkpoint, use_reentrant=False)

    def convolve(conv, read, start, stop):
        """Slices start:stop of conv's output. `read` supplies its input."""
        low, high = max(start - 1, 0), min(stop + 1, length)  # add the halo
        zeros = low - (start - 1), (stop + 1) - high  # only at the volume's ends
        slab = F.pad(read(low, high), (0, 0, 0, 0, *zeros))
        return F.conv3d(slab, conv.weight, conv.bias, padding=(0, 1, 1))

    def before_norm(start, stop):
        return convolve(first, lambda low, high: x[:, :, low:high], start, stop)

    def sums(start, stop):
        y = before_norm(start, stop)
        return torch.stack([y.sum(), y.square().sum()])

    # Pass 1: the mean and the variance of the whole volume.
    count = first.out_channels * x[0, 0].numel()
    mean, mean_square = sum(recompute(sums, *slab) for slab in slabs) / count
    scale = (
        norm.weight.view(-1, 1, 1, 1) / (mean_square - mean**2 + norm.eps).sqrt()
    )
    shift = norm.bias.view(-1, 1, 1, 1) - mean * scale

    def after_relu(start, stop):
        return relu(before_norm(start, stop) * scale + shift)

    # Pass 2: the output, one slab at a time.
    parts = [recompute(convolve, second, after_relu, *slab) for slab in slabs]
    return torch.cat(parts, dim=2)


# %% [markdown]
# The mean and the variance are ordinary tensors in the autograd graph, so their gradients flow back
# through the first pass, and nothing is approximated. To confirm that, we compare the output and all
# the gradients with those of the plain block, in float64. Then we measure the peak, and compare it
# with a single checkpoint around the block.

# %%
tiny = torch.randn(1, 1, 35, 16, 17, dtype=torch.float64, device=device)


def difference(model, other_way):
    """The largest relative difference in the output and in all the gradients."""
    found = []
    for call in (model, other_way):
        x = tiny.clone().requires_grad_()
        output = call(x)
        grads = torch.autograd.grad(output.sin().sum(), [x, *model.parameters()])
        found.append(torch.cat([t.flatten() for t in (output, *grads)]))
    return ((found[1] - found[0]).abs().max() / found[0].abs().max()).item()


block = make_block(8).to(device, torch.float64)
block_error = difference(block, partial(in_slabs, block, thickness=4))
print(f"difference from the plain block: {block_error:.0e}")

block = make_block(2 * width).to(device)
block_peaks = {}
for name, forward in {
    "plain": block,
    "one checkpoint": partial(checkpoint, block, use_reentrant=False),
    "slabs of 4 slices": partial(in_slabs, block, thickness=4),
}.items():
    block.zero_grad()
    with torchdiet.track_memory(device) as run:
        forward(x).mean().backward()
    block_peaks[name] = run.added_bytes
    print(f"{name}: peak {format_bytes(run.added_bytes)} on {device}")

# %% cellView="form" jupyter={"source_hidden": true} tags=["remove-input"]
# @title Check the claims above
chapter.check_error(
    "`in_slabs` gives the output and the gradients of the plain block",
    block_error,
    within=1e-10,
)
for name, peak in block_peaks.items():
    chapter.record(f"peak of one block: {name}", peak, "bytes")
unsliced, checkpointed, sliced = block_peaks.values()
chapter.check(
    "One checkpoint around the block saves less than a tenth of its measured peak",
    checkpointed > 0.9 * unsliced,
    f"{format_bytes(checkpointed)} with it, {format_bytes(unsliced)} without",
)
chapter.check(
    "`in_slabs` needs less than half of the plain block's measured peak",
    sliced < unsliced / 2,
    f"{format_bytes(sliced)} in slabs, {format_bytes(unsliced)} plain",
)

# %% [markdown]
# The single checkpoint does not help, because backward recomputes the activations between the two
# convolutions for the whole volume at once. In slabs, they never exist whole.
#
# ## `slabwise` plans the slabs for a whole network
#
# To write this by hand for a U-Net would take many pages. `slabwise` calls your `forward` on tensors
# without data, to learn which layers it has. It then chooses which activations to store and which to
# recompute, so that the step stays within the budget. You can read this *plan* before anything runs.

# %%
lean = slabwise(wide, budget="4GiB")
plan = lean.plan(torch.empty(1, 1, *SCAN, device="meta"))
plan

# %% cellView="form" jupyter={"source_hidden": true} tags=["remove-input"]
# @title Check the claims below
largest = [row for row in repr(plan).splitlines() if "1×32×512×512×64" in row]
chapter.check(
    "The plan for 4 GiB stores none of the 2 GiB activations",
    largest and all("recomputed" in row for row in largest),
    f"it lists {len(largest)} of them",
)

# %% [markdown]
# The first line gives the planned peak and its price: how much arithmetic the convolutions do,
# compared with the plain network. Each row is the output of one layer, named as in the code: `stem`
# is the first block, `down` is the encoder and `up` is the decoder. *Size* is what that output would
# take if it were stored whole. The last column says what happens to it:
#
# - **Stored** means that it is computed once and kept whole, as PyTorch normally does.
# - **Recomputed** means that it never exists whole. When a later layer needs a slab of it, that slab
#   is computed again from the nearest stored activations.
# - **Gradient whole** means that its gradient is kept whole, for a short part of backward. This saves
#   time: the layers before it run backward once, and not once for each layer that reads it.
# - **Slices at a time** is the thickness of its slabs. Thick slabs are faster, because less of the
#   work goes into halos, so the plan makes them as thick as the budget allows.
#
# One 2 GiB activation would take half of this budget, so the plan stores none of them.
#
# Does all that recomputing leave the result unchanged? We test a whole U-Net on the tiny input, with a
# budget near the smallest that it accepts. To learn that budget, ask for too little and read the error.

# %%
small = UNet3d(1, 2, width=2).to(device, torch.float64)
try:
    slabwise(small, budget="1KiB")(tiny.clone().requires_grad_())
except ValueError as error:
    print(f"ValueError: {error}")
    tight = slabwise(small, budget=error.least_bytes * 5 // 4)

unet_error = difference(small, tight)
print(f"difference from the plain network: {unet_error:.0e}")

# %% cellView="form" jupyter={"source_hidden": true} tags=["remove-input"]
# @title Check the claim above
chapter.check_error(
    "With a tight budget, `slabwise` gives the output and the gradients of the plain U-Net",
    unet_error,
    within=1e-10,
)
chapter.check(
    "That test runs in slabs, and recomputes some of them",
    tight.plan(tiny.clone().requires_grad_()).work > 1,
)

# %% [markdown]
# ## Slabs trade time for memory
#
# Now we measure a training step with each method. Slabs appear twice. With no budget, `slabwise`
# recomputes only what is cheap to recompute. The tight budget is normally a quarter of the plain peak
# or less.

# %%
by_default = slabwise(net)
budget = min(plain_peak // 4, by_default.plan(x).peak_bytes * 3 // 4)
with_budget = slabwise(net, budget=budget)
try:
    with_budget.plan(x)
except ValueError as error:  # on this device, that is too little
    budget = error.least_bytes
    with_budget = slabwise(net, budget=budget)


def train_on_patches():
    for patch in zip(x.split(PATCH, 2), labels.split(PATCH, 1), strict=True):
        train(net, *patch)


steps = {name: partial(train, method(net)) for name, method in methods.items()}
steps["patches (not exact)"] = train_on_patches
steps["slabs"] = partial(train, by_default)
steps["slabs, tight budget"] = partial(train, with_budget)
if half := fast_half_type(device):  # it is very slow without hardware support
    steps["half precision"] = partial(
        train, copy.deepcopy(net).to(half), x.to(half)
    )

peaks = {"plain": plain_peak}
peaks |= {name: peak_of(step) for name, step in steps.items() if name != "plain"}
repeats = chapter.pick(smoke=2, laptop=3, full=3)
times = torchdiet.compare_times(steps, repeats=repeats, warmup=0, device=device)
print(f"tight budget: {format_bytes(budget)}")

# %% cellView="form" jupyter={"source_hidden": true} tags=["remove-input"]
# @title Draw memory against time
chapter.tradeoff(
    peaks,
    times,
    fixes=["slabs", "slabs, tight budget"],
    title="Of the exact methods, slabs with a tight budget need the least memory "
    f"(width {width}, {format_shape(shape)})",
)
spelled = {name: format_bytes(peak) for name, peak in peaks.items()}
chapter.check(
    "With no budget, slabs need less than checkpointing, and less than half the plain peak",
    peaks["slabs"] < min(peaks["checkpoint each block"], peaks["plain"] / 2),
    f"{spelled['slabs']} in slabs, {spelled['checkpoint each block']} with checkpointing, "
    f"{spelled['plain']} plain",
)
tightest = peaks["slabs, tight budget"]
chapter.check(
    "Slabs with a tight budget need less memory than every other exact method",
    tightest < min(peaks[name] for name in [*methods, "slabs"]),
    f"{format_bytes(tightest)} in slabs, {spelled['store only convolutions']} when storing "
    "only convolutions",
)
# The loss needs the labels, the log-softmax and its gradient.
loss_bytes = labels.nbytes + 2 * 2 * x.nbytes
chapter.check(
    "The measured peak stays within the tight budget plus the loss's own tensors",
    tightest <= budget + loss_bytes,
    f"a peak of {format_bytes(tightest)} for a budget of {format_bytes(budget)}",
)
if not half:
    halved = predict(
        copy.deepcopy(net).bfloat16(), torch.bfloat16, shape
    ).peak_bytes
    chapter.record("peak memory: half precision", halved, "bytes", "predicted")
    chapter.say(
        "This CPU has no fast half-precision convolution, so the figure leaves half precision "
        f"out. Its peak is predicted to be {format_bytes(halved)}, plus the convolutions' "
        "temporary memory."
    )

# %% [markdown]
# The blue diamonds are slabs. Each time comes from only a few steps, so do not rank methods whose
# times are close.
#
# Patches reach a low peak without repeating any arithmetic, so use them if their result is good
# enough for you. Slabs do repeat arithmetic, and they have a second cost. Each layer runs once for each
# slab, so a step makes many more calls to PyTorch's operators:

# %%
calls = {}
for name in ("plain", "slabs", "slabs, tight budget"):
    calls[name] = count_computing_operators(steps[name])
    print(f"{name}: {calls[name]:,} calls")

# %% cellView="form" jupyter={"source_hidden": true} tags=["remove-input"]
# @title Check the claim above
for name, count in calls.items():
    chapter.record(f"operator calls: {name}", count, "calls")
chapter.check(
    "A step in slabs makes over twice as many operator calls as a plain step",
    min(calls["slabs"], calls["slabs, tight budget"]) > 2 * calls["plain"],
    f"{calls['slabs']:,} calls with no budget, {calls['plain']:,} plain",
)

# %% [markdown]
# On a GPU, each call starts about one *kernel*, a function that runs on the GPU. Each
# [kernel launch](02_custom_function.ipynb) takes a fixed time, however little work the kernel does. So
# on a small volume, expect slabs to be slower on a GPU than their arithmetic suggests. On a large
# volume, the launches are a small part of the time.
#
# If you time this chapter on a GPU, one detail favours slabs. Our group norms put all the channels in
# one group. With one sample, CUDA's group norm then uses only a small part of the GPU, which slows the
# other methods. A network with instance norms will not give slabs this advantage.
#
# `torch.compile` can also choose activations to recompute, but only whole ones. It needs a C++
# compiler, so we compare it on the [benchmarks page](../book/benchmarks.md).
#
# ## In float32, the full scan fits only in slabs
#
# Finally, we return to the scan that we started with, and add slabs to the predictions.

# %%
with_slabs = {
    "slabs, no budget": predict(slabwise(wide)).peak_bytes,
    "slabs, budget of 4 GiB": predict(lean).peak_bytes,
}
for name, peak in with_slabs.items():
    print(f"{name}: predicted peak {format_bytes(peak)}")

# %% cellView="form" jupyter={"source_hidden": true} tags=["remove-input"]
# @title Draw all the predictions
predicted = in_float32 | with_slabs
predicted |= {f"half precision, {name}": peak for name, peak in in_half.items()}
chapter.bars(
    predicted,
    fixes=[name for name, peak in predicted.items() if peak < ROOM],
    limit=("what PyTorch could reserve on the GPU", ROOM),
    title="The scan fits in slabs, or in half precision with either method of chapter 3",
    label="peak of a training step, width 32 at 512×512×64",
    source="predicted",
)
free, four = with_slabs.values()
chapter.check(
    "In float32, slabs fit in 13.48 GiB with or without a budget",
    max(free, four) < ROOM,
    f"the predicted peak with no budget is {format_bytes(free)}",
)
chapter.check(
    "With a budget of 4 GiB, the step and its loss stay under 4.5 GiB",
    four < 4.5 * GiB,
    f"the predicted peak is {format_bytes(four)}",
)
chapter.headline(
    "Peak of a U-Net's training step: chapter 3's best method, then slabs in 4 GiB",
    min(in_float32.values()),
    four,
    "bytes",
    "predicted",
)

# %% [markdown]
# The blue bars fit. With no budget, slabs are only a little better than storing the convolutions'
# outputs, and checkpointing in half precision is better than both. But a budget takes slabs much
# lower, and they need no change to the network's code or precision.
#
# The two bars for slabs are plans for a CPU. We have also run both at full size on a CPU, and the
# [benchmarks page](../book/benchmarks.md) has the measured peaks. A GPU gets a plan of its own. Its
# convolutions also need workspace, which no bar includes.
# So a bar that only just fits may fail in practice.
#
# > **Takeaway.** Try half precision and checkpointing first. If the whole volume still does not fit,
# > or you need float32, use `slabwise(model)`. Give it a budget only if that is not enough.
#
# ## Slabs do not help with every network
#
# - **Some operations cannot be done in slabs.** Attention is the common one, since each voxel can depend
#   on any other. It is computed whole, so the result stays correct, and the plan lists it with its cost.
# - **The network's output is stored whole**, and so is its gradient. With many classes, these two set
#   the peak. [Chapter 7](07_whole_brain.ipynb) removes them too.
# - **Small volumes gain little.** The parameters and their gradients stay in memory, each slab has a
#   fixed cost in Python, and each new input shape takes a few seconds to plan.
# - **Slabs do not shrink the optimizer's state.** Adam keeps two more numbers for each parameter. If that
#   is much of your peak, use SGD or `torch.optim.Adafactor`, which keep less, or freeze some layers.
# - **There are no second derivatives**, so your loss cannot contain a gradient, as a gradient penalty
#   does.
#
# If you only want predictions, first put the call under `torch.no_grad()`, as
# [chapter 3](03_unet_oom.ipynb) explains.
#
# ## Exercises
#
# **1.** Cross-entropy averages over the voxels. So the gradient of one output is its error in
# probability, between 0 and 1, divided by the number of voxels. For our scan, how many such gradients
# become zero in float16? Which loss scale keeps them all above zero?

# %%
loss_scale = 1  # change this line
gradients = torch.linspace(0.001, 1, 1000) / (512 * 512 * 64)
lost = ((loss_scale * gradients).half() == 0).sum()
print(f"{lost} of 1000 gradients become zero")

# %% [markdown]
# <details><summary>Answer</summary>
#
# Half of them become zero. The scan has 2²⁴ voxels, and the smallest positive float16 is 2⁻²⁴. So an
# error of up to 0.5 rounds to zero, and every larger error rounds to the same value. A scale of 512
# keeps even the error of 0.001 above zero, but with very few digits. `GradScaler` starts at 65,536, and
# lowers the scale when a gradient overflows. bfloat16 needs no scaling.
#
# </details>

# %% cellView="form" jupyter={"source_hidden": true, "outputs_hidden": true} tags=["solution"]
# @title Solution
gradients = torch.linspace(0.001, 1, 1000) / (512 * 512 * 64)
zeros = {s: int(((s * gradients).half() == 0).sum()) for s in (1, 256, 512)}
for scale, count in zeros.items():
    print(f"scale {scale}: {count} of 1000 gradients become zero")
chapter.check(
    "Half of the gradients become zero in float16, and none with a loss scale of 512",
    abs(zeros[1] - 500) <= 1 and zeros[512] == 0,
    f"{zeros[1]} of 1000 without scaling",
)

# %% [markdown]
# **2.** The gradient shows which slices of the input an output depends on, so it can measure a halo.
# Put `nn.AvgPool3d(2)` between the two convolutions below, and `nn.Upsample(scale_factor=2)` after
# them. Use the formula to predict the halo before you run the cell.


# %%
def halo_of(*layers):
    """How many slices the 4 output slices 12:16 read on each side of themselves."""
    probe = torch.randn(1, 1, 32, 4, 4, requires_grad=True)
    nn.Sequential(*layers)(probe)[:, :, 12:16].sum().backward()
    slices_read = probe.grad.abs().sum((0, 1, 3, 4)).count_nonzero().item()
    return (slices_read - 4) // 2


conv = nn.Conv3d(1, 1, 3, padding=1)
print("halo:", halo_of(conv, conv))  # change this line

# %% [markdown]
# <details><summary>Answer</summary>
#
# The halo grows from 1 + 1 = 2 slices to 1 + 2 = 3, because the second convolution works at half the
# resolution. A slab of 4 slices then reads 10 slices of the input, and the first convolution computes 8
# slices, twice as many as the slab has. This is why thin slabs are slow.
#
# </details>

# %% cellView="form" jupyter={"source_hidden": true, "outputs_hidden": true} tags=["solution"]
# @title Solution
without = halo_of(conv, conv)
pooled = halo_of(conv, nn.AvgPool3d(2), conv, nn.Upsample(scale_factor=2))
print(f"halo without pooling: {without}, with pooling: {pooled}")
chapter.check(
    "Two convolutions need a halo of 2 slices, or 3 with a pooling between them",
    (without, pooled) == (2, 3),
    f"halos of {without} and {pooled} slices",
)

# %% [markdown]
# **3.** This cell plans our four-layer block for the full scan, with a budget of 1 GiB. Put
# `nn.Dropout(0.1)` after the ReLU, and then try `nn.Softmax(dim=2)`, which works along the axis that
# is cut. With which of the two can the block still train within that budget?


# %%
def plan_with(layer):
    model = make_block(32).insert(3, layer)
    scan = torch.empty(1, 1, *SCAN, device="meta")
    try:
        peak = slabwise(model, budget="1GiB").plan(scan).peak_bytes
    except ValueError as error:
        return f"ValueError: {error}"
    return f"planned peak: {format_bytes(peak)}"


print(plan_with(nn.Identity()))  # change this line

# %% [markdown]
# <details><summary>Answer</summary>
#
# With dropout. Each voxel's result depends on that voxel alone, so dropout runs in slabs, and only its
# mask is kept, at one bit for each element. A slice of this softmax depends on every other slice. So it
# is computed whole, on tensors of 2 GiB, and the error names it (`3` is its index in the block). In a
# U-Net, keep such layers at the low resolutions, where whole tensors are small.
#
# </details>

# %% cellView="form" jupyter={"source_hidden": true, "outputs_hidden": true} tags=["solution"]
# @title Solution
with_dropout = plan_with(nn.Dropout(0.1))
with_softmax = plan_with(nn.Softmax(dim=2))
print(f"Dropout. {with_dropout}\nSoftmax. {with_softmax}")
chapter.check(
    "With dropout, the block can still train in 1 GiB",
    with_dropout.startswith("planned"),
    with_dropout,
)
chapter.check(
    "With a softmax along the cut axis it cannot, and the error names the softmax",
    with_softmax.startswith("ValueError") and "softmax in 3" in with_softmax,
)

# %% [markdown]
# ## Further reading
#
# - [The guide to `slabwise`](../book/slabs.md) shows how to wrap your own model, and
#   [Special cases](../book/special_cases.md#what-a-budget-counts) says what a budget counts.
# - PyTorch's documentation lists
#   [the precision that autocast gives each operation](https://docs.pytorch.org/docs/stable/amp.html),
#   and has [examples of loss scaling](https://docs.pytorch.org/docs/stable/notes/amp_examples.html).
# - [StreamingCNN](https://arxiv.org/abs/1911.04432), by Pinckaers and colleagues, used halos and
#   checkpointing to train on very large 2D images.
# - [Hou and colleagues](https://arxiv.org/abs/1909.03108) split 3D scans between several devices, which
#   exchange their halos.
# - [Computing Receptive Fields of Convolutional Neural Networks](https://distill.pub/2019/computing-receptive-fields/)
#   gives the general form of the halo formula, for any kernel and stride.

# %% cellView="form" jupyter={"source_hidden": true} tags=["remove-input"]
# @title List the checked claims
chapter.finish()
