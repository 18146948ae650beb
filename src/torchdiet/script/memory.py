"""`torchdiet memory`: the peak of a script by line, or what was alive when it ran out of memory."""

import contextlib
import dataclasses
import re
import sys
import textwrap
import warnings
from collections.abc import Iterator
from pathlib import Path
from traceback import walk_tb
from typing import Any

import torch

from torchdiet._torch_private.devices import when_cuda_starts
from torchdiet._torch_private.profiler import AnotherProfiler
from torchdiet.display.units import format_bytes
from torchdiet.leaks.report.leak_report import plain_data
from torchdiet.measure.devices import CPU, resolve_device
from torchdiet.measure.limit import memory_limit
from torchdiet.measure.memory import MemoryRun, lines_at, tracking
from torchdiet.measure.peak_lines import MemoryLines
from torchdiet.measure.recordings import Failure, Recording
from torchdiet.measure.shared_profiler import shared
from torchdiet.measure.timeline import alive_at
from torchdiet.measure.user_code import UserCode, line_at
from torchdiet.script.remedies import Remedy, remedies_for
from torchdiet.script.step_detector import Options, Outcome, StepDetector, describe_step, step_data
from torchdiet.script.step_events import StepEvent

_FROM_AN_ALLOCATOR = re.compile(r"DefaultCPUAllocator: (can't allocate|not enough) memory")
_FROM_A_LIBRARY = re.compile(r"CUDA error: out of memory|STATUS_ALLOC_FAILED")
_REQUEST = re.compile(r"to allocate ([\d.,]+ \w+)")


class MemoryCommand(StepDetector):
    """Runs the script inside `track_memory`.

    Args:
        user: Tells the user's files from those of libraries.
        options: What the two commands share.
        limit: The bytes to which the device is limited, if any.
        plot: The file for the figure, if any.
    """

    def __init__(
        self, user: UserCode, options: Options, limit: int | None, plot: Path | None
    ) -> None:
        super().__init__(user, options)
        self._limit, self._plot = limit, plot
        self._blocks = contextlib.ExitStack()
        self._runs: list[tuple[MemoryRun, Recording]] = []
        # Moments, each as the last event of every recording: the end of each step, and the start
        # and the end of the first validation.
        self._step_ends: list[list[int]] = []
        self._validation: list[list[int]] = []
        self._may_start = True

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        device = self.options.device
        with contextlib.ExitStack() as stack:
            if self._limit is not None:
                device = resolve_device(device)
                stack.enter_context(memory_limit(self._limit, device))
            stack.enter_context(self._blocks)
            if device is not None or not torch.cuda.device_count():
                self._start([resolve_device(device or CPU)])
            else:
                # The profiler starts CUDA's driver, so a script could no longer choose its GPU
                # with CUDA_VISIBLE_DEVICES. Wait until the script starts CUDA itself.
                when_cuda_starts(self._start_on_gpus)
            yield

    def _start(self, devices: list[torch.device]) -> None:
        if self._may_start:
            self._step_ends, self._validation = [], []  # they lack the new recordings
            blocks = (tracking(device, self.user, sys._getframe()) for device in devices)
            self._runs += map(self._blocks.enter_context, blocks)

    def _start_on_gpus(self) -> None:
        self._start([torch.device("cuda", index) for index in range(torch.cuda.device_count())])

    def _follow(self, event: StepEvent) -> None:
        if not self._runs and event.signal in ("forward", "backward"):
            self._start([CPU])  # the script is at work, and has not started CUDA
        if len(self._validation) == 1 and self._is_training_again(event):
            self._validation.append(self._now())
        super()._follow(event)

    def _is_training_again(self, event: StepEvent) -> bool:
        if event.signal != "forward":
            return event.is_training
        first = self.validations.running
        return not event.is_evaluating and first is not None and event.stack != first.stack

    def allocation_count(self) -> int:
        shared.read()
        return sum(recording.allocation_count for _, recording in self._runs)

    def _now(self) -> list[int]:
        shared.read()
        return [len(recording.builder.levels) - 1 for _, recording in self._runs]

    def begin(self) -> None:
        shared.read(label=True)
        self._step_ends, self._validation = [self._now()], []

    def end_step(self, after_validation: bool) -> None:
        if self.steps_seen <= self.n_steps:
            self._step_ends.append(self._now())

    def validation_call(self, event: StepEvent) -> None:
        if not self._validation:
            self._validation.append(self._now())

    def has_seen_validations(self) -> bool:
        return self.validations.count > 0

    def outcome(self, error: BaseException | None, is_stopping: bool) -> Outcome:
        self._may_start = False
        try:
            with warnings.catch_warnings(action="ignore"):  # the report names any other device too
                self._blocks.close()
        except AnotherProfiler as clash:
            error = clash
        step = self.mark and step_data(self.mark.signal, self.mark)
        data: dict[str, Any] = {"step": step, "out_of_memory": None, "report": None}
        if isinstance(error, AnotherProfiler) or "Profiler is already enabled" in str(error):
            text = "No verdict: the script uses PyTorch's profiler too. Turn that off for this run."
            return Outcome(False, False, text, data)
        used = [(run, rec) for run, rec in self._runs if rec.allocation_count or rec.failure]
        if not used:
            text = "No verdict: the script's main thread made no tensor on the watched device."
            if not self._runs:
                text += " If it works on the CPU, add --device cpu."
            return Outcome(False, False, text, data)
        run, recording = max(used, key=lambda pair: (pair[0].device != CPU, pair[0].peak_bytes))

        # A script may raise an error of its own from the one that PyTorch raised.
        error = error and (error.__cause__ or error)
        paragraphs, failure = [], self._failure(error, run, recording)
        event = failure.event if failure else run.timeline.levels.index(run.peak_bytes)
        if failure:
            request = match[1] if (match := _REQUEST.search(str(error))) else None
            paragraphs.append(_describe_failure(failure, request, run.device))
            data["out_of_memory"] = {
                "line": plain_data(failure.line),
                "in_backward": failure.in_backward,
                "request": request,
            }
        lines = lines_at(run, event, "{} in use when memory ran out" if failure else "Peak {}")
        index = self._runs.index((run, recording))
        step_ends = [moment[index] for moment in self._step_ends]
        # The moment is in the validation if that has begun by then, and has not ended.
        in_validation = sum(moment[index] < event for moment in self._validation) == 1
        trains = "backward" in run.timeline.marks and not in_validation
        remedies = remedies_for(alive_at(run.timeline, event), lines, step_ends, event, trains)
        paragraphs += [str(lines), self._what_was_seen(is_stopping), _describe(remedies)]
        data["report"] = {
            "device": str(run.device),
            "peak_bytes": run.peak_bytes,
            "nbytes": lines.nbytes,
            "parts": lines.parts,
            "lines": plain_data(tuple(lines)),
            "remedies": [dataclasses.asdict(remedy) for remedy in remedies],
        }
        self._save_plot(lines)
        return Outcome(bool(failure), True, "\n\n".join(filter(None, paragraphs)), data)

    def _failure(
        self, error: BaseException | None, run: MemoryRun, recording: Recording
    ) -> Failure | None:
        """When and where the script ran out of memory, or None if it did not."""
        text = str(error) if isinstance(error, RuntimeError) else ""
        is_refusal = isinstance(error, torch.OutOfMemoryError) or _FROM_AN_ALLOCATOR.search(text)
        if is_refusal and recording.failure:
            return recording.failure
        if error and (is_refusal or isinstance(error, MemoryError) or _FROM_A_LIBRARY.search(text)):
            # No allocator of PyTorch's saw it. But the traceback still holds the frames' tensors.
            places = [(frame.f_code.co_filename, at) for frame, at in walk_tb(error.__traceback__)]
            own = [line_at(file, at) for file, at in places if self.user.owns(file)]
            return Failure(len(run.timeline.levels) - 1, own[-1] if own else None)
        return None

    def _what_was_seen(self, is_stopping: bool) -> str:
        lines = [describe_step(self.mark.signal, self.mark)] if self.mark else []
        if is_stopping:
            lines.append(f"The script was stopped after {self.steps_seen + 2} steps.")
            if self.mark and self.mark.is_training and not self.validations.count:
                lines.append("No validation was measured. To wait for one, raise --time-limit.")
        return "\n".join(lines)

    def _save_plot(self, lines: MemoryLines) -> None:
        if self._plot is not None:
            try:
                lines.plot().savefig(self._plot, dpi=160)
            except OSError as error:  # the report is worth more than the figure
                print(f"torchdiet: could not write the figure: {error}", file=sys.stderr)


def _describe_failure(failure: Failure, request: str | None, device: torch.device) -> str:
    who = "the backward pass of this line" if failure.in_backward else "this line"
    amount = f"{request} more" if request else "more"
    if failure.line is None:
        return f"Out of memory on {device}: a request for {amount} failed."
    return f"Out of memory on {device}: {who} asked for {amount}.\n  {failure.line}"


def _describe(remedies: list[Remedy]) -> str:
    items = [
        textwrap.fill(
            f"{format_bytes(r.nbytes)}, chapter {r.chapter}: {r.advice}",
            width=100,
            initial_indent="- ",
            subsequent_indent="  ",
        )
        for r in remedies
    ]
    heading = 'Remedies from "Where Did the Memory Go?", each with the memory that it applies to:'
    return "\n".join([heading, *items]) if items else ""
