"""The results files, and the tables that the benchmarks page makes from them."""

import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

from torchdiet.display.tables import Table
from torchdiet.display.units import format_amount, format_number

Row = dict[str, Any]  # for each column, a text or a `cell`
Unit = Literal["seconds", "bytes", "ratio", "error", "count"]

RESULTS = Path(__file__).parent / "results" / "cpu.json"
GPU_RESULTS = RESULTS.with_name("gpu.json")
PAGE = Path(__file__).parents[1] / "book" / "benchmarks.md"
GUIDES = [PAGE.with_name(name) for name in ("slabs.md", "nnunet.md")]  # each has one of the tables

_NO_GPU = (
    "**No GPU has run this yet. The Triton kernels are verified by interpreter and compiler only,"
    "\nand no part of the library has run on a GPU.**"
)


def cell(value: float, unit: Unit, spread: float | None = None) -> dict[str, Any]:
    """One number in a row, and for a time the width of the middle half of the calls."""
    return {"value": value, "unit": unit} | ({} if spread is None else {"spread": spread})


def _format_cell(entry: str | dict[str, Any]) -> str:
    if isinstance(entry, str):
        return entry
    value, unit = entry["value"], entry["unit"]
    special = {"ratio": f"{format_number(value)}×", "error": f"{value:.0e}"}
    text = special.get(unit) or format_amount(value, unit)
    return f"{text} ({format_amount(entry['spread'], unit)})" if "spread" in entry else text


def load(path: Path = RESULTS) -> dict[str, Any]:
    """A results file's content."""
    return json.loads(path.read_text("utf-8")) if path.exists() else {"format": 1, "suites": {}}


def table(suite: dict[str, Any]) -> Table:
    """A suite's rows, over a note on where they were measured."""
    header = list(suite["rows"][0])
    rows = [[_format_cell(row[column]) for column in header] for row in suite["rows"]]
    versions = ", ".join(f"{package} {version}" for package, version in suite["versions"].items())
    cores = ""
    if suite["device"] == "cpu":
        cores = ", 1 core" if suite["threads"] == 1 else f", {suite['threads']} cores"
    verb = "Predicted from shapes for" if suite.get("is_predicted") else "Measured on"
    note = f"{verb} {suite['device_name']}{cores}, {suite['date'][:10]}: {versions}."
    return Table(header, rows, note=note)


def _fill(page: str, marker: str, text: str) -> str:
    """Replace what stands between `<!-- marker -->` and the next `<!-- end -->`."""
    pattern = rf"(<!-- {marker} -->\n).*?(<!-- end -->)"
    return re.sub(pattern, lambda match: f"{match[1]}\n{text}\n\n{match[2]}", page, flags=re.DOTALL)


def render(page: str, results: dict[str, Any]) -> str:
    """The page, with each suite's table between its pair of markers."""
    for name, suite in results["suites"].items():
        page = _fill(page, name, table(suite).markdown())
    return page


def render_gpu(page: str, results: dict[str, Any]) -> str:
    """The page, with all the tables from a GPU, or else with the warning that none has run."""
    tables = [
        f"Suite `{name}`:\n\n{table(suite).markdown()}" for name, suite in results["suites"].items()
    ]
    return _fill(page, "from a GPU", "\n\n".join(tables) or _NO_GPU)


def save(name: str, suite: dict[str, Any]) -> None:
    """Replace one suite's results from a CPU, in their file and on the page."""
    _save(name, suite, RESULTS, render)


def save_gpu(name: str, suite: dict[str, Any]) -> None:
    """Replace one suite's results from a GPU, in their file and on the page."""
    _save(name, suite, GPU_RESULTS, render_gpu)


def _save(name: str, suite: dict[str, Any], path: Path, render_page: Callable[..., str]) -> None:
    results = load(path)
    results["suites"][name] = suite
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(results, indent=1, ensure_ascii=False) + "\n", "utf-8")
    for page in (PAGE, *GUIDES):
        page.write_text(render_page(page.read_text("utf-8"), results), "utf-8")
