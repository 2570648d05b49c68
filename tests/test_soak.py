"""Eight threads on one backend. SOAK_OPERATIONS=10000000 runs it long."""

import os
import random
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from support import MIB, kernel, open_descriptors, read, write

THREADS = 8
STAGES = 10
OPERATIONS = int(os.environ.get("SOAK_OPERATIONS", "40000"))


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def work(backend, fill, seed):
    rng, live = random.Random(seed), [None] * 16
    for step in range(OPERATIONS // STAGES // THREADS):
        slot, choice = rng.randrange(len(live)), rng.random()
        if live[slot] is None or choice < 0.6:
            live[slot] = backend.allocate(4 * int(2 ** rng.uniform(4, 14))), None
            continue
        region, value = live[slot]
        if choice < 0.7:
            region.free()
            live[slot] = None
        elif choice < 0.8:
            live[slot] = region.subregion(0, 64), value
        elif choice < 0.9 and value is not None:
            assert (read(region)[:16] == value).all()
        elif choice < 0.95:
            write(region, step)
            live[slot] = region, step
        elif choice < 0.9999:
            fill(16, region, step)
            live[slot] = region, step
        else:
            backend.trim()


@pytest.mark.timeout(300 + OPERATIONS // 5000)
@pytest.mark.parametrize(
    "setup", ["host-aligned_malloc", "host-memfd", "opencl-aligned_malloc", "opencl-memfd"]
)
def test_memory_and_descriptors_stay_flat(backend):
    fill, resident, descriptors = kernel(backend, "fill"), [], []
    with ThreadPoolExecutor(THREADS) as threads:
        for stage in range(STAGES):
            seeds = range(stage * THREADS, (stage + 1) * THREADS)
            list(threads.map(lambda seed: work(backend, fill, seed), seeds))
            backend.trim()
            assert backend.stats().reserved_bytes == 0
            resident.append(resident_bytes())
            descriptors.append(open_descriptors())
    print(f"resident MiB by stage: {[each // MIB for each in resident]}")
    has_sanitizer = "TSAN_OPTIONS" in os.environ  # whose own records come and go
    assert resident[-1] - resident[1] < (64 if has_sanitizer else 8) * MIB
    assert max(descriptors) == descriptors[0]
