"""The storages behind any kind of tensor."""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

_SPARSE_PARTS = {
    torch.sparse_coo: ("_indices", "_values"),
    torch.sparse_csr: ("crow_indices", "col_indices", "values"),
    torch.sparse_bsr: ("crow_indices", "col_indices", "values"),
    torch.sparse_csc: ("ccol_indices", "row_indices", "values"),
    torch.sparse_bsc: ("ccol_indices", "row_indices", "values"),
}


def sizes(tensor: Tensor, device: torch.device) -> Iterator[tuple[int, int]]:
    """The key and the bytes of each storage that is really on the device. A fake tensor has none."""
    if isinstance(tensor, torch._subclasses.FakeTensor) or torch.nn.parameter.is_lazy(tensor):
        return
    if is_traceable_wrapper_subclass(tensor):
        parts = [getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]]
    else:
        parts = [getattr(tensor.detach(), name)() for name in _SPARSE_PARTS.get(tensor.layout, ())]
    for part in parts:
        if isinstance(part, Tensor):
            yield from sizes(part, device)
    if not parts and torch._C._has_storage(tensor) and tensor.device == device:
        try:
            storage = tensor.untyped_storage()
            if storage.device == device and storage.data_ptr():
                yield storage._cdata, storage.nbytes()
        except RuntimeError:  # any other wrapper, whose inner tensors are objects of their own
            return
