"""Each block is aligned, keeps what is written to it, and is nobody else's."""

import contextlib
import random
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

from allocator_core.backends.base import Backend
from allocator_core.errors import AllocatorError, OutOfMemoryError
from allocator_core.regions.region import MemoryRegion
from allocator_core.system.host import PAGE
from allocator_core.testing.caller import Caller, calling
from allocator_core.testing.patterns import INVERT, expect, pattern, write
from allocator_core.testing.sources import MIB
from allocator_core.testing.subject import Subject
from allocator_core.testing.verdict import Inapplicable

_ODD_SIZES = (1, 3, 63, 65, 1000, PAGE - 1, PAGE + 1, 65_537)
_LARGE_SIZES = (MIB + 1, 5 * MIB + 3, 48 * MIB + 5)
_THREADS = 4


def start(subject: Subject) -> None:
    """Not a rule: whether it can give one block. If it can't, every rule would say the same."""
    with subject.open() as backend:
        backend.allocate(1).free()


def alignment(subject: Subject) -> None:
    with calling(subject) as caller:
        for boundary in (0, *(1 << power for power in range(PAGE.bit_length()))):
            # Several at once, as one may be aligned by luck.
            for size in (1, 100, 100, 5000, 200_000):
                caller.require(size, boundary)
            caller.free_all()


def sizes(subject: Subject) -> None:
    with _readable(subject) as backend:
        for size in _ODD_SIZES + _LARGE_SIZES:
            try:
                region = _written(backend, size, size)
            except OutOfMemoryError:
                if size in _ODD_SIZES:
                    raise
                return  # An allocator may be small, so long as it says so.
            _expect_pattern(region, size, "a block didn't keep what was written to it")
            region.free()


def overlap(subject: Subject) -> None:
    with _readable(subject) as backend:
        _churn(backend, range(200), 24)


def instances(subject: Subject) -> None:
    """A program may open the allocator twice, and each backend builds its own."""
    with subject.open() as first:
        try:
            second = subject.open()
        except AllocatorError as error:
            raise Inapplicable(f"a second instance refuses to start: {error}") from None
        with second:
            callers = Caller(first), Caller(second)
            for size in _ODD_SIZES:
                for one, other in (callers, callers[::-1]):
                    other.refuse_overlap(one.require(size), "two instances gave the same memory")
            for caller in callers:
                caller.free_all()
    # Different addresses or descriptors may still lead to the same pages.
    with _readable(subject) as first, _readable(subject) as second:
        pairs = [(backend, size) for size in _ODD_SIZES for backend in (first, second)]
        regions = [_written(*pair, seed) for seed, pair in enumerate(pairs)]
        for seed, region in enumerate(regions):
            _expect_pattern(region, seed, "with two instances, writing one block changed another")


def threads(subject: Subject) -> None:
    """Calls are serialised, but come from any thread, and `free` from another than `allocate`."""
    with _readable(subject) as backend, ThreadPoolExecutor(_THREADS) as workers:
        workers.submit(backend.allocate(100).free).result()
        workers.submit(backend.allocate, 100).result().free()
        seeds = [range(start * 50, (start + 1) * 50) for start in range(_THREADS)]
        list(workers.map(lambda mine: _churn(backend, mine, 6), seeds))


def pooled(subject: Subject) -> None:
    """As programs use it: behind a pool that cuts up its handles, purges them and returns them."""
    with _readable(subject, pool=True) as backend:
        kept = _written(backend, 1000, 0)
        for first in (1, 101):
            _churn(backend, range(first, first + 100), 12)
            backend.trim()
        _expect_pattern(kept, 0, "a live block changed as the pool gave other memory back")


def kernel(subject: Subject, backend_name: str) -> None:
    with _readable(subject, backend_name) as backend:
        if backend.name not in INVERT:
            raise Inapplicable("the suite has no kernel in this backend's language")
        invert = backend.kernel(INVERT[backend.name], "invert")
        for words in (1, 10_001):
            region = backend.allocate(words * 4)
            written = write(region, words)
            invert(words, region)
            expect(region, ~written, "a kernel gave a wrong result")


def _churn(backend: Backend, seeds: Sequence[int], most_live: int) -> None:
    """Allocate and free in a shuffled order. Each block must keep its own pattern to the end."""
    choices = random.Random(seeds[0])
    live: dict[int, MemoryRegion] = {}

    def retire(seed: int) -> None:
        region = live.pop(seed)
        fault = f"a live block of {region.size} bytes changed as others came and went"
        _expect_pattern(region, seed, f"{fault}. Blocks overlap, or are shorter than was asked")
        region.free()

    for seed in seeds:
        live[seed] = _written(backend, choices.choice(_ODD_SIZES), seed)
        if len(live) > most_live:
            retire(choices.choice(list(live)))
    for seed in list(live):
        retire(seed)


@contextlib.contextmanager
def _readable(subject: Subject, name: str | None = None, pool: bool = False) -> Iterator[Backend]:
    with subject.open(name, pool) as backend:
        if backend.protected_mode:
            raise Inapplicable("the host can't read protected memory")
        yield backend


def _written(backend: Backend, size: int, seed: int) -> MemoryRegion:
    region = backend.allocate(size)
    write(region, seed)
    if not region.zero_copy:
        # Otherwise the bytes would stay in our staging memory, and never meet the plugin's.
        backend.submit(lambda views: None, [region], [True])
        backend.finish()
    return region


def _expect_pattern(region: MemoryRegion, seed: int, fault: str) -> None:
    expect(region, pattern(region.size, seed), fault)
