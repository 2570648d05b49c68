"""Keeps a dropped buffer's memory for as long as a caller's own map of it is open.

pyopencl's map holds the driver's buffer and not the Python one, so only the driver's counts show
it. A map always raises the reference count. What else a driver counts, `_try_counts` finds out.
"""

import gc
import sys
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
import pyopencl as cl
from pyopencl import _cl

from allocator_core.backends.opencl import queue_watch
from allocator_core.backends.opencl.pyopencl_internals import enqueue_map
from allocator_core.system import background


def _try_counts(context: cl.Context, device: cl.Device) -> tuple[bool, bool]:
    """Whether a map that hasn't run yet shows in its buffer's map count, and in `_most_maps`."""
    queue, gate = queue_watch.private_queue(context, device), cl.UserEvent(context)
    root = cl.Buffer(context, cl.mem_flags.READ_WRITE, 8)
    view, word = root.get_sub_region(0, 4), np.zeros(1, np.uint32)
    cl.enqueue_fill_buffer(queue, view, word, 0, 4).wait()  # Some drivers allocate at this.
    try:
        before = _most_maps()
        # A shape that is no integer would make pyopencl throw: see `set_argument`.
        mapped, _ = enqueue_map(
            queue, view, cl.map_flags.READ, 0, 1, word.dtype, wait_for=[gate], is_blocking=False
        )
        # Where Python is free-threaded, an instance adds nothing to the count of its class.
        counts = view.map_count > 0, _most_maps() > before >= 0
    finally:
        gate.set_status(cl.command_execution_status.COMPLETE)
        queue.finish()
    del mapped
    queue.finish()
    return counts


def _lasting_references(kind: type) -> int:
    """Those from the class's own parts and from pyopencl's modules, which never go away."""
    holders = kind.__mro__, *vars(kind).values(), vars(cl), vars(_cl)
    return sum(each is kind for each in gc.get_referents(*holders))


_NOT_FROM_MAPS = _lasting_references(cl.MemoryMap) + 1  # and `getrefcount`'s argument


def _most_maps() -> int:
    """An upper bound on the process's maps: each holds its class, as other objects may."""
    return sys.getrefcount(cl.MemoryMap) - _NOT_FROM_MAPS


class MappedExports:
    """Holds the pins of dropped buffers that are still mapped, and lets each go with its map."""

    def __init__(self, queues: Any) -> None:
        self._queues = queues
        self.counts_maps, class_counts_maps = _try_counts(queues.context, queues.device)
        # rusticl has no map count, and commands and kernels' arguments raise the reference count.
        self._asks_class = class_counts_maps and not self.counts_maps
        self._held: dict[Hashable, tuple[Callable[[], bool], object]] = {}
        self._is_polled = False

    def _may_have_maps(self) -> bool:
        return not self._asks_class or _most_maps() > 0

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
