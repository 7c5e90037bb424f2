PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed
PYTEST_IN_PARALLEL := OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist worksteal

# Python compiles only the modules that are used, and must keep them: the tests start hundreds of processes.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install demo test test-slow test-kernels test-load test-memory test-browser servers test-servers test-all-servers test-models test-wheel test-gpu check format

install: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --no-compile --constraint constraints.txt --editable '.[dev]'
	touch $@

demo: install
	$(BIN)/bench compare

test: check
	$(PYTEST_IN_PARALLEL)

test-slow: install
	$(PYTEST_IN_PARALLEL) -m slow

test-kernels: install
	$(BIN)/pytest -m kernels

test-load: install
	$(BIN)/pytest -m load

test-memory: install
	$(BIN)/pytest -m memory

test-browser: install .servers/axe
	$(BIN)/pytest -m browser

.servers/axe:
	npm install --silent --no-package-lock --prefix $@ axe-core@4.14.1

servers: .servers/llama/bin/llama-server .servers/tiny.gguf .servers/monitoring .servers/pushgateway

test-servers: install servers
	$(BIN)/pytest -m servers

.servers/monitoring:
	micromamba create --yes --quiet --prefix $(CURDIR)/$@ --channel conda-forge prometheus actionlint

# It is only unpacked, since installing it would start a service on every address.
.servers/pushgateway:
	mkdir -p .servers
	cd .servers && apt-get download prometheus-pushgateway && dpkg --extract prometheus-pushgateway_*.deb pushgateway

.servers/llama/bin/llama-server:
	micromamba create --yes --quiet --prefix $(CURDIR)/.servers/llama --channel conda-forge 'llama.cpp=*=cpu*'

.servers/tiny.gguf:
	$(PYTHON) -m venv .servers/triton
	.servers/triton/bin/pip install --quiet nvidia-pytriton==0.7.0 gguf
	.servers/triton/bin/python tests/servers/make_gguf.py $@

PACKAGES_litellm := 'litellm[proxy]'
PACKAGES_litserve := litserve msgspec
PACKAGES_mlserver := mlserver
PACKAGES_perf-analyzer := tritonclient==2.41.1 nvidia-cuda-runtime-cu12  # The program also needs Debian's libb64-0d.
PACKAGES_ray := 'ray[serve]'
PACKAGES_tf-serving := tensorflow-cpu
PACKAGES_torchserve := torchserve torch-model-archiver pyyaml --constraint constraints.txt torch
HEAVY := $(foreach name,litellm litserve mlserver perf-analyzer ray tf-serving torchserve,.servers/$(name)/installed)

test-all-servers: test-servers .servers/ollama/bin/ollama .servers/kubernetes $(HEAVY)
	$(BIN)/pytest -m heavy_servers

.servers/ollama/bin/ollama:
	micromamba create --yes --quiet --prefix $(CURDIR)/.servers/ollama --channel conda-forge 'ollama=*=cpu*'

.servers/kubernetes:
	micromamba create --yes --quiet --prefix $(CURDIR)/$@ --channel conda-forge kubernetes-server kubernetes-client etcd

.servers/%/installed:
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet $(PACKAGES_$*)
	$(if $(filter tf-serving,$*),$(@D)/bin/pip install --quiet --no-deps tensorflow-serving-api)
	touch $@

test-models: install
	$(BIN)/pytest -m download

test-wheel: install
	$(BIN)/pytest -m wheel

test-gpu: install
	@$(BIN)/python -c 'import sys, torch; torch.cuda.is_available() or sys.exit("make test-gpu needs a GPU, and torch finds no CUDA device on this machine.")'
	$(BIN)/pytest -m '' tests/targets/test_backends.py tests/targets/test_gpu.py
	$(BIN)/python benchmarks/device.py

check: install
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

format: install
	$(BIN)/python -c 'from harness.keywords import stub; print(stub(), end="")' > harness/keywords.pyi
	$(BIN)/ruff format
	$(BIN)/ruff check --fix
