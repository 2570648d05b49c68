"""GStreamer brings an unwinder of its own, on which a C++ exception can crash the process."""

import contextlib
import ctypes.util
import importlib.util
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
HELPERS = f"import sys; sys.path.append({str(Path(__file__).parents[2])!r})\n"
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
backend = ac.open_backend("opencl")
for fail in (
    lambda: backend.kernel("not a program", "add"),
    lambda: backend.kernel(SOURCE, "add")(1 << 20, backend.allocate(4), 1, local_size=1 << 20),
    lambda: cl.Buffer(backend.context, cl.mem_flags.READ_WRITE, 0),
):
    try:
        fail()
    except (ac.KernelError, cl.Error):
        print("raised")
"""
A_SESSION = """
import onnxruntime, onnx_models, pytest
from allocator_core.interop.onnxruntime import open_session
backend = ac.open_backend("host")
session = open_session(onnx_models.unary("Neg", [2]), backend)
assert session.run(None, {session.get_inputs()[0].name: np.float32([1, 2])})[0].tolist() == [-1, -2]
for fail in (lambda: open_session(b"no model", backend), lambda: session.run(None, {"x": [1]})):
    with pytest.raises(Exception):
        fail()
"""
# What comes before `Gst.init()`. NumPy brings the C++ runtime.
FIRST = {"this package": IMPORTS, "GStreamer": "", "NumPy": "import numpy\n"}


def drivers_visible():
    """For a child that calls OpenCL's loader before a backend has shown it the installed driver."""
    return visible(driver_link().resolve()) if driver_link().exists() else contextlib.nullcontext()


@pytest.fixture(scope="module")
def start():
    for source in (START_GSTREAMER, START_WITHOUT_BINDINGS):
        if run(sys.executable, "-c", source).returncode == 0:
            return source
    return (pytest.fail if os.environ.get("REQUIRE_GSTREAMER") else pytest.skip)("no GStreamer")


@pytest.mark.parametrize("first", FIRST)
def test_work_and_errors_survive_gstreamer(start, first):
    result = run(sys.executable, "-c", FIRST[first] + start + IMPORTS + WORK + A_FAILURE)
    assert (result.returncode, result.stdout) == (0, "raised\n" * 3), result.stderr


@pytest.mark.parametrize("first", FIRST)
def test_a_session_and_its_errors_survive_gstreamer(start, first):
    pytest.importorskip("onnxruntime")
    result = run(sys.executable, "-c", HELPERS + FIRST[first] + start + IMPORTS + A_SESSION)
    assert result.returncode == 0, result.stderr


def test_libunwinds_symbols_stay_as_they_are(start):
    look = "print(ctypes.cast(ctypes.CDLL(None)._Unwind_Resume, ctypes.c_void_p).value)\n"
    result = run(sys.executable, "-c", "import ctypes, numpy\n" + start + look + IMPORTS + look)
    before, after = result.stdout.split()
    assert before == after


def test_a_program_may_start_the_drivers_itself(start):
    own = "import pyopencl\npyopencl.get_platforms()\n"
    with drivers_visible():
        result = run(
            sys.executable, "-c", FIRST["NumPy"] + start + IMPORTS + own + WORK + A_FAILURE
        )
    assert (result.returncode, result.stdout) == (0, "raised\n" * 3), result.stderr


@pytest.mark.parametrize("first", FIRST)
def test_every_order_works_with_a_preloaded_malloc(start, monkeypatch, first):
    malloc = ctypes.util.find_library("mimalloc") or pytest.skip("no mimalloc")
    monkeypatch.setenv("LD_PRELOAD", malloc)
    session = A_SESSION if importlib.util.find_spec("onnxruntime") else ""
    program = HELPERS + FIRST[first] + start + IMPORTS + WORK + A_FAILURE + session
    result = run(sys.executable, "-W", "error::RuntimeWarning", "-c", program)
    assert (result.returncode, result.stdout) == (0, "raised\n" * 3), result.stderr


def test_loading_beside_gstreamer_does_not_make_the_stack_executable(start):
    look = "print(*[line.split()[1] for line in open('/proc/self/maps') if '[stack]' in line])"
    program = FIRST["NumPy"] + start + IMPORTS + "import pyopencl\n" + look
    result = run(sys.executable, "-c", program)
    assert result.stdout == "rw-p\n", result.stderr


def test_ordinary_work_makes_pyopencl_throw_nothing(start):
    """In this order pyopencl alone gets the other unwinder, and dies of any exception."""
    drivers_first = """
import ctypes, importlib.util, numpy, pathlib
folder = pathlib.Path(importlib.util.find_spec("pyopencl").origin).parent
for loader in folder.glob(".libs/libOpenCL*"):
    ctypes.CDLL(loader).clGetPlatformIDs(0, None, ctypes.byref(ctypes.c_uint()))
"""
    program = drivers_first + start + "import pyopencl\n" + IMPORTS + WORK
    with drivers_visible():
        result = run(sys.executable, "-c", program)
    assert result.returncode == 0, result.stderr
