PYTHON ?= python$(file < .python-version)
VENV ?= .venv
RANKS ?= 2
PROMPT ?= Why is the sky blue? Answer in a few sentences.
BIN := $(abspath $(VENV))/bin
PYTEST_IN_PARALLEL := "$(BIN)/pytest" -n 2 --dist loadfile --no-loadscope-reorder
export PROMPT

.PHONY: run test test-more test-all gpu lint

run: $(VENV)/installed
	"$(BIN)/spmd-launch" -np $(RANKS) infer --max-tokens 400 --prompt "$$PROMPT"

test: $(VENV)/installed-test
	$(PYTEST_IN_PARALLEL) -m quick

test-more: $(VENV)/installed-test
	$(PYTEST_IN_PARALLEL) -m "not (quick or alone or thorough or large)"
	"$(BIN)/pytest" -m "alone and not thorough"

test-all: test test-more
	$(PYTEST_IN_PARALLEL) -m "thorough and not alone"
	"$(BIN)/pytest" -m "(thorough and alone) or large"

gpu: $(VENV)/installed-test $(VENV)/qwen3-8b.h5
	"$(BIN)/pytest" -k opencl
	"$(BIN)/python" benchmarks/gpu.py "$(VENV)/qwen3-8b.h5" --config tests/shapes/qwen3-8b

$(VENV)/qwen3-8b.h5: | $(VENV)/installed
	"$(BIN)/python" benchmarks/random_model.py tests/shapes/qwen3-8b $@ --quant q4_0

lint: $(VENV)/installed-lint
	"$(BIN)/ruff" check .
	"$(BIN)/ruff" format --check .
	"$(BIN)/mypy"
	"$(BIN)/lint-imports" --no-logo

$(VENV)/installed: setup.cfg
	$(PYTHON) -m venv "$(VENV)"
	"$(BIN)/python" -m pip install -e .
	touch $@

$(VENV)/installed-%: $(VENV)/installed
	"$(BIN)/python" -m pip install -q -e ".[$*]"
	touch $@
