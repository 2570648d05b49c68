"""What an allocator must do. A rule returns if it holds, and raises if it doesn't."""

import contextlib
import functools
import gc
import os
import random
import resource
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from allocator_core import registry
from allocator_core.backends.base import Backend
from allocator_core.contract import MemorySource
from allocator_core.errors import BackendUnavailableError, OutOfMemoryError, format_bytes
from allocator_core.pool.upstream import DESCRIPTOR_SOURCES
from allocator_core.regions.storage import Memory
from allocator_core.system.host import PAGE
from allocator_core.testing.subject import (
    Subject,
    Violation,
    holds_pattern,
    pattern,
    write_pattern,
)

_MIB = 1 << 20
_ODD_SIZES = (1, 3, 63, 65, 1000, PAGE - 1, PAGE + 1, 65_537)
_LARGE_SIZES = (_MIB + 1, 5 * _MIB + 3, 48 * _MIB + 5)
_THREADS = 4
_INVERT = {
    "host": "def invert(size, words): words[:] = ~words",
    "opencl": "kernel void invert(global uint *words) { words[get_global_id(0)] ^= ~0u; }",
    "gles": """#version 310 es
        layout(local_size_x = 1) in;
        layout(std430, binding = 0) buffer Words { uint words[]; };
        void invert() { words[gl_GlobalInvocationID.x] ^= ~0u; }""",
}


def alignment(subject: Subject) -> None:
    with subject.open() as backend:
        for boundary in (1 << power for power in range(PAGE.bit_length())):
            # Several at once, as one may be aligned by luck. `acquire` checks each.
            with contextlib.ExitStack() as held:
                for size in (1, 100, 100, 5000, 200_000):
                    memory = backend._pool.upstream.acquire(size, boundary)
                    held.callback(memory.release)
        backend.allocator.free(backend.allocator.allocate(100, 0))


def sizes(subject: Subject) -> None:
    with subject.open() as backend:
        for size in _ODD_SIZES:
            _round_trip(backend, size)
        # An allocator may be small, so long as it says so.
        with contextlib.suppress(OutOfMemoryError):
            for size in _LARGE_SIZES:
                _round_trip(backend, size)


def _round_trip(backend: Backend, size: int) -> None:
    region = backend.allocate(size)
    write_pattern(backend, region, size)
    if not holds_pattern(region, size):
        raise Violation(f"a block of {size} bytes didn't keep what was written to it")
    region.free()


def overlap(subject: Subject) -> None:
    with subject.open() as backend:
        _churn(backend, range(200), 24)


def _churn(backend: Backend, seeds: range, most_live: int) -> None:
    """Allocate and free in a shuffled order. Each block must keep its own pattern to the end."""
    choices = random.Random(seeds.start)
    live: dict[int, Any] = {}

    def retire(seed: int) -> None:
        region = live.pop(seed)
        if not holds_pattern(region, seed):
            raise Violation(
                f"a live block of {region.size} bytes changed as others were allocated, written "
                "or freed: blocks overlap, or are shorter than was asked"
            )
        region.free()

    for seed in seeds:
        live[seed] = backend.allocate(choices.choice(_ODD_SIZES))
        write_pattern(backend, live[seed], seed)
        if len(live) > most_live:
            retire(choices.choice(list(live)))
    for seed in list(live):
        retire(seed)


def exhaustion(subject: Subject) -> None:
    with subject.open() as backend:
        _round_trip(backend, PAGE)
        held: list[Memory] = []
        try:
            with _scarcity(backend) as size:
                for _ in range(16):
                    held.append(backend._pool.upstream.acquire(size, 64))
        except Exception as error:
            if not backend.is_exhaustion(error):
                raise Violation(
                    "running out must raise MemoryError, ENOMEM, ENOSPC, EMFILE or an OpenCL "
                    f"allocation failure, and gave {type(error).__name__}: {error}"
                ) from error
        for memory in held:
            memory.release()
        _round_trip(backend, PAGE)


@contextlib.contextmanager
def _scarcity(backend: Backend) -> Iterator[int]:
    """Yield a size that soon runs out. Limits do that: a huge size could wake the OOM killer."""
    source = backend._pool.source
    if source == MemorySource.Gralloc and backend.largest_allocation:
        yield backend.largest_allocation * 1024
        return
    if source in DESCRIPTOR_SOURCES:
        kind, limit, size = resource.RLIMIT_NOFILE, _open_descriptors() + 4, PAGE
    else:
        kind, limit, size = resource.RLIMIT_AS, _footprint()[0] + 64 * _MIB, 48 * _MIB
    before = resource.getrlimit(kind)
    resource.setrlimit(kind, (limit, before[1]))
    try:
        yield size
    finally:
        resource.setrlimit(kind, before)


def memory_leaks(subject: Subject) -> None:
    with subject.open() as backend:
        for size, rounds in ((_MIB // 2, 64), (PAGE * 4, 512)):
            # The first pass lets the allocator fill any cache of its own.
            _cycle(backend, size, rounds // 4)
            before = _footprint()
            _cycle(backend, size, rounds)
            # An arena's pages come in as it is walked, and a reservation takes only addresses.
            kept = min(after - start for start, after in zip(before, _footprint(), strict=True))
            if kept > size * rounds // 2:
                raise Violation(
                    f"{format_bytes(kept)} stayed in use after {rounds} blocks of "
                    f"{format_bytes(size)} were allocated and freed, one at a time"
                )


def descriptor_leaks(subject: Subject) -> None:
    with subject.open() as backend:
        for size in (100, _MIB // 2):
            _cycle(backend, size, 16)
            before = _open_descriptors()
            _cycle(backend, size, 32)
            if (kept := _open_descriptors() - before) > 0:
                raise Violation(
                    f"{kept} descriptors stayed open after 32 blocks were allocated and freed"
                )


def _cycle(backend: Backend, size: int, rounds: int) -> None:
    for seed in range(rounds):
        region = backend.allocate(size)
        write_pattern(backend, region, seed)
        region.free()
    backend.trim()
    gc.collect()


def _footprint() -> list[int]:
    """The bytes that this process has mapped, and those that are resident."""
    return [int(pages) * PAGE for pages in Path("/proc/self/statm").read_text().split()[:2]]


def _open_descriptors() -> int:
    return len(os.listdir("/proc/self/fd"))


def threads(subject: Subject) -> None:
    """Calls are serialised, but come from any thread, and `free` from another than `allocate`."""
    with subject.open() as backend, ThreadPoolExecutor(_THREADS) as workers:
        workers.submit(backend.allocate(100).free).result()
        workers.submit(backend.allocate, 100).result().free()
        seeds = [range(start * 50, (start + 1) * 50) for start in range(_THREADS)]
        list(workers.map(lambda mine: _churn(backend, mine, 6), seeds))


def kernel(backend_name: str, subject: Subject) -> None:
    with subject.open(backend_name) as backend:
        if backend.name not in _INVERT:
            raise BackendUnavailableError("the suite has no kernel in this backend's language")
        invert = backend.kernel(_INVERT[backend.name], "invert")
        for words in (1, 10_001):
            region = backend.allocate(words * 4)
            with region.map("discard") as array:
                array[:] = pattern(region.size, words)
            invert(words, region)
            with region.map("r") as array:
                if not np.array_equal(array, ~pattern(region.size, words)):
                    raise Violation(f"a kernel gave a wrong result on {region.size} bytes")


def rules_for(subject: Subject) -> dict[str, Callable[[Subject], None]]:
    plain = alignment, sizes, overlap, exhaustion, memory_leaks, descriptor_leaks, threads
    backends = {each.name for each in registry.list_plugins() if each.kind == "backend"}
    if subject.needs_opencl:
        backends = {"opencl"}
    return {
        **{rule.__name__: rule for rule in plain},
        **{f"kernel_on_{name}": functools.partial(kernel, name) for name in sorted(backends)},
    }
