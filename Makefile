PYTHON ?= python3
EXTRAS ?= dali,dev
BIN := .venv/bin
READY := .venv/.ready

.PHONY: setup demo test lint bench compat resolve

setup: $(READY)

$(READY): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet -c constraints.txt -e ".[$(EXTRAS)]"
	touch $@

demo: $(READY)
	$(BIN)/python -m harness --multirun backend=torch_loader,dali_cpu measure.epochs=1

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test: lint
	$(BIN)/pytest -n auto --maxprocesses 4 --dist worksteal -m "not slow" $(PYTEST_ARGS)

bench: $(READY)
	$(BIN)/python -m benchmarks $(ONLY)

resolve: $(READY)
	$(BIN)/python tools/compat.py resolve

compat: $(READY)
	$(BIN)/python tools/compat.py run $(ONLY)
