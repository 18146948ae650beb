"""The progress bar of `predict`."""

import sys
from time import monotonic

_WIDTH = 20


class ProgressBar:
    """One line on stderr, which is redrawn at each new per cent."""

    def __init__(self, total: int, unit: str, is_shown: bool) -> None:
        self._total, self._unit, self._done, self._start = total, unit, 0, monotonic()
        self._is_shown = is_shown
        self._draw()

    def advance(self, count: int) -> None:
        """Count some more as done."""
        before, self._done = self._done, self._done + count
        if 100 * self._done // self._total > 100 * before // self._total:
            self._draw()

    def close(self) -> None:
        """End the line."""
        self._write("\n")

    def _draw(self) -> None:
        bar = "#" * (_WIDTH * self._done // self._total)
        counts = f"{self._done} of {self._total} {self._unit} in {monotonic() - self._start:.0f} s"
        self._write(f"\r[{bar:{_WIDTH}}] {counts}")

    def _write(self, text: str) -> None:
        if self._is_shown:
            print(text, end="", file=sys.stderr, flush=True)
