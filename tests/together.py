"""Runs the threads of a race test."""

import gc
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

THREADS = 8


def together(work):
    """Start `work(seed)` on eight threads at once, and return what each returned."""
    start, interval = threading.Barrier(THREADS), sys.getswitchinterval()

    def begin(seed):
        start.wait()
        return work(seed)

    sys.setswitchinterval(1e-5)  # so that a GIL hides less
    try:
        with ThreadPoolExecutor(THREADS) as threads:
            return list(threads.map(begin, range(THREADS)))
    finally:
        sys.setswitchinterval(interval)


def live_regions(backend):
    gc.collect()  # With no GIL, what one thread made and another dropped may be waiting for this.
    return backend.stats().live_regions
