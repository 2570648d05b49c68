"""Memory that the device takes whole. The profile fails a test in which the two sides meet."""

import numpy as np
import pytest

import allocator_core as ac
from support import Ledger, held, kernel, placed, read, soon, write

SETUPS = ["opencl-aligned_malloc-early_mali", "opencl-memfd-intel-dmabuf"]
PAIR = """kernel void pair(global uint *first, global uint *second) {
    size_t index = get_global_id(0);
    first[2 * index] = 1;
    second[2 * index + 1] = 2;
}"""


@pytest.fixture(params=SETUPS)
def native(request):
    return request.param


@pytest.mark.parametrize("mode", ["r", "rw"])
@pytest.mark.parametrize("offset", [4096, 4100])
def test_a_launch_beside_a_map_runs_on_counted_copies(open_backend, native, mode, offset):
    backend = open_backend(native)
    whole = backend.allocate(8192)
    write(whole, 1)
    part = whole.subregion(offset, 400)
    with whole.subregion(0, 4096).map(mode):
        kernel(backend, "add")(100, part, part, 1)
    assert np.flatnonzero(read(whole) == 2).tolist() == list(range(offset // 4, offset // 4 + 100))
    assert backend.stats().copied_bytes >= 800


def test_overlapping_arguments_keep_each_others_writes(open_backend, native):
    backend = open_backend(native)
    whole = backend.allocate(8192)
    write(whole, 0)
    with whole.subregion(0, 4096).map("r"):
        backend.kernel(PAIR, "pair")(4, whole.subregion(4096, 32), whole.subregion(4096, 64))
    assert read(whole)[1024:1033].tolist() == [1, 2] * 4 + [0]


def test_require_zero_copy_refuses_and_changes_nothing(open_backend, native):
    backend = open_backend(native, require_zero_copy=True)
    whole = backend.allocate(8192)
    write(whole, 1)
    with whole.subregion(0, 4096).map("r"), pytest.raises(ac.MappingError, match="part is mapped"):
        kernel(backend, "fill")(1, whole.subregion(4096, 4096), 0)
    assert set(read(whole)) == {1}


def test_only_arm_lets_both_sides_read_in_place(open_backend, native):
    backend = open_backend(native)
    whole, out = backend.allocate(8192), backend.allocate(4096)
    write(whole, 1)
    with whole.subregion(0, 4096).map("r"):
        kernel(backend, "add")(1024, whole.subregion(4096, 4096), out, 1)
    assert set(read(out)) == {2}
    assert backend.stats().copied_bytes == (0 if "mali" in native else 4096)


def test_a_map_waits_for_a_kernel_on_another_tensor_of_its_group(open_backend, native):
    backend = open_backend(native, require_zero_copy=True)
    group, fill = backend.memory_group(), kernel(backend, "fill")
    for name in "ab":
        group.manage(name, 64, np.uint32)
    tensors = group.allocate()
    with held(backend.queue) as let_go:
        fill(64, tensors["a"], 1)
        soon(let_go)
        tensors["b"].copy_from(np.full(64, 2, np.uint32))
    assert [set(tensor.numpy()) for tensor in tensors.values()] == [{1}, {2}]


def test_small_regions_are_filled_while_a_kernel_runs_on_others(open_backend, native):
    backend = open_backend(native, require_zero_copy=True)
    fill, regions = kernel(backend, "fill"), [backend.allocate(256) for _ in range(20)]
    with held(backend.queue):
        for busy, free in zip(regions[::2], regions[1::2], strict=True):
            fill(64, busy, 1)
            write(free, 2)
    assert [set(read(region)) for region in regions] == [{1}, {2}] * 10


def test_no_buffer_is_given_out_beside_a_map(open_backend, native):
    backend = open_backend(native)
    whole = backend.allocate(8192)
    with whole.subregion(0, 4096).map("r"), pytest.raises(ac.MappingError, match="Unmap"):
        whole.subregion(4096, 4096).cl_buffer(backend.queue)


def test_a_held_buffer_is_acquired_again_after_the_last_map(profile, open_backend):
    intel, backend = profile("intel", dma_bufs=True), open_backend("opencl-memfd")
    whole = backend.allocate(8192)
    _buffer = whole.cl_buffer(backend.queue)
    with whole.subregion(0, 4096).map("r"):
        write(whole.subregion(4096, 4096), 1)
        assert not intel.khronos.held
    assert intel.khronos.held


def test_open_data_beside_a_map_is_not_copied_into_protected_memory(open_backend):
    options = {"allocator_options": {"protected": True}, "protected_mode": True}
    backend = open_backend("opencl-memfd-mali", **options)
    whole, out = backend.import_memory(placed(2048)), backend.allocate(4096)
    with whole.subregion(0, 4096).map("rw"), pytest.raises(ac.MappingError, match="Unmap"):
        kernel(backend, "add")(1, whole.subregion(4096, 4096), out, 0)


def test_numpys_array_is_imported_in_place_only_as_a_whole(open_backend):
    backend = open_backend("opencl--mali", Ledger())
    with ac.use_for_numpy(backend):
        first, second = np.zeros(1 << 18, np.uint32), np.zeros(1 << 18, np.uint32)
    regions = backend.import_memory(first), backend.import_memory(second[:1024])
    for region in regions:
        kernel(backend, "fill")(1024, region, 1)
    backend.finish()
    assert [region.zero_copy for region in regions] == [True, False]
    assert first.sum() == second.sum() == 1024
