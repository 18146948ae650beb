"""What a call would do, found by making it on fake tensors."""

import contextlib
import numbers
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from torchdiet._torch_private.devices import cpu_kernel_settings
from torchdiet._torch_private.dispatch import no_dispatch_modes, plain_torch
from torchdiet._torch_private.fake_tensors import FakeTensorMode
from torchdiet._torch_private.pytree import map_tensors, tensors_in, tree_leaves
from torchdiet.caching import LruCache
from torchdiet.measure.dry_run import stand_in
from torchdiet.patching import no_collections
from torchdiet.slabs.protocols import Footprint
from torchdiet.slabs.trace.watcher import Watcher

# Arguments of these types are told apart by their `repr`, which the cache relies on.
_CONSTANTS = (numbers.Number, str, type(None), type(...), torch.Size)
_TORCH_CONSTANTS = (torch.dtype, torch.device, torch.layout, torch.memory_format)


class CallModes(NamedTuple):
    """The gradient and autocast modes that a call was made in, which its replay must restore."""

    grad_enabled: bool
    device_type: str
    autocast: torch.dtype | None

    @classmethod
    def now(cls, device: torch.device) -> "CallModes":
        """The present modes."""
        kind = device.type if torch.amp.is_autocast_available(device.type) else "cpu"
        dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None
        return cls(torch.is_grad_enabled(), kind, dtype)

    @contextlib.contextmanager
    def restored(self) -> Iterator[None]:
        """Enter these modes again."""
        with torch.set_grad_enabled(self.grad_enabled), self.autocasting():
            yield

    def autocasting(self) -> torch.autocast:
        """A context that enters the autocast mode alone."""
        enabled = self.autocast is not None
        return torch.autocast(self.device_type, self.autocast, enabled, cache_enabled=False)


class FakeResult(NamedTuple):
    """One tensor that a call returns. Arguments are numbered as `distinct_tensors` lists them."""

    like: Tensor
    device: torch.device
    requires_grad: bool
    same_as: int | None  # the argument that is this very tensor
    view_of: int | None  # the argument whose memory it shares


class FakeRun(NamedTuple):
    """Everything that a call does.

    Attributes:
        returned: What it returns, with a meta tensor for each of `results`.
        written: The arguments that it modifies.
        is_random: Whether it draws random numbers.
        is_elementwise: Whether it works element by element, with broadcasting.
    """

    returned: Any
    results: list[FakeResult]
    written: set[int]
    is_random: bool
    is_elementwise: bool
    footprint: Footprint


# Fake tensors are slow, and every step repeats the same calls. This holds several networks' worth.
_cache: LruCache[FakeRun] = LruCache(4096)


def fake_run(
    function: Any, arguments: tuple[Any, Any], requires_grad: list[bool], device: torch.device
) -> FakeRun:
    """What `function(*args, **kwargs)` does.

    Args:
        requires_grad: Whether each of the call's distinct tensors requires a gradient.

    Raises:
        Exception: Whatever the call raises, as it does if it needs the values of a tensor.
    """
    if not all(map(_is_tensor_or_constant, tree_leaves(arguments))):
        raise NotImplementedError("an argument is neither a tensor nor a constant")
    tensors, modes = distinct_tensors(arguments), CallModes.now(device)
    index = {id(tensor): number for number, tensor in enumerate(tensors)}
    key = (
        function,
        modes,
        cpu_kernel_settings(),
        repr(map_tensors(lambda tensor: f"tensor {index[id(tensor)]}", arguments)),
        *((t.shape, t.stride(), t.dtype, t.device) for t in tensors),
        *requires_grad,
    )
    if (known := _cache.get(key)) is not None:
        return known
    layouts = [(meta_like(tensor), tensor.device) for tensor in tensors]
    with no_collections(), no_dispatch_modes(), torch.inference_mode(False), FakeTensorMode():
        fakes = [_fake(*pair, grad) for pair, grad in zip(layouts, requires_grad, strict=True)]
        args, kwargs = map_tensors(lambda tensor: fakes[index[id(tensor)]], arguments)
        with modes.restored(), contextlib.closing(Watcher(device)) as watcher:
            return _cache.put(key, _describe(lambda: function(*args, **kwargs), fakes, watcher))


def _describe(call: Callable[[], Any], fakes: list[Tensor], watcher: Watcher) -> FakeRun:
    """Make the call, whose distinct tensors are `fakes`, and say what it did."""
    layouts = [(fake.shape, fake.stride(), fake.requires_grad) for fake in fakes]
    storages = [fake.untyped_storage() for fake in fakes]
    edges = [get_gradient_edge(fake) for fake in fakes if fake.requires_grad]
    returned, scratch = watcher.forward(call, fakes)
    tensors = tensors_in(returned)
    written = {index for index, storage in enumerate(storages) if storage in watcher.written}
    for index, (fake, (shape, stride, grad)) in enumerate(zip(fakes, layouts, strict=True)):
        sets_requires_grad = fake.requires_grad != grad and index not in written
        if (fake.shape, fake.stride()) != (shape, stride) or sets_requires_grad:
            raise NotImplementedError("it changes an argument's layout or requires_grad")
    results = [
        FakeResult(
            meta_like(tensor),
            tensor.device,
            tensor.requires_grad,
            _index_of(tensor, fakes),
            _index_of(tensor.untyped_storage(), storages),
        )
        for tensor in tensors
    ]
    outputs = distinct_tensors([tensors, [fakes[index] for index in written]])
    made = {tensor.untyped_storage() for tensor in outputs}
    footprint = Footprint(
        sum(storage.nbytes() for storage in set(watcher.saved) - made - set(storages)),
        scratch,
        watcher.backward(outputs, edges),
        tuple(i for i, s in enumerate(storages) if s in watcher.saved and i not in written),
        any(storage in watcher.saved for storage in made),
    )
    kinds = watcher.is_random, watcher.is_elementwise
    return FakeRun(map_tensors(meta_like, returned), results, written, *kinds, footprint)


def hidden_from_checkpoint() -> Any:
    """A context in which tensors are saved as usual, even inside a `checkpoint`.

    A checkpoint would drop them, and expect to get the same ones by running its function again.
    """
    return torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor)


def distinct_tensors(nest: Any) -> list[Tensor]:
    """The tensors among some arguments, each once."""
    return list({id(tensor): tensor for tensor in tensors_in(nest)}.values())


def meta_like(tensor: Tensor) -> Tensor:
    """A meta tensor with the same shape, strides and type, which no mode sees being made."""
    with plain_torch(), torch.inference_mode(False):
        return stand_in(tensor)


def _fake(like: Tensor, device: torch.device, requires_grad: bool) -> Tensor:
    """A fake tensor that is not a leaf, since autograd refuses to modify a leaf in place."""
    size = like.untyped_storage().nbytes() // like.itemsize
    with torch.enable_grad():
        memory = torch.empty(size, dtype=like.dtype, device=device, requires_grad=requires_grad)
        return memory.clone().as_strided_(like.shape, like.stride())


def _index_of(wanted: object, items: Iterable[object]) -> int | None:
    return next((index for index, item in enumerate(items) if item is wanted), None)


def _is_tensor_or_constant(leaf: object) -> bool:
    if isinstance(leaf, slice):
        return all(isinstance(end, int | None) for end in (leaf.start, leaf.stop, leaf.step))
    if isinstance(leaf, Tensor):
        return leaf.layout == torch.strided and not torch.nn.parameter.is_lazy(leaf)
    return isinstance(leaf, _CONSTANTS + _TORCH_CONSTANTS)
