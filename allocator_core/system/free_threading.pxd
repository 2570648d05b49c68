cdef extern from *:
    # Known when the C is compiled, so `if NO_GIL:` costs other builds nothing.
    const bint NO_GIL "CYTHON_COMPILING_IN_CPYTHON_FREETHREADING"
