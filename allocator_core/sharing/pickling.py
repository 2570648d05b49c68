"""What `pickle`, `copy` and `multiprocessing` make of a tensor or a region.

A new process inherits descriptors, and a pool's worker collects them from the pool's owner. A
queue's item must outlive its sender and may never be read, so it goes by value. Where descriptor
memory has to be copied for another process, the copy is read-only, so that no write is lost.
"""

import operator
import os
import pickle
import weakref
from typing import Any, SupportsIndex

import numpy as np

from allocator_core.backends.base import Backend
from allocator_core.backends.opening import open_backend
from allocator_core.contract import MemorySource
from allocator_core.errors import AllocatorError, SharingError
from allocator_core.regions.region import MemoryRegion
from allocator_core.sharing import lockers, routes
from allocator_core.sharing.parcel import Item, Parcel, as_item, import_arrival
from allocator_core.sharing.regions import backend_of, keep_alive, mark_as_snapshot
from allocator_core.tensors.info import TensorInfo

_MOST_CACHED_BYTES = 32 << 20  # Nobody can call `trim` on the backend below.
# The backend that unpickled tensors share. It ends with the last of them.
_home: weakref.WeakValueDictionary[int, Backend] = weakref.WeakValueDictionary()
_handed_down: weakref.WeakKeyDictionary[Any, dict[int, Any]] = weakref.WeakKeyDictionary()


def reduce(item: Item, protocol: SupportsIndex) -> tuple[Any, ...]:
    parcel = Parcel(item)
    starting, pickler = routes.starting_process(), routes.pickler_frame()
    task = routes.pending_task(pickler) if pickler else None
    if (starting or task is not None) and (descriptor := parcel.descriptor()) is not None:
        if starting:
            return adopt, (_hand_down(starting, descriptor), parcel.size, parcel.info)
        ticket = lockers.deposit(descriptor, keep_alive(parcel.region), task)
        return collect, (ticket, parcel.size, parcel.info)
    seems_shared = parcel.region.source == MemorySource.DmaBuf or parcel.region.read_only
    is_snapshot = seems_shared and pickler and not routes.is_result(pickler)
    with parcel.contents("to pickle it") as contents:
        stored = contents.tobytes()
    payload = stored if operator.index(protocol) < 5 else pickle.PickleBuffer(stored)
    return restore_snapshot if is_snapshot else restore, (payload, parcel.info)


def duplicate(item: Item) -> Item:
    """A copy on the same backend."""
    parcel = Parcel(item)
    with parcel.contents("to duplicate it") as contents:
        return as_item(_filled(backend_of(parcel.region), contents), parcel.info)


def restore(stored: Any, info: TensorInfo | None) -> Item:
    """Stored pickles name this function."""
    return as_item(_filled(_home_backend(), np.frombuffer(stored, np.uint8)), info)


def restore_snapshot(stored: Any, info: TensorInfo | None) -> Item:
    region = _filled(_home_backend(), np.frombuffer(stored, np.uint8))
    mark_as_snapshot(region)
    return as_item(region, info)


def collect(ticket: lockers.Ticket, size: int, info: TensorInfo | None) -> "Item | _Undelivered":
    try:
        with lockers.collect(ticket) as descriptor:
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


def adopt(inherited: "_Inherited", size: int, info: TensorInfo | None) -> Item:
    return as_item(import_arrival(_home_backend(), inherited.descriptor, size), info)


class _Inherited:
    """A descriptor that the child has while it unpickles its arguments."""

    def __init__(self, token: Any) -> None:
        self._token = token

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.descriptor: int = state["_token"].detach()
        weakref.finalize(self, os.close, self.descriptor)


def _hand_down(starting: Any, descriptor: int) -> Any:
    """One object for each descriptor: `spawn` fails on a repeat, and pickle remembers objects."""
    handed = _handed_down.setdefault(starting, {})
    if descriptor not in handed:
        handed[descriptor] = _Inherited(starting.DupFd(starting.duplicate_for_child(descriptor)))
    return handed[descriptor]


def _filled(backend: Backend, contents: Any) -> MemoryRegion:
    region = backend.allocate(len(contents))
    with region.map("discard") as target:
        target[:] = contents
    return region


def _home_backend() -> Backend:
    backend = _home.get(os.getpid())
    if backend is None:
        backend = _home[os.getpid()] = open_backend(
            "host", "aligned_malloc", cache_limit=_MOST_CACHED_BYTES
        )
    return backend
