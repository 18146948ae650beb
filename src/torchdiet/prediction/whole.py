"""Predicting the whole scan at once. `slabwise` runs everything from the input to the labels."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torchdiet.prediction.ensemble import Ensemble
from torchdiet.prediction.labeller import NAN_MESSAGE, Activation, label_type, lowest_logit
from torchdiet.slabs.wrapper import Slabwise, slabwise


class WholeScan:
    """Gives the labels of one (channels, ...) scan, on its device. It plans once for each shape."""

    def __init__(
        self,
        ensemble: Ensemble,
        size: tuple[int, ...],
        activation: Activation,
        budget: int | str | None,
    ) -> None:
        if any(isinstance(net, torch.jit.ScriptModule) for net in ensemble.nets):
            raise TypeError("TorchScript cannot run in slabs, so predict needs a window for it")
        if budget is None:  # a network that is wrapped already brings its own
            budgets = (net._planner.budget for net in ensemble.nets if isinstance(net, Slabwise))
            budget = min(filter(None, budgets), default=None)
        self._ensemble, self._activation = ensemble, activation
        self._model = slabwise(_ToLabels(ensemble, size, activation), budget=budget)

    def __call__(self, scan: Tensor) -> Tensor:
        labels, n_classes = self._model(self._ensemble.as_input(scan[None]))
        if labels.min() < 0:
            raise ValueError(NAN_MESSAGE)
        return labels[0].to(label_type(n_classes, self._activation)).to(scan.device)


class _ToLabels(nn.Module):
    """Returns the labels, with -1 where a logit is NaN or +inf, and the number of classes."""

    def __init__(self, ensemble: Ensemble, size: tuple[int, ...], activation: Activation) -> None:
        super().__init__()
        self.ensemble, self.size, self.activation = ensemble, size, activation

    def forward(self, x: Tensor) -> tuple[Tensor, int]:
        is_3d, is_resampled = x.ndim == 5, x.shape[2:] != self.size
        if len(self.ensemble.flips) > 1:  # a flipped tensor is whole, so it should be the features
            self.ensemble.skip_heads(x)  # `slabwise` never computes what the markers replace
        y = self.ensemble(x)
        with torch.autocast(x.device.type, enabled=False):
            y = y.to(torch.promote_types(y.dtype, torch.float32))
            if is_resampled:
                y = y if self.ensemble.head else y.clamp(min=lowest_logit(y.dtype))
                y = F.interpolate(y, self.size, mode="trilinear" if is_3d else "bilinear")
            if head := self.ensemble.head:
                weight = head.weight.view(*head.weight.shape, *[1] * len(self.size))
                y = (F.conv3d if is_3d else F.conv2d)(y, weight, head.bias)
        n_classes = y.shape[1]
        label_type(n_classes, self.activation)  # to refuse one class before anything is computed
        if self.activation == "sigmoid":
            return (y > 0).to(torch.int8).masked_fill(~(y < torch.inf), -1), n_classes
        signed = torch.int16 if n_classes <= 2**15 else torch.int32
        return y.argmax(1).to(signed).masked_fill(~(y.amax(1) < torch.inf), -1), n_classes
