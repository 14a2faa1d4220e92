# Each target does its own set-up, in .venv.
PYTHON ?= python3
BIN := .venv/bin
READY := .venv/ready
OLDEST := .venv-oldest

# pip would take minutes to compile every module. Python compiles those that are used, and must keep the result.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo compiled test test-oldest lint data notebooks benchmark gpu null-gpu

$(READY): setup.cfg pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --no-compile --editable ".[dev]"
	touch $@

demo: $(READY)
	$(BIN)/python examples/demo.py

# Otherwise each of the test workers would compile the solver for itself.
compiled: $(READY)
	$(BIN)/python -c "from checkmate_py._solvers import warm_up; warm_up()"

test: compiled
	$(BIN)/python -m pytest --numprocesses 2 --dist worksteal

# The oldest torch that we support, in an environment of its own.
$(OLDEST)/ready: setup.cfg pyproject.toml
	$(PYTHON) -m venv $(OLDEST)
	$(OLDEST)/bin/python -m pip install --quiet --no-compile "torch==2.11.*" --editable ".[test]"
	touch $@

test-oldest: $(OLDEST)/ready
	$(OLDEST)/bin/python -m pytest --numprocesses 2 --dist worksteal

null-gpu: $(READY)
	tests/null_gpu/run $(BIN)/python -m pytest -m "cuda and no_values"

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(BIN)/mypy

# Runs a command that measures, with empty caches. glibc is told to reuse freed memory, as in the benchmarks.
MEASURING = cache=$$(mktemp -d) && trap 'rm -r $$cache' EXIT && export PATH="$(CURDIR)/$(BIN):$$PATH" \
	CHECKMATE_CACHE=$$cache TORCHINDUCTOR_CACHE_DIR=$$cache MALLOC_MMAP_MAX_=0 MALLOC_TRIM_THRESHOLD_=1000000000000 &&

data: compiled
	$(MEASURING) for script in solvers/[a-z]*.py; do python $$script --time-limit 10 || exit; done

notebooks: compiled
	$(MEASURING) jupyter execute --inplace notebooks/*.ipynb

benchmark: $(READY)
	$(BIN)/python benchmarks/training.py all --peers
	$(BIN)/python benchmarks/training.py all --live

gpu: $(READY)
	$(BIN)/python benchmarks/gpu.py
