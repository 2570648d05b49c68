"""Shader storage buffers: GL's own, which the host maps, and those that mirror other memory."""

import mmap

from allocator_core.access.storage import Memory, Storage
from allocator_core.backends.gles import commands
from allocator_core.backends.gles.api import gl, integers
from allocator_core.backends.gles.commands import Command, Download, Range, Upload, whole_words
from allocator_core.backends.gles.context import Context
from allocator_core.backends.gles.timeline import GLTimeline
from allocator_core.contract import ICustomAllocator, MemorySource
from allocator_core.system import machine

_LASTING_MAP = (
    gl.GL_MAP_READ_BIT
    | gl.GL_MAP_WRITE_BIT
    | gl.GL_MAP_PERSISTENT_BIT_EXT
    | gl.GL_MAP_COHERENT_BIT_EXT
)


def _create_buffer(context: Context, size: int, mapped: bool) -> tuple[int, int]:
    """Inside `run`. Return the name, and the address of a mapping that lasts as long, or 0."""
    # Where the device's memory is the machine's, drivers touch it all at once.
    machine.require_memory(size)
    name, address = commands.new_buffer(), 0
    try:
        if mapped:
            hints = gl.GL_DYNAMIC_STORAGE_BIT_EXT | gl.GL_CLIENT_STORAGE_BIT_EXT
            gl.glBufferStorageEXT(commands.TARGET, whole_words(size), None, _LASTING_MAP | hints)
            context.check("make a buffer")
            address = _map(context, whole_words(size))
        else:
            gl.glBufferData(commands.TARGET, whole_words(size), None, gl.GL_DYNAMIC_COPY)
            context.check("make a buffer")
    except BaseException:
        gl.glDeleteBuffers(1, integers(name))
        raise
    context.buffers += 1
    return name, address


def _map(context: Context, size: int) -> int:
    address: int | None = gl.glMapBufferRange(commands.TARGET, 0, size, _LASTING_MAP)
    if not address:
        context.check("map a buffer")
        raise MemoryError("the driver can't map a buffer")
    return address


class GLBuffers(ICustomAllocator):
    """The default allocator. `EXT_buffer_storage` keeps each buffer mapped until it is deleted."""

    def __init__(self, timeline: GLTimeline) -> None:
        self._timeline = timeline
        self.places: dict[int, tuple[int, int]] = {}
        """For each address handed out, the buffer's name and the offset in it."""

    def allocate(self, size: int, alignment: int) -> int | mmap.mmap:
        context = self._timeline.context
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
            self._timeline.delete_buffer(self.places.pop(handle)[0])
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
        return self._name, self._origin + offset, size

    def map(self, offset: int, size: int, mode: str, after: Command | None) -> None:
        self._context.refuse_if_lost()


class MirroredStorage(BufferStorage):
    """A buffer and host memory, kept in step by copies.

    No extension lays an OpenGL ES buffer on a plain address or a dma-buf: `EXT_memory_object_fd`
    takes only the driver's own opaque descriptors, and `EXT_external_buffer` an Android buffer.
    `AMD_pinned_memory` is desktop GL's, and EGL imports a dma-buf only as a texture.
    """

    zero_copy = False
    _upload: type[Upload] = Upload

    def __init__(self, memory: Memory, timeline: GLTimeline) -> None:
        self._timeline = timeline
        context = timeline.context
        super().__init__(memory, context, context.run(self._make_buffer, context, memory), 0)

    def _make_buffer(self, context: Context, memory: Memory) -> int:
        return _create_buffer(context, memory.size, False)[0]

    def upload(self, offset: int, size: int, after: Command | None) -> Command:
        return self.upload_from(self.memory.host.address + offset, offset, size)

    def upload_from(self, address: int, offset: int, size: int) -> Command:
        return self._timeline.upload(self._upload(self._name, offset, size, address))

    def download(self, offset: int, size: int, after: Command | None) -> Command:
        return self.download_to(self.memory.host.address + offset, offset, size, after, None)

    def download_to(
        self, address: int, offset: int, size: int, after: Command | None, owner: object
    ) -> Command:
        download = Download(self._name, offset, size, address, self._mappable_size(), after)
        download.keep = owner
        return self._timeline.download(download)

    def _mappable_size(self) -> int:
        return self.memory.size

    def release(self) -> None:
        super().release()
        self._timeline.delete_buffer(self._name)
