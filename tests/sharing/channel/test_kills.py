"""Readers and writers are killed at random points of a stream of checksummed frames."""

import collections
import contextlib
import gc
import multiprocessing
import os
import random
import signal
import time
from pathlib import Path

import pytest

import allocator_core as ac
from sharing.peers import peer
from sharing.streams import PATIENCE, checked_frames, read_forever, write_forever
from support import open_descriptors


@pytest.mark.parametrize(
    ("when_full", "mixed"), [("block", False), ("block", True), ("skip", True)]
)
def test_kills_tear_no_frame_hang_nobody_and_leak_nothing(name, host, when_full, mixed):
    chance = random.Random(7)
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["allocator_core.sharing.channel"])
    running = []

    def start(target, *arguments):
        running.append(context.Process(target=target, args=arguments))
        running[-1].start()
        return running[-1]

    def start_reader():
        options = {"latest": chance.random() < 0.5, "reconnect": chance.random() < 0.5}
        return start(read_forever, name, options)

    def kill(process):
        time.sleep(chance.random() * 0.0005)
        process.kill()
        process.join()
        assert process.exitcode == -9, "it failed a check first"
        running.remove(process)
        process.close()

    def follow_one_writer(readers):
        writer, count = start(write_forever, name, when_full, mixed), 0
        with ac.Channel.open(name, host, timeout=PATIENCE) as reader:
            frames = checked_frames(reader)
            for _ in range(4):
                for _ in range(chance.randrange(100, 400)):
                    assert next(frames) == 0 or when_full == "skip"
                    count += 1
                kill(readers.pop(chance.randrange(len(readers))))
                readers.append(start_reader())
            kill(writer)
            with pytest.raises(ac.SharingError, match="died"):
                collections.deque(frames, 0)
        return count

    try:
        kill(start(time.sleep, PATIENCE))  # The fork server keeps descriptors of its own.
        baseline = open_descriptors()
        readers, frames = [start_reader() for _ in range(2)], 0
        while frames < (4000 if mixed else 10_000):
            frames += follow_one_writer(readers)
    finally:
        for process in list(running):
            process.kill()
        for process in list(running):
            kill(process)
    gc.collect()
    host.trim()
    assert open_descriptors() <= baseline


def shared_mebibytes():
    fields = dict(line.split(":") for line in Path("/proc/meminfo").read_text().splitlines())
    return int(fields["Shmem"].split()[0]) >> 10


def test_killing_every_process_frees_all_memory_and_the_name(name, host):
    """In a channel's slots, in a frame that is held, in an unread message and in a waiting task."""
    source = f"""
        import socket
        from concurrent.futures import ProcessPoolExecutor
        from multiprocessing import get_context

        pool = ProcessPoolExecutor(1, get_context("fork"))
        pool.submit(time.sleep, 60)
        if not os.fork():
            frame = ac.Channel.open({name!r}, backend, timeout=30).receive()
            print("holding")
            time.sleep(60)
        left, right = socket.socketpair()
        ac.send(left, backend.allocate(128 << 20))
        pool.submit(id, backend.allocate(128 << 20))
        writer = ac.Channel.create({name!r}, backend, 64 << 20, "u1", slots=2)
        writer.wait_for_readers()
        writer.publish(writer.borrow())
        time.sleep(60)
    """
    with peer(source, start_new_session=True) as family:
        try:
            assert family.stdout.readline() == "holding\n"
            before = shared_mebibytes()
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(family.pid, signal.SIGKILL)
    # The figure is the whole machine's. The margin is half of any one of the three parts.
    deadline = time.monotonic() + 10
    while before - shared_mebibytes() < 3 * 128 - 64:
        assert time.monotonic() < deadline
        time.sleep(0.01)
    ac.Channel.create(name, host, 4, "u1").close()
