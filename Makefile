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

.PHONY: help up train run check sweep lab status logs down doctor runs report top stacks shell bench base-image test test-unit test-long test-bench score soak forecast lint docs locks other-python

help:
	@echo 'Cluster'
	@echo '  make up                  Start the cluster, or resize it'
	@echo '  make down                Stop and remove it'
	@echo '  make status, logs        Show its nodes, or their logs'
	@echo '  make doctor              Check that this machine can run tfrig'
	@echo '  make base-image          Build the base image locally, if no registry can be reached'
	@echo 'Training'
	@echo '  make train               Train a built-in model, or your own Keras model'
	@echo '  make run SCRIPT=my.py    Run and profile your own distributed script'
	@echo '  make check SCRIPT=my.py  Test whether it trains correctly on several workers'
	@echo '  make sweep SCRIPT=my.py  Measure and forecast how it scales'
	@echo '  make runs, report        List the saved runs, or show the results of one'
	@echo '  make top, stacks, shell  Inspect a run in progress'
	@echo '  make lab LAB=placement   Reproduce a common problem, then fix it'
	@echo '  make bench               Benchmark tfrig'
	@echo 'Development (see CONTRIBUTING.md)'
	@echo '  make test                Lint, check types, and run the unit and integration tests'
	@echo '  make lint, test-unit     Run only the linters, or only the unit tests'
	@echo '  make test-long           Run the slow tests'
	@echo '  make score, soak, forecast, test-bench'
	@echo '                           Run the long measurements'
	@echo '  make docs, locks         Regenerate the command reference, or the dependency locks'
	@echo
	@echo 'Set the cluster with WORKERS, PS, CPUS and GPUS, and pass any other flags in ARGS:'
	@echo '  make train WORKERS=4 PS=2 CPUS=0-7 ARGS="--model cnn"'
	@echo '  make train ARGS=--help'

up train: $(HOST)
	@$(TFRIG) $@ $(SHAPE) $(ARGS)

run check sweep: $(HOST)
	@$(if $(SCRIPT)$(ARGS),,$(error Name the script: make $@ SCRIPT=my.py))
	@$(TFRIG) $@ $(if $(SCRIPT),$(call quote,$(SCRIPT))) $(SHAPE) $(ARGS)

lab: $(HOST)
	@$(TFRIG) lab $(if $(LAB),$(call quote,$(LAB))) $(ARGS)

status logs down doctor runs report top stacks shell bench: $(HOST)
	@$(TFRIG) $@ $(ARGS)

base-image: $(HOST)
	@$(BIN)/python -m tfrig.environments.base_image

THREE_AT_ONCE := --numprocesses 3 --dist loadgroup --no-loadscope-reorder

test: lint
	$(BIN)/pytest -m "not long and not measurement" $(THREE_AT_ONCE) $(ARGS)

test-unit: $(DEV)
	$(BIN)/pytest tests/unit $(ARGS)

# With ARGS, one at a time, so that -s shows a test's figures.
test-long: $(DEV)
	$(BIN)/pytest -m long $(or $(ARGS),$(THREE_AT_ONCE))

# Measurements, which print their figures.
score soak: $(DEV)
	$(BIN)/pytest -s -m "long or measurement" tests/integration/test_$@.py $(ARGS)

forecast: $(DEV)
	$(BIN)/pytest -s -m measurement tests/integration/test_sweep.py $(ARGS)

test-bench: $(DEV)
	$(BIN)/pytest tests/integration/test_bench.py $(ARGS)

lint: $(DEV)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: $(HOST)
	$(BIN)/python docs/generate_commands.py

locks: $(DEV)
	PATH="$(CURDIR)/$(BIN):$$PATH" locks/update.sh $(ARGS)

# Set-up speaks on standard error, so that ARGS=--json gives nothing but JSON even the first time.
# Wheels only: a build from source would take minutes to fail, and not say that this Python is the cause.
INSTALL = $(BIN)/python -m pip install --quiet --disable-pip-version-check --no-deps --only-binary :all: >&2
# A Python that is named on the command line replaces an environment that was made with another.
SAME_PYTHON = [ "$$($(PYTHON) -VV 2>&1)" = "$$($(BIN)/python -VV 2>&1)" ]
OTHER_PYTHON := $(if $(filter command line,$(origin PYTHON)),$(shell $(SAME_PYTHON) || echo other-python))

$(HOST): locks/host.txt pyproject.toml $(OTHER_PYTHON)
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || \
		{ echo "tfrig needs Python 3.11 or later. Name one, as in: make PYTHON=python3.14" >&2; exit 2; }
	@$(PYTHON) -c 'import sys; sys.exit(sys.platform in ("win32", "cygwin", "msys"))' || \
		{ echo "tfrig does not run on Windows itself. Clone it inside WSL2 (wsl --install)." >&2; exit 2; }
	@echo "Setting up the Python environment in .venv$(if $(and $(OTHER_PYTHON),$(wildcard .venv)), anew: it was made with another Python)" >&2
	@[ -z "$(OTHER_PYTHON)" ] && $(BIN)/python -m pip --version >/dev/null 2>&1 || $(PYTHON) -m venv --clear .venv >&2
	@$(INSTALL) --require-hashes -r locks/host.txt || \
		{ echo "If pip reached its index, it has no wheel for this Python. Name another, as in: make PYTHON=python3.14" >&2; exit 2; }
	@$(INSTALL) --no-build-isolation --editable .
	@touch $@

$(DEV): locks/dev.txt $(HOST)
	@$(BIN)/python -m tfrig.runtimes.local.can_run
	@echo "Installing TensorFlow and the test tools in .venv" >&2
	@$(INSTALL) --require-hashes -r locks/dev.txt
	@touch $@
