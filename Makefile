PYTHON ?= python3
# For faiss on a GPU, in a new .venv: make run REQUIREMENTS=requirements-gpu.txt
REQUIREMENTS ?= requirements.txt
BIN := .venv/bin
READY := .venv/ready

.PHONY: run test lint install

run: $(READY)
	@$(BIN)/python train.py $(ARGS)

test: $(READY)
	$(BIN)/pytest --numprocesses=auto --maxprocesses=4 --dist=loadfile $(ARGS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(BIN)/mypy

install: $(READY)

$(READY): requirements*.txt pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --requirement $(REQUIREMENTS)
	$(BIN)/pip install --quiet --no-deps --editable .
	@touch $@
