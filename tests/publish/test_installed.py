"""What an install outside a checkout relies on. `.ci/installs` tries real ones."""

import shlex
import sys
import zipfile
from pathlib import Path

import pytest
from hatchling.builders.wheel import WheelBuilder

from torchdiet.publish import UsageError, book, installed
from torchdiet.publish.book import Book

ROOT = Path(__file__).parents[2]


def test_the_wheel_holds_the_library_and_a_book_that_it_finds(tmp_path, monkeypatch):
    (wheel,) = WheelBuilder(str(ROOT)).build(directory=str(tmp_path), versions=["standard"])
    packages = tmp_path / "lib" / "site-packages"
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(packages)
    assert sorted(path.name for path in packages.glob("*[!o]")) == ["torchdiet", "torchdiet_book"]
    for module in [*ROOT.glob("src/**/*.py"), ROOT / "src/torchdiet/py.typed"]:
        assert (packages / module.relative_to(ROOT / "src")).is_file()

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(book, "__file__", str(packages / "torchdiet/publish/book.py"))
    found = Book.find()
    assert (found.root, found.chapters) == (packages / "torchdiet_book", Book(ROOT).chapters)
    for pattern in ("_*.yml", "book/*.md", "book/_static/*", "notebooks/[0-9]*"):
        for source in ROOT.glob(pattern):
            assert (found.root / source.relative_to(ROOT)).read_bytes() == source.read_bytes()


@pytest.mark.parametrize(
    ("origin", "arguments"),
    [
        (
            {"url": "https://github.com/a/b", "vcs_info": {"vcs": "git", "commit_id": "c0de"}},
            ["torchdiet[book] @ git+https://github.com/a/b@c0de"],
        ),
        (
            {"url": "file:///a/b", "vcs_info": {"vcs": "git", "commit_id": "c0de"}},
            ["torchdiet[book] @ git+file://localhost/a/b@c0de"],
        ),
        ({"url": "https://example.org/a.whl"}, ["torchdiet[book] @ https://example.org/a.whl"]),
        ({"url": ROOT.as_uri(), "dir_info": {}}, [f"{ROOT}[book]"]),
        ({"url": ROOT.as_uri(), "dir_info": {"editable": True}}, ["--editable", f"{ROOT}[book]"]),
        ({"url": (ROOT / "gone.whl").as_uri()}, [".[book]"]),
        ({}, [".[book]"]),
    ],
)
def test_a_missing_extra_is_to_be_had_from_the_same_source(monkeypatch, origin, arguments):
    monkeypatch.setattr(installed, "_origin", lambda: origin)
    monkeypatch.setitem(sys.modules, "jupyter_book", None)
    installed.require_book_extra("run")
    with pytest.raises(UsageError, match=r"needs the book extra \(jupyter_book\)") as refusal:
        installed.require_book_extra("build")
    command = shlex.split(str(refusal.value).splitlines()[-1])
    assert command[command.index("install") + 1 :] == arguments
