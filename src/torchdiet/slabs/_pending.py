import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import _SingleLevelFunction
from torch.utils._pytree import tree_leaves, tree_map_only

NO_TORCH_FUNCTION = torch._C._disabled_torch_function_impl


def leaves_of(nested: Any) -> list[Any]:
    """Everything in a nest of lists, tuples and dicts."""
    return tree_leaves(nested)


def map_instances(kind: type, function: Any, nested: Any) -> Any:
    """The same nest, with `function` applied to each instance of `kind`."""
    return tree_map_only(kind, function, nested)


def hollow_tensor(kind: Any, like: Tensor, device: torch.device) -> Any:
    """An instance of a tensor subclass with the shape, strides and type of `like`, and no memory."""
    return Tensor._make_wrapper_subclass(
        kind, like.shape, like.stride(), dtype=like.dtype, device=device
    )


def become(hollow: Tensor, value: Tensor) -> None:
    """Turn one Python object into an alias of `value`, for everyone who holds it.

    `torch.utils.swap_tensors` does the same, but refuses tensors that have weak references.
    """
    alias = torch.ops.aten.alias(value) if value.requires_grad else value.detach()
    hollow.__class__, alias.__class__ = alias.__class__, hollow.__class__
    hollow.__dict__, alias.__dict__ = alias.__dict__, hollow.__dict__
    torch._C._swap_tensor_impl(hollow, alias)


def has_onednn_convolution(dtype: torch.dtype) -> bool:
    """Whether this CPU convolves this type with oneDNN."""
    if not (torch.backends.mkldnn.is_available() and torch._C._get_mkldnn_enabled()):
        return False
    if dtype == torch.bfloat16:
        return torch.ops.mkldnn._is_mkldnn_bf16_supported()
    if dtype == torch.float16:
        return torch.ops.mkldnn._is_mkldnn_fp16_supported()
    return dtype == torch.float32


def current_backward_id() -> int:
    """A number that identifies the running call of `backward`."""
    return torch._C._current_graph_task_id()


def saved_tensor_hooks() -> object:
    """The innermost active pair of `saved_tensors_hooks`, or None."""
    return torch._C._autograd._top_saved_tensors_default_hooks(False)


_interceptors: dict[int, Callable[..., Any]] = {}
_interceptors_lock = threading.Lock()


def _intercepted_apply(cls: Any, *args: Any, **kwargs: Any) -> Any:
    apply = super(_SingleLevelFunction, cls).apply
    if interceptor := _interceptors.get(threading.get_ident()):
        return interceptor(cls.__name__, apply, args, kwargs)
    return apply(*args, **kwargs)


@contextlib.contextmanager
def intercepting_functions(interceptor: Callable[..., Any]) -> Iterator[None]:
    """Send this thread's `autograd.Function` calls to `interceptor(name, apply, args, kwargs)`.

    No torch function mode sees them. The base class is patched, and not `Function.apply` itself,
    so that an alias made earlier, as in `swish = Swish.apply`, is caught too.
    """
    with _interceptors_lock:
        _interceptors[threading.get_ident()] = interceptor
        _SingleLevelFunction.apply = classmethod(_intercepted_apply)  # type: ignore[attr-defined]
    try:
        yield
    finally:
        with _interceptors_lock:
            del _interceptors[threading.get_ident()]
            if not _interceptors:
                del _SingleLevelFunction.apply  # type: ignore[attr-defined]
