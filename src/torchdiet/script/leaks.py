"""`torchdiet leaks`: what grows from step to step, and from one validation to the next.

Training and validation are judged apart. A validation may collect its outputs, so within one only
growing graphs count. Whatever it still keeps after the next validation is a leak too.
"""

import contextlib
import sys
from collections.abc import Iterator
from traceback import walk_stack
from types import FrameType
from typing import NamedTuple

from torchdiet.display.units import KiB
from torchdiet.leaks.finder import LeakFinder
from torchdiet.leaks.findings import headline
from torchdiet.leaks.report.leak_report import LeakReport, plain_data
from torchdiet.leaks.watch.history import FEWEST_STEPS
from torchdiet.measure.unwatched import listed
from torchdiet.measure.user_code import UserCode
from torchdiet.script.step_detector import Options, Outcome, StepDetector, describe_step, step_data
from torchdiet.script.step_events import Stack, StepEvent

# Two validations show that nothing grows. To be sure that something does takes more, since the
# best result so far is often kept beside the latest.
_FEWEST_VALIDATIONS, _MOST_VALIDATIONS = 2, 1 + FEWEST_STEPS
_A_FEW_SCORES = KiB  # an epoch that keeps less than this, and no graph, only records its scores
_PHASES = {"loop": "the loop", "forward": "evaluation"}


class _Watch(NamedTuple):
    """A report, and the event that marked its steps."""

    report: LeakReport
    signal: str
    event: StepEvent


class LeaksCommand(StepDetector):
    """One finder watches the steps and then a validation's batches, and another whole epochs."""

    def __init__(self, user: UserCode, options: Options) -> None:
        super().__init__(user, options)
        self._finder = LeakFinder(options.device, options.warmup, user)
        self._epoch_finder = LeakFinder(options.device, 1, user, self._finder.scanner)
        self._epoch_finder.tracker.paused = True
        self._steps: _Watch | None = None  # the latest full watch
        self._batches: _Watch | None = None  # set only if a validation's batches grow
        self._epochs: _Watch | None = None  # and this only if the epochs do
        self._batch_mark: StepEvent | None = None
        self._watched_validations: set[Stack] = set()
        self._is_watching_batches = False
        # The validation whose epochs are being watched, and how many of them came before that.
        self._epoch_mark: StepEvent | None = None
        self._missed = 0
        self._frames_of_step: set[int] = set()

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        with self._epoch_finder, self._finder:
            yield

    def allocation_count(self) -> int:
        return self._finder.tracker.allocation_count + self._epoch_finder.tracker.allocation_count

    def begin(self) -> None:
        self._batches = self._epochs = self._batch_mark = self._epoch_mark = None
        self._is_watching_batches, self._watched_validations, self._missed = False, set(), 0
        if self.mark and self.mark.is_training:
            self._epoch_finder.begin()
        self._finder.begin()

    def end_step(self, after_validation: bool) -> None:
        assert self.mark is not None
        self._frames_of_step = set(map(id, self._user_frames()))
        if self.steps_seen <= self.n_steps:
            self._finder.end_step()
            if self.steps_seen < self.n_steps:
                self._finder.search_early()
            else:
                self._steps = _Watch(self._finder.report(), self.mark.signal, self.mark)
                self._finder.tracker.paused = self.mark.is_training
        if after_validation:
            self._end_batches(None)
            self._end_epoch()

    def validation_call(self, event: StepEvent) -> None:
        # The last validation may be the script's last act. So keep the frames of the functions
        # that run the epochs, with their variables, until it has been judged.
        frames = [frame for frame in self._user_frames() if id(frame) in self._frames_of_step]
        self._epoch_finder.frames = frames
        is_new = event is self.validations.running and event.stack not in self._watched_validations
        if is_new and self.has_trained():
            self._watched_validations.add(event.stack)
            self._batch_mark, self._is_watching_batches = event, True
            self._finder.begin(warmup=1)
        elif self._is_watching_batches and self._batch_mark and event.key == self._batch_mark.key:
            self._finder.end_step()
            if self._finder.history.steps_done > self.options.steps:
                self._end_batches(None, is_whole=True)
            elif self._finder.history.growth().rates.nodes:
                self._finder.search_early()

    def _user_frames(self) -> list[FrameType]:
        frames = walk_stack(sys._getframe(1))
        return [frame for frame, _ in frames if self.user.owns(frame.f_code.co_filename)]

    def _end_batches(self, error: BaseException | None, is_whole: bool = False) -> None:
        if self._is_watching_batches and self._batch_mark:
            rates = self._finder.history.growth().rates
            if rates.nodes or (rates.nbytes and (is_whole or error is not None)):
                self._batches = _Watch(self._finder.report(error), "forward", self._batch_mark)
            self._is_watching_batches, self._finder.tracker.paused = False, True

    def _end_epoch(self) -> None:
        finder, first = self._epoch_finder, self.validations.first
        if self._epoch_mark is not None and first is not self._epoch_mark:
            # A longer validation has appeared, so what was watched until now was only a preview.
            self._epoch_mark, self._epochs, self._missed = first, None, 1
            finder.begin()
        self._epoch_mark, seen = first, self._validations_seen()
        if first is None or not finder.history.steps_done < seen <= _MOST_VALIDATIONS:
            return
        finder.collect_all()
        finder.end_step()
        rates = finder.history.growth().rates
        grows = rates.nodes or rates.nbytes >= _A_FEW_SCORES
        self._epochs = _Watch(finder.report(), "validation", first) if grows else None

    def _keeps_graphs_in_validation(self) -> bool:
        return self._batches is not None and self._batches.report.nodes_per_step > 0

    def has_found_problem(self) -> bool:
        in_steps = self._steps is not None and self._steps.report.leaking
        return in_steps or self._keeps_graphs_in_validation()

    def has_seen_validations(self) -> bool:
        is_suspect = self._epochs is not None and self._epochs.report.leaking
        return self._validations_seen() >= (
            _MOST_VALIDATIONS if is_suspect else _FEWEST_VALIDATIONS
        )

    def _watch_of_steps(self, error: BaseException | None) -> _Watch | None:
        mark, whole = self.mark, self._steps
        if mark is not None and self.steps_seen < self.n_steps:
            partial = self._finder.report(error)
            # A full watch of an inner loop says more than two epochs of the loop around it.
            is_new_phase = whole is None or mark.is_training
            if is_new_phase or partial.complete:
                return _Watch(partial, mark.signal, mark)
        return whole

    def outcome(self, error: BaseException | None, is_stopping: bool) -> Outcome:
        steps = self._watch_of_steps(error)
        is_validating = bool(self.mark and self.mark.is_training and self.validations.running)
        self._end_batches(error)
        if is_validating and error is None and not is_stopping:
            self.validations.end_step()
            self._end_epoch()
        self._epoch_finder.frames = []
        failed_there = is_validating and error is not None
        batches = self._batches if failed_there or self._keeps_graphs_in_validation() else None
        leaks = [w for w in (steps, batches, self._epochs) if w and w.report.leaking]
        shown = leaks[0] if leaks else steps

        judged = []
        if steps and (steps.report.complete or steps.report.leaking):
            judged.append(_PHASES.get(steps.signal, "training"))
        if shown is not steps or self._validations_seen() >= _FEWEST_VALIDATIONS:
            judged.append("validation")
        tracker, device = self._finder.tracker, self.options.device
        unwatched = tuple(at for at in tracker.allocated_bytes if device not in (None, at))
        data = {
            "leaking": bool(leaks),
            "step": shown and step_data(shown.signal, shown.event),
            "report": shown and plain_data(shown.report),
            "unwatched": plain_data(unwatched),
            "judged": judged,
            "validations": self._validations_seen(),
        }
        if shown is None:
            text = (
                "No verdict: no steps were found. No optimizer step, backward call, loop or call "
                "of a model came round twice on the main thread, with new tensors on the watched "
                "--device in between."
            )
            if unwatched:
                text += f" The script had tensors on {listed(unwatched)}: try --device auto."
            return Outcome(False, False, text, data)
        text = self._text(shown, judged, is_stopping, error)
        return Outcome(bool(leaks), shown.report.complete, text, data)

    def _validations_seen(self) -> int:
        return self.validations.count - self._missed if self.mark and self.mark.is_training else 0

    def _text(
        self, shown: _Watch, judged: list[str], is_stopping: bool, error: BaseException | None
    ) -> str:
        report, first, seen = str(shown.report), self.validations.first, self._validations_seen()
        lines = [describe_step(shown.signal, shown.event)]
        if shown.signal == "validation":
            report = f"In this report, a step is a whole epoch.\n{report}"
            lines.append("If you keep only the best few results, this growth ends there.")
        first = shown.event if shown.signal == "forward" else first
        if "validation" in judged:
            place = f", at `{first.line}`" if first and first.line and first != shown.event else ""
            lines.append(f"Judged: {' and '.join(judged)}{place}.")
        elif judged:
            lines.append(f"Judged: {judged[0]} only. {self._unjudged(judged[0], is_stopping)}")
            if seen or is_stopping or error is not None:
                report = report.replace("No leak", f"No leak in {judged[0]}", 1)
        if is_stopping and not self.timed_out:
            lines.append("The script was stopped once enough had been seen.")
        elif not shown.report.complete and not is_stopping and error is None and not seen:
            lines.append("Let the script run for more steps, or lower --warmup.")
        return "\n".join([f"{report}\n", *(line.strip() for line in lines)])

    def _unjudged(self, phase: str, is_stopping: bool) -> str:
        """The sentences on why no validation was judged."""
        seen = "only one ran" if self._validations_seen() else "none ran"
        if self.validations.running and is_stopping:
            seen = f"it was in the middle of one, at `{self.validations.running.line}`"
        if self.timed_out:
            text = (
                f"The script was stopped at the time limit of {self.options.time_limit:g} s. "
                f"Judging validation needs two validations, and {seen}. Raise --time-limit, or "
                "shorten the epochs."
            )
            if self._batches and self._batches.report.leaking:
                text += f" Within a validation, {headline(self._batches.report.findings[0])}"
            return text
        if phase != "training" or is_stopping:
            return ""
        if self._validations_seen():
            return f"Judging validation needs two validations, and {seen}."
        return "It saw no validation. One that runs at every step counts as training."
