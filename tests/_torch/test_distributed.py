import os
import socket
import subprocess
import sys
from pathlib import Path


def test_two_ranks_under_torchrun(tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    launch = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    loopback = "lo" if sys.platform == "linux" else "lo0"
    done = subprocess.run(
        [sys.executable, *launch, Path(__file__).with_name("distributed_job.py"), tmp_path],
        capture_output=True,
        text=True,
        timeout=600,
        env=os.environ | {"GLOO_SOCKET_IFNAME": loopback, "PYTHONPATH": str(Path(__file__).parents[1])},
    )
    assert done.stdout.count("all is well") == 2, done.stderr
