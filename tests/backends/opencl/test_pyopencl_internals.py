"""Each private name of pyopencl's is tried before it is trusted."""

import pyopencl as cl
import pytest

from allocator_core.backends.opencl import pyopencl_internals
from support import run_python

pytestmark = pytest.mark.guest


def test_todays_pyopencl_has_the_shortcuts():
    assert pyopencl_internals.enqueue_read is cl._cl._enqueue_read_buffer
    assert pyopencl_internals.enqueue_write is cl._cl._enqueue_write_buffer


@pytest.mark.parametrize("change", ["delattr(owner, name)", "setattr(owner, name, print)"])
def test_the_public_calls_stand_in_for_names_that_are_gone_or_changed(change):
    run_python(f"""
        import pyopencl as cl
        names = ["_enqueue_read_buffer", "_enqueue_write_buffer"]
        real = [(cl._cl, name, getattr(cl._cl, name)) for name in names]
        for owner, name, _ in real:
            {change}
        import allocator_core.backends.opencl.pyopencl_internals
        for each in real:  # pyopencl's own `enqueue_copy` needs them.
            setattr(*each)
        backend = ac.open_backend("opencl", "cl_mem")
        region = backend.allocate(4096)
        write(region, 1)
        kernel(backend, "add")(1024, region, region, 2)
        assert set(read(region)) == {{3}}
    """)


def test_a_shortcut_that_does_something_else_is_refused():
    run_python("""
        import pyopencl as cl, pytest
        real = cl._cl._enqueue_write_buffer
        cl._cl._enqueue_write_buffer = lambda *given: real(*given[:3])
        cl._cl._enqueue_write_buffer.__doc__ = real.__doc__
        with pytest.raises(ac.BackendUnavailableError, match="wrong answer"):
            ac.open_backend("opencl")
    """)
