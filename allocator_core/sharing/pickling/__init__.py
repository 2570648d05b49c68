"""What `pickle`, `copy` and `multiprocessing` make of a tensor or a region.

A new process inherits descriptors, and a pool's worker collects them from the pool's owner. A
queue's item must outlive its sender and may never be read, so it goes by value. Where descriptor
memory has to be copied for another process, the copy is read-only, so that no write is lost.
"""

import operator
import pickle
import weakref
from typing import Any, SupportsIndex

import numpy as np

from allocator_core.backends.base import Backend
from allocator_core.backends.host import HostBackend
from allocator_core.contract import MemorySource
from allocator_core.errors import AllocatorError, SharingError
from allocator_core.regions.lending import mark_as_snapshot
from allocator_core.regions.region import MemoryRegion
from allocator_core.sharing.backends import pool_of
from allocator_core.sharing.payload import Item, Payload, as_item, import_arrival
from allocator_core.sharing.pickling import multiprocessing_internals, task_descriptors
from allocator_core.system import lifecycle
from allocator_core.system.interrupts import Finaliser, WhenDropped
from allocator_core.tensors.info import TensorInfo

_MOST_CACHED_BYTES = 32 << 20  # Nobody can call `trim` on the backend below.
_ADVICE_ON_A_SNAPSHOT = (
    "multiprocessing had to copy it, so its sender would never see a write. Share it with "
    "ac.send, or whole as the argument of a process or a pool's task. "
    "Or map it 'r', or write to copy.copy() of it."
)
# The backend that unpickled tensors share. It ends with the last of them.
_home: weakref.WeakValueDictionary[int, Backend] = weakref.WeakValueDictionary()


def reduce(item: Item, protocol: SupportsIndex) -> tuple[Any, ...]:
    payload = Payload(item)
    starting, pickler = (
        multiprocessing_internals.starting_process(),
        multiprocessing_internals.pickler_frame(),
    )
    task = multiprocessing_internals.pending_task(pickler) if pickler else None
    if (starting or task is not None) and (descriptor := payload.descriptor()) is not None:
        if starting:
            return adopt, (
                multiprocessing_internals.hand_down(starting, descriptor),
                payload.size,
                payload.info,
            )
        ticket = task_descriptors.deposit(descriptor, payload.holder, task)
        return collect, (ticket, payload.size, payload.info)
    seems_shared = payload.region.source == MemorySource.DmaBuf or payload.region.read_only
    is_snapshot = seems_shared and pickler and not multiprocessing_internals.is_result(pickler)
    with payload.contents("to pickle it") as contents:
        stored = contents.tobytes()
    value = stored if operator.index(protocol) < 5 else pickle.PickleBuffer(stored)
    return restore_snapshot if is_snapshot else restore, (value, payload.info)


def duplicate(item: Item) -> Item:
    """A copy on the same backend."""
    payload = Payload(item)
    with payload.contents("to duplicate it") as contents:
        return as_item(_filled(payload.region._live_backend(), contents), payload.info)


def restore(stored: Any, info: TensorInfo | None) -> Item:
    """Stored pickles name this function."""
    return as_item(_filled(_home_backend(), np.frombuffer(stored, np.uint8)), info)


def restore_snapshot(stored: Any, info: TensorInfo | None) -> Item:
    region = _filled(_home_backend(), np.frombuffer(stored, np.uint8))
    mark_as_snapshot(region, _ADVICE_ON_A_SNAPSHOT)
    return as_item(region, info)


def collect(
    ticket: task_descriptors.Ticket, size: int, info: TensorInfo | None
) -> "Item | _Undelivered":
    try:
        with task_descriptors.collect(ticket) as descriptor:
            return as_item(import_arrival(_home_backend(), descriptor, size), info)
    except (AllocatorError, OSError) as error:
        return _Undelivered(f"this task's argument didn't reach the worker: {error}")


class _Undelivered:
    """Fails the task that uses it. An error in unpickling would end the worker, and hang a Pool."""

    def __init__(self, reason: str) -> None:
        self._reason = reason

    def __getattr__(self, name: str) -> Any:
        raise SharingError(self._reason)

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        raise SharingError(self._reason)

    def __repr__(self) -> str:
        return f"<{self._reason}>"


def adopt(
    inherited: multiprocessing_internals.Inherited, size: int, info: TensorInfo | None
) -> Item:
    return as_item(import_arrival(_home_backend(), inherited.descriptor, size), info)


def _filled(backend: Backend, contents: Any) -> MemoryRegion:
    region = backend.allocate(len(contents))
    with region.map("discard") as target:
        target[:] = contents
    return region


class _Home(HostBackend):
    def __init__(self) -> None:
        super().__init__("aligned_malloc", cache_limit=_MOST_CACHED_BYTES)
        WhenDropped(self, _close, pool_of(self))

    @Finaliser
    def __del__(self) -> None:
        """It mustn't close here, where another thread can still find it in `_home`."""


def _close(pool: Any) -> None:
    pool.close()
    pool.release_unpinned(from_finaliser=True)


def _home_backend() -> Backend:
    backend = _home.get(lifecycle.fork_count())
    if backend is None:
        backend = _home[lifecycle.fork_count()] = _Home()
    return backend
