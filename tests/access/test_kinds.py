"""A new kind of memory is one class, and every kind takes many views in linear time."""

import time

import numpy as np
import pytest

import allocator_core as ac
from allocator_core.access.interface import Access


class Inverted(Access):
    """Memory whose bits the device keeps flipped, so that the host's turn has work to do."""

    def enter_host(self, allocation, claim):
        self._flip(allocation, claim)

    def end_host(self, allocation, claim):
        if claim.is_ready:
            self._flip(allocation, claim)

    def _flip(self, allocation, claim):
        start, size = allocation.offset + claim.start, claim.stop - claim.start
        self.storage.memory.host.array(start, size)[:] ^= 0xFF


class InvertedStorage(ac.Storage):
    access = Inverted


class InvertingBackend(ac.Backend):
    name = "inverting"
    sources = ac.MemorySource.Malloc

    def wrap(self, memory):
        return InvertedStorage(memory)


def test_a_new_kind_needs_no_change_elsewhere():
    def clear_low_bits(views):
        assert views[0].tolist() == [0xFE, 0xFD, 0xFC, 0xFB][-len(views[0]) :]
        views[0] |= 0x01

    with InvertingBackend("aligned_malloc") as backend:
        imported = backend.tensor(4, np.uint8, import_flags=ac.MemorySource.Malloc)
        imported.import_memory(bytearray(4))
        for tensor in backend.tensor(4, np.uint8), imported:
            tensor.copy_from([1, 2, 3, 4])
            view = np.asarray(tensor)
            with pytest.raises(ac.MappingError, match="view"):
                backend.submit(clear_low_bits, [tensor.region], [True])
            del view
            backend.submit(clear_low_bits, [tensor[1:].region], [True])
            assert tensor.numpy().tolist() == [1, 2, 2, 4]


WAYS = {
    "whole": lambda tensor, index: tensor,
    "rows": lambda tensor, index: tensor[-1 - index],
    "tails": lambda tensor, index: tensor[index:],
    "heads": lambda tensor, index: tensor[: index + 1],
}


@pytest.mark.parametrize("part", WAYS.values(), ids=WAYS)
@pytest.mark.parametrize("setup", ["host", "opencl-cl_mem", "host-mapped"])
def test_many_views_take_linear_time(open_backend, setup, part, monkeypatch):
    if setup == "host-mapped":
        mapped = type("Mapped", (ac.Storage,), {"unmap": lambda *_: None})
        monkeypatch.setattr(ac.Backend, "wrap", lambda _, memory: mapped(memory))
    backend = open_backend(setup.removesuffix("-mapped"))

    def seconds_a_view(count):
        tensor = backend.tensor((count, 4), np.float32)
        parts = [part(tensor, index) for index in range(count)]
        started = time.thread_time()
        views = [np.asarray(each) for each in parts]
        while views:
            views.pop(len(views) // 2)
        return (time.thread_time() - started) / count

    # As many views on each side, since some kernels' clocks tick only every 10 ms.
    assert seconds_a_view(8000) < 5 * sum(seconds_a_view(400) for _ in range(20)) / 20
