"""Compile the Triton kernels for cards that this machine need not have, and report on the code.

    python tests/dice/compile_kernels.py          # the few forms that the tests compile
    python tests/dice/compile_kernels.py --all    # a wide sweep, after a change to a kernel or tile

It goes through the real launcher, so each kernel is specialised as it would be on a card. It
exits with 1 if any spills a register, unless given --allow-spills.
"""

import argparse
import itertools
import json
import os
import re
import subprocess
import sys
import tempfile
from types import SimpleNamespace
from unittest import mock

os.environ["TRITON_INTERPRET"] = "0"

import torch
import triton
from triton.backends.compiler import GPUTarget

from torchdiet.dice.kernels.triton_ import kernels, launch
from torchdiet.dice.targets import checked
from torchdiet.dice.task import Task, new_sums

CARDS = [75, 80, 90]
# A form is classes, type, layout and options.
FEW = [
    "117 float32 contiguous ignore",
    "2000 bfloat16 channels-last mask",
    "3 float16 odd sigmoid regions weights",
    "3 bfloat16 contiguous sigmoid regions weights",
    "14 float32 contiguous focal",
]
LAYOUTS = ["contiguous", "channels-last", "odd"]
HEAVIEST = "soft class-weights ignore squares distance"
MANY = [
    *map(
        " ".join,
        itertools.product(
            ["2", "14", "40", "117", "500", "2000"],
            ["float32", "float16"],
            LAYOUTS,
            ["ignore"],
        ),
    ),
    *map(
        " ".join,
        itertools.product(
            ["3", "117", "2000"],
            ["bfloat16"],
            LAYOUTS,
            ["mask squares distance", "sigmoid regions weights", "soft distance", HEAVIEST],
        ),
    ),
    *map(
        " ".join,
        itertools.product(
            ["3", "14", "117", "2000"],
            ["float16"],
            LAYOUTS,
            ["focal", "sigmoid soft squares focal"],
        ),
    ),
    *(
        f"1 float16 {layout} sigmoid soft ignore weights distance"
        for layout in ("contiguous", "odd")
    ),
    *(f"{classes} float64 {layout} ignore" for classes in (3, 117, 2000) for layout in LAYOUTS),
]


def problem(form):
    """Logits and a task of this form. Their memory is never touched."""
    classes, dtype, layout, *options = form.split()
    n_classes, n_voxels = int(classes), 1024 + (layout == "odd")
    logits = torch.empty(2, n_classes, n_voxels, dtype=getattr(torch, dtype))
    logits = torch.empty_like(logits.mT.contiguous()).mT if layout == "channels-last" else logits
    labels = torch.empty(2, n_voxels, dtype=torch.long)
    masks = {"mask": labels.bool(), "weights": labels.float(), "class-weights": logits.float()}
    task = Task(
        torch.empty(logits.shape) if "soft" in options else labels,
        activation="sigmoid" if "sigmoid" in options else "softmax",
        regions=None,
        mask=next((masks[name] for name in options if name in masks), None),
        ignore_index=255 if "ignore" in options else None,
        cross_entropy="focal" not in options,
        squares="squares" in options,
        distance="distance" in options,
        focal_gamma=2.0 if "focal" in options else None,
        focal_alpha=0.25,
    )
    regions = list(range(n_classes)) if "regions" in options else None
    return logits, checked(task, regions, logits.shape, logits.device)


def compile_for(card, logits, task):
    """The compiled forward and backward kernels, by name."""
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_target=lambda: GPUTarget("cuda", card, 32),
            get_current_device=lambda: card,  # Triton keeps a target for each device
            get_current_stream=lambda _: 0,
        )
    )
    compiled = {}

    def only_compiling(name):
        run = getattr(kernels, name).run

        def compile_it(*args, warmup, **options):
            compiled[name] = run(*args, warmup=True, **options)

        return mock.patch.object(getattr(kernels, name), "run", compile_it)

    sums = new_sums(logits, logits.shape[1])
    with only_compiling("forward"), only_compiling("backward"):
        launch.forward(logits, task, sums)
        launch.backward(logits, task, sums, torch.empty_like(logits))
    return compiled


def inspect(kernel):
    """Registers, spilled bytes, and the widest load, store and any atomic in the machine code."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        usage = subprocess.check_output(
            [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True
        )
    used = {name: int(n) for name, n in re.findall(r"(REG|STACK|LOCAL):(\d+)", usage)}
    ptx = kernel.asm["ptx"]
    return {
        "registers": used["REG"],
        "spilled": used["STACK"] + used["LOCAL"],
        "shared": kernel.metadata.shared,
        "wide loads": bool(re.search(r"ld\.global\.v4\.b32", ptx)),
        "wide stores": bool(re.search(r"st\.global\.v4\.b32", ptx)),
        "atomics": bool(re.search(r"\b(atom|red)\.global", ptx)),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("forms", nargs="*", default=FEW, help=f'such as "{FEW[0]}"')
    parser.add_argument("--all", action="store_true")
    parser.add_argument("--allow-spills", action="store_true")
    parser.add_argument("--card", type=int, action="append", help=f"default: {CARDS}")
    options = parser.parse_args()
    spilled = False
    for form, card in itertools.product(
        MANY if options.all else options.forms, options.card or CARDS
    ):
        for name, kernel in compile_for(card, *problem(form)).items():
            report = {"form": form, "card": card, "kernel": name} | inspect(kernel)
            spilled |= report["spilled"] > 0
            print(json.dumps(report), flush=True)
    return int(spilled and not options.allow_spills)


if __name__ == "__main__":
    sys.exit(main())
