# Every target sets up what it needs in .venv. ARGS go to the command, as in: make verify ARGS=--quick
PYTHON ?= python3
BIN := .venv/bin

.PHONY: verify test npu lint

verify: .venv/installed
	$(BIN)/mindspeed-verify $(ARGS)

test: .venv/installed
	$(BIN)/pytest -n auto $(ARGS)

npu: .venv/installed
	$(BIN)/tox -e npu -- $(ARGS)

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(BIN)/mypy

.venv/installed: pyproject.toml tools/install.py
	$(PYTHON) -m venv .venv
	$(BIN)/python tools/install.py dev
	touch $@
