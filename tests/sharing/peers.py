"""What the other process does in these tests."""

import contextlib
import errno
import mmap
import os
import resource
import subprocess
import sys
import textwrap
import traceback
from pathlib import Path

import numpy as np


@contextlib.contextmanager
def peer(source, **options):
    """An unrelated process with a host `backend`. It is killed at the end of the block."""
    prelude = (
        "import os, sys, time, numpy as np, allocator_core as ac\n"
        "backend = ac.open_backend('host', 'memfd')\n"
    )
    with subprocess.Popen(
        [sys.executable, "-u", "-c", prelude + textwrap.dedent(source)],
        cwd=Path(__file__).parents[1],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        **options,
    ) as process:
        try:
            yield process
        finally:
            process.kill()


@contextlib.contextmanager
def full_descriptor_table(spare=0):
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    highest = max(map(int, os.listdir("/proc/self/fd")))
    resource.setrlimit(resource.RLIMIT_NOFILE, (highest + 2 + spare, limits[1]))
    fillers = []
    try:
        with contextlib.suppress(OSError):
            while True:
                fillers.append(os.eventfd(0))
        for _ in range(spare):
            os.close(fillers.pop())
        yield
    finally:
        for filler in fillers:
            os.close(filler)
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def can_be_written(descriptor):
    """Whether a memfd takes a write, a writable mapping or a hole after it is reopened."""
    reopened = os.open(f"/proc/self/fd/{descriptor}", os.O_RDWR)
    attempts = [
        lambda: os.pwrite(reopened, os.pread(reopened, 1, 0), 0),
        lambda: mmap.mmap(reopened, 1).close(),
        lambda: os.ftruncate(reopened, 0),
    ]
    try:
        for attempt in attempts:
            try:
                attempt()
            except OSError as error:
                if error.errno not in (errno.EPERM, errno.EACCES):
                    raise
            else:
                return True
        return False
    finally:
        os.close(reopened)


def doubled(tensor):
    with tensor.map() as values:
        values *= 2
    return tensor


def allow_no_more_descriptors():
    # A pool's worker formats each failure, and Python opens modules for that at first use.
    try:
        raise OSError
    except OSError:
        traceback.format_exc()
    resource.setrlimit(resource.RLIMIT_NOFILE, (3, 3))


def fresh_memfd_tensor():
    import allocator_core as ac

    return ac.open_backend("host", "memfd").tensor(5, np.int32)


def add_one_to_each(*tensors):
    for tensor in tensors:
        with tensor.map() as values:
            values += 1


def put_and_leave(queue):
    import allocator_core as ac

    tensor = ac.open_backend("host", "memfd").tensor(5, np.int32)
    tensor.copy_from(np.arange(5, dtype=np.int32))
    queue.put(tensor)
