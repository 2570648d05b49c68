# cython: language_level=3, annotation_typing=False, infer_types=True, binding=False
"""A backend's GL context, which its worker has current unless another thread borrows it."""

from __future__ import annotations

import contextlib
import ctypes
import sys
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import cython

from allocator_core.backends.gles import displays
from allocator_core.backends.gles.api import address_of, egl, gl, integers, words
from allocator_core.backends.gles.forking import is_forked, refuse_if_forked
from allocator_core.backends.gles.switching import current_context
from allocator_core.errors import (
    AllocatorError,
    BackendUnavailableError,
    KernelError,
    OutOfMemoryError,
)

if not cython.compiled:  # the .pxd imports these
    from allocator_core.backends.gles.command_queue import CommandQueue
    from allocator_core.backends.gles.commands import set_callers_commands_apart, take_error
    from allocator_core.backends.gles.switching import Switch
    from allocator_core.backends.gles.worker import Worker
    from allocator_core.system.lock import Lock

Result = TypeVar("Result")
_LOST = "the GPU was reset, and this backend's buffers are lost. Open another backend."


class Context:
    def __init__(self, shared: bool, lock: Lock) -> None:
        self._lock = lock
        create = displays.create_shared_context if shared else displays.create_context
        self.display, handle = create()
        self._partner = current_context() if shared else None
        self.queue = CommandQueue()
        self.worker = Worker(self.queue, self.display, handle)
        self.handle: int | None = handle
        self.users = 0  # buffers and `lent` blocks, which the context must outlive
        self.dropped_programs: list[int] = []
        self._dropped_buffers: list[int] = []
        self.shared_buffers: set[int] = set()  # those that the partner knows by name
        self.was_lent = False  # since the last marker, so the caller's commands may be running
        self._ended = False
        # An array can outlive every module. By then the device is idle, and the process cleans up.
        self.is_finalizing = sys.is_finalizing
        try:
            self.run(self._describe)
        except BaseException:
            self.end()
            raise

    def _describe(self) -> None:
        self.renderer: str = gl.glGetString(gl.GL_RENDERER).decode()
        self.extensions = words(gl.glGetString(gl.GL_EXTENSIONS))
        for vendor in ("EXT", "KHR"):
            if f"GL_{vendor}_robustness" in self.extensions:
                status = getattr(gl, f"glGetGraphicsResetStatus{vendor}")
                self.queue.reset_status = address_of(status)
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
        with self._lock:
            self.worker.ask_for_context()
            try:
                self._enter(switch)
                if self._dropped_buffers:
                    self._delete_dropped_buffers()
                return function(*arguments)
            finally:
                self._leave(switch)

    def _enter(self, switch: Switch) -> int:
        self.worker.wait_for_context()
        if self.handle is None:
            raise BackendUnavailableError("this backend is closed. Open another.")
        if not switch.enter(self.display, self.handle):
            set_callers_commands_apart()
        return 0

    def _leave(self, switch: Switch) -> int:
        try:
            switch.leave()
        finally:
            self.worker.return_context()
        return 0

    @contextlib.contextmanager
    def lent(self) -> Iterator[None]:
        """Keep the context current on this thread, for the caller's own commands."""
        refuse_if_forked()
        switch = Switch()
        with self._lock:
            # Closing the backend inside the block mustn't end the context.
            self.users += 1
            self.worker.ask_for_context()
            try:
                self.finish_partner()
                self._enter(switch)
                self.queue.catch_up(False)
                try:
                    yield
                finally:
                    if not is_forked():
                        set_callers_commands_apart()
                        if self._partner:
                            gl.glFinish()
            finally:
                if not is_forked():
                    self.was_lent = True
                    self._leave(switch)
                    self._drop_user()

    def catch_up(self, wait: bool) -> int:
        """Do the worker's job on this thread."""
        self.run(self._catch_up, wait)
        return 0

    def _catch_up(self, wait: bool) -> None:
        self.queue.catch_up(wait)

    def check(self, action: str) -> None:
        """Inside `run`: raise if a call since the last check was refused."""
        code = take_error()
        if self.queue.was_reset():
            raise KernelError(_LOST)
        if code == gl.GL_OUT_OF_MEMORY:
            raise OutOfMemoryError(f"GL_OUT_OF_MEMORY when the driver was to {action}")
        if code:
            raise self.failure(code, action)

    def failure(self, code: int, action: str) -> KernelError:
        if code == gl.GL_CONTEXT_LOST_KHR:
            self.queue.lost = True
            return KernelError(_LOST)
        if code == gl.GL_OUT_OF_MEMORY:
            return KernelError(f"the driver refused to {action} (GL_OUT_OF_MEMORY).")
        return KernelError(f"the driver refused to {action} (GL error {code:#x}).")

    def refuse_if_lost(self) -> None:
        if self.queue.lost:
            raise KernelError(_LOST)

    def refuse_unrelated_context(self) -> None:
        """There a buffer's name would mean one of the caller's own buffers."""
        current = current_context()
        if current and current != self.handle and not self._partner:
            raise AllocatorError(
                "this buffer's name means nothing in the GL context that is current. Use it inside "
                "`with backend.make_current():`, or open the backend with share_context=True."
            )

    def finish_partner(self) -> None:
        """Wait for the context that shares with ours, if it is this thread's current one."""
        if self._partner and egl.eglGetCurrentContext() == self._partner:
            gl.glFinish()

    def delete_buffer(self, name: int) -> None:
        if not self.is_finalizing():
            with self._lock:
                self.shared_buffers.discard(name)
                # If Ctrl-C ends the wait for the context, the next `run` deletes it.
                self._dropped_buffers.append(name)
                try:
                    self.run(self._delete_dropped_buffers)
                finally:
                    self._drop_user()

    def _delete_dropped_buffers(self) -> None:
        while self._dropped_buffers:
            gl.glDeleteBuffers(1, integers(self._dropped_buffers.pop()))

    def _drop_user(self) -> None:
        self.users -= 1
        if self._ended:
            self.end()

    def end(self) -> None:
        with self._lock:
            self._ended = True
            self.worker.stop()
            if self.handle is not None and not self.users and not self.is_finalizing():
                handle, self.handle = self.handle, None
                egl.eglDestroyContext(self.display, handle)


def _limit(name: int) -> int:
    value = (ctypes.c_int64 * 1)()
    gl.glGetInteger64v(name, value)
    return int(value[0])
