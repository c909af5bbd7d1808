# Each target sets up what it needs, in .venv.
PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
HELPER = @$(BIN)/otel-gpu native build || echo "Going on without the C++ helper."

.PHONY: demo test test-older-nccl test-engines lint bench

demo: $(VENV)/.package
	$(HELPER)
	$(BIN)/otel-gpu demo

test: $(VENV)/.test
	$(HELPER)
	$(BIN)/python -m pytest $(ARGS)

# Up to 2.14, "nccl" in torch is another back end than in the newest release, which `test` covers.
test-older-nccl: $(VENV)/.test
	$(BIN)/python -m tests.nccl.other_torch 2.14 tests/nccl $(ARGS)

# The real vLLM and SGLang, on the CPU. The first run installs them in ~/.cache/otel-gpu.
test-engines: $(VENV)/.test
	$(BIN)/python -m pytest tests/engines $(ARGS)

lint: $(VENV)/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/.test $(VENV)/peers
	$(HELPER)
	$(BIN)/python -m benchmarks.overhead $(ARGS)

$(VENV)/.pip:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --upgrade pip
	@touch $@

$(VENV)/.package: $(VENV)/.pip pyproject.toml
	$(BIN)/python -m pip install --editable .
	@touch $@

$(VENV)/.test: $(VENV)/.pip pyproject.toml
	$(BIN)/python -m pip install --editable '.[test]'
	@touch $@ $(VENV)/.package

# The benchmark's peers, each apart, since their dependencies clash with ours.
$(VENV)/peers: | $(VENV)/.test
	$(BIN)/python -m pip install --quiet --no-warn-conflicts --upgrade --target $@.new/logfire 'logfire~=6.2.0'
	$(BIN)/python -m pip install --quiet --no-deps --upgrade --target $@.new/traceml 'traceml-ai~=0.5.0' msgspec
	@mv $@.new $@
