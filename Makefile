# Each target does its own set-up, in .venv.
PYTHON ?= python3
BIN := .venv/bin
READY := .venv/ready
OLDEST := .venv-oldest

.PHONY: demo test test-oldest lint benchmark gpu null-gpu

$(READY): setup.cfg pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --editable ".[dev]"
	touch $@

demo: $(READY)
	$(BIN)/python benchmarks/training.py resnet50 planned:0.4 --rounds 3 --verbose

test: $(READY)
	$(BIN)/python -m pytest --numprocesses 2 --dist worksteal

# The oldest torch that we support, in an environment of its own.
$(OLDEST)/ready: setup.cfg pyproject.toml
	$(PYTHON) -m venv $(OLDEST)
	$(OLDEST)/bin/python -m pip install --quiet "torch==2.11.*" --editable ".[test]"
	touch $@

test-oldest: $(OLDEST)/ready
	$(OLDEST)/bin/python -m pytest --numprocesses 2 --dist worksteal

null-gpu: $(READY)
	tests/null_gpu/run $(BIN)/python -m pytest -m "cuda and no_values"

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

benchmark: $(READY)
	$(BIN)/python benchmarks/training.py all --peers

gpu: $(READY)
	$(BIN)/python benchmarks/gpu.py
