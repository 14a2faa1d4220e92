"""The cache's size limit, and what is cleaned up."""

import os
import subprocess
import sys
import time

import pytest

from checkmate_py import CheckmateError
from checkmate_py._core import disk_cache
from checkmate_py._core.eviction import BLOCK_BYTES, LEFT_AFTER_S, disk_bytes

HEX = "0123456789abcdef" * 2
LIMIT = 64 * BLOCK_BYTES


@pytest.fixture(autouse=True)
def small_cache(empty_cache, monkeypatch):
    monkeypatch.setenv("CHECKMATE_CACHE_SIZE", "256 KiB")


def write(number, kind="profiles", data="x"):
    disk_cache.write(kind, disk_cache.digest(number), data)


def read(number, kind="profiles"):
    return disk_cache.read(kind, disk_cache.digest(number))


def used_bytes():
    return sum(disk_bytes(path.stat().st_size) for path in disk_cache.folder().rglob("*.json"))


def aged(path, age_s=2 * LEFT_AFTER_S):
    os.utime(path, (time.time() - age_s,) * 2)
    return path


def planted(name, content=b"", age_s=2 * LEFT_AFTER_S):
    path = disk_cache.folder() / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
    return aged(path, age_s)


def test_the_cache_stays_within_its_size():
    for number in range(150):
        write(number, disk_cache.KINDS[number % len(disk_cache.KINDS)], "x" * (number % 3 * BLOCK_BYTES))
        assert used_bytes() <= LIMIT
    assert used_bytes() > 0.75 * LIMIT


def test_what_was_used_least_recently_goes_first(empty_cache):
    for number in range(70):
        write(number)
        aged(empty_cache / "profiles" / f"{disk_cache.digest(number)}.json", 100 - number)
        assert read(0) == "x"
    kept = [number for number in range(70) if read(number)]
    assert kept[1] > 1 and kept == [0, *range(kept[1], 70)]


def test_an_entry_over_the_limit_drives_out_no_other():
    write(0)
    write(1, data="x" * LIMIT)
    assert (read(0), read(1)) == ("x", None)


def test_few_writes_look_through_the_folder(monkeypatch):
    sweeps = []
    monkeypatch.setenv("CHECKMATE_CACHE_SIZE", "")
    monkeypatch.setattr(disk_cache, "evict", lambda *_: sweeps.append(1))
    for number in range(100):
        write(number)
    assert len(sweeps) == 1


def test_what_a_kill_leaves_is_removed_and_what_is_in_use_is_not():
    left = [
        planted(f"schedules/.{HEX}.tmp", b'{"checksum":"01'),
        planted(f"profiles/.{HEX}.tmp"),
        planted(f"locks/{HEX}"),
    ]
    young = planted(f"solutions/.{HEX}.tmp", age_s=1)
    with disk_cache.lock(key := disk_cache.digest("a long solve")):
        held = aged(disk_cache.folder() / "locks" / key)
        write(0)
        assert held.exists() and young.exists()
    assert not any(path.exists() for path in left)


def test_other_files_are_never_removed(monkeypatch, tmp_path):
    ours = b'{"checksum":"' + HEX.encode() + b'","data":1}'
    others = [
        planted(name, content)
        for name, content in {
            "notes.txt": b"mine",
            f"{HEX}.json": ours,
            f"data/{HEX}.json": ours,
            f"data/.{HEX}.tmp": b"",
            "profiles/alice.json": ours,
            f"profiles/{HEX}.json": b'{"name": "bob"}',
            f"profiles/.{HEX}.tmp": b"mine",
            f"profiles/old/{HEX}.json": ours,
            "locks/door": b"",
            f"locks/{HEX}": b"mine",
        }.items()
    ]
    (tmp_path / "kept.json").write_bytes(ours)
    (link := disk_cache.folder() / "profiles" / f"{HEX[::-1]}.json").symlink_to(tmp_path / "kept.json")
    monkeypatch.setenv("CHECKMATE_CACHE_SIZE", "0")
    write(0)
    assert read(0) is None and all(path.exists() for path in (*others, link))


def test_processes_share_the_limit():
    script = (
        "import sys; from checkmate_py._core.disk_cache import digest, lock, read, write\n"
        "for n in range(300):\n"
        "    with lock(key := digest(sys.argv[1], n)): write('profiles', key, n)\n"
        "    assert read('profiles', key) in (n, None)"
    )
    processes = [subprocess.Popen([sys.executable, "-W", "error::UserWarning", "-c", script, name]) for name in "abc"]
    assert [process.wait() for process in processes] == [0, 0, 0]
    assert 0.5 * LIMIT < used_bytes() <= 1.25 * LIMIT


@pytest.mark.parametrize(("text", "nbytes"), [("2GB", 2 * 10**9), (" 1.5 gib", 3 * 2**29), ("", 2**28), ("0", 0)])
def test_the_size_is_read_as_people_type_it(text, nbytes, monkeypatch):
    monkeypatch.setenv("CHECKMATE_CACHE_SIZE", text)
    assert disk_cache.limit_bytes() == nbytes


@pytest.mark.parametrize("text", ["lots", "50%", "-1", "1,5GB", "500"])
def test_a_size_that_cannot_be_read_is_refused(text, monkeypatch):
    monkeypatch.setenv("CHECKMATE_CACHE_SIZE", text)
    with pytest.raises(CheckmateError, match="CHECKMATE_CACHE_SIZE"):
        write(0)
