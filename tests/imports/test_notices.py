"""`on_release` comes once, by itself, and only when everything has let go."""

import mmap
import os
import queue
import threading

import numpy as np
import pytest

import allocator_core as ac
from allocator_core.regions import lending
from allocator_core.regions.pins import Lease
from support import held, kernel, placed, sealed_memfd

DmaBuf = ac.MemorySource.DmaBuf


class Calls:
    def __init__(self, backend=None):
        self.backend, self.seen = backend, queue.SimpleQueue()

    def __call__(self):
        self.seen.put(self.backend is not None and self.backend._pool.lock.is_mine())

    def expect_one(self):
        assert self.seen.get(timeout=20) is False  # and so under no lock
        self.expect_none()

    def expect_none(self):
        with pytest.raises(queue.Empty):
            self.seen.get(timeout=0.01)


@pytest.fixture(params=["array", "descriptor", "own region", "empty"])
def do_import(request):
    def do_import(backend, **options):
        if request.param == "descriptor":
            with sealed_memfd([1] * 1024) as descriptor:
                return backend.import_memory(descriptor, DmaBuf, **options)
        memory = {"array": placed(1024), "empty": b""}.get(request.param)
        return backend.import_memory(
            backend.allocate(4096) if memory is None else memory, **options
        )

    return do_import


@pytest.mark.parametrize("setup", ["host", "opencl-memfd", "gles-memfd"])
@pytest.mark.parametrize(
    "hold", [np.asarray, lambda region: region.subregion(0, region.size), lending.freeze]
)
def test_it_waits_for_the_last_holder(backend, do_import, hold):
    calls = Calls(backend)
    region = do_import(backend, on_release=calls)
    holder = hold(region)
    region.free()
    calls.expect_none()
    del holder
    calls.expect_one()


def test_it_waits_for_commands_with_no_further_call(opencl):
    calls, words, fill = Calls(opencl), placed(1024), kernel(opencl, "fill")
    with held(opencl.queue) as let_go:
        fill(1024, opencl.import_memory(words, on_release=calls), 7)
        calls.expect_none()
        let_go()
        calls.expect_one()
    assert set(words) == {7}


def test_the_last_free_has_called_it_and_the_owner_may_close(open_backend):
    pages = mmap.mmap(-1, 4096)
    region = open_backend("opencl").import_memory(pages, on_release=pages.close)
    region.free()
    for _ in range(2000):  # The background thread may have come first, and not be done.
        if pages.closed:
            break
        threading.Event().wait(0.01)
    assert pages.closed


def test_each_import_of_one_buffer_has_its_own(open_backend):
    backend, first, second = open_backend("host"), Calls(), Calls()
    tensor = backend.tensor(16, np.uint32, import_flags=DmaBuf)
    with sealed_memfd([1] * 16) as descriptor:
        tensor.import_memory(descriptor, DmaBuf, on_release=first)
        part = tensor[4:]
        first.expect_none()
        tensor.import_memory(descriptor, DmaBuf, on_release=second)
    first.expect_one()
    second.expect_none()
    del tensor, part
    second.expect_one()


def test_closing_releases_all_that_no_array_holds(open_backend):
    backend, viewed, idle = open_backend("host"), Calls(), Calls()
    regions = [backend.import_memory(placed(16), on_release=each) for each in (viewed, idle)]
    view = np.asarray(regions[0])
    backend.close()
    idle.expect_one()
    viewed.expect_none()
    del view
    viewed.expect_one()
    del regions
    idle.expect_none()


def test_a_failed_import_and_a_forked_child_never_call_it(open_backend):
    backend, calls = open_backend("host"), Calls()
    with pytest.raises(ac.MemoryImportError):
        backend.import_memory(placed(16), size=1000, on_release=calls)
    with pytest.raises(TypeError, match="on_release"):
        backend.import_memory(placed(16), on_release=3)
    region = backend.import_memory(placed(16), on_release=calls)
    if not (child := os.fork()):
        region.free()
        os._exit(not calls.seen.empty())
    assert os.waitpid(child, 0)[1] == 0
    calls.expect_none()


def test_a_reader_on_another_thread_lets_go_while_the_owner_waits(open_backend, do_import):
    calls = Calls()
    frozen = lending.freeze(do_import(open_backend("host"), on_release=calls))
    calls.expect_none()
    timer = threading.Timer(0.02, frozen.end)
    timer.start()
    calls.expect_one()
    timer.join()


def test_an_interrupt_that_a_finaliser_put_off_loses_no_call(open_backend):
    backend, calls = open_backend("host"), Calls()

    def interrupt():
        raise KeyboardInterrupt

    def drop_both():
        held = [backend.import_memory(placed(16), on_release=calls), Lease()]
        held[1].at_end = interrupt  # A list drops its last item first.
        del held
        for _ in range(100):
            os.getpid()

    with pytest.raises(KeyboardInterrupt):
        drop_both()
    calls.expect_one()
