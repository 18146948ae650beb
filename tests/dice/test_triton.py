"""What only the Triton back end has to get right. Its values are tested with the others'."""

import json
import os
import re
import subprocess
import sys
import warnings
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from support import relative_error, value_and_gradient
from torchdiet import DiceHead, dice_loss, estimate
from torchdiet.dice.kernels.dispatch import check_backend, choose
from torchdiet.dice.kernels.numba_.backend import NumbaBackend
from torchdiet.dice.kernels.torch_.backend import TorchBackend
from torchdiet.dice.kernels.triton_ import backend as triton_backend
from torchdiet.dice.task import Task, new_sums

launch = pytest.importorskip("torchdiet.dice.kernels.triton_.launch", exc_type=ModuleNotFoundError)


@pytest.fixture
def card(device):
    """A device that Triton runs on: CUDA, or the CPU under the interpreter."""
    if device.type == "cpu" and not launch.INTERPRETED:
        pytest.skip("Triton compiles for the card here")
    return device


def step(logits, labels, backend, **options):
    return value_and_gradient(
        dice_loss, logits, labels, scale=2.0**10, lambda_ce=1.0, backend=backend, **options
    )


@pytest.mark.parametrize(
    ("classes", "voxels", "dtype", "channels_last"),
    [
        (2, 2064, torch.float16, False),
        (14, 528, torch.float32, False),
        (14, 77, torch.bfloat16, True),
        (117, 80, torch.bfloat16, False),
        (117, 13, torch.float32, True),
        (2000, 16, torch.float16, False),
        (2000, 7, torch.float32, False),
        (2048, 5, torch.float32, True),
    ],
)
def test_each_kind_of_tile_as_a_card_gets_it(card, classes, voxels, dtype, channels_last):
    """These are too small for the interpreter to widen the tile, and mostly end in a ragged one."""
    logits = torch.randn(2, classes, voxels, device=card).to(dtype)
    logits = logits.mT.contiguous().mT if channels_last else logits
    labels = torch.randint(-1, classes, (2, voxels), device=card)
    value, gradient = step(logits, labels, "triton", ignore_index=-1)
    expected = step(logits.double(), labels, "torch", ignore_index=-1)
    assert relative_error(value, expected[0]) < 1e-5
    assert relative_error(gradient, expected[1]) <= max(1e-5, torch.finfo(dtype).eps / 2)
    assert gradient.stride() == logits.stride()


def spread_out(values, strides):
    """A copy with these strides. The gaps are never touched, so on a CPU they take no memory."""
    return torch.empty_strided(
        values.shape, strides, dtype=values.dtype, device=values.device
    ).copy_(values)


@pytest.mark.large
@pytest.mark.parametrize(
    "strides",
    [(2**30 + 16, 3, 1), (3, 2**30 + 16, 1), (3, 1, 2**30 + 16)],
    ids=["samples", "classes", "voxels"],
)
def test_offsets_beyond_32_bits(card, strides):
    """Each stride fits in 32 bits, and twice it does not."""
    logits, labels = torch.randn(3, 3, 3, device=card).half(), torch.randint(3, (3, 3), device=card)
    task = Task(labels, None, None, "softmax", None, True, False, False)
    sums, expected_sums, expected = new_sums(logits, 3), new_sums(logits, 3), logits.clone()
    grad_sums = torch.randn_like(sums)
    reference = choose("torch", [logits], task)
    reference.forward(logits, task, expected_sums)
    reference.backward(logits, task, grad_sums, expected)

    far = spread_out(logits, strides)
    launch.forward(far, task, sums)
    launch.backward(far, task, grad_sums, far)
    assert relative_error(sums, expected_sums) < 1e-5
    assert relative_error(far, expected) < 2e-3


def test_nothing_beside_the_gradient_is_written(card):
    logits, labels = torch.randn(2, 5, 37, device=card), torch.randint(5, (2, 37), device=card)
    surroundings = torch.full((3, 9, 300), 7.0, device=card)
    task = Task(labels, None, None, "softmax", None, False, False, False)
    launch.backward(logits, task, new_sums(logits, 5), surroundings[:2, 1:6, 3:40])
    assert (surroundings != 7).sum() == logits.numel()


@pytest.mark.large
def test_every_run_gives_the_same_bits(card):
    voxels = 3000 if launch.INTERPRETED else 2**22
    logits = torch.randn(2, 14, voxels, device=card)
    labels = torch.randint(14, (2, voxels), device=card)
    first, second = (step(logits, labels, "triton") for _ in range(2))
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    assert max(map(relative_error, first, step(logits, labels, "torch"))) < 1e-5


def test_the_head_hands_its_tiles_to_the_kernels(card, monkeypatch):
    calls = []
    run = launch._run
    monkeypatch.setattr(launch, "_run", lambda *args: calls.append(args[0]) or run(*args))
    head = DiceHead(4, 3, spatial_dims=1, backend="triton").to(card)
    features, labels = torch.randn(1, 4, 16, device=card), torch.randint(3, (1, 16), device=card)
    head(features, labels).backward()
    assert calls == [launch.kernels.forward, launch.kernels.backward]
    assert estimate(head, features, labels).peak_bytes > 0
    assert len(calls) == 2  # fake tensors launch nothing


def test_too_many_classes_for_a_tile_go_to_the_torch_back_end(card):
    logits, labels = torch.randn(1, 2049, 3, device=card), torch.randint(2049, (1, 3), device=card)
    torch.testing.assert_close(step(logits, labels, "triton"), step(logits, labels, "torch"))


def auto_chooses(logits):
    task = Task(torch.zeros(1, 8), None, None, "sigmoid", None, False, False, False)
    return type(choose("auto", [logits], task))


@pytest.mark.parametrize(
    ("switch", "capability", "chosen"),
    [
        ("torch", (9, 0), TorchBackend),
        ("triton", (7, 5), triton_backend.TritonBackend),
        ("triton", (6, 1), TorchBackend),
    ],
)
def test_one_switch_decides_what_auto_means_on_cuda(monkeypatch, switch, capability, chosen):
    monkeypatch.setattr(triton_backend, "AUTO_ON_CUDA", switch)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    on_cuda = SimpleNamespace(shape=(1, 3, 8), ndim=3, is_cuda=True, is_cpu=False, device="cuda:0")
    assert auto_chooses(on_cuda) is chosen
    assert auto_chooses(torch.zeros(1, 3, 8)) is NumbaBackend


def test_misuse_is_explained(monkeypatch):
    logits, labels = torch.zeros(1, 3, 8), torch.zeros(1, 8)
    monkeypatch.setattr(launch, "INTERPRETED", False)
    with pytest.raises(ValueError, match=r"needs CUDA tensors, not cpu.*TRITON_INTERPRET=1"):
        dice_loss(logits, labels, backend="triton")
    monkeypatch.setitem(sys.modules, launch.__name__, None)
    with pytest.raises(ImportError, match="needs Triton"):
        dice_loss(logits, labels, backend="triton")


def test_rocm_is_refused(monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "7.0")
    with pytest.raises(ValueError, match=r"built for ROCm 7\.0; use backend='auto'"):
        check_backend("triton", torch.device("cuda"))
    monkeypatch.setattr(triton_backend, "AUTO_ON_CUDA", "triton")
    on_cuda = SimpleNamespace(shape=(1, 3, 8), ndim=3, is_cuda=True, is_cpu=False)
    assert auto_chooses(on_cuda) is TorchBackend


def compiled_reports():
    command = [sys.executable, Path(__file__).with_name("compile_kernels.py"), "--allow-spills"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stdout + done.stderr
    return [json.loads(line) for line in done.stdout.splitlines()]


def tuning_faults(report):
    """Where a compiler's choices would make a kernel slower, though no less right."""
    wanted = {"spilled": 0}
    if report["form"].startswith("117 float32 contiguous"):  # 16 bytes for each thread at once
        wanted |= {"wide loads": True, "wide stores": report["kernel"] == "backward"}
    faults = [name for name, value in wanted.items() if report[name] != value]
    faults += ["shared"] * (report["shared"] > 48 * 1024)
    where = f"{report['kernel']} for sm_{report['card']}, {report['form']}"
    return [f"{where}: {name} is {report[name]}" for name in faults]


def judge_tuning(faults, version):
    """Fail on the Triton that the Makefile pins, or on request. On any other, only warn."""
    makefile = (Path(__file__).parents[2] / "Makefile").read_text()
    pinned = re.search(r"triton==([\d.]+)", makefile)[1]
    if version == pinned or os.environ.get("TORCHDIET_STRICT_TUNING") == "1":
        assert not faults
    elif faults:
        warnings.warn(f"Triton {version} tunes less well than {pinned}: {faults}", stacklevel=2)


def test_the_kernels_compile_for_three_generations_and_are_well_tuned():
    reports = compiled_reports()
    compiled = {(report["card"], report["kernel"]) for report in reports}
    assert compiled == {(sm, kernel) for sm in (75, 80, 90) for kernel in ("forward", "backward")}
    for report in reports:
        assert not report["atomics"]  # or two runs could differ
        assert report["shared"] <= 64 * 1024  # or a T4 could not launch it
    faults = [fault for report in reports for fault in tuning_faults(report)]
    judge_tuning(faults, launch.kernels.triton.__version__)


def test_an_unseen_triton_may_tune_badly_unless_asked_not_to(monkeypatch):
    report = {"form": "3 float16 odd", "card": 90, "kernel": "forward", "spilled": 8, "shared": 0}
    monkeypatch.delenv("TORCHDIET_STRICT_TUNING", raising=False)
    with pytest.warns(UserWarning, match="sm_90, 3 float16 odd: spilled is 8"):
        judge_tuning(tuning_faults(report), "99.0.0")
    monkeypatch.setenv("TORCHDIET_STRICT_TUNING", "1")
    with pytest.raises(AssertionError, match="spilled is 8"):
        judge_tuning(tuning_faults(report), "99.0.0")
