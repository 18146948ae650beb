"""`track_memory`: the true peak of a block of code, and the tensors behind it.

It follows the allocator through PyTorch's profiler. Unlike a dispatch mode, the profiler sees the
workspace inside operators, and does not change how autograd accumulates gradients.
"""

import contextlib
import gc
import sys
import warnings
from collections.abc import Iterator, Mapping
from types import FrameType
from typing import TYPE_CHECKING

import torch

from torchdiet._torch_private.profiler import profiler_is_running
from torchdiet.display.tables import PrintsAsTable, Table
from torchdiet.display.units import format_bytes
from torchdiet.measure.devices import CPU, DeviceLike, measured_on, resolve_device
from torchdiet.measure.peak_lines import MemoryLines
from torchdiet.measure.recordings import CUBLAS_WORKSPACE, CpuRecording, CudaRecording, Recording
from torchdiet.measure.shared_profiler import shared
from torchdiet.measure.timeline import (
    Timeline,
    alive_at,
    describe_peak,
    large_blocks,
    plot_timeline,
)
from torchdiet.measure.unwatched import AcceleratorUse, is_worth_saying, listed
from torchdiet.measure.user_code import UserCode

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class MemoryRun(PrintsAsTable):
    """What `track_memory` measured. Read it after the `with` block has ended.

    Attributes:
        device: The device that was watched.
    """

    _unwatched = ""  # a sentence on what happened on other devices
    _no_lines = ""  # a sentence on why no line is known
    _recording: Recording

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._timeline: Timeline | None = None

    @property
    def timeline(self) -> Timeline:
        """Every allocation and free."""
        if self._timeline is None:
            raise RuntimeError("the measurement is still running; read it after the with block")
        return self._timeline

    @property
    def peak_bytes(self) -> int:
        """The most memory in use at once, tensors from before the block included."""
        return max(self.timeline.levels)

    @property
    def added_bytes(self) -> int:
        """The peak above the start."""
        return self.peak_bytes - self.timeline.levels[0]

    @property
    def retained_bytes(self) -> int:
        """The end above the start. It is negative if the block freed more than it kept.

        On CUDA, a process's first matrix products leave a workspace, which the table names.
        """
        return self.timeline.levels[-1] - self.timeline.levels[0]

    @property
    def lines(self) -> MemoryLines:
        """The peak, split by the line of your code that made each tensor, and by kind of tensor.

        Memory that backward makes is charged to the forward line that caused it.
        """
        return lines_at(self, self.timeline.levels.index(self.peak_bytes), "Peak {}")

    def plot(self, *, title: str | None = None, names: Mapping[str, str] | None = None) -> "Figure":
        """Draw the timeline. `names` replaces operator names: `{"softmax": "probabilities"}`."""
        source = f"{measured_on(self.device)} {self._unwatched}".strip()
        return plot_timeline(self.timeline, source, title, names)

    def _table(self) -> Table:
        if self._timeline is None:
            return Table((), (), f"Still measuring on {self.device}.")
        notes = [measured_on(self.device)]
        if kept := sum(b.nbytes for b in self.timeline.blocks if b.name == CUBLAS_WORKSPACE):
            notes.append(
                f"{format_bytes(kept)} of what was retained is cuBLAS's workspace, which is not a "
                "leak: each thread's first matrix product allocates it, and later ones reuse it."
            )
        rows = [
            (name, format_bytes(sum(block.nbytes for block in blocks)))
            for name, blocks in large_blocks(self.timeline, {})
        ]
        title = f"{describe_peak(self.timeline)} {self._unwatched}".strip()
        return Table(("At the peak, made by", "Size"), rows, title, " ".join(notes))


def _account_for_other_devices(
    run: MemoryRun, host_bytes: int, used: set[torch.device]
) -> set[torch.device]:
    """Note in `run` what it leaves out, and return the devices that are worth a warning."""
    others = used - {run.device}
    left_out = [f"what it allocated on {listed(others)}"] if others else []
    if is_worth_saying(CPU, host_bytes, run.added_bytes):
        left_out.append(f"up to {format_bytes(host_bytes)} of tensors on the cpu")
        if host_bytes > run.added_bytes:  # more than a batch on its way to the GPU
            others.add(CPU)
    if left_out:
        run._unwatched = (
            f"The block was measured on {run.device} only, which leaves out "
            f"{' and '.join(left_out)}."
        )
    return others


def _advice(devices: set[torch.device]) -> str:
    if measurable := sorted(str(device) for device in devices if device.type in ("cpu", "cuda")):
        return f'Use track_memory("{measurable[0]}") for that. The two blocks may nest.'
    return "track_memory follows only a CPU or CUDA. Run the block on the CPU to see its peak."


def lines_at(run: MemoryRun, event: int, title: str) -> MemoryLines:
    """The memory in use after an event of a finished run. `title` has a place for the total."""
    blocks = alive_at(run.timeline, event)
    older = run.timeline.levels[event] - sum(block.nbytes for block in blocks)
    notes = [measured_on(run.device), run._unwatched, run._no_lines]
    source = " ".join(filter(None, notes))
    return MemoryLines(blocks, run._recording.older_at(event, older), title, source)


@contextlib.contextmanager
def tracking(
    device: torch.device, user: UserCode, frame: FrameType
) -> Iterator[tuple[MemoryRun, Recording]]:
    """The work of `track_memory`, for a block that begins in `frame`."""
    run = MemoryRun(device)
    if not shared.owner.acquire(blocking=False):
        raise RuntimeError("another thread is inside track_memory; measure one at a time")
    try:
        if not shared.recordings and profiler_is_running():
            raise RuntimeError("track_memory uses the profiler; move it out of torch.profiler")
        gc.collect()  # or old garbage could be freed in the block, and hide part of its peak
        with shared.paused():
            recording = run._recording = (CpuRecording if device == CPU else CudaRecording)(device)
            if not shared.recordings:
                shared.watched = set()
            shared.watched.add(device)
            shared.recordings.append(recording)
            use = AcceleratorUse()
            shared.follow(user, frame)
        del frame
        if not shared.has_lines:
            run._no_lines = "No lines were followed, as a debugger or a coverage tool was running."
        try:
            yield run, recording
        finally:
            with shared.paused(ending=recording):
                run._timeline = recording.finish()
                missed = _account_for_other_devices(run, recording.host.peak, use.devices())
        if missed := missed - shared.watched:
            # The levels lead through `contextlib` and `track_memory` to the user's line.
            warnings.warn(f"{run._unwatched} {_advice(missed)}", stacklevel=5)
    finally:
        shared.owner.release()


@contextlib.contextmanager
def track_memory(device: DeviceLike = "auto") -> Iterator[MemoryRun]:
    """Measure the memory that PyTorch allocates inside a `with` block.

    The figures include operators' workspace. They leave out NumPy arrays, and on CUDA the
    context and the allocator's cache. On a CPU, tensors that your own threads allocate are
    missed. On CUDA, the totals are the allocator's own, and its peak statistics are reset.

    It watches one device. If the block allocates on another, the result says so. It also warns
    if that is an accelerator, such as a Mac's MPS, or if the host took more than the GPU did.

    Blocks may nest, to watch two devices for example. If the code raises, the run still holds
    what happened until then.

    It follows your lines for `MemoryRun.lines`, which slows Python down: do not time code here.

    Args:
        device: "cpu", "cuda", "cuda:N", or "auto" for CUDA where there is one.

    Raises:
        RuntimeError: If `torch.profiler` is running, or another thread is measuring.

    Example:
        >>> with track_memory("cpu") as run:
        ...     total = torch.ones(1024, 1024).exp().sum()
        >>> run.added_bytes // 2**20
        8
        >>> run.lines[0].nbytes // 2**20
        8
    """
    user = UserCode(sys._getframe(2).f_code.co_filename)  # frame 1 is that of `contextlib`
    with tracking(resolve_device(device), user, sys._getframe(2)) as (run, _):
        yield run
