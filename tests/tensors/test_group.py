import numpy as np
import pytest

import allocator_core as ac

pytestmark = pytest.mark.profiles


@pytest.fixture
def group(open_backend):
    return open_backend("host-memfd").memory_group()


def test_each_tensor_keeps_its_contents_for_its_lifetime(backend):
    random = np.random.default_rng(0)
    lifetimes = [(lower, lower + random.integers(1, 6)) for lower in random.integers(0, 20, 40)]
    group = backend.memory_group()
    for name, lifetime in enumerate(lifetimes):
        group.declare(name, random.integers(0, 500), np.int16, lifetime=lifetime)
    tensors = group.allocate()
    assert group.plan.size < sum(tensor.info.nbytes for tensor in tensors.values())
    assert all(offset % backend.alignment == 0 for offset in group.plan.offsets)
    for step in range(25):
        for name in (n for n, (lower, _) in enumerate(lifetimes) if lower == step):
            with tensors[name].map("discard") as values:
                values[:] = name
        for name in (n for n, (lower, upper) in enumerate(lifetimes) if lower <= step < upper):
            with tensors[name].map("r") as values:
                assert (values == name).all()


def test_one_allocation_lasts_until_its_last_tensor_goes(backend):
    group = backend.memory_group()
    group.manage("a", 4096, np.uint8)
    group.manage("b", ac.TensorInfo((32, 32), np.float32))
    a, b = group.allocate().values()
    a.free()
    assert (backend.stats().live_regions, backend.stats().live_bytes) == (1, 8192)
    del b
    assert backend.stats().live_bytes == 0


def test_each_allocation_is_a_separate_set(group):
    group.manage("a", 8, np.uint8)
    first, second = group.allocate()["a"], group.allocate()["a"]
    with first.map() as ones, second.map() as twos:
        ones[:], twos[:] = 1, 2
        assert (ones == 1).all()


def test_a_managed_tensor_gives_up_its_bytes_only_once_ended(group):
    group.manage("never ended", 1024, np.uint8)
    group.manage("a", 1024, np.uint8)
    group.manage("b", 1024, np.uint8)
    assert group.plan.size == 3072
    group.end("a")
    group.manage("c", 1024, np.uint8)
    kept, a, b, c = group.plan.offsets
    assert a == c
    assert {kept, a, b} == {0, 1024, 2048}


def test_tensors_on_the_same_bytes_cannot_be_written_at_once(group):
    group.declare("a", 64, np.uint8, lifetime=(0, 1))
    group.declare("b", 64, np.uint8, lifetime=(1, 2))
    a, b = group.allocate().values()
    with a.map(), pytest.raises(ac.MappingError):
        b.map()


@pytest.mark.parametrize("sizes", [[4096], [4096, 64]])
def test_no_tensor_has_a_descriptor(group, sizes):
    for name, size in enumerate(sizes):
        group.manage(name, size, np.uint8)
    for tensor in group.allocate().values():
        with pytest.raises(ac.AllocatorError, match="no descriptor"):
            tensor.region.fileno()


def test_an_empty_group_gives_no_tensors(group):
    assert group.allocate() == {}


def test_an_invalid_plan_allocates_nothing():
    with ac.open_backend("host") as backend:
        group = backend.memory_group(strategy=lambda _: [0, 0])
        group.manage("a", 8, np.uint8)
        group.manage("b", 8, np.uint8)
        with pytest.raises(ValueError, match="overlaps"):
            group.allocate()
        assert backend.stats().peak_bytes == 0


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda group: group.declare("a", 8, np.uint8, lifetime=(1, 2)), "already has a tensor"),
        (lambda group: group.declare("b", 8, np.uint8, lifetime=(1, 1)), "must be above"),
        (lambda group: group.declare("b", 8, np.uint8, lifetime=(1,)), r"\(lower, upper\)"),
        (lambda group: group.manage("b", 8, np.uint8), "use one in a group"),
        (lambda group: group.end("a"), "already has its end"),
        (lambda group: group.end("b"), "no tensor named 'b'"),
    ],
)
def test_misuse_is_named_and_changes_nothing(group, misuse, message):
    group.declare("a", 8, np.uint8, lifetime=(0, 1))
    with pytest.raises(ValueError, match=message):
        misuse(group)
    assert list(group.allocate()) == ["a"]
