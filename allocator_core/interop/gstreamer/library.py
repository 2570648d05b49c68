"""GStreamer's bindings, and the public C calls and structs that they lack or make slow."""

import ctypes
from ctypes import c_char_p, c_int, c_size_t, c_uint, c_void_p
from typing import Any

from allocator_core.errors import BackendUnavailableError
from allocator_core.interop.gstreamer import callbacks

try:
    import gi

    for _name in ("Gst", "GstAllocators", "GstApp", "GstVideo"):
        gi.require_version(_name, "1.0")
    from gi.repository import GObject, Gst, GstAllocators, GstApp, GstVideo
except (ImportError, ValueError) as error:
    raise BackendUnavailableError(
        f"GStreamer's Python bindings are missing ({error}). Install allocator-core[gstreamer], "
        "and your system's gir1.2-gst-plugins-base-1.0."
    ) from error

__all__ = ["GObject", "Gst", "GstAllocators", "GstApp", "GstVideo"]

Gst.init([])
# The bindings build a type at its first use, and Ctrl-C there would leave it broken. That also
# loads its library, so that `CDLL` finds the very same one.
_TYPES = (
    *(Gst.BufferFlags, Gst.State, Gst.StateChangeReturn, GstAllocators.FdAllocator, GstApp.AppSink),
    *(GstVideo.VideoFormat, GstVideo.VideoFormatInfo, GstVideo.VideoFrameFlags, GstVideo.VideoMeta),
    *(Gst.Caps, GstVideo.VideoInfo, GstVideo.VideoBufferPool, GstVideo.VideoDecoder),
)
_LIBRARIES = [ctypes.CDLL(f"libgst{name}-1.0.so.0") for name in ("app", "video", "allocators")]


class MiniObject(ctypes.Structure):
    _fields_ = (("type", c_size_t), ("counts", c_int * 2), ("flags", c_uint), ("_", c_void_p * 5))


class AllocationParams(ctypes.Structure):
    _fields_ = (("flags", c_uint), *((name, c_size_t) for name in ("align", "prefix", "padding")))


class ProbeInfo(ctypes.Structure):
    _fields_ = (("type", c_uint), ("id", ctypes.c_ulong), ("data", c_void_p))


class Query(ctypes.Structure):
    _fields_ = (("base", MiniObject), ("kind", c_uint))


class _Error(ctypes.Structure):
    _fields_ = (("domain", c_uint), ("code", c_int), ("message", c_char_p))


def _library_of(name: str) -> ctypes.CDLL:
    return next(each for each in _LIBRARIES if hasattr(each, name))


def _bind(name: str, result: Any, *arguments: Any) -> Any:
    return ctypes.CFUNCTYPE(result, *arguments)((name, _library_of(name)))


_P, _SIZE = c_void_p, c_size_t
free = _bind("g_free", None, _P)
type_from_name = _bind("g_type_from_name", _SIZE, c_char_p)
register_type = _bind(
    "g_type_register_static_simple", _SIZE, _SIZE, c_char_p, c_uint, _P, c_uint, _P, c_uint
)
class_of = _bind("g_type_class_ref", _P, _SIZE)
set_object_data = _bind("g_object_set_qdata_full", None, _P, c_uint, _P, _P)
connect = _bind("g_signal_connect_data", ctypes.c_ulong, _P, c_char_p, _P, _P, _P, c_uint)
set_memory_data = _bind("gst_mini_object_set_qdata", None, _P, c_uint, _P, _P)
wrap_address = _bind("gst_memory_new_wrapped", _P, c_uint, _P, _SIZE, _SIZE, _SIZE, _P, _P)
wrap_descriptor = _bind("gst_fd_allocator_alloc", _P, _P, c_int, _SIZE, c_uint)
resize_memory = _bind("gst_memory_resize", None, _P, ctypes.c_ssize_t, _SIZE)
has_descriptor = _bind("gst_is_fd_memory", c_int, _P)
descriptor_of = _bind("gst_fd_memory_get_fd", c_int, _P)
append_memory = _bind("gst_buffer_append_memory", None, _P, _P)
extract = _bind("gst_buffer_extract", _SIZE, _P, _SIZE, _P, _SIZE)
caps_of = _bind("gst_sample_get_caps", _P, _P)
add_probe = _bind("gst_pad_add_probe", ctypes.c_ulong, _P, c_uint, _P, _P, _P)
parse_allocation = _bind("gst_query_parse_allocation", None, _P, _P, _P)
offer_allocator = _bind("gst_query_add_allocation_param", None, _P, _P, _P)
offer_pool = _bind("gst_query_add_allocation_pool", None, _P, _P, c_uint, c_uint, c_uint)
offer_meta = _bind("gst_query_add_allocation_meta", None, _P, _SIZE, _P)
parse_state_change = _bind("gst_message_parse_state_changed", None, _P, _P, _P, _P)
HOLDER: int = _bind("g_quark_from_string", c_uint, c_char_p)(b"allocator-core-holder")
"""The key under which one of GStreamer's objects keeps one of ours."""
VIDEO_META_API: int = _bind("gst_video_meta_api_get_type", _SIZE)()
_caps_to_string = _bind("gst_caps_to_string", _P, _P)
_parse_error = _bind("gst_message_parse_error", None, _P, _P, _P)
_free_error = _bind("g_error_free", None, _P)


def caps_text(caps: int | None) -> str:
    text = _caps_to_string(caps)
    try:
        return ctypes.string_at(text).decode()
    finally:
        free(text)


def error_text(message: int) -> str:
    """An error's message, and the details, which name the element."""
    error, details = ctypes.POINTER(_Error)(), c_char_p()
    _parse_error(message, ctypes.byref(error), ctypes.byref(details))
    text = b"the pipeline failed: %s\n%s" % (error.contents.message, details.value or b"")
    _free_error(error)
    free(details)
    return text.decode(errors="replace").strip()


def pointer_to(instance: Any) -> int:
    """The bindings hash an object or a struct by its address, as `_require_addresses` has tried."""
    return hash(instance)


def _require_addresses() -> None:
    for instance in (Gst.Buffer.new(), Gst.Bus.new()):
        if f" at {pointer_to(instance):#x})" not in repr(instance):
            raise BackendUnavailableError(f"PyGObject {gi.__version__} hides an object's address.")


_require_addresses()
callbacks.bind(
    [ctypes.cast(_library_of(name)[name], _P).value or 0 for name in callbacks.CALLS.split()],
    HOLDER,
    int(Gst.BufferFlags.TAG_MEMORY),
    int(Gst.LockFlags.EXCLUSIVE),
)
