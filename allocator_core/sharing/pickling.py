"""What `pickle`, `copy` and `multiprocessing` make of a tensor or a region.

A queue's pipe can't carry a descriptor, and one parked elsewhere would be lost with its sender or
leak if the message were never read. So only a process that is being started inherits descriptors.
"""

import operator
import os
import pickle
import sys
import weakref
from typing import Any, SupportsIndex

import numpy as np

from allocator_core.backends.base import Backend
from allocator_core.backends.opening import open_backend
from allocator_core.memory.region import MemoryRegion
from allocator_core.sharing.parcel import Item, Parcel, as_item, import_arrival
from allocator_core.tensors.info import TensorInfo

_MOST_CACHED_BYTES = 32 << 20  # Nobody can call `trim` on the backend below.
# The backend that unpickled tensors share. It ends with the last of them.
_home: weakref.WeakValueDictionary[int, Backend] = weakref.WeakValueDictionary()
_handed_down: weakref.WeakKeyDictionary[Any, dict[int, Any]] = weakref.WeakKeyDictionary()


def reduce(item: Item, protocol: SupportsIndex) -> tuple[Any, ...]:
    parcel = Parcel(item)
    context = sys.modules.get("multiprocessing.context")
    starting = context and context.get_spawning_popen()
    if starting and (descriptor := parcel.descriptor()) is not None:
        return adopt, (_hand_down(starting, descriptor), parcel.size, parcel.info)
    with parcel.contents("to pickle it") as contents:
        stored = contents.tobytes()
    in_band = operator.index(protocol) < 5
    return restore, (stored if in_band else pickle.PickleBuffer(stored), parcel.info)


def duplicate(item: Item) -> Item:
    """A copy on the same backend."""
    parcel = Parcel(item)
    with parcel.contents("to duplicate it") as contents:
        return as_item(_filled(parcel.region._backend, contents), parcel.info)


def restore(stored: Any, info: TensorInfo | None) -> Item:
    """Stored pickles name this function."""
    return as_item(_filled(_home_backend(), np.frombuffer(stored, np.uint8)), info)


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
        backend = _home[os.getpid()] = open_backend("host", cache_limit=_MOST_CACHED_BYTES)
    return backend
