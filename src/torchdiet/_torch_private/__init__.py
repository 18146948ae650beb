"""Every use of a private PyTorch API, behind names that say what it is for.

Each module covers one concern, and a feature imports only the modules that it needs. If a PyTorch
release moves a name, the features that need it raise an error that gives the torch version, and the
others keep working. The Dice loss needs none.

    autograd_functions.py   intercepting custom `autograd.Function`s
    autograd_graph.py       the nodes of autograd's graph, and what they hold
    copy_on_write.py        lazy clones
    devices.py              oneDNN's support for a type, and the moment at which CUDA starts
    dispatch.py             dispatch modes, and the operators that they see
    exporting.py            whether the running code is being exported
    fake_tensors.py         tensors with a shape and a device but no memory
    module_calls.py         how `nn.Module` is called and named
    module_proxy.py         a module that stands in for another
    module_tables.py        where `nn.Module` keeps its parts and its hooks
    profiler.py             the profiler's record of allocations
    profiler_marks.py       named moments among the profiler's events
    pytree.py               tensors inside nested containers
    storages.py             the memory under a tensor
    subclasses.py           tensor subclasses with no memory of their own
    transforms.py           the transforms of `torch.func`

To use another private name, bind it under `with private_api():` in the module for its concern. If
it is an attribute of an object, check for it there with `require`. Both happen at import, and cost
nothing per call. If no object is at hand then, read the attribute under `private_api()` where it is
used. Then test what the name does in `tests/test_torch_private.py`.
"""

import contextlib
import operator
from collections.abc import Iterator

import torch


@contextlib.contextmanager
def private_api() -> Iterator[None]:
    """Turn a missing private name into an error that says what happened and what to do."""
    try:
        yield
    except (AttributeError, ImportError) as error:
        if getattr(error, "name", None) == __name__:  # an inner block has explained it already
            raise
        raise ImportError(
            f"this feature of torchdiet needs a private part of PyTorch that torch "
            f"{torch.__version__} does not have ({error}). Upgrade torchdiet, or install an "
            "earlier torch. Features that do not need it, such as the Dice loss, still work",
            name=__name__,
        ) from error


@private_api()
def require(owner: object, *names: str) -> None:
    """Check at import that a class or a sample object has these attributes."""
    operator.attrgetter(*names)(owner)
