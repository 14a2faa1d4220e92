"""The package's shape: what it loads, what it exports, and that it installs."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from graphs import chain_data

import checkmate_py as cm

ROOT = Path(__file__).parents[1]


def python(*arguments, **options):
    done = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


WITHOUT_TORCH = """
import sys
from checkmate_py._cli.main import main
assert main("solve-problem p.json --budget 1KiB".split()) == 0
assert main("compare p.json --budgets 1KiB --solvers dtr --jobs 1".split()) == 0
assert "torch" not in sys.modules
"""


def test_the_commands_for_problem_files_start_without_torch(tmp_path):
    """`make lint` holds the order of the imports. It cannot tell those that wait until a model is given."""
    (tmp_path / "p.json").write_text(json.dumps(chain_data(3)))
    assert "dtr" in python("-c", WITHOUT_TORCH, cwd=tmp_path)


def test_every_public_name_exists_and_is_documented():
    manual = (ROOT / "docs" / "api.md").read_text()
    assert all(getattr(cm, name).__doc__ and f"`{name}" in manual for name in cm.__all__)


@pytest.mark.parametrize("has_cache", [False, True])
def test_a_read_only_install_and_home(has_cache, tmp_path, monkeypatch):
    """A file in place of each folder stops root too."""
    shutil.copytree(ROOT / "checkmate_py", tmp_path / "checkmate_py", ignore=shutil.ignore_patterns("__pycache__"))
    for blocked in (tmp_path / "home", *(file.with_name("__pycache__") for file in tmp_path.rglob("__init__.py"))):
        blocked.touch()
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setenv("CHECKMATE_CACHE", str(tmp_path / "cache") if has_cache else "")
    for name in ("XDG_CACHE_HOME", "NUMBA_CACHE_DIR"):
        monkeypatch.delenv(name, raising=False)
    script = """
import torch, checkmate_py._solvers
from checkmate_py._variants import bit_kernels
bit_kernels.pack(torch.ones(16), bits := torch.zeros(2, dtype=torch.uint8))
print(bit_kernels.__file__, bits.tolist())
"""
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout.startswith(str(tmp_path)) and done.stdout.endswith("[255, 255]\n"), done.stderr
    assert done.stderr.count("Set CHECKMATE_CACHE") == (not has_cache)
    assert bool(list(tmp_path.rglob("*.nbi"))) == has_cache


def test_a_built_wheel_runs_outside_the_checkout(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(ROOT / "checkmate_py", source / "checkmate_py", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("setup.cfg", "pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    python("-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path, source)
    python("-m", "pip", "install", "--no-deps", "--no-index", "--target", site, *tmp_path.glob("*.whl"))
    modules = [{file.relative_to(top) for file in (top / "checkmate_py").rglob("*.py")} for top in (ROOT, site)]
    assert modules[0] == modules[1]
    (site / "p.json").write_text(json.dumps(chain_data(3)))
    assert str(site) in python("-c", "import checkmate_py; print(checkmate_py.__file__)", cwd=site)
    assert "optimal" in python("-m", "checkmate_py", "solve-problem", "p.json", "--budget", "1KiB", cwd=site)
    assert (site / "bin" / "checkmate-py").exists()
