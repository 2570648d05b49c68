# cython: language_level=3, annotation_typing=False, infer_types=True, binding=False
# cython: freethreading_compatible=False
# cython: auto_pickle=False
"""The GL calls of each command.

They are compiled so that no Python code runs among them. A signal handler would cut a command in
half, and a finaliser's GL calls, meant for the caller's context, would go to ours.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import cython
from cython.cimports.cpython.exc import PyErr_CheckSignals
from cython.cimports.libc.string import memcpy

from allocator_core.backends.gles import forking
from allocator_core.backends.gles.api import egl, gl
from allocator_core.system import lifecycle

if not cython.compiled:  # the .pxd imports it
    from allocator_core.backends.gles.entry_points import calls

Range: TypeAlias = tuple[int, int, int]
"""A buffer's name, an offset and a size."""
Groups: TypeAlias = tuple[int, int, int]

WORD = 4
_STORAGE = gl.GL_SHADER_STORAGE_BUFFER
_SOURCE, _TARGET = gl.GL_COPY_READ_BUFFER, gl.GL_COPY_WRITE_BUFFER
_READ, _READ_ONCE, _ALL_BARRIERS = gl.GL_MAP_READ_BIT, gl.GL_STREAM_READ, gl.GL_ALL_BARRIER_BITS
_WRITTEN_ONCE = gl.GL_STREAM_DRAW
_OUT_OF_MEMORY, _INVALID_OPERATION = gl.GL_OUT_OF_MEMORY, gl.GL_INVALID_OPERATION
_FENCE, _TIMEOUT = egl.EGL_SYNC_FENCE_KHR, egl.EGL_TIMEOUT_EXPIRED_KHR
_SLICE_NANOSECONDS = 10_000_000
_is_forked = False  # in C, as a command can outlive every module


def whole_words(size: int) -> int:
    return (size + 3) & ~3


def take_error() -> int:
    """The current context's first error, or 0. Clears the others."""
    first: int = calls.glGetError()
    # There may be a flag for each kind of error, and a lost context's never clears.
    for _ in range(8 if first else 0):
        if not calls.glGetError():
            break
    return first


def set_callers_commands_apart() -> None:
    """Ours must see what their shaders wrote, and not take the blame for their errors."""
    calls.glMemoryBarrier(_ALL_BARRIERS)
    take_error()


class Command:
    """Also the timeline's event. By itself a marker, which ends after all that came before."""

    action = "mark its commands"

    if TYPE_CHECKING:
        number: int  # its place on the timeline, from 1
        failure: str | None
        prerequisites: Sequence[Command] | None  # it fails if one of them did

    def __dealloc__(self) -> None:
        if self.fence and not _is_forked:
            calls.eglDestroySyncKHR(self.display, self.fence)

    def execute(self) -> int:
        """Make the GL calls in the current context, and return GL's error or 0."""
        return 0

    def make_fence(self, display: int) -> None:
        """It is EGL's kind and not GL's, so that any thread can wait for it with no context."""
        self.display = display
        self.fence: int = calls.eglCreateSyncKHR(display, _FENCE, cython.NULL)
        if self.fence:
            calls.glFlush()  # A fence that never gets to the device is never reached.
        else:
            with cython.nogil:
                calls.glFinish()

    def is_reached(self) -> bool:
        """Whether the device has got past the command."""
        return not self.fence or self._ask(0)

    def wait(self) -> None:
        """The driver wakes us the moment that it ends. Between slices, Ctrl-C gets through."""
        reached = self.is_reached()
        while not reached:
            PyErr_CheckSignals()
            with cython.nogil:
                reached = self._ask(_SLICE_NANOSECONDS)

    def _ask(self, nanoseconds: int) -> bool:
        status = calls.eglClientWaitSyncKHR(self.display, self.fence, 0, nanoseconds)
        if not status:
            with cython.gil:
                self.failure = self.failure or "the driver refused to wait for the device."
        return status != _TIMEOUT  # type: ignore[no-any-return]


class Dispatch(Command):
    action = "launch a kernel"

    def __init__(
        self,
        program: int,
        groups: Groups,
        bindings: list[tuple[int, Range]],
        uniforms: list[tuple[Any, bytes]],
    ) -> None:
        self.program, self.bindings, self.uniforms = program, bindings, uniforms
        self.x, self.y, self.z = groups

    def execute(self) -> int:
        calls.glUseProgram(self.program)
        for index, (name, offset, size) in self.bindings:
            calls.glBindBufferRange(_STORAGE, index, name, offset, size)
        for uniform, values in self.uniforms:
            setter, location, length = uniform.setter, uniform.location, uniform.length
            if uniform.is_matrix:
                cython.cast("SetMatrices", setter)(location, length, False, values)
            else:
                cython.cast("SetVectors", setter)(location, length, values)
        # A dispatch after a refused binding would run on the last launch's memory.
        if error := take_error():
            return error
        with cython.nogil:
            calls.glDispatchCompute(self.x, self.y, self.z)
        calls.glMemoryBarrier(_ALL_BARRIERS)
        return take_error()


class Copy(Command):
    action = "copy between buffers"

    def __init__(self, target: tuple[Range, int], source: tuple[Range, int], size: int) -> None:
        self.target, self.target_offset = target[0][0], target[0][1] + target[1]
        self.source, self.source_offset = source[0][0], source[0][1] + source[1]
        self.size = size

    def execute(self) -> int:
        with cython.nogil:
            calls.glBindBuffer(_SOURCE, self.source)
            calls.glBindBuffer(_TARGET, self.target)
            calls.glCopyBufferSubData(
                _SOURCE, _TARGET, self.source_offset, self.target_offset, self.size
            )
        return take_error()


class Transfer(Command):
    """A copy between a range of a buffer and the host's bytes at `address`."""

    def __init__(self, name: int, offset: int, size: int, address: int) -> None:
        self.name, self.offset, self.size = name, offset, size
        self.host = cython.cast(cython.p_void, cython.cast(cython.size_t, address))

    def make_fence(self, display: int) -> None:
        """It needs none: the driver is done with the host's bytes when its calls return."""


class Upload(Transfer):
    action = "write to a buffer"

    def execute(self) -> int:
        with cython.nogil:
            calls.glBindBuffer(_TARGET, self.name)
            calls.glBufferSubData(_TARGET, self.offset, self.size, self.host)
        return take_error()


class IndirectUpload(Upload):
    """For a buffer on imported memory, which only the device may write."""

    def execute(self) -> int:
        scratch = cython.declare(cython.uint, 0)
        with cython.nogil:
            calls.glGenBuffers(1, cython.address(scratch))
            calls.glBindBuffer(_SOURCE, scratch)
            calls.glBufferData(_SOURCE, self.size, self.host, _WRITTEN_ONCE)
            calls.glBindBuffer(_TARGET, self.name)
            calls.glCopyBufferSubData(_SOURCE, _TARGET, 0, self.offset, self.size)
            calls.glDeleteBuffers(1, cython.address(scratch))
        return take_error()


class Download(Transfer):
    action = "read from a buffer"

    def __init__(
        self, name: int, offset: int, size: int, address: int, whole: int, after: Command | None
    ) -> None:
        Transfer.__init__(self, name, offset, size, address)
        # To map any part for reading, NVIDIA's driver may move the whole buffer.
        self.is_small_part = 16 * size <= whole or not whole  # 0 if it can't be mapped at all
        self.after = after
        self.keep: object = None  # the owner of the host's bytes, until they are written

    def execute(self) -> int:
        if not self.host:  # Made already, so the memory may have gone.
            return 0
        scratch = cython.declare(cython.uint, 0)
        with cython.nogil:
            if self.is_small_part:
                calls.glGenBuffers(1, cython.address(scratch))
            if scratch and self._copy_to(scratch):
                error = self._read(scratch, 0)
            else:
                error = self._read(self.name, self.offset)
            if scratch:
                calls.glDeleteBuffers(1, cython.address(scratch))
        self.host, self.keep = cython.NULL, None
        return error

    def _copy_to(self, scratch: int) -> bool:
        """False if the device has no room for a copy."""
        calls.glBindBuffer(_SOURCE, self.name)
        calls.glBindBuffer(_TARGET, scratch)
        calls.glBufferData(_TARGET, self.size, cython.NULL, _READ_ONCE)
        calls.glCopyBufferSubData(_SOURCE, _TARGET, self.offset, 0, self.size)
        return not take_error()

    def _read(self, name: int, offset: int) -> int:
        calls.glBindBuffer(_TARGET, name)
        mapped = calls.glMapBufferRange(_TARGET, offset, self.size, _READ)
        if not mapped:
            return take_error() or _OUT_OF_MEMORY
        memcpy(self.host, mapped, self.size)
        if not calls.glUnmapBuffer(_TARGET):  # The contents were lost while mapped.
            return take_error() or _INVALID_OPERATION
        return 0


def _note_fork() -> None:
    global _is_forked
    _is_forked = forking.is_forked()


lifecycle.at_fork(in_child=_note_fork)
