PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: install driver demo test test-dmabuf lint bench clean

$(VENV)/installed: pyproject.toml setup.py
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --editable ".[dev]"
	touch $@

# Recompiles what changed, so that no test runs a stale extension module.
install: $(VENV)/installed
	@$(BIN)/python setup.py --quiet build_ext --inplace

driver: install
	$(BIN)/allocator-core install-driver

demo: driver
	$(BIN)/allocator-core demo

test: driver
	$(BIN)/pytest

# ARGS go to pytest, in a QEMU guest: make test-dmabuf ARGS="-k udmabuf -x"
test-dmabuf: driver
	$(BIN)/python tests/dmabuf/guest.py $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: driver
	$(BIN)/python benchmarks/run.py

clean:
	rm -rf $(VENV) build *.egg-info
	find allocator_core -name '*.so' -delete
