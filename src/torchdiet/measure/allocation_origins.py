"""Find the user's line and the kind of tensor for each of the profiler's allocations.

When one of the user's lines ends, a mark goes among the profiler's events. So what was allocated
since the mark before belongs to that line. Autograd numbers its nodes, and the profiler gives the
number of the node that backward is running, which leads back to the line that made the node.
"""

import bisect
import re
from array import array
from time import perf_counter_ns
from types import FrameType
from typing import NamedTuple

from torchdiet._torch_private.autograd_graph import nodes_made
from torchdiet._torch_private.profiler import ProfilerEvent
from torchdiet._torch_private.profiler_marks import mark
from torchdiet.measure.timeline import ACTIVATIONS, GRADIENTS, OTHER, WORKSPACE
from torchdiet.measure.user_code import Line, UserCode

# No operator returns this quickly under the profiler, so a quicker line needs no mark.
_NO_OPERATOR_NS = 1000
_MARK = "torchdiet line "
_MAKES_DATA = re.compile(r"aten::(empty|zeros|ones|full|rand|normal|arange|linspace|eye)\w*")


class Origin(NamedTuple):
    """The line that an event is charged to, and the kind of tensor if it allocates one."""

    line: Line | None
    kind: str


class _Ending(NamedTuple):
    """What a mark says about the events since the mark before."""

    line: Line | None
    made_nodes: bool = False
    is_optimizer_step: bool = False


class LineMarks:
    """Makes the marks while the profiler runs, and reads them afterwards."""

    def __init__(self, user: UserCode, frame: FrameType | None) -> None:
        self._user, self._line = user, user.line_in(frame)
        self._since = perf_counter_ns()
        self._numbers: dict[_Ending, int] = {}
        # The nodes from `_first_nodes[i]` up to `_first_nodes[i + 1]` were made by `_makers[i]`.
        self._first_nodes = array("q", [nodes_made()])
        self._makers: list[Line | None] = []

    def on_line(self, frame: FrameType, event: str) -> None:
        """The listener for `following_lines`."""
        if perf_counter_ns() - self._since > _NO_OPERATOR_NS:
            self.end_line()
        self._line = self._user.line_in(frame.f_back if event == "return" else frame)
        self._since = perf_counter_ns()

    def end_line(self, is_optimizer_step: bool = False) -> None:
        """Charge all that has happened since the last mark to the line that is running."""
        if made_nodes := (count := nodes_made()) > self._first_nodes[-1]:
            self._first_nodes.append(count)
            self._makers.append(self._line)
        ending = _Ending(self._line, made_nodes, is_optimizer_step)
        mark(f"{_MARK}{self._numbers.setdefault(ending, len(self._numbers))}")

    def origins(self, events: list[ProfilerEvent]) -> list[Origin]:
        """The origin of each event. Call `end_line` before the profiler stops."""
        endings, ending, found = list(self._numbers), _Ending(None), []
        for event in reversed(events):
            if event.device is None and event.scopes[-1].startswith(_MARK):
                ending = endings[int(event.scopes[-1].removeprefix(_MARK))]
            elif ending.is_optimizer_step and (event.node is not None or event.with_grad):
                # A library may run forward, backward and the optimizer for one line of the user's.
                ending = ending._replace(is_optimizer_step=False)
            line = ending.line if event.node is None else self._maker(event.node) or ending.line
            found.append(Origin(line, _kind(event, ending)))
        return found[::-1]

    def _maker(self, node: int) -> Line | None:
        at = bisect.bisect_right(self._first_nodes, node) - 1
        return self._makers[at] if 0 <= at < len(self._makers) else None


def _kind(event: ProfilerEvent, ending: _Ending) -> str:
    """A first guess. Parameters, optimizer state and workspace are recognised later."""
    if event.node is not None:  # with gradients on, backward is recomputing a checkpoint
        return ACTIVATIONS if event.with_grad else GRADIENTS
    if ending.is_optimizer_step:
        return WORKSPACE
    if event.with_grad:  # but if the line built no graph, it only worked on data
        return ACTIVATIONS if ending.made_nodes else OTHER
    return OTHER if not event.operator or _MAKES_DATA.fullmatch(event.operator[0]) else ACTIVATIONS
