cimport cython

from allocator_core.pool.blocks cimport Block
from allocator_core.regions.mapping cimport Pin
from allocator_core.pool.observer cimport show_in_tracemalloc
from allocator_core.pool.pool cimport Pool
from allocator_core.regions.region cimport MemoryRegion

cdef Py_ssize_t _MOST_SEARCHED
cdef object _last_module, _MAP_COUNT

@cython.final
cdef class Loan:
    cdef Pin pin
    cdef object view, handle, root, guard

    cpdef bint is_unmapped(self) except -1
    cdef int end_after_close(self, bint buffer_is_leaving) except -1

@cython.final
cdef class Receipt:
    cdef Lender lender
    cdef Loan loan

@cython.final
cdef class Lender:
    cdef Pool pool
    cdef object from_int_ptr
    cdef list returned, mapped
    cdef bint closed

    @cython.locals(loan=Loan)
    cdef object lend(self, MemoryRegion region)
    @cython.locals(loan=Loan, block=Block, index=Py_ssize_t)
    cdef object lend_again(self, Py_ssize_t size)
    @cython.locals(receipt=Receipt)
    cdef object _buffer_for(self, Loan loan)
    @cython.locals(loan=Loan)
    cdef int take_back(self) except -1
