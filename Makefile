PYTHON ?= python3
VENV ?= .venv
RANKS ?= 2
PROMPT ?= Why is the sky blue? Answer in a few sentences.
BIN := $(abspath $(VENV))/bin
export PROMPT

.PHONY: run test test-all gpu lint

run: $(VENV)/installed
	"$(BIN)/spmd-launch" -np $(RANKS) infer --max-tokens 400 --prompt "$$PROMPT"

test: $(VENV)/installed-test
	"$(BIN)/pytest" -m "not alone and not thorough" -n 2 --dist loadfile --no-loadscope-reorder $(TEST_FLAGS)
	"$(BIN)/pytest" -m "alone and not thorough"

test-all: test
	"$(BIN)/pytest" -m thorough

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
