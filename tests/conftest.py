"""Fixtures that run a test on every backend, allocator and way of sharing memory."""

import functools
import gc
import os
import signal
import threading
from pathlib import Path

import pytest

import allocator_core as ac
from allocator_core.system import background

pytest.register_assert_rewrite("arm_nn", "support")
# Otherwise ONNX Runtime reports to its makers.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
# A shell starts background jobs with SIGINT ignored, and the tests of Ctrl-C would never end.
signal.signal(signal.SIGINT, signal.default_int_handler)

# The third part forces what another kind of device would do. The driver underneath is real.
OPENCL_SETUPS = [
    "opencl-aligned_malloc",
    "opencl-memfd",
    "opencl-cl_mem",
    "opencl-aligned_malloc-mapped",
    "opencl-memfd-discrete",
]
GLES_SETUPS = ["gles", "gles-aligned_malloc", "gles-memfd"]
SETUPS = ["host-aligned_malloc", "host-memfd", *OPENCL_SETUPS, *GLES_SETUPS]
# On an NVIDIA GPU where there is one, and otherwise on the stand-in of `profiles.cuda`.
CUDA_SETUPS = ["opencl-cuda", "gles-cuda"]
ALSO_ON_CUDA = "regions/test_region.py", "tensors/test_tensor.py", "tensors/test_group.py"
# One for each way in which a profile shares memory. Tests marked `profiles` run on these too.
PROFILE_SETUPS = [
    "opencl-aligned_malloc-mali",
    "opencl-memfd-mali-dmabuf",
    "opencl-memfd-amd",
    "opencl-memfd-intel-dmabuf",
]


@functools.cache
def why_no_gles():
    try:
        ac.open_backend("gles").close()
    except ac.BackendUnavailableError as error:
        return str(error)


def pytest_configure(config):
    config.addinivalue_line("markers", "unified_memory: needs an OpenCL device that shares memory")
    config.addinivalue_line("markers", "profiles: its `setup` is also each driver profile's")


def pytest_generate_tests(metafunc):
    given = [mark.args[0] for mark in metafunc.definition.iter_markers("parametrize")]
    if "setup" in metafunc.fixturenames and not any("setup" in names for names in given):
        more = PROFILE_SETUPS if metafunc.definition.get_closest_marker("profiles") else []
        cuda = CUDA_SETUPS if str(metafunc.definition.path).endswith(ALSO_ON_CUDA) else []
        metafunc.parametrize("setup", SETUPS + more + cuda)


@pytest.fixture(autouse=True, scope="module")
def _small_heap():
    """A pool collects garbage before it gives up, which mustn't walk all libraries' objects."""
    gc.collect()
    gc.freeze()


def pytest_runtest_setup(item):
    """Tests in a `gles` folder, or with a parameter for that backend, need a driver."""
    from support import shares_host_memory

    if item.get_closest_marker("unified_memory") and not shares_host_memory():
        pytest.skip("the OpenCL device has memory of its own")
    values = item.callspec.params.values() if hasattr(item, "callspec") else ()
    names = [Path(value).stem for value in values if isinstance(value, str | Path)]
    named = any(name.split("-")[0] == "gles" for name in names)
    if (named or item.path.parent.name == "gles") and why_no_gles():
        (pytest.fail if os.environ.get("REQUIRE_GLES") else pytest.skip)(why_no_gles())


@pytest.fixture
def profile(monkeypatch):
    """Lays the named profile over the driver, once. A rule that was broken fails the test."""
    drivers = {}

    def install(name, dma_bufs=False, cached=False):
        from profiles import PROFILES, DmaBufs
        from support import shares_host_memory

        if not shares_host_memory():
            pytest.skip("the profiles make their buffers on host memory")
        if name not in drivers:
            drivers[name] = PROFILES[name](monkeypatch)
            if dma_bufs:
                DmaBufs(monkeypatch, drivers[name], cached)
        return drivers[name]

    yield install
    assert [rule for driver in drivers.values() for rule in driver.broken] == []


@pytest.fixture
def cuda_for(monkeypatch, profile):
    """Makes CUDA work beside the named backend. Returns the stand-in, or None on a real GPU."""
    stand_ins = {}

    def install(name):
        import gpus

        if name not in stand_ins and not gpus.has_cuda():
            stand_ins[name] = gpus.stand_in_for(name, monkeypatch, profile)
        return stand_ins.get(name)

    yield install
    for each in stand_ins.values():
        from support import eventually

        # Or this test's memory would go back to the next one's stand-in.
        eventually(lambda each=each: not each.mappings)
        # Chores take turns, so the one that unmapped the last piece is over when this one runs.
        ran = threading.Event()
        background.add(ran.set, 0)
        assert ran.wait(10)
    assert [rule for each in stand_ins.values() for rule in each.broken] == []


@pytest.fixture
def open_backend(monkeypatch, profile, cuda_for):
    """`ac.open_backend`, which also takes a setup's name. Checks the books at the end."""
    opened = []

    def open_one(setup, allocator=None, **options):
        name, named_allocator, behaviour = [*setup.split("-"), None, None][:3]
        if named_allocator == "cuda":
            from allocator_core_cuda import CudaAllocator

            cuda_for(name)
            allocator = allocator or CudaAllocator()
        if behaviour == "discrete":
            from discrete import make_discrete

            make_discrete(monkeypatch)
        elif behaviour == "mapped":
            from allocator_core.backends.opencl.sharing_probe import Sharing, SharingProbe
            from support import shares_host_memory

            # Only memory that is really shared can be made to go through the driver's map.
            if shares_host_memory():
                monkeypatch.setattr(SharingProbe, "sharing", lambda *_: Sharing.MAPPED)
        elif behaviour:
            profile(behaviour, dma_bufs=setup.endswith("-dmabuf"))
        opened.append(ac.open_backend(name, allocator or named_allocator or None, **options))
        return opened[-1]

    yield open_one
    for each in opened:
        each._pool.check()
        each.close()


@pytest.fixture
def backend(open_backend, setup):
    return open_backend(setup)


@pytest.fixture(params=OPENCL_SETUPS)
def opencl(request, open_backend):
    return open_backend(request.param)


@pytest.fixture(params=["host", "opencl", "gles"])
def backend_name(request):
    return request.param
