import inspect

import numpy as np
import pytest

import allocator_core as ac
from allocator_core.backends import opening
from support import Ledger, run_python


def test_auto_takes_opencl_where_it_works():
    with ac.open_backend() as backend:
        assert (backend.name, backend.allocator_name) == ("opencl", "aligned_malloc")


def test_auto_falls_back_and_a_named_backend_never_does():
    run_python("""
        import pytest
        os.environ["PYOPENCL_CTX"] = "no such platform"
        assert ac.open_backend().name != "opencl"
        for options in [{"name": "opencl"}, {"allocator": "cl_mem"}, {"device": 99}]:
            with pytest.raises(ac.BackendUnavailableError):
                ac.open_backend(**options)
    """)


def test_a_backend_that_cannot_honour_an_allocator_says_why():
    with pytest.raises(ac.BackendUnavailableError, match="needs the opencl backend"):
        ac.open_backend("host", "cl_mem")
    with pytest.raises(ac.BackendUnavailableError, match="gives Gralloc"):
        ac.open_backend("host", Ledger(ac.MemorySource.Gralloc))


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"allocator": Ledger}, TypeError),
        ({"allocator": Ledger(), "allocator_options": {"a": 1}}, ValueError),
        ({"limit": -1}, ValueError),
        ({"limit": 1e9}, TypeError),
        ({"limt": 1}, TypeError),
    ],
)
def test_bad_options_are_refused(backend_name, options, error):
    with pytest.raises(error):
        ac.open_backend(backend_name, **options)


def test_the_callers_queue_is_used_and_must_be_in_order(open_backend):
    import pyopencl as cl

    context = open_backend("opencl").context
    queue = cl.CommandQueue(context)
    backend = open_backend("opencl-cl_mem", queue=queue)
    assert (backend.queue, backend.context) == (queue, context)
    any_order = cl.command_queue_properties.OUT_OF_ORDER_EXEC_MODE_ENABLE
    with pytest.raises(ValueError, match="in-order"):
        ac.open_backend("opencl", queue=cl.CommandQueue(context, properties=any_order))


def test_a_host_kernel_is_python(open_backend):
    backend = open_backend("host")
    tensor = backend.tensor((2, 2), np.float32)
    backend.kernel(lambda size, out, value: out.fill(value * size[0]))(3, tensor, 0.5)
    with tensor.map("r") as values:
        assert values.tolist() == [[1.5, 1.5], [1.5, 1.5]]
    with pytest.raises(ac.KernelError, match="OpenCL C needs"):
        backend.kernel("kernel void k(global int *a) {}", "k")


@pytest.mark.parametrize("name", ["gles"])
def test_share_context_makes_auto_take_gles(name):
    with pytest.raises((ac.AllocatorError, ValueError)) as named:
        ac.open_backend(name, share_context=True)
    with pytest.raises(named.type) as chosen:
        ac.open_backend(share_context=True)
    assert str(chosen.value) == str(named.value)


def test_an_option_left_at_its_default_asks_for_no_backend():
    with ac.open_backend(share_context=False, profiling=True) as backend:
        assert (backend.name, backend.profile()) == ("opencl", [])
    run_python("""
        os.environ["PYOPENCL_CTX"] = "no such platform"
        assert ac.open_backend(device=None, profiling=False).name != "opencl"
    """)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"limt": 1}, "no built-in backend has the option 'limt'"),
        ({"device": 0, "share_context": True}, "device is for 'opencl' and share_context is for"),
    ],
)
def test_auto_names_options_that_no_backend_takes(options, message):
    with pytest.raises(TypeError, match=message):
        ac.open_backend(**options)


def test_auto_knows_each_backends_own_options(open_backend, backend_name):
    parameters = inspect.signature(type(open_backend(backend_name))).parameters.values()
    own = {
        each.name: each.default
        for each in parameters
        if each.kind is each.KEYWORD_ONLY and each.name not in opening._COMMON_OPTIONS
    }
    assert own == opening._OWN_OPTIONS.get(backend_name, {})
