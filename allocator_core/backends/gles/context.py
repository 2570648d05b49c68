"""A backend's GL context. It is current only for the length of a call, so any thread can use it."""

import ctypes
import functools
import gc
import sys
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

from allocator_core.backends.gles import displays
from allocator_core.backends.gles.api import egl, gl, integers, words
from allocator_core.backends.gles.commands import Command, plain_buffer, take_error
from allocator_core.backends.gles.forking import is_forked, refuse_if_forked
from allocator_core.backends.gles.switching import Switch, current_context
from allocator_core.errors import (
    AllocatorError,
    BackendUnavailableError,
    KernelError,
    OutOfMemoryError,
)
from allocator_core.system.interrupts import Finaliser, uninterrupted
from allocator_core.system.waiting import Lock

Result = TypeVar("Result")
_LOST = "the GPU was reset, and this backend's buffers are lost. Open another backend."
_PLACEHOLDER_BYTES = 64 << 10


class Context:
    """Whoever has it current holds `lock`, which is the timeline's."""

    def __init__(self, shared: bool, lock: Lock) -> None:
        self.lock = lock
        self.buffers = self.loans = 0  # The context outlives both.
        # A finaliser may not call the driver, so a dropped owner's object waits for the next call.
        self._deleters: dict[weakref.ref[Any], Callable[[], object]] = {}
        self._dropped: list[weakref.ref[Any]] = []
        self.reset_status: Callable[[], int] | None = None
        self.lost = self.ended = False
        # An array can outlive every module. By then the device is idle, and the process cleans up.
        self.is_finalizing = sys.is_finalizing
        self.partner = current_context() if shared else None
        self.handle: int | None = None
        create = displays.create_shared_context if shared else displays.create_context
        try:
            with uninterrupted:
                self.display, self.handle = create()
                self.run(self._set_up)
        except BaseException:
            self.end()
            raise

    def _set_up(self) -> None:
        self.renderer: str = gl.glGetString(gl.GL_RENDERER).decode()
        self.extensions = words(gl.glGetString(gl.GL_EXTENSIONS))
        for vendor in ("EXT", "KHR"):
            if f"GL_{vendor}_robustness" in self.extensions:
                self.reset_status = getattr(gl, f"glGetGraphicsResetStatus{vendor}")
        self.offset_alignment = _limit(gl.GL_SHADER_STORAGE_BUFFER_OFFSET_ALIGNMENT)
        self.largest_block = _limit(gl.GL_MAX_SHADER_STORAGE_BLOCK_SIZE)
        self.most_groups = []
        for axis in range(3):
            count = integers(0)
            gl.glGetIntegeri_v(gl.GL_MAX_COMPUTE_WORK_GROUP_COUNT, axis, count)
            self.most_groups.append(count[0])
        # Bound in place of an empty region, as a block with no buffer may end the program. One
        # byte makes an array's length 0, and a driver that checks no bounds finds zeros behind it.
        name = plain_buffer(_PLACEHOLDER_BYTES, bytes(_PLACEHOLDER_BYTES), gl.GL_DYNAMIC_COPY)
        self.placeholder = name, 0, 1
        self._delete_after(self, functools.partial(gl.glDeleteBuffers, 1, integers(name)))
        self.check("make a buffer")

    def enter(self, switch: Switch) -> None:
        if self.handle is None:
            raise BackendUnavailableError("this backend is closed. Open another.")
        if not switch.enter(self.display, self.handle):
            _set_callers_commands_apart()

    def run(self, function: Callable[..., Result], *arguments: Any) -> Result:
        """Call `function` with this context current, then give the thread back what it had."""
        with self.lock, uninterrupted:
            switch, was_collecting = Switch(), gc.isenabled()
            if was_collecting:  # If not, another thread may be about to turn the collector back on.
                gc.disable()  # A finaliser's GL calls, meant for another context, would go to ours.
            try:
                self.enter(switch)
                while self._dropped:
                    self._deleters.pop(self._dropped.pop())()
                return function(*arguments)
            finally:
                switch.leave()
                if was_collecting:
                    gc.enable()

    def execute(self, command: Command) -> None:
        """Give the driver a command. A refusal is kept in its `failure`, for the next wait."""
        try:
            self.run(self._execute, command)
        except BackendUnavailableError as error:
            command.failure = str(error)

    def _execute(self, command: Command) -> None:
        code = command.execute()
        if command.needs_fence:
            self._add_fence(command)
        if self._was_reset() or code:
            command.failure = self._explain(code, command.action)

    def _add_fence(self, command: Command) -> None:
        """It is EGL's kind and not GL's, so that any thread can wait for it with no context."""
        if sync := egl.eglCreateSyncKHR(self.display, egl.EGL_SYNC_FENCE_KHR, None):
            command.fence = self.display, sync
            self._delete_after(command, functools.partial(egl.eglDestroySyncKHR, *command.fence))
            gl.glFlush()  # A fence that never gets to the device is never reached.
        else:
            gl.glFinish()

    def _delete_after(self, owner: object, delete: Callable[[], object]) -> None:
        self._deleters[weakref.ref(owner, self._dropped.append)] = delete

    def _was_reset(self) -> bool:
        """The driver tells only until the reset is over."""
        if self.reset_status is not None and self.reset_status():
            self.lost = True
        return self.lost

    def _explain(self, code: int, action: str) -> str:
        if self.lost or code == gl.GL_CONTEXT_LOST_KHR:
            self.lost = True
            return _LOST
        reason = "GL_OUT_OF_MEMORY" if code == gl.GL_OUT_OF_MEMORY else f"GL error {code:#x}"
        return f"the driver refused to {action} ({reason})."

    def check(self, action: str) -> None:
        """Inside `run`: raise if a call since the last check was refused."""
        code = take_error()
        if not self._was_reset() and code == gl.GL_OUT_OF_MEMORY:
            raise OutOfMemoryError(f"GL_OUT_OF_MEMORY when the driver was to {action}")
        if code or self.lost:
            raise KernelError(self._explain(code, action))

    def check_for_reset(self) -> None:
        """Raise if there was one. It makes every fence look reached."""
        with self.lock:
            if self.reset_status and self.handle is not None and not self.is_finalizing():
                try:
                    self.run(self._was_reset)
                except BackendUnavailableError as error:
                    raise KernelError(str(error)) from None
        self.refuse_if_lost()

    def refuse_if_lost(self) -> None:
        if self.lost:
            raise KernelError(_LOST)

    def refuse_unrelated_context(self) -> None:
        """There a buffer's name would mean one of the caller's own buffers."""
        current = current_context()
        if current and current != self.handle and not self.partner:
            raise AllocatorError(
                "this buffer's name means nothing in the GL context that is current. Use it inside "
                "`with backend.make_current():`, or open the backend with share_context=True."
            )

    def finish_partner(self) -> None:
        """Wait for the context that shares with ours, if it is this thread's current one."""
        if self.partner and egl.eglGetCurrentContext() == self.partner:
            self.finish_current()

    def finish_current(self) -> None:
        """`glFinish` in the current context, as a wait that Ctrl-C ends."""
        with uninterrupted:
            self._add_fence(marker := Command())
        marker.wait()

    def create_program(self, owner: object) -> int:
        """Inside `run`. It is deleted once `owner` has gone."""
        name: int = gl.glCreateProgram()
        self._delete_after(owner, functools.partial(gl.glDeleteProgram, name))
        return name

    def delete_buffer(self, name: int, delete: Any = None) -> None:
        """`delete` is for another kind of object that counts among the `buffers`."""
        if not self.is_finalizing():
            with uninterrupted, self.lock:
                self.buffers -= 1
                self.run(delete or gl.glDeleteBuffers, 1, integers(name))
                if self.ended:
                    self.end()

    def end(self) -> None:
        """Destroy the context, now or when its last buffer or loan has gone."""
        self.ended = True
        if self.is_finalizing():
            return
        with uninterrupted, self.lock:
            if self.handle is not None and not self.buffers and not self.loans:
                try:
                    self.run(self._delete_all)
                finally:
                    handle, self.handle = self.handle, None
                    egl.eglDestroyContext(self.display, handle)

    def _delete_all(self) -> None:
        """Fences would last as long as the display does, and the rest as long as a partner."""
        while self._deleters:
            reference, delete = self._deleters.popitem()
            if isinstance(owner := reference(), Command):
                owner.fence = None
            delete()


class LentContext:
    """A `with` block that keeps the context current on this thread, for the caller's commands."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._switches: list[Switch] = []

    def __enter__(self) -> None:
        refuse_if_forked()
        context, depth = self._context, len(self._switches)
        try:
            with context.lock:
                context.finish_partner()
                with uninterrupted:
                    context.lock.__enter__()  # Once more, for the length of the block.
                    context.loans += 1
                    self._switches.append(Switch())
                    context.enter(self._switches[-1])
        except BaseException:
            if len(self._switches) > depth:
                self._give_back()
            raise

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        if self._switches and not is_forked():
            try:
                _set_callers_commands_apart()
                if self._context.partner:
                    self._context.finish_current()
            finally:
                self._give_back()

    @Finaliser
    def __del__(self) -> None:
        # Ctrl-C can come as `__exit__` begins, and on Python 3.14 between entry and the block.
        if self._switches and self._context.lock.is_mine():
            self.__exit__(None, None, None)

    def _give_back(self) -> None:
        context = self._context
        with uninterrupted:
            try:
                context.loans -= 1
                self._switches.pop().leave()
                if context.ended:
                    context.end()
            finally:
                context.lock.leave()


def _set_callers_commands_apart() -> None:
    """Ours must see what their shaders wrote, and not take the blame for their errors."""
    gl.glMemoryBarrier(gl.GL_ALL_BARRIER_BITS)
    take_error()


def _limit(name: int) -> int:
    value = (ctypes.c_int64 * 1)()
    gl.glGetInteger64v(name, value)
    return int(value[0])
