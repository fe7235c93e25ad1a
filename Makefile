PYTHON ?= python3
EXTRA ?= test
BIN := .venv/bin

.PHONY: demo test lint

demo: .venv/has-core
	$(BIN)/nnsched demo

test: .venv/has-$(EXTRA)
	$(BIN)/pytest -n auto

lint: .venv/has-full-test .venv/has-lint
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy --strict nnsched
	$(BIN)/lint-imports

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/has-core: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/has-%: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable ".[$*]"
	touch $@
