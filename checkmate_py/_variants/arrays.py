"""Tensors as arrays, for the compiled kernels."""

from types import SimpleNamespace

import numpy as np
import torch
from torch import Tensor

_TYPES = {torch.float32: "=f4", torch.float64: "=f8", torch.uint8: "|u1"}
_ABSENT = np.empty(0, np.float32)


def flat_array(tensor: Tensor, strides: tuple[int] | None = None) -> np.ndarray:
    """A dense CPU tensor's memory. `Tensor.numpy` would forbid resizing its storage for good, as FSDP must."""
    interface = {"data": (tensor.data_ptr(), False), "shape": (tensor.numel(),), "typestr": _TYPES[tensor.dtype]}
    described = {**interface, "strides": strides, "version": 3}
    return np.asarray(SimpleNamespace(__array_interface__=described, keeps_alive=tensor))


def vector(tensor: Tensor | None) -> np.ndarray:
    """A 1-D tensor of any stride. None becomes an empty array, so that a kernel is not compiled again for it."""
    return _ABSENT if tensor is None else flat_array(tensor, (tensor.stride(0) * tensor.element_size(),))
