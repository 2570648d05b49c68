"""The example's backend with its kernel for the conformance suite, and some that break a rule."""

import runpy
import types

import allocator_core as ac
from installing import ROOT

example = types.SimpleNamespace(**runpy.run_path(ROOT / "examples/custom_backend.py"))


def invert(backend, tensor):
    backend.kernel("", "invert")(tensor.shape[0], tensor, tensor)


class Card(example.CardBackend):
    storage = example.CardStorage

    def wrap(self, memory):
        return self.storage(memory)


class DownloadsNothing(Card):
    class storage(example.CardStorage):
        def download(self, offset, size, after):
            pass


class UploadsEverything(Card):
    class storage(example.CardStorage):
        def upload(self, offset, size, after):
            super().upload(0, self.memory.size, after)


class ClaimsZeroCopy(Card):
    class storage(example.CardStorage):
        zero_copy = True


class DropsItsOptions(Card):
    def __init__(self, allocator=None, **options):
        super().__init__(allocator)


class HoldsItself(Card):
    def wrap(self, memory):
        storage = super().wrap(memory)
        storage.backend = self
        return storage


class OddAlignment(Card):
    view_alignment = 48


class ClaimsOpenCLBuffers(Card):
    sources = ac.MemorySource.Malloc | ac.MemorySource.Gralloc
