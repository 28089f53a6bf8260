PYTHON ?= python3
BIN := .venv/$(if $(filter Windows_NT,$(OS)),Scripts,bin)
# `make install REQUIREMENTS=requirements-gpu.txt` takes faiss for GPUs, and later commands keep that choice.
REQUIREMENTS ?= $(or $(notdir $(wildcard .venv/installed/*.txt)),requirements.txt)
READY := .venv/installed/$(REQUIREMENTS)
PYTEST := $(BIN)/pytest --numprocesses=auto --maxprocesses=4 --dist=loadfile --no-loadscope-reorder

.PHONY: run test test-release lint gpu-check install

run: $(READY)
	@$(BIN)/python train.py $(ARGS)

test: $(READY)
	$(PYTEST) -m "not release" $(ARGS)

test-release: $(READY)
	$(PYTEST) -m release $(ARGS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(BIN)/mypy

gpu-check: $(READY)
	$(BIN)/python benchmarks/gpu.py $(ARGS)

install: $(READY)

$(READY): requirements*.txt pyproject.toml
	$(PYTHON) -m venv $(if $(wildcard $@),,--clear) .venv
	@echo "Installing the libraries. The first time, this takes some minutes."
	$(BIN)/pip install --quiet $(PIP_ARGS) --requirement $(REQUIREMENTS)
	$(BIN)/pip install --quiet --no-deps --editable .
	@mkdir -p $(@D) && touch $@
