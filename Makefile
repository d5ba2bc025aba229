# Each target calls the tfrig command of the same name. ARGS="..." passes further flags.
# This file keeps to what Make 3.81 has, since macOS ships that.

PYTHON ?= python3
BIN := .venv/bin
TFRIG := $(BIN)/tfrig
HOST := .venv/host.installed
DEV := .venv/dev.installed

# A value as one word for the shell, whatever it holds.
quote = '$(subst ','\'',$(1))'
# Only from the command line: a variable named PS or CPUS in the environment is hardly meant for us.
flag = $(if $(and $(filter command line,$(origin $(2))),$($(2))),$(1) $(call quote,$($(2))))
SHAPE = $(strip $(call flag,--workers,WORKERS) $(call flag,--ps,PS) $(call flag,--cpuset-cpus,CPUS) $(call flag,--gpus,GPUS))

# A misspelt variable would otherwise be dropped without a word. Those of a Make that calls this one are its own.
GIVEN := $(foreach name,$(.VARIABLES),$(if $(filter command line,$(origin $(name))),$(name)))
UNKNOWN := $(filter-out ARGS WORKERS PS CPUS GPUS SCRIPT LAB PYTHON TFRIG_% DOCKER_% CUDA_%,$(GIVEN))
$(if $(and $(UNKNOWN),$(filter 0,$(MAKELEVEL))),$(warning $(UNKNOWN) has no effect. Pass flags as ARGS="--epochs 3", or see make help))

.PHONY: help up train run lab status logs down report top bench base-image test test-unit test-long lint locks

help:
	@echo "make up | train | run SCRIPT=f.py | status | logs | down | report | top | lab LAB=x | bench | test | test-unit | test-long | base-image"
	@echo 'For example: make train WORKERS=4 PS=2 CPUS=0-7 ARGS="--model cnn"'

up train: $(HOST)
	@$(TFRIG) $@ $(SHAPE) $(ARGS)

run: $(HOST)
	@$(if $(SCRIPT),,$(error Name the script: make run SCRIPT=my.py))
	@$(TFRIG) run $(call quote,$(SCRIPT)) $(SHAPE) $(ARGS)

lab: $(HOST)
	@$(TFRIG) lab $(if $(LAB),$(call quote,$(LAB))) $(ARGS)

status logs down report top bench: $(HOST)
	@$(TFRIG) $@ $(ARGS)

base-image: $(HOST)
	@$(BIN)/python -m tfrig.images.base

test: lint
	$(BIN)/pytest -m "not long" --numprocesses 3 --dist loadgroup --no-loadscope-reorder $(ARGS)

test-unit: $(DEV)
	$(BIN)/pytest tests/unit $(ARGS)

test-long: $(DEV)
	$(BIN)/pytest -m long $(ARGS)

lint: $(DEV)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

locks: $(DEV)
	PATH="$(CURDIR)/$(BIN):$$PATH" locks/update.sh $(ARGS)

# Set-up speaks on standard error, so that ARGS=--json gives nothing but JSON even the first time.
INSTALL = $(BIN)/python -m pip install --quiet --disable-pip-version-check --no-deps >&2

$(HOST): locks/host.txt pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || \
		{ echo "tfrig needs Python 3.11 or later. Name one with make PYTHON=python3.12" >&2; exit 2; }
	@echo "Setting up the Python environment in .venv" >&2
	@$(BIN)/python -m pip --version >/dev/null 2>&1 || $(PYTHON) -m venv --clear .venv >&2
	@$(INSTALL) --require-hashes -r locks/host.txt
	@$(INSTALL) --no-build-isolation --editable .
	@touch $@

$(DEV): locks/dev.txt $(HOST)
	@echo "Installing TensorFlow and the test tools in .venv" >&2
	@$(INSTALL) --require-hashes -r locks/dev.txt
	@touch $@
