PYTHON ?= python3
BIN := $(CURDIR)/.venv/bin

.PHONY: demo test lint

# The venv comes first in both search paths, so that "python3" is its kernel and not one of the user's.
demo: .venv/.installed
	mkdir -p demo
	PATH="$(BIN):$$PATH" JUPYTER_PATH="$(CURDIR)/.venv/share/jupyter" \
		.venv/bin/papermill notebooks/quickstart.ipynb demo/quickstart.ipynb \
		--kernel python3 --parameters save_to demo --no-progress-bar --log-level WARNING
	@for result in cell program; do \
		echo; .venv/bin/advisor-nb report demo/$$result.nc || exit; \
	done
	@echo
	@echo "Charts: demo/cell.html and demo/program.html. The executed notebook: demo/quickstart.ipynb."

test: .venv/.installed-dev
	.venv/bin/python -m pytest

lint: .venv/.installed-dev
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/lint-imports

.venv/bin/pip:
	$(PYTHON) -m venv .venv

.venv/.installed: pyproject.toml | .venv/bin/pip
	.venv/bin/python -m pip install --quiet --editable '.[notebooks]'
	touch $@

.venv/.installed-dev: pyproject.toml | .venv/bin/pip
	.venv/bin/python -m pip install --quiet --editable '.[dev]'
	touch $@ .venv/.installed
