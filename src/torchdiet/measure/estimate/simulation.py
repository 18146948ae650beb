"""Running code on fake tensors, which have a shape, a type and a device but no memory."""

from typing import Any

import torch
from torch import Tensor, nn

from torchdiet._torch_private.autograd_graph import current_backward_node
from torchdiet._torch_private.dispatch import OpOverload, operator_name, written_tensors
from torchdiet._torch_private.fake_tensors import NEEDS_VALUES, FakeTensor, FakeTensorMode
from torchdiet._torch_private.pytree import tensors_in
from torchdiet.measure.dry_run import StandInStorages, dry_run, stand_in
from torchdiet.measure.estimate.attribution import Attribution
from torchdiet.measure.storage_tracker import StorageTracker
from torchdiet.measure.timeline import TimelineBuilder

# Tensors up to this many elements are computed for real when their inputs are known, since ordinary
# code often reads such constants: `torch.arange(2, 5).tolist()`, `weights.min() < 0`. The number is
# a round guess. A larger one would let more code run, and cost more real time and memory.
_SMALL = 4096
_SMALL_BYTES = _SMALL * torch.complex128.itemsize  # the same limit for a storage, of any type


def _as_fake(tensor: Tensor) -> Tensor:
    return tensor if isinstance(tensor, FakeTensor) else stand_in(tensor, tensor.device)


class Simulation(StorageTracker):
    """Runs operators on fake tensors, and records what they would have allocated.

    Attributes:
        timeline: The allocations and frees since `start_timeline`.
        attribution: The part of the step and the layer behind each allocation.
    """

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self.timeline, self.attribution = TimelineBuilder(), Attribution()
        self._fake_mode = FakeTensorMode()
        self._operator = "tensor"  # the name of the latest operator, which names its allocations
        self._stand_in_storages: StandInStorages = {}
        # Real storages that an operator should have overwritten with values that are not known.
        self._outdated: set[torch.UntypedStorage] = set()
        # A copy of each real storage that the step has overwritten, from before the first write.
        self._backups: dict[torch.UntypedStorage, torch.UntypedStorage] = {}

    def stand_in(self, tensor: Tensor, *, keep_values: bool = False) -> Tensor:
        """A fake tensor like `tensor` on the simulated device. Views of one storage share one.

        With `keep_values`, a small tensor is replaced by a real copy instead.
        """
        if keep_values and self._has_known_values(tensor):
            # An optimizer keeps its step counts on the CPU, wherever the parameters are.
            is_counter = tensor.is_cpu and tensor.ndim == 0
            made = tensor.detach().to(tensor.device if is_counter else self.device, copy=True)
        else:
            with self._fake_mode:
                made = stand_in(tensor, self.device, self._stand_in_storages)
        self.add_tensors(made)
        if isinstance(tensor, nn.Parameter):
            return nn.Parameter(made, tensor.requires_grad)
        return made.requires_grad_(tensor.requires_grad)

    def start_timeline(self) -> None:
        """Begin the timeline. The stand-ins made so far are its starting level."""
        self.timeline = TimelineBuilder(self.nbytes)

    def close(self) -> None:
        """Undo the step's writes to small real tensors, which it may have reached by a closure."""
        super().close()
        for storage, backup in self._backups.items():
            storage.copy_(backup)

    def allocated(self, key: int, nbytes: int) -> None:
        node = current_backward_node()  # a Function's `ctx`, where an attribute may hide `name`
        self.timeline.allocate(key, nbytes, type(node).name(node) if node else self._operator)
        self.attribution.allocated(key, nbytes)

    def freed(self, key: int) -> None:
        self.timeline.free(key)

    def _has_known_values(self, tensor: Tensor) -> bool:
        if isinstance(tensor, FakeTensor) or tensor.is_meta or tensor.numel() > _SMALL:
            return False
        storage = tensor.untyped_storage()
        return storage.nbytes() <= _SMALL_BYTES and storage not in self._outdated

    def run(self, op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Run an operator on fake tensors, or for real if all its tensors are small and known."""
        inputs = tensors_in((args, kwargs))
        all_real = not any(isinstance(tensor, FakeTensor) for tensor in inputs)
        if op.namespace in ("prim", "profiler") or (op.is_view and all_real):
            return op(*args, **kwargs)  # these read no values and allocate nothing

        self._operator = operator_name(op).lstrip("_")
        self.attribution.note_caller()
        # Random numbers count as unknown, which also leaves the generators untouched.
        is_random = torch.Tag.nondeterministic_seeded in op.tags
        known = not is_random and all(map(self._has_known_values, inputs))
        try:
            with self._fake_mode:
                result = dry_run(op, args, kwargs, _as_fake)
        except NEEDS_VALUES:
            if not known:
                raise
            return op(*args, **kwargs)
        written = written_tensors(op, args, kwargs)
        if known and all(tensor.numel() <= _SMALL for tensor in tensors_in(result)):
            # Batch norm updates its running statistics without declaring that it writes to them.
            for tensor in inputs if "batch_norm" in self._operator else written:
                if (storage := tensor.untyped_storage()) not in self._backups:
                    self._backups[storage] = storage.clone()
            return op(*args, **kwargs)
        self._outdated.update(t.untyped_storage() for t in written if not isinstance(t, FakeTensor))
        return result
