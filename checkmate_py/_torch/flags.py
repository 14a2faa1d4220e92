"""PyTorch's process-wide switches that decide which kernel an op runs, and how finely it rounds."""

import contextlib
from collections.abc import Iterator
from typing import Any, Literal

import torch

from . import private, private_flags
from .allocator import given_options

Product = Literal["conv", "matmul"]
LibraryFlags = tuple[Any, ...]

_backends: Any = torch.backends
_ULPS = {"tf32": 2.0**-10, "bf16": 2.0**-7}


def kernel_flags() -> tuple[Any, ...]:
    """A trace, a measurement or a schedule holds only while these are as they were. They are read at every step."""
    cuda, cudnn, mkldnn, einsum = _backends.cuda, _backends.cudnn, _backends.mkldnn, _backends.opt_einsum
    return (
        *library_flags(), cudnn.deterministic, mkldnn.deterministic, torch.are_deterministic_algorithms_enabled(),
        cudnn.conv.fp32_precision, cudnn.rnn.fp32_precision, cuda.matmul.fp32_precision,
        mkldnn.conv.fp32_precision, mkldnn.rnn.fp32_precision, mkldnn.matmul.fp32_precision,
        einsum.enabled, einsum.strategy, *private_flags.gpu_library_choices(),
        cuda.flash_sdp_enabled(), cuda.mem_efficient_sdp_enabled(), cuda.math_sdp_enabled(), cuda.cudnn_sdp_enabled(),
        cuda.fp16_bf16_reduction_math_sdp_allowed(), private.attention_priority(), given_options(),
    )  # fmt: skip


def library_flags() -> LibraryFlags:
    """Those that change a convolution's workspace, and promise nothing about its result."""
    cudnn = _backends.cudnn
    return cudnn.enabled, cudnn.benchmark, _backends.mkldnn.enabled, private_flags.is_nnpack_enabled()


@contextlib.contextmanager
def with_library_flags(flags: LibraryFlags) -> Iterator[None]:
    before = library_flags()
    _set_library_flags(flags)
    try:
        yield
    finally:
        _set_library_flags(before)


def _set_library_flags(flags: LibraryFlags) -> None:
    private.set_library_flags(*flags[:3])
    _backends.nnpack.set_flags(flags[3])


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
