"""Commands that really fail, behind a user event that is set to an error."""

import textwrap

import pytest

import allocator_core as ac
from allocator_core.backends.opencl import queues, storage
from support import kernel, read, run_python, write

# PoCL 3.1 aborts if a command fails while another that it waits for ends, or after its event was
# released. So everything else is over before the gate, and its marker is kept.
PRELUDE = """
import pyopencl as cl, pytest

markers = []
backend = ac.open_backend("opencl", ALLOCATOR)
fill, add = kernel(backend, "fill"), kernel(backend, "add")
region, other = backend.allocate(8192), backend.allocate(8192)
for each in (region, other):
    fill(2048, each, 1)

def doom(queue):
    backend.finish()
    gate = cl.UserEvent(backend.context)
    markers.append(cl.enqueue_marker(queue, wait_for=[gate]))
    if queue is backend.queue:  # Not every driver fails a command for the one before it.
        backend._queues.require(markers[-1])
    fill(2048, region, 2)
    return lambda: gate.set_status(-5)

def unreadable(target):
    for _ in range(3):
        with pytest.raises(ac.KernelError, match="failed"):
            read(target)
        with contextlib.suppress(ac.KernelError):
            backend.finish()

def recovers():
    fill(2048, region, 3)
    assert set(read(region)) == {3}
    backend.close()
"""

PROGRAMS = {
    "before the wait": """
        doom(backend.queue)()
        unreadable(region)
        assert set(read(other)) == {1}
        recovers()
    """,
    "during the wait": """
        soon(doom(backend.queue))
        unreadable(region)
        recovers()
    """,
    "under a non-blocking map": """
        fail = doom(backend.queue)
        mapping = region.map("r", blocking=False)
        fail()
        with pytest.raises(ac.KernelError), mapping:
            pass
        unreadable(region)
        recovers()
    """,
    "on the caller's own queue": """
        queue = cl.CommandQueue(backend.context)
        buffer = region.cl_buffer(queue)
        doom(queue)()
        unreadable(region)
    """,
    "and later kernels use its output": """
        doom(backend.queue)()
        unreadable(region)
        add(2048, region, other, 1)
        unreadable(other)
        fill(1024, region.subregion(0, 4096), 4)
        unreadable(region.subregion(4096, 4096))
        recovers()
    """,
    "and nobody waits": "doom(backend.queue)()",
}


@pytest.mark.parametrize("allocator", ["aligned_malloc", "cl_mem"])
@pytest.mark.parametrize("when", PROGRAMS)
def test_a_failed_command_never_gives_stale_data(allocator, when):
    program = PRELUDE.replace("ALLOCATOR", repr(allocator)) + textwrap.dedent(PROGRAMS[when])
    # pyopencl prints this when it drops the event of a failed transfer.
    noise = r"PyOpenCL WARNING: a clean-up operation failed.*\nclWaitForEvents failed.*\n"
    run_python(program, timeout=30, noise=noise)


@pytest.mark.parametrize(
    ("setup", "module", "call"),
    [
        ("opencl-cl_mem", queues, "_enqueue_read_buffer"),
        ("opencl-cl_mem", queues, "_enqueue_write_buffer"),
        pytest.param(
            "opencl-aligned_malloc-mapped",
            storage,
            "_enqueue_map",
            marks=pytest.mark.unified_memory,
        ),
    ],
)
def test_a_transfer_that_the_driver_refuses_is_a_kernel_error(backend, monkeypatch, module, call):
    """NVIDIA's does so when a command that the transfer follows fails during the call."""
    region, add, real = backend.allocate(64), kernel(backend, "add"), getattr(module, call)
    write(region, 1)

    def past_the_end(queue, buffer, what, _offset, *rest, **options):
        return real(queue, buffer, what, 1 << 30, *rest, **options)

    def step():
        add(16, region, region, 0)
        return set(read(region))

    with monkeypatch.context() as patch:
        patch.setattr(module, call, past_the_end)
        with pytest.raises(ac.KernelError, match=r"failed on the device.*INVALID_VALUE"):
            step()
    assert step() == {1}
