"""PyTorch's process-wide switches that decide which kernel an op runs, and how finely it rounds."""

import contextlib
from collections.abc import Iterator
from typing import Any, Literal

import torch

from . import private

Product = Literal["conv", "matmul"]

_backends: Any = torch.backends
_ULPS = {"tf32": 2.0**-10, "bf16": 2.0**-7}


def kernel_flags() -> tuple[Any, ...]:
    """A trace, a measurement or a schedule holds only while these are as they were. They are read at every step."""
    cuda, cudnn, mkldnn = _backends.cuda, _backends.cudnn, _backends.mkldnn
    return (
        *library_flags(), cudnn.deterministic, mkldnn.deterministic, torch.are_deterministic_algorithms_enabled(),
        cudnn.conv.fp32_precision, mkldnn.conv.fp32_precision, mkldnn.matmul.fp32_precision,
        cuda.matmul.fp32_precision, _sums_in_half(torch.float16), _sums_in_half(torch.bfloat16),
        cuda.flash_sdp_enabled(), cuda.mem_efficient_sdp_enabled(), cuda.math_sdp_enabled(), cuda.cudnn_sdp_enabled(),
        cuda.fp16_bf16_reduction_math_sdp_allowed(), private.attention_priority(), private.allocator_options(),
    )  # fmt: skip


def library_flags() -> tuple[bool, bool, bool]:
    """Those that change a convolution's workspace, and promise nothing about its result."""
    return _backends.cudnn.enabled, _backends.cudnn.benchmark, _backends.mkldnn.enabled


@contextlib.contextmanager
def with_library_flags(flags: tuple[bool, bool, bool]) -> Iterator[None]:
    before = library_flags()
    private.set_library_flags(*flags)
    try:
        yield
    finally:
        private.set_library_flags(*before)


def ulp(product: Product, dtype: torch.dtype, device: torch.device) -> float:
    """The precision that the user allows such an op: in float32, it may round its operands to TF32 or bfloat16."""
    if dtype != torch.float32:
        return torch.finfo(dtype).eps
    if device.type == "cuda":
        switch = _backends.cudnn.conv if product == "conv" and _backends.cudnn.enabled else _backends.cuda.matmul
    else:
        switch = getattr(_backends.mkldnn, product)
    return _ULPS.get(switch.fp32_precision, torch.finfo(dtype).eps)


def products_round_as_convolutions(dtype: torch.dtype, device: torch.device) -> bool:
    """Whether a matrix product may stand in for a convolution."""
    if device.type == "cuda" and _sums_in_half(dtype):
        return False
    return not dtype.is_floating_point or ulp("conv", dtype, device) == ulp("matmul", dtype, device)


def _sums_in_half(dtype: torch.dtype) -> bool:
    """cuBLAS may, and cuDNN never does."""
    matmul = _backends.cuda.matmul
    if dtype == torch.float16:
        return bool(matmul.allow_fp16_reduced_precision_reduction or matmul.allow_fp16_accumulation)
    return dtype == torch.bfloat16 and bool(matmul.allow_bf16_reduced_precision_reduction)
