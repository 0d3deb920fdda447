PYTHON ?= python3
BIN := .venv/bin
export PATH := $(CURDIR)/$(BIN):$(PATH)

# Tests spend a third of their time waiting, so two cores get three workers.
WORKERS ?= $(shell echo $$((($$(nproc) * 3 + 1) / 2)))
PYTEST := $(BIN)/pytest --numprocesses $(WORKERS) --maxprocesses 16 --dist loadgroup
QUICK := analysis compatibility history jobs metrics monitor report sampling settings store \
	triggers agent/test_recorder.py daemon/test_damaged_files.py gateway/test_joining.py \
	cli/test_commands.py::test_a_capture_is_listed_shown_reported_and_compared

.PHONY: demo test test-quick test-gpu lint bench soak

demo: .venv/.demo
	$(BIN)/underrun demo

test: .venv/.dev
	$(PYTEST)

# Under a minute on two cores: no server, no fuzzing, and one real job.
test-quick: .venv/.dev
	$(PYTEST) --quiet -m 'not slow and not hypothesis' $(addprefix tests/,$(QUICK))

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
