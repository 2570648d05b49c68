import ctypes
import errno
import gc
import io
import mmap
import sys
import threading
import time

import numpy as np
import pytest

import allocator_core as ac
from allocator_core.system import memfd
from support import MIB, Ledger, eventually, interrupt, open_descriptors, read, write

Malloc, DmaBuf, Gralloc = ac.MemorySource.Malloc, ac.MemorySource.DmaBuf, ac.MemorySource.Gralloc


class Scripted(ac.ICustomAllocator):
    def __init__(self, source, make):
        self.source, self.make, self.given, self.freed = source, make, [], []

    def allocate(self, size, alignment):
        self.given.append(self.make(size))
        return self.given[-1]

    def free(self, handle):
        self.freed.append(handle)

    def GetMemorySourceType(self):
        return self.source


def assert_refused_and_given_back(backend, plugin, reason):
    with pytest.raises(ac.PluginError, match=f"'Scripted' returned .*{reason}"):
        backend.allocate(8192)
    assert len(plugin.freed) == 1
    assert plugin.freed[0] is plugin.given[0]
    assert backend.stats().reserved_bytes == 0


@pytest.mark.parametrize(
    ("source", "make", "reason"),
    [
        (Malloc, lambda size: None, "None, a null.*Raise MemoryError"),
        (Malloc, lambda size: 0, "null"),
        (Malloc, lambda size: -1, "failed call"),
        (Malloc, lambda size: 2**64 - 1, "failed call"),
        (Malloc, lambda size: 987_648, "impossible address"),
        (Malloc, lambda size: 2, "file descriptor 2, .*Malloc, needs an address.*Source.DmaBuf"),
        (Malloc, lambda size: ctypes.c_void_p(1 << 40), r"ctypes c_void_p, .*an address.*\.value"),
        (Malloc, lambda size: ctypes.pointer(ctypes.c_int()), "ctypes LP_c_int"),
        (Malloc, lambda size: np.uint64(1 << 40), r"NumPy uint64.*int\(\)"),
        (Malloc, lambda size: True, "bool"),
        (Malloc, lambda size: (1 << 40) + 1, "not aligned"),
        (Malloc, bytes, "read-only"),
        (Malloc, lambda size: mmap.mmap(-1, 100), "100 bytes where"),
        (Malloc, lambda size: np.zeros(2 * size, "u1")[::2], "contiguous"),
        (Malloc, lambda size: np.empty(size, object), "objects"),
        (DmaBuf, lambda size: mmap.mmap(-1, size), "mmap.*needs a file descriptor.*Source.Malloc"),
        (DmaBuf, lambda size: 1 << 40, "the address 0x10000000000.*Source.Malloc"),
        (DmaBuf, lambda size: io.BytesIO(), r"BytesIO.*fileno\(\)"),
        (DmaBuf, lambda size: -1, "needs a file descriptor"),
        (DmaBuf, lambda size: 987_654, "can't be mapped"),
        (DmaBuf, lambda size: memfd.empty_memfd(), "of 0 bytes"),
    ],
)
def test_a_bad_handle_is_named_and_given_back(open_backend, backend_name, source, make, reason):
    plugin = Scripted(source, make)
    assert_refused_and_given_back(open_backend(backend_name, plugin), plugin, reason)


@pytest.mark.parametrize("reason", ["pyopencl.Buffer", "another context", "8 bytes", "may not"])
def test_a_bad_buffer_is_named_and_given_back(open_backend, reason):
    import pyopencl as cl

    flags = cl.mem_flags
    makers = {
        "pyopencl.Buffer": bytearray,
        "another context": lambda size: cl.Buffer(cl.Context([backend.device]), 0, size),
        "8 bytes": lambda size: cl.Buffer(backend.context, flags.READ_WRITE, 8),
        "may not": lambda size: cl.Buffer(backend.context, flags.READ_ONLY, size),
    }
    plugin = Scripted(Gralloc, makers[reason])
    backend = open_backend("opencl", plugin)
    assert_refused_and_given_back(backend, plugin, reason)


def test_a_plugin_may_hand_out_sub_buffers(open_backend):
    import pyopencl as cl

    plugin = Scripted(Gralloc, lambda size: arena.get_sub_region(MIB, size))
    backend = open_backend("opencl", plugin)
    arena = cl.Buffer(backend.context, cl.mem_flags.READ_WRITE, 2 * MIB)
    region = backend.allocate(4)
    write(region, 77)
    region.cl_buffer(backend.queue)
    word = np.zeros(1, np.uint32)
    cl.enqueue_copy(backend.queue, word, arena, src_offset=MIB)
    assert word[0] == 77


def test_a_refused_buffer_object_can_be_closed_by_free(open_backend):
    class Short(Ledger):
        def allocate(self, size, alignment):
            return super().allocate(size - 1, alignment)

    plugin = Short()
    with pytest.raises(ac.PluginError):
        open_backend("host", plugin).allocate(8)
    assert not plugin.live


@pytest.mark.parametrize("source", [0, 3, 256, None, "Malloc", True])
def test_an_invalid_source_is_refused(source):
    with pytest.raises(ac.PluginError, match="exactly one"):
        ac.open_backend("host", Scripted(source, bytearray))


@pytest.mark.parametrize(
    "error",
    [MemoryError(), *(OSError(code, "") for code in (errno.ENOMEM, errno.ENOSPC, errno.EMFILE))],
)
def test_exhaustion_of_the_plugin_is_out_of_memory(open_backend, error):
    def refuse(size):
        raise error

    with pytest.raises(ac.OutOfMemoryError, match="cannot allocate 8 B"):
        open_backend("host", Scripted(Malloc, refuse)).allocate(8)


def test_any_other_error_passes_through_and_leaves_the_backend_usable(open_backend):
    errors = [OSError(errno.EACCES, "denied"), KeyboardInterrupt()]

    def fail_at_first(size):
        if errors:
            raise errors.pop()
        return mmap.mmap(-1, size)

    backend = open_backend("host", Scripted(Malloc, fail_at_first))
    for expected in (KeyboardInterrupt, PermissionError):
        with pytest.raises(expected):
            backend.allocate(8)
    region = backend.allocate(8)
    write(region, 3)
    assert set(read(region)) == {3}


def test_an_error_in_free_is_unraisable_and_stops_no_other_free(monkeypatch):
    class Grumpy(Ledger):
        def free(self, handle):
            super().free(handle)
            raise RuntimeError("grumble")

    heard, plugin = [], Grumpy()
    monkeypatch.setattr(sys, "unraisablehook", lambda event: heard.append(str(event.exc_value)))
    with ac.open_backend("host", plugin, pool=False) as backend:
        regions = [backend.allocate(8), backend.allocate(8)]
    assert heard == ["grumble"] * len(regions)
    assert not plugin.live


class Watchful(Ledger):
    """Notices a call that starts while another is running."""

    inside = overlaps = 0

    def _enter(self):
        self.inside += 1
        self.overlaps += self.inside > 1
        time.sleep(0.0002)
        gc.collect(0)
        self.inside -= 1

    def allocate(self, size, alignment):
        self._enter()
        return super().allocate(size, alignment)

    def free(self, handle):
        self._enter()
        super().free(handle)


def test_calls_are_serialised_across_backends_and_never_entered_by_a_finaliser():
    plugin = Watchful()

    def work():
        for _ in range(30):
            cycle = [ac.open_backend("host", plugin, pool=False).allocate(8)]
            cycle.append(cycle)

    threads = [threading.Thread(target=work) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    gc.collect()
    assert (plugin.overlaps, plugin.frees, len(plugin.live)) == (0, 120, 0)


def test_a_plugin_that_allocates_from_its_own_backend_gets_an_error(open_backend):
    backend = open_backend("host", Scripted(Malloc, lambda size: backend.allocate(size)))
    with pytest.raises(ac.PluginError, match="inside one of its own calls"):
        backend.allocate(8)


def test_a_region_costs_one_descriptor(open_backend):
    backend = open_backend("host-memfd")
    baseline = open_descriptors()
    regions = [backend.allocate(8) for _ in range(20)]
    assert open_descriptors() == baseline + len(regions)


def test_pages_that_the_machine_lacks_are_never_asked_for(open_backend, monkeypatch):
    monkeypatch.setattr("allocator_core.system.machine.available_memory", lambda _: 64 * MIB)
    plugin = Ledger(DmaBuf)
    with pytest.raises(ac.OutOfMemoryError, match="too little memory available"):
        open_backend("host", plugin).allocate(128 * MIB)
    assert plugin.requests == []


def test_a_wiping_plugin_gets_each_secret_as_soon_as_it_is_dropped(open_backend):
    class Wiping(Ledger):
        """It recycles its blocks, so only the wiping keeps a secret from the next owner."""

        reusable = False
        spare, wiped = None, 0

        def allocate(self, size, alignment):
            spare, self.spare = self.spare, None
            return spare if spare and len(spare) >= size else super().allocate(size, alignment)

        def free(self, handle):
            handle[:] = bytes(len(handle))
            self.spare, self.wiped = handle, self.wiped + 1

    plugin = Wiping()
    backend = open_backend("host", plugin)
    for count in (1, 2, 3):
        region = backend.allocate(4096)
        assert 0x5EC not in read(region)
        write(region, 0x5EC)
        if count % 2:
            region.free()
        del region
        assert plugin.wiped == count
    with ac.use_for_numpy(backend):
        for count in (4, 5, 6):
            secret = np.empty(100, np.uint32)
            secret.data[0] = 0x5EC
            del secret
            assert plugin.wiped == count


def test_ctrl_c_while_an_array_is_wiped_still_arrives(open_backend):
    class Wiping(Ledger):
        reusable = False

        def free(self, handle):
            interrupt()
            super().free(handle)

    plugin = Wiping()
    with ac.use_for_numpy(open_backend("host", plugin)):
        arrays = [np.empty(100)]
    with pytest.raises(KeyboardInterrupt):  # noqa: PT012, as it comes just after the free
        arrays.clear()
        eventually(lambda: False)
    assert not plugin.live
