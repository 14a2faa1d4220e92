"""Tensors as arrays, for the compiled kernels."""

from types import SimpleNamespace

import numpy as np
import torch
from torch import Tensor

_TYPES = {torch.float32: "=f4", torch.float64: "=f8", torch.uint8: "|u1"}


def flat_array(tensor: Tensor) -> np.ndarray:
    """A dense CPU tensor's memory. `Tensor.numpy` would forbid resizing its storage for good, as FSDP must."""
    interface = {"data": (tensor.data_ptr(), False), "shape": (tensor.numel(),), "typestr": _TYPES[tensor.dtype]}
    return np.asarray(SimpleNamespace(__array_interface__=interface | {"version": 3}, keeps_alive=tensor))
