"""Driver-mapped memory keeps to OpenCL's rules for maps, also while it maps ahead."""

import random

import numpy as np
import pyopencl as cl
import pytest

from allocator_core.backends.opencl import kernel as launching
from allocator_core.backends.opencl.storage import MappedStorage
from support import held, kernel, read, write

pytestmark = pytest.mark.unified_memory
SIZE = 4096


class Referee:
    """Records the driver's maps, and fails any call that the specification forbids."""

    def __init__(self, monkeypatch):
        self.open, self.calls = [], []
        for name in ("map", "map_in_order", "unmap", "unmap_in_order"):
            monkeypatch.setattr(MappedStorage, name, self._watch(name))

    def _watch(self, name):
        real = getattr(MappedStorage, name)

        def watched(storage, offset, size, *rest):
            start = storage.memory.host.address + offset
            self.calls.append(name)
            if name.startswith("map"):
                self.require_unmapped(start, size, rest[0] != "r")
                self.open.append((start, size, rest[0] != "r"))
            else:
                self.open.remove(next(each for each in self.open if each[:2] == (start, size)))
            return real(storage, offset, size, *rest)

        return watched

    def require_unmapped(self, start, size, writes):
        for first, count, is_written in self.open:
            assert not (first < start + size and start < first + count and (writes or is_written))

    def require_free(self, view):
        storage, offset = view.place
        self.require_unmapped(storage().memory.host.address + offset, view.size, True)


@pytest.fixture
def mapped(open_backend):
    return open_backend("opencl-aligned_malloc-mapped")


@pytest.fixture
def referee(monkeypatch):
    return Referee(monkeypatch)


def skip_unless_it_maps_ahead(backend):
    if backend._queues.is_rusticl or backend.device.type & cl.device_type.GPU:
        pytest.skip("this device doesn't map ahead")


def test_a_loop_of_frames_maps_only_on_the_kernels_queue(referee, mapped):
    skip_unless_it_maps_ahead(mapped)
    frame, result, add = mapped.allocate(SIZE), mapped.allocate(SIZE), kernel(mapped, "add")
    for number in range(4):
        referee.calls.clear()
        write(frame, number)
        add(SIZE // 4, frame, result, 1)
        assert set(read(result)) == {number + 1}
    assert referee.calls == ["unmap_in_order"] * 2 + ["map_in_order"] * 2


def test_bytes_that_the_host_leaves_alone_are_not_mapped_again(referee, mapped):
    region, add = mapped.allocate(SIZE), kernel(mapped, "add")
    write(region, 0)
    for _ in range(4):
        referee.calls.clear()
        add(SIZE // 4, region, region, 1)
    assert (referee.calls, referee.open) == ([], [])


def test_spare_maps_are_few_and_delay_no_map_on_a_busy_queue(referee, mapped):
    regions = [mapped.allocate(SIZE) for _ in range(100)]
    with held(mapped.queue):
        for number, region in enumerate(regions):
            write(region, number)
            assert set(read(region)) == {number}
    assert len(referee.open) <= 16 * mapped.stats().upstream_allocations
    del regions, region
    mapped.trim()
    assert not referee.open


def test_random_programs_keep_to_the_rules(referee, mapped, monkeypatch):
    real, chance = launching.set_argument, random.Random(0)

    def set_argument(kernel, index, value):
        if isinstance(value, cl.Buffer):
            referee.require_free(value)
        real(kernel, index, value)

    add, live = kernel(mapped, "add"), []
    mapped.allocate(1)  # The probes run now.
    monkeypatch.setattr(launching, "set_argument", set_argument)
    for step in range(1500):
        if len(live) < 3:
            words = 256 * chance.randint(1, 6)
            live.append((region := mapped.allocate(4 * words), np.full(words, step, np.uint32)))
            write(region, step)
        region, model = chance.choice(live)
        start = chance.choice([0, 0, 256 * chance.randrange(len(model) // 256)])
        part, expected = region.subregion(4 * start, region.size - 4 * start), model[start:]
        match chance.choice(["write", "read", "launch", "launch", "export", "free"]):
            case "write":
                write(part, step)
                expected[:] = step
            case "read":
                assert (read(part) == expected).all()
            case "launch":
                source, values = chance.choice([(part, expected), *live[:1]])
                if source is part or source is not region:
                    count = min(len(values), len(expected))
                    add(count, source, part, 1)
                    expected[:count] = values[:count] + 1
            case "export":
                buffer = part.cl_buffer(mapped.queue)
                referee.require_free(part._expose()[0])
                cl.enqueue_fill_buffer(mapped.queue, buffer, np.uint32(step), 0, part.size)
                expected[:] = step
            case "free":
                live = [each for each in live if each[0] is not region]
    skip_unless_it_maps_ahead(mapped)
    assert referee.calls.count("map_in_order") > 20
