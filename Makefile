# Each target sets up what it needs, in .venv.
PYTHON ?= python3
BIN := .venv/bin
PYTEST := $(BIN)/pytest --dist loadgroup
# Many tests wait for Slurm, a store or a clock, so even two cores keep four workers going.
WORKERS ?= 4
INSTALL := install --quiet --disable-pip-version-check --constraint constraints.txt

.PHONY: demo test quick soak conformance lint bench bench-engines gpu-report

demo: .venv/has-library
	$(BIN)/python experiments/demo.py

# Many tests launch scripts, which then need not compile the package each time.
test: lint
	$(BIN)/python -m compileall -q resumable samplers experiments
	$(PYTEST) --numprocesses $(WORKERS)
	$(PYTEST) --numprocesses $(WORKERS) --device sim

quick: lint
	$(PYTEST) --numprocesses auto --maxprocesses $(WORKERS) -m "not slow"

soak: .venv/has-tools
	$(PYTEST) --numprocesses $(WORKERS) --exhaustive -m exhaustive
	$(PYTEST) --numprocesses $(WORKERS) --exhaustive -m exhaustive --device sim
	FUZZ_EXAMPLES=$${FUZZ_EXAMPLES:-500} $(PYTEST) --numprocesses $(WORKERS) --timeout 0 tests/storage/test_fuzzed_files.py
	$(BIN)/python -m tests.soak

conformance: .venv/has-tools
	$(BIN)/python -m tests.conformance $(ONLY)

# The peers get an environment of their own, where our tools do not slow their imports.
bench: .venv-bench/has-peers
	.venv-bench/bin/python -m experiments.benchmarks $(ONLY)
	$(if $(ONLY),,$(MAKE) bench-engines)

bench-engines: .venv/has-tools
	$(BIN)/python -m experiments.benchmarks engines memory

# It must work without a network, so it installs nothing: without .venv, PYTHON needs the dev extra's packages.
gpu-report:
	$(if $(wildcard $(BIN)/python),$(BIN)/python,$(PYTHON)) -m tests.gpu_report $(ARGS)

lint: .venv/has-tools
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

.venv/has-library: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip $(INSTALL) --editable .
	touch $@

.venv/has-tools: .venv/has-library tests/conformance/apart.txt
	$(BIN)/pip $(INSTALL) --editable ".[dev]"
	$(BIN)/pip $(INSTALL) --no-deps --upgrade --target .venv/apart --requirement tests/conformance/apart.txt
	touch $@

.venv-bench/has-peers: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv-bench
	.venv-bench/bin/pip $(INSTALL) --editable ".[bench]"
	# Without torchvision, which it asks for but does not need here, and which would replace torch.
	.venv-bench/bin/pip $(INSTALL) --no-deps litdata
	touch $@
