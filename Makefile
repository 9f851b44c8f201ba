# Each target does its own set-up, in VENV. PYTHON is the interpreter for a new one, and TORCH is
# installed there unless it has a torch.
PYTHON ?= python3
TORCH ?= torch==2.16.0
VENV ?= .venv
BUILD ?= build
JOBS ?= $(shell nproc)
CUDA ?= AUTO
DIST ?= dist
SITE = $(BUILD)-docs
FETCH_GTEST = OFF

INTERPRETER := $(shell command -v $(PYTHON))
BIN := $(abspath $(VENV))/bin
export STOKER_BUILD := $(abspath $(BUILD))
export PATH := $(BIN):$(PATH)
export CMAKE_BUILD_PARALLEL_LEVEL := $(JOBS)

CXX_FILES = $(shell find include src python tests examples benchmarks -name '*.cpp' -o -name '*.h' -o -name '*.cu')

# build_apart(FOLDER, PYTHON, FLAGS) leaves a package to import in FOLDER/site.
define build_apart
	cmake -S . -B $(1) -G Ninja -DSTOKER_PYTHON=ON -DPython_EXECUTABLE=$(2) $(3)
	cmake --build $(1)
	cmake --install $(1) --prefix $(1)/site/stoker >/dev/null
	cp -r python/stoker/. $(1)/site/stoker
endef

.PHONY: setup wheel plain-wheel check test test-large test-kill test-kill-hosts test-differential demo demo-cpp
.PHONY: docs lint quick-lint format sanitized-build sanitize fuzz clean
.PHONY: bench bench-kernels bench-optimizers bench-precision bench-quantized bench-convergence bench-trainer
.PHONY: bench-hosts bench-tiles bench-cores bench-memory bench-distributed bench-scale build-gpu test-gpu bench-gpu

# The first build takes minutes, and so shows its progress.
setup: $(VENV)/installed
	$(BIN)/pip install $(if $(wildcard $(BUILD)/python/_C.*),--quiet,--verbose) \
	  --no-build-isolation --no-deps --editable . \
	  -Cbuild-dir=$(BUILD) -Ccmake.define.STOKER_DEVELOP=ON -Ccmake.define.STOKER_CUDA=$(CUDA) \
	  -Ccmake.define.STOKER_FETCH_GTEST=$(FETCH_GTEST)

$(VENV)/installed: requirements-dev.txt tools/make_venv.sh
	tools/make_venv.sh '$(INTERPRETER)' $(VENV) '$(TORCH)'
	touch $@

# A VENV keeps the torch that it has, so naming another would test or build for the wrong one.
ifeq ($(origin TORCH),command line)
.PHONY: same-torch
$(VENV)/installed: | same-torch
same-torch:
	@has=$$($(BIN)/pip list --format=freeze 2>/dev/null | grep '^torch==') || exit 0; \
	$(BIN)/pip install --isolated --dry-run --no-index --no-deps '$(TORCH)' >/dev/null 2>&1 || \
	  { echo "$(VENV) has $$has, not $(TORCH); name a new VENV and BUILD" >&2; exit 1; }
endif

# torch's libraries stay out of the wheel, which finds them in the torch beside it.
PLAIN_WHEEL = $(BUILD)-wheel/plain
wheel: plain-wheel
	$(BIN)/auditwheel repair --exclude 'libtorch*.so' --exclude 'libc10*.so' \
	  --wheel-dir $(DIST) $(PLAIN_WHEEL)/stoker-*.whl

plain-wheel: $(VENV)/installed
	rm -f $(PLAIN_WHEEL)/stoker-*.whl
	$(BIN)/pip wheel --verbose --no-build-isolation --no-deps --wheel-dir $(PLAIN_WHEEL) . \
	  -Cbuild-dir=$(BUILD)-wheel -Ccmake.define.STOKER_CUDA=$(CUDA)

# A process for each core. Their threads must not spin, since that would starve the others'.
PYTEST = OMP_WAIT_POLICY=passive $(BIN)/pytest --numprocesses $(JOBS) --dist worksteal

test check: FETCH_GTEST = ON
test: setup
	ctest --test-dir $(BUILD) --no-tests=error --output-on-failure
	$(PYTEST) $(ARGS)

# For use while working: all but clang-tidy and the tests that are marked slow.
check: quick-lint
	ctest --test-dir $(BUILD) --no-tests=error --output-on-failure
	$(PYTEST) -m 'not slow' $(ARGS)

# Tensors of more than 2^31 elements. Needs 20 GB of memory.
test-large: setup
	$(BIN)/pytest tests/large

test-kill: setup
	$(BIN)/python tools/kill_test.py $(ARGS)

test-kill-hosts: setup
	$(BIN)/python tools/kill_hosts.py $(ARGS)

test-differential: setup
	$(BIN)/python tools/differential/compare.py $(ARGS)

# On AMD, either of MKL's paths may be the slow one, which would flatter Stoker.
FAIR_MKL = $(BIN)/python benchmarks/blas.py

demo: setup
	$(FAIR_MKL) $(BIN)/python examples/python/gpt.py $(if $(TEXT),"$(TEXT)")

demo-cpp: setup
	$(BUILD)/examples/cpp/gpt "$(or $(TEXT),$(shell $(BIN)/python -c 'import pydoc_data.topics as t; print(t.__file__)'))"

bench: setup
	$(BIN)/python benchmarks/steps.py $(ARGS)

bench-hosts: setup
	$(FAIR_MKL) $(BIN)/python benchmarks/hosts.py $(ARGS)

bench-cores: setup
	$(BIN)/python benchmarks/cores.py $(ARGS)

bench-kernels: setup
	$(FAIR_MKL) $(BIN)/python benchmarks/ops.py $(ARGS)

bench-tiles: setup
	$(FAIR_MKL) $(BIN)/python benchmarks/tiles.py $(ARGS)

bench-optimizers: setup
	$(BIN)/python benchmarks/optimizers.py $(ARGS)

bench-precision: setup
	$(BIN)/python benchmarks/precision.py $(ARGS)

bench-quantized: setup
	$(BIN)/python benchmarks/quantized.py $(ARGS)

bench-convergence: setup
	$(BIN)/python benchmarks/convergence.py $(ARGS)

bench-trainer: setup
	$(BIN)/python benchmarks/trainer.py $(ARGS)

bench-memory: setup
	$(BIN)/python benchmarks/memory.py $(ARGS)

bench-distributed: setup
	$(BIN)/python benchmarks/distributed.py $(ARGS)

bench-scale: setup
	$(BIN)/python benchmarks/scale.py $(ARGS)

# For a machine with a GPU, which may be offline: these install nothing. docs/gpu.md lists what they
# need. ARGS may name parts of the proof.
GPU_BUILD := $(abspath $(BUILD))-gpu
GPU_PYTHON = STOKER_BUILD=$(GPU_BUILD) PYTHONPATH="$(GPU_BUILD)/site:$$PYTHONPATH" $(INTERPRETER)

build-gpu:
	$(call build_apart,$(GPU_BUILD),$(INTERPRETER),-DSTOKER_CUDA=ON -DSTOKER_EXAMPLES=ON \
	  -DCMAKE_CUDA_ARCHITECTURES=$(or $(CUDAARCHS),native))

test-gpu: build-gpu
	$(GPU_PYTHON) tools/prove_gpu.py $(ARGS)

bench-gpu: build-gpu
	$(GPU_PYTHON) benchmarks/gpu.py $(ARGS)

# The manual and the reference, as a site in $(SITE)/html. Any warning fails it. It starts afresh,
# since Sphinx would not repeat the warnings of a page that has not changed.
docs: export override SITE := $(abspath $(SITE))
docs: setup
	@command -v doxygen >/dev/null || { echo "make docs needs Doxygen: apt-get install doxygen" >&2; exit 1; }
	rm -rf $(addprefix $(SITE)/,xml html doctrees)
	doxygen docs/site/Doxyfile
	$(BIN)/sphinx-build --quiet --fail-on-warning --jobs $(JOBS) --conf-dir docs/site \
	  --doctree-dir $(SITE)/doctrees docs $(SITE)/html
	@echo "Open $(SITE)/html/index.html"

lint: quick-lint
	$(BIN)/python tools/tidy.py $(BUILD) --jobs $(JOBS)

quick-lint: setup
	$(BIN)/python tools/check_layers.py
	$(BIN)/ruff format --check .
	$(BIN)/ruff check .
	$(BIN)/mypy
	@$(BIN)/clang-format --dry-run --Werror $(CXX_FILES)

format: $(VENV)/installed
	$(BIN)/ruff check --quiet --fix-only .
	$(BIN)/ruff format .
	@$(BIN)/clang-format -i $(CXX_FILES)

# Under AddressSanitizer and UndefinedBehaviorSanitizer. The pool is off, so that each tensor is an
# allocation of its own. -S keeps out the editable install, which would load the ordinary build.
SANITIZED := $(abspath $(BUILD))-sanitize
SANITIZED_PYTHON = STOKER_POOL=0 ASAN_OPTIONS=detect_leaks=0 \
  LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
  PYTHONPATH="$(SANITIZED)/site:$$($(BIN)/python -c 'import sys; print(":".join(sys.path))')" \
  $(BIN)/python -S

sanitized-build: $(VENV)/installed
	$(call build_apart,$(SANITIZED),$(BIN)/python,-DSTOKER_SANITIZE=ON)

sanitize: sanitized-build
	$(SANITIZED_PYTHON) -m pytest --capture=sys $(addprefix tests/python/,ops io \
	  dispatch/test_tracing.py quant/test_quant.py optim/test_optimizers.py optim/test_rules.py \
	  optim/test_low_precision_state.py optim/test_ema.py optim/test_factory.py)

fuzz: sanitized-build
	$(SANITIZED_PYTHON) tools/fuzz.py $(ARGS)

clean:
	rm -rf $(BUILD) $(BUILD)-sanitize $(BUILD)-wheel $(BUILD)-docs
