"""Plugin memory as OpenCL buffers.

Commands use sub-buffers only. Using a root buffer would conflict with every sub-buffer of it.
"""

import sys
from collections.abc import Callable
from typing import Any

import pyopencl as cl

from allocator_core.backends.opencl import release_order
from allocator_core.backends.opencl.queues import Queues, refusal
from allocator_core.regions.storage import Memory, Storage
from allocator_core.system.cpython import never_drop

_enqueue_map: Callable[..., tuple[Any, cl.Event]] = cl.enqueue_map_buffer  # type: ignore[assignment]
_VIEWS_KEPT = 512
_IN_PLACE = cl.mem_flags.READ_WRITE | cl.mem_flags.USE_HOST_PTR
_MAP_FLAGS = {
    "r": cl.map_flags.READ,
    "rw": cl.map_flags.READ | cl.map_flags.WRITE,
    "discard": cl.map_flags.WRITE_INVALIDATE_REGION,
}


def buffer_on_host(context: cl.Context, memory: Memory) -> cl.Buffer:
    return cl.Buffer(context, _IN_PLACE, 0, memory.host.array(0, memory.size))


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

    def make_view(self, offset: int, size: int) -> cl.Buffer:
        return self._root.get_sub_region(self._origin + offset, size)

    def view(self, offset: int, size: int) -> cl.Buffer:
        view: cl.Buffer | None = self._views.get((offset, size))
        if view is None:
            # An unfinished command holds its views, and would release them oldest first.
            if len(self._views) >= _VIEWS_KEPT and self._queues.is_idle():
                self._drop_unused_views()
            view = self._views[offset, size] = self.make_view(offset, size)
        return view

    def _drop_unused_views(self) -> None:
        while self._views and release_order.is_unheld(self._views, next(reversed(self._views))):
            self._views.popitem()

    def _view_around(self, offset: int, size: int) -> tuple[cl.Buffer, int]:
        """A view that holds any range, and where in it the range starts."""
        lead = offset % self._queues.view_alignment
        return self.view(offset - lead, size + lead), lead

    def release(self) -> None:
        buffers = [self._root, *self._views.values()]
        self._views.clear()
        del self._root
        release_order.release(buffers, self._queues.release_order_matters)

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
        self._last_unmap: list[cl.Event] = []

    def map(self, offset: int, size: int, mode: str, after: cl.Event | None) -> cl.Event:
        view, lead = self._view_around(offset, size)
        queue, wait_for = self._queues.side_queue(after)
        # The specification has the returned pointer lie in the host memory that we already know.
        try:
            array, event = _enqueue_map(
                queue,
                view,
                _MAP_FLAGS[mode],
                lead,
                (size,),
                "u1",
                wait_for=wait_for + self._last_unmap if wait_for else None,
                is_blocking=False,
            )
        except cl.Error as error:
            raise refusal("map", error) from None
        queue.flush()
        self._maps.setdefault((offset, size), []).append((array.base, event))
        return event

    def unmap(self, offset: int, size: int, mode: str) -> cl.Event:
        maps = self._maps[offset, size]
        driver_map, mapped = maps.pop()
        if not maps:
            del self._maps[offset, size]
        unfinished = None if self._queues.has_ended(mapped) else mapped
        queue, wait_for = self._queues.side_queue(unfinished)
        event: cl.Event = driver_map.release(queue, wait_for)
        queue.flush()
        if unfinished is None:
            self._last_unmap = [event]
        return event

    def release(self) -> None:
        for event in self._last_unmap:
            self._queues.wait_quietly(event)
        super().release()
