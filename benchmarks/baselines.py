"""What our losses are compared with: the plain formula, and a peer that is hard to import."""

import importlib.metadata
import importlib.util
import sys
from collections.abc import Callable
from types import ModuleType

import torch
import torch.nn.functional as F
from torch import Tensor

Loss = Callable[[Tensor, Tensor], Tensor]


def plain(logits: Tensor, labels: Tensor) -> Tensor:
    """The Dice loss in the form that compiles best, with a comparison in place of a one-hot."""
    p, axes = logits.softmax(1, dtype=torch.float32), (2, 3, 4)
    g = labels == torch.arange(logits.shape[1], device=labels.device).view(1, -1, 1, 1, 1)
    return (1 - (2 * (p * g).sum(axes) + 1e-5) / (p.sum(axes) + g.sum(axes) + 1e-5)).mean()


def plain_with_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    """The plain Dice loss plus the cross-entropy."""
    return plain(logits, labels) + F.cross_entropy(logits.float(), labels[:, 0])


def smp_losses() -> ModuleType:
    """`segmentation_models_pytorch.losses`, without its parent, which needs torchvision."""
    package = importlib.metadata.distribution("segmentation_models_pytorch")
    path = package.locate_file("segmentation_models_pytorch/losses/__init__.py")
    spec = importlib.util.spec_from_file_location("smp_losses", str(path))
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
