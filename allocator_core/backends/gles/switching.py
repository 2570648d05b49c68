# cython: language_level=3, annotation_typing=False
"""Makes a context current on this thread, and afterwards gives the thread back what it had."""

import ctypes
import os
from typing import Any, TypeAlias

from allocator_core.backends.gles.api import egl
from allocator_core.errors import BackendUnavailableError

Undo: TypeAlias = list[tuple[Any, tuple[Any, ...]]]
"""Calls, with their arguments, to make in reverse order."""


def bind_es(undo: Undo) -> None:
    """EGL creates, reports and releases contexts for the API that the thread has bound."""
    api = egl.eglQueryAPI()
    if api != egl.EGL_OPENGL_ES_API:
        undo.append((egl.eglBindAPI, (api,)))
        egl.eglBindAPI(egl.EGL_OPENGL_ES_API)


def switch(display: int, context: int, undo: Undo) -> bool:
    """Tell whether anything had to change, which is not so if `context` was current already."""
    bind_es(undo)
    previous = egl.eglGetCurrentContext()
    if previous == context:
        return False
    if previous:
        surfaces = egl.eglGetCurrentSurface(egl.EGL_DRAW), egl.eglGetCurrentSurface(egl.EGL_READ)
        undo.append((egl.eglMakeCurrent, (egl.eglGetCurrentDisplay(), *surfaces, previous)))
    else:
        undo.append((egl.eglMakeCurrent, (display, None, None, None)))
    if not egl.eglMakeCurrent(display, None, None, context):
        code = egl.eglGetError()
        if not (_release_glx(undo) and egl.eglMakeCurrent(display, None, None, context)):
            raise BackendUnavailableError(
                f"the backend's GL context can't be made current (EGL error {code:#x})."
            )
    return True


def restore(undo: Undo) -> None:
    while undo:
        function, arguments = undo.pop()
        function(*arguments)


def current_context() -> int | None:
    """This thread's context, be it EGL's or GLX's."""
    context: int | None = egl.eglGetCurrentContext()
    if not context and (glx := _glx()) is not None:
        return _glx_current(glx, "Context").value
    return context


def _release_glx(undo: Undo) -> bool:
    """A thread can't have a context of EGL's beside one of GLX's, as most X11 windows are."""
    glx = _glx()
    if glx is None:
        return False
    state = [_glx_current(glx, part) for part in ("Display", "Drawable", "ReadDrawable", "Context")]
    if not state[-1]:
        return False
    # It can come back only after ours has been released.
    undo.insert(len(undo) - 1, (glx.glXMakeContextCurrent, tuple(state)))
    return bool(glx.glXMakeContextCurrent(state[0], None, None, None))


def _glx() -> ctypes.CDLL | None:
    try:
        return ctypes.CDLL("libGLX.so.0", os.RTLD_NOLOAD)
    except OSError:
        return None


def _glx_current(glx: ctypes.CDLL, part: str) -> ctypes.c_void_p:
    query = glx[f"glXGetCurrent{part}"]
    query.restype = ctypes.c_void_p
    return ctypes.c_void_p(query())
