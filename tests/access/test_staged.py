"""Staged memory ends up with the newest bytes, whichever side wrote them."""

import os

import numpy as np
import pytest

from support import kernel, placed, read


@pytest.mark.parametrize("mode", ["discard", "rw"])
def test_taking_the_descriptor_keeps_the_writes_of_an_open_map(open_backend, mode):
    backend = open_backend("opencl-memfd-discrete")
    region = backend.allocate(4096)
    kernel(backend, "fill")(1024, region, 0x01010101)
    if mode == "rw":
        region.cl_buffer(backend.queue)  # From now on, any byte may be newer on the device.
    with region.subregion(0, 2048).map(mode) as data:
        data[:] = 2
        descriptor = region.fileno()
    assert os.pread(descriptor, 4096, 0) == bytes([2] * 2048 + [1] * 2048)


def test_a_launch_that_raises_leaves_an_import_to_its_owner(open_backend):
    backend, words = open_backend("opencl"), placed(64, 4)
    region = backend.import_memory(words)
    assert not region.zero_copy
    with pytest.raises(ZeroDivisionError):
        backend.submit(lambda views: 1 / 0, [region], [True])
    backend.finish()
    words[:] = 9
    assert np.all(read(region) == 9)


def test_taking_the_descriptor_waits_for_a_download_that_a_map_began(open_backend):
    backend, size = open_backend("opencl-memfd-discrete"), 64 << 20
    region = backend.allocate(size)
    kernel(backend, "fill")(size // 4, region, 0x01010101)
    backend.finish()
    region.map("r", blocking=False)
    assert os.pread(region.fileno(), 4, size - 4) == bytes([1] * 4)
