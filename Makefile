# Each target sets up what it needs in $(VENV). With nvcc on the PATH the extension is built too.
PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
SOURCES = pyproject.toml setup.py $(wildcard csrc/*)
PYTEST = $(BIN)/python -m pytest -n auto --maxprocesses 8 --dist worksteal

.PHONY: demo test test-all test-oldest lint format sanitize benchmark

$(VENV)/installed: $(SOURCES)
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --editable '.[test]' $(PINS)
	touch $@

demo: $(VENV)/installed
	$(BIN)/python -m bbkernels info
	$(BIN)/python -m bbkernels verify
	$(BIN)/python -m bbkernels bench

test: $(VENV)/installed
	$(PYTEST)

# Also every chip, other people's packages, installs, and the oldest supported PyTorch.
test-all: $(VENV)/installed
	$(BIN)/pip install --quiet --editable '.[test,ecosystem]'
	$(PYTEST) -m ''
	$(MAKE) test-oldest

# Triton 3.6's interpreter needs the older NumPy.
test-oldest:
	$(MAKE) test VENV=.venv-oldest PINS="torch==2.11.0 torchvision==0.26.0 'numpy<=2.3.5'"

lint: $(VENV)/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/clang-format --dry-run --Werror csrc/* tests/*.c
	$(BIN)/mypy

format: $(VENV)/installed
	$(BIN)/ruff check --fix --quiet .
	$(BIN)/ruff format .
	$(BIN)/clang-format -i csrc/* tests/*.c

# Needs an H100 and compute-sanitizer.
sanitize: $(VENV)/installed
	for tool in memcheck racecheck; do \
	  PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --tool $$tool --kernel-name kns=bbkernels --error-exitcode 1 \
	    $(BIN)/python tests/sanitize.py || exit; \
	done

# Measures whatever benchmarks/results.json lacks, and redraws the docs from it.
benchmark: $(VENV)/installed
	$(BIN)/python -m pytest benchmarks
	$(BIN)/python -m benchmarks.peers
	$(BIN)/python -m benchmarks.report
