"""Pinned batches: on a real GPU where there is one, and on a stand-in for the driver."""

import ctypes
import gc
import sys
import threading
import time
from types import SimpleNamespace

import pytest
import torch

from allocator_core.interop.torch import DataLoader, pinning, receiver
from support import eventually
from torch_datasets import Numbered

pytestmark = pytest.mark.filterwarnings(
    "ignore::DeprecationWarning", "ignore:This DataLoader will", "ignore:'pin_memory'"
)
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


def loader_of(count, **options):
    options = {"num_workers": 2, "multiprocessing_context": "fork"} | options
    return DataLoader(Numbered(count), 4, pin_memory=True, **options)


class LazyDevice:
    """It makes each copy as late as the rules allow: when someone waits for it."""

    is_capturing = is_idle = False
    marks = 0

    def __init__(self):
        self.pinned, self.pins, self.queued, self.copied = {}, 0, [], []

    def pin(self, address, size):
        self.pinned[address] = size
        self.pins += 1
        return 0

    def unpin(self, address, device):
        assert address not in self.queued[len(self.copied) :]
        del self.pinned[address]

    def copy_later(self, batch):
        assert self.pinned[batch.data_ptr()] >= batch.nbytes
        self.queued.append(batch.data_ptr())

    def set_capture_mode(self, mode):
        pass

    def mark(self):
        self.marks += 1
        return None if self.is_capturing else [len(self.queued)]

    def has_passed(self, events, wait):
        if wait or self.is_idle:
            for address in self.queued[len(self.copied) : events.pop()]:
                self.copied.append(ctypes.c_float.from_address(address).value)
        return not events


@pytest.fixture
def device(monkeypatch):
    device = LazyDevice()
    copies = pinning.PendingCopies(device)
    monkeypatch.setattr(pinning, "pending_copies", lambda: copies)
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: False)
    yield device
    device.is_idle = True


@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.parametrize("rebuilt", [False, True])
def test_memory_is_pinned_once_and_reused_only_after_its_copies(device, persistent, rebuilt):
    loader = loader_of(400, persistent_workers=persistent)
    if rebuilt:
        names = "num_workers", "collate_fn", "persistent_workers", "multiprocessing_context"
        options = {name: getattr(loader, name) for name in names}
        loader = torch.utils.data.DataLoader(loader.dataset, 4, **options)
    for batch in loader:
        device.copy_later(batch)
    del batch, loader
    gc.collect()
    assert device.pins <= 20
    device.is_idle = True
    eventually(lambda: not device.pinned)
    assert device.copied == list(range(0, 400, 4))


@pytest.mark.parametrize(("seconds", "marks"), [(0, 100), (1e9, 26)])
def test_batches_that_go_in_quick_succession_share_a_mark(device, monkeypatch, seconds, marks):
    monkeypatch.setattr(pinning, "_SHARING_SECONDS", seconds)
    for batch in loader_of(400):
        device.copy_later(batch)
    del batch
    assert device.marks == marks
    assert device.pins <= 20
    device.is_idle = True
    eventually(lambda: not device.pinned)
    assert device.copied == list(range(0, 400, 4))


def test_a_batch_that_is_dropped_during_a_capture_waits_for_a_later_mark(device):
    for index, batch in enumerate(loader_of(160)):
        device.is_capturing = 5 <= index < 25
        device.copy_later(batch)
    del batch
    device.is_idle = True
    eventually(lambda: not device.pinned)
    assert device.copied == list(range(0, 160, 4))


def capture_while(action, mode="global"):
    graph, total = torch.cuda.CUDAGraph(), torch.zeros(1, device="cuda")
    with torch.cuda.graph(graph, capture_error_mode=mode):
        total += 1
        action()
        total += 1
    graph.replay()
    assert total.item() == 2


def labelled(samples):
    return torch.utils.data.default_collate(samples), torch.arange(4)


@pytest.mark.guest
@needs_gpu
@pytest.mark.parametrize("warm", [0, 30])
def test_a_capture_survives_batches_that_come_and_go(warm):
    batches = iter(loader_of(400, collate_fn=labelled))
    for _ in range(warm):
        next(batches)[0].to("cuda", non_blocking=True)
    capture_while(lambda: [next(batches)[0].is_pinned() for _ in range(20)])
    firsts = [int(images.cuda()[0].max()) for images, _ in batches]
    assert firsts == list(range(4 * (warm + 20), 400, 4))


@pytest.mark.guest
@needs_gpu
def test_a_capture_survives_another_threads_epoch():
    batches = iter(loader_of(80))

    def use_on_a_thread():
        thread = threading.Thread(target=lambda: sum(1 for _ in batches))
        thread.start()
        thread.join()

    capture_while(use_on_a_thread)
    assert sum(1 for _ in loader_of(4)) == 1


@needs_gpu
def test_a_capture_survives_the_last_epochs_memory_being_unpinned(monkeypatch):
    unpinned, unpin = [], pinning.Driver.unpin
    loaders = [loader_of(80, persistent_workers=True)]
    for batch in loaders[0]:
        batch.to("cuda", non_blocking=True)
    del batch
    torch.cuda.synchronize()
    monkeypatch.setattr(pinning.Driver, "unpin", lambda *given: unpinned.append(unpin(*given)))

    def end_workers():
        loaders.clear()
        gc.collect()
        eventually(lambda: unpinned and not receiver._readers)
        time.sleep(0.2)

    capture_while(end_workers)


@needs_gpu
@pytest.mark.parametrize("persistent", [False, True])
def test_a_late_copy_on_another_stream_reads_its_own_batch(persistent):
    stream, loader = torch.cuda.Stream(), loader_of(400, persistent_workers=persistent)
    for _ in range(2):
        copies, addresses = [], set()
        for batch in loader:
            assert batch.is_pinned()
            addresses.add(batch.data_ptr())
            with torch.cuda.stream(stream):
                torch.cuda._sleep(10_000_000)
                copies.append(batch.to("cuda", non_blocking=True))
        stream.synchronize()
        assert [copy[0].unique().tolist() for copy in copies] == [[i] for i in range(0, 400, 4)]
        assert len(addresses) <= 20


@needs_gpu
def test_pinned_batches_are_not_copied_and_may_be_kept(monkeypatch):
    pinned, pin = [], pinning.Driver.pin

    def spy(driver, address, size):
        pinned.append(address)
        return pin(driver, address, size)

    monkeypatch.setattr(pinning.Driver, "pin", spy)
    batches = list(loader_of(400))
    assert {batch.data_ptr() for batch in batches} == set(pinned)
    copies = []
    torch.cuda._sleep(500_000_000)
    while batches:
        copies.append(batches.pop(0).to("cuda", non_blocking=True))
    assert [copy[0].unique().tolist() for copy in copies] == [[i] for i in range(0, 400, 4)]


CAPTURING = 0x500


@pytest.fixture
def driver(monkeypatch):
    """On a stand-in for CUDA, in which one stream is capturing."""

    class Library:
        def cuDevicePrimaryCtxGetState(self, device, flags, is_active):
            is_active._obj.value = 1

        def cuStreamIsCapturing(self, stream, status):
            status._obj.value = stream.value == CAPTURING

        def __getattr__(self, name):
            return lambda *_: 0

    for loader in "PyDLL", "CDLL":
        monkeypatch.setattr(ctypes, loader, lambda _: Library())
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", bool)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "Stream", lambda *_: SimpleNamespace(cuda_stream=0x100))
    monkeypatch.setattr(pinning, "own_streams", pinning.own_streams.__wrapped__)
    return pinning.Driver()


@pytest.mark.parametrize("current", [0, CAPTURING])
def test_no_mark_is_made_in_cupys_capture(driver, monkeypatch, current):
    cupy = SimpleNamespace(get_current_stream=lambda: SimpleNamespace(ptr=current))
    monkeypatch.setitem(sys.modules, "cupy", SimpleNamespace(cuda=cupy))
    assert (driver.mark() is None) == bool(current)


def test_nor_on_a_stream_that_another_thread_took_while_they_were_listed(driver, monkeypatch):
    turns = list(range(CAPTURING - 10, CAPTURING + 22)) * 3
    turns.remove(CAPTURING)
    monkeypatch.setitem(sys.modules, "cupy", None)
    monkeypatch.setattr(torch.cuda, "Stream", lambda *_: SimpleNamespace(cuda_stream=turns.pop(0)))
    assert driver.mark() is None
