"""Protected mode, on the memfd stand-in."""

import copy
import multiprocessing
import pickle
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest

import allocator_core as ac
from support import kernel, placed, sealed_memfd, words_of

Source = ac.MemorySource
PROTECTED = {"allocator_options": {"protected": True}, "protected_mode": True}


@pytest.fixture(params=["opencl-memfd", "opencl-memfd-discrete"])
def backend(request, open_backend):
    return open_backend(request.param, **PROTECTED)


@pytest.mark.parametrize("name", ["auto", "opencl"])
@pytest.mark.parametrize("option", PROTECTED)
def test_mode_and_allocator_go_together(name, option):
    with pytest.raises(ac.BackendUnavailableError, match="go together"):
        ac.open_backend(name, "memfd", **{option: PROTECTED[option]})


def test_host_backend_has_no_protected_mode():
    with pytest.raises(ac.BackendUnavailableError, match="DmaBufProtected"):
        ac.open_backend("host", "memfd", **PROTECTED)


def test_kernels_take_open_inputs_to_protected_outputs(backend):
    add, secret = kernel(backend, "add"), backend.allocate(256)
    with sealed_memfd([0] * 64) as descriptor:
        shown = backend.import_memory(descriptor, Source.DmaBufProtected)
        add((64,), backend.import_memory(np.full(64, 5, np.uint32)), secret, 1)
        add((64,), secret, shown, 1)
        backend.finish()
        assert (words_of(descriptor) == 7).all()


@pytest.mark.parametrize("view_of", [np.asarray, np.from_dlpack, memoryview, bytes])
def test_protected_memory_has_no_view(backend, view_of):
    tensor = backend.tensor((4, 32), np.uint32)
    for subject in tensor, tensor[1:], tensor.region:
        with pytest.raises(ac.MappingError, match="protected"):
            view_of(subject)


def test_no_call_shows_protected_memory(backend):
    whole = backend.tensor((4, 32), np.uint32)
    with sealed_memfd([0] * 128) as descriptor:
        imported = ac.Tensor(whole.info, backend.import_memory(descriptor, Source.DmaBufProtected))
    left, right = multiprocessing.Pipe()
    for tensor in whole, whole.subtensor((2, 32), (2, 0)), imported:
        region = tensor.region
        assert (region.protected, region.source) == (True, Source.DmaBufProtected)
        for call, *arguments in [
            (region.map, "r"),
            (region.map, "discard", False),
            (region.fileno,),
            (region.cl_buffer, backend.queue),
            (pickle.dumps, region),
            (pickle.dumps, tensor),
            (ForkingPickler.dumps, tensor),
            (copy.deepcopy, tensor),
            (ac.send, left, region),
            (ac.send, left, tensor),
            (tensor.map,),
            (tensor.numpy,),
            (tensor.copy_from, np.zeros(tensor.shape, np.uint32)),
        ]:
            with pytest.raises(ac.MappingError, match="protected"):
                call(*arguments)
        assert region.address is None
    assert not right.poll()


@pytest.mark.parametrize("offset", [0, 4])
def test_launch_cannot_write_to_unprotected_memory(backend, offset):
    secret, words = backend.allocate(512), placed(128)
    kernel(backend, "fill")((128,), secret, 7)
    outside = backend.import_memory(words).subregion(offset, 256)
    assert not outside.protected
    with pytest.raises(ac.MappingError, match="unprotected"):
        kernel(backend, "add")((64,), secret.subregion(offset, 256), outside, 0)
    backend.finish()
    assert not words.any()


def test_protected_descriptor_cannot_come_back_unprotected(backend, open_backend):
    with sealed_memfd([0]) as descriptor:
        region = backend.import_memory(descriptor, Source.DmaBufProtected)
        with pytest.raises(ac.MemoryImportError, match="in use as DmaBufProtected"):
            backend.import_memory(descriptor, Source.DmaBuf)
        with pytest.raises(ac.MemoryImportError, match="protected_mode=True"):
            open_backend("opencl").import_memory(descriptor, region.source)
