"""`predict` and `labels_from_logits`."""

import contextlib
from collections.abc import Callable, Sequence
from numbers import Integral

import torch
from torch import Tensor

from torchdiet.prediction import checks
from torchdiet.prediction.ensemble import Ensemble, Network
from torchdiet.prediction.labeller import Activation, labels_of_slabs
from torchdiet.prediction.progress import ProgressBar
from torchdiet.prediction.sliding import count_windows, labels_by_windows
from torchdiet.prediction.taps import Taps
from torchdiet.prediction.windows import Windows


def labels_from_logits(
    logits: Tensor, size: int | Sequence[int] | None = None, *, activation: Activation = "softmax"
) -> Tensor:
    """Resample logits and take their argmax, without ever storing the resampled logits.

    The labels are those of `F.interpolate(logits, size, mode="trilinear").argmax(1)`, or of
    "bilinear" in 2D, except where two classes tie to within rounding. Half-precision logits are
    resampled in float32. On a CPU, the first call compiles a kernel, which is then cached on disk.

    Args:
        logits: (B, C, D, H, W) or (B, C, H, W), as floats of 16 to 64 bits, on any device.
        size: The spatial size of the result. By default it is that of the logits.
        activation: With "sigmoid", classes may overlap. The result is then a `(B, C, *size)` mask
            of where each probability is above a half.

    Returns:
        `(B, *size)` labels, as uint8 for up to 256 classes, then int16, and int32 above 32,768.

    Raises:
        ValueError: If a logit is NaN or +inf, or if `size` does not give a length for each axis.

    Example:
        >>> logits = torch.randn(1, 100, 8, 8, 8)
        >>> labels = labels_from_logits(logits, (20, 20, 20))
        >>> labels.shape, labels.dtype
        (torch.Size([1, 20, 20, 20]), torch.uint8)
    """
    logits = checks.checked_volume("logits", logits)
    if not logits.is_floating_point():
        raise TypeError(f"logits must be floating point, not {logits.dtype}")
    checks.check_activation(activation)
    taps = _taps(logits, size)
    return _for_each(logits, lambda sample: labels_of_slabs([sample], 0, taps, activation))


def predict(
    net: Network | Sequence[Network],
    image: Tensor,
    *,
    window: int | Sequence[int] | None = None,
    overlap: float | Sequence[float] = 0.5,
    size: int | Sequence[int] | None = None,
    budget: int | str | None = None,
    mirror: bool | Sequence[int] = False,
    activation: Activation = "softmax",
    batch_size: int = 1,
    progress: bool = False,
) -> Tensor:
    """The labels that a network gives to a scan, computed a few slices at a time.

    With a `window`, the labels are those of MONAI's `sliding_window_inference` with
    `mode="gaussian"`, followed by `labels_from_logits`, except where two classes tie to within
    rounding. The blending buffer is one window long, on the axis with the most windows. If the
    network ends in a 1×1×1 convolution from fewer features to more classes, it holds the features.

    The network runs in evaluation mode and without gradients, and gets its mode back afterwards.

    Args:
        net: A network from (B, channels, ...) to (B, C, ...) logits of the same size, with no
            softmax or sigmoid at its end. Of a list of outputs, the first counts. A list of
            networks is an ensemble, whose logits are averaged.
        image: (B, channels, D, H, W) or (B, channels, H, W). The buffer and the result are on its
            device. So if it is on the CPU and the network on a GPU, the GPU holds only the windows.
            Each window is converted to the type of the network's weights.
        window: The size of the network's input, usually that of its training patches. A smaller
            scan is padded with zeros. With None, the whole scan runs at once under `slabwise`.
        overlap: The share of a window that the next one covers too, from 0 to less than 1.
        size: The spatial size of the result, such as that of the scan before it was resampled.
        budget: With no window, the memory that `slabwise` may use, such as "4GiB".
        mirror: Spatial axes, counted from 0, or True for all. The logits are averaged over every
            combination of flips along them, so three axes take eight times as long.
        activation: With "sigmoid", classes are regions that may overlap. The result is then a
            `(B, C, *size)` boolean mask of where each probability is above a half.
        batch_size: How many windows the network gets at once.
        progress: Whether to draw a progress bar on stderr.

    Returns:
        `(B, *size)` labels, as uint8 for up to 256 classes, then int16, and int32 above 32,768.

    Raises:
        ValueError: If a logit is NaN or +inf, or an argument is out of range, or there is both a
            `window` and a `budget`.
        BudgetError: If the budget is too small. Its `least_bytes` is the least that would do.

    Example:
        >>> net, scan = torchdiet.UNet3d(1, 100, width=4), torch.randn(1, 1, 40, 16, 16)
        >>> predict(net, scan, window=16, size=(60, 24, 24)).shape
        torch.Size([1, 60, 24, 24])
    """
    nets, image = checks.checked_networks(net), checks.checked_volume("image", image)
    sides, ndim = image.shape[2:], image.ndim - 2
    ensemble = Ensemble(nets, checks.checked_mirror(mirror, ndim))
    shares, taps = checks.checked_overlap(overlap, ndim), _taps(image, size)
    checks.check_activation(activation)
    if not isinstance(batch_size, Integral) or batch_size < 1:
        raise ValueError(f"batch_size must be a whole number, at least 1, not {batch_size!r}")

    if window is None:
        from torchdiet.prediction.whole import WholeScan  # only this needs the slab engine

        whole = WholeScan(ensemble, tuple(len(axis.low) for axis in taps), activation, budget)
        total, unit = len(image), "scans"
    elif budget is None:
        windows = Windows.like_monai(sides, checks.checked_sides("window", window, ndim), shares)
        total, unit = len(image) * count_windows(windows), "windows"
    else:
        raise ValueError(
            "budget is for a prediction without a window. To run each window in slabs, pass "
            "torchdiet.slabwise(net, budget=...) as the network"
        )
    bar = ProgressBar(total, unit, is_shown=progress)

    def labels_of(scan: Tensor) -> Tensor:
        if window is None:
            labels = whole(scan)
            bar.advance(1)
            return labels
        return labels_by_windows(
            ensemble, scan, windows, taps, activation, batch_size=batch_size, on_windows=bar.advance
        )

    with contextlib.closing(bar), ensemble.evaluating():
        return _for_each(image, labels_of)


def _taps(volume: Tensor, size: int | Sequence[int] | None) -> list[Taps]:
    sides = volume.shape[2:]
    new_sides = sides if size is None else checks.checked_sides("size", size, len(sides))
    return [Taps.linear(*pair) for pair in zip(sides, new_sides, strict=True)]


def _for_each(batch: Tensor, labels_of: Callable[[Tensor], Tensor]) -> Tensor:
    results = [labels_of(sample) for sample in batch]
    return torch.stack(results) if len(results) > 1 else results[0][None]
