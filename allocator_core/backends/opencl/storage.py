# cython: language_level=3, annotation_typing=False, infer_types=True, binding=True
# cython: freethreading_compatible=False
"""Plugin memory as OpenCL buffers.

Commands use sub-buffers only. Using a root buffer would conflict with every sub-buffer of it.
It is compiled for the callback that a driver's thread makes without the GIL, and for the maps of
each frame. That also keeps Ctrl-C from coming between a call to the driver and its record.
"""

import sys
import weakref
from typing import Any

import cython
import numpy as np
import pyopencl as cl
from cython.cimports.allocator_core.system import atomics
from cython.cimports.libc.stdlib import free, malloc

from allocator_core.access.driver_mapped import MappedAhead
from allocator_core.access.storage import Memory, Storage
from allocator_core.backends.opencl import release_order
from allocator_core.backends.opencl.pyopencl_internals import enqueue_map as _enqueue_map
from allocator_core.backends.opencl.queues import Queues, refusal
from allocator_core.system.cpython import never_drop

if not cython.compiled:  # the .pxd has these
    from allocator_core.backends.opencl.pyopencl_internals import address_in_loader, is_running

    SetDestructorCallback = Any

_set_destructor_callback = cython.cast(
    SetDestructorCallback, address_in_loader("clSetMemObjectDestructorCallback")
)
# PoCL 7 takes time in proportion to a root's sub-buffers to make or drop one.
_VIEWS_KEPT = 1024
_BYTE = np.dtype(np.uint8)
_IN_PLACE = cl.mem_flags.READ_WRITE | cl.mem_flags.USE_HOST_PTR
_MAP_FLAGS = {
    "r": cl.map_flags.READ,
    "rw": cl.map_flags.READ | cl.map_flags.WRITE,
    "discard": cl.map_flags.WRITE_INVALIDATE_REGION,
}


def buffer_on_host(context: cl.Context, memory: Memory) -> cl.Buffer:
    return cl.Buffer(context, _IN_PLACE, 0, memory.host.array(0, memory.size))


class DestructorWatch:
    """Tells when the driver is done with a root buffer's host memory.

    Only a root's callback can be trusted: PoCL and NVIDIA call a sub-buffer's while it is in use.
    """

    def __init__(self, root: cl.Buffer) -> None:
        handle = cython.cast(cython.size_t, root.int_ptr)
        # This object and the callback share a count, which the later of them frees.
        self.holders = cython.cast(cython.p_int, malloc(cython.sizeof(cython.int)))
        if not self.holders:
            raise MemoryError
        self.holders[0] = 2
        if _set_destructor_callback(handle, _let_go, self.holders):
            self.holders[0] = 1

    def has_fired(self) -> bool:
        return bool(atomics.load(self.holders, atomics.ACQUIRE) == 1)

    def __dealloc__(self) -> None:
        if self.holders:
            _let_go(0, self.holders)


def _let_go(buffer: int, holders: Any) -> None:
    """It runs on a driver's thread, perhaps while the process exits, so it is C alone."""
    if not atomics.add(cython.cast(cython.p_int, holders), -1, atomics.ACQUIRE_RELEASE):
        free(holders)


class BufferStorage(Storage):
    """A root buffer. By itself, one that is coherent with the host.

    Its views go newest first: see `release_order`.
    """

    # On the class, which outlasts the module's names at exit.
    _is_exiting = staticmethod(sys.is_finalizing)
    _never_drop = staticmethod(never_drop)

    def __init__(self, memory: Memory, queues: Queues, root: cl.Buffer, origin: int = 0) -> None:
        super().__init__(memory)
        self._queues = queues
        self._root = root
        self._origin = origin
        self._watch: DestructorWatch | None = None

    def make_view(self, offset: int, size: int, flags: int = 0) -> cl.Buffer:
        view: Any = self._root.get_sub_region(self._origin + offset, size, flags)
        view.place = weakref.ref(self), offset
        return view  # type: ignore[no-any-return]

    def view(self, offset: int, size: int) -> cl.Buffer:
        view: cl.Buffer | None = self._views.get((offset, size))
        if view is None:
            self._make_room()
            view = self._views[offset, size] = self.make_view(offset, size)
        return view

    def part(self, offset: int, size: int, flags: int) -> cl.Buffer:
        """`view` for a slice that a caller takes of an export, with the caller's flags."""
        key: Any = offset, size, flags
        with self._queues.lock:
            if key not in self._views:
                self._make_room()
                self._views[key] = self.make_view(*key)
            return self._views[key]  # type: ignore[no-any-return]

    def _make_room(self) -> None:
        views = self._views
        if len(views) < _VIEWS_KEPT:
            return
        if not self._queues.release_order_matters:
            while views:
                views.popitem()
        # An unfinished command holds its views, and would release them oldest first.
        elif self._queues.is_idle():
            while views and release_order.is_unheld(views, next(reversed(views))):
                views.popitem()

    def view_around(self, offset: int, size: int) -> tuple[cl.Buffer, int]:
        """A view that holds any range, and where in it the range starts."""
        lead = offset % self._queues.view_alignment
        return self.view(offset - lead, size + lead), lead

    def release(self) -> None:
        # Only a caller's commands can be out of our sight, and a copy is the driver's own memory.
        # On rusticl a kernel keeps its last arguments, so that the callback might never come.
        if self.zero_copy and self._queues.shares_buffers and not self._queues.is_rusticl:
            self._watch = DestructorWatch(self._root)
        buffers = [self._root, *self._views.values()]
        self._views.clear()
        del self._root
        release_order.release(buffers, self._queues.release_order_matters)

    def is_released(self) -> bool:
        return self._watch is None or self._watch.has_fired()

    def __del__(self) -> None:
        # At exit, or after a Ctrl-C in `release`: the dictionary would drop its views oldest first.
        if vars(self).get("_views") and hasattr(self, "_root"):
            if self._is_exiting():
                self._never_drop(self._views)
            else:
                BufferStorage.release(self)


class MappedStorage(BufferStorage):
    """Host memory that the device uses in place, and hands over by map and unmap."""

    def __init__(self, memory: Memory, queues: Queues, root: cl.Buffer) -> None:
        super().__init__(memory, queues, root)
        self._maps: dict[tuple[int, int], list[tuple[Any, cl.Event]]] = {}
        # Elsewhere a map may clean the host's caches, and rusticl can't undo a pending one.
        kind = queues.device.type & (cl.device_type.CPU | cl.device_type.GPU)  # Oclgrind is both.
        if kind == cl.device_type.CPU and not queues.is_rusticl:
            self.access = MappedAhead
        self._last_unmap: list[cl.Event] = []
        self._not_yet_unmapped: list[tuple[Any, cl.Event]] = []

    def map(self, offset: int, size: int, mode: str, after: cl.Event | None) -> cl.Event:
        if self._not_yet_unmapped:
            self._unmap_late()
        queue, wait_for = self._queues.side_queue(after)
        earlier = wait_for + self._last_unmap if wait_for else None
        return self._map(queue, offset, size, mode, earlier)

    def map_in_order(self, offset: int, size: int, mode: str) -> cl.Event:
        return self._map(self._queues.main, offset, size, mode, None)

    def _map(
        self, queue: cl.CommandQueue, offset: int, size: int, mode: str, earlier: Any
    ) -> cl.Event:
        view, lead = self.view_around(offset, size)
        # The specification has the returned pointer lie in the host memory that we already know.
        # A shape that is no integer would make pyopencl throw: see `pyopencl_internals`.
        try:
            array, event = _enqueue_map(
                queue, view, _MAP_FLAGS[mode], lead, size, _BYTE, "C", None, earlier, False
            )
        except cl.Error as error:
            raise refusal("map", error) from None
        self._maps.setdefault((offset, size), []).append((array.base, event))
        queue.flush()
        return event

    def _take_map(self, offset: int, size: int) -> tuple[Any, cl.Event]:
        maps = self._maps[offset, size]
        if len(maps) == 1:
            del self._maps[offset, size]
        return maps.pop()

    def unmap_in_order(self, offset: int, size: int) -> cl.Event | None:
        driver_map, mapped = self._take_map(offset, size)
        return _enqueue_unmap(self._queues.main, driver_map, mapped, None)

    def unmap(self, offset: int, size: int, mode: str) -> cl.Event | None:
        driver_map, mapped = self._take_map(offset, size)
        unfinished = mapped if is_running(mapped) else None
        if unfinished is not None and self._queues.is_rusticl:
            # It knows a mapped pointer only once the map has run, and refuses an unmap till then.
            self._not_yet_unmapped.append((driver_map, mapped))
            return mapped
        return self._unmap(driver_map, mapped, unfinished)

    def _unmap(self, driver_map: Any, mapped: cl.Event, after: cl.Event | None) -> cl.Event | None:
        queue, wait_for = self._queues.side_queue(after)
        event = _enqueue_unmap(queue, driver_map, mapped, wait_for)
        if after is None and event is not None:
            self._last_unmap = [event]
        return event

    def _unmap_late(self) -> None:
        """The host never touched these maps, and the device works on the same bytes."""
        while self._not_yet_unmapped and self._queues.has_ended(self._not_yet_unmapped[0][1]):
            self._unmap(*self._not_yet_unmapped.pop(0), None)

    def release(self) -> None:
        while self._maps:  # spare ones
            self.unmap(*next(iter(self._maps)), "r")
        for _, mapped in self._not_yet_unmapped:
            self._queues.wait_quietly(mapped)
        self._unmap_late()
        for event in self._last_unmap:
            self._queues.wait_quietly(event)
        BufferStorage.release(self)


def _enqueue_unmap(
    queue: cl.CommandQueue, driver_map: Any, mapped: cl.Event, wait_for: list[cl.Event] | None
) -> cl.Event | None:
    try:
        event: cl.Event = driver_map.release(queue, wait_for)
    except cl.Error as error:
        never_drop(driver_map)  # Its destructor would try again, and abort the process.
        if mapped.command_execution_status < 0:  # Then nothing was mapped.
            return None
        raise refusal("unmap", error) from None
    queue.flush()
    return event
