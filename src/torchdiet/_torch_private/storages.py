"""The memory under a tensor."""

import torch
from torch import Tensor, nn

from torchdiet._torch_private import private_api

with private_api():
    from torch._C import DisableTorchFunction, _DisableTorchDispatch, _dispatch_keys

    _data_address = torch._C._data_address  # type: ignore[attr-defined, unused-ignore]
    _PYTHON = torch._C.DispatchKey.Python  # marks a subclass that has `__torch_dispatch__`
    _BY_ROW = Tensor.crow_indices, Tensor.col_indices, Tensor.values
    _BY_COLUMN = Tensor.ccol_indices, Tensor.row_indices, Tensor.values
    _SPARSE_PARTS = {
        torch.sparse_coo: (Tensor._indices, Tensor._values),  # these work before `coalesce` too
        **dict.fromkeys([torch.sparse_csr, torch.sparse_bsr], _BY_ROW),
        **dict.fromkeys([torch.sparse_csc, torch.sparse_bsc], _BY_COLUMN),
    }


def storages_of(tensor: Tensor, *, placeholders: bool = False) -> list[torch.UntypedStorage]:
    """The blocks of memory under a tensor. No method of a tensor subclass runs.

    A strided tensor has one. A sparse tensor has one for its values and one for each tensor of
    indices. An opaque layout, such as oneDNN's, has none. The storage of a fake tensor or a meta
    tensor has its full size and is on the meta device, so check the device for real memory.

    Args:
        placeholders: A wrapper subclass, which keeps its data in other tensors or has none, has a
            storage with a size but no memory. Whether to return that too.
    """
    try:
        if type(tensor) is Tensor or type(tensor) is nn.Parameter:
            return [tensor.untyped_storage()]
        with DisableTorchFunction():
            storage = Tensor.untyped_storage(tensor)
        if placeholders or storage.device.type == "meta" or not _dispatch_keys(tensor).has(_PYTHON):
            return [storage]
        # `data_ptr` comes last: it warns on a fake tensor, and makes a lazy clone take a copy.
        return [storage] if storage.data_ptr() else []
    except RuntimeError:  # the layout has no single storage, or the storage has no data pointer
        with DisableTorchFunction(), _DisableTorchDispatch(), torch.no_grad():
            parts = _SPARSE_PARTS.get(Tensor.layout.__get__(tensor), ())  # type: ignore[attr-defined]
            return [part(tensor).untyped_storage() for part in parts]


def address_of(storage: torch.UntypedStorage) -> int:
    """The address of a storage's data. `data_ptr()` would make a lazy clone take its own copy."""
    return _data_address(torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage))


def element_bytes(tensor: Tensor) -> int:
    """The size of a tensor's own elements, which for a view may be less than its storage's."""
    return Tensor.numel(tensor) * Tensor.element_size(tensor)
