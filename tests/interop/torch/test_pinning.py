"""Pinned batches: on a real GPU where there is one, and on a stand-in for the driver."""

import ctypes
import gc

import pytest
import torch

from allocator_core.interop.torch import DataLoader, pinning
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

    def mark(self):
        return [len(self.queued)]

    def has_passed(self, events, wait):
        if wait:
            for address in self.queued[len(self.copied) : events.pop()]:
                self.copied.append(ctypes.c_float.from_address(address).value)
        return not events


@pytest.mark.parametrize("persistent", [False, True])
def test_memory_is_pinned_once_and_reused_only_after_its_copies(monkeypatch, persistent):
    device = LazyDevice()
    monkeypatch.setattr(pinning, "find_driver", lambda: device)
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: False)
    loader = loader_of(400, persistent_workers=persistent)
    for batch in loader:
        device.copy_later(batch)
    del batch
    assert device.copied == list(range(0, 400, 4))
    assert device.pins <= 20
    del loader
    gc.collect()
    eventually(lambda: not device.pinned)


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
