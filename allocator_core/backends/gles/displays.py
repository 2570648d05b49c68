"""Finds an EGL display that runs OpenGL ES 3.1 with no window, and makes a context on it.

A display is never terminated: EGL gives the same one to every backend and to the caller's code.
"""

import contextlib
import ctypes
from collections.abc import Iterator

from allocator_core.backends.gles.api import INSTALL_ADVICE, egl, integers, words
from allocator_core.backends.gles.forking import start_driver
from allocator_core.backends.gles.switching import Switch
from allocator_core.errors import BackendUnavailableError

# Not every release of PyOpenGL has these two.
_TRACK_REFERENCES = 0x3352
_PLATFORM_SURFACELESS = 0x31DD
_MOST_DEVICES = 64


def create_context() -> tuple[int, int]:
    """A display, and a new context on it."""
    with _es_bound():
        for display in _displays():
            if display and egl.eglInitialize(display, None, None):
                context = _context_on(display, None)
                if context:
                    return display, context
    raise BackendUnavailableError(f"no EGL device offers OpenGL ES 3.1. {INSTALL_ADVICE}")


def create_shared_context() -> tuple[int, int]:
    """The display of this thread's context, and a new context that has the same buffers."""
    with _es_bound():
        display, partner = egl.eglGetCurrentDisplay(), egl.eglGetCurrentContext()
        if not partner:
            raise BackendUnavailableError(
                "share_context=True needs an EGL context of yours to be current on this thread."
            )
        context = _context_on(display, partner)
        if not context:
            raise BackendUnavailableError(
                "the driver can't make an OpenGL ES 3.1 context that shares with the current one "
                f"(EGL error {egl.eglGetError():#x}). Make yours OpenGL ES too."
            )
        return display, context


@contextlib.contextmanager
def _es_bound() -> Iterator[None]:
    start_driver()
    switch = Switch()
    try:
        switch.bind_es()
        yield
    finally:
        switch.leave()


def _displays() -> Iterator[int | None]:
    """Hardware before software, and last the default, which may need a window system."""
    offered = words(egl.eglQueryString(None, egl.EGL_EXTENSIONS))
    # On a display that counts its users, nobody else's eglTerminate can unmap our memory.
    counted = [_TRACK_REFERENCES, 1] if "EGL_KHR_display_reference" in offered else []
    attributes = integers(*counted, egl.EGL_NONE)
    if "EGL_EXT_platform_device" in offered:
        for device in sorted(_devices(), key=_is_software):
            yield egl.eglGetPlatformDisplayEXT(egl.EGL_PLATFORM_DEVICE_EXT, device, attributes)
    if "EGL_MESA_platform_surfaceless" in offered:
        yield egl.eglGetPlatformDisplayEXT(_PLATFORM_SURFACELESS, None, None)
    yield egl.eglGetDisplay(None)


def _devices() -> list[int | None]:
    devices, count = (ctypes.c_void_p * _MOST_DEVICES)(), integers(0)
    egl.eglQueryDevicesEXT(_MOST_DEVICES, devices, count)
    return list(devices[: count[0]])


def _is_software(device: int | None) -> bool:
    return "EGL_MESA_device_software" in words(
        egl.eglQueryDeviceStringEXT(device, egl.EGL_EXTENSIONS)
    )


def _context_on(display: int, partner: int | None) -> int | None:
    offered = words(egl.eglQueryString(display, egl.EGL_EXTENSIONS))
    if "EGL_KHR_surfaceless_context" not in offered:
        return None
    wanted = integers(
        *(egl.EGL_RENDERABLE_TYPE, egl.EGL_OPENGL_ES3_BIT_KHR),
        *(egl.EGL_SURFACE_TYPE, 0),
        egl.EGL_NONE,
    )
    config, count = (ctypes.c_void_p * 1)(), integers(0)
    if not egl.eglChooseConfig(display, wanted, config, 1, count) or not count[0]:
        return None
    version = egl.EGL_CONTEXT_MAJOR_VERSION_KHR, 3, egl.EGL_CONTEXT_MINOR_VERSION_KHR, 1
    context: int | None = None
    if "EGL_EXT_create_context_robustness" in offered:
        strategy = egl.EGL_CONTEXT_OPENGL_RESET_NOTIFICATION_STRATEGY_EXT
        told = integers(*version, strategy, egl.EGL_LOSE_CONTEXT_ON_RESET_EXT, egl.EGL_NONE)
        context = egl.eglCreateContext(display, config[0], partner, told)
    if not context:
        # Contexts that share must agree on whether they are told of resets.
        plain = integers(*version, egl.EGL_NONE)
        context = egl.eglCreateContext(display, config[0], partner, plain)
    return context
