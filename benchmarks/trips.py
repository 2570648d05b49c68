"""What the trips of a frame to another process have in common.

The sender stamps one pixel through an ndarray, and the receiver checks it through one.
"""

import contextlib
import itertools
import multiprocessing
import os
from collections.abc import Callable, Iterator

SPAWN = multiprocessing.get_context("spawn")
Trip = Callable[..., float | None]


def stamps() -> Iterator[int]:
    return itertools.cycle(range(256))


@contextlib.contextmanager
def running(target, *arguments, core=None) -> Iterator[multiprocessing.Process]:
    process = SPAWN.Process(target=target, args=arguments)
    process.start()
    try:
        if core is not None:
            os.sched_setaffinity(process.pid, {core})
        yield process
    finally:
        process.join(5)
        process.kill()
    assert process.exitcode == 0
