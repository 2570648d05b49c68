"""What lies under an imported address: a file, which may shrink, and may have other names."""

import mmap

import numpy as np
import pytest

import allocator_core as ac
from allocator_core.system import address_space
from support import (
    PAGE,
    held,
    kernel,
    open_descriptors,
    placed,
    read,
    run_python,
    sealed_memfd,
    soon,
)

Malloc, DmaBuf = ac.MemorySource.Malloc, ac.MemorySource.DmaBuf


@pytest.fixture(params=["query", "list"])
def kernel_age(request, monkeypatch, tmp_path):
    """Call it before an import. A copy of the list refuses the ioctl, as old kernels do."""

    def prepare():
        if request.param == "list":
            with open("/proc/self/maps", "rb") as mappings:
                (tmp_path / "maps").write_bytes(mappings.read())
            monkeypatch.setattr(address_space, "MAPS", str(tmp_path / "maps"))

    return prepare


def test_truncated_file_raises_wherever_it_would_be_touched(backend_name, tmp_path):
    run_python(f"""
        import pytest
        Malloc = ac.MemorySource.Malloc
        backend, path = ac.open_backend({backend_name!r}), {str(tmp_path / "weights.npy")!r}
        for mode in "r", "r+", "c":
            np.save(path, np.ones(PAGE, np.uint32))
            weights = np.load(path, mmap_mode=mode)
            region, out = backend.import_memory(weights), backend.allocate(weights.nbytes)
            kernel(backend, "add")(PAGE, region, out, 1)
            assert (read(out) == 2).all()
            np.save(path, np.ones(1, np.uint32))
            for use in [
                lambda: kernel(backend, "add")(PAGE, region, out, 1),
                lambda: region.map("r"),
                lambda: backend.import_memory(weights.ctypes.data, Malloc, size=2 * PAGE),
            ]:
                with pytest.raises(ac.MemoryImportError, match="truncated"):
                    use()
            region.free()
            assert (read(out) == 2).all()
    """)


@pytest.mark.parametrize("order", [1, -1])
def test_names_of_the_same_pages_conflict_by_byte_range(backend, kernel_age, order):
    with sealed_memfd([0] * (3 * PAGE // 4)) as descriptor:
        whole, tail = mmap.mmap(descriptor, 0), mmap.mmap(descriptor, 0, offset=PAGE)
        kernel_age()
        names = [
            lambda: backend.import_memory(descriptor, DmaBuf, offset=PAGE),
            lambda: backend.import_memory(whole, offset=PAGE),
            lambda: backend.import_memory(np.frombuffer(tail)),
        ]
        regions = [name() for name in names[::order]]
    for region in regions:
        with region.subregion(0, PAGE).map():
            for other in regions:
                with pytest.raises(ac.MappingError, match="mapped"):
                    other.map("r")
                read(other.subregion(PAGE, PAGE))


def test_private_mapping_is_no_name_of_the_files_pages(backend, kernel_age):
    with sealed_memfd([1] * 1024) as descriptor:
        private = mmap.mmap(descriptor, 0, access=mmap.ACCESS_COPY)
        kernel_age()
        with backend.import_memory(descriptor, DmaBuf).map():
            assert (read(backend.import_memory(private)) == 1).all()


def test_map_waits_for_a_kernel_under_another_name(opencl):
    fill = kernel(opencl, "fill")
    with sealed_memfd([0] * 1024) as descriptor, held(opencl.queue) as let_go:
        fill(1024, opencl.import_memory(descriptor, DmaBuf), 3)
        soon(let_go)
        assert (read(opencl.import_memory(mmap.mmap(descriptor, 0))) == 3).all()


def test_recycled_address_takes_its_new_files_names(backend):
    for _ in range(3):
        with sealed_memfd([0] * 1024) as descriptor, mmap.mmap(descriptor, 0) as pages:
            with backend.import_memory(descriptor, DmaBuf).map(), pytest.raises(ac.MappingError):
                backend.import_memory(pages).map()
            backend.finish()


def test_unmapped_and_read_only_addresses_are_told_apart(open_backend, kernel_age):
    backend, writable = open_backend("host"), placed(16)
    constant = np.frombuffer(mmap.mmap(-1, 4096, prot=mmap.PROT_READ))
    kernel_age()
    assert not backend.import_memory(writable.ctypes.data, Malloc, size=64).read_only
    assert backend.import_memory(constant.ctypes.data, Malloc, size=64).read_only
    assert not backend.can_import(4096, Malloc, size=64)


def test_asking_leaves_no_descriptor_open(open_backend):
    backend, words, before = open_backend("host"), placed(16), open_descriptors()
    assert backend.can_import(words.ctypes.data, Malloc, size=64)
    assert open_descriptors() == before
    backend.import_memory(words.ctypes.data, Malloc, size=64)
    backend.close()
    assert open_descriptors() == before


def test_forked_child_asks_about_its_own_addresses():
    run_python("""
        backend, Malloc = ac.open_backend("host"), ac.MemorySource.Malloc
        pages = mmap.mmap(-1, 64 * MIB)
        address = np.frombuffer(pages).ctypes.data + 32 * MIB
        backend.import_memory(address, Malloc, size=64)
        if os.fork() == 0:
            pages.close()
            os._exit(backend.can_import(address, Malloc, size=64))
        assert os.wait()[1] == 0
    """)
