# Each target sets up what it needs. The environments are kept outside the checkout, so that clones share them.
PYTHON ?= python3
CACHE ?= $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/fastai_dist
CORE := $(CACHE)/core/bin
XLA := $(CACHE)/xla/bin
NEIGHBOURS := $(CACHE)/neighbours/bin
ROUNDS ?= 100

export PYTHONPATH := $(CURDIR)$(if $(PYTHONPATH),:$(PYTHONPATH))

.PHONY: demo test test-slow test-system test-soak test-xla test-neighbours lint bench gpu-check chaos
.PHONY: core-env xla-env bench-env neighbours-env

demo: core-env
	@$(CORE)/fastai-dist launch -n 2 nbs/examples/digits.py $(CACHE)/digits

test: core-env
	$(CORE)/pytest -q -n 2

test-slow: core-env
	$(CORE)/pytest -q -n 2 -m 'slow and not system and not neighbours and not xla'

test-system: core-env
	$(CORE)/pytest -q -m 'system and not neighbours and not soak'

test-soak: core-env
	$(CORE)/pytest -q -m soak

# torch-xla needs torch 2.9, the oldest that we support. So what leans most on torch's internals runs here too.
OLD_TORCH_TESTS := tests/compat tests/model tests/sharding tests/backends tests/training/test_same_answer.py

test-xla: xla-env
	$(XLA)/pytest -q -n 2 -m xla
	$(XLA)/pytest -q -n 2 $(OLD_TORCH_TESTS)

test-neighbours: neighbours-env
	$(NEIGHBOURS)/python -m pytest -q -n 2 -m neighbours

lint: core-env
	$(CORE)/ruff check .
	$(CORE)/ruff format --check .
	$(CORE)/mypy
	$(CORE)/lint-imports --no-cache

bench: bench-env
	$(CORE)/python -m benchmarks $(ARGS)

# Sets nothing up: it uses $(PYTHON) as it is, with whatever PYTHONPATH adds to it.
gpu-check:
	$(PYTHON) -m benchmarks.gpu_check $(ARGS)

chaos: core-env
	$(CORE)/python -m tests.chaos $(ROUNDS)

core-env:
	@sh .ci/environment $(PYTHON) $(CACHE)/core notebook test lint

bench-env: core-env
	@sh .ci/environment $(PYTHON) $(CACHE)/core notebook bench

xla-env:
	@sh .ci/environment $(PYTHON) $(CACHE)/xla notebook,xla test

neighbours-env: core-env
	@BASE=$(CACHE)/core sh .ci/environment $(PYTHON) $(CACHE)/neighbours notebook neighbours
