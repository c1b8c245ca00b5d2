PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test install bench reference

demo: .venv/installed
	$(BIN)/covey demo

test: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/pytest -q --numprocesses 2

install: .venv/installed

reference: .venv/installed
	$(BIN)/python -X utf8 -m covey.core.reference > docs/reference.md

bench: .venv/installed
	$(BIN)/python -m benchmarks $(ONLY)

.venv/installed: pyproject.toml constraints.txt
	test -d .venv || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[dev,energy,onnx,pretrained,reinforce,tensorboard]"
	$(BIN)/python -m compileall -q src
	touch $@
