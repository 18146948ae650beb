"""The README's figure, drawn from the suite `slabs-speed`."""

from pathlib import Path
from typing import Any

from benchmarks.report import table
from torchdiet.display import figures

PATH = Path(__file__).parents[1] / "book" / "_static" / "slabs.png"


def draw(suite: dict[str, Any]) -> None:
    """Memory against time for the suite's first volume."""
    volume = suite["rows"][0]["Volume"]
    points = {
        row["Method"]: (row["Peak"]["value"], row["Time"]["value"], row["Time"]["spread"])
        for row in suite["rows"]
        if row["Volume"] == volume
    }
    figure = figures.tradeoff(
        points,
        title=f"The same gradients in less memory: a 3D U-Net of width 32 at {volume}",
        source=table(suite).note,
        label="peak memory",
        fixes=[name for name in points if name.startswith("slabwise")],
    )
    PATH.write_bytes(figure.png())
