"""The compiled search, and its compilation in the background."""

import os
import subprocess
import sys

import numpy as np
import pytest
from graphs import random_problem

from checkmate_py._solvers.local_search import Search, kernel, search
from checkmate_py._solvers.numbered import NumberedProblem
from checkmate_py._solvers.seeds import best_seed


@pytest.mark.parametrize("seed", range(3))
def test_the_compiled_search_does_what_its_python_does(seed, monkeypatch):
    numbered = NumberedProblem(random_problem(seed, 30))
    plan = best_seed(numbered, 0)
    compiled, interpreted = (Search(numbered, plan, numbered.peak(plan) * 9 // 10, seed) for _ in range(2))
    compiled.cool(1000, 1, 0.1, lambda: 0)
    monkeypatch.setattr(kernel, "as_pointers", lambda _: interpreted._tables)
    monkeypatch.setattr(search, "anneal", kernel.anneal.py_func)
    with np.errstate(over="ignore"):
        interpreted.cool(1000, 1, 0.1, lambda: 0)
    assert compiled._tables.ints.tolist() == interpreted._tables.ints.tolist()
    assert compiled.best == interpreted.best != plan


KERNELS = """
import os, time
from checkmate_py._core.jit import jit

@jit()
def double(x):
    return 2 * x

def job():
    exec(os.environ.get("BEFORE", ""))
    double(1)
"""
START = """
import os, kernels
from checkmate_py._core import compile_ahead as ahead
ahead.compile_ahead(ahead.Job(kernels.job, [kernels.double]))
"""
CALL = "print(len(ahead._processes), kernels.double(2), len(kernels.double.stats.cache_misses))"


@pytest.fixture
def run(tmp_path):
    (tmp_path / "kernels.py").write_text(KERNELS)

    def run(script, before=""):
        path = os.pathsep.join([str(tmp_path), *sys.path])
        env = os.environ | {"PYTHONPATH": path, "NUMBA_CACHE_DIR": str(tmp_path / "numba"), "BEFORE": before}
        done = subprocess.run([sys.executable, "-c", START + script], env=env, capture_output=True, text=True)
        assert done.returncode == 0 and "Traceback" not in done.stderr, done.stderr
        return done.stdout.split()

    return run


def test_another_process_compiles_and_only_while_the_cache_is_empty(run):
    assert run(f"os.nice(19); ahead._LEAST_CORE_SHARE = 0; {CALL}") == ["1", "4", "0"]
    assert run(CALL) == ["0", "4", "0"]


def test_a_change_to_a_file_beside_the_kernels_has_them_compiled_again(run, tmp_path):
    (tmp_path / "part.py").write_text("FACTOR = 2")
    (tmp_path / "kernels.py").write_text(KERNELS.replace("2 * x", "FACTOR * x") + "from part import FACTOR")
    assert run(CALL)[1] == "4"
    (tmp_path / "part.py").write_text("FACTOR = 30")
    assert run(CALL)[1] == "60"


@pytest.mark.parametrize("fault", ["1 / 0", "time.sleep(600)"])
def test_a_process_that_fails_or_stalls_is_done_without(run, fault):
    assert run(CALL, before=fault) == ["1", "4", "1"]


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_the_process_ends_with_its_parent_and_not_with_a_fork(run):
    script = """
(process,) = ahead._processes.values()
if not os.fork():
    raise SystemExit
os.wait()
print(process.pid, process.poll())
"""
    pid, status = run(script, before="time.sleep(600)")
    assert status == "None"
    with pytest.raises(ProcessLookupError):
        os.kill(int(pid), 0)
