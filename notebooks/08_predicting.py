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

if "google.colab" in sys.modules and not os.path.isdir("/usr/share/mricron"):
    subprocess.run(
        "apt-get update -qq; apt-get install -qq -y mricron-data", shell=True
    )
    peers = ["--no-deps", "monai"]  # its sliding window needs nothing else
    subprocess.run([sys.executable, "-m", "pip", "install", "--quiet", *peers])

# %% [markdown]
# # 8. Prediction runs out of memory, or exporting its labels takes minutes
#
# A label map needs one byte for each voxel. Why does it take tens of GiB to compute one?
#
# ## The short answer
#
# You predict on a large scan, with a network that has many classes. The network itself runs well, but
# then the program hangs, or is killed, or fails with one of these errors:
#
# > torch.OutOfMemoryError: CUDA out of memory. Tried to allocate …
#
# > ArrayMemoryError: Unable to allocate … GiB for an array with shape …
#
# The network's output, the *logits*, has one number for each class at each voxel. The usual code collects
# them for the whole scan, and *resamples* them to the scan's original size. Only then does it take the
# *argmax*, the best class at each voxel. With 100 classes in float32, **the resampled logits are 400 times
# as large as the labels**.
#
# You never need them all at once. Resample one class at a time, and keep only the best class so far.

# %%
import torch
import torch.nn.functional as F


@torch.no_grad()
def class_by_class(logits, size):
    """The (B, *size) labels of (B, C, D, H, W) logits."""
    best = torch.full((len(logits), *size), -torch.inf, device=logits.device)
    labels = torch.zeros_like(best, dtype=torch.int16)
    for c, channel in enumerate(logits.split(1, dim=1)):
        values = F.interpolate(channel.float(), size, mode="trilinear")[:, 0]
        labels.masked_fill_(values > best, c)
        torch.maximum(best, values, out=best)
    if best.isnan().any():
        raise ValueError("the logits hold NaN")
    return labels


device = "cuda" if torch.cuda.is_available() else "cpu"
logits = torch.randn(1, 100, 12, 12, 12, device=device)

labels = class_by_class(logits, (20, 20, 20))
expected = F.interpolate(logits, (20, 20, 20), mode="trilinear").argmax(1)
print(f"{(labels != expected).sum()} of {labels.numel()} labels differ")

# %% [markdown]
# - **If the sliding window itself runs out of memory**, this is not enough, because it starts from the
#   logits of the whole scan. The second half of the chapter removes those too.
# - **[The book's library](../book/running.md) does both in one line**, which is
#   `torchdiet.predict(net, scan, window=128, size=original_size)`. We have
#   [not yet measured it on a GPU](../book/devices.md).
# - **If you use nnU-Net**, see [nnU-Net in less memory](../book/nnunet.md).
#
# The rest of the chapter runs from the next two cells, and uses the function above. `chapter` is a helper
# that picks the sizes, draws the figures, and checks the claims in the text against this run.

# %% tags=["parameters"]
import os

# The profile sets the sizes: "smoke", "laptop" or "full".
profile = os.environ.get("TORCHDIET_PROFILE", "laptop")
device = "auto"  # or "cpu", "cuda"
seed = 0

# %%
import importlib.util
import itertools
import math
import warnings
from functools import partial

from torch import nn

import torchdiet
from torchdiet.display.units import MiB, format_bytes, format_shape
from torchdiet.lab import Chapter, brain, phantom
from torchdiet.lab.diagrams import rolling_buffer
from torchdiet.lab.pictures import side_by_side

chapter = Chapter("08_predicting", profile, device, seed)
device = chapter.device

# %% [markdown]
# ## In three reports, the trouble comes after the network
#
# nnU-Net and MONAI are popular libraries for medical images. The figures in this list are quoted from their
# users' reports.
#
# - In [nnU-Net issue 2540](https://github.com/MIC-DKFZ/nnUNet/issues/2540), the network takes 16 s on a GPU.
#   The *export*, which turns its logits into a file of labels, then takes 535 s. The model has as many
#   classes as TotalSegmentator, which labels over a hundred parts of the body.
# - In [nnU-Net issue 2192](https://github.com/MIC-DKFZ/nnUNet/issues/2192), version 1 never finishes the
#   export of a CT scan. A second user sees the same with 512×512×555 voxels and 128 GB of RAM, and asks
#   whether it is a bug or a lack of memory.
# - [MONAI issue 6427](https://github.com/Project-MONAI/MONAI/issues/6427), from 2023, shows that a sliding
#   window needs a great deal of memory even with no real network in it. Its example has 100 classes and
#   384×384×256 voxels.
#
# Both libraries predict in three steps. A *sliding window* runs the network on overlapping parts of the
# scan, and blends their logits in a buffer. The network works at one fixed voxel size, so the logits are
# then resampled to the scan's own grid. Last comes the argmax. With $C$ classes in float32, $V$ voxels on
# the network's grid and $V'$ on the scan's, the first two steps leave this many bytes in memory:
#
# $$
# M = 4 \, C \, V + 4 \, C \, V'
# $$
#
# Let us count one such tensor at the sizes of the reports. The second user does not give a number of
# classes, so we assume 100.

# %%
for shape in [(384, 384, 256), (512, 512, 555)]:
    voxels = math.prod(shape)
    print(f"{format_shape(shape)}: logits {format_bytes(4 * 100 * voxels)}", end="")
    print(f", labels {format_bytes(voxels)}")

# %% [markdown]
# We start with the resampling, and come back to the sliding window later.
#
# ## Resampling adds four bytes for each class at each voxel
#
# We need logits like those of a trained network, where one class wins over a whole region and gives way
# smoothly to the next. So we blur the labels of a brain atlas, and add a little noise. We then resample
# them to a grid that is one and a half times as fine, and expect that to add $4 \, C \, V'$ bytes.
# `track_memory`, from [chapter 0](00_measuring.ipynb), measures the most that a block of code adds.

# %%
subject = brain(stride=chapter.pick(smoke=8, laptop=2, full=1))
atlas, n_classes = subject.labels[None, None].to(device), subject.n_classes
logits = torch.zeros(1, n_classes, *subject.labels.shape, device=device)
logits = F.avg_pool3d(logits.scatter_(1, atlas, 10.0), 3, stride=1, padding=1)
logits += 0.01 * torch.randn_like(logits)
size = [side * 3 // 2 for side in logits.shape[2:]]


def usual(logits, size):
    return F.interpolate(logits, size, mode="trilinear").argmax(1)


def measure(function, *inputs):
    """What the function returns, and the most memory that it adds."""
    torch.cuda.empty_cache()  # so that blocks cached by earlier cells do not count
    with torchdiet.track_memory(device) as run, torch.no_grad():
        result = function(*inputs)
    return result, run.added_bytes


found, added = {}, {}
found["usual"], added["usual"] = measure(usual, logits, size)
counted = 4 * n_classes * math.prod(size)
print(f"From {format_shape(logits.shape[1:])} to {format_shape(size)}")
print("Our count:", format_bytes(counted))
print(f"Measured on {device}:", format_bytes(added["usual"]))

# %% cellView="form" jupyter={"source_hidden": true} tags=["remove-input"]
# @title Say where the labels came from, and check the count
chapter.say(subject.credit)
chapter.check_bytes(
    "Resampling and then taking the argmax adds four bytes for each class at each voxel",
    added["usual"],
    counted,
    within=0.1,
)

# %% [markdown]
# The small remainder is the result of `argmax`, which is int64. nnU-Net's default export is slower than
# this code, because it converts the logits to float64, and resamples them outside PyTorch on one core. Its
# maintainer recommends `resample_torch_fornnunet`, which calls `F.interpolate` as we do here. That saves
# time, but it still makes the whole tensor. The [benchmarks](../book/benchmarks.md#prediction) measure both.
#
# ## Taking the argmax first is cheap, but it changes the labels
#
# The author of the first report [proposed](https://github.com/MIC-DKFZ/nnUNet/pull/2545) to swap the last
# two steps: take the argmax on the network's grid, and resample only the labels. An average of two labels
# means nothing, so each new voxel simply takes the label of the nearest old one.


# %%
def argmax_first(logits, size):
    labels = logits.argmax(1, keepdim=True).to(torch.uint8)
    return F.interpolate(labels, size, mode="nearest-exact")[:, 0]


coarse = argmax_first(logits, size)
changed = (coarse != found["usual"])[found["usual"] > 0].float().mean().item()
print(f"{changed:.1%} of the voxels outside the background get another label")

# %% cellView="form" jupyter={"source_hidden": true} tags=["remove-input"]
# @title Draw both results
chapter.show(
    side_by_side(
        {"resample, then argmax": found["usual"][0], "argmax first": coarse[0]},
        "With the argmax first, the boundaries keep the steps of the coarse grid",
        f"A quarter of one slice. {subject.credit}".replace("`", ""),
    ),
    "Two versions of part of a slice, with a colour for each label. The boundaries are smoother "
    "when the logits are resampled, and have larger steps when the argmax comes first.",
)
chapter.record("labels changed by taking the argmax first", changed, "share")
chapter.check(
    "Taking the argmax first changes over 1% of the labels outside the background",
    changed > 0.01,
    f"it changes {changed:.1%}",
)

# %% [markdown]
# The logits say where a boundary lies *between* two voxels, and the argmax throws that away. This may be
# good enough for large organs, but a thin structure consists mostly of boundary. The fixes below keep the
# labels as they were.
#
# ## The argmax needs only the best class so far
#
# Resampling treats each class separately, and a maximum can be updated one value at a time. So
# `class_by_class`, from the top of the page, holds a few channels however many classes there are. It still
# does all of the arithmetic.
#
# Most of that arithmetic is not needed either. A resampled logit is a weighted mean of its neighbours $z$,
# with weights $w_i \ge 0$ that are the same for every class. So if class $a$ beats class $c$ at each
# neighbour, it also beats it in between:
#
# $$
# \sum_i w_i \, z_{ai} \ge \sum_i w_i \, z_{ci}
# $$
#
# The library's `labels_from_logits` works on a few slices at a time. **On a CPU**, a compiled kernel uses
# this rule along each row, and compares the classes again only where two neighbours disagree. **On a GPU**,
# it resamples one chunk at a time with ordinary PyTorch operations.

# %%
fixes = {
    "class_by_class": class_by_class,
    "labels_from_logits": torchdiet.labels_from_logits,
}
for name, fix in fixes.items():
    found[name], added[name] = measure(fix, logits, size)

calls = {n: partial(f, logits, size) for n, f in ({"usual": usual} | fixes).items()}
repeats = chapter.pick(smoke=2, laptop=3, full=3)
times = torchdiet.compare_times(calls, repeats=repeats, warmup=0, device=device)
chapter.times({f"Time to reach {format_shape(size)}": times}, across="Method")

# %% cellView="form" jupyter={"source_hidden": true} tags=["remove-input"]
# @title Draw the memory of each method
chapter.bars(
    added,
    fixes=list(fixes),
    title="Neither fix stores the resampled logits",
    label=f"memory added on the way to {format_shape(size)} labels",
)
chapter.check(
    "`class_by_class` adds less than a tenth of what the usual code adds",
    added["class_by_class"] < added["usual"] / 10,
    f"{format_bytes(added['class_by_class'])} against {format_bytes(added['usual'])}",
)
scratch = (48 if device.type == "cpu" else 384) * MiB
beyond = added["labels_from_logits"] - found["labels_from_logits"].nbytes
chapter.check(
    f"`labels_from_logits` adds the labels and at most {format_bytes(scratch)} more",
    beyond <= scratch,
    f"{format_bytes(beyond)} more",
)

# %% [markdown]
# The time of the CPU kernel says nothing about a GPU. The chunks are also larger on a GPU, because
# [each operation takes a fixed time to start](../book/glossary.md#kernel-launch). So on a small volume,
# `labels_from_logits` can need more memory than `class_by_class`.
#
# ## The labels are equal, except where two classes tie
#
# Two ways to compute the same sum can round differently. Where the two best classes are equal to within
# that rounding, either may win. So a count of the differences is not enough for a proof. At each voxel, we
# also look up how far the chosen class is below the best one, as a share of the largest logit. In float32,
# a rounding error is about $10^{-7}$ of a number.


# %%
def compare(label_maps, reference):
    """Show how label maps differ from the argmax of the reference logits."""
    best, expected = reference.max(1)
    rows, gaps = [], {}
    for name, labels in label_maps.items():
        chosen = reference.gather(1, labels[:, None].long())[:, 0]
        gaps[name] = ((best - chosen).max() / best.abs().max()).item()
        count = f"{(labels != expected).sum():,} of {labels.numel():,}"
        rows.append([name, count, f"{gaps[name]:.0e}" if gaps[name] else "0"])
    chapter.table(["Method", "Labels that differ", "Largest gap"], rows)
    return gaps


gaps = compare(
    {name: found[name] for name in fixes} | {"argmax_first": coarse},
    F.interpolate(logits, size, mode="trilinear"),
)

# %% cellView="form" jupyter={"source_hidden": true} tags=["remove-input"]
# @title Check the claims above
for name in fixes:
    chapter.check_error(
        f"`{name}` gives the usual labels, except at ties", gaps[name], within=1e-5
    )
chapter.check(
    "The labels that `argmax_first` changes are not all ties",
    gaps["argmax_first"] > 0.01,
    f"the largest gap is {gaps['argmax_first']:.0e}",
)

# %% [markdown]
# The last row shows what a real difference looks like.
#
# ## The sliding window's buffer grows with the scan
#
# The logits that we started from have to come from somewhere. Here is a sliding window with the same
# positions and weights as MONAI's in its Gaussian mode. Each window overlaps the next by half. A network is
# least reliable at the edges of its input, so the weights favour a window's centre.
#
# Our network is tiny and **untrained**, since the buffer does not depend on what it has learned. Like most
# segmentation networks, it ends in a 1×1×1 convolution, its *head*, which turns a few *features* into the
# logits. The scan is synthetic, and long like a CT of the body.

# %%
WINDOW, side, lengths = chapter.pick(
    smoke=(16, 24, (32, 96)),
    laptop=(32, 64, (64, 128, 256)),
    full=(64, 96, (128, 256, 512)),
)
bell = torch.exp(-32 * ((torch.arange(WINDOW) + 0.5) / WINDOW - 0.5) ** 2)
weight = (bell[:, None, None] * bell[:, None] * bell).clamp(min=1e-3).to(device)


def starts(length):
    return [*range(0, length - WINDOW, WINDOW // 2), length - WINDOW]


@torch.no_grad()
def weighted_sum(net, scan):
    sums = None
    for corner in itertools.product(*map(starts, scan.shape[2:])):
        box = (..., *(slice(start, start + WINDOW) for start in corner))
        output = net(scan[box])
        if sums is None:  # the buffer: every class at every voxel
            sums = output.new_zeros(*output.shape[:2], *scan.shape[2:])
        sums[box].addcmul_(output, weight)
    return sums


def blend(net, scan):
    """The weighted mean of the windows' outputs."""
    return weighted_sum(net, scan).div_(weighted_sum(torch.ones_like, scan))


def whole_buffer(net, scan):
    return blend(net, scan).argmax(1)


def make_network(n_classes, norm=nn.InstanceNorm3d):
    torch.manual_seed(seed)
    body = nn.Sequential(nn.Conv3d(1, 16, 3, padding=1), norm(16), nn.ReLU())
    return nn.Sequential(body, nn.Conv3d(16, n_classes, 1)).to(device).eval()


net = make_network(n_classes)
scan = phantom((lengths[-1], side, side), n_classes=8).image[None, None].to(device)
_, buffer_peak = measure(whole_buffer, net, scan)
print(f"The logits of the scan take {format_bytes(n_classes * scan.nbytes)}.")
print(f"The sliding window adds {format_bytes(buffer_peak)} on {device}.")

# %% [markdown]
# This is the cost in MONAI's report. Smaller windows do not lower it, because the buffer has the size of
# the scan. MONAI can keep the buffer on the CPU, with `device="cpu"` and `sw_device="cuda"`. That frees the
# GPU, but the same bytes must then fit in RAM.
#
# ## A buffer of one window's length is enough
#
# Run the windows in order along the scan. Once they have moved past a slice, no later window adds to it. So
# we can take its argmax at once, and forget its logits.

# %% cellView="form" jupyter={"source_hidden": true} tags=["remove-input"]
# @title Draw the rolling buffer
chapter.show(
    rolling_buffer.draw(),
    "A scan of eight slabs. The usual buffer holds the logits of all eight. A rolling buffer holds "
    "only the two slabs under the current windows, and moves one slab at each step, leaving thin "
    "labels behind. When it holds features in place of logits, it is also less tall.",
)

# %% [markdown]
# `rolling` does that in plain PyTorch. It does not divide by the weights, because dividing all of a voxel's
# logits by the same positive number leaves their order as it was.


# %%
def rolling(net, scan):
    labels, unfinished, length = [], None, scan.shape[2]
    for start, next_start in itertools.pairwise([*starts(length), length]):
        sums = weighted_sum(net, scan[:, :, start : start + WINDOW])
        if unfinished is not None:
            sums[:, :, : unfinished.shape[2]] += unfinished
        done = next_start - start  # no later window reaches these slices
        labels.append(sums[:, :, :done].argmax(1).to(torch.int16))
        unfinished = sums[:, :, done:]
    return torch.cat(labels, dim=1)


# %% [markdown]
# ## Blending the features makes the buffer smaller still
#
# The head multiplies each voxel's features $f$ by a matrix $A$, and adds a bias $b$. The weights $w_k$ of
# the windows over a voxel add up to 1, once we have divided by their sum. So it makes no difference whether
# the head comes before the blending or after it:
#
# $$
# \sum_k w_k \, (A f_k + b) = A \Big( \sum_k w_k \, f_k \Big) + b
# $$
#
# The buffer can therefore hold our 16 features in place of over a hundred logits. The head also runs only
# once for each voxel, and not once for each window over it. This works for logits, but not for
# probabilities, because a softmax is not linear.


# %%
def from_features(net, scan):
    body, head = net
    slabs = blend(body, scan).split(4, dim=2)
    return torch.cat([head(slab).argmax(1).to(torch.int16) for slab in slabs], 1)


# %% [markdown]
# The library's `predict` uses both ideas. It rolls its buffer along the axis that makes it smallest, and it
# finds the head by itself. Given a `size`, it also resamples each slab as it is finished. We measure all
# four versions on longer and longer parts of the scan.

# %%
methods = {
    "whole_buffer": whole_buffer,
    "rolling": rolling,
    "from_features": from_features,
    "predict": partial(torchdiet.predict, window=WINDOW),
}
# On a GPU, the first matrix product allocates memory that stays, so run one first.
methods["predict"](net, scan[:, :, :WINDOW])

label_maps, peaks = {}, {name: [] for name in methods}
for length, (name, method) in itertools.product(lengths, methods.items()):
    label_maps[name], peak = measure(method, net, scan[:, :, :length])
    peaks[name].append(peak)
for name in methods:
    print(f"{name}: adds {format_bytes(peaks[name][-1])} for the whole scan")

# %% cellView="form" jupyter={"source_hidden": true} tags=["remove-input"]
# @title Draw the memory against the length of the scan
chapter.lines(
    lengths,
    peaks,
    title="With a rolling buffer, a longer scan adds little more than its labels",
    xlabel=f"length of the scan, in slices of {side}×{side} voxels",
    ylabel="memory added",
    fixes=["rolling", "from_features", "predict"],
)
more_voxels = (lengths[-1] - lengths[0]) * side**2
growth = {name: peaks[name][-1] - peaks[name][0] for name in methods}
chapter.check_bytes(
    "The usual sliding window grows by four bytes for each class at each new voxel",
    growth["whole_buffer"],
    4 * n_classes * more_voxels,
    within=0.1,
)
for name in ("rolling", "predict"):
    chapter.check(
        f"With the scan's length, `{name}` grows by less than a twentieth of that",
        growth[name] < growth["whole_buffer"] / 20,
        f"{format_bytes(growth[name])} against {format_bytes(growth['whole_buffer'])}",
    )
theirs, ours = peaks["whole_buffer"][-1], peaks["predict"][-1]
for name in ("from_features", "predict"):
    chapter.check(
        f"`{name}` adds less than a third of what the usual sliding window adds",
        peaks[name][-1] < theirs / 3,
        f"{format_bytes(peaks[name][-1])} against {format_bytes(theirs)}",
    )
chapter.headline(
    f"Memory that a sliding window adds, with {n_classes} classes at {format_shape(scan.shape[2:])}",
    theirs,
    ours,
    "bytes",
)

# %% [markdown]
# A real network needs far more memory for one window than ours does, and that comes on top of every line.
#
# ## `predict` gives the labels of MONAI's sliding window
#
# We check the labels as before. Where MONAI is installed, the reference is its `sliding_window_inference`,
# and we measure that too.

# %%
reference, timed = blend, dict(methods)
if importlib.util.find_spec("monai"):
    with warnings.catch_warnings(action="ignore"):  # about progress bars
        from monai.inferers import sliding_window_inference

    @torch.no_grad()
    def reference(net, scan):
        return sliding_window_inference(scan, WINDOW, 1, net, 0.5, "gaussian")

    timed["MONAI"] = lambda net, scan: reference(net, scan).argmax(1)

expected, reference_peak = measure(reference, net, scan)
whose = "MONAI" if "MONAI" in timed else "blend"
print(f"The reference is {whose}, which adds {format_bytes(reference_peak)}.")
gaps = compare(label_maps, expected)
del expected

# %% [markdown]
# Here are the times. With a real network, the windows take most of the time, and that part is the same for
# every method. So expect the ratios to be much closer to 1 than they are here.

# %%
calls = {name: torch.no_grad()(partial(f, net, scan)) for name, f in timed.items()}
times = torchdiet.compare_times(calls, repeats=repeats, warmup=0, device=device)
chapter.times({f"Time at {format_shape(scan.shape[2:])}": times}, across="Method")

# %% cellView="form" jupyter={"source_hidden": true} tags=["remove-input"]
# @title Check the claims above
# A GPU may convolve in TF32, which rounds to about three digits.
tie = 1e-5 if device.type == "cpu" else 1e-2
for name, gap in gaps.items():
    chapter.check_error(
        f"`{name}` gives the labels of the reference sliding window, except at ties",
        gap,
        within=tie,
    )
chapter.record(f"memory added by the reference: {whose}", reference_peak, "bytes")
chapter.check(
    "The reference sliding window holds the logits of the whole scan",
    reference_peak >= n_classes * scan.nbytes,
    f"{whose} adds {format_bytes(reference_peak)}",
)

# %% [markdown]
# > **Takeaway.** Blending, the head and resampling are all linear, and the argmax looks at one voxel at a
# > time. So finish a few slices at a time, and keep only their labels.
#
# ## Without windows, `predict` runs the whole volume in slabs
#
# A network that was trained on whole volumes, as in [chapter 7](07_whole_brain.ipynb), should predict on
# whole volumes too. With no `window`, `predict` runs it through `slabwise`, from
# [chapter 6](06_making_it_fit.ipynb). The labels are then those of `net(scan).argmax(1)`, and `budget` sets
# how much memory that may take.

# %%
budget = chapter.pick(smoke=8, laptop=64, full=256) * MiB
at_once, at_once_peak = measure(net, scan)
in_slabs, slabs_peak = measure(partial(torchdiet.predict, budget=budget), net, scan)
print(f"net(scan) adds {format_bytes(at_once_peak)}.")
print(f"With a budget of {format_bytes(budget)}, predict adds", end=" ")
print(f"{format_bytes(slabs_peak)}.")

gaps = compare({"no window": in_slabs, "windows": label_maps["predict"]}, at_once)
del at_once

# %% cellView="form" jupyter={"source_hidden": true} tags=["remove-input"]
# @title Check the claims above and below
chapter.record("memory added by the whole volume: plain", at_once_peak, "bytes")
chapter.record("memory added by the whole volume: predict", slabs_peak, "bytes")
chapter.check(
    "With no window, `predict` stays within its budget",
    slabs_peak <= budget,
    f"{format_bytes(slabs_peak)} of {format_bytes(budget)}",
)
chapter.check_error(
    "With no window, `predict` gives the labels of the plain network, except at ties",
    gaps["no window"],
    within=tie,
)
chapter.check(
    "Windows and the whole volume give different labels, and not only at ties",
    gaps["windows"] > 0.02,
    f"the largest gap is {gaps['windows']:.0e}",
)

# %% [markdown]
# The second row is a warning: **windows and the whole volume give different labels.** The network's
# instance norm uses the mean and the variance of whatever it is given, and those of a window are not those
# of the scan. The table cannot say which labels are better, since this network is untrained. But a network
# that was trained on patches has only seen the statistics of patches, and may score worse on a whole
# volume. Keep the windows for such a network, unless your validation set shows that you can drop them.
#
# ## The gain is small with few classes or a short scan
#
# The saving has two factors: the scan's length divided by the window's, and the number of classes divided
# by the number of features. Here are two cases that lack one or both of them.

# %%
cube = scan[:, :, :side]
rows, shares = [], []
for classes, x in [(2, scan), (14, cube)]:
    small_net = make_network(classes)
    pair = [
        measure(methods[m], small_net, x)[1] for m in ("whole_buffer", "predict")
    ]
    rows.append([classes, format_shape(x.shape[2:]), *map(format_bytes, pair)])
    shares.append(pair[1] / pair[0])
chapter.table(["Classes", "Scan", "whole_buffer adds", "predict adds"], rows)

# %% cellView="form" jupyter={"source_hidden": true} tags=["remove-input"]
# @title Check the claim above
chapter.check(
    "With few classes, and on a cube, `predict` saves a smaller share than before, or nothing",
    min(shares) > ours / theirs,
    f"it needs {shares[0]:.0%} and {shares[1]:.0%} of the usual memory, against {ours / theirs:.0%}",
)

# %% [markdown]
# - **With two or three classes**, the usual buffer is only a few times as large as the scan, so there is
#   little to save.
# - **On a cube that is only about two windows long**, the rolling buffer covers much of the scan. `predict`
#   also copies the slices that it is finishing, so it can need more memory than the usual code.
# - **If you want the probabilities**, for example to save them or to pass them to a second network, then
#   they are the result, and they have the size of the logits. `predict` returns only labels. The first
#   exercise gets the probability of the chosen class alone.
# - **An ensemble has a set of features for each network.** When these add up to as many as the classes,
#   `predict` blends the logits. It does the same if anything follows the head, such as a softmax, or if
#   the last layer is not a 1×1×1 convolution, as in MONAI's `UNet`.
# - **The network's own memory for one window remains.** If that does not fit, pass
#   `torchdiet.slabwise(net)` as the network.
#
# The [calculator](../book/out_of_memory.md#will-it-fit) predicts the peak for your own sizes.
#
# ## One call replaces the window, the resampling and the argmax
#
# This block runs when you paste it into an empty file. Put in your own network, scan and sizes. The scan
# can stay on the CPU while the network is on a GPU, which then holds only the windows.

# %%
import torch

import torchdiet

model = torchdiet.UNet3d(1, 100, width=4)  # your trained network
model.to("cuda" if torch.cuda.is_available() else "cpu")
image = torch.randn(1, 1, 32, 16, 16)  # your scan, at the network's voxel size

prediction = torchdiet.predict(
    model,  # or a list of networks, for an ensemble
    image,
    window=(16, 16, 16),  # the size of the training patches
    overlap=0.5,
    size=(48, 24, 24),  # the size of the original scan
    mirror=False,  # True averages over the flips of all axes
)
print(prediction.shape, prediction.dtype)

# %% [markdown]
# **If you come from MONAI**, this matches `mode="gaussian"`. MONAI's own defaults are equal weights and an
# overlap of 0.25, which give other labels. If you keep your own sliding window, give its result to
# `torchdiet.labels_from_logits(logits, size)`.
#
# **If you use nnU-Net from Python**, change one import. The class takes the same arguments, and writes the
# same files. [nnU-Net in less memory](../book/nnunet.md) has the details.
#
# ```python
# # was: from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor
# from torchdiet.integrations.nnunet import Predictor as nnUNetPredictor
# ```
#
# ## Exercises
#
# **1.** You also want to know how sure the network is: the softmax probability of the chosen class at each
# voxel. Can you get that one class at a time? Choose the function that updates `log_total`, so that the
# difference becomes a rounding error. `torch.logaddexp(a, b)` computes $\log(e^a + e^b)$.


# %%
def confidence(logits, size, combine):
    best = log_total = torch.tensor(-torch.inf)
    for channel in logits.split(1, dim=1):
        values = F.interpolate(channel, size, mode="trilinear")[:, 0]
        best, log_total = torch.maximum(best, values), combine(log_total, values)
    return (best - log_total).exp()


few = torch.randn(1, 10, 8, 8, 8)
wanted = F.interpolate(few, (12, 12, 12), mode="trilinear").softmax(1).amax(1)
mine = confidence(few, (12, 12, 12), combine=torch.maximum)  # change this line
print(f"largest difference: {(mine - wanted).abs().max():.0e}")

# %% [markdown]
# <details><summary>Answer</summary>
#
# Yes. The probability of the best class is the exponential of its logit, divided by the sum of the
# exponentials of all the logits. That sum can be added up one class at a time. `torch.logaddexp` keeps it
# as a logarithm, so that it cannot overflow. The cost is one more channel.
#
# </details>

# %% cellView="form" jupyter={"source_hidden": true, "outputs_hidden": true} tags=["solution"]
# @title Solution
right = confidence(few, (12, 12, 12), combine=torch.logaddexp)
print(f"largest difference: {(right - wanted).abs().max():.0e}")
chapter.check_close(
    "One class at a time gives the probability of the best class",
    right,
    wanted,
    1e-5,
)

# %% [markdown]
# **2.** Is the norm really the reason why windows and the whole volume disagree? Replace the instance norm
# with `nn.BatchNorm3d`. Guess first whether the disagreement will shrink, or vanish.


# %%
@torch.no_grad()
def disagreement(norm):
    other, part = make_network(n_classes, norm), scan[:, :, : 2 * WINDOW]
    differs = torchdiet.predict(other, part, window=WINDOW) != other(part).argmax(1)
    return differs.float().mean().item()


share = disagreement(nn.InstanceNorm3d)  # change this line
print(f"{share:.1%} of the labels differ")

# %% [markdown]
# <details><summary>Answer</summary>
#
# It shrinks. In evaluation mode, batch norm uses statistics that it stored during training, so it treats a
# window and a volume alike. The disagreement need not vanish, because a convolution reads zeros beyond a
# window's edge. In a deep network, that effect reaches much further into the window than it does here.
#
# </details>

# %% cellView="form" jupyter={"source_hidden": true, "outputs_hidden": true} tags=["solution"]
# @title Solution
with_instance, with_batch = map(disagreement, (nn.InstanceNorm3d, nn.BatchNorm3d))
print(f"instance norm: {with_instance:.1%}, batch norm: {with_batch:.1%}")
chapter.check(
    "With batch norm, windows and the whole volume disagree less than half as often",
    with_batch < with_instance / 2,
    f"{with_batch:.1%} of the labels against {with_instance:.1%}",
)

# %% [markdown]
# ## Further reading
#
# - The reports: nnU-Net's issues [2540](https://github.com/MIC-DKFZ/nnUNet/issues/2540) and
#   [2192](https://github.com/MIC-DKFZ/nnUNet/issues/2192), and MONAI's issue
#   [6427](https://github.com/Project-MONAI/MONAI/issues/6427). In nnU-Net's issue
#   [2912](https://github.com/MIC-DKFZ/nnUNet/issues/2912), its maintainer explains where a prediction's
#   memory goes.
# - Finishing a prediction one part at a time is not a new idea.
#   [KonfAI](https://github.com/fideus-labs/KonfAI) streams predictions inside its own framework, and MONAI's
#   [pull request 9071](https://github.com/Project-MONAI/MONAI/pull/9071) takes the argmax of each slab of a
#   sliding window as soon as it is complete.
# - Our [benchmarks](../book/benchmarks.md#prediction) have larger scans, and the
#   [API reference](../book/api.md) lists the other options of `predict`.

# %% cellView="form" jupyter={"source_hidden": true} tags=["remove-input"]
# @title List the checked claims
chapter.finish()
