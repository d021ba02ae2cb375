PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --constraint constraints.txt
PYTEST := $(BIN)/python -m pytest --numprocesses 2 --dist loadfile

.PHONY: demo test quick lint

demo: .venv/.installed
	$(BIN)/reflectune run

test: .venv/.installed-for-tests
	$(PYTEST)

quick: .venv/.installed-for-tests
	$(PYTEST) -m "not slow"

lint: .venv/.installed-for-tests
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.installed: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --editable .
	touch $@

# After the plain install, because DeepSpeed's build looks for torch.
.venv/.installed-for-tests: .venv/.installed
	$(INSTALL) --editable ".[test]"
	touch $@
