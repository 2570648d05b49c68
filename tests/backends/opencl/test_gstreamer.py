"""GStreamer brings an unwinder of its own, on which a C++ exception can crash the process."""

import contextlib
import os
import sys
from pathlib import Path

import pytest

from allocator_core.backends.opencl.driver import driver_link, visible
from installing import run

pytestmark = pytest.mark.guest
SYSTEM_PACKAGES = Path("/usr/lib/python3/dist-packages")
START_GSTREAMER = f"""
import sys
sys.path.append({str(SYSTEM_PACKAGES)!r})
import gi
gi.require_version("Gst", "1.0")
from gi.repository import Gst
Gst.init(None)
"""
# The same calls as `Gst.init(None)` makes, for a Python that Debian's bindings don't fit.
START_WITHOUT_BINDINGS = """
import ctypes
ctypes.CDLL("libgstreamer-1.0.so.0", ctypes.RTLD_GLOBAL).gst_init(None, None)
"""
IMPORTS = "import allocator_core as ac, numpy as np\n"
WORK = """
import pyopencl as cl
SOURCE = '''
kernel void add(global uint *out, uint value) { out[get_global_id(0)] += value; }
kernel void via(global uint *out, local uint *scratch) { scratch[0] = 1; out[0] += scratch[0]; }
'''
for allocator in ("aligned_malloc", "cl_mem"):
    with ac.open_backend("opencl", allocator) as backend:
        tensor = backend.tensor(64, np.uint32)
        tensor.copy_from(np.zeros(64, np.uint32))
        backend.kernel(SOURCE, "add")(64, tensor, 1)
        backend.kernel(SOURCE, "via")(1, tensor, cl.LocalMemory(4))
        backend.kernel(SOURCE, "add")(1, tensor.region.subregion(4, 4), 2)
        queue = cl.CommandQueue(backend.context)
        cl.enqueue_fill_buffer(queue, tensor.region.cl_buffer(queue)[:], np.uint32(7), 8, 4)
        assert tensor.numpy()[:4].tolist() == [2, 3, 7, 1]
with ac.open_backend("opencl", tuning="rapid") as backend:
    backend.kernel(SOURCE.splitlines()[1], "add")(2, backend.tensor(2, np.uint32), 1)
"""
A_FAILURE = """
try:
    ac.open_backend("opencl").kernel("not a program", "add")
except ac.KernelError:
    print("raised")
"""


@pytest.fixture(scope="module")
def start():
    for source in (START_GSTREAMER, START_WITHOUT_BINDINGS):
        if run(sys.executable, "-c", source).returncode == 0:
            return source
    return (pytest.fail if os.environ.get("REQUIRE_GSTREAMER") else pytest.skip)("no GStreamer")


@pytest.mark.parametrize("first", ["this package", "GStreamer", "NumPy"])
def test_work_and_errors_survive_gstreamer(start, first):
    before = {"this package": IMPORTS, "GStreamer": "", "NumPy": "import numpy\n"}[first]
    opening = before + start + IMPORTS
    result = run(sys.executable, "-c", opening + WORK + A_FAILURE)
    assert (result.returncode, result.stdout) == (0, "raised\n"), result.stderr


def test_ordinary_work_makes_pyopencl_throw_nothing(start):
    """In this order pyopencl alone gets the other unwinder, and dies of any exception."""
    drivers_first = """
import ctypes, importlib.util, numpy, pathlib
folder = pathlib.Path(importlib.util.find_spec("pyopencl").origin).parent
for loader in folder.glob(".libs/libOpenCL*"):
    ctypes.CDLL(loader).clGetPlatformIDs(0, None, ctypes.byref(ctypes.c_uint()))
"""
    program = drivers_first + start + "import pyopencl\n" + IMPORTS + WORK
    with visible(driver_link().resolve()) if driver_link().exists() else contextlib.nullcontext():
        result = run(sys.executable, "-c", program)
    assert result.returncode == 0, result.stderr
