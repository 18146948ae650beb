"""The true positives, false positives and false negatives of a batch, for each class or region."""

import torch
from torch import Tensor


def count_labels(predicted: Tensor, target: Tensor, n_classes: int) -> Tensor:
    """The (3, C - 1) counts for two label maps, without the background.

    nnU-Net's ignore label comes after every class, so a label of C or more is left out.
    """
    pairs = torch.zeros((n_classes + 1) * n_classes, dtype=torch.long, device=target.device)
    for guess, truth in zip(predicted, target, strict=True):
        index = truth.flatten().long().clamp(max=n_classes).mul_(n_classes).add_(guess.flatten())
        pairs += index.bincount(minlength=len(pairs))
    confusion = pairs.view(-1, n_classes)[:n_classes]  # a row for each true class
    return _counts(confusion.diagonal(), confusion.sum(0), confusion.sum(1))[:, 1:]


def count_regions(predicted: Tensor, target: Tensor) -> Tensor:
    """The (3, R) counts for two (B, R, ...) masks. One more channel of the target marks gaps."""
    n_regions, target = predicted.shape[1], target.bool()
    counted = ~target[:, -1] if target.shape[1] > n_regions else True
    rows = []
    for region in range(n_regions):
        guess, truth = predicted[:, region] & counted, target[:, region] & counted
        rows.append(torch.stack([mask.count_nonzero() for mask in (guess & truth, guess, truth)]))
    return _counts(*torch.stack(rows).T)


def _counts(hits: Tensor, predicted: Tensor, actual: Tensor) -> Tensor:
    return torch.stack([hits, predicted - hits, actual - hits])
