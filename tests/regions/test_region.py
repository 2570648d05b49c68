import copy
import enum
import gc

import numpy as np
import pytest

import allocator_core as ac
from support import KIB, MIB, Ledger, kernel, read, write

pytestmark = pytest.mark.profiles


def test_host_and_kernel_see_each_other(backend):
    a, out = backend.allocate(4000), backend.allocate(4000)
    write(a, np.arange(1000))
    kernel(backend, "add")(1000, a, out, 5)
    assert (read(out) == np.arange(1000) + 5).all()


def test_live_regions_never_overlap(backend):
    sizes = np.random.default_rng(1).choice([4, 100, 128, 1000, 4096, 12000], 120)
    regions = [backend.allocate(size) for size in sizes]
    del regions[::3]
    regions += [backend.allocate(size) for size in sizes[:60]]
    fill = kernel(backend, "fill")
    for index, region in enumerate(regions):
        if index % 2:
            write(region, index)
        else:
            fill(region.size // 4, region, index)
    assert [set(read(region)) for region in regions] == [{i} for i in range(len(regions))]


@pytest.mark.parametrize("alignment", [0, 1, 256, 4096, 64 * KIB, 4 * MIB])
def test_alignment_is_met(backend, alignment):
    regions = [backend.allocate(size, alignment) for size in (4, 100, 5000, 4, 100 * KIB)]
    for region in regions:
        with region.map() as array:
            assert array.ctypes.data == region.address
            assert region.address % max(alignment, backend.alignment) == 0
        kernel(backend, "fill")(region.size // 4, region, 3)
        assert set(read(region)) == {3}


def test_a_cached_block_is_not_reused_for_a_stricter_alignment(backend):
    cached = [backend.allocate(64) for _ in range(5)]
    del cached
    with backend.allocate(64, 8192).map() as array:
        assert array.ctypes.data % 8192 == 0


def test_view_outlives_free(backend):
    region = backend.allocate(4096)
    array = region.map().array
    older = array[:100]
    region.free()
    successor = backend.allocate(4096)
    write(successor, 7)
    older[:] = 2
    assert set(read(successor)) == {7}
    assert backend.stats().live_bytes == 8192
    del array, older
    assert backend.stats().live_bytes == 4096


def test_view_outlives_close_and_then_frees_once(backend_name):
    ledger = Ledger()
    with ac.open_backend(backend_name, ledger) as backend:
        unpinned = backend.allocate(8 * MIB)
        array = backend.allocate(MIB).map().array
        array[:] = 9
    assert not array.flags.writeable
    assert (array == 9).all()
    assert ledger.live_bytes < 8 * MIB
    assert backend.stats().live_bytes == MIB
    with pytest.raises(ac.RegionFreedError, match="closed"):
        unpinned.map()
    del array
    assert not ledger.live
    assert ledger.frees == backend.stats().upstream_allocations


def test_region_outlives_its_dropped_backend(backend_name):
    ledger = Ledger()
    region = ac.open_backend(backend_name, ledger).allocate(400)
    write(region, 4)
    assert set(read(region)) == {4}
    del region
    assert not ledger.live


def test_a_cycle_frees_its_regions(backend_name):
    ledger = Ledger()
    backend = ac.open_backend(backend_name, ledger)
    region = backend.allocate(400)
    cycle = [backend, region, region.map(), region.subregion(0, 4)]
    cycle.append(cycle)
    del backend, region, cycle
    gc.collect()
    assert not ledger.live


def test_array_turns_read_only_at_unmap_for_good(backend):
    region = backend.allocate(64)
    with region.map() as array:
        assert array.flags.writeable
    assert region.address is None
    with pytest.raises(ValueError, match="read-only"):
        array[0] = 1
    with pytest.raises(ValueError, match="WRITEABLE"):
        array.flags.writeable = True


def test_a_read_map_cannot_be_made_writable(backend):
    with backend.allocate(64).map("r") as array:
        assert not array.flags.writeable
        with pytest.raises(ValueError, match="WRITEABLE"):
            array.flags.writeable = True
        assert memoryview(array.base).readonly


def test_the_arrays_base_cannot_be_closed(backend):
    with backend.allocate(64).map() as array:
        assert [name for name in dir(array.base) if not name.startswith("_")] == []


def test_a_block_that_raises_still_unmaps(backend):
    region = backend.allocate(64)
    with pytest.raises(KeyError), region.map():
        raise KeyError
    assert region.address is None


def test_an_old_mapping_does_not_end_a_newer_one(backend):
    region = backend.allocate(64)
    with region.map():
        region.unmap()
        newer = region.map()
    assert newer.array.flags.writeable


def test_conflicts_are_judged_by_byte_range(backend):
    parent = backend.allocate(8192)
    low, high, middle = (parent.subregion(offset, 4096) for offset in (0, 4096, 2048))
    fill = kernel(backend, "fill")
    with low.map("r"), middle.map("r"):
        with pytest.raises(ac.MappingError, match="already mapped"):
            low.map("rw")
        with pytest.raises(ac.MappingError, match="bytes 2048 to 6144 are mapped"):
            high.map("rw")
    with low.map("rw") as array:
        array.view("u4")[:] = 1
        for overlapping in (parent, middle):
            with pytest.raises(ac.MappingError):
                overlapping.map("r")
            with pytest.raises(ac.MappingError, match="launch"):
                fill(1, overlapping, 0)
        fill(1024, high, 2)
    assert read(parent).tolist() == [1] * 1024 + [2] * 1024


def test_a_dropped_subregions_writes_arrive_and_its_map_ends(backend):
    parent, out = backend.allocate(64), backend.allocate(64)
    parent.subregion(0, 64).map().array.view("u4")[:] = 6
    kernel(backend, "add")(16, parent, out, 1)
    assert set(read(out)) == {7}


def test_subregion_outlives_its_parent(backend):
    parent = backend.allocate(4096)
    write(parent, np.arange(1024))
    nested = parent.subregion(400, 800).subregion(40, 8)
    parent.free()
    write(backend.allocate(4096), 0)
    assert read(nested).tolist() == [110, 111]


def test_kernel_on_a_misaligned_subregion_touches_nothing_else(backend):
    parent = backend.allocate(400)
    write(parent, np.arange(100))
    part = parent.subregion(12, 40)
    kernel(backend, "add")(10, part, part, 1000)
    expected = np.arange(100)
    expected[3:13] += 1000
    assert (read(parent) == expected).all()


@pytest.mark.parametrize(("offset", "size"), [(-1, 1), (0, -1), (60, 5), (65, 0), (2**70, 1)])
def test_subregion_out_of_bounds_is_refused(backend, offset, size):
    with pytest.raises(ValueError, match=r"negative|exceed"):
        backend.allocate(64).subregion(offset, size)


def test_non_blocking_map_waits_when_the_array_is_taken(backend):
    region = backend.allocate(4 * MIB)
    kernel(backend, "fill")(MIB, region, 8)
    mapping = region.map("r", blocking=False)
    assert (mapping.array.view("u4") == 8).all()


@pytest.mark.parametrize("mode", ["r", "rw"])
def test_a_map_that_was_never_taken_changes_nothing(backend, mode):
    region, out = backend.allocate(4096), backend.allocate(4096)
    kernel(backend, "fill")(1024, region, 8)
    region.map(mode, blocking=False)
    region.unmap()
    kernel(backend, "add")(1024, region, out, 1)
    assert (set(read(region)), set(read(out))) == ({8}, {9})


def test_freed_region_refuses_every_use(backend):
    region = backend.allocate(64)
    region.free()
    region.free()
    region.unmap()
    uses = [
        region.map,
        region.fileno,
        lambda: region.subregion(0, 1),
        lambda: region.cl_buffer(None),
        lambda: kernel(backend, "fill")(1, region, 0),
    ]
    for use in uses:
        with pytest.raises(ac.RegionFreedError):
            use()
    assert backend.stats().live_regions == 0


def test_empty_regions_and_tensors_work(backend):
    tensor = backend.tensor((0, 3), np.uint32)
    with tensor.map() as array:
        assert array.shape == (0, 3)
    region = backend.allocate(np.int64(0))
    kernel(backend, "fill")(0, region, 1)
    assert read(region).size == 0


@pytest.mark.parametrize(
    ("arguments", "error"),
    [
        ((-1,), ValueError),
        ((1.5,), TypeError),
        ((True,), TypeError),
        (("8",), TypeError),
        ((8, 3), ValueError),
        ((8, -2), ValueError),
        ((8, 2**40), ValueError),
        ((8, 2.0), TypeError),
        ((2**50,), ac.OutOfMemoryError),
        ((2**63 - 1,), ac.OutOfMemoryError),
        ((10**400,), ac.OutOfMemoryError),
    ],
    ids=range(11),
)
def test_bad_requests_change_nothing(backend, arguments, error):
    before = backend.stats()
    with pytest.raises(error):
        backend.allocate(*arguments)
    assert backend.stats() == before


def test_an_unknown_mode_is_named(backend):
    with pytest.raises(ValueError, match="'w'"):
        backend.allocate(4).map("w")


def test_regions_and_backends_are_not_made_or_copied_by_hand(backend):
    with pytest.raises(TypeError, match=r"backend\.allocate"):
        ac.MemoryRegion()
    with pytest.raises(TypeError):
        copy.copy(backend)


def test_a_backend_is_not_opened_twice(open_backend):
    with pytest.raises(TypeError, match="opened before"):
        open_backend("host").__init__()


def test_what_holds_an_arrays_memory_is_not_made_or_copied_by_hand(open_backend):
    mapping = open_backend("host").allocate(64).map()
    for holder in (mapping, mapping.array.base):
        with pytest.raises(TypeError):
            copy.copy(holder)
    with pytest.raises(BufferError):
        memoryview(type(mapping.array.base)())


def test_a_mode_may_be_an_enums_member(open_backend):
    modes = enum.Enum("Modes", {"READ": "r"}, type=str)
    assert not open_backend("host").allocate(64).map(modes.READ).array.flags.writeable


def test_a_region_of_another_backend_is_refused(backend, open_backend):
    with pytest.raises(ValueError, match="another backend"):
        kernel(backend, "fill")(1, open_backend("host").allocate(4), 0)


def test_a_closed_backend_says_so(backend):
    fill, region = kernel(backend, "fill"), backend.allocate(4)
    backend.allocate(8)
    backend.close()
    backend.close()
    for use in (lambda: backend.allocate(8), lambda: fill(1, region, 0), backend.finish):
        with pytest.raises(ac.AllocatorError, match="closed"):
            use()
    assert backend.stats().reserved_bytes == 0
