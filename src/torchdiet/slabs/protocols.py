"""All that the planner and the executor know about an operation: `Rule` and `Reduction`.

The implementations are in `rules/`.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from torchdiet.slabs.geometry import Span


class SlabInputs(NamedTuple):
    """What a rule is given to compute one slab of its result.

    Attributes:
        slabs: The slices `have` of each input volume, in slab order.
        operands: The operation's other tensors, whole, such as a weight.
        have: The rule's reach, without the slices that lie outside the volume.
        want: The slices of the result to compute.
        dtype: The type of the result, which autocast may have chosen.
        may_overwrite: Whether nothing else needs the first input.
        gradient_only: Whether the result's values are not needed. See `Rule.can_skip_forward`.
    """

    slabs: Sequence[Tensor]
    operands: Sequence[Tensor]
    have: Span
    want: Span
    dtype: torch.dtype
    may_overwrite: bool = False
    gradient_only: bool = False

    @property
    def slab(self) -> Tensor:
        """The first input, in the type of the result."""
        return self.slabs[0].to(self.dtype)


class SlabSizes(NamedTuple):
    """What a rule is given to predict the memory of one slab.

    Attributes:
        inputs: The bytes of the input slabs together.
        operands: The bytes of the operands together.
        result: The bytes of the slab of the result.
        copies: Whether the input will be padded or cast, which copies it.
    """

    inputs: int
    operands: int
    result: int
    have: Span
    want: Span
    copies: bool
    dtype: torch.dtype
    device: torch.device


class Launches(NamedTuple):
    """About how many kernels an operation starts on a GPU, going by the operators that it calls."""

    forward: int
    backward: int


class Footprint(NamedTuple):
    """The memory that an operation takes when it is computed whole, besides its result.

    Attributes:
        saved_bytes: What it keeps for backward, besides its operands and its result.
        scratch_bytes: What its forward allocates and frees again.
        backward_bytes: The most that its backward allocates, the operands' gradients included.
        saved_operands: The indices of the operands that it keeps for backward.
        saves_result: Whether it keeps its result for backward.
    """

    saved_bytes: int = 0
    scratch_bytes: int = 0
    backward_bytes: int = 0
    saved_operands: tuple[int, ...] = ()
    saves_result: bool = False


class Rule:
    """How one kind of operation computes a slab of its result from slabs of its inputs.

    This base class is the identity. A rule has no backward of its own: `compute` is made of
    ordinary torch operations, and autograd differentiates it one slab at a time.

    Attributes:
        passes: The bytes that it reads and writes, as a multiple of its result's. A rough count
            will do. Every rule must set it, because 0 means that the result is the input itself,
            and so takes no memory.
        multiply_adds: The multiply-adds for each element of its result.
        backward_work: The work of its backward, as a multiple of its forward's. It is 2 where
            backward finds the input's gradient and the weight's.
        launches: The kernels that it starts for each slab.
        summed: For a loss, a meta tensor like the output that it adds up. The result then holds
            only the sums of each slab, and the inputs are not cast to its type.
        worth_storing: Whether the planner should consider storing its result whole.
        can_skip_forward: Whether `compute` can record its backward without computing its result.
        allows_overwrite: Whether the only reader of its result may overwrite that result. It must
            be a new tensor that the rule's own backward does not need.
        can_overwrite: Whether it puts its result in its first input, if it may.
        saves_result: Whether its backward needs its result.
    """

    passes = 0.0
    multiply_adds = 0.0
    backward_work = 2
    launches = Launches(0, 0)
    summed: Tensor | None = None
    worth_storing = False
    can_skip_forward = False
    allows_overwrite = False
    can_overwrite = False
    saves_result = False

    def reach(self, want: Span) -> Span:
        """The input slices that these slices of the result depend on, padding included."""
        return want

    def compute(self, inputs: SlabInputs) -> Tensor:
        """The slices `inputs.want` of the result."""
        return inputs.slab

    def saves_inputs(self, sizes: SlabSizes) -> bool:
        """Whether its backward needs its input slabs."""
        return False

    def saved_bytes(self, sizes: SlabSizes) -> int:
        """An upper bound on what a slab keeps for backward, besides its inputs and its result."""
        return 0

    def scratch_bytes(self, sizes: SlabSizes) -> int:
        """An upper bound on what a slab allocates and frees again, in forward or in backward."""
        return 0

    def copied_bytes(self, sizes: SlabSizes) -> int:
        """What only some slabs take time to write and read again, such as an im2col matrix."""
        return 0

    def signature(self) -> object:
        """A key that is equal for two rules that cost the same on equal shapes."""
        numbers = self.passes, self.multiply_adds, self.saves_result, self.can_overwrite
        return type(self), numbers, self.reach(Span(0, 1)), self.reach(Span(1, 2))


class Accumulator(Protocol):
    """The state of a reduction during one sweep."""

    def add(self, slab: Tensor) -> None:
        """Take in the next slab."""

    def result(self) -> Tensor:
        """The reduction of all the slabs that were added."""


class Reduction(Protocol):
    """A small tensor that depends on every voxel of a volume, such as its mean and variance.

    Attributes:
        launches: The kernels that adding one slab starts.
    """

    launches: int

    def start(self, device: torch.device) -> Accumulator:
        """An empty accumulator."""

    def gradient(self, result: Tensor, grad: Tensor) -> Callable[[Tensor], Tensor]:
        """A function from a slab to a new tensor of its gradient, given `grad` for `result`."""

    def scratch_bytes(self, slab_bytes: int) -> int:
        """An upper bound on what adding a slab allocates, given its size in float32 or wider."""
