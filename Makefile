PYTHON ?= python3
VENV ?= .venv
# Which Triton to install where torch brings none.
TRITON ?= triton

.PHONY: search report test test-service test-xpu lint

search: $(VENV)/.installed
	scripts/first-search $(VENV)/bin/tuner

report: $(VENV)/.installed
	$(VENV)/bin/tuner report --db reports/example.db --out report.html

test: $(VENV)/.test
	$(VENV)/bin/pytest -q -n 2 --dist worksteal

test-service: $(VENV)/.service $(VENV)/.vllm test-xpu
	$(VENV)/bin/pytest -q -m service -n 2 --dist loadfile --ignore tests/xpu

test-xpu: $(VENV)/.opencl
	$(VENV)/bin/pytest -q -m service -n 2 --dist worksteal tests/xpu

lint: $(VENV)/.service
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy

# Each file below marks one set of packages as installed.

# A slow test runs ruff's formatter on an exported table, so the linters come with these.
$(VENV)/.service: $(VENV)/.test
	$(VENV)/bin/pip install -q -e '.[lint,postgres,ray,serve]'
	$(VENV)/bin/pip install -q --no-deps einops fla-core==0.6.0 liger-kernel==0.8.5 accelerate peft==0.22.0 psutil
	touch $@

# vLLM's source, where tests/vllm looks for it. It is not installed, since it would replace torch.
$(VENV)/.vllm: $(VENV)/.installed scripts/vllm-source
	$(VENV)/bin/python scripts/vllm-source $(VENV)/vllm-source
	touch $@

# Intel's OpenCL CPU runtime, which exists only for x86-64.
$(VENV)/.opencl: $(VENV)/.test
	[ "$$(uname -m)" != x86_64 ] || $(VENV)/bin/pip install -q intel-opencl-rt intel-cmplr-lib-rt pyopencl
	touch $@

# The `test` extra without its Triton, which would overwrite the one that Intel's torch brings.
$(VENV)/.test: $(VENV)/.installed
	$(VENV)/bin/pip install -q pytest pytest-xdist onnx onnxruntime playwright
	touch $@

# Only torch, Triton and the project's own dependencies.
$(VENV)/.installed: pyproject.toml
	scripts/make-venv $(PYTHON) $(VENV) '$(TRITON)'
	$(VENV)/bin/pip install -q -e .
	touch $@
