cdef dict _passed_over
cdef tuple calling_line()
cdef bint _is_library(object frame) except -1
