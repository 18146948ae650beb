"""The book's sources. nbmake executes the chapters themselves."""

import re
import subprocess
import sys
from pathlib import Path

import nbformat
import pytest

from benchmarks import report
from torchdiet.publish.book import Book

ROOT = Path(__file__).parents[1]
BOOK = Book(ROOT)


@pytest.mark.parametrize("chapter", BOOK.chapters)
def test_the_pair_is_in_sync_and_holds_no_outputs(chapter):
    BOOK.read(chapter)  # raises if the two files differ
    stored = nbformat.read(ROOT / "notebooks" / f"{chapter}.ipynb", as_version=4)
    assert not any(cell.get("outputs") for cell in stored.cells)


@pytest.mark.parametrize("chapter", BOOK.chapters)
def test_the_chapter_has_the_common_parts(chapter):
    cells = BOOK.read(chapter).cells
    assert cells[0].source.startswith(BOOK.read(BOOK.chapters[0]).cells[0].source)
    assert "## The short answer" in cells[1].source
    assert BOOK.parameters([chapter], {"profile": "full", "device": "cpu", "seed": "1"})[chapter]
    assert all(len(re.findall(r"chapter\.(show|bars|lines)\(", c.source)) <= 1 for c in cells)
    for page in ("_toc.yml", "book/index.md"):
        assert f"notebooks/{chapter}" in (ROOT / page).read_text()


@pytest.mark.parametrize(
    ("address", "folder", "source"),
    [("", "notebooks", ".."), ("https://github.com/a/b", ".", "git+https://github.com/a/b")],
)
def test_the_first_cell_installs_a_missing_library(monkeypatch, tmp_path, address, folder, source):
    commands = []
    cell = BOOK.read(BOOK.chapters[0]).cells[0].source.replace('= ""', f'= "{address}"')
    monkeypatch.setattr(subprocess, "run", lambda command, check: commands.append(command))
    monkeypatch.chdir(ROOT / folder)
    exec(cell)
    assert commands == []
    # After an uninstall, numba's cache is left, and Python takes its folder for a package.
    (tmp_path / "torchdiet" / "__pycache__").mkdir(parents=True)
    monkeypatch.delitem(sys.modules, "torchdiet")
    monkeypatch.setattr(sys, "path", [str(tmp_path)])
    exec(cell)
    assert commands == [[sys.executable, "-m", "pip", "install", "--quiet", source]]


@pytest.mark.parametrize(
    "page",
    [
        "README.md",
        "book/index.md",
        "book/losses.md",
        "book/switching.md",
        "book/slabs.md",
        "book/gpu.md",
        "book/peak.md",
    ],
)
def test_the_examples_run(page, capsys):
    first, *others = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    names = {}
    exec(first, names)
    assert capsys.readouterr().out, "the first block should show the reader that it worked"
    exec("\n".join(others), names)
    assert names["loss" if "loss" in names else "logits"].requires_grad


def test_the_benchmarks_page_and_the_guide_show_the_results_file():
    page = "".join(path.read_text() for path in (report.PAGE, *report.GUIDES))
    results = report.load()
    assert report.render(page, results) == page
    assert set(re.findall(r"<!-- ([\w-]+) -->", page)) == {*results["suites"], "end"}
