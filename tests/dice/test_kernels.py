import errno
import math
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import get_args
from unittest import mock

import numba
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import torchdiet
from support import run_python
from torchdiet import dice_loss
from torchdiet.dice.kernels import dispatch
from torchdiet.dice.kernels.numba_ import compiling
from torchdiet.dice.kernels.numba_.exp_log import LOWEST_NORMAL, exp, log
from torchdiet.dice.kernels.numba_.halves import get, put
from torchdiet.dice.kernels.numba_.vectors import LANES, load, store
from torchdiet.dice.task import Task
from torchdiet.dice.tiling import boxes, even_limit, split_voxels

HALVES = [(torch.float16, torch.int16), (torch.bfloat16, torch.uint16)]


@numba.njit
def convert(source, destination):
    for i in range(len(source)):
        put(destination, i, get(source, i))


def of_vectors(function, values):
    @numba.njit
    def apply(row):
        for t in range(0, row.shape[1], LANES):
            store(row, 0, t, function(load(row, 0, t)))

    row = np.pad(values, (0, -len(values) % LANES), mode="edge")[None]
    apply(row)
    return row[0, : len(values)]


@numba.njit
def whole_exp(x):
    return exp(x, LOWEST_NORMAL)


def test_the_polynomial_exp_is_as_accurate_as_it_says():
    x = -np.concatenate([np.linspace(0, 100, 200_001), [np.inf, 3e38]]).astype(np.float32)
    assert np.abs(of_vectors(whole_exp, x) - np.exp(x.astype(np.float64))).max() < 2e-7
    assert math.isnan(of_vectors(whole_exp, np.array([np.nan], np.float32))[0])


def test_the_polynomial_log_is_as_accurate_as_it_says():
    x = np.geomspace(1e-6, 1, 100_001, dtype=np.float32)
    actual = of_vectors(log, x)
    np.testing.assert_allclose(actual, np.log(x.astype(np.float64)), rtol=2e-7)
    np.testing.assert_allclose(of_vectors(log, 1 + x), np.log(1 + x, dtype=np.float64), rtol=3e-7)


@pytest.mark.parametrize(("half", "bits"), HALVES)
def test_every_16_bit_float_loads_exactly(half, bits):
    every = torch.arange(2**16).to(bits)
    widened = torch.empty(2**16)
    convert(every.numpy(), widened.numpy())
    torch.testing.assert_close(widened, every.view(half).float(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(("half", "bits"), HALVES)
def test_stores_round_as_torch_does(half, bits):
    every = torch.arange(2**16).to(bits).view(half).float()
    ties = (every[:-1] + every[1:]) / 2
    noise = torch.randint(-(2**31), 2**31, (10**6,), dtype=torch.int32).view(torch.float32)
    values = torch.cat([every, ties, noise, torch.tensor([65519.9, 65520.0])])
    stored = torch.empty(len(values), dtype=bits)
    convert(values.numpy(), stored.numpy())
    torch.testing.assert_close(stored.view(half), values.to(half), rtol=0, atol=0, equal_nan=True)


@given(st.lists(st.integers(1, 6), min_size=1, max_size=4), st.integers(1, 200))
def test_boxes_cover_each_element_once(shape, limit):
    visits = torch.zeros(shape)
    for box in boxes(shape, limit):
        assert visits[box].numel() <= limit
        visits[box] += 1
    assert (visits == 1).all()


@given(st.lists(st.integers(1, 6), min_size=2, max_size=4), st.integers(1, 200))
def test_splitting_gives_the_same_parts_as_the_boxes(shape, limit):
    tensor = torch.randn(shape[0], 3, *shape[1:])
    parts = split_voxels([tensor, None, tensor[:, :1]], limit)
    expected = list(boxes(shape, even_limit(shape, limit)))
    assert len(expected) == len(list(boxes(shape, limit)))
    for box, (samples, (whole, absent, first)) in zip(expected, parts, strict=True):
        assert (samples, absent) == (box[0], None)
        assert torch.equal(whole, tensor[box[0], :, *box[1:]])
        assert torch.equal(first, whole[:, :1])


def step(logits, target):
    logits = logits.detach().requires_grad_()
    loss = dice_loss(logits, target, lambda_ce=1.0, backend="numba")
    return loss, *torch.autograd.grad(loss, logits)


def test_the_result_is_the_same_on_any_number_of_threads_and_callers():
    logits, target = torch.randn(2, 8, 300_000), torch.randint(8, (2, 300_000))
    expected = step(logits, target)
    with ThreadPoolExecutor(4) as callers:
        results = list(callers.map(step, [logits] * 4, [target] * 4))
    before = torch.get_num_threads()
    try:
        for threads in (1, 3):
            torch.set_num_threads(threads)
            results.append(step(logits, target))
    finally:
        torch.set_num_threads(before)
    torch.testing.assert_close(results, [expected] * 6, rtol=0, atol=0)


def test_it_works_in_data_loader_workers_after_the_parent_has_used_it():
    output = run_python("""
        import multiprocessing, torch, torchdiet
        logits, target = torch.randn(1, 8, 300_000), torch.randint(8, (1, 300_000))
        expected = torchdiet.dice_loss(logits, target).item()
        loader = torch.utils.data.DataLoader(
            range(2), num_workers=2, multiprocessing_context="fork", timeout=60,
            collate_fn=lambda _: torchdiet.dice_loss(logits, target).item(),
        )
        print(list(loader) == [expected] * 2)
    """)
    assert output == "True"


def test_it_works_in_a_thread_that_outlives_the_main_one():
    output = run_python("""
        import threading, torch, torchdiet
        logits, target = torch.zeros(1, 8, 300_000), torch.arange(300_000)[None] % 8
        torchdiet.dice_loss(logits, target)
        def later():
            threading.main_thread().join()
            print(round(torchdiet.dice_loss(logits, target).item(), 3))
        threading.Thread(target=later).start()
    """)
    assert output == "0.875"


def test_auto_falls_back_to_torch_when_numba_cannot_load():
    output = run_python("""
        import sys, warnings, torch, torchdiet
        sys.modules["numba"] = None
        with warnings.catch_warnings(record=True) as caught:
            loss = torchdiet.dice_loss(torch.zeros(1, 2, 4), torch.tensor([[0, 0, 1, 1]]))
        print(round(loss.item(), 3), caught[0].message)
    """)
    assert output.startswith("0.5 numba did not load")


def test_labels_changed_behind_autograds_back_cannot_crash_the_kernel():
    logits, target = torch.randn(1, 3, 1000, requires_grad=True), torch.zeros(1, 1000).long()
    loss = dice_loss(logits, target, backend="numba")
    target.numpy()[:] = 2**30
    loss.backward()
    assert logits.grad.isfinite().all()


@pytest.mark.parametrize("backend", ["torch", "numba"])
def test_the_operator_is_registered_correctly(backend):
    logits, target = torch.randn(2, 3, 4, 5, requires_grad=True), torch.randint(3, (2, 4, 5))
    task = Task(target, None, None, "softmax", None, True, True, True, 2.0, 0.25)
    layer = torch.randn(3, 3, requires_grad=True), torch.randn(3, requires_grad=True)
    for name, inputs in [("dice_sums", [logits]), ("head_sums", [logits, *layer])]:
        operator = getattr(torch.ops.torchdiet, name).default
        report = torch.library.opcheck(operator, (*inputs, *task, True, backend))
        assert set(report.values()) == {"SUCCESS"}


@pytest.mark.parametrize("damage", ["empty index", "cut index", "empty code", "full disk"])
def test_a_damaged_cache_only_costs_a_compilation(tmp_path, monkeypatch, damage):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))

    def times_loaded():
        def double(x):
            return 2 * x

        compiled = compiling.kernel(double)
        assert compiled(4) == 8
        return sum(compiled.stats.cache_hits.values())

    assert [times_loaded(), times_loaded()] == [0, 1]
    (path,) = tmp_path.rglob("*.nbc" if damage == "empty code" else "*.nbi")
    path.write_bytes(path.read_bytes()[: 40 if damage == "cut index" else 0])
    if damage == "full disk":
        with mock.patch("os.replace", side_effect=OSError(errno.ENOSPC, "no space")):
            assert times_loaded() == 0
    assert [times_loaded(), times_loaded()] == [0, 1]


def test_the_cache_of_an_older_version_is_not_used(tmp_path):
    """The update is to a function that the kernel inlines, so numba alone would not notice it."""
    package = tmp_path / "torchdiet"
    shutil.copytree(Path(torchdiet.__file__).parent, package, ignore=lambda *_: ["__pycache__"])
    folder = package / "dice" / "kernels" / "numba_"
    (folder / "small_kernel.py").write_text(
        "from .compiling import kernel\nfrom .halves import get\n"
        "@kernel\ndef first(array):\n    return get(array, 0)\n"
    )

    def result_and_cache_hits():
        return run_python(f"""
            import os, sys
            os.environ["NUMBA_CACHE_DIR"] = {str(tmp_path / "cache")!r}
            sys.path.insert(0, {str(tmp_path)!r})
            from torchdiet.dice.kernels.numba_.small_kernel import first
            from numpy import uint16, array
            print(first(array([0x3F80], uint16)), sum(first.stats.cache_hits.values()))
        """)

    assert [result_and_cache_hits(), result_and_cache_hits()] == ["1.0 0", "1.0 1"]
    inlined = folder / "halves.py"
    inlined.write_bytes(
        inlined.read_bytes().replace(b"widen(array[index])", b"-widen(array[index])")
    )
    assert result_and_cache_hits() == "-1.0 0"


def test_the_names_in_the_signatures_are_those_of_the_back_ends():
    assert get_args(dispatch.BackendName) == ("auto", *dispatch.BACKENDS)
