PYTHON ?= python3
EXTRA ?= test
SEEDS ?= 0:1000
FORMATS ?= onnx tflite
KERNELS ?=
BIN := .venv/bin

.PHONY: demo test differential exports open-shapes narrow-vectors voice lint

demo: .venv/has-core
	$(BIN)/nnsched demo

test: .venv/has-$(EXTRA)
	$(BIN)/pytest -n auto

differential: .venv/has-$(EXTRA)
	$(BIN)/python -m tests.differential --seeds $(SEEDS) --formats $(FORMATS)

exports: .venv/has-full-test
	$(BIN)/python -m tests.exports

open-shapes: .venv/has-$(EXTRA)
	NNSCHED_SEEDS=100 $(BIN)/pytest -n auto tests/kernels/test_open_shapes.py

narrow-vectors: .venv/has-$(EXTRA)
	if grep -qw avx2 /proc/cpuinfo; then \
	    NUMBA_CPU_NAME=haswell NUMBA_CPU_FEATURES=+avx2,+fma,+f16c $(BIN)/pytest -n auto tests/kernels $(KERNELS); \
	fi
	NUMBA_CPU_NAME=generic $(BIN)/pytest -n auto tests/kernels $(KERNELS)

# transformers needs an older tokenizers than the other tests do.
voice: .venv/voice/ready
	.venv/voice/bin/pytest tests/examples/voice_checks.py

.venv/voice/ready: pyproject.toml
	$(PYTHON) -m venv .venv/voice
	.venv/voice/bin/pip install --quiet --editable ".[voice]" torch==2.13.0 pytest pytest-asyncio
	touch $@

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
