"""The parts of `make gpu-check` that need no card."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from benchmarks import gpu, report

ROOT = Path(__file__).parents[1]


def test_it_fails_clearly_without_a_card(tmp_path):
    done = subprocess.run(
        ["make", "gpu-check", f"PYTHON={sys.executable}", f"VENV={tmp_path / 'venv'}", "OPTIONS="],
        cwd=ROOT,
        env=os.environ | {"CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
    )
    assert done.returncode != 0
    assert "gpu-check failed: it needs a CUDA device" in done.stderr
    assert "Traceback" not in done.stderr
    assert not list(tmp_path.iterdir())


def test_the_page_shows_the_results_from_a_card_or_says_that_there_are_none():
    page = report.PAGE.read_text()
    assert report.render_card(page, report.load(report.CARD_RESULTS)) == page
    assert ("interpreter and compiler only" in page) != report.CARD_RESULTS.exists()


def run_out_of_memory():
    raise torch.OutOfMemoryError


def test_a_race_reaches_the_file_and_the_page(tmp_path, monkeypatch):
    bench, case = gpu.Bench(torch.device("cpu"), True), gpu.Case((1, 2, 3), torch.float32)
    steps = {"lean": lambda: (torch.ones(256),), "greedy": run_out_of_memory}
    rows = bench._race(case, steps, floor=1.0)
    stamp = {"device": "cuda:0", "device_name": "A GPU", "date": "2026-01-01", "versions": {}}

    (tmp_path / "page.md").write_text(report.PAGE.read_text())
    monkeypatch.setattr(report, "PAGE", tmp_path / "page.md")
    monkeypatch.setattr(report, "CARD_RESULTS", tmp_path / "gpu.json")
    report.save_card({"gpu-dice": stamp | {"rows": rows}})
    page = report.PAGE.read_text()
    assert report.load(report.CARD_RESULTS)["suites"]["gpu-dice"]["rows"] == rows
    assert "× | 1 KiB |\n| 1×2×3, float32 | greedy | out of memory |" in page
    assert "interpreter and compiler only" not in page
    assert report.render(page, report.load()) == page


def test_a_contender_with_another_answer_is_refused():
    bench, case = gpu.Bench(torch.device("cpu"), True), gpu.Case((1, 2, 3), torch.float32)
    steps = {"right": lambda: (torch.ones(2),), "wrong": lambda: (torch.zeros(2),)}
    with pytest.raises(AssertionError, match="wrong disagrees at 1×2×3"):
        bench._race(case, steps, None)
