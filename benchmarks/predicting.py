"""`labels_from_logits` and `predict`, beside PyTorch, nnU-Net and MONAI."""

import functools
import time
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.processes import added_by_rss, in_fresh_process, map_large_blocks, resident_bytes
from benchmarks.report import Row, cell
from torchdiet import compare_times, labels_from_logits, predict
from torchdiet.display.units import format_shape
from torchdiet.lab import load_subject
from torchdiet.measure.timing import Timing
from torchdiet.patching import patched_attribute
from torchdiet.prediction import labeller

Methods = dict[str, Callable[[], Tensor]]
SIZE = (120, 200, 170)
N_CLASSES, WINDOW = 117, 64


def _brain_logits() -> Tensor:
    """The brain's one-hot labels at half size, smoothed, with a little noise to break ties."""
    subject = load_subject()
    labels = subject.labels[None, None, ::2, ::2, ::2].long()
    logits = torch.zeros(1, subject.n_classes, *labels.shape[2:]).scatter_(1, labels, 10.0)
    logits = F.avg_pool3d(logits, 3, 1, 1)
    return logits.add_(torch.randn_like(logits), alpha=0.01)


def _class_by_class(logits: Tensor) -> Tensor:
    best = torch.full((1, *SIZE), -torch.inf)
    labels = torch.zeros(1, *SIZE, dtype=torch.uint8)
    for c, channel in enumerate(logits.split(1, 1)):
        values = F.interpolate(channel, SIZE, mode="trilinear")[:, 0]
        labels.masked_fill_(values > best, c)
        torch.maximum(best, values, out=best)
    return labels


def _with_torch_kernel(logits: Tensor) -> Tensor:
    with patched_attribute(labeller, "can_load", lambda _: False):
        return labels_from_logits(logits, SIZE)


def _resamplers() -> Methods:
    from nnunetv2.preprocessing.resampling.default_resampling import resample_data_or_seg_to_shape
    from nnunetv2.preprocessing.resampling.resample_torch import resample_torch_fornnunet

    torch.manual_seed(0)
    logits = _brain_logits()
    noise, threads = torch.randn_like(logits), torch.get_num_threads()

    def by_nnunet(resample: Callable[..., Tensor], **options: int) -> Tensor:
        resampled = resample(logits[0].numpy(), SIZE, (2, 2, 2), (1, 1, 1), **options)
        return torch.from_numpy(resampled.argmax(0))[None]

    return {
        "labels_from_logits": lambda: labels_from_logits(logits, SIZE),
        "The same, on pure noise": lambda: labels_from_logits(noise, SIZE),
        "Its torch path, which a GPU gets": lambda: _with_torch_kernel(logits),
        "One class at a time, in plain PyTorch": lambda: _class_by_class(logits),
        "F.interpolate and argmax": lambda: F.interpolate(logits, SIZE, mode="trilinear").argmax(1),
        "nnU-Net's resample_torch_fornnunet": lambda: by_nnunet(
            resample_torch_fornnunet, num_threads=threads
        ),
        "nnU-Net's default export": lambda: by_nnunet(resample_data_or_seg_to_shape, order=1),
    }


def _times(make: Callable[..., Methods], *arguments: object) -> dict[str, Timing]:
    return dict(compare_times(make(*arguments), repeats=3, warmup=1, device="cpu"))


def _peaks(make: Callable[..., Methods], *arguments: object) -> dict[str, int]:
    map_large_blocks()
    labels_from_logits(torch.zeros(1, 2, 2, 2))  # which loads numba
    return {name: added_by_rss(method) for name, method in make(*arguments).items()}


def _compared(make: Callable[..., Methods], *arguments: object) -> list[Row]:
    times = in_fresh_process(_times, make, *arguments, warm=True)
    peaks = in_fresh_process(_peaks, make, *arguments)
    ours = next(iter(times.values())).median
    return [
        {
            "Method": name,
            "Added, by RSS": cell(peaks[name], "bytes"),
            "Time": cell(timing.median, "seconds", timing.spread),
            "Against ours": cell(timing.median / ours, "ratio"),
        }
        for name, timing in times.items()
    ]


def labels() -> list[Row]:
    """Labels at 120×200×170 from the smoothed brain's logits at 117×80×96×80."""
    return _compared(_resamplers)


def _small_network(n_classes: int) -> nn.Sequential:
    torch.manual_seed(0)
    layers = nn.Conv3d(1, 16, 3, padding=1), nn.ReLU(), nn.Conv3d(16, 16, 3, padding=1), nn.ReLU()
    return nn.Sequential(*layers, nn.Conv3d(16, n_classes, 1)).eval()


def _sliding_windows(shape: tuple[int, ...], n_classes: int) -> Methods:
    from monai.inferers import sliding_window_inference

    net, image = _small_network(n_classes), torch.randn(1, 1, *shape)

    @torch.no_grad()
    def by_monai() -> Tensor:
        return sliding_window_inference(image, WINDOW, 1, net, 0.5, "gaussian").argmax(1)

    methods = {"predict": functools.partial(predict, net, image, window=WINDOW), "MONAI": by_monai}
    if n_classes == N_CLASSES:  # a function hides the network's head
        methods["predict, blending logits"] = lambda: predict(net.forward, image, window=WINDOW)
    return methods


def windows() -> list[Row]:
    """Sliding windows over a long scan, with each axis as the long one, and with few classes."""
    shapes = (512, 96, 96), (96, 512, 96), (96, 96, 512)
    cases = [*((shape, N_CLASSES) for shape in shapes), (shapes[0], 2)]
    return [
        {"Logits": format_shape((n_classes, *shape))} | row
        for shape, n_classes in cases
        for row in _compared(_sliding_windows, shape, n_classes)
    ]


def _whole_body(window: int) -> Row:
    net, image, start = _small_network(118), torch.randn(1, 1, 256, 256, 278), time.perf_counter()
    predict(net, image, window=window, size=(512, 512, 555))
    return {
        "Window": format_shape([window] * 3),
        "Peak RSS of the process": cell(resident_bytes("VmHWM"), "bytes"),
        "Time": cell(time.perf_counter() - start, "seconds"),
    }


def full_size() -> list[Row]:
    """118 classes from 256×256×278 to 512×512×555, once for each window."""
    return [in_fresh_process(_whole_body, window) for window in (64, 128)]
