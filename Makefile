PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
# Each file runs in one process, so that its fixtures are built once.
PYTEST = $(BIN)/python -m pytest --numprocesses 2 --dist loadfile

.PHONY: example test test-long lint docs packages compatibility kernel-signatures

example: $(VENV)/has-dasktree
	$(BIN)/python examples/flights.py

test: $(VENV)/has-dev-tools
	$(PYTEST) -m 'not (slow or long)' $(PYTEST_FLAGS)

# Some of these skip without root, ../shared or the programs that .ci/run installs.
test-long: $(VENV)/has-dev-tools
	$(PYTEST) -m 'slow or long' $(PYTEST_FLAGS)

lint: $(VENV)/has-dev-tools
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/has-dev-tools
	$(BIN)/mkdocs build --strict

packages: $(VENV)/has-dev-tools
	.ci/packages $(BIN)/python

compatibility: $(VENV)/has-dev-tools
	.ci/compatibility $(BIN) 3.15

kernel-signatures: $(VENV)/has-dasktree
	$(BIN)/python -m benchmarks.record_signatures

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/has-dasktree: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable .
	touch $@

$(VENV)/has-dev-tools: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@ $(VENV)/has-dasktree
