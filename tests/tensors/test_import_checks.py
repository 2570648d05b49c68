"""Importing into a tensor."""

import array
import ctypes

import numpy as np
import pytest

import allocator_core as ac
from support import kernel, placed, sealed_memfd

Source = ac.MemorySource


def test_reimport_rebinds_a_tensor_and_its_subtensors(backend):
    tensor = backend.tensor((4, 32), np.uint32, import_flags=Source.Malloc)
    assert backend.stats().reserved_bytes == 0
    row = tensor.subtensor((2, 32), (2, 0)).subtensor((1, 32), (1, 0))
    with pytest.raises(ac.MappingError, match="no memory yet"):
        row.map()
    frames = [placed(128).reshape(4, 32) for _ in range(3)]
    for value, frame in enumerate(frames, start=1):
        tensor.import_memory(frame)
        kernel(backend, "fill")((32,), row, value)
    backend.finish()
    assert [frame.sum(axis=1).tolist() for frame in frames] == [[0, 0, 0, n] for n in (32, 64, 96)]
    assert backend.stats().live_bytes == 0


def test_import_frees_the_tensors_own_allocation(backend):
    tensor = backend.tensor(4, np.uint32)
    with sealed_memfd(range(64)) as descriptor:
        tensor.import_memory(descriptor, Source.DmaBuf, offset=128)
    assert tensor.numpy().tolist() == [32, 33, 34, 35]
    assert backend.stats().live_bytes == 0


@pytest.mark.parametrize("source", [None, Source.Malloc, Source.Undefined, 256])
def test_source_outside_the_flags_is_refused(open_backend, source):
    tensor = open_backend("host").tensor(4, np.uint32, import_flags=Source.DmaBuf)
    assert tensor.import_flags == Source.DmaBuf
    assert not tensor.can_import(placed(4), source)
    with pytest.raises(ac.MemoryImportError, match="import_flags"):
        tensor.import_memory(placed(4), source)
    tensor.import_flags |= Source.Malloc | 256
    assert tensor.can_import(placed(4), source) == (source in (None, Source.Malloc))
    with pytest.raises(TypeError):
        tensor.import_flags = "Malloc"


def test_cl_mem_replaces_an_import_but_not_an_allocation(opencl):
    import pyopencl as cl

    flags = cl.mem_flags.READ_WRITE | cl.mem_flags.COPY_HOST_PTR
    tensor = opencl.tensor(4, np.int32, import_flags=Source.Gralloc)
    for value in 1, 2:
        buffer = cl.Buffer(opencl.context, flags, hostbuf=np.full(4, value, np.int32))
        tensor.import_memory(buffer, Source.Gralloc)
        assert (tensor.numpy() == value).all()
    with pytest.raises(ac.MemoryImportError, match="own allocation"):
        opencl.tensor(4, np.int32).import_memory(buffer)


@pytest.mark.parametrize(
    ("memory", "cause"),
    [
        (np.zeros((2, 3), np.int32), "array of int32"),
        (np.zeros((3, 2), np.float32), "shape"),
        (np.zeros(5, np.float32), "too short"),
    ],
)
def test_failed_import_changes_nothing(open_backend, memory, cause):
    tensor = open_backend("host").tensor((2, 3), np.float32)
    tensor.copy_from(np.ones((2, 3), np.float32))
    with pytest.raises(ac.MemoryImportError, match=cause):
        tensor.import_memory(memory)
    assert (tensor.numpy() == 1).all()


def test_flat_arrays_bytes_and_unit_axes_are_accepted(open_backend):
    tensor = open_backend("host").tensor((1, 2, 3), np.float32)
    values = np.arange(6, dtype=np.float32)
    for memory in values, values.reshape(2, 3), values.view(np.uint8).reshape(4, 6):
        tensor.import_memory(memory)
        assert (tensor.numpy().ravel() == values).all()


def test_mapped_tensors_and_subtensors_import_nothing(open_backend):
    tensor = open_backend("host").tensor(4, np.uint32)
    part = tensor.subtensor((2,), (0,))
    with pytest.raises(ac.MemoryImportError, match="parent"):
        part.import_memory(placed(4))
    for mapped in tensor, part:
        with mapped.map(), pytest.raises(ac.MemoryImportError, match="mapped"):
            tensor.import_memory(placed(4))


def test_freed_subtensor_stays_freed(open_backend):
    tensor = open_backend("host").tensor(4, np.uint32)
    part = tensor.subtensor((2,), (0,))
    part.free()
    tensor.import_memory(placed(4))
    with pytest.raises(ac.RegionFreedError):
        part.map()


def test_array_in_another_order_than_the_tensor_is_refused(open_backend):
    tensor = open_backend("host").tensor(ac.TensorInfo((2, 3), np.int32, strides=(4, 8)))
    values = np.arange(6, dtype=np.int32).reshape(2, 3)
    with pytest.raises(ac.MemoryImportError, match="strides"):
        tensor.import_memory(values)
    tensor.import_memory(values.ravel("F"))
    assert (tensor.numpy() == values).all()


@pytest.mark.parametrize(
    "memory", [array.array("d", [1, 2]), memoryview(np.ones(2, "i4")), (ctypes.c_double * 2)()]
)
def test_typed_buffer_is_not_reinterpreted(open_backend, memory):
    tensor = open_backend("host").tensor(2, np.float32)
    with pytest.raises(ac.MemoryImportError, match="into a tensor of float32"):
        tensor.import_memory(memory)
    tensor.import_memory(array.array("f", [1, 2]))
    assert tensor.numpy().tolist() == [1, 2]


@pytest.mark.parametrize("shape", [(4, 6), (1, 4, 6), (4, 1, 6)])
def test_an_axis_of_one_hides_no_difference_of_order(open_backend, shape):
    backend, values = open_backend("host"), placed(24).reshape(shape)
    by_columns = backend.tensor(ac.TensorInfo((4, 6), np.uint32, strides=(4, 16)))
    with pytest.raises(ac.MemoryImportError, match="strides"):
        by_columns.import_memory(values)
    assert backend.tensor((4, 6), np.uint32).can_import(values)


def test_padding_may_lie_only_above_and_below(open_backend):
    whole = np.arange(16, dtype=np.uint32).reshape(4, 4)
    tensor = open_backend("host").tensor(ac.TensorInfo((2, 4), np.uint32, padding=((1, 1), (0, 0))))
    tensor.import_memory(whole[1:3])
    assert tensor.numpy().tolist() == whole[1:3].tolist()
    with pytest.raises(ac.MemoryImportError, match="padding would lie outside"):
        tensor.import_memory(whole[1:3].copy())


def test_an_array_around_padded_rows_must_have_rows_as_long(open_backend):
    tensor = open_backend("host").tensor(ac.TensorInfo((4, 6), np.uint32, strides=(32, 4)))
    assert tensor.can_import(placed(48).reshape(6, 8))
    assert tensor.can_import(placed(96).reshape(2, 6, 8))
    assert not tensor.can_import(placed(100).reshape(10, 10))


def test_codes_are_never_taken_under_another_scale(open_backend):
    backend = open_backend("host")
    fine, coarse = (ac.TensorInfo(2, ac.DataType.QAsymmU8, scale=scale) for scale in (0.5, 2))
    source, floats = backend.tensor(fine), backend.tensor((1, 2, 2), np.float32)
    source.copy_from([2.0, 4.0])
    assert backend.tensor(fine).can_import(source)
    with pytest.raises(ac.MemoryImportError, match="codes mean different values"):
        backend.tensor(coarse).import_memory(source)
    floats.copy_from([(source, [1, 3])])
    assert floats.numpy().tolist() == [[[2, 4], [1, 3]]]


def test_a_list_of_tensors_with_the_same_scale_gives_their_very_codes(open_backend):
    backend, codes = open_backend("host"), np.int32([16777217, 123456789])
    row, rows = (
        backend.tensor(ac.TensorInfo(s, ac.DataType.Signed32, scale=0.5)) for s in (2, (2, 2))
    )
    row.copy_from(codes)
    rows.copy_from([row, codes])
    assert rows.numpy().tolist() == [codes.tolist()] * 2


def test_a_part_of_a_freed_part_follows_an_import(open_backend):
    tensor = open_backend("host").tensor((4, 6), np.uint32)
    rows = tensor[1:3]
    box = rows[:, 2:]
    rows.free()
    tensor.import_memory(np.arange(24, dtype=np.uint32))
    assert box.numpy()[0, 0] == 8


def test_the_steps_to_a_part_hold_no_memory(open_backend):
    backend = open_backend("host")
    part = tensor = backend.tensor((4, 6), np.uint32)
    for _ in range(2000):
        part = part.reshape(-1).reshape(4, 6)
    assert part.parent is tensor
    part.free()
    tensor.free()
    assert backend.stats().live_bytes == 0


def test_pytorchs_lazy_sign_is_refused_and_a_trial_changes_nothing(open_backend):
    torch, backend = pytest.importorskip("torch"), open_backend("host")
    with pytest.raises(ac.MemoryImportError, match="resolve_neg"):
        backend.import_memory(torch.tensor([1 + 2j]).conj().imag)
    values = torch.zeros(8)
    assert backend.can_import(values)
    assert not hasattr(values.untyped_storage(), "allocator_core_memory")
