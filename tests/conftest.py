import os

import pytest
import torch

if "PYTEST_XDIST_WORKER" in os.environ:  # torch's threads spin, and would starve the other worker's
    os.environ["OMP_NUM_THREADS"] = str(max(torch.get_num_threads() // 2, 1))
    torch.set_num_threads(int(os.environ["OMP_NUM_THREADS"]))

IS_NULL_GPU = "null-gpu" in os.environ.get("LD_PRELOAD", "")
if IS_NULL_GPU:
    torch.backends.cuda.enable_cudnn_sdp(False)  # it cannot run these kernels


@pytest.fixture(autouse=True, scope="session")
def session_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CHECKMATE_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("CHECKMATE_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=[pytest.mark.cuda, needs_gpu])])
def device(request):
    # TF32 and nondeterministic kernels would make eager differ from itself by more than the tests allow.
    # With sums in half precision, no convolution would be offered as a product.
    matmul = torch.backends.cuda.matmul
    usual, matmul.allow_bf16_reduced_precision_reduction = matmul.allow_bf16_reduced_precision_reduction, False
    with torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False):
        yield request.param
    matmul.allow_bf16_reduced_precision_reduction = usual
