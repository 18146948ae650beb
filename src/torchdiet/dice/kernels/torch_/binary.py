"""The terms that take each logit by itself: the binary cross-entropy and the focal term.

x is a chunk's logits and g its dense target. Each function works in the buffers that it is given.
`dice.task` defines the focal term, with its `miss` and its `balance`.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from torchdiet.dice.task import Task

_LINEAR_FROM = 40  # softplus(x) is x from here on, even in float64


def _widened(x: Tensor, buffer: Tensor) -> Tensor:
    """The logits in the working type. 16-bit ones are copied to the buffer."""
    return x if x.dtype == buffer.dtype else buffer.copy_(x)


def _softplus(x: Tensor, beta: float, out: Tensor) -> Tensor:
    """log(1 + exp(beta·x)) / beta. For beta = -1 that is log(sigmoid(x))."""
    return F.softplus(x, beta, _LINEAR_FROM, out=out)  # type: ignore[call-arg]


def sigmoid(x: Tensor, out: Tensor) -> Tensor:
    """The sigmoid, in the working type."""
    return torch.sigmoid(_widened(x, out), out=out)


def cross_entropy(x: Tensor, g: Tensor, out: Tensor) -> Tensor:
    """log(1 + eˣ) - g·x."""
    return _softplus(_widened(x, out), 1, out).addcmul_(x, g, value=-1)


def _miss(x: Tensor, g: Tensor, out: Tensor) -> Tensor:
    return torch.addcmul(x, x, g, value=-2, out=out).sigmoid_()


def _small_power_of_miss(x: Tensor, g: Tensor, gamma: float, out: Tensor) -> Tensor:
    """miss^gamma from its logarithm. Below gamma = 1, the power counts even if miss underflows."""
    torch.addcmul(x, x, g, value=-2, out=out)
    return _softplus(out, -1, out).mul_(gamma).exp_()


def _balance(terms: Tensor, g: Tensor, task: Task) -> Tensor:
    """Multiply the terms by their balance a + b·g, divided by `focal_scale`."""
    a, b = task.focal_balance()
    if b == 0:
        return terms
    return terms.addcmul_(terms, g, value=b / a) if a else terms.mul_(g)


def focal_scale(task: Task) -> float:
    """The factor that the next two functions leave out, to save an operator in each chunk."""
    a, b = task.focal_balance()
    return a or b


def focal(x: Tensor, g: Tensor, task: Task, out: Tensor, spare: Tensor) -> Tensor:
    """balance · miss^gamma · cross-entropy."""
    gamma = task.focal_gamma or 0
    power = (
        _miss(x, g, spare).pow_(gamma) if gamma >= 1 else _small_power_of_miss(x, g, gamma, spare)
    )
    return _balance(cross_entropy(x, g, out).mul_(power), g, task)


def focal_slope(x: Tensor, g: Tensor, task: Task, miss: Tensor, rest: Tensor) -> Tensor:
    """The derivative of `focal`, which overwrites g. `miss` and `rest` are spare buffers.

    By the product rule it is balance · miss^gamma · (sigmoid(x) - rest), where
    rest = g - gamma·(1 - 2g)·(1 - miss)·cross-entropy.
    """
    gamma = task.focal_gamma or 0
    cross_entropy(x, g, rest)
    rest.addcmul_(rest, _miss(x, g, miss), value=-1).addcmul_(rest, g, value=-2)
    torch.add(g, rest, alpha=-gamma, out=rest)
    power = miss.pow_(gamma) if gamma >= 1 else _small_power_of_miss(x, g, gamma, miss)
    _balance(power, g, task)
    return sigmoid(x, out=g).sub_(rest).mul_(power)
