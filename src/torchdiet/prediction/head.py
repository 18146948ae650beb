"""Finding a network's head: a last 1×1×1 convolution, from a few features to many classes.

The head is linear and treats every voxel alike. So the blend of the windows' logits equals the head
of the blend of their features, and the features take a fraction of the memory.
"""

import contextlib
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from torchdiet._torch_private.storages import count_of_writes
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
    modules = net.modules() if isinstance(net, nn.Module) else []
    convs = [module for module in modules if isinstance(module, Conv) and _is_pointwise(module)]
    if not convs or convs[-1].out_channels <= min(conv.in_channels for conv in convs):
        return []
    return [conv for conv in convs if conv.out_channels == convs[-1].out_channels]


def _is_pointwise(conv: Conv) -> bool:
    is_plain = type(conv) in (nn.Conv2d, nn.Conv3d) and "forward" not in vars(conv)
    is_unpadded = isinstance(conv.padding, str) or not any(conv.padding)
    return is_plain and is_unpadded and {*conv.kernel_size, *conv.stride, conv.groups} == {1}


def find_head(candidates: Sequence[Conv], run: Callable[[], object]) -> Conv | None:
    """The candidate whose output is what `run` returns, if there is one.

    During the run, each candidate returns a tiny marker in place of its output. A marker comes back
    untouched only if nothing follows that convolution.
    """
    calls: list[tuple[Conv, Tensor]] = []

    def marking(conv: Conv) -> Callable[[Tensor], Tensor]:
        def forward(input: Tensor) -> Tensor:
            shape = len(input), conv.out_channels, *[1] * len(conv.kernel_size)
            with torch.inference_mode(False):  # or writes to it would not be counted
                calls.append((conv, torch.zeros(shape, dtype=input.dtype, device=input.device)))
            return calls[-1][1]

        return forward

    with contextlib.ExitStack() as stack:
        for conv in candidates:
            stack.enter_context(patched_attribute(conv, "forward", marking(conv)))
        try:
            output = run()
        except Exception:  # a later layer refused a marker. An error of its own will come again.
            return None
    called = [conv for conv, _ in calls]
    for conv, marker in calls:
        if marker is output and not count_of_writes(marker) and called.count(conv) == 1:
            return conv
    return None


def skipping(head: Conv) -> contextlib.AbstractContextManager[None]:
    """A context in which the head returns its input, so that the network returns its features."""
    return patched_attribute(head, "forward", _unchanged)


def _unchanged(input: Tensor) -> Tensor:
    return input
