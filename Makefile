PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: compile install driver demo wheel test test-dmabuf test-arm test-asan test-threads test-tsan \
	test-newest test-oclgrind test-rusticl lint docs bench clean

SOURCES := $(shell find allocator_core -name '*.py' -o -name '*.pxd')

PIP := $(BIN)/python -m pip install --quiet

$(VENV)/installed: pyproject.toml setup.py
	$(PYTHON) -m venv $(VENV)
	@echo "Installing and compiling. The first time takes about a minute."
	$(PIP) --editable .
	touch $@ $(VENV)/compiled

# Asked for by name, the installed package gains an extra's dependencies and isn't compiled again.
$(VENV)/extra-%: $(VENV)/installed
	$(PIP) "allocator-core[$*]"
	touch $@

# Recompiles what changed, so that nothing runs a stale extension module.
$(VENV)/compiled: $(SOURCES) | $(VENV)/installed
	@$(MAKE) --no-print-directory --silent $(VENV)/extra-build
	$(BIN)/python setup.py --quiet build_ext --inplace
	touch $@

# In a make of its own, which sees that a first install has just compiled everything.
compile: $(VENV)/installed
	@$(MAKE) --no-print-directory --silent $(VENV)/compiled

install: $(VENV)/extra-dev compile

driver: install
	$(BIN)/allocator-core install-driver

# The driver's installer is itself installed only where no OpenCL device works.
demo: compile
	@$(BIN)/allocator-core install-driver >/dev/null 2>&1 \
		|| { $(MAKE) --no-print-directory $(VENV)/extra-driver && $(BIN)/allocator-core install-driver; }
	$(BIN)/allocator-core demo

# For this machine's Python and glibc. cibuildwheel makes the others: see pyproject.toml.
wheel:
	rm -rf build/wheel build/lib* build/temp* build/bdist*
	$(PYTHON) -m venv build/wheel/tools
	build/wheel/tools/bin/pip install --quiet auditwheel patchelf
	build/wheel/tools/bin/pip wheel --quiet --no-deps --wheel-dir build/wheel .
	PATH="$(CURDIR)/build/wheel/tools/bin:$$PATH" auditwheel repair --wheel-dir dist build/wheel/*.whl

test: driver
	$(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist worksteal $(ARGS)

# ARGS go to pytest, in a QEMU guest: make test-dmabuf ARGS="-k udmabuf -x"
test-dmabuf: driver
	$(BIN)/python tests/dmabuf/guest.py $(ARGS)

# The demo and part of the tests on an emulated arm64. ARGS replace them: ARGS="tests/pool -x"
test-arm: install
	$(BIN)/python tests/arm/guest.py $(ARGS)

# A build of its own, without Cython's freelists, which would hide a use after free.
# PYTHONSAFEPATH keeps subprocesses from importing the normal build. Left out are the tests that
# measure or cap memory, of which the sanitizer takes a great deal, that have a deadline, and that
# clash with its preloaded library, its fixed addresses or its watch on the stack.
MEASURE_MEMORY := stay_flat or greedy_misses or crash_is_one_line or later_peak or reach_the_kernel \
	or lets_go_of_idle_memory or own_array_on_disk or may_have_pinned or PurgesNothing \
	or resident_memory_is_measured or records_of_many or under_mlockall or barely_touched_stop \
	or on_a_used_file or PurgesSharedPages
HAVE_A_DEADLINE := test_video_pipeline or solvers_gain
CLASH := preloaded_malloc or without_the_package or runtimes.md or crash_is_reported \
	or Quarantining or greenlets
test-asan: driver
	CFLAGS="-O1 -fsanitize=address -DCYTHON_USE_FREELISTS=0" \
		$(BIN)/python setup.py --quiet build --build-base build/asan --build-lib build/asan/lib
	PYTHONPATH="$(CURDIR)/build/asan/lib" PYTHONSAFEPATH=1 PYTHONMALLOC=malloc \
		ASAN_OPTIONS=detect_leaks=0:allocator_may_return_null=1:handle_segv=0 \
		LD_PRELOAD="$$($(CC) -print-file-name=libasan.so) $$($(CC) -print-file-name=libstdc++.so)" \
		$(BIN)/pytest --capture=sys -m "not slow" \
		-k "not ($(MEASURE_MEMORY) or $(HAVE_A_DEADLINE) or $(CLASH))" $(ARGS)

RACES := $(shell find tests -name test_races.py) tests/test_soak.py tests/test_state_machine.py \
	-k "test_races or (stay_flat and host) or eight_threads"

# PYTHON_GIL=0 keeps a stray import from turning the GIL on, which would hide every race.
FREE_THREADED ?= python3.14t
test-threads:
	$(MAKE) --no-print-directory PYTHON=$(FREE_THREADED) VENV=build/threads compile
	build/threads/bin/python -m pip install --quiet hypothesis pytest pytest-timeout
	PYTHON_GIL=0 build/threads/bin/pytest $(RACES) $(ARGS)
	build/threads/bin/pytest tests/test_free_threading.py tests/system/test_lock.py tests/imports/test_importing.py

# What the package changes in a process, and the private names that it uses, on the newest CPython.
NEWEST ?= python3.15
GUEST_TESTS = $(shell grep -rl --include='test_*.py' --exclude-dir=torch mark.guest tests)
test-newest: driver
	$(MAKE) --no-print-directory PYTHON=$(NEWEST) VENV=build/newest compile
	build/newest/bin/python -m pip install --quiet hypothesis pytest pytest-timeout PyOpenGL
	build/newest/bin/pytest -m guest $(GUEST_TESTS) $(ARGS)

# TSAN_PYTHON is free-threaded, and both it and its NumPy were built with ThreadSanitizer. It passes
# those flags on to our build, and has Cython, setuptools, pytest and our other dependencies.
# The sanitizer dies when the child of a threaded process starts a thread, as one with a channel does.
test-tsan: export TSAN_OPTIONS += suppressions=$(CURDIR)/tests/tsan.supp halt_on_error=1 die_after_fork=0
test-tsan:
	setarch -R $(TSAN_PYTHON) -m pip install --quiet --no-deps --no-build-isolation --upgrade --target build/tsan .
	PYTHONPATH="$(CURDIR)/build/tsan" PYTHONSAFEPATH=1 PYTHON_GIL=0 \
		setarch -R $(TSAN_PYTHON) -m pytest --capture=sys $(RACES) \
		--deselect tests/sharing/test_races.py::test_a_child_ $(ARGS)

# tests/oclgrind.py turns reports into failures, and says which tests can't run there.
test-oclgrind: install
	oclgrind --data-races $(BIN)/pytest -p oclgrind -k opencl \
		tests/backends tests/imports/test_importing.py tests/regions/test_region.py tests/tensors $(ARGS)

# Mesa's driver, from Debian's mesa-opencl-icd, with no other in sight. See tests/rusticl.py.
test-rusticl: install
	RUSTICL_ENABLE=llvmpipe OCL_ICD_VENDORS=/etc/OpenCL/vendors/rusticl.icd \
		XDG_DATA_HOME="$(CURDIR)/build/no-driver" $(BIN)/pytest -p rusticl -k opencl -m "not slow" \
		tests/backends tests/imports tests/interop tests/regions tests/tensors $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: install
	$(BIN)/python docs/make_api.py

bench: driver $(VENV)/extra-bench
	$(BIN)/python benchmarks/run.py

clean:
	rm -rf $(VENV) build dist *.egg-info
	find allocator_core -name '*.so' -delete
