PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint docs walkthrough benchmark

demo: .venv/has-examples
	$(BIN)/python examples/digits.py

test: .venv/has-test
	$(BIN)/pytest -q -n 2

lint: .venv/has-lint .venv/has-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Builds the manual into site/. Any broken link or anchor is an error.
docs: .venv/has-docs
	$(BIN)/mkdocs build

walkthrough: .venv/has-docs
	$(BIN)/python scripts/walkthrough.py

benchmark: .venv/has-benchmark
	$(BIN)/python -m benchmarks $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv .venv

# One stamp per extra, so the demo does not wait for PyTorch to install.
.venv/has-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch $@
