import ctypes
import gc
import os
import platform
import random

import pytest
import torch
from haste import hurry

if "PYTEST_XDIST_WORKER" in os.environ:  # torch's threads spin, and would starve the other worker's
    os.environ["OMP_NUM_THREADS"] = str(max(torch.get_num_threads() // 2, 1))
    torch.set_num_threads(int(os.environ["OMP_NUM_THREADS"]))

# A fresh mapping for each large tensor costs more in page faults than most ops do.
if platform.libc_ver()[0] == "glibc":
    for option, value in ((-4, 0), (-1, -1)):  # M_MMAP_MAX, M_TRIM_THRESHOLD
        ctypes.CDLL(None).mallopt(option, value)


def pytest_collectstart():
    torch.manual_seed(0)  # some modules make their models as they are imported


def pytest_collection_modifyitems(items):
    """A long test at the end would leave the other worker idle."""
    items.sort(key=lambda item: not item.get_closest_marker("long"))


def pytest_collection_finish():
    gc.freeze()  # the libraries' objects need never be looked at again


IS_NULL_GPU = "null-gpu" in os.environ.get("LD_PRELOAD", "")
if IS_NULL_GPU:
    torch.backends.cuda.enable_cudnn_sdp(False)  # it cannot run these kernels


@pytest.fixture(autouse=True, scope="session")
def session_cache(tmp_path_factory):
    own = tmp_path_factory.getbasetemp()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CHECKMATE_CACHE", str((own.parent if "PYTEST_XDIST_WORKER" in os.environ else own) / "cache"))
        yield


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("CHECKMATE_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def hurried(request, monkeypatch):
    if not request.node.get_closest_marker("thorough"):
        hurry(monkeypatch)


@pytest.fixture
def steady_times(monkeypatch, empty_cache):
    """An op's time follows its size, whatever it measures."""
    from checkmate_py._measure.stopwatch import Stopwatch

    monkeypatch.setattr(Stopwatch, "times_s", lambda _, steps, nbytes, __: dict.fromkeys(steps, 1e-5 + nbytes / 1e10))


@pytest.fixture
def ambient():
    """The bytes that earlier tests have left in this process."""
    from checkmate_py._planning.holdings import Holdings

    return Holdings.find().nbytes(torch.device("cpu"))


@pytest.fixture
def channels_last(monkeypatch, empty_cache):
    """Sets the share of the flexible ops that go channels-last, whatever they measure."""
    from checkmate_py._rewrites import layout

    def choose(share, seed=0):
        def sites(graph, *_):
            rng = random.Random(seed)
            return [name for name in layout.flexible(graph) if rng.random() < share]

        monkeypatch.setattr("checkmate_py._planning.rewrite_sites._channels_last", sites)

    return choose


@pytest.fixture
def all_fused(monkeypatch, empty_cache):
    from fusing import fuse_everything

    fuse_everything(monkeypatch)


@pytest.fixture
def all_fused_uncompiled(monkeypatch, empty_cache):
    from fusing import fuse_everything

    fuse_everything(monkeypatch, compiles=False)


@pytest.fixture
def no_compiler(empty_cache):
    from torch._inductor import config

    with config.patch({"cpp.cxx": ("no-such-compiler",)}):
        yield


def set_allocator(options):
    torch._C._accelerator_setAllocatorSettings(options or "garbage_collection_threshold:0.99")


@pytest.fixture(autouse=True)
def usual_allocator(request):
    """A tight pass switches it for the whole process."""
    yield
    if request.node.get_closest_marker("cuda") and torch.cuda.is_available():
        set_allocator("expandable_segments:False")
        set_allocator("")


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
