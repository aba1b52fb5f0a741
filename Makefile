PYTHON ?= python3
EXTRAS ?= dali,dev
BIN := .venv/bin
INSTALLED := .venv/.installed
READY := .venv/.ready
LIBRARIES := .venv/libraries
PEERS := .venv/peers
ACCURACY_ENV ?= .venv/accuracy
ROUNDS ?= 1

# With this set, every process of a test would compile the package anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: setup demo test test-libraries lint bench accuracy gpu-check compat resolve

setup: $(READY)

$(INSTALLED): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet -c constraints.txt -e .
	touch $@

$(READY): $(INSTALLED)
	$(BIN)/python -m pip install --quiet -c constraints.txt -e ".[$(EXTRAS)]"
	touch $@

demo: $(INSTALLED)
	$(BIN)/python -m harness --multirun data.layout=source,h264 measure.epochs=1 wandb.mode=disabled
	$(BIN)/python -m harness task=watch wandb.mode=disabled -- $(BIN)/python examples/tutorial/train.py

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test: lint
	$(BIN)/pytest -n auto --maxprocesses 4 --dist worksteal -m "not slow" $(PYTEST_ARGS)

$(LIBRARIES): tests/libraries/requirements.txt | $(READY)
	rm -rf $@
	$(BIN)/python -m pip install --quiet --no-deps --target $@ -r $<

test-libraries: $(READY) $(LIBRARIES)
	HARNESS_TEST_LIBRARIES=1 PYTHONPATH=$(CURDIR)/$(LIBRARIES) \
	  $(BIN)/pytest -n auto --maxprocesses 4 --dist worksteal -m libraries $(PYTEST_ARGS)

$(PEERS): benchmarks/requirements.txt | $(READY)
	rm -rf $@
	$(BIN)/python -m pip install --quiet --no-deps --target $@ -r $<

bench: $(READY) $(PEERS)
	PYTHONPATH=$(CURDIR)/$(PEERS) $(BIN)/python -m benchmarks $(ONLY)

$(ACCURACY_ENV)/requirements.txt: benchmarks/accuracy/requirements.txt
	$(PYTHON) -m venv $(ACCURACY_ENV)
	$(ACCURACY_ENV)/bin/python -m pip install --quiet --no-deps -r $< -e .
	cp $< $@

# PYTHONPATH makes it measure this checkout, even if another one built the environment.
accuracy: $(ACCURACY_ENV)/requirements.txt
	PYTHONPATH=$(CURDIR)/src $(ACCURACY_ENV)/bin/python -m benchmarks.accuracy --rounds $(ROUNDS) \
	  $(if $(KEEP),--keep $(KEEP)) $(ONLY)

gpu-check: $(READY)
	$(BIN)/python -m tools.gpu_check

resolve: $(READY)
	$(BIN)/python tools/compat.py resolve

compat: $(READY)
	$(BIN)/python tools/compat.py run $(ONLY)
