import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import allocator_core as ac

NOISY = """#warning a build with a log
#include <pyopencl-complex.h>
kernel void set(global float *out) {{ *out = cfloat_real(cfloat_new({}, 0)); }}
"""


def test_concurrent_builds_neither_warn_nor_touch_the_filters(open_backend):
    backend = open_backend("opencl")
    warnings.simplefilter("error")
    filters, before = warnings.filters, list(warnings.filters)
    with ThreadPoolExecutor(3) as threads:
        builds = [threads.submit(backend.kernel, NOISY.format(n), "set") for n in range(3)]
        while not all(build.done() for build in builds):
            assert warnings.filters is filters
    assert warnings.filters == before
    out = backend.tensor(1, np.float32)
    builds[2].result()(1, out)
    assert out.numpy() == [2]


def test_a_failed_build_gives_the_compilers_log(open_backend):
    with pytest.raises(ac.KernelError, match="no_such_name"):
        open_backend("opencl").kernel("kernel void k(global int *a) { *a = no_such_name; }", "k")
