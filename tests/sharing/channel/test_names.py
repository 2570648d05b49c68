import contextlib
import os
import socket
import subprocess
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import allocator_core as ac
from sharing.peers import peer
from sharing.streams import put
from support import read, soon


@pytest.fixture
def path():
    """Not under `tmp_path`, which may be too long for a socket."""
    with tempfile.TemporaryDirectory() as folder:
        yield Path(folder, "camera")


@pytest.fixture(params=["abstract", "path"])
def any_name(request, name, path):
    return name if request.param == "abstract" else str(path)


def create(name, backend):
    return ac.Channel.create(name, backend, 4, "u4")


def test_a_path_reaches_another_network_namespace_and_is_removed(path, host):
    source = f"""
        import ctypes
        print(ctypes.CDLL(None).unshare(0x40000000))
        print(ac.Channel.open({str(path)!r}, backend, timeout=30).receive().numpy()[0])
    """
    with peer(source) as reader:
        if reader.stdout.readline() != "0\n":
            pytest.skip("this user can't make a network namespace")
        with create(path, host) as writer:
            writer.wait_for_readers(1, 30)
            put(writer, 7)
            assert reader.stdout.readline() == "7\n"
    assert list(path.parent.iterdir()) == []


def test_only_one_of_many_writers_replaces_a_stale_socket(path, host):
    def try_to_create(_):
        with contextlib.suppress(ac.SharingError):
            return create(path, host)

    for _ in range(10):
        with socket.socket(socket.AF_UNIX) as stale:
            stale.bind(str(path))
        with pytest.raises(TimeoutError):
            ac.Channel.open(path, host, timeout=0)
        with ThreadPoolExecutor(4) as threads:
            (writer,) = filter(None, threads.map(try_to_create, range(4)))
        with writer, ac.Channel.open(path, host) as reader:
            put(writer, 1)
            assert read(reader.receive(0))[0] == 1


@pytest.mark.parametrize("kind", ["listening", "bound", "datagram"])
def test_a_live_socket_is_neither_replaced_nor_disturbed(path, host, kind):
    with socket.socket(
        socket.AF_UNIX, socket.SOCK_DGRAM if kind == "datagram" else socket.SOCK_STREAM
    ) as other:
        other.bind(str(path))
        other.setblocking(False)
        before = path.stat()
        if kind == "listening":
            other.listen()
        with pytest.raises(ac.SharingError, match="already has a writer"):
            create(path, host)
        assert os.path.samestat(before, path.stat())
        if kind == "listening":
            with pytest.raises(BlockingIOError):
                other.accept()


@pytest.mark.parametrize(
    "make", [Path.touch, Path.mkdir, os.mkfifo, lambda path: path.symlink_to("nowhere")]
)
def test_nothing_else_at_the_path_is_touched(path, host, make):
    make(path)
    before = path.lstat()
    with pytest.raises(ac.SharingError, match="is no socket"):
        create(path, host)
    assert path.lstat() == before


def test_closing_leaves_what_has_taken_the_path_since(path, host):
    with create(path, host):
        path.unlink()
        path.write_text("mine")
    assert path.read_text() == "mine"


def test_a_bad_path_is_named(path, host):
    with pytest.raises(ac.SharingError, match=f"No such file.*{path}"):
        create(path / "below", host)
    with pytest.raises(ValueError, match="at most 107 bytes"):
        create("/" + "x" * 107, host)


def test_open_waits_for_the_path_to_exist(path, host):
    writers = []
    soon(lambda: writers.append(create(path, host)))
    ac.Channel.open(str(path), host, timeout=10).close()


def test_a_name_is_free_at_once_after_a_drop(any_name, host):
    for _ in range(50):
        create(any_name, host)


def test_a_name_is_free_at_once_beside_starting_programs(any_name, host):
    starter = threading.Thread(target=lambda: [subprocess.run("true") for _ in range(50)])
    starter.start()
    try:
        while starter.is_alive():
            create(any_name, host).close()
    finally:
        starter.join()
