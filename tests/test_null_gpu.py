"""Runs the CUDA tests that need no values on the null GPU, a CUDA runtime that runs no kernel."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

HERE = Path(__file__).parent


@pytest.mark.long
@pytest.mark.skipif(sys.platform != "linux", reason="the null GPU needs Linux")
@pytest.mark.skipif(
    not (torch.version.cuda or "").startswith("13."), reason="the null GPU needs a CUDA 13 build of torch"
)
@pytest.mark.skipif(not (shutil.which("gcc") and shutil.which("nm")), reason="the null GPU is built with gcc and nm")
@pytest.mark.skipif(torch.cuda.is_available(), reason="those tests run on the GPU that is here")
def test_the_host_side_of_cuda():
    command = [HERE / "null_gpu" / "run", sys.executable, "-m", "pytest", "-q", "-m", "cuda and no_values"]
    done = subprocess.run(command, cwd=HERE.parent, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    summary = done.stdout.splitlines()[-1]
    assert "passed" in summary and "needs a CUDA GPU" not in done.stdout, summary
