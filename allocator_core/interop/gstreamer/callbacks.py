# cython: language_level=3, annotation_typing=False, infer_types=True, binding=False
"""What may run on any thread at any moment: GStreamer's callbacks, and the end of a frame.

A `ctypes` callback won't do. It crashes if a buffer is dropped while an exception is in flight, or
if the interpreter has ended. Python code would also let Ctrl-C lose a camera's buffer.
"""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import cython
from cython.cimports.cpython.ref import Py_DECREF, Py_INCREF

from allocator_core.regions.lending import poll_commands
from allocator_core.system import background, lifecycle
from allocator_core.system.interrupts import call_whole
from allocator_core.system.waiting import wait_until

if not cython.compiled:  # the .pxd has these
    from allocator_core.regions.lending import FrameLease, may_be_busy
    from allocator_core.system.lifecycle import fork_count

    increase: Any = None
    _gst: Any = None
    _is_exiting, _callers, _forks_made = False, 0, 0
    _holder_key, _tag_memory, _exclusive = 0, 0, 0

CALLS = (
    "gst_app_sink_try_pull_sample gst_mini_object_unref gst_sample_get_buffer gst_buffer_n_memory "
    "gst_buffer_peek_memory gst_buffer_get_video_meta gst_mini_object_get_qdata "
    "gst_buffer_set_flags gst_mini_object_lock g_object_get_qdata gst_allocator_alloc "
    "gst_sample_get_caps gst_caps_get_structure gst_structure_get_string gst_mini_object_copy"
)
_PATIENCE_SECONDS = 1.0
_PROBE_PASSES_ON = cython.declare(cython.int, 1)


def bind(addresses: list[int], holder_key: int, tag_memory: int, exclusive: int) -> None:
    """Take the addresses of `CALLS`, as this module isn't linked against GStreamer."""
    global _holder_key, _tag_memory, _exclusive
    _holder_key, _tag_memory, _exclusive = holder_key, tag_memory, exclusive
    for index, address in enumerate(addresses):
        cython.cast(cython.p_size_t, cython.address(_gst))[index] = address


@cython.no_gc
@cython.cclass
class BlockUse:
    """The holder of a `GstMemory` on a block. When that memory goes, the block joins `spares`."""

    if TYPE_CHECKING:
        memory: int

    def __init__(self, block: Any, spares: list[Any] | None) -> None:
        self.block, self.spares = block, spares  # `spares` is None once the block is retired.

    def __dealloc__(self) -> None:
        if self.spares is not None:
            self.spares.append(self.block)


@cython.no_gc
@cython.cclass
class Loan(FrameLease):
    """An appsink's sample, and the lease of the frame on it. Its element then gets the buffer."""

    if TYPE_CHECKING:
        sample: int
        buffer: int
        timestamp: int | None
        video_meta: tuple[Any, ...]  # empty, or the format, width, height, offsets and strides
        interlace_mode: bytes | None  # which only the caps tell
        pieces: tuple[tuple[int, int, int], ...]  # each memory's offset, size and `maxsize`
        owners: list[tuple[int, object]]  # the `GstMemory` that each is a part of, and its holder
        before_return: Callable[[], object] | None  # for the background thread
        use: BlockUse | None  # if the frame lies on a block
        forks: int
        forks_made: int

    def _read(self) -> int:
        buffer = _gst.buffer_of(cython.cast(cython.p_void, self.sample))
        self.buffer, self.owners, self.pieces = cython.cast(cython.size_t, buffer), [], ()
        if not buffer:
            raise ValueError("frames() takes single buffers: set the appsink's buffer-list=false")
        # GStreamer's "no time" reads as -1, and libav's as the least integer.
        self.timestamp = buffer.pts if buffer.pts >= 0 else None
        meta, self.video_meta = _gst.video_meta_of(buffer), ()
        if meta:
            layout = tuple(meta.offset), tuple(meta.stride)
            self.video_meta = meta.format, meta.width, meta.height, layout[0], layout[1]
        caps = _gst.caps_of(self.sample)
        mode = _gst.text_of(_gst.structure_of(caps, 0), b"interlace-mode") if caps else cython.NULL
        self.interlace_mode = cython.cast(bytes, mode) if mode else None
        for index in range(_gst.count_memories(buffer)):
            memory = _gst.peek_memory(buffer, index)
            self.pieces += ((memory.offset, memory.size, memory.maxsize),)
            if memory.parent:
                memory = memory.parent
            reference = _gst.memory_data(memory, _holder_key)
            holder = cython.cast(object, reference) if reference else None
            self.owners.append((cython.cast(cython.size_t, memory), holder))
        return 0

    def before_export(self) -> None:
        self.is_exported = True

    def __dealloc__(self) -> None:
        # A child has none of the pipeline's threads, and mustn't give a camera its buffer back.
        if not self.sample or _is_exiting or self.forks != fork_count():
            return
        # Another process may go on reading what it got by descriptor, or by a fork.
        is_retired = self.is_exported or self.forks_made != _forks_made
        if self.whole is None or not (self.before_return or may_be_busy(self.whole)):
            _give_back(self.sample, self.use, is_retired, None)
        else:
            background.call_when(
                functools.partial(poll_commands, self.whole),
                functools.partial(
                    _give_back, self.sample, self.use, is_retired, self.before_return
                ),
            )


def pull(sink: int, nanoseconds: int) -> Loan | None:
    loan = Loan.__new__(Loan)
    with cython.nogil:
        sample = sinks_own = _gst.pull(sink, nanoseconds)
        if sinks_own:  # After a flush, the sink can't give that one new caps while we hold it.
            sample = _gst.copy(sinks_own)
            _gst.unref(sinks_own)
    if not sample:
        return None
    loan.sample = cython.cast(cython.size_t, sample)
    loan.forks, loan.forks_made = fork_count(), _forks_made
    loan._read()
    return loan


def _give_back(sample: int, use: BlockUse | None, is_retired: bool, before_return: Any) -> None:
    if before_return is not None and not call_whole(before_return):
        is_retired = True
    if is_retired and use is not None and use.spares is not None:
        use.spares = None
        # The buffer may be a shallow copy of the pool's, and a pool drops memory that is locked.
        _gst.lock(use.memory, _exclusive)
    pointer = cython.declare(cython.p_void, cython.cast(cython.p_void, sample))
    with cython.nogil:  # A thread that has the pool's lock may be waiting for the GIL.
        if is_retired:  # A pool frees a buffer that has this tag, and never fills it again.
            _gst.set_flags(_gst.buffer_of(pointer), _tag_memory)
        _gst.unref(pointer)


def hold(holder: object) -> int:
    """A reference for C to keep, until it calls `DROP` on it."""
    Py_INCREF(holder)
    return id(holder)


def _enter() -> bool:
    increase(cython.address(_callers), 1)
    return not _is_exiting


def _call(function: Any, first: int, second: int) -> int:
    """0 if the function raises, or if Python can no longer run."""
    result = cython.declare(cython.size_t, 0)
    if _enter():
        with cython.gil:
            result = _call_with_gil(function, first, second)
    increase(cython.address(_callers), -1)
    return result  # type: ignore[no-any-return]


def _call_with_gil(function: Any, first: int, second: int) -> int:
    return call_whole(cython.cast(object, function), first, second) or 0


def _allocate(allocator: Any, size: int, parameters: int) -> int:
    """GStreamer's own memory stands in for ours, as libav's decoders crash on NULL."""
    memory = _call(_gst.object_data(allocator, _holder_key), size, parameters)
    return memory or _gst.allocate(cython.NULL, size, parameters)


def _handle(sender: int, subject: int, handler: Any) -> int:
    return _call(handler, sender, subject) or _PROBE_PASSES_ON


def _drop(holder: Any) -> None:
    """At exit the holder is kept, and with it the memory that a pipeline may still be writing."""
    if _enter():
        with cython.gil:
            Py_DECREF(cython.cast(object, holder))
    increase(cython.address(_callers), -1)


def _is_quiet() -> bool:
    return not _callers


def _stop() -> None:
    """Python would end a thread that then asks for the GIL, whatever GStreamer's locks it has."""
    global _is_exiting
    _is_exiting = True
    wait_until(_is_quiet, _PATIENCE_SECONDS)


def _note_fork() -> None:
    global _forks_made
    _forks_made += 1


def _forget_callers() -> None:
    global _callers
    _callers = 0


ALLOCATE: int = cython.cast(cython.size_t, _allocate)
"""A `GstAllocatorClass.alloc`. The allocator's holder is a `function(size, parameters)`."""
HANDLE: int = cython.cast(cython.size_t, _handle)
"""A pad's probe or a signal's handler, whose data is a held `function(sender, subject)`."""
DROP: int = cython.cast(cython.size_t, _drop)
"""A `GDestroyNotify` for what `hold` gave."""

lifecycle.at_exit(_stop)
lifecycle.at_fork(before=_note_fork, in_child=_forget_callers)
