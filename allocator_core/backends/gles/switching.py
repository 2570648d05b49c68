# cython: language_level=3, annotation_typing=False, infer_types=True, binding=False
# cython: freethreading_compatible=False
"""Makes a context current on this thread, and afterwards gives the thread back what it had."""

import ctypes
import functools
import os
from collections.abc import Callable
from typing import TYPE_CHECKING

import cython

from allocator_core.backends.gles.api import egl
from allocator_core.errors import BackendUnavailableError

if not cython.compiled:  # the .pxd imports it
    from allocator_core.backends.gles.entry_points import calls

_ES, _DRAW, _READ = egl.EGL_OPENGL_ES_API, egl.EGL_DRAW, egl.EGL_READ


@cython.freelist(4)
@cython.cclass
class Switch:
    """What the thread had. All is zero that needn't be put back."""

    if TYPE_CHECKING:
        api: int
        display: int
        draw: int
        read: int
        context: int
        restore_glx: Callable[[], object] | None

    def bind_es(self) -> None:
        """EGL creates, reports and releases contexts for the API that the thread has bound."""
        api = calls.eglQueryAPI()
        if api != _ES:
            self.api = api
            calls.eglBindAPI(_ES)

    def enter(self, display: int, context: int) -> bool:
        """Tell whether anything had to change, which is not so if `context` was current already."""
        self.bind_es()
        self.context = calls.eglGetCurrentContext()
        if self.context == context:
            return False
        self.display = display
        if self.context:
            self.display = calls.eglGetCurrentDisplay()
            self.draw = calls.eglGetCurrentSurface(_DRAW)
            self.read = calls.eglGetCurrentSurface(_READ)
        if not calls.eglMakeCurrent(display, 0, 0, context):
            code = egl.eglGetError()
            self.restore_glx = _release_glx()
            if not (self.restore_glx and calls.eglMakeCurrent(display, 0, 0, context)):
                raise BackendUnavailableError(
                    f"the backend's GL context can't be made current (EGL error {code:#x})."
                )
        return True

    def leave(self) -> None:
        display = self.display
        if display and not calls.eglMakeCurrent(display, self.draw, self.read, self.context):
            # Theirs was destroyed while current. Ours can't stay, or no other thread could take it.
            calls.eglMakeCurrent(calls.eglGetCurrentDisplay(), 0, 0, 0)
        if self.api:
            calls.eglBindAPI(self.api)
        if self.restore_glx is not None:
            self.restore_glx()


def current_context() -> int | None:
    """This thread's context, be it EGL's or GLX's."""
    context: int | None = egl.eglGetCurrentContext()
    if not context and (glx := _glx()) is not None:
        return _glx_current(glx, "Context").value
    return context


def _release_glx() -> Callable[[], object] | None:
    """A thread can't have a context of EGL's beside one of GLX's, as most X11 windows are."""
    glx = _glx()
    if glx is None:
        return None
    state = [_glx_current(glx, part) for part in ("Display", "Drawable", "ReadDrawable", "Context")]
    if not state[3] or not glx.glXMakeContextCurrent(state[0], None, None, None):
        return None
    return functools.partial(glx.glXMakeContextCurrent, *state)


def _glx() -> ctypes.CDLL | None:
    try:
        return ctypes.CDLL("libGLX.so.0", os.RTLD_NOLOAD)
    except OSError:
        return None


def _glx_current(glx: ctypes.CDLL, part: str) -> ctypes.c_void_p:
    query = glx[f"glXGetCurrent{part}"]
    query.restype = ctypes.c_void_p
    return ctypes.c_void_p(query())
