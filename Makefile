# Each target sets up .venv from the pinned versions first.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
DEMO_DIR ?= runs/demo

.PHONY: demo quick test lint docs site constraints

# uv installs the same pins as pip, several times faster.
INSTALL := $(BIN)/uv pip install --quiet --compile-bytecode --python $(BIN)/python
PYTEST := $(BIN)/pytest --numprocesses=2 --dist=loadfile --no-loadscope-reorder
# The tests' second ONNX runtime. Its only other dependency is its telemetry, so it is not in the `dev` extra.
OPENVINO := openvino==2026.5.1

$(BIN)/uv:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --constraint constraints.txt uv

$(VENV)/.installed: setup.cfg constraints.txt | $(BIN)/uv
	$(INSTALL) --constraint constraints.txt --editable .
	touch $@

$(VENV)/.installed-dev: $(VENV)/.installed Makefile
	$(INSTALL) --constraint constraints.txt --editable '.[dev]'
	$(INSTALL) --no-deps $(OPENVINO)
	touch $@

demo: $(VENV)/.installed
	$(BIN)/official-ext train --experiment=icnet_pets --recipe=demo --model_dir=$(DEMO_DIR)
	$(BIN)/official-ext eval $(DEMO_DIR)
	$(BIN)/official-ext export $(DEMO_DIR)
	@echo "The run is in $(DEMO_DIR): open $(DEMO_DIR)/report.html. The SavedModel is in $(DEMO_DIR)/export."

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

quick: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(PYTEST) -m 'not slow' --durations=5 --durations-min=8 $(PYTEST_FLAGS)

test: lint site
	.ci/system-packages
	$(BIN)/official-ext install-horovod
	$(PYTEST) $(PYTEST_FLAGS)

docs: $(VENV)/.installed
	$(BIN)/python docs/make_reference.py

site: $(VENV)/.installed-dev
	$(BIN)/mkdocs build

constraints: | $(BIN)/uv
	(echo '-e .[dev]'; echo uv) | $(BIN)/uv pip compile --quiet --no-header --no-annotate --no-emit-package official-ext --python-version 3.11 - > constraints.txt
