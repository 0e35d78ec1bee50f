# Each target makes the virtualenv that it needs, under .venvs/.
#
#   make test PYTHON=python3.11               choose the interpreter
#   make test JAX=newest                      replace the JAX of constraints.txt; or JAX=0.11.2
#   make demo ARGS=--precision=fp16           pass arguments to the target's program

PYTHON ?= python3
JAX ?=
ARGS ?=

PYTHON_VERSION := $(shell "$(PYTHON)" -c 'import sys; v = sys.version_info; \
	v >= (3, 11) and print("%d.%d" % v[:2])')
ifeq ($(PYTHON_VERSION),)
$(error PYTHON=$(PYTHON) is not Python 3.11 or newer. Name one, as in: make PYTHON=python3.12)
endif
VENVS := .venvs/py$(PYTHON_VERSION)-jax-$(or $(JAX),pinned)

# bench-time and test-gpu use the device that is here. Where PYTHON's own JAX sees a GPU, they use
# that installation as it is, and need no network.
ifneq ($(filter bench-time test-gpu,$(MAKECMDGOALS)),)
OWN_GPU := $(shell "$(PYTHON)" -c 'import jax; print(jax.devices("gpu")[0].id)' 2>/dev/null)
GPU := $(or $(OWN_GPU),$(wildcard /dev/nvidiactl))
CPU_EXTRA := $(if $(filter bench-time,$(MAKECMDGOALS)),time,test)
TIME_VENV := $(if $(OWN_GPU),,$(VENVS)/$(if $(GPU),gpu,$(CPU_EXTRA))/installed)
TIME_PYTHON := $(if $(OWN_GPU),"$(PYTHON)",$(dir $(TIME_VENV))bin/python)
endif

.PHONY: help demo test test-long test-attention test-random test-chains test-torchao test-libraries test-h100 test-gpu lint bench bench-time check-costs clean
.PRECIOUS: $(VENVS)/%/installed

help:  ## List the targets
	@awk -F ':.*## ' '/^[a-z0-9-]+:.*## / {printf "make %-15s %s\n", $$1, $$2}' Makefile

demo: $(VENVS)/demo/installed  ## Train a small GPT in mixed precision
	$(<D)/bin/python examples/train_gpt.py $(ARGS)

test: $(VENVS)/test/installed  ## Run the tests and the doctests
	$(<D)/bin/python -m pytest -q -n 2 --dist worksteal -m "not long" $(ARGS)

test-long: $(VENVS)/test/installed  ## Run the slow tests that `test` leaves out
	$(<D)/bin/python -m pytest -q -n 2 --dist worksteal -m long $(ARGS)

test-attention: $(VENVS)/test/installed  ## Try every spelling of attention on every route
	$(<D)/bin/python -m pytest -q -n 2 tests/passes/attention/exhaustive.py $(ARGS)

test-random: $(VENVS)/test/installed  ## Compare 2000 random programs with float32, in about an hour
	$(<D)/bin/python -m tests.passes.whole_programs $(or $(ARGS),0 2000)

test-chains: $(VENVS)/test/installed  ## Compare 2000 random chains with recompute=False
	$(<D)/bin/python -m tests.passes.programs $(or $(ARGS),0 2000)

test-torchao: $(VENVS)/torchao/installed  ## Compare FP8, int8 and the benchmark with torch
	$(<D)/bin/python -m pytest -q tests/formats/test_torchao.py tests/benchmarks/test_models.py $(ARGS)

test-libraries: $(VENVS)/libraries/installed  ## Run solvers, numpyro and Keras under autocast
	$(<D)/bin/python -m pytest -q tests/libraries/test_libraries.py $(ARGS)

lint: $(VENVS)/lint/installed  ## Run ruff on everything and mypy on the package
	$(<D)/bin/ruff check .
	$(<D)/bin/ruff format --check .
	$(<D)/bin/mypy

bench: $(VENVS)/bench/installed  ## Compare with hand-placed casts, compiled for an H100 (Linux)
	JAX_PLATFORMS=cpu $(<D)/bin/python benchmarks/run.py $(ARGS)

bench-time: $(TIME_VENV)  ## Time a step beside torch.autocast on this machine
	$(TIME_PYTHON) -m benchmarks.speed $(ARGS)

.PHONY: bench-lora bench-weights
bench-weights: $(VENVS)/weights/installed  ## Score 8-bit and 4-bit weights beside torchao and bitsandbytes
	$(<D)/bin/python -m benchmarks.perplexity $(ARGS)

bench-lora: $(VENVS)/finetune/installed  ## Compile LoRA and QLoRA steps for an H100 (Linux)
	JAX_PLATFORMS=cpu $(<D)/bin/python -m benchmarks.finetune $(ARGS)

check-costs: $(VENVS)/bench/installed  ## Fail if an H100 compile misses a cost target (Linux)
	JAX_PLATFORMS=cpu $(<D)/bin/python -m benchmarks.check_costs $(ARGS)

test-h100: $(VENVS)/bench/installed  ## Check an H100 compile's rounding, FP8 and cuDNN (Linux)
	JAX_PLATFORMS=cpu $(<D)/bin/python -m tests.training.h100_rounding
	JAX_PLATFORMS=cpu $(<D)/bin/python -m pytest -q tests/formats/test_h100.py tests/kernels/test_h100.py \
		tests/passes/attention/test_h100.py $(ARGS)

test-gpu: $(TIME_VENV)  ## Run the tests that need a GPU, then time it
	$(TIME_PYTHON) -m pytest -q -rs tests/gpu $(ARGS)
	$(if $(GPU),$(TIME_PYTHON) -m benchmarks.speed --layers 2 \
		--rows torch_like_cudnn autoprec torch_sdpa torch_sdpa_compiled)

clean:  ## Remove the virtualenvs and build products
	rm -rf .venvs .build dist autoprec.egg-info

# One virtualenv for each extra in setup.cfg.
INSTALL = $(@D)/bin/python -m pip install --quiet --disable-pip-version-check
$(VENVS)/%/installed: setup.cfg constraints.txt
	"$(PYTHON)" -m venv $(@D)
	$(INSTALL) --constraint constraints.txt --editable '.[$*]'
	$(if $(JAX),$(INSTALL) --upgrade \
		'jax$(if $(filter bench finetune,$*),[cuda12-local])$(if $(filter newest,$(JAX)),,==$(JAX))')
	touch $@
