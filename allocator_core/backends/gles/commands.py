"""The GL calls of each command. `Context.execute` makes them, with the context current."""

import ctypes
from collections.abc import Sequence
from typing import Any, TypeAlias

from allocator_core.backends.gles.api import egl, gl, integers

Range: TypeAlias = tuple[int, int, int]
"""A buffer's name, an offset and a size."""
Groups: TypeAlias = tuple[int, int, int]

WORD = 4
# Binding to these disturbs nothing that a draw or a dispatch depends on.
_SOURCE, TARGET = gl.GL_COPY_READ_BUFFER, gl.GL_COPY_WRITE_BUFFER
_SLICE_NANOSECONDS = 10_000_000


def whole_words(size: int) -> int:
    return (size + 3) & ~3


def take_error() -> int:
    """The current context's first error, or 0. Clears the others."""
    first: int = gl.glGetError()
    # There may be a flag for each kind of error, and a lost context's never clears.
    for _ in range(8 if first else 0):
        if not gl.glGetError():
            break
    return first


class Command:
    """Also the timeline's event. By itself a marker, which ends after all that came before."""

    action = "mark its commands"
    needs_fence = True
    number = 0  # its place on the timeline, from 1
    failure: str | None = None
    prerequisites: Sequence["Command"] = ()  # it fails if one of them did
    fence: tuple[int, int] | None = None  # a display and a sync object, until it is reached

    def execute(self) -> int:
        """Make the GL calls in the current context, and return GL's error or 0."""
        return 0

    def is_reached(self) -> bool:
        """Whether the device has got past the command."""
        if (fence := self.fence) is not None:
            status = integers(0)
            if not egl.eglGetSyncAttribKHR(*fence, egl.EGL_SYNC_STATUS_KHR, status):
                self.failure = self.failure or "the driver refused to wait for the device."
            if status[0] != egl.EGL_UNSIGNALED_KHR:
                self.fence = None
        return self.fence is None

    def wait(self) -> None:
        """The driver wakes us the moment that it ends. Between slices, Ctrl-C gets through."""
        while not self.is_reached() and (fence := self.fence) is not None:
            egl.eglClientWaitSyncKHR(*fence, 0, _SLICE_NANOSECONDS)


class Dispatch(Command):
    action = "launch a kernel"

    def __init__(self, program: int, groups: Groups) -> None:
        self.program, self.groups = program, groups
        self.bindings: dict[int, Range] = {}
        self.uniforms: list[tuple[Any, bytes]] = []

    def execute(self) -> int:
        gl.glUseProgram(self.program)
        for index, bound in self.bindings.items():
            gl.glBindBufferRange(gl.GL_SHADER_STORAGE_BUFFER, index, *bound)
        for uniform, values in self.uniforms:
            uniform.set(values)
        # A dispatch after a refused binding would run on the last launch's memory.
        if error := take_error():
            return error
        gl.glDispatchCompute(*self.groups)
        gl.glMemoryBarrier(gl.GL_ALL_BARRIER_BITS)
        return take_error()


def _copy(target: int, target_offset: int, source: int, source_offset: int, size: int) -> int:
    gl.glBindBuffer(_SOURCE, source)
    gl.glBindBuffer(TARGET, target)
    gl.glCopyBufferSubData(_SOURCE, TARGET, source_offset, target_offset, size)
    return take_error()


def new_buffer() -> int:
    """A name with no memory yet, bound to `TARGET`."""
    names = integers(0)
    gl.glGenBuffers(1, names)
    gl.glBindBuffer(TARGET, names[0])
    return int(names[0])


def plain_buffer(size: int, contents: int | bytes | None, usage: int) -> int:
    name = new_buffer()
    gl.glBufferData(TARGET, size, contents, usage)
    return name


class Copy(Command):
    action = "copy between buffers"

    def __init__(self, target: tuple[Range, int], source: tuple[Range, int], size: int) -> None:
        self.target = target[0][0], target[0][1] + target[1]
        self.source = source[0][0], source[0][1] + source[1]
        self.size = size

    def execute(self) -> int:
        return _copy(*self.target, *self.source, self.size)


class Transfer(Command):
    """A copy between a range of a buffer and the host's bytes at `address`."""

    needs_fence = False  # The driver is done with the host's bytes when its calls return.

    def __init__(self, name: int, offset: int, size: int, address: int) -> None:
        self.name, self.offset, self.size, self.address = name, offset, size, address


class Upload(Transfer):
    action = "write to a buffer"

    def execute(self) -> int:
        gl.glBindBuffer(TARGET, self.name)
        gl.glBufferSubData(TARGET, self.offset, self.size, self.address)
        return take_error()


class IndirectUpload(Upload):
    """For a buffer on imported memory, which only the device may write."""

    def execute(self) -> int:
        scratch = plain_buffer(self.size, self.address, gl.GL_STREAM_DRAW)
        error = _copy(self.name, self.offset, scratch, 0, self.size)
        gl.glDeleteBuffers(1, integers(scratch))
        return error


class Download(Transfer):
    action = "read from a buffer"

    def __init__(
        self, name: int, offset: int, size: int, address: int, whole: int, after: Command | None
    ) -> None:
        super().__init__(name, offset, size, address)
        # To map any part for reading, NVIDIA's driver may move the whole buffer.
        self.is_small_part = 16 * size <= whole or not whole  # 0 if it can't be mapped at all
        self.after = after
        self.keep: object = None  # the owner of the host's bytes, until they are written

    def execute(self) -> int:
        if not self.address:  # Made already, so the memory may have gone.
            return 0
        scratch = self.is_small_part and plain_buffer(self.size, None, gl.GL_STREAM_READ)
        # The copy fails if the device has no room for it.
        if scratch and not _copy(scratch, 0, self.name, self.offset, self.size):
            error = self._read(scratch, 0)
        else:
            error = self._read(self.name, self.offset)
        if scratch:
            gl.glDeleteBuffers(1, integers(scratch))
        self.address, self.keep = 0, None
        return error

    def _read(self, name: int, offset: int) -> int:
        gl.glBindBuffer(TARGET, name)
        mapped = gl.glMapBufferRange(TARGET, offset, self.size, gl.GL_MAP_READ_BIT)
        if not mapped:
            return take_error() or int(gl.GL_OUT_OF_MEMORY)
        ctypes.memmove(self.address, mapped, self.size)
        if not gl.glUnmapBuffer(TARGET):  # The contents were lost while mapped.
            return take_error() or int(gl.GL_INVALID_OPERATION)
        return 0
