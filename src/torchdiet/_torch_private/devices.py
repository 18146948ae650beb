"""What PyTorch knows about a device and does not publish."""

from collections.abc import Callable

import torch

from torchdiet._torch_private import private_api


@private_api()
def has_onednn_convolution(dtype: torch.dtype) -> bool:
    """Whether this CPU runs convolutions of this type with the oneDNN library."""
    if not (torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled):
        return False
    if dtype == torch.bfloat16:
        return torch.ops.mkldnn._is_mkldnn_bf16_supported()
    if dtype == torch.float16:
        return torch.ops.mkldnn._is_mkldnn_fp16_supported()
    return dtype == torch.float32


def cpu_kernel_settings() -> tuple[int, bool]:
    """What decides which kernel a convolution takes on a CPU, and how much workspace it needs."""
    return torch.get_num_threads(), bool(torch.backends.mkldnn.enabled)


@private_api()
def when_cuda_starts(function: Callable[[], None]) -> None:
    """Call a function once CUDA has started, before its first allocation. That may be now."""
    torch.cuda._lazy_call(function)
