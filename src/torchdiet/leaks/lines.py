"""Which line of the user's own code is running."""

import itertools
import linecache
import os
import sys
import sysconfig
from pathlib import Path
from types import FrameType

_OWN_FOLDER = str(Path(__file__).parents[1]) + os.sep
_STANDARD_LIBRARY = sysconfig.get_path("stdlib") + os.sep
_GENERATED = ("<frozen ", "<eval_with_key>", "<decorator-gen")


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


def line_at(file: str, number: int) -> Line:
    """Read a line. A notebook's cells are named by their number."""
    code = linecache.getline(file, number).strip()
    cell = _cell_number(file)
    place = f"{os.path.basename(file)}:{number}" if cell is None else f"cell {cell}, line {number}"
    line = Line(f"{place}: {code}" if code else place)
    line.file, line.number, line.code = file, number, code
    return line


def _cell_number(file: str) -> int | None:
    ipython = sys.modules.get("IPython")
    if (shell := ipython and ipython.get_ipython()) is None:
        return None
    if (numbers := getattr(shell.compile, "_filename_map", None)) is not None:
        return numbers.get(file)
    source = "".join(linecache.getlines(file)).strip()  # IPython 7 keeps no such map
    cells = enumerate(shell.history_manager.input_hist_parsed)
    return max(
        (number for number, cell in cells if source and cell.strip() == source), default=None
    )


def is_own_file(file: str) -> bool:
    """Whether a file is part of torchdiet."""
    return file.startswith(_OWN_FOLDER)


class UserCode:
    """Tells the user's files from libraries.

    An installed package is a library, unless it contains one of the `entry_points`.
    """

    def __init__(self, *entry_points: str) -> None:
        self._packages = {_installed_package(file) for file in entry_points} - {"torch"}
        self._files: dict[str, bool] = {}
        self._lines: dict[tuple[str, int], Line] = {}

    def owns(self, file: str) -> bool:
        """Whether this file is the user's."""
        if (known := self._files.get(file)) is None:
            if is_own_file(file) or file.startswith(_GENERATED) or "torchinductor" in file:
                known = False
            elif package := _installed_package(file):
                known = package in self._packages
            else:
                known = not file.startswith(_STANDARD_LIBRARY)
            self._files[file] = known
        return known

    def line_in(self, frame: FrameType | None) -> Line | None:
        """The innermost of the user's lines that led to this frame."""
        while frame is not None:
            if self.owns(file := frame.f_code.co_filename):
                place = file, frame.f_lineno
                if (line := self._lines.get(place)) is None:
                    line = self._lines[place] = line_at(*place)
                return line
            frame = frame.f_back
        return None


def _installed_package(file: str) -> str | None:
    parts = Path(file).parts
    for folder, package in itertools.pairwise(parts):
        if folder in ("site-packages", "dist-packages"):
            return package
    return None
