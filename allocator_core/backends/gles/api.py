"""EGL and OpenGL ES as PyOpenGL describes them, without its wrappers and error checks.

Those cost several times what the calls do, and the flags that turn them off are the user's.
"""

import ctypes
import importlib
from typing import Any

from allocator_core.errors import BackendUnavailableError

INSTALL_ADVICE = (
    "Install your GPU's EGL and OpenGL ES driver, or Mesa's "
    "(apt install libegl1 libgles2 libgl1-mesa-dri libegl-mesa0)."
)
# These keep the GIL. Beside a busy thread, getting it back would add milliseconds to each.
_QUICK = (
    *("eglBind", "eglQuery", "eglGet", "eglMakeCurrent", "eglCreateSync", "eglDestroySync"),
    *("glBind", "glGet", "glUse", "glUniform", "glMemoryBarrier", "glFlush"),
)

try:
    from OpenGL import platform
except ImportError:
    raise BackendUnavailableError(
        "the gles backend needs PyOpenGL (the `gles` extra): pip install PyOpenGL"
    ) from None

try:
    _libraries = platform.PLATFORM.EGL, platform.PLATFORM.GLES2
except (AttributeError, ImportError):
    _libraries = None, None
if not all(_libraries):
    raise BackendUnavailableError(f"PyOpenGL found no libEGL or no libGLESv2. {INSTALL_ADVICE}")


class _Api:
    """Constants and functions by their C names. A pointer is an address, bytes or a C array."""

    def __init__(self, library: Any, *modules: str) -> None:
        self._library = library
        self._declarations = [importlib.import_module(f"OpenGL.raw.{name}") for name in modules]

    def __getattr__(self, name: str) -> Any:
        found = [getattr(module, name) for module in self._declarations if hasattr(module, name)]
        if not found:
            raise AttributeError(name)
        value = self._bind(name, found[0]) if name[0].islower() else int(found[0])
        setattr(self, name, value)
        return value

    def _bind(self, name: str, declared: Any) -> Any:
        # Libraries needn't export extensions, and before EGL 1.5 only those can be looked up.
        if hasattr(self._library, name):
            address = ctypes.cast(self._library[name], ctypes.c_void_p).value
        else:
            address = egl.eglGetProcAddress(name.encode())
        if not address:
            raise BackendUnavailableError(f"the driver lacks {name}. {INSTALL_ADVICE}")
        result = ctypes.c_char_p if "String" in name else _plain(declared.restype)
        prototype = ctypes.PYFUNCTYPE if name.startswith(_QUICK) else ctypes.CFUNCTYPE
        return prototype(result, *map(_plain, declared.argtypes))(address)


def _plain(kind: Any) -> Any:
    """PyOpenGL's pointer types convert their arguments in Python."""
    is_number = getattr(kind, "_type_", None) in tuple("?cbBhHiIlLqQf")
    return kind if kind is None or is_number else ctypes.c_void_p


egl = _Api(
    _libraries[0],
    *("EGL.VERSION.EGL_1_0", "EGL.VERSION.EGL_1_2", "EGL.VERSION.EGL_1_4"),
    *("EGL.EXT.device_base", "EGL.EXT.platform_base", "EGL.EXT.platform_device"),
    *("EGL.KHR.create_context", "EGL.EXT.create_context_robustness", "EGL.KHR.fence_sync"),
    "EGL.KHR.reusable_sync",
)
gl = _Api(
    _libraries[1],
    *("GLES2.VERSION.GLES2_2_0", "GLES3.VERSION.GLES3_3_0", "GLES3.VERSION.GLES3_3_1"),
    *("GLES2.EXT.buffer_storage", "GLES2.EXT.robustness", "GLES2.KHR.robustness"),
    *("GLES2.EXT.memory_object", "GLES2.EXT.memory_object_fd"),
)


def integers(*values: int) -> Any:
    return (ctypes.c_int32 * len(values))(*values)


def words(text: bytes | None) -> list[str]:
    """The names in a list of extensions, which is null where a driver has none."""
    return (text or b"").decode().split()
