import copy
import dataclasses
import gc
import io
import multiprocessing
import operator
import os
import pickle
import resource
from pathlib import Path

import numpy as np
import pytest
import torch

import torch_datasets as datasets
from allocator_core.interop.torch import DataLoader, sender
from allocator_core.interop.torch import loader as loader_module
from support import eventually, open_descriptors, run_python
from torch_datasets import Numbered

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:This DataLoader will")


def loader_of(dataset, batch_size=4, kind=DataLoader, **options):
    options = {"num_workers": 2, "multiprocessing_context": "fork"} | options
    return kind(dataset, batch_size, generator=torch.Generator().manual_seed(1), **options)


def assert_same(ours, theirs):
    assert type(ours) is type(theirs)
    if isinstance(ours, torch.Tensor):
        for name in "dtype", "layout", "shape", "device", "requires_grad":
            assert getattr(ours, name) == getattr(theirs, name)
        assert ours.is_meta or torch.equal(ours.to_dense(), theirs.to_dense())
        assert ours.is_sparse or ours.stride() == theirs.stride()
    elif isinstance(ours, np.ndarray):
        assert (ours.dtype, ours.strides) == (theirs.dtype, theirs.strides)
        assert np.array_equal(ours, theirs)
        assert ours.flags.writeable >= theirs.flags.writeable
    elif dataclasses.is_dataclass(ours):
        assert_same(vars(ours), vars(theirs))
    elif isinstance(ours, dict):
        assert_same(list(ours.items()), list(theirs.items()))
    elif isinstance(ours, list | tuple):
        for pair in zip(ours, theirs, strict=True):
            assert_same(*pair)
    else:
        assert ours == theirs


@pytest.mark.parametrize(
    ("dataset", "options"),
    [
        (datasets.Nested(18), {"shuffle": True}),
        (datasets.Nested(18), {"persistent_workers": True, "drop_last": True}),
        (datasets.Nested(3), {"batch_size": None, "worker_init_fn": datasets.seed_again}),
        (Numbered(2), {"num_workers": 0, "multiprocessing_context": None}),
        (datasets.Ragged(22), {"collate_fn": datasets.pad}),
        (Numbered(30), {"collate_fn": datasets.mix}),
        (datasets.Stream(), {}),
        (datasets.Stream(), {"persistent_workers": True}),
        (Numbered(200), {"prefetch_factor": 40, "num_workers": 1}),
        (Numbered(2), {"collate_fn": datasets.oddities, "num_workers": 1}),
        (Numbered(60), {"collate_fn": datasets.WithLastBatch()}),
        (Numbered(20), {"collate_fn": np.stack, "in_order": False, "num_workers": 1}),
    ],
)
def test_the_batches_are_pytorchs_for_two_epochs(dataset, options):
    results = []
    for kind in (DataLoader, torch.utils.data.DataLoader):
        torch.manual_seed(0)
        np.random.seed(0)
        loader = loader_of(dataset, kind=kind, **options)
        results.append([list(loader), list(loader)])
    assert_same(*results)


@pytest.mark.guest
@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_every_start_method_works(method):
    options = {"num_workers": 1, "collate_fn": datasets.mix, "shuffle": True}
    ours = loader_of(Numbered(12), multiprocessing_context=method, **options)
    assert_same(
        list(ours), list(loader_of(Numbered(12), 4, torch.utils.data.DataLoader, **options))
    )


def mappings():
    """The file under each address range."""
    rows = [line.split() for line in Path("/proc/self/maps").read_text().splitlines()]
    return {range(*(int(end, 16) for end in row[0].split("-"))): row[4:6] for row in rows}


def file_under(tensor):
    return next(tuple(file) for span, file in mappings().items() if tensor.data_ptr() in span)


def is_recycled(tensor):
    return "/memfd:allocator-core" in file_under(tensor)


def frames_mapped():
    return {tuple(file) for file in mappings().values() if "/memfd:allocator-core" in file}


def test_memory_is_recycled_and_none_is_in_dev_shm():
    files = {file_under(batch) for batch in loader_of(Numbered(400))}
    assert {path for _, path in files} == {"/memfd:allocator-core"}
    assert len(files) <= 10


def test_batches_of_varying_size_keep_little_more_than_is_in_flight():
    sizes = np.random.default_rng(1).lognormal(14, 1, 400).astype(int)

    def collate(indices):
        return torch.ones(sizes[indices[0]], dtype=torch.uint8)

    held, files = [], set()
    for index, batch in enumerate(loader_of(range(400), 1, collate_fn=collate, num_workers=1)):
        if is_recycled(batch):
            files.add(file_under(batch))
        if index % 40 == 39:
            held.append(sum(len(span) for span, file in mappings().items() if tuple(file) in files))
    # Two batches are prefetched, one is held, and one is being replaced.
    assert np.median(held) < 1.5 * np.convolve(sizes, np.ones(4)).max()


def test_a_worker_makes_nothing_in_dev_shm(monkeypatch):
    for name in ("_new_shared", "_share_fd_cpu_", "_share_filename_cpu_"):
        monkeypatch.setattr(torch.UntypedStorage, name, None)
    assert len(list(loader_of(datasets.Nested(8)))) == 2
    assert len(list(loader_of(datasets.Ragged(8), collate_fn=datasets.pad))) == 2


def test_views_that_are_kept_stay_right_and_writable_past_the_descriptor_limit():
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (open_descriptors() + 120, limits[1]))
    try:
        kept = [batch[0, 1].add_(0.5).numpy()[2:] for batch in loader_of(Numbered(1000))]
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert [np.unique(view).tolist() for view in kept] == [[i + 0.5] for i in range(0, 1000, 4)]


def test_labels_that_are_kept_do_not_hold_the_images():
    def collate(samples):
        return torch.ones(8 << 20, dtype=torch.uint8), torch.arange(10_000)

    kept = [labels for _, labels in loader_of(Numbered(16), collate_fn=collate)]
    for labels in kept:
        assert torch.equal(labels, torch.arange(10_000))
        assert not is_recycled(labels)


def test_a_slice_of_a_large_tensor_travels_alone():
    data = torch.arange(4_000_000.0).view(1000, -1)
    for index, row in enumerate(loader_of(torch.utils.data.Subset(data, range(3)), None)):
        assert torch.equal(row, data[index])
        assert row.untyped_storage().nbytes() == 16_000


def test_persistent_workers_start_afresh_after_a_break():
    loader = loader_of(Numbered(40), persistent_workers=True)
    firsts = [next(iter(loader)) for _ in range(20)]
    assert [int(batch[0, 0, 0, 0]) for batch in loader] == list(range(0, 40, 4))
    assert all(batch[:, 0, 0, 0].tolist() == [0, 1, 2, 3] for batch in firsts)


def test_a_workers_exception_is_reported_and_the_next_batch_comes():
    batches = iter(loader_of(Numbered(16, fails_at=5)))
    next(batches)
    with pytest.raises(KeyError, match=r"(?s)in DataLoader worker process 1.*a bad sample"):
        next(batches)
    assert [int(batch[0, 0, 0, 0]) for batch in batches] == [8, 12]


def test_a_workers_death_is_reported():
    with pytest.raises(RuntimeError, match="DataLoader worker"):
        list(loader_of(Numbered(64, dies_at=40)))


@pytest.mark.parametrize("persistent", [False, True])
def test_nothing_is_left_after_an_early_break(persistent):
    def break_early():
        for batch in loader_of(Numbered(400), persistent_workers=persistent):
            if batch[0, 0, 0, 0] == 20:
                break

    def leftovers():
        return open_descriptors(), frames_mapped(), len(multiprocessing.active_children())

    gc.collect()
    # Earlier tests may have left memfds of their own, as in a failure's traceback.
    baseline, in_shm = leftovers(), set(os.listdir("/dev/shm"))
    break_early()
    eventually(lambda: all(map(operator.le, leftovers(), baseline)))
    assert not [name for name in set(os.listdir("/dev/shm")) - in_shm if "torch" in name]


def test_exit_is_quiet_in_the_middle_of_an_epoch():
    run_python("""
        from allocator_core.interop.torch import DataLoader, loader as loader_module, sender
        from torch_datasets import Numbered

        loader = DataLoader(
            Numbered(400), 4, num_workers=1, persistent_workers=True, multiprocessing_context="fork"
        )
        batch = next(iter(loader))
    """)


@pytest.mark.guest
def test_writes_reach_a_data_set_in_shared_memory():
    state = torch.zeros(8, 100_000).share_memory_()
    for rows in loader_of(state, collate_fn=list):
        for row in rows:
            row[0] += 1
    assert state[:, 0].tolist() == [1] * 8


def in_forked_child(function):
    child = multiprocessing.get_context("fork").Process(target=function)
    child.start()
    return child


def test_an_array_is_private_after_a_fork():
    def collate(samples):
        return np.stack(samples), torch.utils.data.default_collate(samples).numpy()

    arrays = next(iter(loader_of(Numbered(4), collate_fn=collate, num_workers=1)))
    in_forked_child(lambda: [array.fill(9) for array in arrays]).join()
    assert [array[0].max() for array in arrays] == [0, 0]


def test_a_forked_childs_batch_stays_right_while_the_parent_goes_on():
    batches, done = iter(loader_of(Numbered(80), num_workers=1)), multiprocessing.Event()
    kept = [next(batches)]

    def check():
        done.wait()
        assert kept[0].numpy()[0].max() == 0

    child = in_forked_child(check)
    kept.clear()
    assert sum(1 for _ in batches) == 19
    done.set()
    child.join()
    assert child.exitcode == 0


@pytest.mark.guest
def test_an_array_stays_right_after_its_batch_is_moved_to_shared_memory():
    kept = []
    for batch in loader_of(Numbered(80), num_workers=1):
        kept.append((batch.numpy(), batch.share_memory_()))
    assert [array[0].max() for array, _ in kept] == list(range(0, 80, 4))


@pytest.mark.guest
def test_new_workers_do_not_hold_the_last_epochs_memory():
    loader = loader_of(Numbered(40), persistent_workers=True)
    files = {file_under(batch) for batch in loader}

    def count_mapped(_):
        return sum(tuple(file) in files for file in mappings().values())

    assert count_mapped(None)
    assert list(loader_of([0], collate_fn=count_mapped, num_workers=1)) == [0]


def test_the_collate_function_is_the_users_to_every_other_caller():
    function = datasets.WithLastBatch()
    loader = loader_of(Numbered(4), collate_fn=function, num_workers=1)
    loader.collate_fn.weight = 2
    assert (loader.collate_fn, function.weight, loader.collate_fn.weight) == (function, 2, 2)
    assert loader.worker_init_fn is None  # Lightning seeds workers only then.
    assert is_recycled(next(iter(copy.deepcopy(loader)))[0])
    inner = loader.collate_fn
    loader.collate_fn = lambda samples: inner(samples)[0] + 1
    assert next(iter(loader))[:, 0, 0, 0].tolist() == [1, 2, 3, 4]
    assert inner([torch.ones(1)])[0].tolist() == [[1]]
    nested = datasets.Reloaded(1, loader_of([]).collate_fn)
    assert next(iter(loader_of(nested, num_workers=1))).shape == (1, 4, *datasets.SHAPE)


def test_a_users_function_with_the_name_of_pytorchs_loop_gets_a_batch():
    def _worker_loop(collate):
        return (lambda: collate([1, 2]))()

    assert _worker_loop(loader_of([]).collate_fn).tolist() == [1, 2]


def test_a_batch_can_be_saved_and_copied():
    batch = next(iter(loader_of([(torch.rand(70_000), 1)] * 4, num_workers=1)))
    torch.save(batch, file := io.BytesIO())
    saved = torch.load(io.BytesIO(file.getvalue()))
    for other in saved, pickle.loads(pickle.dumps(batch)), copy.deepcopy(batch):
        assert_same(other, batch)


def test_workers_that_are_set_later_recycle():
    loader = DataLoader(Numbered(4), 4)
    assert loader.collate_fn is torch.utils.data.default_collate
    loader.num_workers, loader.prefetch_factor, loader.multiprocessing_context = 1, 2, "fork"
    assert is_recycled(next(iter(loader)))


@pytest.mark.guest
@pytest.mark.parametrize(
    "change", [(loader_module, "_WORKER_LOOP", "renamed"), (sender, "default_collate_fn_map", {})]
)
def test_without_pytorchs_private_names_batches_go_its_own_way(monkeypatch, change):
    assert is_recycled(next(iter(loader_of(Numbered(4), num_workers=1))))
    monkeypatch.setattr(*change)
    batch = next(iter(loader_of(Numbered(4), num_workers=1)))
    assert batch.is_shared()
    assert batch[:, 0, 0, 0].tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize("dataset", [Numbered(40), datasets.Stream()], ids=["map", "iterable"])
def test_recycling_survives_accelerate(dataset):
    accelerate = pytest.importorskip("accelerate")
    accelerator = accelerate.Accelerator(cpu=True, device_placement=False)
    ours = list(accelerator.prepare(loader_of(dataset)))
    assert all(is_recycled(batch) for batch in ours if len(batch) == 4)
    assert_same(ours, list(accelerator.prepare(loader_of(dataset, 4, torch.utils.data.DataLoader))))
