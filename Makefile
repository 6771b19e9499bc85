PYTHON ?= python3
BIN := .venv/bin
PYTEST := $(BIN)/python -m pytest --numprocesses 2

.PHONY: demo notebooks test test-slow test-notebooks lint platforms installs

# Executes the four notebooks on the built-in synthetic data.
demo: .venv/demo-ready
	$(BIN)/python -m tools.run_notebooks

# Stores the demo's outputs in the notebooks, and renews what is made from them.
notebooks: .venv/demo-ready
	$(BIN)/python -m tools.renew_notebooks

# These three run every test between them. In the order of the files, the docstrings' examples come last,
# and are short enough to let both workers end together.
test: .venv/test-ready
	$(PYTEST) --dist loadfile --no-loadscope-reorder -m "not slow and not program and not notebook"

test-slow: .venv/test-ready
	$(PYTEST) --dist loadfile -m "(slow or program) and not notebook"

test-notebooks: .venv/test-ready
	$(PYTEST) --dist loadgroup -m notebook

lint: .venv/test-ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/python -m tools.settings_page --check
	$(BIN)/python -m tools.standalone --check

# Builds Kaggle's and Colab's TPU package sets and the newest releases, and tests the kit in each.
platforms: .venv/test-ready
	$(BIN)/python -m tools.platforms

# Installs a built wheel and this repository's git URL outside the checkout, and runs the demo from each.
installs: .venv/test-ready
	$(BIN)/python -m tools.installs

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/demo-ready: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[local,notebooks]"
	touch $@

# Not every package index serves libtpu. Without it, the tests of the TPU compiler skip.
.venv/test-ready: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[local,notebooks,dicom,dicom-gpl,tables,hub,timm,dev]"
	if $(BIN)/python -m pip index versions libtpu >/dev/null 2>&1; then \
		$(BIN)/python -m pip install --quiet --editable ".[preflight]"; fi
	touch $@ .venv/demo-ready
