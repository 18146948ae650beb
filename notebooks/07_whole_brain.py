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
    peers = ["--no-deps", "monai"]  # its loss needs nothing else
    subprocess.run([sys.executable, "-m", "pip", "install", "--quiet", *peers])

# %% [markdown]
# # 7. Train a 3D U-Net on a whole brain with over 100 classes
#
# Can a 3D U-Net train on a whole brain scan, with more than a hundred classes, on a small GPU?
#
# ## The short answer
#
# > torch.OutOfMemoryError: CUDA out of memory. Tried to allocate …
#
# A training step has two large costs. The network stores its *activations*, the outputs of its
# layers, for the backward pass. The loss holds several tensors as large as the *logits*, the
# network's score for every class at every voxel. For a whole brain, each cost is several GiB.
#
# One line removes most of both costs. Give the network and its loss to `slabwise`, which computes a few
# slices at a time. It stores only some of the activations, and it never stores the logits. The network
# needs no change, and the loss and the gradients stay the same.

# %%
import torch

import torchdiet

device = "cuda" if torch.cuda.is_available() else "cpu"
net = torch.nn.Sequential(  # a small stand-in for your own network
    torch.nn.Conv3d(1, 8, 3, padding=1), torch.nn.ReLU(), torch.nn.Conv3d(8, 100, 1)
).to(device)
model = torchdiet.slabwise(net, loss=torchdiet.DiceLoss(lambda_ce=1.0))  # the fix
optimizer = torch.optim.Adam(net.parameters(), lr=0.01)

x = torch.randn(1, 1, 32, 32, 32, device=device)
target = torch.randint(100, (1, 32, 32, 32), device=device)
for _ in range(3):
    loss = model(x, target=target)  # was: criterion(net(x), target)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    print(f"loss {loss.item():.4f}")

# %% [markdown]
# The labels here are random, so the loss falls only a little. It is the Dice loss, which measures
# overlap with the labels, plus `lambda_ce` times the cross-entropy.
#
# The block needs [the book's library](../book/running.md). `model` shares the network's parameters,
# so your optimizer and your saved weights work as before, and `model(x)` still gives the logits.
# Recomputing activations takes extra arithmetic, so a step can be slower. We have
# [not yet measured this on a GPU](../book/devices.md). The chapter ends with the same fix for
# nnU-Net, MONAI and Lightning.
#
# The rest of the chapter runs from the next two cells. `chapter` is the book's helper: it picks
# sizes that suit your machine, draws the figures, and checks the text's claims against this run.
# **To use your own scan**, set `image` and `labels` to two NIfTI or MGZ files.

# %% tags=["parameters"]
import os

# The profile sets the sizes: "smoke", "laptop" or "full".
profile = os.environ.get("TORCHDIET_PROFILE", "laptop")
device = "auto"  # or "cpu", "cuda"
seed = 0
image = ""  # your scan, such as "scan.nii.gz"
labels = ""  # and its label map

# %%
import copy
import functools
import importlib.util
import warnings

import torch.nn.functional as F
from torch import nn

from torchdiet.display.units import GiB, format_bytes, format_shape, parse_bytes
from torchdiet.lab import Chapter, load_subject, save_prediction, where

chapter = Chapter("07_whole_brain", profile, device, seed)
device = chapter.device

# %% [markdown]
# ## A whole brain has both a large volume and many classes
#
# In [chapter 1](01_dice_memory.ipynb), a forum user wanted about a hundred classes on a 160×192×160
# volume, on a 12 GB GPU. In [chapter 3](03_unet_oom.ipynb), another wanted a U-Net of useful width
# on a whole scan. This chapter does both at once, with chapter 3's U-Net at width 16, which means 16
# channels at full resolution.
#
# We measure one step at the full size (the `smoke` profile uses less). Training takes hundreds of
# steps, so we train on a downsampled copy, unless this is the `full` profile on a GPU. The copy is
# smaller still on a Mac's CPU, or any other that lacks oneDNN, a library of fast convolutions.

# %%
WHOLE = 160 * 192 * 160
step_voxels, training_voxels, n_steps = chapter.pick(
    smoke=(48**3, 32**3, 6),
    laptop=(WHOLE, 32 * 48 * 32 if chapter.unrolls else 48 * 64 * 48, 160),
    full=(WHOLE, WHOLE if device.type == "cuda" else 80 * 96 * 80, 300),
)
large = load_subject(image, labels, max_voxels=step_voxels)
subject = load_subject(image, labels, max_voxels=training_voxels)
n_classes = subject.n_classes

torch.manual_seed(seed)
net = torchdiet.UNet3d(len(subject.channels), n_classes, width=16).to(device)
for layer in net.body.modules():
    if isinstance(layer, nn.Conv3d):  # He's initialisation, as in nnU-Net
        nn.init.kaiming_normal_(layer.weight)
        nn.init.zeros_(layer.bias)


def batch(subject):
    """The normalised scan and its labels, as a batch of one."""
    std, mean = torch.std_mean(subject.channels, dim=(1, 2, 3), keepdim=True)
    scan = (subject.channels - mean) / std.clamp(min=1e-8)  # a channel may be blank
    return scan[None].to(device), subject.labels[None].to(device)


print("Classes:", n_classes)
print("Size of the measured step:", format_shape(large.labels.shape))
print("Size for training:", format_shape(subject.labels.shape))

# %% cellView="form" jupyter={"source_hidden": true} tags=["remove-input"]
# @title Say where the scan came from
chapter.say(subject.credit)
if len(subject.channels) > 1:
    chapter.say(
        f"The scan holds {len(subject.channels)} volumes, and each is an input channel. "
        "The picture below shows the first that is not blank."
    )

# %% [markdown]
# ## The usual step needs most of its memory for the loss
#
# The usual way computes the logits, and passes them to `DiceCELoss` from MONAI, a popular library for
# medical images. That loss is Dice plus cross-entropy. Where MONAI is not installed, we use the same
# formula in plain PyTorch. `trainer` builds a training step, with either `Usual` or `in_slabs`. It
# gives the network's last convolution, its *head*, a higher learning rate than the rest, its *body*.


# %%
def dice_ce(logits, target):
    p = logits.softmax(1).flatten(2)
    g = torch.zeros_like(p).scatter_(1, target.flatten(2), 1.0)
    dice = (2 * (p * g).sum(2) + 1e-5) / (p.sum(2) + g.sum(2) + 1e-5)
    return 1 - dice.mean() + F.cross_entropy(logits, target[:, 0])


if has_monai := importlib.util.find_spec("monai"):
    with warnings.catch_warnings(action="ignore"):  # about progress bars
        from monai.losses import DiceCELoss

    dice_ce = DiceCELoss(softmax=True, to_onehot_y=True)


class Usual(nn.Module):
    def __init__(self, net):
        super().__init__()
        self.net = net

    def forward(self, x, target):
        return dice_ce(self.net(x), target[:, None])


def in_slabs(net, budget=None):
    criterion = torchdiet.DiceLoss(lambda_ce=1.0)
    return torchdiet.slabwise(net, loss=criterion, budget=budget)


def trainer(net, way, **options):
    """A function that takes one step of Adam, and returns the loss."""
    loss_of = way(net, **options)
    groups = [
        {"params": net.body.parameters(), "lr": 1e-3},
        {"params": net.head.parameters(), "lr": 3e-2},
    ]
    optimizer = torch.optim.Adam(groups, betas=(0.9, 0.95))
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0.2, n_steps)

    def step(x, target):
        loss = loss_of(x, target=target)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        return loss.item()

    return step


print("The usual loss is", "MONAI's." if has_monai else "the plain formula.")

# %% [markdown]
# We can count the usual step's memory before we run anything. At 160×192×160, one float32 channel
# takes 18.75 MiB.
#
# - **The network** stores as much as about 13 activations at full resolution, as
#   [chapter 3](03_unet_oom.ipynb) shows, and each has 16 channels. That makes
#   13 × 16 × 18.75 MiB = 3.8 GiB.
# - **The loss** holds five tensors as large as the logits: three for Dice, as in
#   [chapter 1](01_dice_memory.ipynb), and two for cross-entropy. With the example's 117 classes, that
#   makes 5 × 117 × 18.75 MiB = 10.7 GiB.
#
# The total is 14.5 GiB, which does not fit on a 12 GB GPU, and may not fit on your machine. So we
# check the count with `estimate`, which runs the step on
# [fake tensors](../book/glossary.md#fake-tensor). These have shapes but take no memory.

# %%
x, target = batch(large)
adam = torch.optim.Adam(net.parameters())
usual = torchdiet.estimate(Usual(net), x, target, optimizer=adam)
counted = (13 * 16 + 5 * n_classes) * x[:, 0].nbytes

print("Our count:", format_bytes(counted))
print("Predicted from fake tensors:", format_bytes(usual.parts["activations"]))
print("With parameters, Adam and inputs:", format_bytes(usual.peak_bytes))

# %% [markdown]
# ## With the loss inside the slabs, the step needs about a tenth of that
#
# `slabwise`, from [chapter 6](06_making_it_fit.ipynb), computes the network one *slab* at a time. A
# slab is several neighbouring slices of the volume. In that chapter, the slabs of the last layer were
# put together into a whole output, for the loss to read.
#
# But [chapter 1](01_dice_memory.ipynb) showed that this loss needs only a few sums over the voxels,
# such as the sum of each class's probabilities. A sum over the volume is the sum of its slabs' sums. So
# the forward pass adds each slab of logits to the sums, and drops it. The backward pass computes the
# slab again, finds its gradient, and sends that straight back through the layers before it. Neither the
# logits nor their gradient is ever whole.
#
# The `budget` says how much memory the network, the loss and their inputs may use. The *plan* shows
# which activations are stored to meet it, and which are recomputed.

# %%
budget = chapter.pick(smoke="128MiB", laptop="1.25GiB", full="1.25GiB")
in_slabs(net, budget).plan(x, target=target)

# %% [markdown]
# This step is small enough to run, so we measure its *peak*, the most memory in use at any moment.

# %%
step = trainer(copy.deepcopy(net), in_slabs, budget=budget)
step(x[..., :16, :16, :16], target[..., :16, :16, :16])  # to create Adam's state
with torchdiet.track_memory(device) as run:
    step(x, target)
del step

print("Measured peak of everything:", format_bytes(run.peak_bytes))

# %% cellView="form" jupyter={"source_hidden": true} tags=["remove-input"]
# @title Put the result into words, and check it
chapter.say(
    f"At {format_shape(large.labels.shape)} with {n_classes} classes, the usual step would peak at "
    f"**{format_bytes(usual.peak_bytes)}**, as predicted from fake tensors. Ours peaked at "
    f"**{format_bytes(run.peak_bytes)}**, as measured on {chapter.results['device_name']}. Both figures "
    "include the parameters and Adam's state. Ours also includes this notebook's other tensors."
)
if chapter.unrolls:
    chapter.say(
        "This PyTorch has no oneDNN, so a convolution first copies its input into a matrix 27 times "
        "as large. Fake tensors do not see that matrix. The usual step would need another "
        f"{format_bytes(27 * 32 * x[:, 0].nbytes)} for it in the last block, which reads 32 channels. "
        "Our figure includes the matrix, because `slabwise` counts it against the budget."
    )
chapter.record(
    "peak of the large step: usual", usual.peak_bytes, "bytes", "predicted"
)
chapter.record("peak of the large step: ours", run.peak_bytes, "bytes")
chapter.check_bytes(
    "Fake tensors predict the activations that we counted for the usual step",
    usual.parts["activations"],
    counted,
    within=0.15,
)
chapter.check(
    "The large step with `slabwise` adds less than its budget to the memory in use",
    run.added_bytes < parse_bytes(budget),
    f"it added {format_bytes(run.added_bytes)}",
)

# %% [markdown]
# You may not need slabs. The loss is the larger cost here, so on a 12 GB GPU it should be enough
# to fix the loss alone, as the first exercise predicts.
#
# ## Both ways give the same gradients and the same training
#
# Saving memory is of no use if it changes what the network learns. So we first compare the gradients
# of all the parameters. We use float64, where rounding errors are tiny, and a small copy of the scan.


# %%
def gradient(way):
    x, target = batch(load_subject(image, labels, max_voxels=16 * 32 * 16))
    exact = copy.deepcopy(net).double()
    parts = torch.autograd.grad(
        way(exact)(x.double(), target=target), [*exact.parameters()]
    )
    return torch.cat([part.flatten() for part in parts])


ours, reference = gradient(in_slabs), gradient(Usual)
gradient_error = ((ours - reference).abs().max() / reference.abs().max()).item()
del ours, reference
print(f"Largest difference, relative to the largest gradient: {gradient_error:.0e}")

# %% [markdown]
# Then we train both ways in float32 from the same weights, at a size where the usual way fits too.
# After that, we measure the memory and the time of a step of each.

# %%
room = min(training_voxels, 48 * 64 * 48, 2**25 // n_classes)
x, target = batch(load_subject(image, labels, max_voxels=max(room, 16**3)))
steps = {
    name: functools.partial(trainer(copy.deepcopy(net), way), x, target)
    for name, way in [("usual", Usual), ("ours", in_slabs)]
}

curves, added = {}, {}
for name, step in steps.items():
    curves[name] = [step() for _ in range(min(n_steps // 2, 15))]
    with torchdiet.track_memory(device) as small_run:
        step()
    added[name] = small_run.added_bytes
    print(f"{name}: loss from {curves[name][0]:.5f} to {curves[name][-1]:.5f}")

repeats = chapter.pick(smoke=2, laptop=5, full=5)
times = torchdiet.compare_times(steps, repeats=repeats, warmup=0, device=device)
del steps, step

# %% cellView="form" jupyter={"source_hidden": true} tags=["remove-input"]
# @title Put the result into words, and check it
size = format_shape(target.shape[1:])
gap = max(
    abs(a - b) / b for a, b in zip(curves["ours"], curves["usual"], strict=True)
)
chapter.say(
    f"Over {len(curves['ours'])} steps, the two losses differed by at most {gap:.0e} times the loss at "
    "that step. The two ways add numbers in different orders, so they round "
    "differently.\n\n"
    f"At {size}, the usual step added **{format_bytes(added['usual'])}** to the memory in use, and "
    f"ours added **{format_bytes(added['ours'])}**. The usual step took {times['usual']}, and ours "
    f"took {times['ours']}. These times are medians, and a spread is the range of the middle half of "
    f"the calls. *{times.source}*"
)
for name, timing in times.items():
    chapter.record(f"added by a step at {size}: {name}", added[name], "bytes")
    chapter.record(f"median time: {name}", timing.median, "seconds")
    chapter.record(f"spread of times: {name}", timing.spread, "seconds")
chapter.check_error(
    "In float64, both ways give the same gradients", gradient_error, within=1e-10
)
chapter.check_close(
    "In float32, both ways give the same loss at every step of training",
    torch.tensor(curves["ours"]),
    torch.tensor(curves["usual"]),
    within=0.02,
)
chapter.check(
    "At a size where both ways fit, our step adds less memory than the usual one",
    added["ours"] < added["usual"],
    f"ours added {format_bytes(added['ours'])}, and the usual one {format_bytes(added['usual'])}",
)
chapter.headline(
    f"Memory that one training step of a U-Net adds, with {n_classes} classes at {size}",
    added["usual"],
    added["ours"],
    "bytes",
)

# %% [markdown]
# A GPU's times may be very different from a CPU's. `slabwise` runs many more operations than the plain
# network, and on a GPU [each takes a fixed time to start](../book/glossary.md#kernel-launch). That
# matters most on a small volume like this one.
#
# ## The network learns the scan, and the loop does not leak
#
# Most voxels are background, and a new network spends its first steps learning only that. To skip
# those steps, we start the head's bias at the logarithm of each class's share of the voxels. So the
# loss starts lower than it did above.
#
# A loop that will run for hours must not *leak*, which means to hold more memory after each step. So
# the last four steps run under `find_leaks`, from [chapter 4](04_tensor_growth.ipynb), which uses one
# as a warm-up and watches the other three. On a CPU, this cell takes a few minutes in the `laptop`
# profile. The `smoke` profile takes too few steps to learn anything.

# %%
x, target = batch(subject)
trained = copy.deepcopy(net)  # so that each run of this cell starts afresh
with torch.no_grad():
    counts = torch.bincount(target.flatten(), minlength=n_classes) + 1
    trained.head.bias.copy_((counts / counts.sum()).log())

step = trainer(trained, in_slabs)
losses = [step(x, target) for _ in range(n_steps - 4)]
report = torchdiet.find_leaks(
    lambda: losses.append(step(x, target)), steps=3, warmup=1, device=device
)
print(
    f"The loss went from {losses[0]:.3f} to {losses[-1]:.3f} in {len(losses)} steps."
)
report

# %% [markdown]
# A spike in this report is not a leak, because each step frees that memory again.
#
# Prediction does not need the whole logits either. `predict` runs the network in slabs, and keeps only
# the most likely class of each voxel. This network was trained on the whole volume, so it predicts on
# the whole volume too. [Chapter 8](08_predicting.ipynb) does the same for a network that was trained on
# patches. We then score each class with Dice, which runs from 0 for no overlap with the labels to 1 for
# a perfect match.

# %%
prediction = torchdiet.predict(trained, x)
scores = torchdiet.dice_score(prediction, target, n_classes)[0].cpu()
mean_dice = scores[1:].nanmean().item()
print(f"Mean Dice of the classes other than background: {mean_dice:.2f}")

# %% cellView="form" jupyter={"source_hidden": true} tags=["remove-input"]
# @title Draw the prediction, and check the claims above
from torchdiet.lab.pictures import labels_and_prediction

chapter.show(
    labels_and_prediction(
        subject, prediction[0], f"What the network has learned in {n_steps} steps"
    ),
    "The scan in three planes, twice: with its labels in colour, and with the predicted ones.",
)
sizes = subject.labels.flatten().bincount(minlength=n_classes).tolist()
if present := [c for c in range(1, n_classes) if sizes[c]]:
    chapter.record("mean Dice of the foreground classes", mean_dice, "Dice")
    worst = min(present, key=lambda c: scores[c])
    chapter.say(
        "Each class has a colour, and some look alike. The lowest Dice of any class is "
        f"{scores[worst]:.2f}, for label {int(subject.origin.ids[worst])}, which covers "
        f"{sizes[worst]:,} of the {sum(sizes):,} voxels."
    )
else:
    chapter.say(
        "Only background was left after the downsampling, so there is nothing to score. "
        "Crop the scan to its labels, and run the chapter again."
    )
chapter.check("The training loop does not leak memory", not report.leaking)
chapter.check(
    "Training lowers the loss",
    losses[-1] < losses[0],
    f"it went from {losses[0]:.2f} to {losses[-1]:.2f} in {len(losses)} steps",
)

# %% [markdown]
# **This says nothing about accuracy on a new scan.** The network has seen one scan and is scored on
# that same scan, so it has only memorised where things are. A good match only shows that the
# gradients are good enough to learn from. A real study needs many subjects, augmentation and a
# separate test set, and none of those changes the memory of a step.
#
# > **Takeaway.** A segmentation step has two large costs, the activations and the logits. Give
# > `slabwise` the loss too, and it removes most of the first and all of the second. The gradients do
# > not change.
#
# ## You can run this chapter on your own scan
#
# The next cell saves the prediction as a NIfTI file. The file has the same grid, position in space
# and label ids as the labels file, so you can lay one over the other in a viewer. If we trained on
# a downsampled copy, the prediction is only as detailed as that copy.

# %% tags=["needs-nibabel"]
path = save_prediction(prediction, subject)
chapter.say(f"The prediction is {where(path)}.")

# %% [markdown]
# To use your own files from a terminal, run:
#
# ```bash
# torchdiet run 07_whole_brain -p image scan.nii.gz -p labels seg.nii.gz
# ```
#
# On Colab, upload the two files, and put their names in `image` and `labels` in the cell near the
# top. The label ids may have gaps, and the files may differ in orientation as long as they share a
# grid. The volumes of a 4D scan, such as T1 and T2, become the network's input channels.
# [Special cases](../book/special_cases.md#scans-and-label-files) lists the files that are accepted.
#
# ## It does not help in every case
#
# - **With two or three classes**, the logits are small, so passing the loss saves almost nothing.
#   `slabwise` still saves most of the activations.
# - **With a very small budget**, few activations can be stored, and the arithmetic rises steeply. The
#   plan's first line says by how much.
# - **With a loss that needs all the logits at once**, such as a topological loss, the logits are
#   stored whole. The result is still right, and the plan says what that cost. The guide lists
#   [the losses that run in slabs](../book/slabs.md#give-it-the-loss-too).
#
# ## The same fix works in nnU-Net, MONAI and Lightning
#
# **nnU-Net** needs no code. Tell it once where our trainer is, and then select that with `-tr`:
#
# ```bash
# export nnUNet_extTrainer="$(torchdiet nnunet-trainers)"
# nnUNetv2_train DATASET 3d_fullres 0 -tr nnUNetTrainerDiet
# ```
#
# The trainer takes its budget from the GPU's free memory, and the training is the same. What it saves
# can be used for prediction where torchdiet is not installed.
# [nnU-Net in less memory](../book/nnunet.md) has the details.
#
# **In a MONAI script**, take the loss from `torchdiet.compat.monai`, since MONAI's own needs the whole
# logits. Here `loader` is your `DataLoader`.
#
# ```python
# import torch
# import torchdiet
# from monai.networks.nets import SegResNet
# from torchdiet.compat.monai import DiceCELoss  # was: from monai.losses import DiceCELoss
#
# device = "cuda" if torch.cuda.is_available() else "cpu"
# net = SegResNet(in_channels=1, out_channels=14).to(device)
# model = torchdiet.slabwise(net, loss=DiceCELoss(softmax=True, to_onehot_y=True))
# optimizer = torch.optim.AdamW(net.parameters(), lr=1e-4)
#
# for batch in loader:
#     loss = model(batch["image"].to(device), target=batch["label"].to(device))
#     loss.backward()
#     optimizer.step()
#     optimizer.zero_grad()
# ```
#
# **In Lightning**, wrap the network in `__init__`. Its checkpoints keep the same keys.
#
# ```python
# import lightning
# import torch
# import torchdiet
#
#
# class Segmenter(lightning.LightningModule):
#     def __init__(self, net):
#         super().__init__()
#         self.net = torchdiet.slabwise(net, loss=torchdiet.DiceLoss(lambda_ce=1.0))
#
#     def training_step(self, batch):
#         scan, labels = batch
#         return self.net(scan, target=labels)
#
#     def configure_optimizers(self):
#         return torch.optim.Adam(self.parameters())
# ```
#
# ## Exercises
#
# **1.** Suppose that you leave the network as it is, and only replace the loss with
# `torchdiet.dice_loss(logits, target, lambda_ce=1.0)`. Does a step with 117 classes then fit in
# 12 GB? The cell predicts the peak at full size, and allocates no volume.


# %%
class Mine(Usual):
    def forward(self, x, target):
        return dice_ce(self.net(x), target[:, None])  # change this line


unet = torchdiet.UNet3d(1, 117, width=16).to(device)
volume = torch.empty(1, 1, 160, 192, 160, device="meta")
classes = torch.empty(1, 160, 192, 160, dtype=torch.long, device="meta")
mine = torchdiet.estimate(Mine(unet), volume, classes)
print("Predicted peak:", format_bytes(mine.peak_bytes))

# %% [markdown]
# <details><summary>Answer</summary>
#
# Yes, by this prediction, which leaves out the temporary
# [workspace](../book/glossary.md#workspace) of convolutions. The
# network still stores 3.8 GiB. The loss now holds two large tensors in place of five: the
# logits and their gradient, which take 2 × 117 × 18.75 MiB = 4.3 GiB. That makes a little over 8 GiB, and
# nothing in the network is recomputed. You need `slabwise` when the GPU is smaller, or
# when the volume, the batch or the number of classes is larger.
#
# </details>


# %% cellView="form" jupyter={"source_hidden": true, "outputs_hidden": true} tags=["solution"]
# @title Solution
class LossOnly(Usual):
    def forward(self, x, target):
        return torchdiet.dice_loss(self.net(x), target, lambda_ce=1.0)


loss_only = torchdiet.estimate(LossOnly(unet), volume, classes)
print("Predicted peak:", format_bytes(loss_only.peak_bytes))
chapter.check_bytes(
    "With `dice_loss` and the plain network, fake tensors predict the network's "
    "activations plus twice the logits",
    loss_only.peak_bytes,
    (13 * 16 + 2 * 117) * 4 * WHOLE,
    within=0.1,
)

# %% [markdown]
# **2.** How much memory would a step need with 1000 classes the usual way, and how much in slabs?
# Work out the first from the count above before you run the cell.

# %%
many = torchdiet.UNet3d(1, 1000, width=16).to(device)
mine = torchdiet.estimate(Usual(many), volume, classes)  # change this line
print("Predicted peak:", format_bytes(mine.peak_bytes))

# %% [markdown]
# <details><summary>Answer</summary>
#
# The usual way needs five more channels for each class, so it needs
# (13 × 16 + 5 × 1000) × 18.75 MiB = 95 GiB. `slabwise` never stores the logits, so more classes add little
# memory. They do add time, since every logit must still be computed. This prediction sets no
# budget, so `slabwise` takes only the savings that cost little time.
#
# </details>

# %% cellView="form" jupyter={"source_hidden": true, "outputs_hidden": true} tags=["solution"]
# @title Solution
plain = torchdiet.estimate(Usual(many), volume, classes).peak_bytes
lean = torchdiet.estimate(in_slabs(many), volume, target=classes).peak_bytes
print(f"Predicted peaks: usual {format_bytes(plain)}, ours {format_bytes(lean)}")
chapter.check(
    "With 1000 classes, our step needs less than 3.5 GiB and the usual step over 80 GiB",
    lean < 3.5 * GiB and plain > 80 * GiB,
    f"fake tensors predict {format_bytes(lean)} and {format_bytes(plain)}",
)

# %% [markdown]
# ## Further reading
#
# - [Chapter 8](08_predicting.ipynb) goes on from training to prediction, where the logits of a large scan
#   cause the same trouble again.
# - The thread that asked for a hundred classes,
#   [Multi-class dice loss memory greedy](https://discuss.pytorch.org/search?q=Multi-class%20dice%20loss%20memory%20greedy).
# - Our guides to [`slabwise` on your own model](../book/slabs.md) and to
#   [the losses and `DiceHead`](../book/losses.md). The [benchmarks](../book/benchmarks.md) compare
#   them with checkpointing, `torch.compile` and other libraries.
# - [3D U-Net](https://arxiv.org/abs/1606.06650), by Çiçek and colleagues, introduced this kind of network.
# - [nnU-Net](https://github.com/MIC-DKFZ/nnUNet) shows the usual alternative, which is to train on patches
#   of the volume.
# - [Cut Cross-Entropy](https://arxiv.org/abs/2411.09009), by Wijmans and colleagues, avoids storing
#   the logits of a language model, as we do for a volume.

# %% cellView="form" jupyter={"source_hidden": true} tags=["remove-input"]
# @title List the checked claims
chapter.finish()
