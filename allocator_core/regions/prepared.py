# cython: language_level=3, annotation_typing=False, infer_types=True, binding=False
# cython: auto_pickle=False
"""Makes a read map's ndarray, the dearest step of a map, while its memory is still awaited."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import cython
from cython.cimports.allocator_core.system.free_threading import NO_GIL
from cython.cimports.allocator_core.system.variables import is_counted_here
from cython.cimports.cpython.ref import Py_INCREF

from allocator_core.regions.allocation import Lease
from allocator_core.regions.read_only import ReadOnlyArray
from allocator_core.system.arrays import subclass_on

if not cython.compiled:  # the .pxd has these
    numpy_api: Any = None
    PyArrayObject_fields: Any = None
    PyObject_GC_UnTrack: Any = None

numpy_api.PyArray_ImportNumPyAPI()
# NumPy's flags for an array at this address hold at any multiple of it.
_PLACEHOLDER = cython.declare(cython.Py_ssize_t, 64)


@cython.no_gc
@cython.cclass
class PreparedLease(Lease):
    """A lease on read-only memory whose layout is known before its address."""

    if TYPE_CHECKING:
        info: Any
        blank: Any  # an array with no memory yet, which nothing else may see

    def prepare(self, info: Any) -> int:
        blank = subclass_on(ReadOnlyArray, None, _PLACEHOLDER, 0, info)
        PyObject_GC_UnTrack(cython.cast(cython.p_void, blank))  # or `gc.get_objects` would list it
        self.info, self.blank = info, blank
        return 0

    def take_array(self, base: object, address: int, info: Any) -> Any:
        """As `array_on`, once, and if `info` is the one that was expected. Otherwise None."""
        if info is not self.info or address & (_PLACEHOLDER - 1):
            return None
        with cython.critical_section(self):
            array, self.blank = self.blank, None
        if NO_GIL and not is_counted_here(array):
            return None  # Its end would wait for the thread that made it, and then for this one.
        if array is not None:
            cython.cast(cython.pointer[PyArrayObject_fields], array).data += address - _PLACEHOLDER
            Py_INCREF(base)
            numpy_api.PyArray_SetBaseObject(cython.cast(cython.p_void, array), base)
        return array
