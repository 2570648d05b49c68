PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: install driver demo test test-dmabuf lint docs bench clean

COMPILED := $(shell grep -rl --include='*.py' '^. cython:' allocator_core; find allocator_core -name '*.pxd')

$(VENV)/installed: pyproject.toml setup.py
	$(PYTHON) -m venv $(VENV)
	@echo "Installing and compiling. The first time takes a few minutes."
	$(BIN)/python -m pip install --quiet --editable ".[dev]"
	touch $@ $(VENV)/compiled

# Recompiles what changed, so that no test runs a stale extension module.
$(VENV)/compiled: $(COMPILED) | $(VENV)/installed
	$(BIN)/python setup.py --quiet build_ext --inplace
	touch $@

install: $(VENV)/installed
	@$(MAKE) --no-print-directory --silent $(VENV)/compiled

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

docs: install
	$(BIN)/python docs/make_api.py

bench: driver
	$(BIN)/python -m pip install --quiet --editable ".[bench]"
	$(BIN)/python benchmarks/run.py

clean:
	rm -rf $(VENV) build *.egg-info
	find allocator_core -name '*.so' -delete
