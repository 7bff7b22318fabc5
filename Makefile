# make demo, make test, make test-engines and make lint each set up .venv for themselves.
PYTHON ?= python3
TORCH ?= torch
MODEL ?= ibm-granite/granite-3.1-1b-a400m-instruct
PYTEST_ARGS ?= -n 2

BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet
SOURCES := pyproject.toml setup.py $(wildcard cpp/*.cc cpp/*.h bindings/*.cc)
ENGINES := vllm sglang

.PHONY: demo test test-engines $(ENGINES:%=test-%) test-exporters test-mori-kernels budgets lint install torch

demo: install
	$(BIN)/rtp-llm-mori generate --model $(MODEL) --ep_size 2 --max_new_tokens 48 \
	  --device $$($(BIN)/python -c 'import torch; print("cuda" if torch.cuda.device_count() >= 2 else "cpu")') \
	  --prompt "What is the capital of France?" --prompt "Explain a mixture of experts in one sentence."

test: install .venv/.dev .venv/mori
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest $(PYTEST_ARGS)

test-engines: .venv/.dev .venv/mori
	$(MAKE) --jobs=2 --keep-going --output-sync $(ENGINES:%=test-%)

$(ENGINES:%=test-%): test-%: .venv/%/.ready .venv/.dev .venv/mori
	OMP_NUM_THREADS=1 MORI_WHEEL_DIR=$(CURDIR)/.venv/mori .venv/$*/bin/python -m pytest \
	  --disable-plugin-autoload -p pytest_timeout tests/$*_host

# Checkpoints written by the quantisers' own libraries. One of them ships a package named tests, so they stay apart.
test-exporters: .venv/.dev .venv/exporters
	PYTHONPATH=.:.venv/exporters OMP_NUM_THREADS=1 $(BIN)/python -m pytest tests/transformers_host/test_exporters.py

# MoRI's own kernels, compiled from its wheel's sources and executed on the AMD test device.
test-mori-kernels: .venv/.dev .venv/mori .venv/clang
	MORI_CLANG=.venv/clang/bin/clang++-22 OMP_NUM_THREADS=1 $(BIN)/python -m pytest tests/amd/mori

# RTP-LLM's and AITER's ROCm builds bring Triton 3.7, so the code that it makes for AMD cards has budgets too.
budgets: .venv/.dev .venv/triton-3.7
	PYTHONPATH=.venv/triton-3.7 OMP_NUM_THREADS=1 $(BIN)/python -m pytest -n 2 tests/amd/test_budgets.py -k "not 2_gib"

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

install: .venv/.package

# A torch that $(PYTHON) already has, such as a container's ROCm build, stays in use through a .pth file.
$(BIN)/python:
	$(PYTHON) -m venv .venv
	$(PYTHON) -c 'import importlib.util as u; s = u.find_spec("torch"); s and print(f"import site; site.addsitedir({s.origin.rsplit(chr(47), 2)[0]!r})")' \
	  > "$$($@ -c 'import site; print(site.getsitepackages()[0])')/existing_torch.pth"

torch: | $(BIN)/python
	$(PIP) "$(TORCH)"

.venv/.package: $(SOURCES) | torch
	$(PIP) --editable .
	touch $@

# A CPU torch brings no Triton, and the tests interpret and compile the kernels.
.venv/.dev: .venv/.package
	$(PIP) --editable ".[dev]"
	$(BIN)/python -c 'import triton' 2>/dev/null || $(PIP) triton==3.9.0
	touch $@

# The tests run MoRI's released Python layer over a double, so any machine can use this wheel.
.venv/mori: | $(BIN)/python
	$(PIP) --no-deps --only-binary=:all: --python-version 3.12 --platform manylinux_2_39_x86_64 --target $@ amd-mori==1.2.4

.venv/clang: | $(BIN)/python
	micromamba create --quiet --yes --prefix "$(CURDIR)/$@" --channel conda-forge clang-22

.venv/triton-3.7: | $(BIN)/python
	$(PIP) --no-deps --target $@ triton==3.7.0

.venv/exporters: | .venv/.dev
	$(PIP) --no-deps --no-build-isolation --no-compile --target $@ amd-quark==0.13 autoawq==0.2.9 loguru==0.8.0 pulp==3.3.2 \
	  compressed-tensors==0.21.0 nvidia-modelopt==0.49.0 omegaconf==2.4.0 'auto-gptq==0.7.1; python_version < "3.12"'

# The engines disagree on versions, so each gets an environment of its own, with .venv behind it.
.venv/%/.ready: tests/%_host/requirements.txt | .venv/.dev
	$(BIN)/python -m venv --clear --without-pip $(@D)
	$(BIN)/python -c 'import site; print(f"import site; site.addsitedir({site.getsitepackages()[0]!r})")' \
	  > "$$($(@D)/bin/python -c 'import site; print(site.getsitepackages()[0])')/project.pth"
	$(@D)/bin/python -m pip install --quiet --no-deps --no-compile --ignore-installed --requirement $<
	touch $@
