"""Finding a network's head: a last 1×1×1 convolution, from a few features to many classes.

The head is linear and treats every voxel alike. So the blend of the windows' logits equals the head
of the blend of their features, and the features take a fraction of the memory.
"""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from torchdiet._torch_private.compiled import may_be_compiled, running_eagerly
from torchdiet._torch_private.pytree import tensors_in
from torchdiet.patching import patched_attribute

Conv = nn.Conv2d | nn.Conv3d


class Head(NamedTuple):
    """logits = weight · features + bias, with a (C, F) weight."""

    weight: Tensor
    bias: Tensor

    @classmethod
    def mean_of(cls, convs: Sequence[Conv]) -> "Head":
        """The head that takes the features of all these, one after another, to their mean."""
        dtype = torch.promote_types(convs[0].weight.dtype, torch.float32)
        weights = [conv.weight.flatten(1).to(dtype) for conv in convs]
        biases = [conv.bias.to(dtype) for conv in convs if conv.bias is not None]
        bias = sum(biases, weights[0].new_zeros(len(weights[0])))
        return cls(torch.cat(weights, 1) / len(convs), bias / len(convs))

    def write_logits(self, features: Tensor, out: Tensor) -> None:
        """Fill contiguous (slices, C, H, W) logits from (slices, F, H, W) features."""
        weight, bias = self.weight.to(out).expand(len(out), -1, -1), self.bias.to(out)[:, None]
        torch.baddbmm(bias, weight, features.flatten(2), out=out.flatten(2))


def possible_heads(net: object) -> list[Conv]:
    """The pointwise convolutions like the network's last one, if that adds channels."""
    modules = list(net.modules()) if isinstance(net, nn.Module) else []
    if any(isinstance(module, torch.jit.ScriptModule) for module in modules):
        return []  # `find_head` cannot see what TorchScript does
    convs = [module for module in modules if isinstance(module, Conv) and _is_pointwise(module)]
    if not convs or convs[-1].out_channels <= min(conv.in_channels for conv in convs):
        return []
    return [conv for conv in convs if conv.out_channels == convs[-1].out_channels]


def _is_pointwise(conv: Conv) -> bool:
    is_plain = type(conv) in (nn.Conv2d, nn.Conv3d) and "forward" not in vars(conv)
    is_unpadded = isinstance(conv.padding, str) or not any(conv.padding)
    return is_plain and is_unpadded and {*conv.kernel_size, *conv.stride, conv.groups} == {1}


def find_head(candidates: Sequence[Conv], run: Callable[[], object]) -> Conv | None:
    """The candidate whose output is what `run` returns, and which nothing reads, if there is one.

    During the run, each candidate returns a tiny marker in place of its output. If the network
    computes with a marker, that candidate is no head, and the run starts again without it.
    """
    candidates = list(candidates)
    while candidates:
        markers = _Markers()
        with contextlib.ExitStack() as stack:
            for conv in candidates:
                stack.enter_context(patched_attribute(conv, "forward", markers.in_place_of(conv)))
            if may_be_compiled():  # compiled code would hide what it does with a marker
                stack.enter_context(running_eagerly())
            try:
                with markers:
                    return markers.maker_of(run())
            except Exception:  # an error of the network's own will come again in the real run
                if markers.used is None:
                    return None
                candidates.remove(markers.used)
    return None


class _Markers(TorchFunctionMode):
    """Makes the markers, and stops the network as soon as it computes with one."""

    # These ask about a tensor, or return it as it is when there is nothing to convert.
    _HARMLESS = frozenset({"__get__", "size", "dim", "contiguous", "float", "to"})

    def __init__(self) -> None:
        super().__init__()
        self._made: list[tuple[Conv, Tensor]] = []
        self.used: Conv | None = None

    def in_place_of(self, conv: Conv) -> Callable[[Tensor], Tensor]:
        def forward(input: Tensor) -> Tensor:
            shape = len(input), conv.out_channels, *[1] * len(conv.kernel_size)
            self._made.append((conv, torch.zeros(shape, dtype=input.dtype, device=input.device)))
            return self._made[-1][1]

        return forward

    def maker_of(self, output: object) -> Conv | None:
        """The convolution that returned this marker, if it ran only once."""
        convs = [conv for conv, _ in self._made]
        found = (conv for conv, marker in self._made if marker is output and convs.count(conv) == 1)
        return next(found, None) if self.used is None else None

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> object:
        inputs = tensors_in((args, kwargs))
        for conv, marker in self._made:
            if any(tensor is marker for tensor in inputs):
                if getattr(func, "__name__", "") in self._HARMLESS:
                    result = func(*args, **kwargs or {})
                    if result is marker or not isinstance(result, Tensor):
                        return result
                self.used = conv
                raise RuntimeError("the network computes with this convolution's output")
        return func(*args, **kwargs or {})


def skipping(head: Conv) -> contextlib.AbstractContextManager[None]:
    """A context in which the head returns its input, so that the network returns its features."""
    return patched_attribute(head, "forward", _unchanged)


def _unchanged(input: Tensor) -> Tensor:
    return input
