PYTHON ?= python3
BIN := .venv/bin

.PHONY: run test lint bench test-cluster

run: .venv/installed
	$(BIN)/activator serve config/examples/slow-start.yaml $(ARGS)

test: .venv/installed-dev
	$(BIN)/pytest -n 3 $(ARGS)

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: .venv/installed-dev
	$(BIN)/python -m benchmarks $(ARGS)

test-cluster: .venv/installed-dev
	$(BIN)/pytest tests/cluster $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/installed-dev: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@ .venv/installed
