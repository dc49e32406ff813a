PYTHON ?= python3
VENV ?= .venv
# Which Triton to install where torch brings none.
TRITON ?= triton

.PHONY: search test lint

search: $(VENV)/.installed
	scripts/first-search $(VENV)/bin/tuner

test: $(VENV)/.installed
	$(VENV)/bin/pytest -q -n 2

lint: $(VENV)/.installed
	$(VENV)/bin/pip install -q ruff mypy
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy

$(VENV)/.installed: pyproject.toml
	scripts/make-venv $(PYTHON) $(VENV) '$(TRITON)'
	$(VENV)/bin/pip install -q -e . pytest pytest-xdist onnx onnxruntime playwright transformers
	touch $@
