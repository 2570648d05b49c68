"""Fixtures that run a test on every backend, allocator and way of sharing memory."""

import pytest

import allocator_core as ac

pytest.register_assert_rewrite("support")

# The third part forces what another kind of device would do. The driver underneath is real.
OPENCL_SETUPS = [
    "opencl-aligned_malloc",
    "opencl-memfd",
    "opencl-cl_mem",
    "opencl-aligned_malloc-mapped",
    "opencl-memfd-discrete",
]
SETUPS = ["host-aligned_malloc", "host-memfd", *OPENCL_SETUPS]


@pytest.fixture
def open_backend(monkeypatch):
    """`ac.open_backend`, which also takes a setup's name. Checks the books at the end."""
    opened = []

    def open_one(setup, allocator=None, **options):
        name, named_allocator, behaviour = [*setup.split("-"), None, None][:3]
        if behaviour:
            from allocator_core.backends.opencl.sharing_probe import Sharing, SharingProbe

            sharing = {"mapped": Sharing.MAPPED, "discrete": Sharing.NONE}[behaviour]
            monkeypatch.setattr(SharingProbe, "sharing", lambda *_: sharing)
        opened.append(ac.open_backend(name, allocator or named_allocator, **options))
        return opened[-1]

    yield open_one
    for each in opened:
        each._pool.check()
        each.close()


@pytest.fixture(params=SETUPS)
def setup(request):
    return request.param


@pytest.fixture
def backend(open_backend, setup):
    return open_backend(setup)


@pytest.fixture(params=OPENCL_SETUPS)
def opencl(request, open_backend):
    return open_backend(request.param)


@pytest.fixture(params=["host", "opencl"])
def backend_name(request):
    return request.param
