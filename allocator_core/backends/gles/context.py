# cython: language_level=3, annotation_typing=False, infer_types=True, binding=False
# cython: freethreading_compatible=False
# cython: auto_pickle=False
"""A backend's GL context. It is current only for the length of a call, so any thread can use it.

This is compiled so that Ctrl-C can't come between making it current and undoing that.
"""

from __future__ import annotations

import ctypes
import sys
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

import cython

from allocator_core.backends.gles import displays
from allocator_core.backends.gles.api import address_of, egl, gl, integers, words
from allocator_core.backends.gles.forking import refuse_if_forked
from allocator_core.backends.gles.switching import current_context
from allocator_core.errors import (
    AllocatorError,
    BackendUnavailableError,
    KernelError,
    OutOfMemoryError,
)
from allocator_core.system import lifecycle
from allocator_core.system.interrupts import uninterrupted

if not cython.compiled:  # the .pxd imports these
    from allocator_core.backends.gles.commands import (
        Command,
        set_callers_commands_apart,
        take_error,
    )
    from allocator_core.backends.gles.entry_points import calls
    from allocator_core.backends.gles.switching import Switch
    from allocator_core.system.waiting import Lock

Result = TypeVar("Result")
_LOST = "the GPU was reset, and this backend's buffers are lost. Open another backend."
_PLACEHOLDER_BYTES = 64 << 10


class Context:
    """Whoever has it current holds `lock`, which is the timeline's."""

    def __init__(self, shared: bool, lock: Lock) -> None:
        self.lock = lock
        self.generation = lifecycle.fork_count()
        self.buffers = self.loans = 0  # The context outlives both.
        self._programs: dict[int, weakref.ref[object]] = {}
        self.reset_status = 0  # the address of `glGetGraphicsResetStatus`, if there is one
        self.lost = self.ended = False
        # An array can outlive every module. By then the device is idle, and the process cleans up.
        self.is_finalizing = sys.is_finalizing
        self.partner = (current_context() or 0) if shared else 0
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
                self.reset_status = address_of(getattr(gl, f"glGetGraphicsResetStatus{vendor}"))
        self.offset_alignment = _limit(gl.GL_SHADER_STORAGE_BUFFER_OFFSET_ALIGNMENT)
        self.largest_block = _limit(gl.GL_MAX_SHADER_STORAGE_BLOCK_SIZE)
        self.most_groups = []
        for axis in range(3):
            count = integers(0)
            gl.glGetIntegeri_v(gl.GL_MAX_COMPUTE_WORK_GROUP_COUNT, axis, count)
            self.most_groups.append(count[0])
        names, target = integers(0), gl.GL_COPY_WRITE_BUFFER
        gl.glGenBuffers(1, names)
        # Bound in place of an empty region, as a block with no buffer may end the program. One
        # byte makes an array's length 0, and a driver that checks no bounds finds zeros behind it.
        self.placeholder = names[0], 0, 1
        gl.glBindBuffer(target, names[0])
        gl.glBufferData(target, _PLACEHOLDER_BYTES, bytes(_PLACEHOLDER_BYTES), gl.GL_DYNAMIC_COPY)
        self.check("make a buffer")

    def enter(self, switch: Switch) -> int:
        if self.handle is None:
            raise BackendUnavailableError("this backend is closed. Open another.")
        if not switch.enter(self.display, self.handle):
            set_callers_commands_apart()
        return 0

    def run(self, function: Callable[..., Result], *arguments: Any) -> Result:
        """Call `function` with this context current, then give the thread back what it had."""
        switch = Switch()
        with self.lock, uninterrupted:
            try:
                self.enter(switch)
                return function(*arguments)
            finally:
                switch.leave()

    def execute(self, command: Command) -> None:
        """Give the driver a command. A refusal is kept in its `failure`, for the next wait."""
        switch, checked = Switch(), cython.cast(Command, command, typecheck=True)
        with self.lock:
            try:
                self.enter(switch)
                code = checked.execute()
                checked.make_fence(self.display)
                if self._was_reset() or code:
                    checked.failure = self._explain(code, checked.action)
            except BackendUnavailableError as error:
                checked.failure = str(error)
            finally:
                switch.leave()

    def _was_reset(self) -> bool:
        """The driver tells only until the reset is over."""
        if self.reset_status and cython.cast("ResetStatus", self.reset_status)():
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
        switch = Switch()
        with self.lock:
            if self.reset_status and self.handle is not None and not self.is_finalizing():
                try:
                    self.enter(switch)
                    self._was_reset()
                except BackendUnavailableError as error:
                    raise KernelError(str(error)) from None
                finally:
                    switch.leave()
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
        if self.partner and calls.eglGetCurrentContext() == self.partner:
            _finish(self.display)

    def create_program(self, owner: object) -> int:
        """Inside `run`. It is deleted by the first call to this after `owner` has gone."""
        for name, reference in list(self._programs.items()):
            if reference() is None and self._programs.pop(name, None) is not None:
                gl.glDeleteProgram(name)
        created: int = gl.glCreateProgram()
        self._programs[created] = weakref.ref(owner)
        return created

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
                    if self.partner:
                        self.run(self._delete_shared_objects)
                finally:
                    handle, self.handle = self.handle, None
                    egl.eglDestroyContext(self.display, handle)

    def _delete_shared_objects(self) -> None:
        """They would last as long as the partner does."""
        while self._programs:
            gl.glDeleteProgram(self._programs.popitem()[0])
        if self.placeholder is not None:
            gl.glDeleteBuffers(1, integers(self.placeholder[0]))


class Loan:
    """A `with` block that keeps the context current on this thread, for the caller's commands."""

    def __init__(self, context: Context) -> None:
        self._context = cython.cast(Context, context, typecheck=True)
        self._switches: list[Switch] = []

    def __enter__(self) -> None:
        refuse_if_forked()
        context, switch = self._context, Switch()
        context.lock.enter()
        context.loans += 1
        self._switches.append(switch)
        try:
            context.finish_partner()
            context.enter(switch)
        except BaseException:
            self._give_back()
            raise

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        context = self._context
        if self._switches and context.generation == lifecycle.fork_count():
            try:
                set_callers_commands_apart()
                if context.partner:
                    _finish(context.display)
            finally:
                self._give_back()

    def __del__(self) -> None:
        # On Python 3.14, Ctrl-C can come between a `with`'s entry and its block.
        if self._switches and self._context.lock.is_mine():
            self.__exit__(None, None, None)

    def _give_back(self) -> int:
        context = self._context
        try:
            context.loans -= 1
            self._switches.pop().leave()
            if context.ended:
                context.end()
        finally:
            context.lock.leave()
        return 0


def _finish(display: int) -> None:
    """`glFinish` in the current context, as a wait that Ctrl-C ends."""
    marker = Command()
    marker.make_fence(display)
    marker.wait()


def _limit(name: int) -> int:
    value = (ctypes.c_int64 * 1)()
    gl.glGetInteger64v(name, value)
    return int(value[0])
