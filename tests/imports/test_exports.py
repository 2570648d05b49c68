"""Imports of DLPack producers, of arrays with padded rows, and of tensors and regions."""

import io
import mmap
import os
import weakref
from multiprocessing.reduction import ForkingPickler

import ml_dtypes
import numpy as np
import pyopencl as cl
import pytest

import allocator_core as ac
from allocator_core.imports import importing, torch_storage
from support import kernel, placed, read, write

MALLOC = ac.MemorySource.Malloc


class Producer:
    """It has DLPack, and no other protocol."""

    def __init__(self, array, device=(1, 0)):
        self.array, self.device = array, device

    def __dlpack_device__(self):
        return self.device

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)


class OldProducer(Producer):
    def __dlpack__(self, stream=None):
        return self.array.__dlpack__()


def test_a_kernel_writes_to_a_producers_memory_which_the_import_keeps(backend):
    array = placed(16)
    alive = weakref.ref(array)
    region = backend.import_memory(Producer(array))
    del array
    kernel(backend, "fill")(16, region, 3)
    backend.finish()
    assert set(alive()) == {3}
    region.free()
    backend.trim()
    assert alive() is None


def test_a_read_only_producer_gives_a_read_only_region(open_backend):
    backend, array = open_backend("host"), np.frombuffer(b"abcd", np.uint8)
    assert backend.import_memory(Producer(array)).read_only
    assert bytes(backend.import_memory(OldProducer(array.copy()))) == b"abcd"


def test_a_producer_that_cant_be_used_is_named(open_backend):
    backend, array = open_backend("host"), np.zeros((4, 4), np.float32)
    tensor = backend.tensor((4, 4), np.int32, import_flags=MALLOC)
    for importer, producer, cause in [
        (backend, Producer(array, (7, 0)), r"device \(7, 0\)"),
        (tensor, Producer(array, (7, 0)), r"device \(7, 0\)"),
        (backend, Producer(array.astype(">f4")), "no access"),
        (backend, Producer(array[:, :2]), "strided"),
        (tensor, Producer(array), "array of float32"),
    ]:
        assert not importer.can_import(producer)
        with pytest.raises(ac.MemoryImportError, match=cause):
            importer.import_memory(producer)


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, np.bool_])
def test_a_type_survives_dlpack_both_ways(open_backend, dtype):
    source = open_backend("host").tensor(2, dtype)
    source.copy_from(np.array([0, 1], dtype))
    target = open_backend("host").tensor(2, dtype, import_flags=MALLOC)
    target.import_memory(Producer(source))
    assert np.asarray(target).dtype == dtype
    assert np.asarray(target).ctypes.data == np.asarray(source).ctypes.data


@pytest.mark.parametrize("wrap", [np.asarray, memoryview, Producer])
@pytest.mark.parametrize("layout", [{"strides": (32, 4)}, {"padding": ((0, 0), (0, 3))}])
def test_a_tensor_takes_padded_rows_in_place(backend, wrap, layout):
    whole = placed(32).reshape(4, 8)
    tensor = backend.tensor(ac.TensorInfo((4, 5), np.uint32, **layout), import_flags=MALLOC)
    if "padding" in layout and wrap is not np.asarray:
        with pytest.raises(ac.MemoryImportError, match="strides= in place of padding="):
            tensor.import_memory(wrap(whole[:, :5]))
        return
    tensor.import_memory(wrap(whole[:, :5]))
    assert np.asarray(tensor).ctypes.data == whole.ctypes.data
    assert backend.stats().copied_bytes == 0
    kernel(backend, "fill")(5, tensor[1], 7)
    backend.finish()
    assert whole.ravel().tolist() == [0] * 8 + [7] * 5 + [0] * 19


def test_padded_rows_of_bytes_need_the_same_strides_and_stay_read_only(open_backend):
    backend = open_backend("host")
    image = np.frombuffer(bytes(range(64)), np.uint8).reshape(4, 16)[:, :12].reshape(4, 4, 3)
    with pytest.raises(ac.MemoryImportError, match=r"strides=array\.strides"):
        backend.tensor(image.shape, np.uint8).import_memory(image)
    tensor = backend.tensor(ac.TensorInfo(image.shape, np.uint8, strides=image.strides))
    tensor.import_memory(image)
    assert np.array_equal(tensor, image)
    assert tensor.region.read_only


def test_importing_a_backends_own_tensor_maps_nothing(backend):
    source = backend.tensor((2, 128), np.uint32)
    target = backend.tensor(256, np.uint32, import_flags=MALLOC)
    target.import_memory(source.reshape(-1))
    second_row = backend.import_memory(source, offset=512)
    kernel(backend, "fill")(256, source, 1)
    kernel(backend, "fill")(128, second_row, 2)
    assert backend.stats().copied_bytes == 0
    source.free()
    assert target.numpy().tolist() == [1] * 128 + [2] * 128


def test_another_backends_import_is_a_view(open_backend, backend):
    region, other = backend.allocate(64), open_backend("host")
    kernel(backend, "fill")(16, region, 1)
    imported = other.import_memory(region)
    assert set(read(imported)) == {1}
    with pytest.raises(ac.MappingError, match="view"):
        kernel(backend, "fill")(16, region, 2)
    write(imported, 3)
    imported.free()
    kernel(backend, "add")(16, region, region, 1)
    assert set(read(region)) == {4}


def test_a_tensor_whose_elements_lie_differently_is_refused(open_backend):
    backend = open_backend("host")
    padded = backend.tensor(ac.TensorInfo((2, 2), np.uint32, padding=((1, 0), (0, 0))))
    target = backend.tensor((2, 2), np.uint32)
    for wrong in (padded, backend.tensor((2, 4), np.uint32)[:, :2], target.view(np.int32)):
        assert not target.can_import(wrong)
    assert not backend.tensor(2, np.uint32).can_import(target[:, 0])
    assert not backend.tensor(padded.info).can_import(backend.tensor((2, 2), np.uint32))
    assert backend.tensor(padded.info).can_import(padded)


@pytest.mark.parametrize(
    "move",
    [lambda x: x.share_memory_(), lambda x: x[1:].share_memory_()],
)
@pytest.mark.parametrize("into_tensor", [False, True])
def test_an_import_raises_once_pytorch_has_moved_its_storage(open_backend, move, into_tensor):
    torch = pytest.importorskip("torch")
    backend, source = open_backend("opencl"), torch.ones(1000, dtype=torch.int32)
    if into_tensor:
        tensor = backend.tensor(1000, np.int32)
        tensor.import_memory(source)
    region = (tensor.region if into_tensor else backend.import_memory(source)).subregion(0, 4000)
    assert np.asarray(region).view(np.int32).sum() == 1000
    move(source)
    for use in region.map, region.__array__, lambda: kernel(backend, "fill")(1, region, 1):
        with pytest.raises(ac.MemoryImportError, match="share_memory_"):
            use()
    region.free()


@pytest.fixture
def swapping_torch():
    torch = pytest.importorskip("torch")
    if not torch_storage._swapping_works():
        pytest.skip("this PyTorch can't swap")
    return torch


def test_so_does_one_of_a_pytorch_tensors_array(open_backend, swapping_torch):
    source = swapping_torch.ones(1000)
    region = open_backend("host").import_memory(source.numpy()[10:])
    source.share_memory_()
    with pytest.raises(ac.MemoryImportError, match="share_memory_"):
        region.map("r")


@pytest.fixture(params=["as installed", "unable to swap"])
def torch(request, monkeypatch):
    if request.param != "as installed":
        monkeypatch.setattr(torch_storage, "_swapping_works", bool)
    return pytest.importorskip("torch")


@pytest.mark.guest
@pytest.mark.parametrize("move", ["share_memory_", "pickle"])
def test_a_view_keeps_the_memory_that_pytorch_moves_from(open_backend, torch, move):
    source = torch.ones(10 << 20)  # so large that freeing it unmaps it
    view = np.asarray(open_backend("host").import_memory(source))
    if move == "pickle":
        assert ForkingPickler.loads(ForkingPickler.dumps(source)).min() == 1
    else:
        source.share_memory_()
    assert source.is_shared()
    assert view.view(np.float32).min() == source.min() == 1


@pytest.mark.guest
def test_so_does_a_view_that_was_imported_through_its_array(open_backend, swapping_torch):
    source = swapping_torch.ones(10 << 20)
    view = np.asarray(open_backend("host").import_memory(source.numpy()))
    source.share_memory_()
    assert view.view(np.float32).min() == source.min() == 1


@pytest.mark.guest
def test_so_does_a_queued_kernel(open_backend, torch):
    backend, source = open_backend("opencl"), torch.ones(10 << 20, dtype=torch.int32)
    result, gate = backend.tensor(10 << 20, np.int32), cl.UserEvent(backend.context)
    cl.enqueue_barrier(backend.queue, [gate])
    try:
        kernel(backend, "add")(10 << 20, backend.import_memory(source), result, 1)
        source.share_memory_()
    finally:
        gate.set_status(cl.command_execution_status.COMPLETE)
    assert result.numpy().min() == 2


@pytest.mark.guest
def test_an_array_taken_during_an_import_never_loses_its_memory_to_a_resize(open_backend, torch):
    source = torch.ones(1000)
    region = open_backend("host").import_memory(source)
    array = source.numpy()
    region.free()
    with pytest.raises(RuntimeError, match="not resizable"):
        source.untyped_storage().resize_(400_000)
    assert array.sum() == 1000


@pytest.mark.guest
def test_a_pytorch_tensors_imports_share_one_hold_that_goes_with_it(open_backend, swapping_torch):
    source, backend = swapping_torch.ones(1000), open_backend("host")
    backend.import_memory(source).free()
    held = source.untyped_storage().allocator_core_memory
    backend.import_memory(source[500:]).free()
    assert source.untyped_storage().allocator_core_memory is held
    backend.trim()
    del source
    assert held() is None


@pytest.mark.guest
def test_a_shared_pytorch_tensor_stays_shared(open_backend, torch):
    source = torch.ones(1000).share_memory_()
    region = open_backend("host").import_memory(source)
    assert source.is_shared()
    assert np.asarray(region).ctypes.data == source.share_memory_().data_ptr()


@pytest.mark.guest
def test_an_imported_pytorch_tensor_cannot_be_resized_away(open_backend, torch):
    source = torch.ones(1000)
    view = np.asarray(open_backend("host").import_memory(source))
    with pytest.raises(RuntimeError, match="not resizable"):
        source.untyped_storage().resize_(400_000)
    assert view.view(np.float32).sum() == 1000


@pytest.mark.guest
def test_a_pytorch_tensor_goes_with_no_collection_after_an_import(open_backend, torch):
    values = np.ones(1000)
    source, watched = torch.from_numpy(values), weakref.ref(values)
    open_backend("host").import_memory(source).free()
    del source, values
    assert watched() is None


def loaded(torch, tensor):
    torch.save(tensor, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


def shared_by_name(torch, tensor):
    tensor.untyped_storage()._share_filename_cpu_()
    return tensor


@pytest.mark.guest
@pytest.mark.parametrize(
    "make",
    [
        loaded,
        shared_by_name,
        lambda torch, tensor: torch.from_numpy(np.ones(tensor.shape, np.uint8)),
        lambda torch, tensor: (tensor.numpy(), tensor)[1],
        lambda torch, tensor: tensor.pin_memory() if torch.cuda.is_available() else tensor.clone(),
    ],
    ids=["loaded", "shared by name", "from NumPy", "with an array", "pinned"],
)
def test_a_move_that_cannot_keep_the_memory_is_refused_until_the_import_ends(
    open_backend, torch, make
):
    source = make(torch, torch.ones(40 << 20, dtype=torch.uint8))
    view, refusal = np.asarray(open_backend("host").import_memory(source)), None
    try:
        source.share_memory_()
    except ac.MemoryImportError as error:
        refusal = str(error)
    assert refusal is None or ("Free the import" in refusal and not torch_storage._swapping_works())
    assert view.min() == 1
    del view
    assert source.share_memory_().is_shared()
    assert source.min() == 1


@pytest.mark.guest
def test_a_failed_move_leaves_the_tensor_where_it_is(open_backend, torch, monkeypatch):
    source = torch.ones(1000)
    view = np.asarray(open_backend("host").import_memory(source)).view(np.float32)
    monkeypatch.setattr(torch.UntypedStorage, "_share_fd_cpu_", lambda _: os.dup(-1))
    with pytest.raises(OSError, match="Bad file"):
        source.share_memory_()
    source += 1
    assert view.min() == 2


def test_a_tensor_that_moves_during_its_import_is_refused(open_backend, torch, monkeypatch):
    def move_first(owner):
        return torch_storage.storage_lease(owner.share_memory_())

    monkeypatch.setattr(importing, "storage_lease", move_first)
    with pytest.raises(ac.MemoryImportError, match="has moved"):
        open_backend("host").import_memory(torch.ones(1000))


def test_a_tensor_that_moves_just_before_the_swap_keeps_its_new_memory(
    open_backend, swapping_torch, monkeypatch
):
    source, addresses = swapping_torch.ones(10 << 20), torch_storage.Addresses
    monkeypatch.setattr(
        torch_storage, "Addresses", lambda *given: (source.share_memory_(), addresses(*given))[1]
    )
    with pytest.raises(ac.MemoryImportError, match="has moved"):
        open_backend("host").import_memory(source)
    assert source.is_shared()
    assert source.min() == 1


@pytest.mark.guest
def test_a_pytorch_whose_moves_cannot_be_watched_is_refused(open_backend, monkeypatch):
    source = pytest.importorskip("torch").ones(1000).share_memory_()
    monkeypatch.setattr(torch_storage, "_MOVES", ("_share_some_other_way",))
    monkeypatch.setattr(torch_storage, "_watching_works", torch_storage._watching_works.__wrapped__)
    with pytest.raises(ac.MemoryImportError, match="this version of PyTorch"):
        open_backend("host").import_memory(source)


@pytest.mark.parametrize("request_", [{"offset": 5000}, {"offset": 1}])
def test_a_refusal_that_is_kept_holds_no_export(open_backend, request_):
    backend = open_backend("opencl", require_zero_copy=True)
    with mmap.mmap(-1, 4096) as pages, pytest.raises(ac.MemoryImportError) as refusal:
        backend.import_memory(pages, **request_)
    assert pages.closed
    assert refusal.value.__traceback__ is not None
