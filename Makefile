PYTHON ?= python3
# A release such as 2.11.0, which gets an environment of its own. Without one, the newest.
TORCH :=
VENV ?= .venv$(if $(TORCH),-torch$(TORCH))
JOBS ?= $(shell getconf _NPROCESSORS_ONLN)
# Passed on to the demo, pytest, the benchmark or the conformance run.
ARGS ?=

BIN := $(abspath $(VENV))/bin
PIP := $(BIN)/python -m pip --disable-pip-version-check
BUILD := build/$(notdir $(VENV))
PEER := .venv-torch-xla
CXX_FILES := $(shell find src tests/engine -name '*.cc' -o -name '*.h')
# Folders are listed so that removing a file rebuilds too.
BUILD_INPUTS := $(CXX_FILES) $(wildcard src/* src/*/*/ cmake/*) CMakeLists.txt \
  tests/engine/CMakeLists.txt

LONG := $(BIN)/python -m pytest --numprocesses 2 --dist loadfile -m long

export PATH := $(BIN):$(PATH)

LONG_SUITES := test-pod test-storage test-frameworks test-compile test-kernels test-diagnostics \
  test-libraries test-spmd test-schedulers test-install test-tensorflow conformance
.PHONY: build demo wheel lint test test-all $(LONG_SUITES) sanitize test-pretrained tpu-compile \
  bench bench-streaming bench-buckets bench-fit bench-plans bench-programs gpu-kit gpu-check
.DELETE_ON_ERROR:

build: $(VENV)/.built

# torch and torchvision come in one command, so that pip picks a pair that fits.
$(VENV)/.tools:
	$(PYTHON) -m venv $(VENV)
	$(PIP) install torch$(if $(TORCH),==$(TORCH)) torchvision scikit-build-core cmake ninja xla-cpu-pjrt
	touch $@

$(VENV)/.built: $(VENV)/.tools pyproject.toml packaging/torch_xla/pyproject.toml $(BUILD_INPUTS)
	CMAKE_BUILD_PARALLEL_LEVEL=$(JOBS) $(PIP) install --quiet --no-build-isolation \
	  --config-settings build-dir=$(BUILD) --config-settings cmake.define.PODLING_TESTS=ON \
	  --editable '.[examples,dev]'
	$(PIP) install --quiet --no-build-isolation --no-deps ./packaging/torch_xla
	touch $@

demo: build
	$(BIN)/python examples/resnet_cifar/train.py $(ARGS)

# For a named Python or torch, the script fetches what it needs.
NAMED := $(TORCH)$(filter-out file,$(origin PYTHON))
wheel: $(if $(NAMED),,$(VENV)/.tools)
	CMAKE_BUILD_PARALLEL_LEVEL=$(JOBS) $(if $(NAMED),$(PYTHON),$(BIN)/python) \
	  packaging/build_wheels.py $(if $(TORCH),--torch $(TORCH)) $(ARGS)

lint: build
	clang-format --dry-run --Werror $(CXX_FILES)
	ruff format --check .
	ruff check .
	lint-imports --no-cache
	mypy
	grep -o '"file": "[^"]*\.cc"' $(BUILD)/compile_commands.json | cut -d'"' -f4 | tr '\n' '\0' | \
	  xargs -0 -n 1 -P $(JOBS) clang-tidy --quiet -p $(BUILD) --extra-arg=-Wno-ignored-gch

test: build
	cmake --build $(BUILD) --parallel $(JOBS) --target engine_check
	$(BIN)/python -m pytest --numprocesses 2 --dist loadfile -m 'not long' $(ARGS)

# One after another, as each keeps two cores busy. A failure does not stop the rest.
test-all: test
	$(MAKE) --jobs 1 --keep-going $(LONG_SUITES)

# It needs root, openssh-server and iproute2, for the hosts that it makes.
test-pod: build
	$(LONG) tests/launcher tests/job tests/cluster $(ARGS)

test-storage: build
	$(LONG) tests/data tests/checkpoints $(ARGS)

# Composer's metadata asks for an older torch, and its client's for a prompt_toolkit that is too old
# for IPython, so their dependencies are named here.
$(VENV)/.frameworks: | build
	$(PIP) install --quiet accelerate diffusers lightning scikit-learn
	$(PIP) install --quiet torchvision torchmetrics psutil py-cpuinfo tabulate 'coolname<3' \
	  'importlib-metadata<9' argcomplete arrow 'gql[websockets]<4' protobuf pyyaml questionary \
	  requests ruamel.yaml termcolor validators
	$(PIP) install --quiet --no-deps mosaicml==0.32.1 mosaicml-cli==0.7.5
	touch $@

test-frameworks: build $(VENV)/.frameworks
	$(LONG) tests/integrations $(ARGS)

$(VENV)/.libraries: $(VENV)/.frameworks
	$(PIP) install --quiet datasets peft sentence-transformers timm trl
	touch $@

test-libraries: build $(VENV)/.libraries
	$(LONG) tests/libraries $(ARGS)

# In a folder of its own, as TensorFlow pins protobuf and ml_dtypes, and TensorBoard and other
# libraries act differently where they find it.
TENSORFLOW := $(abspath $(VENV))/tensorflow
$(VENV)/.tensorflow: | build
	$(PIP) install --quiet --upgrade --no-warn-conflicts --target $(TENSORFLOW) tensorflow-cpu==2.22.1
	touch $@

# With no network, so that TensorFlow can ask no cloud for credentials.
test-tensorflow: build $(VENV)/.tensorflow
	PYTHONPATH=$(TENSORFLOW) unshare --map-root-user --net \
	  $(BIN)/python -m pytest tests/export/saved_models.py -m long $(ARGS)

$(VENV)/.schedulers: | build
	$(PIP) install --quiet 'ray[train]==2.61.0'
	touch $@

# It needs what test-pod does, procps and slurm-wlm, whose services need not run.
test-schedulers: build $(VENV)/.schedulers
	$(BIN)/python -m pytest tests/schedulers -m long $(ARGS)

test-compile: build
	$(LONG) tests/compile tests/torch_xla_api tests/ops tests/models tests/eager tests/distributed \
	  tests/export $(ARGS)

test-kernels: build
	$(LONG) tests/kernels $(ARGS)

test-diagnostics: build
	$(LONG) tests/diagnostics tests/runtime tests/cli $(ARGS)

# In float64, so that a sum in another order does not count as wrong.
test-spmd: build
	$(BIN)/python -m pytest --numprocesses 2 tests/spmd -m long $(ARGS)
	PYTHONPATH=tests $(BIN)/python -m conformance --jobs $(JOBS) --device split --dtypes float64

test-install: build
	CMAKE_BUILD_PARALLEL_LEVEL=$(JOBS) $(BIN)/python -m pytest tests/install tests/engine -m long $(ARGS)

conformance: build
	PYTHONPATH=tests $(BIN)/python -m conformance --jobs $(JOBS) --write docs/reference/conformance.md $(ARGS)

sanitize: build
	CMAKE_BUILD_PARALLEL_LEVEL=$(JOBS) $(BIN)/python -m pytest tests/sanitize -m long $(ARGS)

test-pretrained: build
	$(BIN)/python -m pytest tests/models/pretrained.py $(ARGS)

tpu-compile: build
	$(PIP) install --quiet --no-deps 'libtpu>=0.0.21,<0.0.43' || \
	  { echo "libtpu cannot be installed here, so the TPU compile has NOT run."; exit 1; }
	$(BIN)/python -m pytest tests/tpu/offline.py tests/tpu/offline_fit.py $(ARGS)

$(PEER)/.peers:
	$(PYTHON) -m venv $(PEER)
	$(PEER)/bin/python -m pip install torch==2.9.0 torchvision torch-xla==2.9.0 torchax jax flax
	touch $@

bench: build $(PEER)/.peers
	$(BIN)/python benchmarks/run.py --peer-python $(PEER)/bin/python $(ARGS)
	$(BIN)/python benchmarks/scaling.py
	CPU_NUM_DEVICES=4 $(BIN)/python benchmarks/negotiation.py
	$(BIN)/python benchmarks/attention.py
	$(BIN)/python benchmarks/loader.py
	$(BIN)/python benchmarks/checkpoint.py

bench-streaming: build
	$(BIN)/python benchmarks/streaming.py $(ARGS)

bench-buckets: build
	$(BIN)/python benchmarks/buckets.py
	$(BIN)/python benchmarks/decoding.py

bench-fit: build
	$(BIN)/python benchmarks/fit.py $(ARGS)

# JAX's side has an environment of its own, as an installed CUDA plugin changes how JAX starts.
JAX_VENV := .venv-jax-cuda
JAX_RELEASE := 0.10.2
JAX_PYTHON ?= $(JAX_VENV)/bin/python
$(JAX_VENV)/.jax:
	$(PYTHON) -m venv $(JAX_VENV)
	$(JAX_VENV)/bin/python -m pip install --quiet absl-py \
	  $(foreach name,jax jax-cuda13-pjrt jax-cuda13-plugin,$(name)==$(JAX_RELEASE))
	touch $@

# Both sides get the same compiler.
$(VENV)/.cuda-plugin: | build
	$(PIP) install --quiet jax-cuda13-pjrt==$(JAX_RELEASE)
	touch $@

bench-plans: build $(VENV)/.cuda-plugin
	$(BIN)/python benchmarks/scan_layers.py --target h100-8
	$(BIN)/python benchmarks/plans.py

bench-programs: build $(VENV)/.cuda-plugin $(if $(filter file,$(origin JAX_PYTHON)),$(JAX_VENV)/.jax)
	PYTHONPATH=benchmarks $(BIN)/python -m programs --jax-python $(JAX_PYTHON) $(ARGS)

# These two use $(PYTHON) as it is, and need no `make build`.
gpu-kit:
	PYTHONPATH=benchmarks $(PYTHON) -m gpu_check.kit $(ARGS)

gpu-check:
	PYTHONPATH=benchmarks $(PYTHON) -m gpu_check $(PART) $(if $(RESULTS),--results $(RESULTS)) $(ARGS)
