"""The two ends of each way to take NV12 frames from a GStreamer source to another process.

Each end is a generator that yields once it is ready, and then after every frame. A reader looks at
one byte of each frame, and sleeps while it waits.
"""

import contextlib
import ctypes
import itertools
import threading
import time
from multiprocessing import shared_memory
from pathlib import Path

import numpy as np

import allocator_core as ac
from allocator_core.interop.gstreamer import frames
from allocator_core.interop.gstreamer.appsink import Listener
from allocator_core.interop.gstreamer.library import Gst
from allocator_core.interop.gstreamer.memory import memory_on
from stream_trips import iceoryx_services

SLOTS = 4
LUMA = 16  # of black
APPSINK = "appsink name=sink sync=false max-buffers=2 enable-last-sample=false"
extract = ctypes.CDLL("libgstreamer-1.0.so.0").gst_buffer_extract
extract.argtypes = [ctypes.c_size_t] * 4


def source(job, sink):
    """The queue gives the source a thread to itself, whose time is then left out."""
    caps = f"video/x-raw,format=NV12,width={job.width},height={job.height}"
    queue = "queue max-size-buffers=2 max-size-bytes=0 max-size-time=0"
    return Gst.parse_launch(f"videotestsrc name=camera pattern=black ! {caps} ! {queue} ! {sink}")


def cpu_seconds():
    """This process's, less those of the source's thread and of the thread that asks."""
    seconds = time.process_time() - time.thread_time()
    for thread in Path("/proc/self/task").iterdir():
        try:
            if (thread / "comm").read_text() == "camera:src\n":
                # The kernel's number for the clock of that thread, as `pthread_getcpuclockid` has.
                seconds -= time.clock_gettime(~int(thread.name) << 3 | 6)
        except (FileNotFoundError, ProcessLookupError):
            pass
    return seconds


def samples(pipeline):
    pipeline.set_state(Gst.State.PLAYING)
    pull = pipeline.get_by_name("sink").pull_sample
    while True:
        yield pull().get_buffer()


def publish(job):
    pipeline, backend = source(job, APPSINK), ac.open_backend("host", "memfd")
    stream = frames(pipeline.get_by_name("sink"), backend)
    writer = ac.Channel.create(job.folder + "/frames", backend, slots=SLOTS, min_readers=1)
    yield
    pipeline.set_state(Gst.State.PLAYING)
    for frame in stream:
        writer.publish(frame)
        yield


def receive(job, name="frames"):
    reader = ac.Channel.open(f"{job.folder}/{name}", ac.open_backend("host"), 60)
    yield
    for frame in reader:
        assert np.asarray(frame)[0] == LUMA
        yield


def receive_relayed(job):
    return receive(job, "relayed")


def relay(job, copies=False):
    backend = ac.open_backend("host", "memfd")
    writer = ac.Channel.create(job.folder + "/relayed", backend, slots=SLOTS, min_readers=1)
    reader = ac.Channel.open(job.folder + "/frames", backend, 60)
    yield
    for frame in reader:
        if copies:
            copy = writer.borrow(shape=frame.shape, dtype=frame.dtype)
            copy.copy_from(frame)
            writer.publish(copy, meta=frame.meta, timestamp=frame.timestamp)
        else:
            writer.publish(frame)
        yield


def relay_by_copy(job):
    return relay(job, copies=True)


def copy_to_shared_memory(job):
    block = shared_memory.SharedMemory(job.shared_memory)
    address = np.frombuffer(block.buf, np.uint8).ctypes.data
    pipeline = source(job, APPSINK)
    yield
    for number, buffer in enumerate(samples(pipeline)):
        job.empty.acquire()
        extract(hash(buffer), 0, address + number % SLOTS * job.size, job.size)
        job.full.release()
        yield


def read_shared_memory(job):
    block = shared_memory.SharedMemory(job.shared_memory)
    slots = np.ndarray((SLOTS, job.size), np.uint8, block.buf)
    yield
    for number in itertools.count():
        job.full.acquire()
        assert slots[number % SLOTS][0] == LUMA
        job.empty.release()
        yield


def copy_to_iceoryx(job):
    _node, service, ready = iceoryx_services(job.folder)
    publisher = service.publisher_builder().initial_max_slice_len(job.size).create()
    notifier, pipeline = ready.notifier_builder().create(), source(job, APPSINK)
    yield
    for buffer in samples(pipeline):
        sample = publisher.loan_slice_uninit(job.size)
        extract(hash(buffer), 0, sample.payload_ptr, job.size)
        sample.assume_init().send()
        notifier.notify()
        yield


def read_iceoryx(job):
    from iceoryx2 import ListenerWaitError

    _node, service, ready = iceoryx_services(job.folder)
    subscriber, listener = service.subscriber_builder().create(), ready.listener_builder().create()
    at_address = (ctypes.c_uint8 * job.size).from_address
    yield
    while True:
        with contextlib.suppress(ListenerWaitError):  # It is stopped between its rounds.
            listener.blocking_wait()
        while (sample := subscriber.receive()) is not None:
            assert np.frombuffer(at_address(sample.payload_ptr), np.uint8)[0] == LUMA
            sample.delete()
            yield


def send_descriptors(job):
    pipeline = source(job, f"unixfdsink name=sink sync=false socket-path={job.folder}/socket")
    # The sink's own allocator of memfds fails in conda-forge's build, so this one stands in for it.
    # It is called only for the first few frames.
    supply = Listener(pipeline.get_by_name("sink"), pipeline, None).supply
    supply.allocate = lambda _, size, __: memory_on(0, 0, size, ac.create_memfd(size), False)
    pipeline.set_state(Gst.State.PAUSED)
    yield
    pipeline.set_state(Gst.State.PLAYING)
    threading.Event().wait()


def receive_descriptors(job):
    pipeline = Gst.parse_launch(f"unixfdsrc socket-path={job.folder}/socket ! {APPSINK}")
    yield
    for buffer in samples(pipeline):
        assert buffer.extract_dup(0, 1)[0] == LUMA
        yield
