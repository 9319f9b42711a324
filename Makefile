PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# The release that the tests and the published figures are made with.
TORCH := torch==2.13.0
# Python compiles the modules that are imported, which are few of those that pip installs.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: example test soak bench

example: $(VENV)/.has-torch
	$(BIN)/python examples/next_word.py $(ARGS)

test: $(VENV)/.has-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/pytest -n 2 --dist worksteal $(ARGS)

soak: $(VENV)/.has-test
	$(BIN)/pytest -m soak $(ARGS)

# TorchRec asks for CUDA's FBGEMM, so the bench extra has its other needs.
bench: $(VENV)/.has-bench
	$(BIN)/python -m pip install --quiet --no-deps "torchrec==1.9.*"
	$(BIN)/python -m benchmarks $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.has-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-compile $(TORCH) --editable ".[$*]"
	touch $@
