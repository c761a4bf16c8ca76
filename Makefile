PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --disable-pip-version-check --constraint constraints.txt
TORCH := torch==2.13.0
CPU_TORCH_INDEX := https://download.pytorch.org/whl/cpu
KERNELS := $(wildcard engine/kernels/cpu/csrc/*) engine/kernels/cpu/build.py
# Without npm, the tests of JavaScript clients skip.
NODE_MODULES := tests/clients/node_modules
JS_CLIENTS := $(if $(shell command -v npm),$(NODE_MODULES)/.installed)

# The tests compare EAGLE-3 with speculators. It needs an older transformers and much else, but only
# for training, so it goes into a folder of its own with just the packages that its models import.
REFERENCES := speculators==0.9.0 loguru==0.7.3 pydantic-settings==2.16.4

# With a GPU, `make serve` installs the CUDA kernels' packages too.
EXTRA := $(shell nvidia-smi -L >/dev/null 2>&1 && echo .cuda)

.PHONY: serve install test test-slow test-ops test-cluster test-cuda test-gpu test-long lint bench tools

## Serve the default model, or for instance: make serve ARGS="--port 8001"
serve: install
	@exec $(BIN)/baton serve $(ARGS)

install: $(VENV)/.serve $(addprefix $(VENV)/,$(EXTRA))

# Whole files go to each of two processes, so that a file's tests still share their cluster
IN_PARALLEL := --numprocesses 2 --dist loadfile --no-loadscope-reorder

## Unit and integration tests, and one real cluster
test: $(VENV)/.test
	$(BIN)/pytest $(IN_PARALLEL) $(ARGS)

## The other real clusters, JavaScript clients, real weights against transformers, and fuzzing
test-slow: $(VENV)/.test $(VENV)/.harness $(JS_CLIENTS)
	$(BIN)/pytest -m 'slow and not long' $(IN_PARALLEL) $(ARGS)

## The console in Chromium, metrics in Prometheus, TLS in nginx, the wheel, the launcher and its files
test-ops: $(VENV)/.test
	$(BIN)/pytest -m ops --numprocesses 2 --dist loadfile $(ARGS)

## `ray up` to `ray down`, on three hosts made of namespaces. It needs root, sshd and rsync
test-cluster: $(VENV)/.test
	$(BIN)/pytest -m hosts tests/hosts $(ARGS)

## The CUDA kernels, interpreted and compiled. It needs no GPU
test-cuda: $(VENV)/.test $(VENV)/.cuda
	$(BIN)/pytest -m cuda --numprocesses 2 tests/cuda $(ARGS)

## Real clusters and NCCL on one GPU
test-gpu: $(VENV)/.test $(VENV)/.cuda
	$(BIN)/pytest -m gpu tests/gpu $(ARGS)

## Tests that take minutes each
test-long: $(VENV)/.test
	$(BIN)/pytest -m long $(ARGS)

lint: $(VENV)/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

## The workloads of docs/performance.md, against a running cluster and a running PEER
PEER ?= http://127.0.0.1:8080
bench: $(VENV)/.serve
	$(BIN)/baton bench report baton=http://127.0.0.1:8000 peer=$(PEER) $(ARGS)

# Everything that needs the system's packages is checked before anything is downloaded.
tools:
	@printf '#include <pthread.h>\n#include <linux/futex.h>\n' | $(CC) -E - >/dev/null 2>&1 || { \
	  echo "Baton needs a C compiler. Install build-essential (Debian, Ubuntu) or gcc (Fedora, RHEL)." >&2; \
	  exit 1; }
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || { \
	  echo "Baton needs Python 3.11 or later. Name one with: make PYTHON=python3.11" >&2; exit 1; }
	@$(PYTHON) -c 'import ensurepip' 2>/dev/null || { \
	  echo "Baton needs Python's venv module. Install python3-venv (Debian, Ubuntu)." >&2; exit 1; }

# PyPI's torch brings gigabytes of CUDA. Without a GPU, try a CPU build that pip is already set up
# to find, then PyTorch's own index.
$(VENV)/.torch: | tools
	$(PYTHON) -m venv $(VENV)
	@nvidia-smi -L >/dev/null 2>&1 \
	  || $(PIP) --quiet --no-deps '$(TORCH)+cpu' 2>/dev/null \
	  || $(PIP) --no-deps --retries 1 --timeout 20 --index-url $(CPU_TORCH_INDEX) '$(TORCH)' \
	  || echo "No CPU build of torch can be had; taking PyPI's."
	@touch $@

$(VENV)/.serve: $(VENV)/.torch pyproject.toml constraints.txt $(KERNELS) | tools
	$(PIP) --editable .
	@touch $@

$(VENV)/.test: $(VENV)/.torch pyproject.toml constraints.txt $(KERNELS) | tools
	$(PIP) --editable '.[test]'
	$(PIP) --no-deps --upgrade --target $(VENV)/references $(REFERENCES)
	@touch $@ $(VENV)/.serve

# lm-evaluation-harness has a folder of its own, so that no other test imports what it brings.
$(VENV)/.harness: $(VENV)/.test tests/evaluation/requirements.txt
	$(PIP) --no-deps --upgrade --target $(VENV)/harness -r tests/evaluation/requirements.txt
	@touch $@

$(VENV)/.cuda: $(VENV)/.torch pyproject.toml constraints.txt | tools
	$(PIP) --editable '.[cuda]'
	@touch $@

## What `ray up` needs for a cloud: make .venv/.aws, or .venv/.gcp
$(VENV)/.aws $(VENV)/.gcp: $(VENV)/.%: $(VENV)/.serve
	$(PIP) --editable '.[$*]'
	@touch $@

$(NODE_MODULES)/.installed: tests/clients/package.json tests/clients/package-lock.json
	cd tests/clients && npm ci --ignore-scripts --no-audit --no-fund
	@touch $@
