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
    peers = ["--no-deps", "monai", "nnunetv2"]  # their losses need nothing else
    subprocess.run([sys.executable, "-m", "pip", "install", "--quiet", *peers])

# %% [markdown]
# # 1. Dice loss runs out of memory with many classes
#
# Why does a loss that returns one number need several times the memory of the network's output?
#
# ## The short answer
#
# You train a 3D segmentation network with a softmax Dice loss. You add classes, and the loss or
# `loss.backward()` fails:
#
# > torch.OutOfMemoryError: CUDA out of memory. Tried to allocate …
#
# The network's output, the *logits*, has one number for each class at each voxel (a 3D pixel). During
# backward, a plain Dice loss holds **three to five more tensors of that size**. So its memory grows in
# proportion to the number of classes.
#
# The loss needs only two sums for each class. Add them up one slice of the volume at a time, and compute
# each slice's softmax again in backward. Then the only large tensor that the loss adds is the gradient.

# %%
import torch
import torch.nn.functional as F


def class_sums(logits, labels):
    """Two sums for each class, over one slice."""
    p = logits.float().softmax(1)  # float32, because float16 sums overflow
    g = F.one_hot(labels, logits.shape[1]).movedim(-1, 1)
    return torch.stack([(p * g).sum((2, 3)), (p + g).sum((2, 3))])


class SlicedSums(torch.autograd.Function):
    @staticmethod
    def forward(ctx, logits, labels):
        ctx.save_for_backward(logits, labels)  # only the inputs are saved
        return sum(map(class_sums, logits.unbind(2), labels.unbind(1)))

    @staticmethod
    def backward(ctx, grad_sums):
        logits, labels = ctx.saved_tensors
        gradient = torch.empty_like(logits)
        for d in range(logits.shape[2]):
            x = logits[:, :, d].detach().requires_grad_()
            with torch.enable_grad():
                sums = class_sums(x, labels[:, d])  # this slice's softmax, again
            gradient[:, :, d] = torch.autograd.grad(sums, x, grad_sums)[0]
        return gradient, None


def sliced_loss(logits, labels):
    """The Dice loss of (B, C, D, H, W) logits and (B, D, H, W) int64 labels."""
    intersection, total = SlicedSums.apply(logits, labels)
    return 1 - ((2 * intersection + 1e-5) / (total + 1e-5)).mean()


device = "cuda" if torch.cuda.is_available() else "cpu"
logits = torch.randn(1, 10, 32, 32, 32, device=device).half().requires_grad_()
labels = torch.randint(10, (1, 32, 32, 32), device=device)

loss = sliced_loss(logits, labels)
(loss * 2**16).backward()  # in float16, scale the loss as GradScaler does
print(f"loss: {loss.item():.2f} (a random guess among 10 classes gives 0.90)")
print("the gradient is finite:", logits.grad.isfinite().all().item())

# %% [markdown]
# If you would rather not have a custom backward, wrap each call of `class_sums` in PyTorch's `checkpoint`.
# The loss then adds two tensors the size of the logits instead of one (see `checkpoint_slices` below).
# Either way, keep three things in mind:
#
# - **The loss may not be your only problem.** In the forum thread behind this chapter, the loss and its
#   logits explain only about a quarter of the memory that each extra class cost. If you still run out of
#   memory, look at the network, as [chapter 3](03_unet_oom.ipynb) does.
# - **In float16, scale the loss** with `torch.amp.GradScaler`, or the gradient's small values lose digits or
#   round to zero. In float32, just call `loss.backward()`.
# - **This version is minimal.** It takes only 3D volumes, cannot ignore a label, and has no second
#   derivative. Our library's `torchdiet.dice_loss(logits, labels)` gives the same loss in any number of
#   dimensions, and can ignore a label or add cross-entropy.
#
# The rest of the chapter runs from the next two cells, and uses the functions above. `chapter` is a helper
# that draws the figures, and checks the claims in the text against this run.

# %% tags=["parameters"]
import os

# The profile sets the sizes: "smoke", "laptop" or "full".
profile = os.environ.get("TORCHDIET_PROFILE", "laptop")
device = "auto"  # or "cpu", "cuda"
seed = 0

# %%
import importlib.util

from torch import nn
from torch.utils.checkpoint import checkpoint

import torchdiet
from torchdiet.compat import monai as lean_monai
from torchdiet.compat import nnunet as lean_nnunet
from torchdiet.display.units import MiB, format_bytes, format_shape
from torchdiet.lab import Chapter, brain
from torchdiet.lab.diagrams import dice_sums
from torchdiet.lab.reference import dice_errors

chapter = Chapter("01_dice_memory", profile, device, seed)
device = chapter.device

# %% [markdown]
# ## The asker's memory tripled between 10 and 40 classes
#
# In the PyTorch Forums thread
# [*Multi-class dice loss memory greedy*](https://discuss.pytorch.org/search?q=Multi-class%20dice%20loss%20memory%20greedy),
# a user (we call them *the asker*) segments volumes of 160×192×160 voxels in float16. During backward,
# `nvidia-smi` showed 2378 MB with 10 classes, and 7700 MB with 40. They wanted about 100 classes on a 12 GB
# GPU. They suspected that backward grows with the square of the number of classes, and were willing to
# trade time for memory.
#
# Here is the *posted loss*, as the thread describes it. A *one-hot* tensor has the shape of the logits, and
# holds 1 for each voxel's true class and 0 for the other classes. We added `.cpu()`, because today's
# PyTorch cannot index a CPU tensor with labels that are on a GPU.


# %%
def one_hot_like(logits, labels):
    one_hot = torch.eye(logits.shape[1])[labels.cpu()]
    return one_hot.to(logits.dtype).to(logits.device).permute(0, 4, 1, 2, 3)


def posted_loss(logits, labels):
    one_hot = one_hot_like(logits, labels)
    probas = logits.softmax(1)
    loss = 0
    for b in range(len(logits)):
        intersection = (probas[b, :] * one_hot[b, :]).sum((1, 2, 3))
        total = (probas[b, :] + one_hot[b, :]).sum((1, 2, 3)) + 1e-7
        loss = loss + 1 - 2 * (intersection / total).sum()
    return loss / len(logits)


# %% [markdown]
# We run it on the labels of a brain atlas, which has about as many classes as the asker wanted. The logits
# can be random, because memory does not depend on their values. We start in float32, and return to float16
# later.

# %%
subject = brain(stride=chapter.pick(smoke=4, laptop=2, full=1))


def inputs(n_classes):
    """Random logits, and the brain's labels merged into this many classes."""
    labels = subject.labels[None].to(device) % n_classes
    shape = (1, n_classes, *labels.shape[1:])
    return torch.randn(shape, device=device, requires_grad=True), labels


logits, labels = inputs(subject.n_classes)
chapter.say(
    f"The logits have the shape {format_shape(logits.shape)} and take "
    f"{format_bytes(logits.nbytes)}. {subject.credit}"
)

# %% [markdown]
# ## The loss adds four tensors the size of the logits
#
# Before we measure, we can predict the cost. Every large tensor here has the shape of the logits, so we
# only have to count them:
#
# 1. Forward saves the **one-hot labels**, because the gradient of the product needs them.
# 2. Forward saves the **softmax output**, because the gradient of the softmax needs it.
# 3. Backward makes the **gradient of the product** `probas[b, :] * one_hot[b, :]`.
# 4. Backward makes the **gradient of the indexing** `probas[b, :]`. This one is easy to miss. Indexing
#    copies nothing in forward, but its gradient must have the shape of `probas`. So autograd fills a new
#    tensor with zeros, and copies the sample's gradient into it.
#
# For a batch of one, we therefore expect four times the logits, at any number of classes. `track_memory`,
# from [chapter 0](00_measuring.ipynb), measures the *peak*, which is the most memory in use at one moment.
# When we say that a loss *adds* some memory, we mean its peak minus what was in use before it started.


# %%
def measure(loss, logits, labels):
    """Follow the memory of one forward and backward pass."""
    torch.cuda.empty_cache()  # so that blocks cached by earlier cells do not count
    with torchdiet.track_memory(device) as run:
        torch.autograd.grad(loss(logits, labels), logits)
    return run


def in_logits(loss, logits, labels):
    """What the loss adds, as a multiple of the size of the logits."""
    return measure(loss, logits, labels).added_bytes / logits.nbytes


posted = measure(posted_loss, logits, labels)
ratios = {n: in_logits(posted_loss, *inputs(n)) for n in (10, 40)}
ratios[subject.n_classes] = posted.added_bytes / logits.nbytes
for n, ratio in ratios.items():
    print(f"{n:3} classes: adds {ratio:.2f} × the logits")

# %% [markdown]
# The multiple stays the same, so nothing grows with the square of the classes. The timeline shows that all
# four tensors exist together only after backward has begun. A measurement of forward alone misses this peak.
# The grey band at the bottom is mostly the logits, and the pale blocks are other short-lived tensors.

# %% cellView="form" jupyter={"source_hidden": true} tags=["remove-input"]
# @title Draw the timeline
names = {
    "index": "one-hot labels",
    "to": "one-hot labels",
    "softmax": "softmax output",
    "SelectBackward0": "gradient of the indexing",
    "MulBackward0": "gradient of the product",
    "SoftmaxBackward0": "softmax's backward",
}
chapter.show(
    posted.plot(
        title="Backward holds four tensors the size of the logits", names=names
    ),
    "Memory timeline. The one-hot labels and the softmax output are made in forward. The "
    "gradients of the indexing and of the product join them in backward.",
)
for n, ratio in ratios.items():
    chapter.record(f"posted loss in logits, {n} classes", ratio, "logits")
chapter.check(
    "The posted loss adds four times the logits at every number of classes",
    all(abs(ratio - 4) < 0.2 for ratio in ratios.values()),
    ", ".join(f"{ratio:.2f} times at {n} classes" for n, ratio in ratios.items()),
)
large = [b for b in posted.timeline.at_peak() if b.nbytes >= logits.nbytes]
late = [b for b in large if b.born > posted.timeline.marks["backward"]]
chapter.check(
    "Four large tensors exist at the posted loss's peak, and backward made at least two",
    len(large) == 4 and len(late) >= 2,
    f"backward made {len(late)} of {len(large)}",
)

# %% [markdown]
# ## The loss explains about a quarter of the growth in memory
#
# `estimate` runs code on *fake tensors*, which have shapes but no data. So it can predict the peak at the
# asker's own size, in float16, without allocating it. These peaks include the logits and the labels.


# %%
def predict(loss, channels, dtype=torch.float16, batch=1):
    shape = (160, 192, 160)
    x = torch.empty(batch, channels, *shape, dtype=dtype, device="meta")
    y = torch.empty(batch, *shape, dtype=torch.long, device="meta")
    return torchdiet.estimate(loss, x.requires_grad_(), y)


predicted = {n: predict(posted_loss, n).peak_bytes for n in (10, 40, 100)}
for n, peak in predicted.items():
    print(f"{n:3} classes: predicted peak {format_bytes(peak)}")

# %% cellView="form" jupyter={"source_hidden": true} tags=["remove-input"]
# @title Compare with the asker's readings
for n, peak in predicted.items():
    chapter.record(
        f"posted loss in float16, {n} classes", peak, "bytes", "predicted"
    )
slope, quoted = (predicted[40] - predicted[10]) / 30, (7700 - 2378) * MiB / 30
chapter.say(
    f"The asker's readings rise by {format_bytes(quoted)} for each class. The predicted peak "
    f"rises by {format_bytes(slope)}, which is {slope / quoted:.0%} of that. Their readings "
    "were of the whole process, which apparently also held a U-Net. The thread does not say "
    "enough to explain the rest, so a better loss alone may not have been enough for them."
)
chapter.check(
    "The posted loss and its logits explain about a quarter of the asker's growth",
    0.2 < slope / quoted < 0.3,
    f"the predicted share is {slope / quoted:.0%}",
)

# %% [markdown]
# ## A softmax of the whole volume costs at least three tensors
#
# The one reply in the thread measured a forward pass without gradients. It suggested writing
# `logits = logits.softmax(1)`, so that the logits are freed, which saved about 180 MB at 10 classes. The
# advice is correct. It also works in training, because softmax saves its output and not its input. To test
# it, we give the loss a copy of the logits that nothing else refers to, so the copy is freed before
# backward.

# %%
freed = in_logits(lambda x, y: posted_loss(x.clone(), y), *inputs(40))
print(f"logits kept:  {1 + ratios[40]:.2f} × the logits in all")
print(f"logits freed: {freed:.2f} × the logits in all")

# %% [markdown]
# The logits are gone, but the four tensors remain. Here are three more ideas that people try:
#
# - **Drop the loop over the batch**, so that there is no gradient of the indexing.
# - **Drop the one-hot labels.** Multiplying by them only picks one value at each voxel, and `gather` can
#   do that.
# - **Checkpoint the loss.** *Checkpointing* runs a function without saving its intermediate tensors, and
#   runs it again in backward ([chapter 3](03_unet_oom.ipynb) explains it). The asker doubted that it
#   works on a plain function, but it does.


# %%
def without_loop(logits, labels):
    one_hot, probas = one_hot_like(logits, labels), logits.softmax(1)
    intersection = (probas * one_hot).sum((2, 3, 4))
    total = (probas + one_hot).sum((2, 3, 4)) + 1e-7
    return (1 - 2 * (intersection / total).sum(1)).mean()


def without_one_hot(logits, labels):
    probas, labels = logits.softmax(1).flatten(2), labels.flatten(1)
    picked = probas.gather(1, labels[:, None])[:, 0]
    zeros = probas.new_zeros(probas.shape[:2])
    intersection = zeros.scatter_add(1, labels, picked)
    counts = zeros.scatter_add(1, labels, torch.ones_like(picked))
    total = probas.sum(2) + counts + 1e-7
    return (1 - 2 * (intersection / total).sum(1)).mean()


def checkpoint_whole(logits, labels):
    return checkpoint(posted_loss, logits, labels, use_reentrant=False)


added = {"as posted": posted.added_bytes}


def compare(losses):
    for name, loss in losses.items():
        added[name] = measure(loss, logits, labels).added_bytes
        print(f"{name}: adds {added[name] / logits.nbytes:.2f} × the logits")


compare(
    {
        "no batch loop": without_loop,
        "no one-hot": without_one_hot,
        "checkpoint the whole loss": checkpoint_whole,
    }
)

# %% cellView="form" jupyter={"source_hidden": true} tags=["remove-input"]
# @title Check the claims above
multiples = {name: nbytes / logits.nbytes for name, nbytes in added.items()}
chapter.check(
    "With the logits freed, the posted loss still needs four times their size",
    abs(freed - 4) < 0.2,
    f"{freed:.2f} times",
)
chapter.check(
    "Without the batch loop, the loss still adds at least four times the logits",
    multiples["no batch loop"] > 3.95,
    f"{multiples['no batch loop']:.2f} times",
)
chapter.check(
    "Without the one-hot labels, the loss still adds at least three times the logits",
    # CUDA's kernel may add a temporary tensor.
    2.95 < multiples["no one-hot"] < (3.1 if device.type == "cpu" else 4.1),
    f"{multiples['no one-hot']:.2f} times",
)
chapter.check_bytes(
    "The posted loss adds as much with a checkpoint around all of it as without",
    added["checkpoint the whole loss"],
    added["as posted"],
)

# %% [markdown]
# None of them adds less than three times the logits. The reason is the backward of softmax, which holds
# three whole tensors at once: the softmax output, the gradient that comes in, and the gradient that goes
# out. (On CUDA it makes a temporary tensor as well.) The asker tried a hand-written backward for the part
# *after* the softmax. That leaves these three tensors in place, and it saved only about 5%.
#
# Dropping the batch loop saves nothing, because a different fourth tensor appears. The gradient that comes
# in is stored in the same permuted order as the one-hot labels, so softmax first copies it into the usual
# order. A checkpoint around the whole loss saves nothing either. It makes the saved tensors again in
# backward, which is where the peak already was.
#
# > **Takeaway.** Without `torch.compile`, a loss that calls `softmax` on the whole volume adds at least
# > three times the logits.
#
# ## The loss and its gradient need only two sums for each class
#
# The formula of the loss shows how to avoid the softmax of the whole volume. Take one sample with $C$
# classes. For class $c$ at voxel $v$, let $z_{cv}$ be the logit, $p_{cv}$ its softmax over the classes, and
# $g_{cv}$ the one-hot label. The two sums are the `intersection` $I$ and the `total` $U$:
#
# $$
# I_c = \sum_v p_{cv} \, g_{cv}
# $$
#
# $$
# U_c = \sum_v (p_{cv} + g_{cv})
# $$
#
# A class's Dice score $D_c$ is 1 for a perfect prediction, and near 0 when nothing overlaps. A small
# $\varepsilon$, here $10^{-5}$, prevents a division by zero. The loss $L$ averages over the classes:
#
# $$
# D_c = \frac{2 I_c + \varepsilon}{U_c + \varepsilon}
# $$
#
# $$
# L = 1 - \frac{1}{C} \sum_c D_c
# $$
#
# The gradient takes two steps. The quotient rule gives the gradient of each probability, which we call
# $a_{cv}$. The derivative of softmax then gives the gradient of each logit:
#
# $$
# a_{cv} = \frac{\partial L}{\partial p_{cv}} = \frac{D_c - 2 g_{cv}}{C \, (U_c + \varepsilon)}
# $$
#
# $$
# \frac{\partial L}{\partial z_{cv}} = p_{cv} \Big( a_{cv} - \sum_k p_{kv} \, a_{kv} \Big)
# $$
#
# Let us check these formulas against autograd, with 5 classes and 300 voxels.

# %%
C, eps = 5, 1e-5
z = torch.randn(C, 300, dtype=torch.float64, requires_grad=True)
p, g = z.softmax(0), F.one_hot(torch.randint(C, (300,)), C).T
U = (p + g).sum(1, keepdim=True)
D = (2 * (p * g).sum(1, keepdim=True) + eps) / (U + eps)
(by_autograd,) = torch.autograd.grad(1 - D.mean(), z)

a = (D - 2 * g) / (C * (U + eps))
by_formula = p * (a - (p * a).sum(0))
print(f"largest difference: {(by_formula - by_autograd).abs().max():.0e}")

# %% [markdown]
# Look at what the gradient at voxel $v$ depends on. It needs that voxel's own logits and label, and it needs
# $D_c$ and $U_c$, which come from the sums. It needs nothing else from any other voxel.
#
# So we can work on one *chunk* at a time, which is a group of neighbouring voxels. Forward adds each chunk to
# the sums, and frees its softmax. Backward computes that softmax again, and writes the chunk's part of the
# gradient. In `sliced_loss`, each chunk is one *slice*, which is one index along the depth axis.

# %% cellView="form" jupyter={"source_hidden": true} tags=["remove-input"]
# @title Draw the two ways to compute the loss
chapter.show(
    dice_sums.draw(),
    "Above, the plain loss holds four tensors as large as the logits: the one-hot labels, the "
    "softmax output and two gradients. Below, forward adds the softmax of one chunk at a time to "
    "two sums for each class. Backward computes each chunk's softmax again and writes its part "
    "of the gradient, which is the only large new tensor.",
)
chapter.check_close(
    "The written gradient equals autograd's", by_formula, by_autograd, 1e-12
)

# %% [markdown]
# ## Working slice by slice leaves little more than the gradient
#
# The simplest way to use this idea needs no custom backward: put a checkpoint around *each slice*. We
# measure that beside `sliced_loss` from the top of the page, and beside the library's `dice_loss`.
#
# `dice_loss` chooses its own chunks, and builds no one-hot labels. It has more than one *back end*, which is
# the code that does the arithmetic. The **numba** back end is compiled code that runs **only on a
# CPU**, where it is the default. **On CUDA you get the torch back end**, which is made of ordinary PyTorch
# operations.


# %%
def checkpoint_slices(logits, labels):
    slices = zip(logits.unbind(2), labels.unbind(1), strict=True)
    intersection, total = sum(
        checkpoint(class_sums, x, y, use_reentrant=False) for x, y in slices
    )
    return 1 - ((2 * intersection + 1e-5) / (total + 1e-5)).mean()


fixes = {
    "checkpoint each slice": checkpoint_slices,
    "sliced_loss": sliced_loss,
    "dice_loss, torch back end": torchdiet.DiceLoss(backend="torch"),
}
if device.type == "cpu":
    fixes["dice_loss, numba back end"] = torchdiet.DiceLoss(backend="numba")
compare(fixes)

# %% cellView="form" jupyter={"source_hidden": true} tags=["remove-input"]
# @title Draw every method's peak
chapter.bars(
    added,
    fixes=list(fixes),
    limit=("the gradient alone", logits.nbytes),
    title="Working on slices or chunks lowers the peak the most",
    label="memory that the loss adds",
)
chapter.check_bytes(
    "With a checkpoint around each slice, the loss adds twice the logits",
    added["checkpoint each slice"],
    2 * logits.nbytes,
)
chapter.check_bytes(
    "`sliced_loss` adds little more than the gradient",
    added["sliced_loss"],
    logits.nbytes,
    0.25,
)
scratch = (64 if device.type == "cpu" else 512) * MiB
library = [added[name] for name in fixes if name.startswith("dice_loss")]
chapter.check(
    f"`dice_loss` adds the gradient and at most {format_bytes(scratch)} more",
    max(library) <= logits.nbytes + scratch,
    f"up to {format_bytes(max(library) - logits.nbytes)} more",
)
chapter.headline(
    f"Memory that a Dice loss adds at {subject.n_classes} classes, "
    "against a plain loss without one-hot labels",
    added["no one-hot"],
    library[-1],
    "bytes",
)
lean = predict(torchdiet.dice_loss, 100).peak_bytes
chapter.record("dice_loss in float16, 100 classes", lean, "bytes", "predicted")
chapter.say(
    "At the asker's size with 100 classes in float16, the predicted peak, inputs included, falls "
    f"from {format_bytes(predicted[100])} to {format_bytes(lean)} with `dice_loss`."
)

# %% [markdown]
# A checkpoint around each slice gets down to twice the logits, and that may be all you need. It cannot go
# lower, because autograd keeps the gradient of every slice, and then copies them all into one tensor.
# `sliced_loss` avoids that copy by writing each slice's gradient straight into its place.
# [Chapter 2](02_custom_function.ipynb) explains how to write such an `autograd.Function`.
#
# On a GPU, starting each operation takes a fixed time, so many small chunks are slow. `dice_loss` therefore
# takes much larger chunks there, with up to 512 MiB of temporary tensors. For small logits on a GPU, it can
# add more than `sliced_loss` does.
#
# `torch.compile` is another remedy, because it can merge operations and skip some of their tensors. The
# [benchmarks](../book/benchmarks.md) give the peak and the time of compiled losses on a CPU.
#
# ## The value and the gradient are unchanged
#
# We compare each fix with the formula above, computed by plain autograd in float64. `dice_errors` returns
# the relative error of the value, and the largest error in the gradient divided by its largest entry. We
# use 40 classes, to keep the run short.

# %%
logits40, labels40 = inputs(40)


def errors_of(loss, logits, labels, scale=1):
    value = loss(logits, labels)
    (gradient,) = torch.autograd.grad(scale * value, logits)
    return dice_errors(logits, labels, value, gradient, scale)


errors = {name: errors_of(fix, logits40, labels40) for name, fix in fixes.items()}
chapter.table(
    ["In float32", "Value error", "Gradient error"],
    [[n, f"{e['value']:.0e}", f"{e['gradient']:.0e}"] for n, e in errors.items()],
)

# %% [markdown]
# The posted loss gives a different number, because it sums the classes' Dice scores where our formula
# averages them. So a perfect prediction scores $1 - C$ and not 0, and the gradient is $C$ times larger.
# Apart from $\varepsilon$, the two are related by
#
# $$
# L_\text{posted} = 1 - C \, (1 - L)
# $$

# %%
with torch.no_grad():
    posted_value = posted_loss(logits40, labels40).item()
    rescaled = 1 - 40 * (1 - sliced_loss(logits40, labels40).item())
print(f"posted: {posted_value:.4f}, ours rescaled: {rescaled:.4f}")

# %% cellView="form" jupyter={"source_hidden": true} tags=["remove-input"]
# @title Check the claims above
for name, error in errors.items():
    chapter.check_error(
        f'In float32, the value and gradient of "{name}" match float64',
        max(error.values()),
        1e-5,
    )
chapter.check(
    "The posted loss equals our loss after rescaling",
    abs(posted_value - rescaled) < 1e-4,
    f"they differ by {abs(posted_value - rescaled):.0e}",
)

# %% [markdown]
# ## Float16 needs float32 sums and a scaled loss
#
# The asker worked in float16, which causes two problems. The first is that the largest float16 number is
# 65,504, and a sum over a volume easily passes it. If only $U$ overflows, every Dice score becomes 0, and
# the loss is exactly 1 with no warning. If $I$ overflows too, the loss is NaN. `class_sums` avoids both by
# converting each slice to float32 before the softmax. (On CUDA, PyTorch's mixed precision,
# `torch.autocast`, avoids them too, because it runs the softmax in float32. But then the whole softmax
# output is twice as large as the logits.)


# %%
def half_inputs(n_classes):
    x = torch.randn(1, n_classes, 64, 96, 80, device=device).half()
    y = torch.randint(n_classes, (1, 64, 96, 80), device=device)
    return x.requires_grad_(), y


half = {n: half_inputs(n) for n in (10, 2)}
overflowed = {n: posted_loss(*half[n]).item() for n in half}
for n in half:
    ours = sliced_loss(*half[n]).item()
    print(f"{n:2} classes: posted {overflowed[n]}, sliced_loss {ours:.2f}")

# %% [markdown]
# Both results of the posted loss are wrong: $U$ overflowed with 10 classes, and $I$ did too with 2.
#
# The second problem is that the gradient is tiny. Its formula divides by $U_c$, which is a sum over the
# whole volume, and float16 starts to lose digits below about $6 \times 10^{-5}$. The remedy is *loss
# scaling*: multiply the loss by a large number before backward, and divide the weights' gradients by it
# afterwards. `torch.amp.GradScaler` does this for you, and you need it with any Dice loss in float16
# ([chapter 6](06_making_it_fit.ipynb) has more on half precision).

# %%
in_half = {
    "sliced_loss, not scaled": errors_of(sliced_loss, *half[10]),
    "sliced_loss, scaled": errors_of(sliced_loss, *half[10], 2**16),
    "dice_loss, scaled": errors_of(torchdiet.dice_loss, *half[10], 2**16),
}
chapter.table(
    ["In float16", "Value error", "Gradient error"],
    [[n, f"{e['value']:.0e}", f"{e['gradient']:.0e}"] for n, e in in_half.items()],
)
half_ratio = in_logits(sliced_loss, *half[10])
print(f"sliced_loss adds {half_ratio:.2f} × the float16 logits")

# %% cellView="form" jupyter={"source_hidden": true} tags=["remove-input"]
# @title Check the claims above
chapter.check(
    "In float16, the posted loss is exactly 1 with 10 classes, and NaN with 2",
    overflowed[10] == 1 and overflowed[2] != overflowed[2],
    f"it gave {overflowed[10]} and {overflowed[2]}",
)
for name in ("sliced_loss", "dice_loss"):
    error = in_half[f"{name}, scaled"]
    chapter.check_error(
        f"In float16, the value of `{name}` matches float64", error["value"], 1e-6
    )
    chapter.check_error(
        f"With loss scaling, the gradient of `{name}` matches float64 to float16's precision",
        error["gradient"],
        2**-11 + 1e-5,  # one rounding to float16, after the arithmetic in float32
    )
unscaled = in_half["sliced_loss, not scaled"]["gradient"]
chapter.check(
    "Without loss scaling, the float16 gradient is wrong by more than 1%",
    unscaled > 0.01,
    f"the error is {unscaled:.0%} of its largest entry",
)
chapter.check(
    "In float16 too, `sliced_loss` adds little more than the gradient",
    half_ratio < 1.4,  # a slice's temporary tensors are float32 and int64
    f"{half_ratio:.2f} times the logits",
)

# %% [markdown]
# With scaling, the gradient is as accurate as float16 can store it, which is about three digits.
#
# ## The cost in time depends on the back end
#
# The asker was willing to pay in time, so we time forward and backward together. The percentage beside
# each time is its spread, which shows how much the repeated calls differed ([chapter 0](00_measuring.ipynb)).


# %%
def step(loss):
    return lambda: torch.autograd.grad(loss(logits40, labels40), logits40)


steps = {n: step(loss) for n, loss in ({"as posted": posted_loss} | fixes).items()}
times = torchdiet.compare_times(steps, repeats=3, warmup=1, device=device)
chapter.times({format_shape(logits40.shape): times}, across="Method")

# %% [markdown]
# The fixes compute the softmax twice, which costs time. But they allocate less, and on a CPU a chunk can
# stay in the processor's cache, which saves time. Which effect is larger depends on the device.
#
# A time for the numba back end says nothing about a GPU, where it cannot run. The torch back end is the
# code that a GPU runs, but only a run on a GPU can tell you its speed there. In our
# [CPU benchmarks](../book/benchmarks.md), the torch back end is only about as fast as MONAI.
#
# ## MONAI's and nnU-Net's losses have the same problem
#
# MONAI and nnU-Net are popular libraries for medical images. Many people use their Dice losses together
# with cross-entropy. These losses also take the softmax
# of the whole volume, and cross-entropy saves a log-softmax of its own. `torchdiet.compat` has classes with
# the same names and arguments, so you [switch by changing an import](../book/switching.md).

# %%
pairs = {}
if importlib.util.find_spec("monai"):
    from monai.losses import DiceCELoss

    kinds = DiceCELoss, lean_monai.DiceCELoss
    pairs["MONAI"] = [kind(softmax=True, to_onehot_y=True) for kind in kinds]
if importlib.util.find_spec("nnunetv2"):
    from nnunetv2.training.loss.compound_losses import DC_and_CE_loss
    from nnunetv2.training.loss.dice import MemoryEfficientSoftDiceLoss as Dice

    kinds = DC_and_CE_loss, lean_nnunet.DC_and_CE_loss
    options = {"smooth": 1e-5, "do_bg": False}
    pairs["nnU-Net"] = [kind(options, {}, dice_class=Dice) for kind in kinds]

peers = {}
for name, pair in pairs.items():
    peers[name] = [in_logits(loss, logits40, labels40[:, None]) for loss in pair]
    theirs, ours = peers[name]
    print(f"{name}'s own loss: adds {theirs:.2f} × the logits")
    print(f"  from torchdiet.compat: adds {ours:.2f} ×")
if not pairs:
    print("Install monai or nnunetv2 to run this comparison.")

# %% cellView="form" jupyter={"source_hidden": true} tags=["remove-input"]
# @title Check the claims above
middle = slice(labels.shape[1] // 2, labels.shape[1] // 2 + 4)
few = logits40[:, :, middle].detach().requires_grad_()
for name, (theirs, ours) in peers.items():
    chapter.record(f"{name}'s loss in logits", theirs, "logits")
    chapter.record(f"the replacement for {name}'s loss in logits", ours, "logits")
    chapter.check(
        f"{name}'s own Dice + cross-entropy adds more than four times the logits",
        theirs > 4,
        f"{theirs:.2f} times",
    )
    chapter.check(
        f"Our replacement for {name}'s loss adds the gradient and at most "
        f"{format_bytes(scratch)} more",
        (ours - 1) * logits40.nbytes <= scratch,
        f"{format_bytes((ours - 1) * logits40.nbytes)} more",
    )
    expected, actual = (
        torch.autograd.grad(loss(few, labels40[:, None, middle]), few)
        for loss in pairs[name]
    )
    chapter.check_close(
        f"On four slices, our replacement gives the same gradient as {name}'s loss",
        actual,
        expected,
        1e-5,
    )

# %% [markdown]
# ## `DiceHead` avoids storing the logits too
#
# The logits and their gradient are still there, and both grow with the number of classes. But the logits
# come from the network's last convolution, whose 1×1×1 kernel looks at one voxel at a time. So we can use
# the same idea one layer earlier: compute one chunk's logits from the *features* (that convolution's
# input), add them to the sums, and free them. `DiceHead` is the convolution and the loss in one module.
# Here it starts from 32 features, and `lambda_ce=1.0` adds cross-entropy.


# %%
def separate(conv):
    return lambda x, y: torchdiet.dice_loss(conv(x), y, lambda_ce=1.0)


def fused(conv):
    return torchdiet.DiceHead.from_conv(conv, lambda_ce=1.0)


features, _ = inputs(32)
# On a GPU, the first matrix product allocates memory that stays, so run one first.
torch.autograd.grad(
    fused(nn.Conv3d(32, 2, 1).to(device))(features, labels % 2), features
)

heads = {}
for n in (10, 100):
    conv = nn.Conv3d(32, n, kernel_size=1).to(device)
    heads[n] = [
        measure(head(conv), features, labels % n).added_bytes
        for head in (separate, fused)
    ]
chapter.table(
    ["Classes", "Convolution + dice_loss adds", "DiceHead adds"],
    [[n, *map(format_bytes, peaks)] for n, peaks in heads.items()],
)

# %% cellView="form" jupyter={"source_hidden": true} tags=["remove-input"]
# @title Check the claims above, and predict the peak at 1000 classes
for n, (apart, together) in heads.items():
    chapter.record(f"convolution + dice_loss, {n} classes", apart, "bytes")
    chapter.record(f"DiceHead, {n} classes", together, "bytes")
at_10, at_100 = heads[10][1], heads[100][1]
chapter.check(
    f"`DiceHead` adds the features' gradient and at most {format_bytes(scratch)} more",
    max(at_10, at_100) <= features.nbytes + scratch,
    f"up to {format_bytes(max(at_10, at_100) - features.nbytes)} more",
)
# More classes keep more of a CPU's threads busy, and each has a buffer of its own.
buffers = torch.get_num_threads() * MiB // 2 if device.type == "cpu" else 0
chapter.check(
    "`DiceHead` adds about as much for 100 classes as for 10",
    at_100 <= 1.05 * at_10 + buffers,
    f"{format_bytes(at_100)} for 100, and {format_bytes(at_10)} for 10",
)
conv = conv.double()
few = features[:, :, middle].detach().double().requires_grad_()
expected, actual = (
    torch.autograd.grad(
        head(conv)(few, labels[:, middle] % 100), [few, *conv.parameters()]
    )
    for head in (separate, fused)
)
chapter.check_close(
    "On four slices in float64, `DiceHead` gives the same gradients as a separate convolution",
    actual,
    expected,
    1e-10,
)
wide = nn.Conv3d(32, 1000, kernel_size=1)
apart, together = (
    predict(head(wide), 32, torch.float32).peak_bytes for head in (separate, fused)
)
chapter.say(
    "`DiceHead` adds the gradient of the features and some temporary tensors, so its memory hardly "
    "depends on the number of classes. At the asker's size with 1000 "
    f"classes in float32, fake tensors predict a peak of {format_bytes(apart)} with a separate "
    f"convolution, and {format_bytes(together)} with `DiceHead`."
)

# %% [markdown]
# ## These fixes help little when the network is the larger cost
#
# - **The network's activations remain.** These are the tensors that its layers save for backward, and they
#   often need more memory than the loss. See [chapter 3](03_unet_oom.ipynb).
# - **With two or three classes, the saving is small**, because the logits are small beside the network. On
#   a GPU, the temporary tensors of `DiceHead` can be as large as the features, so with few classes it may
#   need more memory than the logits would.
# - **`DiceHead` gives you no logits.** Its `predict` method returns labels. If another loss needs the
#   logits, use `dice_loss`.
# - **Second derivatives get no saving.** With `dice_loss`, `create_graph=True` raises an error. `torch.func`
#   works, but needs as much memory as plain autograd.
#
# ## Exercises
#
# **1.** The posted loop takes `probas[b, :]` for every sample, and the gradient of each one is as large as
# the whole batch. Does the peak grow with the square of the batch size? Guess first, then try 2 and 8.


# %%
def multiple_at(batch):
    logits_bytes = batch * 10 * 160 * 192 * 160 * 2
    return predict(posted_loss, 10, batch=batch).added_bytes / logits_bytes


batch = 1  # change this line
print(f"batch {batch}: predicted to add {multiple_at(batch):.2f} × the logits")

# %% [markdown]
# <details><summary>Answer</summary>
#
# No. Autograd adds each of these gradients to a running total and then frees it. The running total is a
# fifth tensor, so the loss adds five times the logits for any batch of two or more. Only the time that is
# spent on filling tensors with zeros grows with the square of the batch size.
#
# </details>

# %% cellView="form" jupyter={"source_hidden": true, "outputs_hidden": true} tags=["solution"]
# @title Solution
by_batch = {batch: multiple_at(batch) for batch in (2, 8)}
for batch, multiple in by_batch.items():
    print(f"batch {batch}: predicted to add {multiple:.2f} × the logits")
chapter.check(
    "For batches of 2 and 8, the posted loss is predicted to add five times the logits",
    all(abs(multiple - 5) < 0.05 for multiple in by_batch.values()),
    f"{by_batch[2]:.2f} and {by_batch[8]:.2f} times",
)

# %% [markdown]
# **2.** The Jaccard score, also called intersection over union, is $I_c / (U_c - I_c)$. Turn the function
# below into a Jaccard loss. Do you have to change `SlicedSums.backward`?


# %%
def my_loss(logits, labels):
    intersection, total = SlicedSums.apply(logits, labels)
    score = (2 * intersection + 1e-5) / (total + 1e-5)  # change this line
    return 1 - score.mean()


small = torch.randn(2, 3, 4, 8, 8, requires_grad=True)
small_labels = torch.randint(3, (2, 4, 8, 8))
print(f"loss: {my_loss(small, small_labels).item():.3f}")

# %% [markdown]
# <details><summary>Answer</summary>
#
# No. `SlicedSums` covers only the step from the logits to the sums. Autograd differentiates whatever formula
# you write on those sums, and passes the result to `backward` as `grad_sums`. The library's
# `torchdiet.dice_sums` works in the same way.
#
# </details>


# %% cellView="form" jupyter={"source_hidden": true, "outputs_hidden": true} tags=["solution"]
# @title Solution
def jaccard(intersection, total):
    return 1 - ((intersection + 1e-5) / (total - intersection + 1e-5)).mean()


sliced = jaccard(*SlicedSums.apply(small, small_labels))
plain = jaccard(*class_sums(small.flatten(2, 3), small_labels.flatten(1, 2)))
print(f"slice by slice: {sliced.item():.3f}, all at once: {plain.item():.3f}")
chapter.check_close(
    "A Jaccard loss on `SlicedSums` has the same gradient as plain autograd gives",
    torch.autograd.grad(sliced, small),
    torch.autograd.grad(plain, small),
    1e-5,
)

# %% [markdown]
# **3.** Suppose that nobody labelled the first ten slices. Leave them out of `dice_loss` without copying the
# logits, so that they get no gradient. The [loss recipes](../book/losses.md) have a hint.

# %%
partial = labels40.clone()
partial[:, :10] = 0  # change this line and the next
value = torchdiet.dice_loss(logits40, partial)
(gradient,) = torch.autograd.grad(value, logits40)
print("the first ten slices get a gradient:", gradient[:, :, :10].any().item())

# %% [markdown]
# <details><summary>Answer</summary>
#
# Give those voxels a label that no class uses, such as 255, and pass it as `ignore_index`. They then add
# nothing to the sums, so their gradient is zero. Labelling them 0, as the cell above does, would teach the
# network that they are background.
#
# </details>

# %% cellView="form" jupyter={"source_hidden": true, "outputs_hidden": true} tags=["solution"]
# @title Solution
partial = labels40.clone()
partial[:, :10] = 255
value = torchdiet.dice_loss(logits40, partial, ignore_index=255)
(gradient,) = torch.autograd.grad(value, logits40)
print("the first ten slices get a gradient:", gradient[:, :, :10].any().item())
chapter.check("Ignored voxels get no gradient", not gradient[:, :, :10].any())

# %% [markdown]
# ## Further reading
#
# - The thread:
#   [*Multi-class dice loss memory greedy*](https://discuss.pytorch.org/search?q=Multi-class%20dice%20loss%20memory%20greedy).
# - PyTorch's documentation of [checkpointing](https://docs.pytorch.org/docs/stable/checkpoint.html) and
#   [loss scaling](https://docs.pytorch.org/docs/stable/amp.html#gradient-scaling).
# - [V-Net](https://arxiv.org/abs/1606.04797), the paper that made a Dice loss popular for 3D segmentation.
# - Computing a loss without its large intermediate tensors is not a new idea.
#   [Cut Cross-Entropy](https://arxiv.org/abs/2411.09009),
#   [Liger-Kernel](https://github.com/linkedin/Liger-Kernel) and PyTorch's `F.linear_cross_entropy` do it for
#   language models, and [diceloss_cpp](https://github.com/nslay/diceloss_cpp) does it for Dice in C++.
# - Our guides: [loss recipes](../book/losses.md), [switching from MONAI or nnU-Net](../book/switching.md)
#   and the [benchmarks](../book/benchmarks.md).

# %% cellView="form" jupyter={"source_hidden": true} tags=["remove-input"]
# @title List the checked claims
chapter.finish()
