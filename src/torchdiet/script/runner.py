"""Run a script unchanged under one of the two commands, and print what the command found."""

import atexit
import contextlib
import functools
import json
import os
import sys
import tokenize
import traceback
import types
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from torchdiet.measure.user_code import UserCode, is_own_file
from torchdiet.patching import patched_items
from torchdiet.script.checkpoints import keeping_checkpoints
from torchdiet.script.step_detector import Outcome, StepDetector
from torchdiet.script.watchdog import Watchdog

FORMAT = 1  # the version of the JSON output
CLEAN, PROBLEM, NO_VERDICT, SCRIPT_FAILED, INTERRUPTED = 0, 1, 2, 3, 130


def run_script(
    script: str,
    arguments: Sequence[str],
    make_command: Callable[[UserCode], StepDetector],
    as_json: bool,
) -> int:
    """Run a Python file until the command has seen enough, or to its end. Return the exit code."""
    # Set up `__main__`, `sys.argv` and `sys.path` as `python script arguments` does. `runpy` would
    # remove the module as soon as the script ends, and the search for holders needs its globals.
    module = types.ModuleType("__main__")
    module.__file__ = file = os.path.abspath(script)
    search_path = [str(Path(script).resolve().parent), *sys.path]
    as_main = patched_items(sys.modules, __main__=module)
    command_line = patched_items(vars(sys), argv=[script, *arguments], path=search_path)
    command, redirection = make_command(UserCode(file)), contextlib.ExitStack()
    outcome: Outcome | None = None
    error: BaseException | None = None

    @functools.cache
    def conclude() -> int:
        redirection.close()
        return _print(command, command.stopped or outcome, error, as_json)

    watchdog = Watchdog(conclude)
    command.on_stop = watchdog.script_is_stopping
    with redirection, as_main, command_line, command.watching():
        if as_json:
            redirection.enter_context(_output_to_stderr())
        try:
            with tokenize.open(file) as source:
                code = compile(source.read(), file, "exec", dont_inherit=True)
            with keeping_checkpoints(command.has_trained), command.hooks.installed(command.signals):
                exec(code, vars(module))
        except BaseException as raised:
            succeeded = isinstance(raised, SystemExit) and raised.code in (0, None)
            error = None if succeeded or command.stopped else raised
        watchdog.script_has_ended()
        outcome = command.stopped or command.outcome(error, is_stopping=False)
    try:
        return conclude()
    finally:
        error = None  # its traceback holds the script's tensors


def _print(
    command: StepDetector, outcome: Outcome | None, error: BaseException | None, as_json: bool
) -> int:
    assert outcome is not None
    code = CLEAN if outcome.has_verdict else NO_VERDICT
    if error is not None:
        code = INTERRUPTED if isinstance(error, KeyboardInterrupt) else SCRIPT_FAILED
        _print_error(error)
    if outcome.has_problem:  # a leak outranks a failure, since it may have caused the failure
        code = PROBLEM
    data = {
        "format": FORMAT,
        "exit_code": code,
        "stopped": command.stopped is not None,
        "timed_out": command.timed_out,
        "error": None if error is None else "".join(traceback.format_exception_only(error)).strip(),
    }
    print(json.dumps(data | outcome.data, indent=2) if as_json else outcome.text, flush=True)
    return code


def _print_error(error: BaseException) -> None:
    """Print the script's traceback as Python would have, without torchdiet's frames."""
    if isinstance(error, SystemExit):
        print(f"torchdiet: the script exited with {error.code!r}", file=sys.stderr)
        return
    described = traceback.TracebackException.from_exception(error)
    described.stack[:] = [frame for frame in described.stack if not is_own_file(frame.filename)]
    print("".join(described.format()), end="", file=sys.stderr)


def _redirect_descriptor() -> None:
    sys.stdout.flush()
    os.dup2(2, 1)


@contextlib.contextmanager
def _output_to_stderr() -> Iterator[None]:
    """Send the script's output to stderr, so that stdout has only the JSON.

    The file descriptor is redirected too, which covers C code and child processes.
    """
    original = os.dup(1)
    _redirect_descriptor()
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        sys.stdout.flush()
        os.dup2(original, 1)
        os.close(original)
        # Exit handlers run in reverse order, so this also covers what the script's handlers print.
        atexit.register(_redirect_descriptor)
