"""What tests of every backend share: kernels, a plugin that keeps books, and subprocesses."""

import contextlib
import fcntl
import functools
import mmap
import os
import random
import re
import signal
import sys
import textwrap
import threading
import time
from pathlib import Path

import numpy as np

import allocator_core as ac
from allocator_core.system import memfd
from installing import run

IS_FREE_THREADED = "t" in sys.abiflags
KIB = 1 << 10
MIB = 1 << 20
PAGE = mmap.PAGESIZE
SEAL_SEAL = 1

# Every backend has the same two kernels on 32-bit words.
KERNELS = {
    "host": {
        "fill": "def fill(n, out, value): out.view('u4')[:n[0]] = value",
        "add": "def add(n, a, out, value): out.view('u4')[:n[0]] = a.view('u4')[:n[0]] + value",
    },
    "opencl": {
        "fill": "kernel void fill(global uint *out, uint value) { out[get_global_id(0)] = value; }",
        "add": """kernel void add(global const uint *a, global uint *out, uint value) {
            out[get_global_id(0)] = a[get_global_id(0)] + value;
        }""",
    },
    "gles": {
        "fill": """#version 310 es
            layout(local_size_x = 1) in;
            layout(std430, binding = 0) writeonly buffer Out { uint result[]; };
            uniform uint value;
            void fill() { result[gl_GlobalInvocationID.x] = value; }""",
        "add": """#version 310 es
            layout(local_size_x = 1) in;
            layout(std430, binding = 0) readonly buffer A { uint a[]; };
            layout(std430, binding = 1) writeonly buffer Out { uint result[]; };
            uniform uint value;
            void add() { uint i = gl_GlobalInvocationID.x; result[i] = a[i] + value; }""",
    },
}


def kernel(backend, name):
    source = KERNELS[backend.name][name]
    plain = backend.kernel(source, name)
    if backend.name != "gles":
        return plain

    def launch(size, *arguments, **options):
        """Groups of one item suit any size, but are too slow for a large one."""
        if options or not isinstance(size, int | np.integer) or size < 4096:
            return plain(size, *arguments, **options)
        wide = source.replace("local_size_x = 1", "local_size_x = 1024")
        wide += f"uniform uint n; void main() {{ if (gl_GlobalInvocationID.x < n) {name}(); }}"
        return backend.kernel(wide, "main")(size + -size % 1024, *arguments, size)

    return launch


@functools.cache
def shares_host_memory():
    """Whether the real OpenCL device does. Asked in another process, which no test has patched."""
    return run_python("print(ac.open_backend('opencl').allocate(1).zero_copy)") == "True\n"


def write(region, value):
    with region.map("discard") as array:
        array.view(np.uint32)[:] = value


def read(region):
    with region.map("r") as array:
        return array.view(np.uint32).copy()


class Ledger(ac.ICustomAllocator):
    """Real memory, with books. Freed memory is unmapped, so a late access crashes."""

    def __init__(self, source=ac.MemorySource.Malloc, capacity=None):
        self.source = source
        self.capacity = capacity
        self.live = {}
        self.requests = []
        self.frees = 0

    @property
    def live_bytes(self):
        return sum(size for _, size in self.live.values())

    def allocate(self, size, alignment):
        self.requests.append(size)
        if self.capacity is not None and self.live_bytes + size > self.capacity:
            raise MemoryError("the ledger is full")
        if self.source == ac.MemorySource.Malloc:
            handle = mmap.mmap(-1, size)
        else:
            handle = memfd.empty_memfd()
            os.ftruncate(handle, size)
            fcntl.fcntl(handle, memfd.F_ADD_SEALS, SEAL_SEAL)  # as a memfd is by default
        self.live[id(handle)] = handle, size
        return handle

    def free(self, handle):
        del self.live[id(handle)]
        self.frees += 1
        if isinstance(handle, int):
            os.close(handle)
        else:
            handle.close()

    def GetMemorySourceType(self):
        return self.source


@contextlib.contextmanager
def held(queue):
    """Holds back what is enqueued inside the block. Yields a function that lets it go early."""
    import pyopencl as cl

    gate = cl.UserEvent(queue.context)
    cl.enqueue_barrier(queue, wait_for=[gate])
    once = threading.Lock()

    def let_go():
        if once.acquire(blocking=False):
            gate.set_status(cl.command_execution_status.COMPLETE)

    try:
        yield let_go
    finally:
        let_go()


def finish(queue):
    """`queue.finish()`, which on rusticl 22.3 doesn't wait for what was flushed before."""
    import pyopencl as cl

    cl.enqueue_marker(queue).wait()


def interrupt():
    signal.raise_signal(signal.SIGINT)


def interrupted_at_random(work, times, longest=5e-4):
    """Repeat `work` until a timer's Ctrl-C ends it, and yield. Call it in a process of its own."""
    rng = random.Random(0)
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    sys.unraisablehook = lambda failure: None  # A finaliser swallows it, so the timer repeats.
    for _ in range(times):
        try:
            try:
                signal.setitimer(signal.ITIMER_REAL, rng.uniform(1e-5, longest), 0.5)
                while True:
                    work()
            finally:
                signal.setitimer(signal.ITIMER_REAL, 0)
        except KeyboardInterrupt:
            pass
        yield


def soon(action):
    """Run `action` on another thread, after the caller has had time to start waiting."""
    threading.Timer(0.05, action).start()


def flagged_mappings():
    """The addresses of each mapping of this process, and its flags in smaps."""
    pattern = r"(?ms)^([0-9a-f]+)-([0-9a-f]+) .*?^VmFlags:(.*?)$"
    found = re.findall(pattern, Path("/proc/self/smaps").read_text())
    return [(range(int(start, 16), int(stop, 16)), flags.split()) for start, stop, flags in found]


def mapping_flags(address):
    return next(flags for addresses, flags in flagged_mappings() if address in addresses)


def eventually(condition, seconds=10):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.001)


def run_python(source, timeout=120, noise=""):
    """Run a program that would take pytest down if it failed. It must end well and quietly."""
    prelude = "import gc, os, numpy as np, allocator_core as ac\nfrom support import *\n"
    path = os.pathsep.join(filter(None, [str(Path(__file__).parent), os.environ.get("PYTHONPATH")]))
    ignored = "-Wignore::DeprecationWarning", "-Wignore:The global interpreter lock:RuntimeWarning"
    python = sys.executable, *ignored, "-c"
    result = run(*python, prelude + textwrap.dedent(source), timeout=timeout, PYTHONPATH=path)
    assert (result.returncode, re.sub(noise, "", result.stderr)) == (0, ""), result.stderr
    return result.stdout


def open_descriptors():
    return len(os.listdir("/proc/self/fd"))


def placed(count, past_page=0):
    """Zeroed 32-bit words that start `past_page` bytes after a page boundary."""
    return np.frombuffer(mmap.mmap(-1, past_page + 4 * count), np.uint32, count, past_page)


@contextlib.contextmanager
def sealed_memfd(words, seals=0):
    """A descriptor that holds `words` and can't shrink."""
    descriptor = memfd.empty_memfd()
    try:
        os.write(descriptor, np.asarray(words, np.uint32).tobytes())
        fcntl.fcntl(descriptor, memfd.F_ADD_SEALS, memfd.SEAL_SHRINK | seals)
        yield descriptor
    finally:
        os.close(descriptor)


def words_of(descriptor):
    return np.frombuffer(os.pread(descriptor, os.fstat(descriptor).st_size, 0), np.uint32)
