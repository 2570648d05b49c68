import array
import fcntl
import json
import multiprocessing
import os
import random
import resource
import socket
import struct
import threading

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import allocator_core as ac
from allocator_core.system import memfd
from sharing.peers import can_be_written, full_descriptor_table, peer
from support import SEAL_SEAL, Ledger, held, kernel, open_descriptors, read, soon, write

INFOS = [
    ac.TensorInfo((), np.float64),
    ac.TensorInfo((0, 3), np.int16),
    ac.TensorInfo((3, 5), ">u2"),
    ac.TensorInfo((3, 5), ac.DataType.BFloat16),
    ac.TensorInfo(4, "datetime64[ms]"),
    ac.TensorInfo(4, np.dtype([("a", "u1"), ("b", "f4", (2,))], align=True)),
    ac.TensorInfo((3, 5), np.float32, strides=(4, 64)),
    ac.TensorInfo((5, 10), np.float32, padding=((4, 4), (4, 36))),
    ac.TensorInfo((1, 2, 2, 3), np.uint8, layout=ac.DataLayout.NHWC, scale=0.1, zero_point=3),
    ac.TensorInfo((2, 3), ac.DataType.QSymmS8, scale=[0.1, 0.2, 0.3], scale_axis=1),
]


def passed(pair, item, backend, **options):
    ac.send(pair[0], item, **options)
    return ac.receive(pair[1], backend)


def all_that_arrives(connection):
    """The bytes behind the next message's descriptor."""
    _, (descriptor,), *_ = socket.recv_fds(connection, 1000, 1)
    with open(descriptor, "rb") as file:
        return os.pread(file.fileno(), 1 << 20, 0)


@pytest.mark.parametrize("allocator", ["memfd", "aligned_malloc"])
@pytest.mark.parametrize("info", INFOS, ids=str)
def test_a_tensor_keeps_its_description_and_values(pair, open_backend, host, allocator, info):
    tensor = open_backend("host", allocator).tensor(info)
    with tensor.region.map() as stored:
        stored[:] = np.arange(stored.size) % 61
    arrived = passed(pair, tensor, host)
    assert arrived.info == info
    assert np.array_equal(arrived.numpy(), tensor.numpy())


def test_a_small_float_keeps_its_type(pair, host):
    import ml_dtypes

    assert passed(pair, host.tensor(2, ml_dtypes.float8_e4m3fn), host).dtype.name == "float8_e4m3fn"


def test_a_kernels_result_goes_straight_into_another_backends_kernel(pair, setup, open_backend):
    sender, receiver = open_backend(setup), open_backend(setup)
    region = sender.allocate(4000)
    for value in (3, 8):
        kernel(sender, "fill")(1000, region, value)
        arrived, result = passed(pair, region, receiver), receiver.allocate(4000)
        kernel(receiver, "add")(1000, arrived, result, 1)
        assert arrived.size == 4000
        assert (read(result) == value + 1).all()


def test_sending_again_waits_for_the_new_commands(pair, open_backend, host):
    backend = open_backend("opencl-memfd")
    region, fill = backend.allocate(64), kernel(backend, "fill")
    write(region, 1)
    passed(pair, region, host)
    with held(backend.queue) as let_go:
        fill(16, region, 2)
        soon(let_go)
        assert (read(passed(pair, region, host)) == 2).all()


def test_both_sides_see_the_same_bytes_even_when_passed_on(pair, host, open_backend):
    middle, last = open_backend("host"), open_backend("host")
    region = host.allocate(100)
    write(passed(pair, passed(pair, region, middle), last), 9)
    assert (read(region) == 9).all()
    assert [each.stats().copied_bytes for each in (host, middle, last)] == [0, 0, 0]


@pytest.mark.parametrize("size", [1, 100, 4096, 70_001])
def test_what_arrives_has_its_descriptor_and_its_parts_have_none(pair, host, open_backend, size):
    region = host.allocate(size)
    arrived = passed(pair, region, open_backend("host"))
    assert os.path.sameopenfile(arrived.fileno(), region.fileno())
    for offset in (0, 1):
        with pytest.raises(ac.AllocatorError, match="subregion"):
            arrived.subregion(offset, size - 1).fileno()


def test_memory_without_a_descriptor_goes_by_one_counted_copy(pair, host, open_backend):
    backend = open_backend("host-aligned_malloc")
    region = backend.allocate(100)
    write(region, 4)
    baseline = open_descriptors()
    assert (read(passed(pair, region, host)) == 4).all()
    assert backend.stats().copied_bytes == 100
    host.stats()
    assert open_descriptors() == baseline
    with pytest.raises(ac.MappingError, match="require_zero_copy"):
        ac.send(pair[0], open_backend("host", require_zero_copy=True).allocate(100))


def test_a_receiver_keeps_nothing_of_what_is_sent_once(pair, host, open_backend):
    receiver, baseline = open_backend("host"), open_descriptors()
    for _ in range(20):
        passed(pair, host.allocate(100), receiver).free()
    host.trim()
    assert open_descriptors() <= baseline


def test_a_part_shows_none_of_its_neighbours(pair, host):
    parent = host.tensor((8, 8), np.uint8)
    parent.copy_from(np.arange(64, dtype=np.uint8).reshape(8, 8))
    group = host.memory_group()
    group.declare("a", 3, np.uint8, lifetime=(0, 1))
    grouped = group.allocate()["a"]
    grouped.copy_from([7, 8, 9])
    strided = ac.Tensor(ac.TensorInfo(2, np.uint8, strides=3), parent.region)
    for part, expected in [
        (parent.subtensor((2, 2), (1, 1)), [9, 10, 17, 18]),
        (parent.region.subregion(5, 2), [5, 6]),
        (grouped, [7, 8, 9]),
        (strided, [0, 0, 0, 3]),
    ]:
        before = host.stats().copied_bytes
        ac.send(pair[0], part)
        assert list(all_that_arrives(pair[1])) == expected
        assert host.stats().copied_bytes - before == len(expected)
    assert passed(pair, parent.subtensor((2, 1), (1, 1)), host).numpy().tolist() == [[9], [17]]


@pytest.mark.parametrize("allocator", ["memfd", "aligned_malloc"])
def test_read_only_holds_against_reopening(pair, host, open_backend, allocator):
    region = open_backend("host", allocator).allocate(4096)
    assert can_be_written(passed(pair, region, host).fileno())
    write(region, 1)
    arrived = passed(pair, region, host, read_only=True)
    assert not can_be_written(arrived.fileno())
    with pytest.raises(ac.MappingError, match="read-only"):
        arrived.map()
    write(region, 2)
    assert read(arrived)[0] == (2 if allocator == "memfd" else 1)


def test_read_only_is_refused_where_it_cannot_be_enforced(pair, host):
    region = host.allocate(64)
    fcntl.fcntl(region.fileno(), memfd.F_ADD_SEALS, SEAL_SEAL)
    with pytest.raises(ac.SharingError, match="can't make this memory read-only"):
        ac.send(pair[0], region, read_only=True)
    with pytest.raises(TimeoutError):
        ac.receive(pair[1], host, timeout=0)


def test_a_descriptor_that_could_shrink_goes_by_copy(pair, host, open_backend):
    backend = open_backend("host", Ledger(ac.MemorySource.DmaBuf))
    region = backend.allocate(64)
    write(region, 5)
    assert (read(passed(pair, region, host)) == 5).all()
    assert backend.stats().copied_bytes == 64


def test_wrong_arguments_lose_no_message(pair, host):
    region = host.allocate(8)
    with pytest.raises(TypeError, match="copy_from"):
        ac.send(pair[0], np.zeros(3))
    with pytest.raises(TypeError, match="Unix socket"):
        ac.send(3, region)
    with region.map(), pytest.raises(ac.MappingError, match="Unmap"):
        ac.send(pair[0], region)
    ac.send(pair[0], region)
    with pytest.raises(TypeError, match="open_backend"):
        ac.receive(pair[1], "host")
    with pytest.raises(ValueError, match="timeout"):
        ac.receive(pair[1], host, timeout=-1)
    assert ac.receive(pair[1], host).size == 8


@pytest.mark.guest
def test_a_multiprocessing_pipe_carries_tensors_among_other_messages(host):
    left, right = multiprocessing.Pipe()
    socket.setdefaulttimeout(5)
    try:
        left.send("before")
        ac.send(left, host.allocate(8))
        left.send("after")
        assert (right.recv(), ac.receive(right, host).size, right.recv()) == ("before", 8, "after")
    finally:
        socket.setdefaulttimeout(None)
    assert os.get_blocking(left.fileno())


def test_other_connections_are_refused_with_the_reason(host):
    with socket.socket() as never_connected:
        for connection in (multiprocessing.Pipe(duplex=False)[1], never_connected):
            with pytest.raises(ac.SharingError, match="can't carry descriptors"):
                ac.send(connection, host.allocate(8))
    with pytest.raises(ac.SharingError, match="closed"):
        ac.receive(never_connected, host)


@pytest.mark.parametrize("kind", [socket.SOCK_SEQPACKET, socket.SOCK_DGRAM])
def test_packet_sockets_work(host, kind):
    left, right = socket.socketpair(type=kind)
    with left, right:
        left.send(b"junk")
        with pytest.raises(ac.SharingError, match="no allocator-core message"):
            ac.receive(right, host)
        assert passed((left, right), host.tensor(INFOS[-1]), host).info == INFOS[-1]


def test_a_description_larger_than_the_sockets_buffer_arrives(pair, host):
    info = ac.TensorInfo(100_000, np.int8, scale=np.linspace(1, 2, 100_000), scale_axis=0)
    sender = threading.Thread(target=ac.send, args=(pair[0], host.tensor(info)))
    sender.start()
    assert ac.receive(pair[1], host).info == info
    sender.join()


def test_a_sender_may_exit_before_the_receiver_reads(host, tmp_path):
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(str(tmp_path / "s"))
        listener.listen()
        source = f"""
            import socket
            connection = socket.socket(socket.AF_UNIX)
            connection.connect({str(tmp_path / "s")!r})
            tensor = backend.tensor(3, np.int32)
            tensor.copy_from([1, 2, 3])
            ac.send(connection, tensor)
        """
        with peer(source) as sender:
            assert sender.wait() == 0
        with listener.accept()[0] as connection:
            assert ac.receive(connection, host).numpy().tolist() == [1, 2, 3]
            with pytest.raises(EOFError):
                ac.receive(connection, host)
            with pytest.raises(ac.SharingError, match="closed"):
                ac.send(connection, host.allocate(1))


def test_a_message_that_is_never_read_keeps_nothing_here(pair, open_backend):
    baseline = open_descriptors()
    for allocator in ("memfd", "aligned_malloc"):
        backend = open_backend("host", allocator)
        ac.send(pair[0], backend.allocate(100))
        backend.trim()
    assert open_descriptors() == baseline


def test_a_sockets_own_timeout_counts(pair, host):
    pair[1].settimeout(0.01)
    with pytest.raises(TimeoutError):
        ac.receive(pair[1], host)


def message(description=b"", size=64, kind=1, count=1, version=1):
    header = struct.pack("!I4sBBBBQ", 16 + len(description), b"ACOR", version, kind, 0, count, size)
    return header + description


def deliver(data, seals=memfd.SEAL_SHRINK, copies=1):
    left, right = socket.socketpair()
    descriptor = memfd.empty_memfd()
    os.ftruncate(descriptor, 64)
    fcntl.fcntl(descriptor, memfd.F_ADD_SEALS, seals)
    rights = array.array("i", [descriptor] * copies)
    left.sendmsg([data], [(socket.SOL_SOCKET, socket.SCM_RIGHTS, rights)])
    os.close(descriptor)
    left.close()
    return right


def test_the_documented_format_is_understood(host):
    with deliver(message(b'{"shape":[4,4],"dtype":"Float32"}', kind=2)) as connection:
        assert ac.receive(connection, host).info == ac.TensorInfo((4, 4), np.float32)


@pytest.mark.parametrize(
    ("data", "options", "cause"),
    [
        (b"GET / HTTP/1.1", {}, "no allocator-core message"),
        (b"\0\0\0\x20\x80\x04pickle", {}, "no allocator-core message"),
        (b"\0\0\0\0", {}, "no allocator-core message"),
        (message()[:11], {}, "truncated"),
        (message(version=2), {}, "version 2"),
        (message(kind=9), {}, "kind 9"),
        (message(size=65), {}, "too short"),
        (message(size=2**64 - 1), {}, "that large"),
        (message(size=0), {}, "describes 0 bytes"),
        (message(), {"seals": 0}, "isn't sealed"),
        (message(), {"copies": 0}, "0 came"),
        (message(), {"copies": 200}, "200 came"),
        (message(count=2), {"copies": 2}, "2 descriptors"),
        (message(b'{"shape":[65],"dtype":"u1"}', kind=2), {}, "describes 65 bytes"),
        (message(b'{"shape":[8],"dtype":"O"}', kind=2), {}, "point to other objects"),
        (message(b'{"shape":[8],"dtype":"u8","strides":[-8]}', kind=2), {}, "negative"),
        (message(b"[" * 50_000, kind=2), {}, "no valid tensor"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_message_names_its_fault_and_leaks_nothing(host, data, options, cause):
    baseline = open_descriptors()
    with deliver(data, **options) as connection, pytest.raises(ac.AllocatorError, match=cause):
        ac.receive(connection, host)
    assert open_descriptors() == baseline


@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(st.integers(0, 52), st.binary(max_size=3), st.integers(0, 3))
def test_a_damaged_message_is_a_tensor_or_an_allocator_error(place, inserted, removed):
    data = message(b'{"shape":[4,4],"dtype":"Float32"}', kind=2)
    baseline = open_descriptors()
    damaged = data[:place] + inserted + data[place + removed :]
    with ac.open_backend("host") as backend, deliver(damaged) as connection:
        try:
            size = ac.receive(connection, backend).numpy().nbytes
        except ac.AllocatorError:
            size = 0
    assert size <= 64
    assert open_descriptors() == baseline


def test_any_header_and_description_is_a_tensor_or_an_allocator_error(host):
    chance, baseline, outcomes = random.Random(7), open_descriptors(), set()
    numbers = [0, 1, 4, 16, 64, 65, -1, 2**31, 2**63, 2**64 - 1, 1e308, float("nan"), True]
    names = ["u1", ">f4", "O", "V0", "U4", "T", "(2,2)u1", "QSymmS8", "ml_dtypes.O", "NHWC", ""]
    keys = ["shape", "dtype", "strides", "padding", "layout", "scale", "zero_point", "scale_axis"]

    def value(depth=2):
        if depth and chance.random() < 0.5:
            return [value(depth - 1) for _ in range(chance.randrange(4))]
        return chance.choice([*numbers, *names, None, {}])

    for _ in range(2000):
        fields = {"shape": [4, 4], "dtype": "Float32"}
        fields |= {key: value() for key in chance.sample(keys, chance.randrange(3))}
        header = {"size": 64, "kind": 2, "count": 1, "version": 1}
        if chance.random() < 0.3:
            header[chance.choice(list(header))] = chance.choice([0, 1, 2, 3, 16, 255])
        data = message(json.dumps(fields).encode(), **header)
        with deliver(data, copies=chance.choice([0, 2, *[1] * 10])) as connection:
            try:
                with ac.receive(connection, host).map("r") as stored:
                    outcomes.add(len(stored.tobytes()) <= 64 or 0 in stored.strides)
                del stored
            except ac.AllocatorError:
                outcomes.add("refused")
    host.trim()
    assert outcomes == {True, "refused"}
    assert open_descriptors() == baseline


@pytest.mark.parametrize("setup", ["host-memfd", "opencl-memfd"])
def test_a_receiver_keeps_more_tensors_than_it_may_open_files(pair, host, open_backend, setup):
    receiver, kept = open_backend(setup), []
    add, result = kernel(receiver, "add"), receiver.allocate(8)
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    most = 2 * open_descriptors() + 60
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, limits[1]))
    try:
        for value in range(2 * most):
            region = host.allocate(8)
            write(region, value)
            kept.append(passed(pair, region, receiver, read_only=value == most))
        assert [read(each)[0] for each in kept] == list(range(2 * most))
        add(2, kept[most], result, 1)
        assert read(result)[0] == most + 1
        write(kept[-1], 5)
        assert read(region)[0] == read(passed(pair, kept[-1], receiver))[0] == 5
        assert os.pread(kept[0].fileno(), 4, 0) == bytes(4)
        with pytest.raises(ac.AllocatorError, match="ulimit -n"):
            kept[-1].fileno()
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


@pytest.mark.parametrize("spare", [0, 1])
def test_a_full_descriptor_table_is_an_error_and_the_next_message_arrives(
    pair, host, open_backend, spare
):
    receiver = open_backend("host")
    regions = [host.allocate(8), host.allocate(16)]
    for region in regions:
        ac.send(pair[0], region)
    baseline = open_descriptors()
    with full_descriptor_table(spare), pytest.raises(ac.AllocatorError, match="many open files"):
        ac.receive(pair[1], receiver)
    assert open_descriptors() == baseline
    assert ac.receive(pair[1], receiver).size == 16
