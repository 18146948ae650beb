"""`python -m benchmarks [SUITE ...]`."""

import argparse
import importlib.metadata
import importlib.util

import torch

from benchmarks import (
    chunks,
    coefficient,
    dice,
    editing,
    estimating,
    head,
    leaks,
    picture,
    predicting,
    report,
    slabs,
    whole_scans,
    zoo,
)
from torchdiet.lab.record import stamp

PEERS = ["monai", "nnunetv2"]
SUITES = {
    "dice-speed": (dice.speed, PEERS),
    "dice-peers": (dice.against_peers, [*PEERS, "segmentation-models-pytorch"]),
    "dice-memory": (dice.memory, PEERS),
    "dice-forms": (dice.forms, []),
    "dice-small": (dice.small, ["monai"]),
    "dice-gpu-chunks": (chunks.cost, []),
    "head-memory": (head.memory, []),
    "head-speed": (head.speed, []),
    "coefficient": (coefficient.speed, []),
    "edit": (editing.speed, []),
    "edit-once": (editing.speed_of_one_step, []),
    "estimate": (estimating.accuracy, []),
    "slabs-speed": (slabs.speed, []),
    "slabs-networks": (slabs.networks, ["monai", "dynamic-network-architectures"]),
    "slabs-zoo": (zoo.gains, ["monai", "dynamic-network-architectures"]),
    "slabs-zoo-steps": (zoo.real_steps, ["monai", "dynamic-network-architectures"]),
    "slabs-full-size": (slabs.full_size, []),
    "slabs-brain": (whole_scans.brain, []),
    "slabs-nnunet": (whole_scans.nnunet_plans, ["dynamic-network-architectures"]),
    "predict-labels": (predicting.labels, ["nnunetv2"]),
    "predict-windows": (predicting.windows, ["monai"]),
    "predict-full-size": (predicting.full_size, []),
    "leaks": (leaks.overhead, []),
}


def main() -> None:
    """Run suites, saving each as it finishes."""
    parser = argparse.ArgumentParser("python -m benchmarks")
    parser.add_argument("suites", nargs="*", help=f"any of {', '.join(SUITES)} (default: all)")
    names = parser.parse_args().suites or list(SUITES)
    if unknown := set(names) - SUITES.keys():
        parser.error(f"unknown suite {min(unknown)!r}; choose from {', '.join(SUITES)}")
    for name in names:
        measure, peers = SUITES[name]
        if measure is predicting.labels and not importlib.util.find_spec("batchgenerators"):
            print(f"{name}: skipped, as it needs the environment that .ci/integrations makes.")
            continue
        print(f"{name}: {measure.__doc__}", flush=True)
        suite = stamp(torch.device("cpu"))
        suite["versions"] |= {peer: importlib.metadata.version(peer) for peer in peers}
        suite |= {"is_predicted": True} if measure in (zoo.gains, whole_scans.nnunet_plans) else {}
        report.save(name, suite | {"rows": measure()})
        if name == "slabs-speed":
            picture.draw(report.load()["suites"][name])
    print("The tables are in book/benchmarks.md.")


if __name__ == "__main__":
    main()
