PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed
PARALLEL := -n auto --maxprocesses 8 --dist worksteal
SLOW := slow or compiles or pretrained

.PHONY: demo test test-slow test-oldest lint bench report gpu rehearse-gpu accuracy sweep sanitize mutate test-compiled test-triton36

demo: $(INSTALLED)
	$(BIN)/pyfact finetune --out runs/demo --overwrite
	$(BIN)/pyfact predict runs/demo runs/demo/example.png

test: $(INSTALLED)
	$(BIN)/pytest $(PARALLEL) -m "not ($(SLOW))" $(ARGS)

test-slow: $(INSTALLED)
	$(BIN)/pytest $(PARALLEL) -m "$(SLOW)" $(ARGS)

# Both tiers on the oldest supported versions, in an environment of their own.
test-oldest:
	test -x .venv/oldest/bin/python || $(PYTHON) -m venv .venv/oldest
	.venv/oldest/bin/python -m pip install -e ".[train,dev]" "torch==2.11.*" "transformers==5.17.*" "numpy<2.4"
	.venv/oldest/bin/pytest $(PARALLEL) $(ARGS)

# Every kernel compiles with the oldest supported Triton, which accepts less than the newest.
test-triton36: $(INSTALLED)
	test -d .venv/triton36/triton || $(BIN)/python -m pip install --target .venv/triton36 --no-deps triton==3.6.0
	PYTHONPATH=$(CURDIR)/.venv/triton36 $(BIN)/pytest $(PARALLEL) tests/kernels/test_compile.py $(ARGS)

# ttsem asks for Python 3.12, and runs on 3.11 too.
test-compiled: $(INSTALLED)
	$(BIN)/python -m pip install --no-deps --ignore-requires-python ttsem==0.1.0
	$(BIN)/python tools/run_compiled.py $(ARGS)

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(INSTALLED)
	$(BIN)/pytest benchmarks --benchmark-columns=median,rounds $(ARGS)
	$(BIN)/python -m benchmarks.large_model
	$(BIN)/python -m benchmarks.host
	$(BIN)/python -m benchmarks.loading
	$(BIN)/python -m benchmarks.pool
	$(BIN)/python -m benchmarks.report

report: $(INSTALLED)
	$(BIN)/python -m benchmarks.report

# Runs in the environment as it is: no network and no install.
gpu:
	$(PYTHON) -m benchmarks.gpu $(ARGS)

rehearse-gpu: $(INSTALLED)
	$(BIN)/python -m tools.nullgpu.rehearsal $(ARGS)

accuracy: $(INSTALLED)
	$(BIN)/python -m benchmarks.accuracy.defaults $(ARGS)
	$(BIN)/python -m benchmarks.accuracy.questions $(ARGS)
	$(BIN)/python -m benchmarks.accuracy.gradients $(ARGS)
	$(BIN)/python -m benchmarks.accuracy.int8 $(ARGS)
	$(BIN)/python -m benchmarks.report

sweep: $(INSTALLED)
	HF_HUB_OFFLINE=1 $(BIN)/python -m benchmarks.architectures $(ARGS)
	$(BIN)/python -m benchmarks.report

sanitize: $(INSTALLED)
	$(BIN)/python tools/sanitize.py

mutate: $(INSTALLED)
	$(BIN)/python tools/mutate.py
	$(BIN)/python tools/mutate.py --self-check

$(INSTALLED): pyproject.toml setup.py $(shell find csrc)
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install -e ".[train,dev]"
	touch $@
