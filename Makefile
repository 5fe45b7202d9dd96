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

# Processes that run tests. One that is done takes tests from another's queue.
WORKERS ?= 2
PYTEST := $(BIN)/python -m pytest -n $(WORKERS) --dist worksteal

.PHONY: demo test test-quick test-gpu lint install bytecode

demo: $(READY)
	$(BIN)/python -m rlhf.train ppo

test: bytecode
	$(PYTEST)

test-quick: bytecode
	$(PYTEST) -m "not slow" $(QUICK)

# Where PYTHONDONTWRITEBYTECODE is set, each process that a test starts would compile the source again.
bytecode: $(READY)
	$(BIN)/python -m compileall -q rlhf benchmarks tests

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
