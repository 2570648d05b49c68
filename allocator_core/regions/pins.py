# cython: language_level=3, annotation_typing=False, infer_types=True, binding=False
# cython: auto_pickle=False
"""The arrays that the host gets, and what they hold: a pin, its lease and private pages."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, Any

import cython
from cython.cimports.cpython.buffer import PyBuffer_FillInfo
from cython.cimports.cpython.exc import PyErr_Occurred
from cython.cimports.cpython.ref import Py_DECREF, Py_INCREF
from cython.cimports.cpython.weakref import PyWeakref_NewRef
from cython.cimports.posix.resource import RUSAGE_SELF, getrusage, rusage

from allocator_core.contract import MemorySource
from allocator_core.errors import MappingError, OutOfMemoryError
from allocator_core.regions.dlpack import ReadOnlyArray
from allocator_core.regions.written_pages import drop_written_pages, kernel_shows_writes
from allocator_core.system import host
from allocator_core.system.interrupts import call_whole

if not cython.compiled:  # the .pxd imports these
    from collections.abc import Callable

    from numpy.typing import NDArray

    from allocator_core.access.allocation import Allocation
    from allocator_core.access.interface import access_of
    from allocator_core.regions.manager import HostClaim, MemoryManager
    from allocator_core.system.interrupts import call_from_finaliser
    from allocator_core.system.waiting import fork_count

    PyCapsule_New: Any = None
    capsule_pointer: Any = None
    array_on: Any = None
    make_read_only: Any = None

_HAS_ENDED = "this mapping has ended. Map the region again."
# Declared, so that it outlasts the wiping of the module.
_is_finalizing = cython.declare(object, sys.is_finalizing)


@cython.no_gc
@cython.cclass
class Lease:
    """Stands for memory that a region only borrows. Its subregions and arrays all refer to it."""

    if TYPE_CHECKING:
        extent: int  # if not 0, the allocation's descriptor holds so many bytes, then padding
        advice: str | None  # for whoever tries to write to it, if it is read-only
        is_recycled: bool  # its owner writes the memory again once the lease has ended
        at_end: Callable[[], object] | None  # called from its finaliser, with Ctrl-C put off
        inner: Lease | None  # the lease that this one adds to. Each hook goes on to that.
        holders: set[object] | None  # None for itself, and those that stand in for it: see `freeze`
        pages: PrivatePages | None  # while any of its arrays lies on them
        was_on_device: bool

    def check(self) -> None:
        """Raise if the memory is no longer there. Each map, view, launch and export asks."""
        if self.inner is not None:
            self.inner.check()

    def wait(self) -> None:
        """`free` calls this before it lets go."""
        if self.inner is not None:
            self.inner.wait()

    def after_free(self) -> Callable[[], object] | None:
        """`free` has let go. Return what to call once it has also left the lock, if anything."""
        return None if self.inner is None else self.inner.after_free()

    def before_export(self) -> None:
        """`fileno` calls this before it gives out the descriptor."""
        if self.inner is not None:
            self.inner.before_export()

    def keep_out_of_cache(self) -> None:
        """Have an import's descriptor closed once it is unused."""

    def close_descriptor(self) -> None:
        """Have a new import go on with its mappings alone."""

    def __dealloc__(self) -> None:
        if self.at_end is not None:
            self.inner = None
            if self.holders is not None:
                self.holders.discard(None)
            call_at_end(self.at_end)


def call_at_end(step: Callable[[], object]) -> None:
    if not _is_finalizing():
        call_whole(step)


@cython.no_gc
@cython.cclass
class PrivatePages:
    """A copy-on-write mapping of a memfd, for the arrays of one read-only lease at a time.

    Not every library heeds an array's read-only flag. Here a write harms nobody, and lasts until
    the last of those arrays has gone. Devices never get these pages, as pinning would copy them.
    """

    if TYPE_CHECKING:
        memory: Any
        shift: int  # from an address in the shared mapping to the same byte here
        pins: int
        faults: int  # the process's, when no page here was a private copy
        counts_faults: bool

    def refresh(self) -> int:
        """Show the file again. A page's first write is a fault, so no fault means no write."""
        if not self.counts_faults or self.faults != _page_faults():
            drop_written_pages(self.memory)
            self.faults = _page_faults()
        return 0

    def __dealloc__(self) -> None:
        if self.memory is not None:
            self.memory._release()  # `close` is Python code, which Ctrl-C could cut short.


def _page_faults() -> int:
    """Of all threads. A forked child counts from 0 again, so the forks are mixed in."""
    usage = cython.declare(rusage)
    getrusage(RUSAGE_SELF, cython.address(usage))
    return usage.ru_minflt + usage.ru_majflt + (fork_count() << 48)  # type: ignore[no-any-return]


def prepare_private_pages(allocation: Allocation) -> None:
    """Map them now, as the descriptor is about to be closed."""
    if not allocation.segment.spare_pages and (pages := _map_privately(allocation)) is not None:
        allocation.segment.spare_pages.append(pages)


def _map_privately(allocation: Allocation) -> PrivatePages | None:
    """None without a memfd. A dma-buf's exporter may refuse, or crash whoever writes."""
    memory = allocation.memory()
    is_descriptor = memory.source == MemorySource.DmaBuf and memory.host.dma_buf is None
    if not (is_descriptor and host.is_shared_memory(memory.handle)):
        return None
    pages = PrivatePages.__new__(PrivatePages)
    try:
        pages.counts_faults, pages.faults = kernel_shows_writes(), -1
        pages.memory = host.map_copy_on_write(memory.handle, memory.size - memory.host.lead)
    except OSError as error:
        raise OutOfMemoryError(f"cannot map read-only memory: {error}. Free regions.") from None
    pages.shift = pages.memory.address - memory.host.address - memory.host.lead
    return pages


@cython.no_gc
@cython.freelist(8)
@cython.cclass
class Pin:
    """Keeps an allocation in place. It is an array's base, so it offers no way to let go."""

    if TYPE_CHECKING:
        manager: MemoryManager
        allocation: Allocation
        start: int
        size: int
        address: int
        writable: bool
        claim: HostClaim | None  # a view's ends with the pin. Under a map's, so does writing.
        is_device_export: bool
        keep: object
        lease: Any  # as the region's
        pages: PrivatePages | None

    def show_privately(self) -> int:
        """Move onto its lease's private pages, where there can be any. Hold the lock."""
        with cython.critical_section(self.lease):
            pages = self.lease.pages
            if pages is not None:
                pages.pins += 1
        if pages is None:
            spare = self.allocation.segment.spare_pages
            pages = spare.pop() if spare else _map_privately(self.allocation)
            if pages is None:
                return 0
            try:
                pages.refresh()
            except BaseException:
                spare.append(pages)
                raise
            with cython.critical_section(self.lease):
                self.lease.pages, pages.pins = pages, 1
        self.pages = pages
        self.address += pages.shift
        return 0

    def _array(self, info: Any, is_writable: bool) -> NDArray[Any]:
        if self.allocation is None:
            raise BufferError("this Pin holds no memory")
        array: NDArray[Any] = array_on(self, self.address, self.size, info)
        if not (is_writable and (self.writable or self.pages is not None)):
            make_read_only(array)
        return array

    @cython.annotation_typing(True)  # type: ignore[untyped-decorator]
    def __getbuffer__(self, view: cython.pointer[cython.Py_buffer], flags: cython.int):  # type: ignore
        if self.allocation is None:
            raise BufferError("this Pin holds no memory")
        is_map = self.claim is not None and not self.claim.is_view
        writable = self.writable and not (is_map and not self.claim.is_open)  # type: ignore[union-attr]
        address = cython.cast(cython.p_void, self.address)
        PyBuffer_FillInfo(view, self, address, self.size, not writable, flags)

    def _without_view(self) -> Pin | None:
        """Another that keeps only the memory. None if an array can't work on that with no claim."""
        if self.allocation is None or not access_of(self.allocation).is_coherent:
            return None
        with self.manager.lock:
            pin = make_pin(self.manager, self.allocation, self.start, self.size, self.lease)
            pin.writable = False
            if self.pages is not None:
                pin.show_privately()
        return pin

    def _place_in(self, manager: MemoryManager) -> tuple[Allocation, int, bool] | None:
        """Its allocation, its start there and whether it is read-only, unless it is another's."""
        return (self.allocation, self.start, not self.writable) if self.manager is manager else None

    def _count_copy(self, size: int, cause: str) -> None:
        if self.allocation is not None:
            self.manager.copies.count(size, cause)

    def let_go(self) -> None:
        """For its finaliser, or for the only user of its array."""
        allocation, self.allocation = self.allocation, None  # type: ignore[assignment]
        if allocation is None:
            return
        if self.claim is not None and self.claim.is_view and self.claim.is_open:
            self.claim.abandon()
        pages, self.pages = self.pages, None
        if pages is not None:
            with cython.critical_section(self.lease):
                pages.pins -= 1
                is_last = not pages.pins
                if is_last and self.lease.pages is pages:
                    self.lease.pages = None
            spare = allocation.segment.spare_pages
            if is_last and not spare:
                spare.append(pages)
            pages = None
        allocation.unpin(self.is_device_export)
        self.lease = None

    def __dealloc__(self) -> None:
        self.let_go()


def make_pin(
    manager: MemoryManager, allocation: Allocation, start: int, size: int, lease: Lease | None
) -> Pin:
    pin = Pin.__new__(Pin)
    allocation.pin()
    pin.manager, pin.allocation, pin.lease = manager, allocation, lease
    pin.start, pin.size, pin.address = start, size, allocation.address + start
    pin.writable = True
    return pin


@cython.no_gc
@cython.freelist(8)
@cython.cclass
class Mapping:
    """What `map` returns. Take the ndarray with `with`, which also unmaps, or from `array`."""

    if TYPE_CHECKING:
        safety_net: object
        claim: HostClaim
        pin: Any
        info: Any
        taken: NDArray[Any] | None
        is_users: bool

    def __init__(self) -> None:
        raise TypeError("a Mapping comes from region.map() or tensor.map()")

    @property
    def array(self) -> NDArray[Any]:
        """The mapped memory. It turns read-only at unmap, and keeps its memory alive."""
        array = self._array()
        self.claim.is_in_bare_use = True
        return array

    def _array(self) -> NDArray[Any]:
        # Another thread or a finaliser may end the mapping, or take the array, at any call.
        with cython.critical_section(self.claim):
            pin, array = self.pin, self.taken
        if pin is None or not self.claim.is_open:
            raise MappingError(_HAS_ENDED)
        if array is not None:
            return array
        if not self.claim.is_ready:
            self.claim.wait()
        array = pin._array(self.info, pin.writable)
        # On private pages a write is harmless, and only JAX minds that the array is read-only.
        if self.is_users and not pin.writable and (pin.pages is None or "jax" in sys.modules):
            array = array.view(ReadOnlyArray)
        reference = PyWeakref_NewRef(array, None) if self.claim.writes else None
        with cython.critical_section(self.claim):
            if self.taken is None and self.pin is not None:
                self.claim.array = reference
                self.taken = array
                if not self.claim.writes or not self.claim.is_open:
                    pin.writable = False
                    make_read_only(array)
            array = self.taken
        if array is None:
            raise MappingError(_HAS_ENDED)
        return array

    def __enter__(self) -> NDArray[Any]:
        try:
            return self._array()
        except BaseException:
            self.__exit__(None, None, None)
            raise

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        if self.claim is not None:
            self.claim.end()
        with cython.critical_section(self.claim):
            _array, self.taken = self.taken, None  # Both are dropped after the section.
            _pin, self.pin = self.pin, None


def safety_net(claim: HostClaim) -> object:
    """For its `Mapping` to hold. Ctrl-C can come between `map` and the `with` that would end it.

    So a claim ends if an exception drops its mapping. Only a capsule's destructor can see that.
    """
    capsule = PyCapsule_New(cython.cast(cython.p_void, claim), cython.NULL, _end_if_unwinding)
    Py_INCREF(claim)
    return capsule


def _end_if_unwinding(capsule: Any) -> None:
    claim = cython.cast(HostClaim, capsule_pointer(capsule, cython.NULL))
    Py_DECREF(claim)
    if claim.is_open and not claim.is_in_bare_use and PyErr_Occurred():
        call_from_finaliser(cython.cast(object, claim).end)
