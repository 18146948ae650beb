"""The mean of several networks' outputs, over several mirror images of the input."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from torchdiet.prediction.head import Conv, Head, find_head, possible_heads, skipping

Network = Callable[[Tensor], Any]


class Ensemble(nn.Module):
    """Gives the mean logits. Once `skip_heads` has set `head`, it gives features for that instead.

    Args:
        mirror: The spatial axes to flip. Every combination of them is run.
    """

    def __init__(self, nets: Sequence[Network], mirror: Sequence[int]) -> None:
        super().__init__()
        self.nets = tuple(nets)
        self.parts = nn.ModuleList(net for net in nets if isinstance(net, nn.Module))
        self.flips = [
            [2 + axis for axis in axes]
            for count in range(len(mirror) + 1)
            for axes in itertools.combinations(mirror, count)
        ]
        self.head: Head | None = None
        self._convs: tuple[Conv, ...] = ()

    def as_input(self, x: Tensor) -> Tensor:
        """`x` on the networks' device and in their type. A function gets it as it is."""
        tensors = itertools.chain(self.parameters(), self.buffers())
        return x.to(next((tensor for tensor in tensors if tensor.is_floating_point()), x))

    @contextlib.contextmanager
    def evaluating(self) -> Iterator[None]:
        """Turn training and gradients off. Each layer gets its own mode back afterwards."""
        modes = [(module, _is_training(module)) for module in self.modules()]
        try:
            for net in self.parts:
                with contextlib.suppress(NotImplementedError):  # an exported network has one mode
                    net.eval()
            with torch.no_grad():
                yield
        finally:
            for module, mode in modes:  # parents come first, since `train` sets their children too
                if _is_training(module) != mode:
                    module.train(mode)

    def skip_heads(self, x: Tensor) -> None:
        """Leave out the networks' heads from now on, if their features are fewer than the classes.

        To find its head, each network that may have one is run on `x`.
        """
        self.head, self._convs = None, ()
        candidates = [possible_heads(net) for net in self.nets]
        if not all(candidates):
            return
        fewest = sum(min(conv.in_channels for conv in convs) for convs in candidates)
        if fewest >= candidates[0][0].out_channels:
            return
        heads = []
        for net, convs in zip(self.nets, candidates, strict=True):
            if (conv := find_head(convs, functools.partial(_first_output, net, x))) is None:
                return
            heads.append(conv)
        n_features, classes = sum(c.in_channels for c in heads), {c.out_channels for c in heads}
        if len(classes) == 1 and n_features < min(classes):
            self.head, self._convs = Head.mean_of(heads), tuple(heads)

    def forward(self, x: Tensor) -> Tensor:
        """The (B, C, ...) logits or (B, F, ...) features of a batch."""
        if not self.head:
            return self._mean(self.nets, x)
        features = []
        for net, conv in zip(self.nets, self._convs, strict=True):
            with skipping(conv):
                features.append(self._mean([net], x))
        return torch.cat(features, 1) if len(features) > 1 else features[0]

    def _mean(self, nets: Sequence[Network], x: Tensor) -> Tensor:
        runs = list(itertools.product(nets, self.flips))
        total = _checked_output(*runs[0], x)
        if len(runs) > 1:  # this makes a copy, since a network may return a tensor that it keeps
            total = total.to(torch.promote_types(total.dtype, torch.float32)) / len(runs)
        for net, axes in runs[1:]:
            output = _checked_output(net, axes, x)
            if output.shape != total.shape:
                raise ValueError(
                    f"the networks give {total.shape[1]} and {output.shape[1]} classes, "
                    "so they cannot be averaged"
                )
            total.add_(output, alpha=1 / len(runs))
            del output
        return total


def _is_training(module: nn.Module) -> bool:
    return getattr(module, "training", False)  # frozen TorchScript has no such flag


def _first_output(net: Network, x: Tensor) -> Any:
    """With deep supervision, the first output is the one at full resolution."""
    output = net(x.clone())  # a network may write to its input
    return output[0] if isinstance(output, list | tuple) and output else output


def _checked_output(net: Network, axes: list[int], x: Tensor) -> Tensor:
    output = _first_output(net, x.flip(axes) if axes else x)
    if not isinstance(output, Tensor) or not output.is_floating_point():
        kind = output.dtype if isinstance(output, Tensor) else type(output).__name__
        raise TypeError(
            f"the network returned {kind}, not floating-point logits; wrap it in a module whose "
            "forward returns the logits alone"
        )
    if output.ndim != x.ndim or (len(output), *output.shape[2:]) != (len(x), *x.shape[2:]):
        raise ValueError(
            f"the network turned {tuple(x.shape[2:])} voxels into {tuple(output.shape[2:])}, "
            "but predict needs logits for every voxel; choose a window whose size it keeps"
        )
    return output.flip(axes) if axes else output
