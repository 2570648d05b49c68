import os

import numpy as np
import pyopencl as cl
import pytest

import allocator_core as ac
from support import KERNELS, held, kernel, read, run_python, soon, write

FILL = KERNELS["opencl"]["fill"]


def test_two_controls_share_nothing():
    with ac.ContextControl() as first, ac.ContextControl(first.device) as second:
        assert first.context != second.context
        assert first.program(FILL) is not second.program(FILL)


def test_unloading_waits_for_the_queue():
    control = ac.ContextControl()
    with held(control.queue) as let_go:
        marker = cl.enqueue_marker(control.queue)
        soon(let_go)
        control.unload()
        assert marker.command_execution_status == cl.command_execution_status.COMPLETE


def test_an_unloaded_control_says_so_and_loads_again():
    control = ac.ContextControl()
    first = control.context
    control.load()
    assert control.context == first
    control.unload()
    control.unload()
    control.clear_cache()
    assert not control.loaded
    with pytest.raises(ac.BackendUnavailableError, match=r"load\(\)"):
        control.program(FILL)
    control.load()
    assert control.loaded
    assert control.context != first


def test_a_backend_on_its_queue_outlives_the_unloading(open_backend):
    with ac.ContextControl() as control:
        backend = open_backend("opencl", queue=control.queue)
        assert backend.context == control.context
    region = backend.allocate(64)
    kernel(backend, "fill")(16, region, 3)
    assert set(read(region)) == {3}


def test_a_program_is_built_once_until_the_cache_is_cleared():
    with ac.ContextControl() as control:
        program = control.program(FILL)
        assert control.program(FILL) is program
        control.clear_cache()
        assert control.program(FILL) is not program


def test_clearing_the_cache_keeps_regions_and_kernels(opencl):
    region, add = opencl.allocate(64), kernel(opencl, "add")
    write(region, 1)
    opencl.clear_cache()
    add(16, region, region, 1)
    kernel(opencl, "add")(16, region, region, 1)
    assert set(read(region)) == {3}


def test_a_failed_build_gives_the_log():
    with ac.ContextControl() as control, pytest.raises(ac.KernelError, match="no_such_name"):
        control.program("kernel void broken() { no_such_name = 1; }")


def test_a_source_in_the_wrong_encoding_builds_or_says_why():
    with ac.ContextControl() as control:
        assert control.program(f"// Gr\udcf6\udcdfe\n{FILL}").kernel_names == "fill"
        with pytest.raises(ac.KernelError, match="NUL"):
            control.program(FILL.encode("utf-16-le").decode())


def test_exit_waits_for_a_loaded_controls_queue():
    output = run_python("""
        import pyopencl as cl
        from allocator_core.system.lifecycle import at_exit
        at_exit(lambda: print(marker.command_execution_status))
        control = ac.ContextControl()
        gate = cl.UserEvent(control.context)
        marker = cl.enqueue_marker(control.queue, wait_for=[gate])
        opener = threading.Timer(0.2, gate.set_status, [0])
        opener.daemon = True
        opener.start()
    """)
    assert output.strip() == "0"


def test_dropping_or_leaving_a_busy_control_is_quiet():
    run_python("""
        import pyopencl as cl
        dropped, kept = ac.ContextControl(), ac.ContextControl()
        cl.enqueue_marker(dropped.queue), cl.enqueue_marker(kept.queue)
        del dropped
        gc.collect()
    """)


def test_a_second_run_compiles_nothing_and_still_knows_the_types(tmp_path, monkeypatch):
    monkeypatch.setenv("POCL_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("CUDA_CACHE_PATH", str(tmp_path))
    program = """
        with ac.open_backend("opencl") as backend:
            out = backend.tensor(1, "f4")
            source = "kernel void put(global float *out, float value) { *out = value; }"
            backend.kernel(source, "put")(1, out, 2)
            assert out.numpy()[0] == 2
            print(backend.device.platform.name)
    """

    def compiled():
        files = (path for path in tmp_path.rglob("*") if path.is_file())
        bookkeeping = ("index", "last_accessed", "temp")
        return {p: os.stat(p).st_mtime_ns for p in files if not p.name.startswith(bookkeeping)}

    if run_python(program).strip() not in ("Portable Computing Language", "NVIDIA CUDA"):
        pytest.skip("where this driver keeps its cache is unknown")
    first = compiled()
    run_python(program)
    assert first
    assert compiled() == first


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"tuning": "fast"}, ValueError, "'rapid'"),
        ({"tuning_file": 3}, TypeError, "path"),
        ({"queue": "main"}, TypeError, "CommandQueue"),
        ({"protected_mode": True, "profiling": True}, ValueError, "protected"),
        ({"protected_mode": True, "tuning": "rapid"}, ValueError, "protected"),
    ],
)
def test_wrong_options_are_named(options, error, message):
    with pytest.raises(error, match=message):
        ac.open_backend("opencl", **options)


def test_profiling_and_a_given_queue_must_agree():
    with pytest.raises(ValueError, match="PROFILING_ENABLE"):
        ac.open_backend("opencl", queue=ac.ContextControl().queue, profiling=True)
    with pytest.raises(ValueError, match="profiling on"):
        ac.open_backend(
            "opencl", queue=ac.ContextControl(profiling=True).queue, protected_mode=True
        )


def test_the_profile_times_each_command_once(open_backend):
    backend = open_backend("opencl-cl_mem", profiling=True)
    tensor = backend.tensor(1 << 18, np.uint32)
    write(tensor.region, 1)
    kernel(backend, "add")(1 << 18, tensor, tensor, 1)
    pending = tensor.map("r", blocking=False)
    upload, add, download = backend.profile()
    assert [each[:3] for each in (upload, add, download)] == [
        ("upload", "", 1 << 20),
        ("kernel", "add", 0),
        ("download", "", 1 << 20),
    ]
    assert all(0 < each.seconds < 30 for each in (upload, add, download))
    assert upload.start <= add.start <= download.start
    assert backend.profile() == []
    assert pending.array[0] == 2


def test_the_profile_shows_the_copies_of_a_misaligned_argument(open_backend):
    backend = open_backend("opencl", profiling=True)
    kernel(backend, "fill")(4, backend.allocate(64).subregion(4, 16), 1)
    assert [each.kind for each in backend.profile()] == ["copy", "kernel", "copy"]


def test_the_profile_needs_its_option(open_backend):
    with pytest.raises(ac.AllocatorError, match="profiling=True"):
        open_backend("opencl").profile()
