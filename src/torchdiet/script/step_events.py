"""Report the events that may mark a step, such as an optimizer's step or a loop's iteration."""

import ast
import collections
import contextlib
import functools
import itertools
import linecache
import os
import sys
import threading
import warnings
from collections.abc import Callable, Hashable, Iterator
from traceback import walk_stack
from types import FrameType
from typing import Any, Literal, NamedTuple, get_args

import torch
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.optim.optimizer import register_optimizer_step_post_hook

from torchdiet._torch_private.autograd_graph import current_backward_node
from torchdiet._torch_private.module_calls import MODULE_CALL
from torchdiet.measure.line_tracing import following_lines
from torchdiet.measure.user_code import Line, UserCode, line_at
from torchdiet.patching import patched_attribute

Signal = Literal["forward", "loop", "backward", "optimizer"]  # from the least reliable sign
Stack = tuple[tuple[str, int], ...]  # files and lines, from the innermost call
SIGNALS: tuple[Signal, ...] = get_args(Signal)
_TRAINING_CALLS = {"backward", "fit", "train"}
_LIBRARY_LOOPS = {"run", "evaluate", "validate", "test", "predict"}


class StepEvent(NamedTuple):
    """An event that may mark a step.

    Attributes:
        signal: The kind of event.
        key: Equal for events that come from the same place in the program.
        line: The user's line.
        running_loops: For an iteration or a call of a model, the file and line of the user's loops
            that it is in.
        stack: For a call of a model, the calls that led to it.
        is_evaluating: Whether that model is in eval mode, or gradients are off.
        has_parameters: Whether it has parameters, unlike a loss or a metric.
    """

    signal: Signal
    key: Hashable
    line: Line | None
    running_loops: frozenset[tuple[str, int]] = frozenset()
    stack: Stack = ()
    is_evaluating: bool = False
    has_parameters: bool = False

    @property
    def is_training(self) -> bool:
        """Whether only training makes such an event."""
        return self.signal in ("backward", "optimizer")


class _ParsedFile(NamedTuple):
    loops: list[ast.For | ast.While]
    loop_by_first_line: dict[int, ast.For | ast.While]  # the first line of the loop's body
    attributes: set[str]  # the names that follow a dot


@functools.cache
def _parse(file: str) -> _ParsedFile:
    try:
        nodes = list(ast.walk(ast.parse("".join(linecache.getlines(file)))))
    except (SyntaxError, ValueError):
        nodes = []
    loops = [node for node in nodes if isinstance(node, ast.For | ast.While)]
    names = {node.attr for node in nodes if isinstance(node, ast.Attribute)}
    return _ParsedFile(loops, {loop.body[0].lineno: loop for loop in reversed(loops)}, names)


def _call_stack(frame: FrameType) -> Stack:
    """The file and line of this frame, and of each of its callers."""
    return tuple((caller.f_code.co_filename, line or 0) for caller, line in walk_stack(frame))


class _OptimizerNumbers:
    """Numbers the optimizers that one line steps in turn, as in `for o in optimizers: o.step()`.

    If a new optimizer appears after an old one has repeated, as in the next fold of a
    cross-validation, the numbers start again. The new optimizers then mark the same steps.
    """

    def __init__(self) -> None:
        self._numbers: dict[int, int] = {}
        self._repeated = False

    def number(self, optimizer_id: int) -> int:
        if self._repeated and optimizer_id not in self._numbers:
            self._numbers.clear()
        self._repeated = optimizer_id in self._numbers
        return self._numbers.setdefault(optimizer_id, len(self._numbers))


class EventHooks:
    """Calls `listener` after each optimizer step and backward, and before each other event.

    The others are the iterations of the user's loops, and calls of a module from outside any other.

    Attributes:
        may_train: Whether any of the user's files that has run so far mentions training.
        may_start_a_library: Whether one mentions another loop of a library, such as `.evaluate`.
    """

    def __init__(self, user: UserCode, listener: Callable[[StepEvent], None]) -> None:
        self.may_train = self.may_start_a_library = False
        self._user, self._listener = user, listener
        self._owner = os.getpid(), threading.get_ident()
        self._first_instructions: dict[tuple[object, int], int] = {}  # of each loop's body
        self._one_line_loops: set[tuple[object, int]] = set()  # those that have been set up
        self._optimizers = collections.defaultdict[Hashable, _OptimizerNumbers](_OptimizerNumbers)
        self._line_tracing = contextlib.ExitStack()

    def _is_main_program(self) -> bool:
        """False in another thread, in a data loader's worker, and inside a running backward."""
        here = os.getpid(), threading.get_ident()
        return here == self._owner and current_backward_node() is None

    def _call_ended(self, signal: Signal, optimizer_id: int = 0) -> None:
        if not torch.compiler.is_compiling() and self._is_main_program():
            place = signal, _call_stack(sys._getframe(1))
            key = place, self._optimizers[place].number(optimizer_id)
            self._listener(StepEvent(signal, key, self._user.line_in(sys._getframe(1))))

    def _running_loops(self, stack: Stack) -> frozenset[tuple[str, int]]:
        return frozenset(
            (file, loop.lineno)
            for file, at in stack
            if self._user.owns(file)
            for loop in _parse(file).loops
            if loop.lineno <= at <= (loop.end_lineno or at)
        )

    def _before_forward(self, module: torch.nn.Module, _: object) -> None:
        if torch.compiler.is_compiling() or not self._is_main_program():
            return
        calls = (frame for frame, _ in walk_stack(sys._getframe(1)) if frame.f_code is MODULE_CALL)
        if len(list(itertools.islice(calls, 2))) < 2:  # the first is the module's own call
            stack, line = _call_stack(sys._getframe(1)), self._user.line_in(sys._getframe(1))
            is_evaluating = not (module.training and torch.is_grad_enabled())
            key, loops = (stack, id(module)), self._running_loops(stack)
            facts = is_evaluating, next(module.parameters(), None) is not None
            self._listener(StepEvent("forward", key, line, loops, stack, *facts))

    def _on_line(self, frame: FrameType, event: str) -> None:
        """Report an iteration when the first line of a loop's body starts to run."""
        code, parsed = frame.f_code, _parse(frame.f_code.co_filename)
        if event == "call":
            self.may_train |= not _TRAINING_CALLS.isdisjoint(parsed.attributes)
            self.may_start_a_library |= not _LIBRARY_LOOPS.isdisjoint(parsed.attributes)
        if event != "line" or not (loop := parsed.loop_by_first_line.get(frame.f_lineno)):
            return
        is_expression = code.co_name.startswith("<") and code.co_name != "<module>"
        if is_expression or not self._is_main_program():
            return
        place = code, frame.f_lineno
        if loop.lineno == frame.f_lineno and place not in self._one_line_loops:
            self._one_line_loops.add(place)  # this first event only sets the loop up
        # A statement of several lines returns to its first line, but at another instruction.
        elif self._first_instructions.setdefault(place, frame.f_lasti) == frame.f_lasti:
            key, running = (code.co_filename, loop.lineno), self._running_loops(_call_stack(frame))
            self._listener(StepEvent("loop", key, line_at(*key), running))

    def ignore_loops(self) -> None:
        """Stop reporting loops. Tracing every line for them slows Python down."""
        self._line_tracing.close()

    @contextlib.contextmanager
    def installed(self, signals: tuple[Signal, ...]) -> Iterator[None]:
        """Report these events and calls of models in a `with` block. Remove every hook after it."""
        plain_backward = torch.autograd.backward  # `Tensor.backward` calls this function too

        @functools.wraps(plain_backward)
        def backward(*args: Any, **kwargs: Any) -> None:
            plain_backward(*args, **kwargs)
            self._call_ended("backward")

        def stepped(optimizer: torch.optim.Optimizer, *_: object) -> None:
            self._call_ended("optimizer", id(optimizer))

        with contextlib.ExitStack() as stack:
            if "optimizer" in signals:
                stack.enter_context(register_optimizer_step_post_hook(stepped))
            if "backward" in signals:
                stack.enter_context(patched_attribute(torch.autograd, "backward", backward))
            if "loop" in signals:
                lines = following_lines(self._user, self._on_line)
                stack.enter_context(self._line_tracing).enter_context(lines)
            stack.enter_context(register_module_forward_pre_hook(self._before_forward))
            warnings.filterwarnings("ignore", "Using `torch.compile.*when there are global hooks")
            yield
