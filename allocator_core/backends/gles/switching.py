"""Makes a context current on this thread, and afterwards gives the thread back what it had."""

import ctypes
import functools
import os
from collections.abc import Callable

from allocator_core.backends.gles.api import egl
from allocator_core.errors import BackendUnavailableError


class Switch:
    """What the thread had. Use it with signal handlers put off."""

    def __init__(self) -> None:
        self._api: int | None = None
        self._current: tuple[int | None, ...] | None = None
        self._restore_glx: Callable[[], object] | None = None

    def bind_es(self) -> None:
        """EGL creates, reports and releases contexts for the API that the thread has bound."""
        api = egl.eglQueryAPI()
        if api != egl.EGL_OPENGL_ES_API:
            self._api = api
            egl.eglBindAPI(egl.EGL_OPENGL_ES_API)

    def enter(self, display: int, context: int) -> bool:
        """Tell whether anything had to change, which is not so if `context` was current already."""
        self.bind_es()
        theirs = egl.eglGetCurrentContext()
        if theirs == context:
            return False
        self._current = display, None, None, None
        if theirs:
            surfaces = map(egl.eglGetCurrentSurface, (egl.EGL_DRAW, egl.EGL_READ))
            self._current = egl.eglGetCurrentDisplay(), *surfaces, theirs
        if not egl.eglMakeCurrent(display, None, None, context):
            code = egl.eglGetError()
            self._restore_glx = _release_glx()
            if not (self._restore_glx and egl.eglMakeCurrent(display, None, None, context)):
                raise BackendUnavailableError(
                    f"the backend's GL context can't be made current (EGL error {code:#x})."
                )
        return True

    def leave(self) -> None:
        if self._current and not egl.eglMakeCurrent(*self._current):
            # Theirs was destroyed while current. Ours can't stay, or no other thread could take it.
            egl.eglMakeCurrent(egl.eglGetCurrentDisplay(), None, None, None)
        if self._api:
            egl.eglBindAPI(self._api)
        if self._restore_glx is not None:
            self._restore_glx()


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
