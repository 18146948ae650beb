"""The `torchdiet` command: its options, and the exit codes of its errors.

The code of each subcommand is imported only when that subcommand runs. So a missing package, or a
private name that has moved in PyTorch, stops only the subcommands that need it.
"""

import argparse
import contextlib
import functools
import sys
from collections.abc import Sequence
from pathlib import Path

from torchdiet import __version__
from torchdiet.integrations import NNUNET_TRAINERS
from torchdiet.lab.record import PROFILES
from torchdiet.measure.devices import counted_device
from torchdiet.publish import BuildError, Terminated, UsageError
from torchdiet.publish.installed import require_book_extra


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
        description="Run and build 'Where Did the Memory Go?', or find a script's leaks.",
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

    leaks = add_command(
        "leaks",
        help="run a script for a few steps, and report what it leaks",
        description="Run a script for a few steps, and report what it leaks. Options go before "
        "the script; all that follows it is the script's own.",
        epilog="Exit codes: 0 no leak, 1 a leak, 2 no verdict, 3 the script failed.",
    )
    leaks.add_argument("--json", action="store_true", help="print the report as JSON")
    leaks.add_argument("--steps", type=int, default=10, help="steps to watch (default: 10)")
    leaks.add_argument("--warmup", type=int, default=3, help="steps to run first (default: 3)")
    leaks.add_argument(
        "--signal",
        choices=["auto", "optimizer", "backward", "loop"],
        default="auto",
        help="what marks a step (default: auto, the first of these that the script has)",
    )
    leaks.add_argument(
        "--device",
        default="auto",
        help="whose tensors to count, such as cpu, cuda:N or mps (default: auto, every device)",
    )
    leaks.add_argument("script", help="a Python file")
    leaks.add_argument("arguments", nargs=argparse.REMAINDER, help="the script's arguments")

    add_command("nnunet-trainers", help="print the folder to name in nnUNet_extTrainer")
    return parser


def _publish(options: argparse.Namespace) -> int:
    require_book_extra(options.command)
    from torchdiet.publish.command import run_and_build

    return run_and_build(options)


def _leaks(options: argparse.Namespace) -> int:
    from torchdiet.leaks.api import check_counts
    from torchdiet.leaks.script import command
    from torchdiet.leaks.script.runner import watch_script

    if not Path(options.script).is_file():
        raise UsageError(f"there is no file {options.script!r}; name a Python script")
    if options.script.endswith(".ipynb"):
        raise UsageError(f"{options.script} is a notebook; use torchdiet.watch_leaks inside it")
    try:
        check_counts(options.steps, options.warmup)
        device = counted_device(options.device)
    except ValueError as error:
        raise UsageError(error) from None
    with command.output_to_stderr() if options.json else contextlib.nullcontext():
        run = watch_script(
            options.script,
            options.arguments,
            steps=options.steps,
            warmup=options.warmup,
            device=device,
            signal=options.signal,
        )
    if run.error is not None:
        command.print_error(run.error)
    print(command.as_json(run) if options.json else command.as_text(run), flush=True)
    return command.exit_code(run)


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command, and return its exit code.

    The code is 0 for success, 1 if something failed, 2 if the request was refused, and 128 plus the
    signal's number if a signal stopped it. `leaks` has codes of its own.
    """
    options = _parser().parse_args(arguments)
    if options.command == "nnunet-trainers":
        print(NNUNET_TRAINERS)
        return 0
    try:
        return _leaks(options) if options.command == "leaks" else _publish(options)
    except (UsageError, BuildError, OSError) as error:
        print(f"torchdiet: {error}", file=sys.stderr)
        return 2 if isinstance(error, UsageError) else 1
    except KeyboardInterrupt:
        print("\ntorchdiet: interrupted; finished chapters were kept", file=sys.stderr)
        return 130
    except Terminated as stop:
        print("\ntorchdiet: terminated; finished chapters were kept", file=sys.stderr)
        return stop.args[0]
