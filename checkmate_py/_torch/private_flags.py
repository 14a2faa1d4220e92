"""The switches for choosing kernels that PyTorch has no public way to read."""

from typing import Any

import torch

_C: Any = torch._C

is_nnpack_enabled = _C._get_nnpack_enabled

# Some exist only in newer releases, or in builds with CUDA.
_NAMES = (
    "_get_blas_preferred_backend", "_get_linalg_preferred_backend", "_get_cublas_allow_fp16_accumulation",
    "_get_cublas_allow_bf16_reduced_precision_reduction", "_get_cublas_allow_fp16_reduced_precision_reduction",
    "_get_cublaslt_prefer_grouped_gemm", "_get_cudnn_depthwise_kernel", "_cuda_get_cudnn_benchmark_limit",
    "_get_fa3_sdp_enabled", "_get_miopen_immediate", "_get_sm_carveout_experimental",
)  # fmt: skip
_READERS = [getattr(_C, name) for name in _NAMES if hasattr(_C, name)]


def gpu_library_choices() -> list[Any]:
    """As plain data."""
    return [getattr(choice, "name", choice) for choice in (read() for read in _READERS)]
