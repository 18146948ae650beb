"""The networks of the "Will it fit?" calculator.

The book builds without MONAI and nnU-Net, so one small class imitates both of their U-Nets.
A test checks that it needs the same memory as they do.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torchdiet.unet import UNet3d


def _layers(in_channels: int, out_channels: int, stride: int = 1) -> nn.Sequential:
    conv = nn.Conv3d(in_channels, out_channels, 3, stride, padding=1)
    norm = nn.InstanceNorm3d(out_channels, affine=True)
    return nn.Sequential(conv, norm, nn.LeakyReLU(inplace=True))


def _block(in_channels: int, width: int, stride: int = 1) -> nn.Sequential:
    """A convolution, an instance norm and a leaky ReLU, and then the same three layers again."""
    return nn.Sequential(_layers(in_channels, width, stride), _layers(width, width))


class _PeerUNet(nn.Module):
    """MONAI's BasicUNet if `pooled`, and otherwise nnU-Net's PlainConvUNet."""

    def __init__(self, widths: Sequence[int], classes: int, *, pooled: bool) -> None:
        super().__init__()
        self.pooled = pooled
        pairs = list(itertools.pairwise(widths))
        self.stem = _block(1, widths[0])
        self.down = nn.ModuleList(
            nn.Sequential(nn.MaxPool3d(2), _block(a, b)) if pooled else _block(a, b, stride=2)
            for a, b in pairs
        )
        self.upsample = nn.ModuleList(nn.ConvTranspose3d(b, a, 2, 2) for a, b in pairs[::-1])
        self.up = nn.ModuleList(_block(2 * a, a) for a, _ in pairs[::-1])
        self.head = nn.Conv3d(widths[0], classes, 1)

    def forward(self, x: Tensor) -> Tensor:
        levels = [self.stem(x)]
        for down in self.down:
            levels.append(down(levels[-1]))
        # Without gradients, the peak depends on which tensors the real networks keep a name for.
        decoded = [levels[-1]]
        for upsample, up, skip in zip(self.upsample, self.up, reversed(levels[:-1]), strict=True):
            x = upsample(decoded[-1])
            if self.pooled:  # BasicUNet pads, and so makes a copy, even when no voxel is missing
                missing = [skip.shape[axis] - x.shape[axis] for axis in (4, 3, 2)]
                x = F.pad(x, [side for gap in missing for side in (0, gap)], "replicate")
                decoded.append(up(torch.cat([skip, x], dim=1)))
            else:
                x = torch.cat([skip, x], dim=1)
                decoded = [up(x)]
            del x
        return self.head(decoded[-1])


class NetworkChoice(NamedTuple):
    """A network with one input channel."""

    label: str
    make: Callable[[int], nn.Module]  # builds the network for a number of classes
    multiple: int = 1  # each side of the patch must be a multiple of this


NETWORKS = {
    "UNet3d": NetworkChoice("Chapter 3's U-Net, width 32", lambda classes: UNet3d(1, classes, 32)),
    "BasicUNet": NetworkChoice(
        "MONAI's BasicUNet", lambda classes: _PeerUNet((32, 32, 64, 128, 256), classes, pooled=True)
    ),
    "PlainConvUNet": NetworkChoice(
        "nnU-Net's PlainConvUNet",
        lambda classes: _PeerUNet((32, 64, 128, 256, 320, 320), classes, pooled=False),
        multiple=32,  # it halves each side five times, and does not pad
    ),
}
