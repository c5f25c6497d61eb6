# Each target installs what it needs into $(VENV). Choose a Python with PYTHON=python3.12.
PYTHON ?= python3
VENV ?= .venv
RUN := $(VENV)/bin/python
PYTEST := $(RUN) -m pytest -q -n auto --maxprocesses 8

.PHONY: install demo test test-slow lint docs install-check bench gpu on-gpu generated flax-examples notebooks torch examples pretrained
.PRECIOUS: $(VENV)/.%

demo: $(VENV)/.demo
	$(RUN) examples/digits.py

test: $(VENV)/.test
	$(PYTEST) -m "not slow" $(ARGS)

test-slow: $(VENV)/.test
	$(PYTEST) -m slow $(ARGS)

lint: $(VENV)/.lint $(VENV)/.test
	$(RUN) -m ruff check .
	$(RUN) -m ruff format --check .
	$(RUN) -m mypy

docs: $(VENV)/.docs
	$(RUN) -m mkdocs build --strict

install-check: $(RUN)
	$(RUN) tests/check_install.py

bench: $(VENV)/.test
	$(RUN) -m benchmarks $(ARGS)

# An environment for each CUDA, whose plugins clash. Other targets keep to the CPU build.
CUDA ?= cuda13
gpu:
	@nvidia-smi --list-gpus 2>/dev/null | grep -q '^GPU' || { echo "make gpu needs an NVIDIA GPU, and nvidia-smi lists none. Nothing was installed. For a CPU: make test bench" >&2; exit 1; }
	$(MAKE) on-gpu VENV=.venv-$(CUDA)

on-gpu: $(RUN)
	$(RUN) -m pip install --quiet --editable ".[test]" "jax[$(CUDA)]"
	@$(RUN) -m benchmarks.device | grep '"platform": "gpu"' || { echo "JAX can't use this GPU. With a driver older than 580, try: make gpu CUDA=cuda12" >&2; exit 1; }
	$(RUN) -m pytest -q -n auto --maxprocesses 12; tests=$$?; \
	ROUNDS=2 $(RUN) -m benchmarks gpt2 resnet50 warm > gpu.md && cat gpu.md && exit $$tests

# Thousands of generated models, of which `make test` runs a sample.
generated: $(VENV)/.test
	$(RUN) -m tests.generated $(or $(ARGS),2000)

# Downloads Flax's source distribution, and trains its example models.
flax-examples: $(VENV)/.test
	$(RUN) -m benchmarks.flax_examples $(ARGS)

notebooks: $(VENV)/.notebooks torch
	$(RUN) notebooks/run.py $(ARGS)

# These download weights from Hugging Face: about 860 MB, and 830 MB more for the second.
examples: torch $(VENV)/.examples
	$(RUN) examples/gpt2.py
	$(RUN) examples/resnet18.py
	$(RUN) examples/smollm2.py

pretrained: torch $(VENV)/.examples $(VENV)/.test
	$(RUN) -m pytest -q -s tests/pretrained.py tests/diagnostics/pretrained.py $(ARGS)

# Optional: with PyTorch, the tests and the benchmark also compare against it.
torch: $(RUN)
	$(RUN) -m pip install --quiet torch==2.13.0

# Several extras in one go: make install EXTRAS=test,lint
install: $(RUN)
	$(RUN) -m pip install --quiet --editable ".[$(EXTRAS)]"
	@for extra in $$(echo $(EXTRAS) | tr , ' '); do touch $(VENV)/.$$extra; done

$(RUN):
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "jinit needs Python 3.11 or later. Name one: make PYTHON=python3.12")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/.%: pyproject.toml | $(RUN)
	$(RUN) -m pip install --quiet --editable ".[$*]"
	@touch $@
