"""The `torchdiet` command: its options, and the exit codes of its errors.

The code of each subcommand is imported only when that subcommand runs. So a missing package, or a
private name that has moved in PyTorch, stops only the subcommands that need it.
"""

import argparse
import functools
import importlib.util
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from torchdiet import __version__
from torchdiet.display.units import parse_bytes
from torchdiet.integrations import NNUNET_TRAINERS
from torchdiet.lab.record import PROFILES
from torchdiet.measure.devices import counted_device, resolve_device
from torchdiet.publish import BuildError, Terminated, UsageError
from torchdiet.publish.installed import require_book_extra

_ORDER = (
    "Options go before the script; all that follows it is the script's own. The script really "
    "runs, so send its checkpoints and logs to a scratch folder."
)


def _add_script_options(
    parser: argparse.ArgumentParser, auto_device: str, validations: str, time_limit: int
) -> None:
    parser.add_argument("--json", action="store_true", help="print the report as JSON")
    parser.add_argument("--steps", type=int, default=10, help="steps to watch (default: 10)")
    parser.add_argument("--warmup", type=int, default=3, help="steps to run first (default: 3)")
    parser.add_argument(
        "--time-limit",
        type=float,
        default=time_limit,
        metavar="SECONDS",
        help=f"how long to go on after those steps, for {validations} (default: {time_limit})",
    )
    parser.add_argument(
        "--signal",
        choices=["auto", "optimizer", "backward", "loop", "forward"],
        default="auto",
        help="what marks a step (default: auto, the first of these that the script has)",
    )
    parser.add_argument(
        "--device",
        default="auto",
        help=f"whose tensors to count, such as cpu or cuda:N (default: auto, {auto_device})",
    )
    parser.add_argument("script", help="a Python file")
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="the script's arguments")


def _parser() -> argparse.ArgumentParser:
    shared = argparse.ArgumentParser(add_help=False)
    shared.add_argument("--profile", choices=PROFILES, help="problem sizes (default: laptop)")
    shared.add_argument("--device", help="auto, cpu, cuda or cuda:N (default: auto)")
    shared.add_argument(
        "--out", type=Path, default=Path("_build"), help="output folder (default: _build)"
    )
    shared.add_argument(
        "-p",
        "--parameter",
        nargs=2,
        action="append",
        default=[],
        metavar=("NAME", "VALUE"),
        help="set a notebook parameter, such as: -p seed 1",
    )
    shared.add_argument(
        "--strict", action="store_true", help="fail a chapter when a checked claim does not hold"
    )

    parser = argparse.ArgumentParser(
        "torchdiet",
        description="Run and build 'Where Did the Memory Go?', or look into a script's memory.",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"torchdiet {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    add_command = functools.partial(commands.add_parser, allow_abbrev=False)

    run = add_command("run", parents=[shared], help="execute chapters")
    run.add_argument("chapters", nargs="*", metavar="CHAPTER", help="name or number (default: all)")

    build = add_command("build", parents=[shared], help="execute all chapters and build the site")
    build.add_argument(
        "--reuse",
        nargs="?",
        const="",
        metavar="FOLDER",
        help="take unchanged chapters from an earlier run's output folder (default: --out)",
    )
    build.add_argument("--repository", metavar="OWNER/NAME", help="GitHub address, for Colab")
    build.add_argument(
        "--commit", metavar="HASH", help="what Colab installs (default: the commit being built)"
    )
    build.set_defaults(chapters=[])

    memory = add_command(
        "memory",
        help="run a script for a few steps, and report which lines make its peak",
        description=f"Run a script for a few steps, and report which lines make its peak. {_ORDER}",
        epilog="Exit codes: 0 measured, 1 out of memory, 2 no verdict, 3 the script failed.",
    )
    memory.add_argument("--plot", type=Path, metavar="FILE", help="save a figure: PNG, SVG or PDF")
    memory.add_argument("--limit", metavar="SIZE", help="imitate a smaller device, such as 8GiB")
    _add_script_options(memory, "the GPU if the script uses one", "one validation", time_limit=0)

    leaks = add_command(
        "leaks",
        help="run a script for a few steps, and report what it leaks",
        description=f"Run a script for a few steps, and report what it leaks. {_ORDER}",
        epilog="Exit codes: 0 no leak, 1 a leak, 2 no verdict, 3 the script failed.",
    )
    _add_script_options(leaks, "every device", "two validations", time_limit=30)

    add_command("nnunet-trainers", help="print the folder to name in nnUNet_extTrainer")
    return parser


def _publish(options: argparse.Namespace) -> int:
    require_book_extra(options.command)
    from torchdiet.publish.command import run_and_build

    return run_and_build(options)


def _figure_file(path: Path | None) -> Path | None:
    """Check `--plot` before the script runs, which may also change the working folder."""
    if path is None:
        return None
    if path.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise UsageError(f"--plot {path}: the file's name must end in .png, .svg or .pdf")
    if not path.parent.is_dir():
        raise UsageError(f"--plot {path}: there is no folder {path.parent}")
    if not importlib.util.find_spec("matplotlib"):
        raise UsageError("--plot needs Matplotlib: pip install matplotlib")
    return path.absolute()


def _watch_script(given: argparse.Namespace) -> int:
    from torchdiet.leaks.api import check_counts
    from torchdiet.script.runner import run_script
    from torchdiet.script.step_detector import Options

    if not Path(given.script).is_file():
        raise UsageError(f"there is no file {given.script!r}; name a Python script")
    if given.script.endswith(".ipynb"):
        tool = "watch_leaks" if given.command == "leaks" else "track_memory"
        raise UsageError(f"{given.script} is a notebook; use torchdiet.{tool} inside it")
    if not given.time_limit >= 0:
        raise UsageError(f"--time-limit must be 0 or more seconds, but got {given.time_limit}")
    command: Callable[..., Any]
    try:
        check_counts(given.steps, given.warmup)
        device = counted_device(given.device)
        if given.command == "leaks":
            from torchdiet.script.leaks import LeaksCommand

            command = LeaksCommand
        else:
            from torchdiet.script.memory import MemoryCommand

            device = device and resolve_device(device)
            limit = None if given.limit is None else parse_bytes(given.limit)
            command = functools.partial(MemoryCommand, limit=limit, plot=_figure_file(given.plot))
    except ValueError as error:
        raise UsageError(error) from None
    options = Options(given.steps, given.warmup, given.signal, device, given.time_limit)
    command = functools.partial(command, options=options)
    return run_script(given.script, given.arguments, command, given.json)


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command, and return its exit code.

    The code is 0 for success, 1 if something failed, 2 if the request was refused, and 128 plus the
    signal's number if a signal stopped it. `memory` and `leaks` have codes of their own.
    """
    options = _parser().parse_args(arguments)
    if options.command == "nnunet-trainers":
        print(NNUNET_TRAINERS)
        return 0
    try:
        return _watch_script(options) if "script" in options else _publish(options)
    except (UsageError, BuildError, OSError) as error:
        print(f"torchdiet: {error}", file=sys.stderr)
        return 2 if isinstance(error, UsageError) else 1
    except KeyboardInterrupt:
        print("\ntorchdiet: interrupted; finished chapters were kept", file=sys.stderr)
        return 130
    except Terminated as stop:
        print("\ntorchdiet: terminated; finished chapters were kept", file=sys.stderr)
        return stop.args[0]
