"""`estimate`: the peak memory of a step, without allocating it."""

import contextlib
import itertools
import traceback
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from torchdiet._torch_private.dispatch import no_dispatch_modes
from torchdiet._torch_private.fake_tensors import NEEDS_VALUES
from torchdiet.display.tables import PrintsAsTable, Table
from torchdiet.display.units import format_bytes
from torchdiet.measure.devices import DeviceLike, resolve_device
from torchdiet.measure.estimate.simulation import Simulation
from torchdiet.measure.estimate.step import ModelStep, own_loss
from torchdiet.measure.module_state import refuse_lazy_parameters, restoring_used_modules
from torchdiet.measure.timeline import Timeline, describe_peak, plot_timeline

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MOST_LAYERS = 10  # in a plot, and half as many in a table: a round number that stays readable
PREDICTED = (
    f"Predicted from fake tensors with torch {torch.__version__}; "
    "leaves out workspace and the CUDA context."
)


@dataclass(frozen=True, repr=False)
class Estimate(PrintsAsTable):
    """What `estimate` predicted. It leaves out operators' workspace and the CUDA context.

    Attributes:
        timeline: Every predicted allocation and free.
        parts: The peak in bytes, split into "parameters" (with buffers), "gradients" (of the
            parameters), "optimizer", "inputs" (with the target), "activations" (with their own
            gradients) and "loss".
        layers: The activations at the peak, by the layer that made them, heaviest first.
    """

    timeline: Timeline
    parts: Mapping[str, int] = field(default_factory=dict)
    layers: Mapping[str, int] = field(default_factory=dict)

    @property
    def peak_bytes(self) -> int:
        """The total at the peak: parameters, inputs, activations, gradients, optimizer state."""
        return max(self.timeline.levels)

    @property
    def added_bytes(self) -> int:
        """The peak above what exists before the step: parameters, buffers and inputs."""
        return self.peak_bytes - self.timeline.levels[0]

    def plot(self, *, title: str | None = None, names: Mapping[str, str] | None = None) -> "Figure":
        """Draw the timeline. `names` replaces operator names: `{"softmax": "probabilities"}`."""
        return plot_timeline(self.timeline, PREDICTED, title, names)

    def plot_layers(self, *, title: str | None = None) -> "Figure":
        """Draw the heaviest layers beside the other parts of the peak."""
        from torchdiet.display import figures

        heaviest = dict(itertools.islice(self.layers.items(), _MOST_LAYERS))
        rest = dict(self.parts)
        others = {"all other layers": rest.pop("activations") - sum(heaviest.values())}
        bars = {name: nbytes for name, nbytes in (heaviest | others | rest).items() if nbytes}
        title = title or f"What makes the peak of {format_bytes(self.peak_bytes)}"
        return figures.bars(bars, title=title, source=PREDICTED, label="at the peak")

    def _table(self) -> Table:
        rows = []
        for part, nbytes in self.parts.items():
            rows.append((part, format_bytes(nbytes)))
            if part == "activations":
                heaviest = itertools.islice(self.layers.items(), _MOST_LAYERS // 2)
                rows += [(f"– of which {name}", format_bytes(size)) for name, size in heaviest]
        return Table(("At the peak", "Size"), rows, describe_peak(self.timeline), PREDICTED)


@contextlib.contextmanager
def _naming_lines_that_need_values() -> Iterator[None]:
    """Replace the error that a fake tensor has no values by one that names the user's line."""
    try:
        yield
    except (RuntimeError, TypeError) as error:
        # `.numpy()` fails before it reaches an operator, with an error of its own.
        if not isinstance(error, NEEDS_VALUES) and ".numpy()" not in str(error):
            raise
        libraries = (Path(torch.__file__).parent, Path(__file__).parents[2])
        stack = traceback.extract_tb(error.__traceback__)
        # From the first dispatch mode on, the frames only pass the operator along.
        frames = list(itertools.takewhile(lambda f: f.name != "__torch_dispatch__", stack))
        users = [f for f in frames if not any(map(Path(f.filename).is_relative_to, libraries))]
        frame = (users or frames)[-1]
        raise RuntimeError(
            f"cannot estimate code that depends on tensor values, as {frame.filename}, "
            f"line {frame.lineno}, does:\n    {frame.line}\n"
            "Fake tensors have shapes but no values. Skip that line for the estimate, "
            "or measure a smaller input with track_memory."
        ) from error


def estimate(
    model: Callable[..., Any],
    *inputs: Any,
    target: Any = None,
    loss: Callable[[Any, Any], Tensor] | None = None,
    optimizer: torch.optim.Optimizer | None = None,
    autocast: torch.dtype | None = None,
    train: bool = True,
    device: DeviceLike = None,
) -> Estimate:
    """Predict the peak memory of one step by running it on fake tensors.

    The step runs on a copy, so the model, the optimizer and the random state stay as they were.
    A module that is reached through a function is not copied, but is put back afterwards.
    Operators' workspace is left out; for a narrow convolutional network on a CPU, it can
    exceed the tensors themselves.

    Args:
        model: A module, which may be wrapped by `slabwise`, or any function of tensors.
        *inputs: Its arguments. Only shapes and types matter, so `device="meta"` tensors will do.
        target: The second argument of `loss`, or of the loss that `slabwise` was given.
        loss: Called as `loss(output, target)`. Without it, backward starts from the output's sum.
        optimizer: Include its state and its update. The figure is then that of a second step,
            when the state already exists.
        autocast: Run forward and the loss under `torch.autocast` with this type.
        train: If False, predict inference: `eval()`, `no_grad()` and no backward.
        device: The device whose rules apply. By default CUDA if a parameter or an input is
            there, and otherwise the CPU.

    Raises:
        RuntimeError: If the code needs a tensor's values. The message names the line.

    Example:
        >>> volume = torch.empty(1, 1, 512, 512, 64, device="meta")
        >>> estimate(torch.nn.Conv3d(1, 32, 3, padding=1), volume).peak_bytes // 2**30
        2
    """
    if target is not None and loss is None and own_loss(model) is None:
        raise ValueError(
            "target was given without a loss; pass loss=, called as loss(output, target)"
        )
    step = ModelStep(model, inputs, target, loss, optimizer)
    refuse_lazy_parameters(step.variables())
    if device is None:
        device = next((tensor.device for tensor in step.variables() if tensor.is_cuda), "cpu")
    where = resolve_device(device)
    precision = torch.autocast(where.type, autocast, enabled=autocast is not None)

    # A surrounding `memory_limit` must not take fake tensors for real ones.
    with no_dispatch_modes(), contextlib.closing(Simulation(where)) as simulation:
        step = step.copy_into(simulation)
        if isinstance(step.model, nn.Module):
            step.model.train(train)
        simulation.start_timeline()
        with (
            restoring_used_modules(ignored=step.layers()),  # a function's modules are not copied
            _naming_lines_that_need_values(),
            torch.set_grad_enabled(bool(train)),
            simulation,
        ):
            if train:
                # An optimizer makes its state in the first step, so the second has the peak.
                for _ in range(1 if optimizer is None else 2):
                    step.train(simulation, precision)
            else:
                with precision:
                    step.forward(simulation)
        timeline = simulation.timeline.build()
        return Estimate(timeline, *simulation.attribution.at_peak(timeline))
