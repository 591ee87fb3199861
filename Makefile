# Each target sets up what it needs in $(VENV). With nvcc on the PATH the extension and the simulator are built too.
PYTHON ?= python3
VENV ?= .venv
MINUTES ?= 60
BIN = $(VENV)/bin
SOURCES = pyproject.toml setup.py $(shell find csrc)
NATIVE_CODE = $(shell find csrc simulator tests -name '*.c' -o -name '*.cpp' -o -name '*.cu' -o -name '*.h' -o -name '*.cuh')
PYTEST = -m pytest -n auto --maxprocesses 8 --dist worksteal
NVCC = $(shell command -v nvcc)
HAS_GPU = $(shell $(BIN)/python -c 'import torch; print("yes" * torch.cuda.is_available())')

# $(call simulated,CHIP,MARKERS) runs tests in the simulator, if there is an nvcc to build it.
simulated = $(if $(NVCC),$(BIN)/python -m simulator --chip $(1) $(PYTEST) -m '$(2)')
# Without a GPU the simulator takes its place. Triton's interpreter is then left with the Triton primitives.
STANDS_IN = $(if $(HAS_GPU),,$(NVCC))
CHIP_TESTS = core or compiled or kernels

.PHONY: demo test test-all test-chips test-oldest lint format sanitize benchmark

$(VENV)/installed: $(SOURCES)
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --editable '.[test]' $(PINS)
	touch $@

demo: ON_A_GPU = $(BIN)/python $(if $(STANDS_IN),-m simulator)
demo: $(VENV)/installed
	$(ON_A_GPU) -m bbkernels info
	$(ON_A_GPU) -m bbkernels verify
	$(ON_A_GPU) -m bbkernels bench

test: $(VENV)/installed
	$(BIN)/python $(PYTEST) -m 'not slow $(if $(STANDS_IN),and kernels and not core)'
	$(call simulated,90,not slow and (core or not kernels))
	$(call simulated,89,core and not simulator)

# Also other people's packages, installs, planted faults, the benchmarks' rehearsal, and the two targets below.
test-all: $(VENV)/installed
	$(BIN)/pip install --quiet --editable '.[test,ecosystem]'
	$(BIN)/python $(PYTEST) -m ''
	$(MAKE) test-chips test-oldest

test-chips: $(VENV)/installed
	$(call simulated,90,not slow or kernels or candidates or geometry or programs)
	$(call simulated,89,candidates)
	$(call simulated,75,geometry)
	$(call simulated,89,($(CHIP_TESTS)) and not simulator)
	$(call simulated,80,($(CHIP_TESTS)) and not simulator)
	$(call simulated,120,($(CHIP_TESTS)) and not simulator)

# torch 2.11 comes with Triton 3.6, whose interpreter needs the older NumPy.
test-oldest:
	$(MAKE) test VENV=.venv-oldest PINS="torch==2.11.0 torchvision==0.26.0 'numpy<=2.3.5'"

lint: $(VENV)/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	@$(BIN)/clang-format --dry-run --Werror $(NATIVE_CODE)
	$(BIN)/mypy

format: $(VENV)/installed
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix --quiet .
	@$(BIN)/clang-format -i $(NATIVE_CODE)

# Needs an sm_90 GPU and compute-sanitizer.
sanitize: $(VENV)/installed
	$(BIN)/python -m benchmarks.sanitize

# Measures whatever this GPU's file of results lacks, and redraws the README and docs from it.
benchmark: $(VENV)/installed
	$(BIN)/python -m benchmarks --minutes $(MINUTES)
