# Every target sets up .venv and builds what it needs, incrementally.
PYTHON ?= python3
MAX_JOBS ?= $(shell getconf _NPROCESSORS_ONLN)
export MAX_JOBS
export PATH := $(CURDIR)/.venv/bin:$(PATH)

BIN := .venv/bin
BUILD := build/cmake
CPP_FILES = $(filter %.cpp %.h %.cu %.cuh %.inc,$(shell find csrc examples include test -type f))
# torch takes the widest of these that the CPU has, up to the one named.
CAPABILITIES := default $(foreach isa,avx2 avx512,$(if $(shell grep -sm1 $(isa) /proc/cpuinfo),$(isa)))
# Runs a GoogleTest program, with a part of its tests on each core.
SHARDED = seq 0 $$(($(MAX_JOBS) - 1)) | xargs -P 0 -I {} \
  env OMP_WAIT_POLICY=passive GTEST_TOTAL_SHARDS=$(MAX_JOBS) GTEST_SHARD_INDEX={} $(1) --gtest_brief=1
ON_EACH_ISA = for isa in $(CAPABILITIES); do $(call SHARDED,ATEN_CPU_CAPABILITY=$$isa $(1)) || exit; done
# The workers share the cores, so none should spin on them or start a pool of its own.
PYTEST = OMP_WAIT_POLICY=passive TORCHINDUCTOR_COMPILE_THREADS=1 \
  $(BIN)/pytest -q -n $(MAX_JOBS) --maxprocesses 4 --dist worksteal
BUILD_TESTS = $(BIN)/cmake -S . -B $(BUILD) -DJAGGED_TESTS=ON && $(BIN)/cmake --build $(BUILD) -j $(MAX_JOBS) --target

# The tests cover the CUDA build wherever there is an nvcc of torch's CUDA version, with or without a GPU.
ifneq ($(shell nvcc --version 2>&1 | grep 'release 13'),)
test sanitize: export FORCE_CUDA ?= 1
test sanitize: export TORCH_CUDA_ARCH_LIST ?= 8.0;9.0
test sanitize: export JAGGED_NO_SPILLS = 1
CUDA := ON
endif
# The emulator switches stacks with x86 instructions.
EMULATED := $(filter Linux-x86_64,$(shell uname -s)-$(shell uname -m))
# The emulator switches stacks behind the back of ASan, which must then keep none of its own.
EMULATOR := ASAN_OPTIONS=detect_leaks=0:detect_stack_use_after_return=0 $(BUILD)/test/emulator

.PHONY: demo quick test test-large test-arm sanitize bench bench-limits lint quick-lint tidy format docs build

demo: build
	$(BIN)/python examples/embed.py

quick: build
	$(BUILD_TESTS) kernel_tests tensor_tests
	$(call SHARDED,$(BUILD)/test/cpp/kernel_tests)
	$(BUILD)/test/cpp/tensor_tests --gtest_brief=1
	$(PYTEST) -m "not large" -k "not (compil or chains or scope_database)" test/python/ops \
	  test/python/integration/test_batched.py test/python/integration/test_modules.py

test: build
	$(BUILD_TESTS) kernel_tests tensor_tests $(if $(EMULATED),emulated_device)
	$(call ON_EACH_ISA,$(BUILD)/test/cpp/kernel_tests)
	$(BUILD)/test/cpp/tensor_tests --gtest_brief=1
	$(PYTEST) -m "not large"
	$(if $(EMULATED),$(PYTEST) --device=emulated)

test-large: build
	$(BIN)/pytest -q -m large

test-arm: .venv/.requirements
	tools/test_arm

# libgomp and torch keep memory until exit, which is no leak of ours. The last two programs each
# have a fault put in, which must be found.
sanitize: build
	$(BUILD_TESTS) sanitized_kernel_tests $(if $(EMULATED),emulated_tests missing_barrier off_by_one)
	$(call ON_EACH_ISA,ASAN_OPTIONS=detect_leaks=0 $(BUILD)/test/cpp/sanitized_kernel_tests)
ifneq ($(EMULATED),)
	$(call SHARDED,$(EMULATOR)/emulated_tests)
	$(EMULATOR)/missing_barrier --gtest_filter='*RaggedRows/0' 2>&1 | grep -m1 'depends on the'
	$(EMULATOR)/off_by_one --gtest_filter='*RaggedRows/0' 2>&1 | grep -m1 heap-buffer-overflow
endif

bench: build .venv/.requirements-bench .venv/.engines
	PYTHONPATH=examples $(BIN)/python benchmarks/run.py $(ARGS)

bench-limits: build
	$(BIN)/python benchmarks/limits.py $(ARGS)

lint: quick-lint tidy

quick-lint: .venv/.requirements .venv/.requirements-bench .venv/.requirements-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	PYTHONPATH=python $(BIN)/lint-imports --no-cache --no-logo
	$(BIN)/clang-format --dry-run --Werror $(CPP_FILES)

tidy: .venv/.requirements .venv/.requirements-lint
	$(BIN)/cmake -S . -B build/lint -G Ninja -DPython_EXECUTABLE=$(CURDIR)/$(BIN)/python \
	  -DJAGGED_TESTS=ON -DJAGGED_LINT=ON -DJAGGED_CUDA=$(CUDA)
	echo $(filter-out $(if $(CUDA),,csrc/ops/cuda/%),$(filter %.cpp %.cu,$(CPP_FILES))) | xargs -n 1 -P $(MAX_JOBS) $(BIN)/clang-tidy -p build/lint --quiet

format: .venv/.requirements-lint
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(CPP_FILES)

docs: build
	$(BIN)/python tools/operators_page.py > docs/operators.md

build: .venv/.requirements
	$(BIN)/python setup.py --quiet build_ext --inplace
	@test -e .venv/.editable || { $(BIN)/pip install -q --no-build-isolation --no-deps -e . && touch .venv/.editable; }

# Optional peers. OpenVINO comes without its dependencies, one of which sends telemetry.
.venv/.engines: | $(BIN)/python
	-$(BIN)/pip install onnx onnxruntime ctranslate2 && $(BIN)/pip install --no-deps openvino && touch $@

.venv/.%: %.txt | $(BIN)/python
	$(BIN)/pip install -r $<
	touch $@

$(BIN)/python:
	$(PYTHON) -m venv .venv
