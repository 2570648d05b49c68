"""A channel's memory is recycled, and goes back when it isn't needed."""

import collections
import random
from pathlib import Path

import pytest

import allocator_core as ac
from allocator_core.sharing.channel.diversion import Diversion
from sharing.peers import full_descriptor_table
from sharing.streams import put
from support import MIB, eventually, open_descriptors, read, soon


def mapped_shared_bytes():
    lines = Path("/proc/self/maps").read_text().splitlines()
    ranges = [line.split()[0].split("-") for line in lines if "memfd:allocator-core" in line]
    return sum(int(stop, 16) - int(start, 16) for start, stop in ranges)


def test_a_steady_stream_of_mixed_sizes_allocates_nothing(name, host, open_backend):
    chance = random.Random(0)
    with (
        ac.Channel.create(name, host, dtype="u1") as writer,
        ac.Channel.open(name, open_backend("host")) as reader,
    ):
        for count in range(3000):
            if count == 1000:
                before = host.stats().upstream_allocations
            writer.publish(writer.borrow(0, shape=chance.randrange(3 * MIB)))
            reader.receive(0)
        assert host.stats().upstream_allocations == before < 20


@pytest.mark.parametrize("afterwards", ["idle", "small frames"])
def test_both_ends_shrink_after_a_burst(name, open_backend, afterwards):
    source = open_backend("host-memfd", cache_seconds=0.05)
    with (
        ac.Channel.create(name, source, dtype="u1") as writer,
        ac.Channel.open(name, open_backend("host")) as reader,
        ac.Channel.open(name, open_backend("host"), latest=True) as _never_reads,
    ):
        baseline, descriptors = mapped_shared_bytes(), open_descriptors()
        for size in (8 * MIB, 8 * MIB, 8 * MIB, 1):
            writer.publish(writer.borrow(shape=size))
        for _ in range(4):
            reader.receive()
        assert mapped_shared_bytes() - baseline > 40 * MIB

        def has_shrunk():
            if afterwards != "idle":
                writer.publish(writer.borrow(shape=1000))
                reader.receive()
            return mapped_shared_bytes() - baseline < MIB and open_descriptors() <= descriptors + 9

        eventually(has_shrunk)


def test_idle_buffers_stay_within_a_budget_of_the_frames_in_flight(name, open_backend):
    source, chance = open_backend("host-memfd", cache_seconds=None), random.Random(0)
    sizes = [int(chance.lognormvariate(14.5, 1)) for _ in range(150)]
    with (
        ac.Channel.create(name, source, dtype="u1") as writer,
        ac.Channel.open(name, open_backend("host")) as reader,
    ):
        held = collections.deque(maxlen=2)
        for size in sizes:
            writer.publish(writer.borrow(0, shape=size))
            held.append(reader.receive(0))
    most_in_flight = max(sum(sizes[first:][:3]) for first in range(len(sizes)))
    assert source.stats().peak_reserved_bytes <= 1.6 * most_in_flight


def test_under_a_limit_the_writer_waits_for_memory_that_will_come_back(name, open_backend):
    source = open_backend("host-memfd", limit=5 * MIB)
    with (
        ac.Channel.create(name, source, dtype="u1") as writer,
        ac.Channel.open(name, open_backend("host")) as reader,
    ):
        for _ in range(2):
            writer.publish(writer.borrow(0, shape=2 * MIB))
        with pytest.raises(TimeoutError, match="2 unread"):
            writer.borrow(0, shape=2 * MIB)
        soon(lambda: [reader.receive() for _ in range(2)])
        assert writer.borrow(10, shape=4 * MIB).region.size == 4 * MIB
        with pytest.raises(ac.OutOfMemoryError, match="limit"):
            writer.borrow(shape=6 * MIB)


def test_a_reader_with_a_full_descriptor_table_loses_no_frame(name, host, open_backend):
    with (
        ac.Channel.create(name, host, dtype="u4") as writer,
        ac.Channel.open(name, open_backend("host")) as reader,
    ):
        frame = writer.borrow(shape=2)
        frame.copy_from([5, 6])
        writer.publish(frame)
        writer.close()
        with full_descriptor_table(), pytest.raises(ac.AllocatorError, match="many open files"):
            reader.receive()
        assert [read(frame).tolist() for frame in reader] == [[5, 6]]


def test_a_channel_with_a_shape_allocates_only_at_first(ends):
    writer, reader = ends(slots=3)
    baseline = mapped_shared_bytes()
    for value in range(30):
        put(writer, value, value, value, timeout=0)
        for _ in range(3):
            reader.receive()
    assert mapped_shared_bytes() <= baseline


def test_trim_frees_idle_buffers_that_the_cache_would_keep(name, open_backend):
    source = open_backend("host-memfd", cache_seconds=None)
    with ac.Channel.create(name, source, 4, "u1") as writer:
        reserved = source.stats().reserved_bytes
        writer.publish(writer.borrow(shape=MIB))
        assert source.stats().reserved_bytes >= reserved + MIB
        source.trim()
        assert source.stats().reserved_bytes == reserved


def test_a_sweep_may_come_in_while_a_buffer_is_freed(name, open_backend, monkeypatch):
    """Unmapping lets other threads run. A finaliser stands in for the background one."""
    source, chance = open_backend("host-memfd"), random.Random(3)
    with (
        ac.Channel.create(name, source, 4, "u4", slots=8) as writer,
        ac.Channel.open(name, open_backend("host")) as reader,
        monkeypatch.context() as patch,
    ):
        patch.setattr(Diversion, "__del__", lambda _: source.trim(), raising=False)
        for _ in range(10):
            for value in range(8):
                frame = writer.borrow(0)
                with frame.map() as words:
                    leftover = words[:]
                    leftover[:] = value
                if chance.random() < 0.2:
                    frame.region.fileno()
                writer.publish(frame)
                del leftover, words
            assert [read(reader.receive(0))[0] for _ in range(8)] == list(range(8))
