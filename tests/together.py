"""Runs the threads of a race test."""

import gc
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

THREADS = 8


def together(work, count=THREADS):
    """Start `work(seed)` on that many threads at once, and return what each returned."""
    start, interval = threading.Barrier(count), sys.getswitchinterval()

    def begin(seed):
        start.wait()
        return work(seed)

    sys.setswitchinterval(1e-5)  # so that a GIL hides less
    try:
        with ThreadPoolExecutor(count) as threads:
            runs = [threads.submit(begin, seed) for seed in range(count)]
    finally:
        sys.setswitchinterval(interval)
    # All of them, as one thread's failure often makes the others time out.
    if errors := [each.exception() for each in runs if each.exception()]:
        raise BaseExceptionGroup("threads failed", errors)
    return [each.result() for each in runs]


def live_regions(backend):
    gc.collect()  # With no GIL, what one thread made and another dropped may be waiting for this.
    return backend.stats().live_regions
