# cython: language_level=3, annotation_typing=False, infer_types=True, binding=True
# cython: freethreading_compatible=False
"""The buffers that callers get. They, their slices and their maps keep the memory."""

from typing import Any

import pyopencl as cl

from allocator_core.backends.opencl.pyopencl_internals import (
    drop_attributes_last,
    enqueue_map,
    observe,
)
from allocator_core.backends.opencl.queue_watch import is_marked_released as is_marked_released

_from_int_ptr: Any = cl.Buffer.from_int_ptr
_plain_sub_region: Any = cl.Buffer.get_sub_region
_plain_slice: Any = cl.Buffer.__getitem__


def export(view: Any, pin: object, origin: int = 0) -> cl.Buffer:
    """A buffer of the caller's own on a storage's view, which starts at `origin` in `pin`."""
    buffer = _from_int_ptr(view.int_ptr)
    buffer._allocator_core_export = pin, origin, view.place
    return buffer  # type: ignore[no-any-return]


def _marks(buffer: object) -> dict[str, Any]:
    """Not by `getattr` and `setattr`, which a program's own subclass of `Buffer` may redefine."""
    return getattr(buffer, "__dict__", {})


def pin_of(buffer: object) -> tuple[Any, int]:
    """The pin and the origin of an export, or else None and 0."""
    pin, origin, *_ = _marks(buffer).get("_allocator_core_export", (None, 0))
    return pin, origin


def _get_sub_region(self: Any, origin: int, size: int, flags: int = 0) -> cl.Buffer:
    """An export is a sub-buffer, which can't be divided, so its parts are its siblings."""
    exported = _marks(self).get("_allocator_core_export")
    if exported is None:
        return _plain_sub_region(self, origin, size, flags)  # type: ignore[no-any-return]
    pin, start, (storage, offset) = exported
    if origin < 0 or size <= 0 or origin + size > self.size:
        # The driver words the error, as it would for any buffer.
        stand_in = cl.Buffer(self.context, cl.mem_flags.READ_WRITE, self.size)
        _plain_sub_region(stand_in, origin, size, flags)
        # NVIDIA's lets it pass, and here it would reach into other regions.
        raise ValueError(f"bytes {origin} to {origin + size} exceed a buffer of {self.size}")
    return export(storage().part(offset + origin, size, flags), pin, start + origin)


def _slice(self: Any, part: slice) -> cl.Buffer:
    if "_allocator_core_export" in _marks(self) and isinstance(part, slice):
        start, stop, step = part.indices(self.size)
        if step == 1 and start < stop:
            return _get_sub_region(self, start, stop - start)
    return _plain_slice(self, part)  # type: ignore[no-any-return]


def _keep_under_map(result: Any, queue: Any, buf: Any, *rest: object, **named: object) -> None:
    """pyopencl's map holds the driver's buffer, but not the Python one."""
    exported = _marks(buf).get("_allocator_core_export")
    if exported is not None:
        result[0].base._allocator_core_export = exported


drop_attributes_last()
observe(enqueue_map, _keep_under_map)
cl.Buffer.get_sub_region = _get_sub_region  # type: ignore[method-assign]
cl.Buffer.__getitem__ = _slice  # type: ignore[method-assign]
