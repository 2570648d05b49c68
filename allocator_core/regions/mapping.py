# cython: language_level=3, annotation_typing=False, infer_types=True, binding=False
# cython: auto_pickle=False
"""What `map` returns, and the array that it gives."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import cython
from cython.cimports.allocator_core.regions.prepared import PreparedLease
from cython.cimports.allocator_core.system.variables import is_in_a_variable, references
from cython.cimports.cpython.exc import PyErr_Fetch, PyErr_Occurred, PyErr_Restore
from cython.cimports.cpython.object import PyObject
from cython.cimports.cpython.ref import Py_DECREF, Py_INCREF
from cython.cimports.cpython.weakref import PyWeakref_NewRef

from allocator_core.errors import MappingError
from allocator_core.regions.read_only import ReadOnlyArray
from allocator_core.system.arrays import subclass_on
from allocator_core.system.unraisable import report_unraisable

if not cython.compiled:  # the .pxd imports these
    from numpy.typing import NDArray

    from allocator_core.regions.claims import Claim
    from allocator_core.regions.pins import Pin, make_array
    from allocator_core.system.arrays import array_on, make_read_only

    PyCapsule_New: Any = None
    capsule_pointer: Any = None

_READ_ONLY_ARRAY = cython.declare(object, ReadOnlyArray)
_subclass_on = cython.declare(object, subclass_on)
_HAS_ENDED = "this mapping has ended. Map the region again."


@cython.no_gc
@cython.freelist(8)
@cython.cclass
class Mapping:
    """What `map` returns. Take the ndarray with `with`, which also unmaps, or from `array`."""

    if TYPE_CHECKING:
        safety_net: object
        claim: Claim
        pin: Any
        info: Any
        taken: NDArray[Any] | None

    def __init__(self) -> None:
        raise TypeError("a Mapping comes from region.map() or tensor.map()")

    @property
    def array(self) -> NDArray[Any]:
        """The mapped memory. It turns read-only at unmap, and keeps its memory alive."""
        array = self._array()
        self.claim.is_in_bare_use = True
        return array

    def _array(self) -> NDArray[Any]:
        # Another thread or a finaliser may end the mapping, or take the array, at any call.
        with cython.critical_section(self.claim):
            pin, array = self.pin, self.taken
        if pin is None or not self.claim.is_open:
            raise MappingError(_HAS_ENDED)
        if array is not None:
            return array
        if not self.claim.is_ready:
            self.claim.wait()
        is_counted = pin.lease is not None and pin.lease.counts_views
        start = pin.allocation.segment.address + pin.allocation.offset + pin.start
        if self.claim.writes and is_counted:
            base = make_array(pin, None)
            make_read_only(base)
            array = array_on(base, start, pin.size, self.info)
        elif is_counted or not pin.writable:
            if isinstance(pin.lease, PreparedLease):
                array = cython.cast(PreparedLease, pin.lease).take_array(pin, start, self.info)
            if array is None:
                array = _subclass_on(_READ_ONLY_ARRAY, pin, start, pin.size, self.info)
        else:
            array = make_array(pin, self.info)
        reference = PyWeakref_NewRef(array, None) if self.claim.writes or is_counted else None
        with cython.critical_section(self.claim):
            if self.taken is None and self.pin is not None:
                self.claim.array = reference
                self.taken = array
                if not self.claim.writes or not self.claim.is_open:
                    pin.writable = False
                    make_read_only(array)
            array = self.taken
        if array is None:
            raise MappingError(_HAS_ENDED)
        return array

    def __enter__(self) -> NDArray[Any]:
        try:
            return self._array()
        except BaseException:
            self.__exit__(None, None, None)
            raise

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        if self.claim is not None:
            self.claim.end()
        with cython.critical_section(self.claim):
            array, self.taken = self.taken, None
            pin, self.pin = self.pin, None
        if array is not None and self.claim.writes and references(array) == 2:
            lease = cython.cast(Pin, pin).lease
            if lease is not None and lease.counts_views:
                # After `pixels = torch.from_numpy(pixels)` there is one holder too, and it writes.
                self.claim.ended_with_one_holder = is_in_a_variable(array)


def safety_net(claim: Claim) -> object:
    """For its `Mapping` to hold. Ctrl-C can come between `map` and the `with` that would end it.

    So a claim ends if an exception drops its mapping. Only a capsule's destructor can see that.
    """
    capsule = PyCapsule_New(cython.cast(cython.p_void, claim), cython.NULL, _end_if_unwinding)
    Py_INCREF(claim)
    return capsule


def _end_if_unwinding(capsule: Any) -> None:
    error = cython.declare(cython.pointer[PyObject][3])
    claim = cython.cast(Claim, capsule_pointer(capsule, cython.NULL))
    Py_DECREF(claim)
    if claim.is_open and not claim.is_in_bare_use and PyErr_Occurred():
        PyErr_Fetch(error, error + 1, error + 2)
        try:
            claim.end()
        except Exception as failure:
            report_unraisable(failure)
        finally:
            PyErr_Restore(error[0], error[1], error[2])
