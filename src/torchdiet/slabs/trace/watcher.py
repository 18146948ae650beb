"""Watching the operators of one call on fake tensors, in forward and in backward."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from torchdiet._torch_private.dispatch import by_name, operator_name, written_tensors
from torchdiet._torch_private.pytree import tensors_in
from torchdiet.measure.storage_tracker import StorageTracker
from torchdiet.slabs.rules.cpu_convolution import whole_scratch_bytes

_NEUTRAL = {"detach", "scalar_tensor", "_to_copy"}  # in an elementwise call
# These work element by element, but in some release they or their in-place forms lack the tag.
_UNTAGGED = """
    leaky_relu elu selu celu mish hardtanh hardsigmoid hardswish log_sigmoid_forward abs
    floor_divide
""".split()  # noqa: SIM905
_NEED_CONTIGUOUS = ("softmax", "layer_norm", "group_norm")
# An operator with one of these in its name takes no workspace worth counting. Any other may copy
# its largest input, as `roll` and `median` do.
_LEAN = """
    mm sum mean max min cat stack copy clone fill zero ones full empty arange scalar view pad select
    slice batch_norm attention bernoulli rand normal dropout
""".split()  # noqa: SIM905
_UNKNOWN_COPIES = 2
_PARTIAL_SUMS_BYTES = 2**16  # a GPU keeps one for each block of threads
# The backward of these takes long on fake tensors, and they are seldom computed whole. It gets as
# much as their forward took with its arguments, and room for the arguments' gradients.
_SLOW_TO_FAKE = ("convolution", "batch_norm", "group_norm", "upsample")
# If fake tensors cannot run a backward, it gets room for each gradient and for two temporaries.
_UNKNOWN_BACKWARD_COPIES = 3


class Watcher(StorageTracker):
    """Notes what the operators allocate, write, save and draw.

    Attributes:
        written: The storages that the call has modified.
        saved: The storages that it keeps for backward.
    """

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self.written: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self.saved: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self.is_random = self.is_elementwise = False
        self._ops: list[Any] = []
        self._peak = self._argument_bytes = 0

    def forward(self, call: Callable[[], Any], arguments: list[Tensor]) -> tuple[Any, int]:
        """What the call returns, and the bytes that it allocates and frees again."""
        self.add_tensors(arguments)
        self._argument_bytes = self.nbytes
        with self, torch.autograd.graph.saved_tensors_hooks(self._save, lambda tensor: tensor):
            returned = call()
        ops = [op for op in self._ops if operator_name(op) not in _NEUTRAL]
        self.is_elementwise = bool(ops) and all(map(_is_pointwise, ops))
        return returned, self._peak - self.nbytes

    def backward(self, outputs: list[Tensor], inputs: list[GradientEdge]) -> int:
        """The most that the call's backward allocates."""
        outputs = [output for output in outputs if output.requires_grad]
        if not (outputs and inputs and torch.is_grad_enabled()):
            return 0
        if any(part in operator_name(op) for op in self._ops for part in _SLOW_TO_FAKE):
            return self._peak + self._argument_bytes
        gradients = [torch.empty_like(output) for output in outputs]
        self.add_tensors(gradients)
        self._peak = before = self.nbytes
        try:
            with self:
                torch.autograd.grad(outputs, inputs, gradients, True, allow_unused=True)
        except RuntimeError:
            return _UNKNOWN_BACKWARD_COPIES * self._argument_bytes
        return self._peak - before

    def _save(self, tensor: Tensor) -> Tensor:
        self.saved.add(tensor.untyped_storage())
        return tensor.detach()

    def run(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if op.namespace == "prim":
            return op(*args, **kwargs)
        name, given, written = (
            operator_name(op),
            by_name(op, args, kwargs),
            written_tensors(op, args, kwargs),
        )
        # In training, batch norm updates its running statistics, but its schema does not say so.
        if "batch_norm" in name and given.get("training"):
            written += tensors_in([given.get("running_mean"), given.get("running_var")])
        self.written.update(tensor.untyped_storage() for tensor in written)
        if torch.Tag.nondeterministic_seeded in op.tags:
            self.is_random |= "attention" not in name or given.get("dropout_p", 0) > 0
        self._ops.append(op)
        result = op(*args, **kwargs)
        self.add_tensors(result)
        self._peak = max(self._peak, self.nbytes + _workspace_bytes(op, given, result))
        return result


def _is_pointwise(op: Any) -> bool:
    return torch.Tag.pointwise in op.tags or operator_name(op).rstrip("_") in _UNTAGGED


def _workspace_bytes(op: Any, given: dict[str, Any], result: Any) -> int:
    """An allowance for what a real kernel allocates inside itself, unseen by fake tensors."""
    name, inputs = operator_name(op), tensors_in(given)
    if name == "convolution":
        return whole_scratch_bytes(given["input"], given["weight"], result, given["transposed"])
    if any(part in name for part in _NEED_CONTIGUOUS):
        return sum(tensor.nbytes for tensor in inputs if not tensor.is_contiguous())
    may_cast = _is_pointwise(op) or name in ("sum", "mean")
    if may_cast and isinstance(result, Tensor) and result.is_cpu:
        casts = [
            t for t in inputs if t.itemsize < result.itemsize and t is not given.get("condition")
        ]
        return sum(tensor.numel() for tensor in casts) * result.itemsize  # to a common type
    if name == "sum" and not inputs[0].is_floating_point():  # a GPU casts other types as it reads
        return inputs[0].numel() * result.itemsize + _PARTIAL_SUMS_BYTES
    is_lean = op.is_view or _is_pointwise(op) or any(part in name for part in _LEAN)
    return 0 if is_lean else _UNKNOWN_COPIES * max((t.nbytes for t in inputs), default=0)
