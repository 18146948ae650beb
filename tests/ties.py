"""Comparing labels with float64 logits, where two classes may tie to within rounding."""

import torch
import torch.nn.functional as F


def resampled(logits, size=None):
    """The float64 reference for resampling."""
    logits = logits.detach().cpu().double()
    mode = "trilinear" if logits.ndim == 5 else "bilinear"
    return F.interpolate(logits, size or logits.shape[2:], mode=mode)


def assert_labels_of(actual, logits, within):
    """Each voxel has the best class, or one that ties with it, relative to the largest logit.

    A boolean result is a mask of the positive logits, and may differ where they are next to 0.
    """
    actual, tie = actual.cpu(), within * logits.abs().max()
    if actual.dtype == torch.bool:
        assert actual.shape == logits.shape
        assert (logits[actual != (logits > 0)].abs() <= tie).all()
    else:
        assert actual.shape == logits[:, 0].shape
        assert (logits.amax(1) - logits.gather(1, actual.long()[:, None])[:, 0] <= tie).all()
