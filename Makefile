# Each target sets up what it needs. The environments are kept outside the checkout, so that clones share them.
PYTHON ?= python3
CACHE ?= $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/fastai_dist
CORE := $(CACHE)/core/bin
XLA := $(CACHE)/xla/bin
NEIGHBOURS := $(CACHE)/neighbours/bin
NEWEST := $(CACHE)/newest/bin
OLDEST := $(CACHE)/oldest/bin
UV := $(CACHE)/uv/bin/uv
LOCKED := LOCK=.ci/constraints.txt
ROUNDS ?= 100
REPORT := -q --durations=20

export PYTHONPATH := $(CURDIR)$(if $(PYTHONPATH),:$(PYTHONPATH))

.PHONY: demo test test-slow test-system test-soak test-xla test-neighbours test-newest test-oldest
.PHONY: lint bench gpu-check chaos lock core-env xla-env bench-env neighbours-env newest-env oldest-env

demo: core-env
	@$(CORE)/fastai-dist launch -n 2 nbs/examples/digits.py $(CACHE)/digits

test: core-env
	$(CORE)/pytest $(REPORT) -n 2

test-slow: core-env
	$(CORE)/pytest $(REPORT) -n 2 -m 'slow and not system and not neighbours and not xla'

test-system: core-env
	$(CORE)/pytest $(REPORT) -m 'system and not neighbours and not soak'

test-soak: core-env
	$(CORE)/pytest $(REPORT) -m soak

# torch-xla needs torch 2.9, the oldest that we support. So what leans most on torch's internals runs here too.
OLD_TORCH_TESTS := tests/compat tests/model tests/sharding tests/backends tests/training/test_same_answer.py

test-xla: xla-env
	$(XLA)/pytest $(REPORT) -n 2 -m xla
	$(XLA)/pytest $(REPORT) -n 2 $(OLD_TORCH_TESTS)

test-neighbours: neighbours-env
	$(NEIGHBOURS)/python -m pytest $(REPORT) -n 2 -m neighbours

# These two test the package as installed, outside the checkout. The private names that it uses are tested too.
test-newest: newest-env
	$(NEWEST)/python -m pytest $(REPORT) -n 2 tests/smoke/installed.py tests/compat

test-oldest: oldest-env
	$(OLDEST)/python -m pytest $(REPORT) -n 2 tests/smoke/installed.py tests/compat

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
	@$(LOCKED) sh .ci/environment $(PYTHON) $(CACHE)/core notebook test lint

bench-env: core-env
	@$(LOCKED) sh .ci/environment $(PYTHON) $(CACHE)/core notebook bench

xla-env:
	@sh .ci/environment $(PYTHON) $(CACHE)/xla notebook,xla test

neighbours-env: core-env
	@BASE=$(CACHE)/core sh .ci/environment $(PYTHON) $(CACHE)/neighbours notebook neighbours

# uv resolves these two anew each time: the last commit from its git URL, and a wheel beside the oldest versions.
RESOLVE := install -q --exact --upgrade --reinstall-package fastai_dist pytest pytest-timeout pytest-xdist

newest-env: $(UV)
	@$(UV) venv -q --allow-existing -p $(PYTHON) $(CACHE)/newest
	$(UV) pip $(RESOLVE) -p $(CACHE)/newest "fastai_dist[notebook] @ git+file://$(CURDIR)@$$(git rev-parse HEAD)"

oldest-env: $(UV)
	@$(UV) venv -q --allow-existing -p $(PYTHON) $(CACHE)/oldest
	@$(UV) build -q --clear -p $(PYTHON) -o $(CACHE)/oldest/dist
	$(UV) pip $(RESOLVE) -p $(CACHE)/oldest -r .ci/oldest.txt "$$(ls $(CACHE)/oldest/dist/*.whl)[notebook]"

# Versions that are in the lock stay, unless ARGS has --upgrade or `-P NAME`.
lock: $(UV)
	printf 'pip\nsetuptools\ntorch==2.14.1\n' | $(UV) pip compile -q - pyproject.toml --extra notebook --group test \
		--group lint --universal --python-version 3.10 --no-annotate --custom-compile-command 'make lock' \
		-o .ci/constraints.txt $(ARGS)

$(UV):
	@$(PYTHON) -m venv $(CACHE)/uv
	@$(CACHE)/uv/bin/pip install -q uv
