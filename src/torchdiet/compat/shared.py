"""What the drop-ins have in common."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn

from torchdiet.capabilities import copy_to
from torchdiet.dice.formulas import DiceSums, ratio
from torchdiet.dice.kernels.torch_.definitions import whole_sums
from torchdiet.dice.sums import dice_sums
from torchdiet.dice.task import ActivationName, Task

UserActivation = Callable[[Tensor], Tensor]

_SOFTMAX = (torch.softmax, F.softmax, torch.special.softmax, "softmax")
_SIGMOID = (torch.sigmoid, torch.special.expit, "sigmoid")


class ArgumentError(ValueError, AssertionError):
    """A bad argument. The original's callers expect an AssertionError, and ours a ValueError."""


def recognise(function: Callable[..., Any] | None) -> ActivationName:
    """Return "softmax" or "sigmoid" if that, over the classes, is all that `function` does.

    The function is called on a `torch.fx` proxy, which records each operation. Comparing numbers
    instead would mistake a softmax after a clamp, or with a learned temperature, for a plain one.
    """
    if function is None or isinstance(function, nn.Module):
        if type(function) is nn.Softmax and function.dim == 1:
            return "softmax"
        return "sigmoid" if type(function) is nn.Sigmoid else None
    graph = fx.Graph()
    proxy = fx.Proxy(graph.placeholder("x"), fx.proxy.GraphAppendingTracer(graph))
    try:
        result = function(proxy)
    except Exception:  # `torch.fx` cannot trace the function, so it is no plain activation
        return None
    if not isinstance(result, fx.Proxy) or len(graph.nodes) != 2:
        return None
    call = result.node
    if call.args[:1] != (proxy.node,):
        return None
    named = [v for name, v in call.kwargs.items() if v is not None and name != "_stacklevel"]
    arguments = [*call.args[1:], *named]
    if call.target in _SOFTMAX and arguments == [1]:
        return "softmax"
    return "sigmoid" if call.target in _SIGMOID and not arguments else None


class Activation:
    """Decides whether the kernels can apply a user's activation, or it must run before them."""

    def __init__(self, function: UserActivation | None) -> None:
        # `torch.compile` cannot trace `recognise`, so its answer is stored for compiled calls. A
        # closure may change its behaviour later, so none is stored for it.
        stateless = not getattr(function, "__closure__", None)
        self._function, self._name = function, recognise(function) if stateless else None

    def split(self, function: UserActivation | None, x: Tensor) -> tuple[Tensor, ActivationName]:
        """The arguments for `dice_sums`: `x` and a known activation, or `function(x)` and None."""
        if torch.compiler.is_compiling():
            name = self._name if function is self._function else None
        else:
            name = recognise(function)  # at every call, as the function may depend on some state
        if name == "sigmoid" or (name and x.shape[1] > 1):
            return x, name
        return x if function is None else function(x), None


def sums_of(
    x: Tensor, target: Tensor, activation: ActivationName, mask: Tensor | None, **options: Any
) -> DiceSums:
    """`dice_sums` with its `options`, but accepting what the original losses accept.

    A dense target may hold any values, and a dense target or a mask may need a gradient.
    """
    dense = x.shape[1] == 1 or target.shape == x.shape
    learned = (dense and target.requires_grad) or (mask is not None and mask.requires_grad)
    check = options.pop("check_target") and not dense
    if not (learned and torch.is_grad_enabled()):
        return dice_sums(x, target, activation=activation, mask=mask, check_target=check, **options)
    # The kernels differentiate only the logits, so this case takes plain autograd.
    target = target.reshape(x.shape if dense else (len(x), *x.shape[2:]))
    mask = None if mask is None else mask.expand_as(x)
    task = Task(target, mask, None, activation, **options)
    return DiceSums(whole_sums(x, task, learned=True), task.optional_sums())


def cross_entropy(sums: DiceSums, module: nn.CrossEntropyLoss, from_labels: bool) -> Tensor:
    """The loss of `module`, which must have no label smoothing and reduce by "mean" or "sum"."""
    n_classes = sums.actual.shape[1]
    weights = sums.actual.new_ones(n_classes) if module.weight is None else module.weight
    if weights.shape != (n_classes,):
        shape = tuple(weights.shape)
        raise ValueError(f"weight has shape {shape} but there are {n_classes} classes")
    weights = copy_to(weights.to(sums.actual.dtype), sums.actual.device)
    if from_labels:
        weights = weights * (torch.arange(n_classes, device=weights.device) != module.ignore_index)
    total = (weights * sums.cross_entropy).sum()
    if module.reduction == "sum":
        return total
    # torch divides by the weights of the labels, but by the plain count of dense targets.
    size = (weights * sums.actual).sum() if from_labels else sums.count[:, 0].sum()
    return ratio(total, size, empty=0.0)
