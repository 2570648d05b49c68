"""Keeps a dropped buffer's memory for as long as a caller's own map of it is open.

pyopencl's map holds the driver's buffer and not the Python one, so only the driver's counts show
it. Drivers differ in what they count, and `MapEvidence` finds that out.
"""

import functools
import gc
import sys
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
import pyopencl as cl

from allocator_core.backends.opencl import queue_watch
from allocator_core.backends.opencl.pyopencl_internals import enqueue_map
from allocator_core.system import background


class MapEvidence:
    """What a driver's counts for a sub-buffer mean. A map always raises its reference count."""

    def __init__(self, context: cl.Context, device: cl.Device) -> None:
        queue, gate = queue_watch.private_queue(context, device, 0), cl.UserEvent(context)
        root = cl.Buffer(context, cl.mem_flags.READ_WRITE, 8)
        view, word = root.get_sub_region(0, 4), np.zeros(1, np.uint32)
        cl.enqueue_fill_buffer(queue, view, word, 0, 4).wait()  # Some drivers allocate at this.
        try:
            cl.enqueue_fill_buffer(queue, view, word, 0, 4, wait_for=[gate])
            self.counts_commands: bool = view.reference_count > 1
            """Queued commands raise the reference count too, so it doesn't prove a map."""
            before, flags = sys.getrefcount(cl.MemoryMap), cl.map_flags.READ
            # A shape that is no integer would make pyopencl throw: see `set_argument`.
            mapped, _ = enqueue_map(queue, view, flags, 0, 1, word.dtype, is_blocking=False)
            self.counts_maps: bool = view.map_count > 0
            """The map count shows a map from the moment that it is enqueued."""
            self.class_counts_maps = sys.getrefcount(cl.MemoryMap) > before
            """Each map holds a reference to its class, unless Python is free-threaded."""
        finally:
            gate.set_status(cl.command_execution_status.COMPLETE)
            queue.finish()
        del mapped
        queue.finish()


@functools.cache
def _class_count_with_no_map() -> int:
    maps = [each for each in gc.get_objects() if type(each) is cl.MemoryMap]
    return sys.getrefcount(cl.MemoryMap) - len(maps)


class MappedExports:
    """Holds the pins of dropped buffers that are still mapped, and lets each go with its map."""

    def __init__(self, queues: Any) -> None:
        self._queues = queues
        self.evidence = evidence = MapEvidence(queues.context, queues.device)
        is_unclear = evidence.counts_commands and not evidence.counts_maps
        # As on rusticl. There a buffer is known to be unmapped while the process has no map at all.
        self._asks_class = is_unclear and evidence.class_counts_maps
        self._held: dict[Hashable, tuple[Callable[[], bool], object]] = {}
        self._is_polled = False
        self._may_have_maps()  # Its first call takes a pass over the heap, so make it now.

    def _may_have_maps(self) -> bool:
        return not self._asks_class or _class_count_with_no_map() != sys.getrefcount(cl.MemoryMap)

    def hold(self, key: Hashable, seems_mapped: Callable[[], bool], pin: object) -> None:
        """From a buffer's finaliser. Pins with the same key keep the same things."""
        if self._may_have_maps():
            self._held.setdefault(key, (seems_mapped, pin))
            if not self._is_polled:
                self._is_polled = True
                background.call_when(self._poll, lambda: None)

    def collect(self, wait: bool) -> None:
        if self._held:
            if wait:  # A map that was dropped counts until its unmap has run.
                self._queues.wait_for_every_queue()
            self._let_go_of_unmapped()

    def _poll(self) -> bool:
        self._let_go_of_unmapped()
        self._is_polled = False  # First, as a finaliser may add a pin at any point.
        if self._held and not self._is_polled:
            self._is_polled = True
            return False
        return True

    def _let_go_of_unmapped(self) -> None:
        for key, (seems_mapped, _) in list(self._held.items()):
            if not (seems_mapped() and self._may_have_maps()):
                self._held.pop(key, None)
