"""`slabwise` with the loss inside it, on whole scans with over a hundred classes."""

import copy
from collections.abc import Callable

import torch
from dynamic_network_architectures.architectures import unet
from torch import nn

from benchmarks.networks import nnunet
from benchmarks.processes import in_fresh_process, map_large_blocks
from benchmarks.report import Row, cell
from torchdiet import (
    DeepSupervision,
    DiceHead,
    DiceLoss,
    UNet3d,
    compare_times,
    estimate,
    slabwise,
    track_memory,
)
from torchdiet.compat.nnunet import DC_and_CE_loss
from torchdiet.display.units import format_shape
from torchdiet.lab import load_subject
from torchdiet.measure.timing import Timing

N_CLASSES = 118
_STAGES = [32, 64, 128, 256, 320, 320]
# A maker of the network, the input's shape, and the budget.
NNUNET_CASES: dict[str, tuple[Callable[[], nn.Module], tuple[int, ...], str]] = {
    "ResEnc": (
        lambda: nnunet(unet.ResidualEncoderUNet, _STAGES, [1, 3, 4, 6, 6, 6], 1, N_CLASSES),
        (2, 1, 192, 192, 192),
        "7GiB",
    ),
    "PlainConvUNet": (
        lambda: nnunet(unet.PlainConvUNet, _STAGES, 2, 2, N_CLASSES),
        (1, 1, 512, 512, 608),
        "22GiB",
    ),
}


def nnunet_loss() -> nn.Module:
    """The drop-in for nnU-Net's loss, over all of the outputs."""
    return DeepSupervision(DC_and_CE_loss({"smooth": 1e-5, "do_bg": False}, {}))


def nnunet_plans() -> list[Row]:
    """The predicted peaks of nnU-Net's networks at sizes that no common GPU can take."""
    rows = []
    for name, (make, shape, budget) in NNUNET_CASES.items():
        net, x = make(), torch.empty(shape, device="meta")
        target, loss = x.to(torch.int16), nnunet_loss()
        plain = estimate(net, x, target=target, loss=loss, autocast=torch.bfloat16)
        with torch.autocast("cpu", torch.bfloat16):
            plan = slabwise(net, loss=loss, budget=budget).plan(x, target=target)
        row = {
            "Network": name,
            "Input": format_shape(shape),
            "Plain, with our loss": cell(plain.peak_bytes, "bytes"),
            "In slabs": cell(plan.peak_bytes, "bytes"),
            "Work": cell(plan.work, "ratio"),
        }
        rows.append(row)
    return rows


def _brain_steps() -> tuple[dict[str, Callable[[], None]], int]:
    """A step of each method, and the bytes of the data, the parameters and their gradients."""
    subject = load_subject()
    x, labels = subject.channels[None], subject.labels[None].long()
    net, loss = UNet3d(1, subject.n_classes, 16), DiceLoss(lambda_ce=1.0)
    fast = copy.deepcopy(net).to(memory_format=torch.channels_last_3d)
    body, head = slabwise(net.body), DiceHead.from_conv(net.head, lambda_ce=1.0)
    default, tight = (slabwise(net, loss=loss, budget=budget) for budget in (None, "1.25GiB"))
    losses = {
        "Plain, channels-last, with dice_loss": lambda: loss(fast(x), labels),
        "slabwise on the body, and DiceHead": lambda: head(body(x), labels),
        "slabwise with the loss": lambda: default(x, target=labels),
        "The same, with a budget of 1.25 GiB": lambda: tight(x, target=labels),
    }
    steps = {name: lambda call=call: call().backward() for name, call in losses.items()}
    return steps, sum(tensor.nbytes for tensor in (x, labels, *2 * [*net.parameters()]))


def _brain_times() -> dict[str, Timing]:
    steps, _ = _brain_steps()
    return dict(compare_times(steps, repeats=3, warmup=1, device="cpu"))


def _brain_peaks() -> dict[str, int]:
    map_large_blocks()
    steps, resident = _brain_steps()
    peaks = {}
    for name, step in steps.items():
        with track_memory("cpu") as run:
            step()
        peaks[name] = run.added_bytes + resident
    return peaks


def brain() -> list[Row]:
    """Real steps of `UNet3d` at width 16 on the example brain."""
    times, peaks = in_fresh_process(_brain_times, warm=True), in_fresh_process(_brain_peaks)
    return [
        {
            "Method": name,
            "Peak": cell(peaks[name], "bytes"),
            "Time": cell(timing.median, "seconds", timing.spread),
        }
        for name, timing in times.items()
    ]
