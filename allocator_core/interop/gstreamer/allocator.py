"""A `GstAllocator` on a backend, and the answer that offers it to the elements upstream."""

import contextlib
import ctypes
import functools
import threading

from allocator_core.backends.base import Backend
from allocator_core.contract import MemorySource
from allocator_core.errors import AllocatorError
from allocator_core.interop.gstreamer import callbacks
from allocator_core.interop.gstreamer import library as c
from allocator_core.interop.gstreamer.formats import video_info
from allocator_core.interop.gstreamer.library import GObject, Gst, GstVideo
from allocator_core.interop.gstreamer.memory import memory_on
from allocator_core.regions import lending
from allocator_core.sharing.backends import pool_of
from allocator_core.system.host import is_dma_buf


class Block:
    """A region that an element fills again and again.

    Where host access needs a map, as for staged memory or a dma-buf, it has one between its frames.
    """

    def __init__(self, backend: Backend, size: int, alignment: int) -> None:
        self.backend, self.region = backend, backend.allocate(size, alignment)
        self.array, self.descriptor = lending.keep_alive(self.region), None
        self.needs_map = not lending.is_coherent(self.region)
        self._mapping = self.region.map("discard")  # This waits for an earlier owner's commands.
        self._frames: set[int] = set()  # An element may send the same memory twice.
        self._lock = threading.Lock()
        self.array[:] = 0  # or a reader would find an earlier owner's bytes between the rows
        if not self.needs_map:
            self.region.unmap()
        # A device needs the dma-buf. A memfd goes by address, as a channel may seal it.
        is_file = self.region.source == MemorySource.DmaBuf
        if is_file and is_dma_buf(lending.descriptor_number(self.region)):
            self.descriptor = self.region.fileno()

    def begin_frame(self, loan: callbacks.Loan) -> None:
        loan.before_return = functools.partial(self._end_frame, loan.sample)
        with self._lock:
            self._frames.add(loan.sample)
            self.region.unmap()

    def _end_frame(self, sample: int) -> bool:
        """Tell whether the element may fill the block again."""
        with self._lock:
            self._frames.discard(sample)
            try:
                if not self._frames:
                    self.region.unmap()  # in case Ctrl-C cut `begin_frame` short
                    # Not "discard": a decoder may go on reading it, for the sake of later frames.
                    self._mapping = self.region.map("rw")
            except AllocatorError:
                if not pool_of(self.backend).closed:
                    raise
        return True


class Supply:
    """What a `GstAllocator` of ours draws on. With no `backend` it gives GStreamer's own memory."""

    def __init__(self, backend: Backend) -> None:
        self.backend: Backend | None = backend
        self.failure: Exception | None = None
        """Why an element got none of the backend's memory, which the element isn't told."""

    def allocate(self, spares: list[Block], size: int, parameters: int) -> int:
        """A `GstMemory`, or 0. `spares` are the blocks that this allocator's pools have dropped.

        A pool drops each buffer whose memory went on in another buffer, as after `videorate`.
        """
        if (backend := self.backend) is None or not size:
            return 0
        try:
            return _memory_from(backend, spares, size, c.AllocationParams.from_address(parameters))
        except Exception as error:
            self.failure, self.backend = error.with_traceback(None), None
            return 0

    def offer(self, query: int, takes_any_layout: bool) -> None:
        """Answer an allocation query."""
        caps, needs_pool = ctypes.c_void_p(), ctypes.c_int()
        c.parse_allocation(query, ctypes.byref(caps), ctypes.byref(needs_pool))
        text = c.caps_text(caps.value)
        if (info := video_info(text)) is None:
            return
        allocator = GObject.new(_ALLOCATOR_TYPE)
        allocate = callbacks.hold(functools.partial(self.allocate, []))
        c.set_object_data(c.pointer_to(allocator), c.HOLDER, allocate, callbacks.DROP)
        c.offer_allocator(query, c.pointer_to(allocator), None)
        if not takes_any_layout:
            return
        c.offer_meta(query, c.VIDEO_META_API, None)
        # With no pool on offer, `v4l2src` copies frames whenever it runs low on buffers.
        pool = GObject.new(GstVideo.VideoBufferPool)
        config = pool.get_config()
        Gst.BufferPool.config_set_params(config, Gst.Caps.from_string(text), info.size, 0, 0)
        Gst.BufferPool.config_set_allocator(config, allocator, None)
        pool.set_config(config)
        c.offer_pool(query, c.pointer_to(pool) if needs_pool else None, info.size, 0, 0)


def _memory_from(
    backend: Backend, spares: list[Block], size: int, parameters: c.AllocationParams
) -> int:
    start, stop = parameters.prefix, parameters.prefix + size
    whole, block = stop + parameters.padding, None
    with contextlib.suppress(IndexError):  # Another streaming thread may take the last one.
        block = spares.pop()
    if block is None or block.array.size != whole or block.array.ctypes.data & parameters.align:
        block = None  # Its memory may be needed for the new one.
        block = Block(backend, whole, parameters.align + 1)
    block.array[:start] = block.array[stop:] = 0
    use = callbacks.BlockUse(block, spares)
    use.memory = memory_on(use, block.array.ctypes.data, whole, block.descriptor, False)
    c.resize_memory(use.memory, start, size)
    return use.memory


def _register_allocator_type(name: str) -> object:
    """A subclass in the bindings would run Python code at exit, and couldn't wrap an address."""
    parent, its_parent = (GObject.type_query(each) for each in (Gst.Allocator, Gst.Object))
    sizes = parent.class_size, None, parent.instance_size, None
    made = c.register_type(c.type_from_name(b"GstAllocator"), name.encode(), *sizes, 0)
    # `alloc` is the first member of the class after those that it inherits.
    alloc = ctypes.c_void_p.from_address(c.class_of(made) + its_parent.class_size)
    alloc.value = callbacks.ALLOCATE
    return GObject.type_from_name(name)


_ALLOCATOR_TYPE = _register_allocator_type("AllocatorCoreAllocator")
