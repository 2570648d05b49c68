# cython: language_level=3, annotation_typing=False
"""A backend's GL context, which is current only for the length of each call."""

import contextlib
import ctypes
import sys
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from allocator_core.backends.gles import displays
from allocator_core.backends.gles.api import egl, gl, integers, words
from allocator_core.backends.gles.fences import Download, Fence, destroy_dropped_fences
from allocator_core.backends.gles.forking import is_forked
from allocator_core.backends.gles.switching import Undo, restore, switch
from allocator_core.errors import BackendUnavailableError, KernelError, OutOfMemoryError
from allocator_core.memory.timeline import Timeline

Result = TypeVar("Result")


class Context(Timeline):
    """The context's commands are the backend's one in-order queue. `lock` guards it."""

    survives_fork = False

    def __init__(self) -> None:
        super().__init__()
        self.display, handle = displays.create_context()
        self.handle: int | None = handle
        self.users = 0  # buffers and `lent` blocks, which the context must outlive
        self.dropped_programs: list[int] = []
        self._downloads: list[Download] = []
        self._ended = False
        # An array can outlive every module. By then the device is idle, and the process cleans up.
        self._is_finalizing = sys.is_finalizing
        self.run(self._describe)

    def _describe(self) -> None:
        self.renderer: str = gl.glGetString(gl.GL_RENDERER).decode()
        self.extensions = words(gl.glGetString(gl.GL_EXTENSIONS))
        self.offset_alignment = _limit(gl.GL_SHADER_STORAGE_BUFFER_OFFSET_ALIGNMENT)
        self.largest_block = _limit(gl.GL_MAX_SHADER_STORAGE_BLOCK_SIZE)
        self.most_groups = []
        for axis in range(3):
            count = integers(0)
            gl.glGetIntegeri_v(gl.GL_MAX_COMPUTE_WORK_GROUP_COUNT, axis, count)
            self.most_groups.append(count[0])

    def run(self, function: Callable[..., Result], *arguments: Any) -> Result:
        """Call `function` with this context current, then give the thread back what it had."""
        undo: Undo = []
        with self.lock:
            try:
                self._enter(undo)
                return function(*arguments)
            finally:
                restore(undo)

    def _enter(self, undo: Undo) -> None:
        if self.handle is None:
            raise BackendUnavailableError("this backend is closed. Open another.")
        if not switch(self.display, self.handle, undo):
            _set_callers_commands_apart()

    @contextlib.contextmanager
    def lent(self) -> Iterator[None]:
        """Keep the context current on this thread, for the caller's own commands."""
        undo: Undo = []
        with self.lock:
            # Closing the backend inside the block mustn't end the context.
            self.users += 1
            try:
                self._enter(undo)
                undo.append((_set_callers_commands_apart, ()))
                yield
            finally:
                if not is_forked():
                    restore(undo)
                    self._drop_user()

    def fence(self) -> Fence:
        """Inside `run`: make the commands so far visible to all later ones and to the host."""
        gl.glMemoryBarrier(gl.GL_ALL_BARRIER_BITS)
        return Fence(self.display)

    def defer_download(self, after: Fence, copy: Callable[[], object]) -> Download:
        download = Download(after, copy, self.lock)
        self._downloads = [*(other for other in self._downloads if other.pending), download]
        return download

    def finish_downloads(self) -> None:
        """Until they have landed, an upload of the same bytes would undo a kernel's writes."""
        for download in self._downloads:
            self.wait_quietly(download)

    def enqueue_marker(self, wait_for: list[Download]) -> Fence | Download | None:
        if self.handle is None or self._is_finalizing():
            return None
        fence = self.run(self.fence)
        if not wait_for:
            return fence
        return Download(fence, lambda: list(map(self.wait_for, wait_for)), self.lock)

    def is_done(self, event: Fence | Download) -> bool:
        return event.is_done()

    def wait_for(self, event: Fence | Download) -> None:
        event.wait()

    def delete_buffer(self, name: int) -> None:
        if not self._is_finalizing():
            with self.lock:
                self.run(gl.glDeleteBuffers, 1, integers(name))
                self._drop_user()

    def _drop_user(self) -> None:
        self.users -= 1
        if self._ended:
            self.end()

    def end(self) -> None:
        with self.lock:
            self._ended = True
            if self.handle is not None and not self.users and not self._is_finalizing():
                handle, self.handle = self.handle, None
                destroy_dropped_fences()
                egl.eglDestroyContext(self.display, handle)


def check(action: str) -> None:
    """Inside `run`: raise if a command since the last check was refused."""
    code = gl.glGetError()
    if code:
        _clear_errors()
        if code == gl.GL_OUT_OF_MEMORY:
            raise OutOfMemoryError(f"GL_OUT_OF_MEMORY when the driver was to {action}")
        raise KernelError(f"the driver refused to {action} (GL error {code:#x}).")


def _set_callers_commands_apart() -> None:
    """Ours must see what their shaders wrote, and not take the blame for their errors."""
    gl.glMemoryBarrier(gl.GL_ALL_BARRIER_BITS)
    _clear_errors()


def _clear_errors() -> None:
    # There may be a flag for each kind of error, and a lost context's never clears.
    for _ in range(8):
        if not gl.glGetError():
            return


def _limit(name: int) -> int:
    value = (ctypes.c_int64 * 1)()
    gl.glGetInteger64v(name, value)
    return int(value[0])
