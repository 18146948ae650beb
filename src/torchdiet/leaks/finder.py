"""Take a run through the three stages: watch its steps, explain what grows, and report."""

import gc
from collections.abc import Sequence
from types import FrameType
from typing import Self

import torch

from torchdiet._torch_private.dispatch import plain_torch
from torchdiet.leaks.explain.reference_cycles import GarbageLog
from torchdiet.leaks.explain.search import explain_growth, freed_before_the_search
from torchdiet.leaks.explain.variables import program_heap
from torchdiet.leaks.findings import Finding
from torchdiet.leaks.report.devices import lasting_rates, summarise_devices, unwatched_note
from torchdiet.leaks.report.leak_report import LeakReport
from torchdiet.leaks.report.notes import lookalike_notes
from torchdiet.leaks.watch.allocations import AllocationTracker
from torchdiet.leaks.watch.collector import TensorScanner
from torchdiet.leaks.watch.history import FEWEST_STEPS, History
from torchdiet.leaks.watch.trends import Growth, Rates
from torchdiet.measure.graphs.walk import follow_graphs
from torchdiet.measure.user_code import UserCode
from torchdiet.patching import no_collections

# A first step often imports modules. If it leaves more new objects than this, they are frozen too,
# or every later scan would visit them. The number is a round guess.
_MANY_OBJECTS = 5000


class LeakFinder:
    """Watches this thread's operators inside a `with` block.

    Call `begin` before the first step, `end_step` after each step, and then `report`.

    Args:
        device: Whose tensors to count, or None for those of every device.
        warmup: The number of first steps that do not count towards the verdict.
        user: Tells the user's files from those of libraries.
        scanner: The scanner of another finder that watches at the same time.

    Attributes:
        step_function: The user's step, if it is a function. The search starts from its variables.
        frames: Functions whose variables are searched even after they have returned.
    """

    step_function: object = None
    frames: Sequence[FrameType] = ()

    def __init__(
        self,
        device: torch.device | None,
        warmup: int,
        user: UserCode,
        scanner: TensorScanner | None = None,
    ) -> None:
        self.tracker, self.scanner = AllocationTracker(device, user), scanner or TensorScanner()
        self._warmup, self._user = warmup, user

    def __enter__(self) -> Self:
        self.tracker.__enter__()
        return self

    def __exit__(self, *_: object) -> None:
        self.scanner.unfreeze()
        self.tracker.close()
        self.tracker.__exit__(None, None, None)

    def collect_all(self) -> None:
        """Collect all garbage. `end_step` is quicker, as it skips objects older than this call."""
        self.scanner.unfreeze()
        gc.collect()
        self.scanner.freeze()

    def begin(self, warmup: int | None = None) -> None:
        """Forget any steps so far, and take the first snapshot. `warmup` replaces the usual one."""
        self.collect_all()
        self.tracker.paused = False
        self.history = History(self._warmup if warmup is None else warmup)
        self._garbage = GarbageLog()
        self._early_findings: list[Finding] = []
        with plain_torch():
            self.tracker.add_scanned(follow_graphs(self.scanner.tensors())[0], [])
        self.tracker.restart()
        self.end_step()

    def pause(self) -> None:
        """Stop watching, so that the rest of the `with` block runs almost at full speed."""
        self.tracker.paused = True
        self.scanner.unfreeze()

    def end_step(self) -> None:
        """Collect garbage, and take a snapshot of what is still alive.

        The tracker knows the storages that operators made. A scan adds graph nodes, and storages
        that were made in other ways.
        """
        with plain_torch(), no_collections():
            self._garbage.collect(self.tracker)
            if self.tracker.step == 1 and len(gc.get_objects()) > _MANY_OBJECTS:
                self.scanner.freeze()
            nodes = self.tracker.add_scanned(*follow_graphs(self.scanner.tensors()))
        self.history.record(self.tracker, nodes)
        self.tracker.next_step()

    def search_early(self) -> None:
        """Search for holders after steps 1, 2, 4, 8 and so on, and once a verdict is possible.

        The holder may be a local variable that no longer exists when the report is made.
        """
        done = self.history.steps_done
        is_due = done.bit_count() == 1 or done == self.history.warmup + FEWEST_STEPS
        if is_due and (growth := self.history.growth()):
            self._early_findings = self._search(growth, None, final=False)

    def _search(self, growth: Growth, error: BaseException | None, final: bool) -> list[Finding]:
        """Find the holders. Only the final search takes the time to go on into libraries."""
        with plain_torch(), no_collections():  # its many small objects would start collections
            heap = program_heap(self._user, self.step_function, error, self.frames)
            return explain_growth(heap, growth, self.tracker, self.scanner.tensors(), final)

    def report(self, error: BaseException | None = None) -> LeakReport:
        """Judge the steps so far. If an `error` ended the run, its frames are searched too."""
        growth, findings, early = self.history.growth(), [], self._early_findings
        if growth:
            findings = self._search(growth, error, final=True)
            if not any(f.holder for f in findings) and any(f.holder for f in early):
                findings = early
            findings = findings or [freed_before_the_search(growth.rates)]
        rates = lasting_rates(growth, findings)
        leaking = any(map(any, rates.values()))

        findings = [*findings, *self._garbage.findings()]
        findings.sort(key=lambda f: (not f.leak, -f.bytes_per_step, -f.nodes_per_step))
        judged = self.history.snapshots[growth.start :]
        devices = summarise_devices(judged, self.tracker.watched, rates)
        notes = lookalike_notes(self.history.snapshots[0], judged, leaking, early)
        if note := unwatched_note(devices, leaking):
            notes["unwatched"] = note
        return LeakReport(
            devices[0].live_bytes,
            devices[0].live_tensors,
            tuple(snapshot.nodes for snapshot in judged),
            devices[0].device,
            devices[0].bytes_per_step,
            devices[0].tensors_per_step,
            rates.get(None, Rates()).nodes,
            findings=tuple(findings),
            notes=notes,
            complete=self.history.complete,
            devices=devices,
        )
