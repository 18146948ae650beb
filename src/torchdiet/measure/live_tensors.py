"""Finding the tensors that are alive at one moment, including those that only autograd holds."""

import collections
import gc
import itertools
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from torchdiet._torch_private.autograd_graph import autograd_links
from torchdiet._torch_private.dispatch import plain_torch
from torchdiet._torch_private.pytree import tensors_in
from torchdiet._torch_private.storages import address_of, storages_of
from torchdiet.measure.devices import has_memory
from torchdiet.measure.graphs.walk import follow_graphs
from torchdiet.measure.timeline import GRADIENTS, OPTIMIZER_STATE, PARAMETERS

# The kind and the size of storages, by their device and address.
ModelTensors = dict[tuple[torch.device, int], tuple[str, int]]


def with_subclasses(*bases: type) -> set[type]:
    """These classes, and every class that derives from one of them."""
    kinds = list(bases)
    for kind in kinds:
        kinds += kind.__subclasses__()
    return set(kinds)


def _instances_of(*bases: type) -> list[Any]:
    kinds = with_subclasses(*bases)
    # `isinstance` is slow on a million objects, and runs the code of other libraries' proxies.
    objects = gc.get_objects()
    return list(itertools.compress(objects, map(kinds.__contains__, map(type, objects))))


def python_tensors() -> list[Tensor]:
    """The tensors that the garbage collector knows of."""
    return _instances_of(Tensor)


def storages_under(tensors: list[Tensor]) -> list[torch.UntypedStorage]:
    """The storages of these tensors, each once."""
    with plain_torch():
        return list(dict.fromkeys(storage for tensor in tensors for storage in storages_of(tensor)))


def live_storages(device: torch.device | None = None) -> list[torch.UntypedStorage]:
    """The memory under every live tensor. The list keeps it alive, so drop it after reading.

    The garbage collector alone is not enough: a tensor saved for backward, or a `.grad` that
    nobody has read, has no Python object. So gradients and graphs are followed too. With no
    `device`, all real memory counts.
    """
    storages = storages_under(follow_graphs(python_tensors())[0])
    storages = [s for s in storages if has_memory(s.device) and device in (None, s.device)]
    with plain_torch():
        # Lazy clones and arrays from NumPy are separate storages over the same memory.
        distinct = {(s.device, address_of(s), s.nbytes()): s for s in storages}
    return list(distinct.values())


def live_bytes() -> collections.Counter[torch.device]:
    """The bytes of live tensors on each device."""
    sizes: collections.Counter[torch.device] = collections.Counter()
    for storage in live_storages():
        sizes[storage.device] += storage.nbytes()
    return sizes


def model_tensors() -> ModelTensors:
    """Every live parameter, with its gradient, and the state of every optimizer."""
    found = _instances_of(nn.Parameter, Optimizer)
    optimizers = [vars(item) for item in found if isinstance(item, Optimizer)]
    parameters = tensors_in([found, [fields.get("param_groups") for fields in optimizers]])
    with plain_torch():
        kinds = {
            OPTIMIZER_STATE: tensors_in([list(o.get("state", {}).values()) for o in optimizers]),
            GRADIENTS: tensors_in([autograd_links(tensor)[1] for tensor in parameters]),
            PARAMETERS: parameters,
        }
        return {
            (storage.device, address_of(storage)): (kind, storage.nbytes())
            for kind, tensors in kinds.items()
            for storage in storages_under(tensors)
            if has_memory(storage.device)
        }
