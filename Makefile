# Each target sets up what it needs, in .venv.
PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet --disable-pip-version-check --constraint constraints.txt

.PHONY: demo test quick lint

demo: .venv/has-library
	$(BIN)/python experiments/demo.py

test: lint
	$(BIN)/pytest --numprocesses auto --maxprocesses 4

quick: lint
	$(BIN)/pytest --numprocesses auto --maxprocesses 4 -m "not slow and not gpu"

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
