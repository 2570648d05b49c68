"""The few functions of ONNX Runtime's C API that register an allocator.

The wheel's extension module holds its own copy of the runtime and exports none of it. But it hands
its table of functions to any library that is loaded for custom operators.
"""

import ctypes
from ctypes import c_char_p, c_int, c_uint32, c_void_p

import onnxruntime

from allocator_core.errors import BackendUnavailableError
from allocator_core.interop.onnxruntime import callbacks

# Places in `OrtApi`, which only ever grows at its end.
_GET_ERROR_MESSAGE = 2
_CREATE_ENV = 3
_CREATE_CPU_MEMORY_INFO = 69
_RELEASE_STATUS = 93
_REGISTER_ALLOCATOR = 176
_UNREGISTER_ALLOCATOR = 177
_LOG_WARNINGS = 2
_DEVICE_ALLOCATOR = _DEFAULT_MEMORY = 0


class Api:
    """Holds the process's one `OrtEnv`, and an `OrtMemoryInfo`, for good."""

    def __init__(self) -> None:
        onnxruntime.SessionOptions().register_custom_ops_library(callbacks.__file__)
        self._table = _function_table(callbacks.api_base())
        self._env, self.memory_info = c_void_p(), c_void_p()
        # Python's sessions already share an environment, so this gives that one, as it is.
        self._call(_CREATE_ENV, c_int(_LOG_WARNINGS), b"allocator_core", ctypes.byref(self._env))
        self._call(
            _CREATE_CPU_MEMORY_INFO,
            c_int(_DEVICE_ALLOCATOR),
            c_int(_DEFAULT_MEMORY),
            ctypes.byref(self.memory_info),
        )

    def register(self, allocator: int) -> None:
        self._call(_REGISTER_ALLOCATOR, self._env, c_void_p(allocator))

    def unregister(self) -> None:
        self._call(_UNREGISTER_ALLOCATOR, self._env, self.memory_info)

    def _call(self, place: int, *arguments: object) -> None:
        status = ctypes.PYFUNCTYPE(c_void_p)(self._table[place])(*arguments)
        if status:
            message = ctypes.PYFUNCTYPE(c_char_p, c_void_p)(self._table[_GET_ERROR_MESSAGE])(status)
            ctypes.PYFUNCTYPE(None, c_void_p)(self._table[_RELEASE_STATUS])(status)
            raise BackendUnavailableError(
                f"ONNX Runtime refused the allocator: {message.decode(errors='replace')}"
            )


def _function_table(api_base: int) -> "ctypes._Pointer[c_void_p]":
    """`OrtApiBase` starts with `GetApi`, which gives NULL for a version that it has dropped."""
    if api_base:
        get_api = ctypes.PYFUNCTYPE(c_void_p, c_uint32)(c_void_p.from_address(api_base).value or 0)
        if table := get_api(callbacks.API_VERSION):
            return ctypes.cast(table, ctypes.POINTER(c_void_p))
    raise BackendUnavailableError(
        f"ONNX Runtime {onnxruntime.__version__} doesn't offer version {callbacks.API_VERSION} of "
        "its C API, which registers an allocator. Use a plain InferenceSession."
    )
