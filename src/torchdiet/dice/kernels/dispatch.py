"""Choosing a back end for each call, for plain logits and for `DiceHead` alike."""

from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor

from torchdiet.dice.kernels.numba_.backend import NumbaBackend
from torchdiet.dice.kernels.protocol import Backend, Head
from torchdiet.dice.kernels.torch_.backend import TorchBackend
from torchdiet.dice.kernels.triton_.backend import TritonBackend
from torchdiet.dice.task import Task

BackendName = Literal["auto", "torch", "numba", "triton"]
# "auto" tries these from last to first.
BACKENDS: dict[str, type[Backend]]
BACKENDS = {"torch": TorchBackend, "numba": NumbaBackend, "triton": TritonBackend}


def check_backend(name: str, device: torch.device | None = None) -> None:
    """Refuse a back end that does not exist, or that cannot run on `device`."""
    if name not in ("auto", *BACKENDS):
        raise ValueError(f"unknown backend {name!r}; choose from auto, {', '.join(BACKENDS)}")
    if name != "auto" and device is not None:
        BACKENDS[name].check_device(device)


def choose(name: str, inputs: Sequence[Tensor], task: Task) -> Backend:
    """The first candidate that accepts the call. The last is torch, which accepts every call.

    Here and below, `inputs` holds either the logits or the three tensors of a `Head`.
    """
    logits = inputs[0]
    if len(inputs) > 1:  # the head's logits do not exist, so a view with their shape stands in
        (batch, _, *sides), n_classes = inputs[0].shape, len(inputs[1])
        logits = inputs[0].as_strided((batch, n_classes, *sides), [0] * inputs[0].ndim)
    candidates = reversed(BACKENDS) if name == "auto" else (name, "torch")
    backends = (BACKENDS[candidate](by_name=candidate == name) for candidate in candidates)
    return next(backend for backend in backends if backend.accepts(logits, task))


def add_sums(inputs: Sequence[Tensor], task: Task, sums: Tensor, backend: str) -> None:
    """Add the sums of the inputs to `sums`, (9, B, C)."""
    if len(inputs) == 1:
        choose(backend, inputs, task).forward(inputs[0], task, sums)
    else:
        choose(backend, inputs, task).head_forward(Head(*inputs), task, sums)


def fill_gradients(
    inputs: Sequence[Tensor], task: Task, grad_sums: Tensor, grads: Sequence[Tensor], backend: str
) -> None:
    """The backward of `add_sums`, which writes the gradient of each input to `grads`."""
    if len(inputs) == 1:
        choose(backend, inputs, task).backward(inputs[0], task, grad_sums, grads[0])
    else:
        choose(backend, inputs, task).head_backward(Head(*inputs), task, grad_sums, Head(*grads))
