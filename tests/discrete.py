"""Makes any OpenCL device behave as a discrete one, and an unforgiving one.

Device memory starts out as rubbish, so a missing upload shows. Every transfer takes a side queue
and starts late, so a command or a host access that fails to wait for it sees the old bytes.
Every other upload reads the host's bytes when it is enqueued, as NVIDIA's do from unpinned memory.
"""

import itertools
import threading
import time

import numpy as np
import pyopencl as cl

from allocator_core.backends.opencl import import_routes, mirror, queues
from allocator_core.backends.opencl.sharing_probe import Sharing, SharingProbe

RUBBISH = 0xA5
# Filling more would commit memory that tests of huge regions count on never touching.
_MOST_RUBBISH = 16 << 20


def make_discrete(monkeypatch, delay=0.002):
    monkeypatch.setattr(SharingProbe, "sharing", lambda *_: Sharing.NONE)
    monkeypatch.setattr(mirror, "has_own_memory", lambda _: True)
    monkeypatch.setattr(import_routes, "reserved_buffer", _buffer_of_rubbish)
    monkeypatch.setattr(queues, "_is_inline", lambda *_: False)
    for name in ("_enqueue_read_buffer", "_enqueue_write_buffer"):
        monkeypatch.setattr(queues, name, _late(getattr(cl._cl, name), delay))


def _buffer_of_rubbish(device_queues, size):
    buffer = mirror.reserved_buffer(device_queues, size)
    count = min(size, _MOST_RUBBISH)
    cl.enqueue_fill_buffer(device_queues.ready, buffer, np.uint8(RUBBISH), 0, count).wait()
    return buffer


def _late(enqueue, delay):
    turns = itertools.count()

    def open_late(gate, earlier):
        # Counted from the start, the delay would be over by the time that a slow kernel is.
        while any(event.command_execution_status > 0 for event in earlier):
            time.sleep(0.001)
        time.sleep(delay)
        gate.set_status(cl.command_execution_status.COMPLETE)

    def enqueue_late(queue, buffer, host, offset, wait_for, is_blocking):
        if enqueue is cl._cl._enqueue_write_buffer and next(turns) % 2:
            host = bytes(host)
        gate = cl.UserEvent(queue.context)
        threading.Thread(target=open_late, args=(gate, wait_for or ())).start()
        return enqueue(queue, buffer, host, offset, [*(wait_for or ()), gate], is_blocking)

    def choose(queue, *arguments):
        # A real one is late by itself. Oclgrind, which claims every type, can't hold work back.
        kind = queue.device.type
        is_cpu = kind & cl.device_type.CPU and not kind & cl.device_type.GPU
        return (enqueue_late if is_cpu else enqueue)(queue, *arguments)

    return choose
