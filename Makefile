PYTHON ?= python$(shell cat .python-version)
VENV ?= .venv
# The PyTorch to install first: any pip arguments that give 2.11 to 2.15.
TORCH ?= 'torch<2.16'
BIN := $(VENV)/bin
# pip skips compiling, so Python must cache the bytecode of the modules that it imports.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-browser test-vision lint setup

demo: setup
	$(BIN)/relvqa train --graph semantic

test: setup
	$(BIN)/pytest -n 2 --dist worksteal

# It needs Chromium or Chrome on the PATH, or named in CHROMIUM.
test-browser: setup
	$(BIN)/pytest -m browser tests/experiments

# It downloads the pretrained models.
test-vision: setup
	$(BIN)/pytest -m vision tests/vision

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

setup: $(VENV)/.installed

$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --no-compile $(TORCH) torchvision
	$(BIN)/pip install --quiet --no-compile --editable '.[dev,vision,browser]'
	touch $@
