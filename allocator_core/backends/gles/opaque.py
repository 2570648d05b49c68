"""Device memory that another API has exported, through `EXT_memory_object_fd`."""

import ctypes
import os

from allocator_core.access.storage import Memory
from allocator_core.backends.gles.api import gl, integers
from allocator_core.backends.gles.commands import TARGET, IndirectUpload, new_buffer
from allocator_core.backends.gles.context import Context
from allocator_core.backends.gles.storage import MirroredStorage
from allocator_core.errors import BackendUnavailableError, KernelError, PluginError


def device_uuid(context: Context) -> bytes:
    if "GL_EXT_memory_object_fd" not in context.extensions:
        raise BackendUnavailableError(
            f"OpaqueFd memory needs GL_EXT_memory_object_fd, which {context.renderer!r} lacks."
        )
    uuid = ctypes.create_string_buffer(gl.GL_UUID_SIZE_EXT)
    context.run(gl.glGetUnsignedBytei_vEXT, gl.GL_DEVICE_UUID_EXT, 0, uuid)
    return uuid.raw


class OpaqueStorage(MirroredStorage):
    """Such a buffer can't be mapped or written by the host, so transfers pass through another."""

    _upload = IndirectUpload

    def _mappable_size(self) -> int:
        return 0

    def _make_buffer(self, context: Context, memory: Memory) -> int:
        imported, name, size = integers(0), new_buffer(), memory.exported_size
        gl.glCreateMemoryObjectsEXT(1, imported)
        try:
            _import(context, imported[0], memory)
            gl.glBufferStorageMemEXT(TARGET, size, imported[0], 0)
            context.check("lay a buffer on imported memory")
        except BaseException as error:
            gl.glDeleteBuffers(1, integers(name))
            gl.glDeleteMemoryObjectsEXT(1, imported)
            if isinstance(error, KernelError) and not context.lost:
                raise PluginError(
                    f"the allocator's descriptor must stand for {size} bytes of "
                    f"{context.renderer!r}, but {error}"
                ) from None
            raise
        self._imported = imported
        context.buffers += 1
        return name

    def release(self) -> None:
        context = self._context
        context.buffers += 1  # The memory object goes after its buffer, and before the context.
        super().release()
        context.delete_buffer(self._imported[0], gl.glDeleteMemoryObjectsEXT)


def _import(context: Context, imported: int, memory: Memory) -> None:
    # The driver takes this descriptor if it succeeds, so it gets a duplicate.
    duplicate = os.dup(memory.handle)
    kind = gl.GL_HANDLE_TYPE_OPAQUE_FD_EXT
    gl.glImportMemoryFdEXT(imported, memory.exported_size, kind, duplicate)
    try:
        context.check("import memory")
    except BaseException:
        os.close(duplicate)
        raise
