# PYTHON=python3.12 picks the interpreter, and VENV=... where the environment goes.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.ready

# test-gpu installs nothing, since a GPU host may have no network. It uses PYTHON if that is given
# or an environment is active, else the environment of `make install` if there is one.
CHOSEN := $(filter-out file,$(origin PYTHON))$(VIRTUAL_ENV)
GPU_PYTHON := $(if $(CHOSEN),$(PYTHON),$(or $(wildcard $(BIN)/python),$(PYTHON)))

# The inner loop tests the core. QUICK=tests/data picks another part, and QUICK=tests all of them.
QUICK ?= tests/objectives tests/precision tests/rollout tests/trainers

.PHONY: demo test test-quick test-gpu lint install

demo: $(READY)
	$(BIN)/python -m rlhf.train ppo

test: $(READY)
	$(BIN)/python -m pytest -n 2

test-quick: $(READY)
	$(BIN)/python -m pytest -n 2 -m "not slow" $(QUICK)

# PART=resume runs one part, and OUT=... names the result file or its folder. See docs/gpu.md.
test-gpu:
	$(GPU_PYTHON) -m benchmarks.gpu $(PART) $(if $(OUT),--out "$(OUT)")

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

install: $(READY)

# torch comes first, so that DeepSpeed's build finds it.
$(READY): pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet $$(grep '^torch==' constraints.txt)
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@
