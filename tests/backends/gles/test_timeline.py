import pytest

import allocator_core as ac
from support import MIB, interrupt, kernel, read, soon, write


def count_calls(intercept, name):
    made = []
    intercept(name, lambda real, *arguments: made.append(arguments) or real(*arguments))
    return made


def test_many_launches_all_run_in_order(gles):
    region, add = gles.allocate(64), kernel(gles, "add")
    write(region, 0)
    for value in range(3000):
        add(16, region, region, value)
    assert set(read(region)) == {sum(range(3000))}


def test_a_launch_reaches_the_device_with_no_further_call(gles, intercept):
    region, fill = gles.allocate(64), kernel(gles, "fill")
    flushes = count_calls(intercept, "glFlush")
    fill(16, region, 1)
    assert flushes


def test_fences_are_destroyed(gles, intercept):
    region, fill = gles.allocate(64), kernel(gles, "fill")
    made = count_calls(intercept, "eglCreateSyncKHR")
    destroyed = count_calls(intercept, "eglDestroySyncKHR")
    for value in range(50):
        fill(16, region, value)
    gles.finish()
    gles.finish()  # A dropped command's fence goes at the next call.
    assert len(destroyed) >= len(made) - 2 >= 48


def test_a_round_trip_takes_the_context_twice(open_backend, intercept):
    backend = open_backend("gles")
    region, add = backend.allocate(64), kernel(backend, "add")
    switches = count_calls(intercept, "eglMakeCurrent")
    write(region, 1)
    add(16, region, region, 1)
    assert set(read(region)) == {2}
    assert 1 <= len([call for call in switches if call[-1]]) <= 2


def test_a_frame_is_read_while_the_next_one_runs(gles, busy_device):
    first, second, fill = gles.allocate(8 * MIB), gles.allocate(8 * MIB), kernel(gles, "fill")
    fill(2 * MIB, first, 1)
    with busy_device():
        fill(16, second, 2)
        assert (read(first) == 1).all()
    assert read(second)[0] == 2


def test_growing_and_building_do_not_wait_for_the_device(gles, busy_device):
    region = gles.allocate(64)
    with busy_device():
        kernel(gles, "fill")(16, region, 1)
        slabs = gles.stats().upstream_allocations
        gles.allocate(8 * MIB)
        assert gles.stats().upstream_allocations > slabs
        kernel(gles, "add")(16, region, region, 1)
    assert set(read(region)) == {2}


@pytest.mark.parametrize("size", [64, 8 * MIB])
def test_no_buffer_is_mapped_while_the_driver_would_block(
    open_backend, busy_device, intercept, size
):
    backend = open_backend("gles", "aligned_malloc")
    region, fill = backend.allocate(2 * size), kernel(backend, "fill")
    fill(size // 4, region.subregion(0, size), 1)
    backend.finish()
    maps = count_calls(intercept, "glMapBufferRange")
    with busy_device():
        fill(16, region.subregion(size, size), 2)
        mapping = region.subregion(0, size).map("r", blocking=False)
        backend.stats()
        assert not maps
    assert (mapping.array.view("u4") == 1).all()


def test_a_context_that_cannot_be_made_current_fails_the_launch(gles, intercept):
    region, fill, refusing = gles.allocate(64), kernel(gles, "fill"), True
    intercept("eglMakeCurrent", lambda real, *call: not refusing and real(*call))
    fill(16, region, 1)
    refusing = False
    with pytest.raises(ac.KernelError, match="can't be made current"):
        read(region)


def test_a_driver_that_makes_no_fence_is_waited_for(gles, intercept):
    region = gles.allocate(64)
    intercept("eglCreateSyncKHR", lambda *_: None)
    finished = count_calls(intercept, "glFinish")
    kernel(gles, "fill")(16, region, 3)
    assert set(read(region)) == {3}
    assert finished


@pytest.mark.parametrize("full_queue", [False, True])
def test_a_signal_ends_a_wait_for_the_device(gles, busy_device, full_queue):
    region, fill = gles.allocate(64), kernel(gles, "fill")

    def wait():
        for _ in range(1000 if full_queue else 1):
            fill(16, region, 1)
        soon(interrupt)
        while full_queue:
            fill(16, region, 1)
        gles.finish()

    with busy_device(), pytest.raises(KeyboardInterrupt):
        wait()
    kernel(gles, "add")(16, region, region, 1)
    assert set(read(region)) == {2}


def test_a_refused_binding_runs_nothing_and_is_raised_at_the_next_wait(gles, intercept):
    first, second, fill = gles.allocate(64), gles.allocate(64), kernel(gles, "fill")
    fill(16, first, 1)
    gles.finish()
    intercept("glBindBufferRange", lambda real, target, *others: real(0, *others))
    fill(16, second, 2)
    with pytest.raises(ac.KernelError, match=r"refused to launch a kernel.*0x500"):
        gles.finish()
    with pytest.raises(ac.KernelError, match="undefined"):
        read(second)
    assert set(read(first)) == {1}


@pytest.mark.parametrize(
    ("name", "action"),
    [("glBufferSubData", "write to"), ("glMapBufferRange", "read"), ("glUnmapBuffer", "read")],
)
def test_a_refused_transfer_gives_no_stale_data(open_backend, intercept, name, action):
    backend = open_backend("gles", "aligned_malloc")
    region = backend.allocate(64)
    write(region, 1)
    intercept(name, lambda real, target, *others: real(0, *others))
    kernel(backend, "add")(16, region, region, 1)
    for _ in range(2):
        with pytest.raises(ac.KernelError, match=f"refused to {action}"):
            read(region)


def test_a_refused_part_fails_the_whole_launch(gles, intercept):
    groups = 3
    region, fill, parts = gles.allocate(4096), kernel(gles, "fill"), []
    gles._context.most_groups[0] = 1

    def refuse_the_first(real, x, y, z):
        parts.append(x)
        real(x, y, z if len(parts) > 1 else 0xFFFFFFFF)

    intercept("glDispatchCompute", refuse_the_first)
    fill(groups, region, 1)
    with pytest.raises(ac.KernelError, match="refused to launch"):
        read(region)
    assert len(parts) == groups


def test_the_driver_is_asked_to_tell_of_resets(gles, gl):
    from allocator_core.backends.gles.api import integers

    if not gles._context.reset_status:
        pytest.skip("this driver can't tell")
    strategy = integers(0)
    gles._context.run(gl.glGetIntegerv, gl.GL_RESET_NOTIFICATION_STRATEGY_KHR, strategy)
    assert strategy[0] == gl.GL_LOSE_CONTEXT_ON_RESET_KHR


def test_a_reset_during_a_kernel_gives_no_stale_data(busy_device, gles, reset):
    fill, earlier, region = kernel(gles, "fill"), gles.allocate(64), gles.allocate(64)
    fill(16, earlier, 1)
    gles.finish()
    with busy_device():
        fill(16, region, 2)
        reset()
    for call in (region.map, region.map, earlier.map, gles.finish, lambda: fill(16, region, 3)):
        with pytest.raises(ac.KernelError, match="GPU was reset"):
            call()


@pytest.mark.parametrize("gles", ["gles-aligned_malloc"], indirect=True)
def test_a_reset_after_a_kernel_spoils_its_download(gles, reset):
    region = gles.allocate(64)
    kernel(gles, "fill")(16, region, 1)
    gles.finish()
    reset()
    with pytest.raises(ac.KernelError, match="GPU was reset"):
        read(region)


def test_finish_waits_for_the_callers_own_commands(gles, busy_device):
    with busy_device():
        with gles.make_current():
            pass
        soon(interrupt)
        with pytest.raises(KeyboardInterrupt):
            gles.finish()


def test_an_interrupted_map_leaves_no_download_for_the_next_owner(open_backend, busy_device):
    backend = open_backend("gles", "aligned_malloc")
    region, fill = backend.allocate(4096), kernel(backend, "fill")
    with busy_device():
        for offset in (0, 2048):
            fill(16, region.subregion(offset, 64), 1)
        soon(interrupt)
        with pytest.raises(KeyboardInterrupt):
            region.map("r")
        region.free()
    with backend.allocate(4096).map("discard") as array:
        array[:] = 7
        backend.finish()
        assert set(array) == {7}
