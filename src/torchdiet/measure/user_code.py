"""Tell the user's code from that of libraries, and find the user's line that is running."""

import contextlib
import csv
import functools
import itertools
import linecache
import os
import sys
import sysconfig
from pathlib import Path
from types import FrameType
from typing import Any

import torch

_OWN_FOLDER = str(Path(__file__).parents[1]) + os.sep
_TORCH = str(Path(torch.__file__).parent) + os.sep
_STANDARD_LIBRARY = sysconfig.get_path("stdlib") + os.sep
_GENERATED = ("<frozen ", "<eval_with_key>", "<decorator-gen", "<attrs ")  # code that has no file


class Line(str):
    """A line of source, as the text "train.py:12: loss = model(x)".

    Attributes:
        file: The file's path, as Python knows it.
        number: The line's number.
        code: Its text, or "" if the source is not available.
    """

    file: str
    number: int
    code: str


def running_shell() -> Any:
    """The IPython shell of this process, or None. This never imports IPython."""
    ipython = sys.modules.get("IPython")
    return ipython and ipython.get_ipython()


def cell_number(file: str) -> int | None:
    """The number of the cell to which IPython gave this file name, or None if it is no cell."""
    if (shell := running_shell()) is None:
        return None
    if (numbers := getattr(shell.compile, "_filename_map", None)) is not None:
        return numbers.get(file)
    source = "".join(linecache.getlines(file)).strip()  # IPython 7 has no such map
    cells = enumerate(shell.history_manager.input_hist_parsed)
    return max((n for n, cell in cells if source and cell.strip() == source), default=None)


def line_at(file: str, number: int) -> Line:
    """Read a line of source. In a notebook, the cell's number stands in for the file's name."""
    code = linecache.getline(file, number).strip()
    cell = cell_number(file)
    place = f"{os.path.basename(file)}:{number}" if cell is None else f"cell {cell}, line {number}"
    line = Line(f"{place}: {code}" if code else place)
    line.file, line.number, line.code = file, number, code
    return line


def is_own_file(file: str) -> bool:
    """Whether a file is part of torchdiet."""
    return file.startswith(_OWN_FOLDER)


class UserCode:
    """Tells the user's files from those of libraries.

    An installed package counts as a library, unless one of the files `entry_points` is part of it.

    Attributes:
        owns: A function that says whether a file is the user's.
    """

    def __init__(self, *entry_points: str) -> None:
        packages = {_installed_package(file) for file in entry_points}
        # Both functions are cached, since they are called for every operator that runs.
        self.owns = functools.cache(functools.partial(_is_users_file, entry_points, packages))
        self._line_at = functools.cache(line_at)

    def line_in(self, frame: FrameType | None) -> Line | None:
        """The innermost of the user's lines on the call stack of this frame."""
        while frame is not None:
            if self.owns(file := frame.f_code.co_filename):
                return self._line_at(file, frame.f_lineno or frame.f_code.co_firstlineno)
            frame = frame.f_back
        return None


def _is_users_file(entry_points: tuple[str, ...], packages: set[str | None], file: str) -> bool:
    if file == "<string>":  # `python -c`, but also the methods of named tuples and dataclasses
        return file in entry_points
    if is_own_file(file) or file.startswith((_TORCH, *_GENERATED)) or "torchinductor" in file:
        return False
    if package := _installed_package(file):
        return package in packages
    return not file.startswith(_STANDARD_LIBRARY)


def _installed_package(file: str) -> str | None:
    """The name of the installed package that a file is part of, if any."""
    for package, folder in itertools.pairwise([Path(file), *Path(file).parents]):
        is_usual = folder.name in ("site-packages", "dist-packages")
        if is_usual or package.name in _installed_in(folder):
            return package.name
    return None


@functools.cache
def _installed_in(folder: Path) -> set[str]:
    """What an installer has put in a folder of any name, as `pip install --target` does."""
    names = set()
    with contextlib.suppress(OSError):
        for record in folder.glob("*.dist-info/RECORD"):
            rows = csv.reader(record.read_text("utf-8", "replace").splitlines())
            names |= {row[0].partition("/")[0] for row in rows if row}
    return names
