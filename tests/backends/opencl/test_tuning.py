import json

import numpy as np
import pyopencl as cl
import pytest

import allocator_core as ac
from allocator_core.backends.opencl import kernel as launching
from allocator_core.backends.opencl import source_text, tuning
from support import KERNELS, kernel, read, write

GROUP_SIZE = "kernel void size(global uint *out) { out[get_global_id(0)] = get_local_size(0); }"


@pytest.fixture
def file(tmp_path):
    return tmp_path / "tuning.json"


@pytest.fixture
def launches(monkeypatch):
    """The local size of each launch on the user's own data."""
    groups, real = [], launching._enqueue_kernel
    monkeypatch.setattr(launching, "_enqueue_kernel", lambda *a: groups.append(a[3]) or real(*a))
    return groups


@pytest.fixture
def trials(monkeypatch):
    """Stands in for the clock: the largest local size wins. Lists what each tuning tried."""
    tried = []

    def time_trials(queues, kernel, items, arguments, groups):
        tried.append(groups)
        return {group: 1 / np.prod(group or 1) for group in groups}

    monkeypatch.setattr(tuning, "_time_trials", time_trials)
    return tried


def add_one(backend, count=64, **options):
    region = backend.allocate(4 * count)
    write(region, 1)
    kernel(backend, "add")(count, region, region, 1, **options)
    assert set(read(region)) == {2}


def edit(file, **changes):
    document = json.loads(file.read_text())
    document["entries"][0].update(changes)
    file.write_text(json.dumps(document))


@pytest.mark.parametrize("setup", ["opencl", "opencl-memfd-discrete"])
def test_an_in_place_kernel_runs_once_on_the_users_data(open_backend, setup, file):
    backend = open_backend(setup, tuning="rapid", tuning_file=file)
    add_one(backend)
    (entry,) = json.loads(file.read_text())["entries"]
    assert (entry["kernel"], entry["global_size"], entry["level"]) == ("add", [64], "rapid")
    assert entry["device"] == backend.device.name
    assert backend.device.driver_version in entry["driver"]


def test_every_trial_starts_from_the_users_data(open_backend):
    # On its own output, this would index far out of bounds.
    source = """kernel void hop(global ulong *at) {
        size_t index = get_global_id(0);
        at[at[index]] = 1UL << 40;
    }"""
    backend = open_backend("opencl", tuning="rapid")
    tensor = backend.tensor(32, np.uint64)
    tensor.copy_from(np.arange(32, dtype=np.uint64))
    backend.kernel(source, "hop")(32, tensor)
    assert set(tensor.numpy()) == {1 << 40}


def test_stored_values_are_used_with_no_trial(open_backend, file, trials, launches):
    tuned = open_backend("opencl", tuning="rapid", tuning_file=file)
    add_one(tuned)
    add_one(tuned)
    before = file.read_bytes()
    for level in ("none", "rapid"):
        add_one(open_backend("opencl", tuning=level, tuning_file=str(file)))
    add_one(open_backend("opencl", tuning_file=file), count=128)
    assert launches == [(64,)] * 4 + [None]
    assert len(trials) == 1
    assert file.read_bytes() == before


def test_a_higher_level_tunes_again_and_tries_more(open_backend, file, trials):
    for level in ("rapid", "normal", "exhaustive", "rapid"):
        add_one(open_backend("opencl", tuning=level, tuning_file=file), count=192)
    rapid, normal, exhaustive = map(set, trials)
    assert rapid < normal < exhaustive
    assert exhaustive == {None} | {(n,) for n in range(1, 193) if 192 % n == 0}


@pytest.mark.parametrize("items", [(1,), (8191,), (1920, 1080), (6, 10, 1 << 20)])
@pytest.mark.parametrize("level", ["rapid", "normal", "exhaustive"])
def test_candidates_divide_the_launch_and_fit_the_device(level, items):
    with ac.ContextControl() as control:
        add = cl.Kernel(control.program(KERNELS["opencl"]["add"]), "add")
        groups = np.array(tuning.candidates(level, items, add, control.device))
    assert not (items % groups).any()
    assert groups.prod(axis=1).max() <= control.device.max_work_group_size


def test_the_callers_local_size_wins(open_backend, trials, launches):
    backend = open_backend("opencl", tuning="rapid")
    add_one(backend, local_size=4)
    assert trials == []
    add_one(backend)
    add_one(backend, local_size=4)
    assert launches == [(4,), (64,), (4,)]


@pytest.mark.parametrize(
    "change",
    [{"device": "another"}, {"driver": "older"}, {"source": "0"}, {"local_size": [1 << 16]}],
)
def test_a_value_for_something_else_is_not_used(open_backend, file, trials, launches, change):
    add_one(open_backend("opencl", tuning="rapid", tuning_file=file), count=1 << 16)
    edit(file, **change)
    add_one(open_backend("opencl", tuning_file=file), count=1 << 16)
    assert [group is None for group in launches] == [False, True]


def test_a_kernel_that_sees_its_group_keeps_its_result(open_backend, trials):
    results = []
    for level in ("none", "exhaustive"):
        backend = open_backend("opencl", tuning=level)
        region = backend.allocate(4 * 4096)
        backend.kernel(GROUP_SIZE, "size")(4096, region)
        results.append(read(region).tolist())
    assert results[0] == results[1]
    assert trials == []


@pytest.mark.parametrize(
    "text",
    [
        "get_local_id(0)",
        "get_group_id(0)",
        "get_num_groups(0)",
        "get_enqueued_local_size(0)",
        "__local float tile[16];",
        "local int *shared",
        "barrier(0);",
        "get_sub_group_size()",
        "__attribute__((reqd_work_group_size(8, 1, 1)))",
        "atomic_inc(counter)",
        'printf("once")',
        '#include "other.h"',
        "#define ID(kind) get_##kind##_id(0)",
        "get_lo\\\r\ncal_id(0)",
        'asm("mov.u32 %0, %tid.x;" : "=r"(x));',
        'f("//"); get_local_id(0)',
        "__builtin_amdgcn_workitem_id_x()",
    ],
)
def test_what_could_tell_group_sizes_apart_is_not_tuned(text):
    assert not source_text.is_tunable(f"{KERNELS['opencl']['add']}\n{text}")


def test_comments_and_names_do_not_keep_a_kernel_from_tuning():
    source = "// no barrier\n__kernel void f(__global int *local_sum) { /* get_local_id\n */ }"
    assert source_text.is_tunable(source)


def test_a_launch_runs_untuned_if_its_trial_has_no_room(open_backend, monkeypatch, file):
    def refuse(*_):
        raise cl.MemoryError("no room")

    monkeypatch.setattr(tuning, "_time_trials", refuse)
    with pytest.warns(RuntimeWarning, match="untuned.*no room"):
        add_one(open_backend("opencl", tuning="rapid", tuning_file=file))
    assert not file.exists()


def test_a_damaged_file_is_reported_and_kept(open_backend, file, trials):
    backend = open_backend("opencl", tuning="rapid", tuning_file=file)
    file.write_text("{ half")
    with pytest.warns(RuntimeWarning, match="not saved.*line 1"):
        add_one(backend)
    with pytest.raises(ac.AllocatorError, match=r"tuning\.json.*line 1"):
        open_backend("opencl", tuning="rapid", tuning_file=file)
    assert file.read_text() == "{ half"


def test_a_missing_file_of_stored_values_is_reported(open_backend, file):
    with pytest.warns(RuntimeWarning, match="doesn't exist"):
        add_one(open_backend("opencl", tuning_file=file))
    assert not list(file.parent.iterdir())


def test_a_global_variable_sees_one_run(open_backend):
    source = "global uint runs; kernel void count(global uint *out) { *out = ++runs; }"
    backend = open_backend("opencl", tuning="rapid")
    try:
        count = backend.kernel(source, "count")
    except ac.KernelError:  # This driver has no such variables, so only the text can be judged.
        assert not source_text.is_tunable(source)
        return
    region = backend.allocate(4)
    count(1, region)
    assert read(region).tolist() == [1]


@pytest.mark.parametrize(
    ("declarations", "tunable"),
    [
        ("global uint runs;", False),
        ("int runs = 0;", False),
        ("struct { int runs; } state;", False),
        ("uint runs __attribute__((aligned(8)));", False),
        ("const global int *cursor = 0;", False),
        ("int next(void) { static global int runs; return ++runs; }", False),
        ("#define COUNTER global uint runs;\nCOUNTER;", False),
        ("#define N 4\nconstant int taps[N] = {1, 2, 2 * 1, 1};", True),
        ("typedef struct { int a; } pair; struct other { int b; }; enum { ONE };", True),
        ("static inline int twice(int x) { int y = x; return 2 * y; } int later(int);", True),
    ],
)
def test_a_program_with_variables_of_its_own_is_not_tuned(declarations, tunable):
    source = f"{declarations} kernel void k(global uint *out) {{ *out = 1; }}"
    assert source_text.is_tunable(source) == tunable
