import os

import numpy as np
import pytest

from allocator_core.system.parallel_copy import MOST_BYTES, ParallelCopy
from support import eventually


@pytest.mark.parametrize("cores", [1, 4])
@pytest.mark.parametrize("size", [0, 1, (1 << 20) + 5, MOST_BYTES])
def test_the_bytes_arrive_in_order_and_no_thread_stays(size, cores):
    source = np.frombuffer(np.random.default_rng(0).bytes(size), np.uint8)
    target, threads = np.zeros(size + 1, np.uint8), len(os.listdir("/proc/self/task"))
    with ParallelCopy(target[:size], source, cores) as copy:
        for stop in (size // 3, size):
            copy.reach(stop)
            assert np.array_equal(target[:stop], source[:stop])
    assert not target[size]
    eventually(lambda: len(os.listdir("/proc/self/task")) <= threads)


def test_arrays_that_differ_are_refused():
    for target in (np.zeros(7, np.uint8), np.zeros(16, np.uint8)[::2]):
        with pytest.raises(ValueError, match="one size"):
            ParallelCopy(target, np.zeros(8, np.uint8), 2)
