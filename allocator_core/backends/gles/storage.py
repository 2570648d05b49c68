"""Shader storage buffers: GL's own, which the host maps, and those that mirror other memory."""

import ctypes
import functools
import mmap
from typing import NamedTuple

from allocator_core.backends.gles.api import gl, integers
from allocator_core.backends.gles.context import Context
from allocator_core.backends.gles.fences import Download, Fence
from allocator_core.contract import ICustomAllocator, MemorySource
from allocator_core.errors import KernelError
from allocator_core.memory import machine
from allocator_core.memory.storage import Memory, Storage

WORD = 4
_WORTH_CHECKING = 16 << 20
# Binding here disturbs nothing that a draw or a dispatch depends on.
_TARGET = gl.GL_COPY_WRITE_BUFFER
_LASTING_MAP = (
    gl.GL_MAP_READ_BIT
    | gl.GL_MAP_WRITE_BIT
    | gl.GL_MAP_PERSISTENT_BIT_EXT
    | gl.GL_MAP_COHERENT_BIT_EXT
)


class Range(NamedTuple):
    """What `glBindBufferRange` takes."""

    name: int
    offset: int
    size: int


def whole_words(size: int) -> int:
    return size + -size % WORD


def _create_buffer(context: Context, size: int, mapped: bool) -> tuple[int, int]:
    """Inside `run`. Return the name, and the address of a mapping that lasts as long, or 0."""
    # Where the device's memory is the machine's, drivers touch it all at once.
    if size >= _WORTH_CHECKING and size > machine.available_memory():
        raise MemoryError("the machine has too little memory available")
    names, address = integers(0), 0
    gl.glGenBuffers(1, names)
    try:
        gl.glBindBuffer(_TARGET, names[0])
        if mapped:
            hints = gl.GL_DYNAMIC_STORAGE_BIT_EXT | gl.GL_CLIENT_STORAGE_BIT_EXT
            gl.glBufferStorageEXT(_TARGET, whole_words(size), None, _LASTING_MAP | hints)
            context.check("make a buffer")
            address = _map(context, 0, whole_words(size), _LASTING_MAP)
        else:
            gl.glBufferData(_TARGET, whole_words(size), None, gl.GL_DYNAMIC_COPY)
            context.check("make a buffer")
    except BaseException:
        gl.glDeleteBuffers(1, names)
        raise
    context.users += 1
    return names[0], address


def _map(context: Context, offset: int, size: int, access: int) -> int:
    address: int | None = gl.glMapBufferRange(_TARGET, offset, size, access)
    if not address:
        context.check("map a buffer")
        raise MemoryError("the driver can't map a buffer")
    return address


class GLBuffers(ICustomAllocator):
    """The default allocator. `EXT_buffer_storage` keeps each buffer mapped until it is deleted."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self.places: dict[int, tuple[int, int]] = {}
        """For each address handed out, the buffer's name and the offset in it."""

    def allocate(self, size: int, alignment: int) -> int | mmap.mmap:
        context = self._context
        # OpenGL ES says nothing of a mapping's alignment.
        name, address = context.run(_create_buffer, context, size + alignment, True)
        origin = -address % max(alignment, 1)
        if origin % context.offset_alignment:
            # No offset suits both the host and a binding, so this slab is staged.
            context.delete_buffer(name)
            return mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
        self.places[address + origin] = name, origin
        return address + origin

    def free(self, handle: int | mmap.mmap) -> None:
        if isinstance(handle, int):
            self._context.delete_buffer(self.places.pop(handle)[0])
        else:
            handle.close()

    def GetMemorySourceType(self) -> MemorySource:
        return MemorySource.Malloc


class BufferStorage(Storage):
    """Part of a buffer. By itself, one that is coherent with the host."""

    def __init__(self, memory: Memory, context: Context, name: int, origin: int) -> None:
        super().__init__(memory)
        self._context = context
        self._name = name
        self._origin = origin

    def make_view(self, offset: int, size: int) -> Range:
        return Range(self._name, self._origin + offset, size)

    def map(self, offset: int, size: int, mode: str, after: Fence | None) -> None:
        self._context.refuse_if_lost()


class MirroredStorage(BufferStorage):
    """A buffer and host memory, kept in step by copies.

    No extension lays an OpenGL ES buffer on a plain address or a dma-buf: `EXT_memory_object_fd`
    takes only the driver's own opaque descriptors, and `EXT_external_buffer` an Android buffer.
    `AMD_pinned_memory` is desktop GL's, and EGL imports a dma-buf only as a texture.
    """

    zero_copy = False

    def __init__(self, memory: Memory, context: Context) -> None:
        name, _ = context.run(_create_buffer, context, memory.size, False)
        super().__init__(memory, context, name, 0)

    def upload(self, offset: int, size: int, after: Fence | None) -> None:
        if after is not None:
            self._context.finish_downloads()
        self._context.run(self._write, offset, size)

    def download(self, offset: int, size: int, after: Fence | None) -> Download | None:
        copy = functools.partial(self._context.run, self._read, offset, size)
        if after is None:
            copy()
            return None
        return self._context.defer_download(after, copy)

    def _write(self, offset: int, size: int) -> None:
        gl.glBindBuffer(_TARGET, self._name)
        gl.glBufferSubData(_TARGET, offset, size, self.memory.host.address + offset)
        self._context.check("write to a buffer")
        if self._context.has_foreign_queues:
            gl.glFinish()

    def _read(self, offset: int, size: int) -> None:
        gl.glBindBuffer(_TARGET, self._name)
        try:
            mapped = _map(self._context, offset, size, gl.GL_MAP_READ_BIT)
            ctypes.memmove(self.memory.host.address + offset, mapped, size)
            intact = gl.glUnmapBuffer(_TARGET)
        except BaseException as error:
            # Ctrl-C may come before or after the map. Left mapped, the buffer would take no writes.
            gl.glUnmapBuffer(_TARGET)
            gl.glGetError()
            if isinstance(error, MemoryError):
                raise KernelError(f"a copy from the device failed ({error}).") from None
            raise
        self._context.check_for_reset()
        if not intact:
            raise KernelError("the driver lost a buffer's contents.")

    def release(self) -> None:
        super().release()
        self._context.delete_buffer(self._name)
