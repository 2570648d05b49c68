"""What a backend must do, seen through the names that its users have."""

import dataclasses
import functools
import gc
import mmap
import weakref
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from allocator_core import registry
from allocator_core.backends.base import Backend
from allocator_core.contract import Handle, ICustomAllocator, MemorySource
from allocator_core.discovery import Factory
from allocator_core.errors import BackendUnavailableError, MemoryImportError, OutOfMemoryError
from allocator_core.regions.region import MemoryRegion
from allocator_core.system.host import PAGE
from allocator_core.tensors.info import TensorInfo
from allocator_core.tensors.tensor import Tensor
from allocator_core.testing.patterns import INVERT, Bytes, expect, pattern, write
from allocator_core.testing.rules import Rule
from allocator_core.testing.subject import factory_of
from allocator_core.testing.verdict import Inapplicable, Violation

_SAMPLES = {
    MemorySource.Malloc: "aligned_malloc",
    MemorySource.DmaBuf: "memfd",
    MemorySource.Gralloc: "cl_mem",
}


@dataclasses.dataclass(frozen=True)
class BackendSubject:
    backend: str | Factory
    options: Mapping[str, object]
    invert: Callable[[Any, Tensor], object] | None = None

    def open(self, allocator: str | ICustomAllocator | None = None, **options: object) -> Backend:
        with registry.ignoring_environment():
            backend = factory_of("backend", self.backend)(allocator, **{**self.options, **options})
        if not isinstance(backend, Backend):
            raise Violation(f"the factory returned {backend!r}, not a Backend")
        return backend

    def has_kernel(self, backend: Backend) -> bool:
        return self.invert is not None or backend.name in INVERT

    def run(self, backend: Backend, region: MemoryRegion, before: Bytes) -> Bytes:
        """Start a command on a region that holds `before`. Return what it must leave there."""
        words = region.size // 4
        if self.invert is not None:
            self.invert(backend, Tensor(TensorInfo((words,), np.uint32), region))
        elif backend.name in INVERT:
            backend.kernel(INVERT[backend.name], "invert")(words, region)
        else:
            # With no kernel, the bytes can still make the journey to the device and back.
            backend.submit(lambda views: None, [region], [True])
            return before
        return ~before


class _Counted(ICustomAllocator):
    """Counts the handles that are out."""

    def __init__(self, name: str) -> None:
        self._inner = registry.load_allocator(name)
        self.live = 0

    def allocate(self, size: int, alignment: int) -> Handle:
        handle = self._inner.allocate(size, alignment)
        self.live += 1
        return handle

    def free(self, handle: Handle) -> None:
        self.live -= 1
        self._inner.free(handle)

    def GetMemorySourceType(self) -> MemorySource:
        return self._inner.GetMemorySourceType()


def declarations(subject: BackendSubject) -> None:
    with subject.open() as backend:
        if not isinstance(name := getattr(backend, "name", None), str) or not name:
            raise Violation(f"name must be a string, and is {name!r}")
        for attribute, most in (("alignment", PAGE), ("view_alignment", backend.alignment)):
            value = getattr(backend, attribute)
            if not 0 < value <= most or value & (value - 1):
                raise Violation(f"{attribute} must be a power of two up to {most}, not {value}")


def options(subject: BackendSubject) -> None:
    """Those of every backend must reach `Backend.__init__`."""
    with subject.open(limit=1 << 20, cache_limit=0) as backend:
        try:
            backend.allocate(2 << 20)
        except OutOfMemoryError:
            pass
        else:
            raise Violation("limit= has no effect: pass the options on to Backend.__init__")
    for option in ({"pool": False}, {"debug": True}):
        with subject.open(None, **option) as backend:
            _round_trip(subject, backend, backend.allocate(1000))


def sources(subject: BackendSubject) -> None:
    with subject.open() as backend:
        declared = backend.sources
    for allocator in (None, *(name for source, name in _SAMPLES.items() if source in declared)):
        try:
            backend = subject.open(allocator)
        except BackendUnavailableError as error:
            raise Violation(
                f"it declares {declared.name}, and refuses {allocator}: {error}"
            ) from None
        with backend:
            for size in (4, 1000, PAGE + 4, 200_004):
                _round_trip(subject, backend, backend.allocate(size))


def neighbours(subject: BackendSubject) -> None:
    """The pool cuts regions from one storage, so each operation must keep to its range."""
    with subject.open() as backend:
        regions = [backend.allocate(4 * words) for words in (1, 300, 17, 5000, 300, 64) * 2]
        contents = [write(region, seed) for seed, region in enumerate(regions)]
        for turn in (0, 1):
            for index in range(turn, len(regions), 2):
                contents[index] = subject.run(backend, regions[index], contents[index])
            # The others change on the host meanwhile.
            for index in range(1 - turn, len(regions), 2):
                contents[index] = write(regions[index], 100 + index)
            for region, expected in zip(regions, contents, strict=True):
                expect(region, expected, "a region beside others")


def subregions(subject: BackendSubject) -> None:
    with subject.open() as backend:
        whole = backend.allocate(4 * PAGE)
        expected = write(whole, 0).copy()
        for offset in (backend.view_alignment * 4, 0, PAGE + 4):
            part = slice(offset, offset + 400)
            expected[part] = subject.run(backend, whole.subregion(offset, 400), expected[part])
            expect(whole, expected, f"the parent of a subregion at offset {offset}")


def transfers(subject: BackendSubject) -> None:
    """`zero_copy` is true or the copies are made, and made in both directions."""
    with subject.open() as backend:
        region = backend.allocate(10_000)
        with region.map("discard") as array:
            array[:] = written = pattern(region.size, 0)
            host_side = array[:]
        expected = subject.run(backend, region, written)
        backend.finish()
        if not region.zero_copy and not subject.has_kernel(backend):
            host_side[:] = 0  # Otherwise a download that does nothing would pass.
        expect(region, expected, "a region")
        copied = backend.stats().copied_bytes
        if region.zero_copy != (copied == 0):
            raise Violation(f"zero_copy is {region.zero_copy}, and {copied} bytes were copied")


def ordering(subject: BackendSubject) -> None:
    """`map` waits for every command, and a freed region's commands don't reach the next owner."""
    with subject.open() as backend:
        if not subject.has_kernel(backend):
            raise Inapplicable("it takes a kernel: define `invert`")
        for seed in range(0, 12, 2):
            region = backend.allocate(100_000)
            expected = write(region, seed)
            for _ in range(5):
                expected = subject.run(backend, region, expected)
            expect(region, expected, "a region after five commands")
            for _ in range(3):
                subject.run(backend, region, expected)
            region.free()
            region = backend.allocate(100_000)
            expected = write(region, seed + 1)
            backend.finish()
            expect(region, expected, "a region that took the place of a busy one")


def imports(subject: BackendSubject) -> None:
    """A caller's memory ends up with the result, in place or staged, unless it is refused."""
    with subject.open() as backend:
        refusals = []
        for offset in (0, 4):
            array = np.frombuffer(mmap.mmap(-1, 2 * PAGE), np.uint8, 1000, offset)
            array[:] = written = pattern(array.size, offset)
            try:
                region = backend.import_memory(array)
            except MemoryImportError as error:
                refusals.append(error)
                continue
            expected = subject.run(backend, region, written)
            region.free()
            if not np.array_equal(array, expected):
                raise Violation(f"an array imported {offset} bytes into a page has a wrong result")
        if len(refusals) == 2:
            raise Inapplicable(str(refusals[0]))


def lifetimes(subject: BackendSubject) -> None:
    """Each handle goes back once, after `close` or the last reference, and after the last view."""
    with subject.open() as backend:
        plain = [name for source, name in _SAMPLES.items() if source in backend.sources]
    if not plain or plain[0] == "cl_mem":
        raise Inapplicable("it takes neither Malloc nor DmaBuf memory")
    allocator = _Counted(plain[0])
    with subject.open(allocator) as backend:
        region = backend.allocate(100_000)
        expected = subject.run(backend, region, write(region, 0))
        with region.map("r") as array:
            pass
    if not allocator.live or not np.array_equal(array, expected):
        raise Violation("a mapped array lost its memory at close")
    del array, region
    gc.collect()
    if allocator.live:
        raise Violation(f"{allocator.live} handles were never freed after close")

    backend = subject.open(allocator)
    _round_trip(subject, backend, backend.allocate(1000))
    dropped = weakref.ref(backend)
    del backend
    gc.collect()
    if dropped() is not None:
        raise Violation("a dropped backend stays alive: a storage or a timeline refers to it")
    if allocator.live:
        raise Violation(f"{allocator.live} handles were never freed after the backend was dropped")


def threads(subject: BackendSubject) -> None:
    with subject.open() as backend, ThreadPoolExecutor(4) as workers:

        def work(seed: int) -> None:
            _round_trip(subject, backend, backend.allocate(4 + 400 * seed), seed)

        list(workers.map(work, range(40)))


def _round_trip(
    subject: BackendSubject, backend: Backend, region: MemoryRegion, seed: int = 0
) -> None:
    expected = subject.run(backend, region, write(region, seed))
    expect(region, expected, f"a region of {backend.allocator_name}")


_ALL = (
    declarations,
    options,
    sources,
    neighbours,
    subregions,
    transfers,
    ordering,
    imports,
    lifetimes,
    threads,
)


def rules_for(subject: BackendSubject) -> dict[str, Rule]:
    return {rule.__name__: functools.partial(rule, subject) for rule in _ALL}
