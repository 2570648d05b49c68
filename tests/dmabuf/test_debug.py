import ctypes
import mmap

import pytest

import allocator_core as ac
from support import kernel, read

pytestmark = pytest.mark.dmabuf


@pytest.mark.parametrize("index", [-1, 100])
def test_guards_work_on_a_dmabuf_and_stay_out_of_its_descriptor(backend_name, heap, syncs, index):
    options = {"allocator_options": {"heap": heap}, "debug": True}
    with ac.open_backend(backend_name, "dmabuf", **options) as backend:
        region = backend.allocate(100)
        with region.map():
            ctypes.memset(region.address + index, 0, 1)
        with pytest.raises(ac.MemoryCorruptionError, match=f"bytes {index} to {index + 1} "):
            backend.finish()
        kernel(backend, "fill")((25,), region, 0x07070707)
        assert (read(region) == 0x07070707).all()
        with mmap.mmap(region.fileno(), mmap.PAGESIZE) as shown:
            region.free()
            backend.allocate(100).free()
            backend.finish()
            assert shown[:] == b"\7" * 100 + bytes(len(shown) - 100)
    ends = sum(flags >> 2 for flags in syncs)
    assert len(syncs) == 2 * ends > 0
