import pyopencl as cl
import pytest

import allocator_core as ac
from allocator_core.backends.opencl.devices import choose_device


@pytest.fixture(scope="module")
def context():
    return cl.Context([choose_device()])


def test_buffer_belongs_to_the_context_and_free_releases_it(context):
    allocator = ac.load_allocator("cl_mem", context=context)
    buffer = allocator.allocate(1000, 0)
    assert (buffer.size, buffer.context) == (1000, context)
    allocator.free(buffer)
    with pytest.raises(cl.LogicError, match="double-unref"):
        buffer.release()


def test_more_than_the_device_allows_is_a_memory_error(context):
    too_much = context.devices[0].max_mem_alloc_size + 1
    with pytest.raises(MemoryError):
        ac.load_allocator("cl_mem", context=context).allocate(too_much, 0)
