# cython: language_level=3, annotation_typing=False, infer_types=True, binding=False
"""A backend's GL context, which is current only for the length of each call."""

import collections
import contextlib
import ctypes
import sys
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import cython

from allocator_core.backends.gles import displays
from allocator_core.backends.gles.api import egl, gl, integers, words
from allocator_core.backends.gles.fences import Download, Fence, destroy_dropped_fences
from allocator_core.backends.gles.forking import is_forked
from allocator_core.backends.gles.switching import current_context
from allocator_core.errors import (
    AllocatorError,
    BackendUnavailableError,
    KernelError,
    OutOfMemoryError,
)

if not cython.compiled:  # the .pxd imports these
    from allocator_core.backends.gles.entry_points import calls
    from allocator_core.backends.gles.switching import Switch
    from allocator_core.memory.timeline import Timeline

Result = TypeVar("Result")
_ALL_BARRIERS = gl.GL_ALL_BARRIER_BITS


class Context(Timeline):
    """The context's commands are the backend's one in-order queue. `lock` guards it."""

    survives_fork = False

    def __init__(self, shared: bool) -> None:
        Timeline.__init__(self)
        create = displays.create_shared_context if shared else displays.create_context
        self.display, handle = create()
        self._partner = current_context() if shared else None
        self.has_foreign_queues = shared
        self._lost = False
        self._unconfirmed: collections.deque[Fence] = collections.deque()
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
        # Without either extension, `int()` stands for GL_NO_ERROR.
        self._reset_status: Callable[[], int] = int
        for vendor in ("EXT", "KHR"):
            if f"GL_{vendor}_robustness" in self.extensions:
                self._reset_status = getattr(gl, f"glGetGraphicsResetStatus{vendor}")
        self.offset_alignment = _limit(gl.GL_SHADER_STORAGE_BUFFER_OFFSET_ALIGNMENT)
        self.largest_block = _limit(gl.GL_MAX_SHADER_STORAGE_BLOCK_SIZE)
        self.most_groups = []
        for axis in range(3):
            count = integers(0)
            gl.glGetIntegeri_v(gl.GL_MAX_COMPUTE_WORK_GROUP_COUNT, axis, count)
            self.most_groups.append(count[0])

    def run(self, function: Callable[..., Result], *arguments: Any) -> Result:
        """Call `function` with this context current, then give the thread back what it had."""
        switch = Switch()
        with self.lock:
            try:
                self._enter(switch)
                return function(*arguments)
            finally:
                switch.leave()

    def _enter(self, switch: Switch) -> int:
        if self.handle is None:
            raise BackendUnavailableError("this backend is closed. Open another.")
        if not switch.enter(self.display, self.handle):
            _set_callers_commands_apart()
        return 0

    @contextlib.contextmanager
    def lent(self) -> Iterator[None]:
        """Keep the context current on this thread, for the caller's own commands."""
        switch = Switch()
        with self.lock:
            # Closing the backend inside the block mustn't end the context.
            self.users += 1
            try:
                self.mark_foreign_queues()
                self._enter(switch)
                try:
                    yield
                finally:
                    if not is_forked():
                        _set_callers_commands_apart()
                        if self.has_foreign_queues:
                            gl.glFinish()
            finally:
                if not is_forked():
                    switch.leave()
                    self._drop_user()

    def fence(self) -> Fence:
        """Inside `run`: make the commands so far visible to all later ones and to the host."""
        calls.glMemoryBarrier(_ALL_BARRIERS)
        fence = Fence(self.display)
        self._unconfirmed.append(fence)
        # Asking now, while the context is current, saves a switch for each fence that is over.
        self._confirm_fences()
        return fence

    def _confirm_fences(self) -> None:
        reached = []
        while self._unconfirmed and self._unconfirmed[0].is_done():
            reached.append(self._unconfirmed.popleft())
        if reached and not self._was_reset():
            for fence in reached:
                fence.genuine = True

    def _was_reset(self) -> bool:
        """Inside `run`. The driver tells only until the reset is over."""
        if self._reset_status():
            self._lost = True
        return self._lost

    def refuse_if_lost(self) -> None:
        if self._lost:
            raise KernelError(
                "the GPU was reset, and this backend's buffers are lost. Open another backend."
            )

    def check(self, action: str) -> None:
        """Inside `run`: raise if a command since the last check was refused."""
        code = gl.glGetError()
        if code or self._lost:
            _clear_errors()
            self._lost = self._was_reset() or code == gl.GL_CONTEXT_LOST_KHR
            self.refuse_if_lost()
            if code == gl.GL_OUT_OF_MEMORY:
                raise OutOfMemoryError(f"GL_OUT_OF_MEMORY when the driver was to {action}")
            raise KernelError(f"the driver refused to {action} (GL error {code:#x}).")

    def check_for_reset(self) -> None:
        """Inside `run`."""
        self._was_reset()
        self.refuse_if_lost()

    def refuse_unrelated_context(self) -> None:
        """There a buffer's name would mean one of the caller's own buffers."""
        current = current_context()
        if current and current != self.handle and not self.has_foreign_queues:
            raise AllocatorError(
                "this buffer's name means nothing in the GL context that is current. Use it inside "
                "`with backend.make_current():`, or open the backend with share_context=True."
            )

    def mark_foreign_queues(self) -> list[Fence]:
        """A thread can reach only its own current context."""
        if self._partner and egl.eglGetCurrentContext() == self._partner:
            gl.glFinish()
        return []

    def hold_foreign_queues(self, event: Fence | Download) -> None:
        self.wait_quietly(event)

    def defer_download(self, after: Fence, copy: Callable[[], object]) -> Download:
        download = Download(after, copy, self.lock)
        self._downloads = [*(other for other in self._downloads if other.pending), download]
        return download

    def pending_transfers(self) -> list[Download]:
        return [download for download in self._downloads if download.pending]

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
        if not event.is_done():
            return False
        fence = event if isinstance(event, Fence) else event.after
        if not fence.genuine and self.handle is not None and not self._is_finalizing():
            self.run(self._confirm_fences)
            self.refuse_if_lost()
        return True

    def wait_for(self, event: Fence | Download) -> None:
        event.wait()
        self.is_done(event)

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
                self._unconfirmed.clear()
                destroy_dropped_fences()
                egl.eglDestroyContext(self.display, handle)


def _set_callers_commands_apart() -> None:
    """Ours must see what their shaders wrote, and not take the blame for their errors."""
    calls.glMemoryBarrier(_ALL_BARRIERS)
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
