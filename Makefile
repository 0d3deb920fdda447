PYTHON ?= python3
BIN := .venv/bin
export PATH := $(CURDIR)/$(BIN):$(PATH)

.PHONY: demo test test-gpu lint bench soak

demo: .venv/.demo
	$(BIN)/underrun demo

test: .venv/.dev
	$(BIN)/pytest

test-gpu: .venv/.dev
	$(BIN)/pytest tests/gpu

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

soak: .venv/.dev
	PYTHONPATH=tests $(BIN)/python benchmarks/soak $(SOAK)

bench: .venv/.dev
	PYTHONPATH=tests $(BIN)/python benchmarks/cost $(BENCH)

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.demo: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable . torch==2.13.0
	touch $@

.venv/.dev: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@ .venv/.demo
