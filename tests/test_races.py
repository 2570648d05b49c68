"""Eight threads on the same regions. Any call may lose its race, and then must only say so."""

import ast
import contextlib
import gc
import os
import random
import sys
import sysconfig
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import allocator_core as ac
from installing import run
from support import Ledger, eventually, kernel

THREADS = 8
LOST = ac.RegionFreedError, ac.MappingError, ac.BackendUnavailableError, BufferError


def race(backend, fill, regions, mappings, seed, closes):
    rng = random.Random(seed)
    for step in range(1000):
        slot = rng.randrange(len(regions))
        region, mapping = regions[slot], mappings[slot]
        with contextlib.suppress(*LOST):
            match rng.randrange(10):
                case 0 | 1:
                    regions[slot] = backend.allocate(rng.choice([64, 4096, 100_000]))
                case 2:
                    region.free()
                case 3:
                    regions[slot] = region.subregion(0, 64)
                case 4:
                    mappings[slot] = region.map(rng.choice(["r", "rw"]))
                case 5:
                    with mapping as array:
                        array[:64].sum()
                case 6:
                    region.unmap()
                case 7:
                    np.asarray(region)[:64].sum()
                case 8:
                    fill(16, region, step)
                case 9:
                    assert region.address != 0
        if closes and step == 700:
            backend.close()


@pytest.fixture(params=["plain", "tracemalloc"])
def observer(request):
    if request.param == "tracemalloc":
        tracemalloc.start()
    yield
    tracemalloc.stop()


@pytest.mark.usefixtures("observer")
@pytest.mark.parametrize("pool", [True, False])
@pytest.mark.parametrize("closes", [False, True])
def test_threads_that_share_regions_free_each_one_once(open_backend, pool, closes):
    ledger = Ledger()
    backend = open_backend("host", ledger, pool=pool, cache_seconds=0.002)
    fill, regions = kernel(backend, "fill"), [backend.allocate(64) for _ in range(3)]
    mappings = [region.map() for region in regions]
    with ThreadPoolExecutor(THREADS) as threads:
        runs = [
            threads.submit(race, backend, fill, regions, mappings, seed, closes and not seed)
            for seed in range(THREADS)
        ]
        for each in runs:
            each.result()
    regions.clear()
    mappings.clear()
    gc.collect()  # With no GIL, what one thread made and another dropped may be waiting for this.
    backend._pool.check()
    assert backend.stats().live_regions == 0
    backend.close()
    eventually(lambda: not ledger.live)
    assert ledger.frees == len(ledger.requests)


def test_no_array_sees_another_threads_writes(open_backend):
    backend = open_backend("host", "aligned_malloc", cache_seconds=0.002)

    def work(seed):
        rng, arrays = random.Random(seed), [np.full(1, seed, "u1")] * 8
        with ac.use_for_numpy(backend):
            for _ in range(1000):
                slot = rng.randrange(len(arrays))
                assert (arrays[slot] == seed).all()
                arrays[slot] = np.full(int(2 ** rng.uniform(3, 18)), seed, "u1")

    with ThreadPoolExecutor(THREADS) as threads:
        list(threads.map(work, range(THREADS)))
    assert backend.stats().live_regions == 0


@pytest.mark.skipif(os.environ.get("PYTHON_GIL") != "0", reason="for `make test-threads`")
def test_the_gil_is_really_off(open_backend):
    open_backend("host").allocate(1)
    assert not sys._is_gil_enabled()


@pytest.mark.skipif(not sysconfig.get_config_var("Py_GIL_DISABLED"), reason="it is always on")
def test_importing_the_package_turns_the_gil_on():
    done = run(
        sys.executable,
        "-c",
        "import sys, allocator_core as ac; ac.open_backend('host'); print(sys._is_gil_enabled())",
        PYTHON_GIL="",
    )
    assert done.stdout == "True\n"


def test_nothing_jumps_out_of_a_critical_section():
    """Cython 3.3 would leak a reference to the section's object."""
    sources = [path.read_text() for path in Path(ac.__file__).parent.rglob("*.py")]
    sections = [
        node
        for source in sources
        if "critical_section" in source
        for node in ast.walk(ast.parse(source))
        if isinstance(node, ast.With) and "critical_section" in ast.unparse(node.items[0])
    ]
    assert sections
    for section in sections:
        jumps = ast.Return, ast.Break, ast.Continue
        assert not any(isinstance(node, jumps) for node in ast.walk(section)), ast.unparse(section)
