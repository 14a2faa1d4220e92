import sys
from types import SimpleNamespace

import psutil
import pytest
import torch

from checkmate_py._torch.device import hardware

MIB = 2**20
cpu = hardware(torch.device("cpu"))


@pytest.fixture
def control_group(tmp_path, monkeypatch):
    """An empty one, on a system with 8,000 MiB available."""
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=8000 * MIB))
    monkeypatch.setattr("checkmate_py._torch.device._CONTROL_GROUP", tmp_path)
    return tmp_path


def test_free_memory_is_what_the_system_has_available(control_group):
    assert cpu.free_bytes() == 8000 * MIB


@pytest.mark.parametrize(("limit", "free_mib"), [(1000 * MIB, 450), (10**5 * MIB, 8000), ("max", 8000), (MIB, 0)])
def test_a_containers_limit_counts_but_not_its_idle_file_cache(limit, free_mib, control_group):
    (control_group / "memory.max").write_text(f"{limit}\n")
    (control_group / "memory.current").write_text(f"{600 * MIB}\n")
    (control_group / "memory.stat").write_text(f"anon {500 * MIB}\ninactive_file {50 * MIB}\n")
    assert cpu.free_bytes() == free_mib * MIB


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's limits on a process's memory")
@pytest.mark.parametrize(("kind", "usage"), [("RLIMIT_AS", "vms"), ("RLIMIT_DATA", "data")])
def test_a_limit_on_the_process_counts(kind, usage, control_group):
    process, kind = psutil.Process(), getattr(psutil, kind)
    usual = process.rlimit(kind)
    process.rlimit(kind, (getattr(process.memory_info(), usage) + 900 * MIB, usual[1]))
    try:
        assert cpu.free_bytes() == pytest.approx(900 * MIB, abs=20 * MIB)
    finally:
        process.rlimit(kind, usual)
