# One size class per unit up to 64 units, then 32 per doubling, so rounding wastes under 3.2%.

from allocator_core.system.bits cimport leading_zeros

cdef enum:
    CLASS_COUNT = 2048

# The largest class that fits in `units`. The least that holds n is floor_class(n - 1) + 1.
cdef inline int floor_class(Py_ssize_t units) noexcept nogil:
    cdef int dropped_bits = 58 - leading_zeros(units | 32)
    return (dropped_bits << 5) + (units >> dropped_bits)

# The largest size of the class that `size` is in.
cdef inline Py_ssize_t round_to_class(Py_ssize_t size, Py_ssize_t unit) noexcept nogil:
    cdef Py_ssize_t step = unit
    while step << 6 < size:
        step <<= 1
    return (size + step - 1) & -step
