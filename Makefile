# Each target sets up what it needs, in .venv.
PYTHON ?= python3
BIN := .venv/bin
PYTEST := $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadgroup
INSTALL := $(BIN)/pip install --quiet --disable-pip-version-check --constraint constraints.txt

.PHONY: demo test quick soak lint

demo: .venv/has-library
	$(BIN)/python experiments/demo.py

test: lint
	$(PYTEST)

quick: lint
	$(PYTEST) -m "not slow and not gpu"

soak: .venv/has-tools
	$(BIN)/python -m tests.soak

lint: .venv/has-tools
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

.venv/has-library: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(INSTALL) --editable .
	touch $@

.venv/has-tools: .venv/has-library
	$(INSTALL) --editable ".[dev]"
	touch $@
