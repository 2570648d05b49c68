import contextlib
import gc
import os
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import allocator_core as ac
from installing import without_drivers
from support import KERNELS, MIB, eventually, kernel, read, run_python, write


def work(backend, value=1):
    region = backend.allocate(4096)
    write(region, value)
    kernel(backend, "add")(1024, region, region, 1)
    assert set(read(region)) == {value + 1}


def overwrite(gl, place, value):
    gl.glBindBuffer(gl.GL_COPY_WRITE_BUFFER, place.name)
    data = np.full(place.size // 4, value, "u4").tobytes()
    gl.glBufferSubData(gl.GL_COPY_WRITE_BUFFER, place.offset, place.size, data)
    assert not gl.glGetError()


def test_threads_share_a_backend_and_a_kernel(gles):
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda value: work(gles, value), range(200)))


def test_no_context_is_left_current(gles, egl):
    work(gles)
    assert not egl.eglGetCurrentContext()


@contextlib.contextmanager
def callers_context(egl, display, api="EGL_OPENGL_ES_API"):
    from allocator_core.backends.gles.api import integers

    config, count = np.zeros(1, np.uintp), integers(0)
    both = egl.EGL_OPENGL_BIT | egl.EGL_OPENGL_ES3_BIT_KHR
    wanted = egl.EGL_SURFACE_TYPE, egl.EGL_PBUFFER_BIT, egl.EGL_RENDERABLE_TYPE, both
    egl.eglChooseConfig(display, integers(*wanted, egl.EGL_NONE), config.ctypes, 1, count)
    size = integers(egl.EGL_WIDTH, 4, egl.EGL_HEIGHT, 4, egl.EGL_NONE)
    surface = egl.eglCreatePbufferSurface(display, config.item(), size)
    egl.eglBindAPI(getattr(egl, api))
    version = integers(egl.EGL_CONTEXT_MAJOR_VERSION_KHR, 3, egl.EGL_NONE)
    context = egl.eglCreateContext(display, config.item(), None, version)
    assert egl.eglMakeCurrent(display, surface, surface, context)
    try:
        yield context, surface
    finally:
        egl.eglReleaseThread()


@pytest.mark.parametrize("api", ["EGL_OPENGL_API", "EGL_OPENGL_ES_API"])
def test_the_callers_context_surface_and_api_come_back(gles, egl, api):
    with callers_context(egl, gles._context.display, api) as own:
        with ac.open_backend("gles") as another, gles.make_current():
            work(another)
        work(gles)
        assert egl.eglQueryAPI() == getattr(egl, api)
        assert (egl.eglGetCurrentContext(), egl.eglGetCurrentSurface(egl.EGL_DRAW)) == own


def test_a_name_is_refused_where_it_would_mean_another_buffer(gles, egl):
    with callers_context(egl, gles._context.display):
        place = gles.allocate(64).gl_buffer
        with pytest.raises(ac.AllocatorError, match=r"make_current.*share_context"):
            _ = place.name
        with gles.make_current():
            assert place.name


@pytest.mark.parametrize("allocator", [None, "aligned_malloc"])
def test_a_shared_context_uses_the_buffers_directly(open_backend, egl, gl, allocator):
    with callers_context(egl, open_backend("gles")._context.display) as (context, _):
        backend = open_backend("gles", allocator, share_context=True)
        region, add = backend.allocate(8192), kernel(backend, "add")
        write(region, 1)
        place = region.subregion(4096, 4096).gl_buffer
        add(2048, region, region, 1)
        overwrite(gl, place, 10)
        add(2048, region, region, 1)
        assert read(region).tolist() == [3] * 1024 + [11] * 1024
        overwrite(gl, place, 20)
        assert read(region)[-1] == 20
        assert egl.eglGetCurrentContext() == context


@pytest.mark.parametrize("name_first", [True, False])
def test_a_shared_context_never_finds_its_buffer_mapped(
    open_backend, egl, busy_device, intercept, name_first
):
    with callers_context(egl, open_backend("gles")._context.display):
        backend, maps = open_backend("gles", "aligned_malloc", share_context=True), []
        region = backend.allocate(8192)
        place = region.gl_buffer if name_first else None
        intercept("glMapBufferRange", lambda real, *call: maps.append(call) or real(*call))
        kernel(backend, "fill")(16, region, 1)
        with contextlib.nullcontext() if name_first else busy_device():
            mapping = region.subregion(0, 64).map("r", blocking=False)
        place = place or region.subregion(4096, 4096).gl_buffer
        made_before_the_name_is_used = len(maps)
        assert mapping.array[0] == 1
        assert len(maps) == made_before_the_name_is_used > 0


def test_a_closed_backend_leaves_nothing_in_a_shared_context(open_backend, egl, gl):
    with callers_context(egl, open_backend("gles")._context.display):
        with ac.open_backend("gles", share_context=True) as backend:
            work(backend)
            assert any(map(gl.glIsProgram, range(1, 20)))
        assert not any(gl.glIsProgram(name) or gl.glIsBuffer(name) for name in range(1, 20))


def test_a_context_that_cannot_come_back_does_not_leave_ours_current(gles, egl):
    display = gles._context.display
    with callers_context(egl, display) as (context, _):
        egl.eglDestroyContext(display, context)  # It lasts until it is no longer current.
        work(gles)
        assert not egl.eglGetCurrentContext()


def test_sharing_needs_a_current_context():
    with pytest.raises(ac.BackendUnavailableError, match="current on this thread"):
        ac.open_backend("gles", share_context=True)


def test_the_callers_glx_context_comes_back(monkeypatch):
    if not shutil.which("Xvfb"):
        pytest.skip("needs Xvfb")
    command = ["Xvfb", "-displayfd", "1", "-nolisten", "tcp"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as server:
        try:
            monkeypatch.setenv("DISPLAY", f":{int(server.stdout.readline())}")
            run_python("""
                import moderngl, pytest
                own = moderngl.create_standalone_context(libgl="libGL.so.1", libx11="libX11.so.6")
                buffer = own.buffer(b"mine")
                backend = ac.open_backend("gles")
                region = backend.allocate(64)
                kernel(backend, "fill")(16, region, 3)
                assert set(read(region)) == {3}
                assert buffer.read() == b"mine"
                with pytest.raises(ac.AllocatorError, match="make_current"):
                    region.gl_buffer.name
            """)
        finally:
            server.terminate()


def test_closing_one_backend_leaves_another_working(gles):
    with ac.open_backend("gles") as other:
        work(other)
        work(gles)
    work(gles)


def test_the_callers_commands_keep_their_order_with_ours(gles, gl):
    region, add = gles.allocate(8192), kernel(gles, "add")
    write(region, 1)
    place = region.subregion(4096, 4096).gl_buffer
    assert (place.offset - region.gl_buffer.offset, place.size) == (4096, 4096)
    add(2048, region, region, 1)
    with gles.make_current():
        overwrite(gl, place, 10)
        gl.glEnable(0)  # Their error is not ours.
        add(2048, region, region, 1)
    assert read(region).tolist() == [3] * 1024 + [11] * 1024
    with gles.make_current():
        overwrite(gl, place, 20)
        gl.glEnable(0)
    assert read(region)[-1] == 20
    work(gles)


@pytest.mark.parametrize("gles", ["gles-aligned_malloc"], indirect=True)
def test_the_callers_commands_do_not_overtake_a_download(gles, gl, busy_device):
    region = gles.allocate(64)
    place = region.gl_buffer
    with busy_device():
        kernel(gles, "fill")(16, region, 1)
        mapping = region.map("r", blocking=False)
    with gles.make_current():
        overwrite(gl, place, 2)
    assert set(mapping.array.view("u4")) == {1}


def test_launches_and_waits_work_while_the_context_is_lent(gles):
    region, add = gles.allocate(64), kernel(gles, "add")
    write(region, 0)
    with gles.make_current():
        add(16, region, region, 1)
        with gles.make_current():
            assert set(read(region)) == {1}
        add(16, region, region, 1)
    assert set(read(region)) == {2}


def test_another_thread_can_wait_and_trim_between_calls(gles):
    region, add = gles.allocate(64), kernel(gles, "add")
    write(region, 0)
    with ThreadPoolExecutor(1) as other:
        for _ in range(5):
            add(16, region, region, 1)
            add(16, region, gles.allocate(4 * MIB), 1)
            other.submit(lambda: (gles.finish(), gles.trim())).result(10)
            assert gles.stats().reserved_bytes < 4 * MIB
    assert set(read(region)) == {5}


@pytest.mark.parametrize("allocator", [None, "aligned_malloc"])
def test_unused_buffers_go_back_with_no_call(open_backend, gl, allocator):
    backend = open_backend("gles", allocator, cache_seconds=0.05)
    region = backend.allocate(4 * MIB)
    kernel(backend, "fill")(16, region, 1)
    name = region.gl_buffer.name
    region.map("r", blocking=False)
    region.free()
    eventually(lambda: not backend._context.buffers)
    assert not backend._context.run(gl.glIsBuffer, name)
    work(backend)


def test_a_gl_buffer_keeps_its_memory_past_free(gles, gl):
    region = gles.allocate(4096)
    place = region.gl_buffer
    region.free()
    successor = gles.allocate(4096)
    kernel(gles, "fill")(1024, successor, 1)
    with gles.make_current():
        overwrite(gl, place, 2)
    assert set(read(successor)) == {1}
    del place
    assert gles.stats().live_bytes == 4096


def test_other_backends_have_no_gl_buffer(open_backend):
    with pytest.raises(ac.AllocatorError, match="no OpenGL buffer"):
        _ = open_backend("host").allocate(4).gl_buffer


def test_the_context_lasts_as_long_as_the_last_array(gles):
    array = gles.allocate(4096).map().array
    array[:] = 9
    with gles.make_current():
        gles.close()
    assert (array == 9).all()
    assert gles._context.handle
    with pytest.raises(ac.BackendUnavailableError, match="closed"):
        gles.make_current()
    del array
    eventually(lambda: gles._context.handle is None)


def test_dropping_things_calls_no_driver(gles, egl, gl, monkeypatch):
    region, fill = gles.allocate(4096), gles.kernel(KERNELS["gles"]["fill"], "fill")
    fill(1024, region, 1)
    things = [region, region.gl_buffer, region.map(), fill]
    program = fill._shader._program.name
    del region, fill
    with monkeypatch.context() as patch:
        patch.setattr(egl, "eglMakeCurrent", None)
        gles._shader.cache_clear()
        things.clear()
        gc.collect()
    with gles.make_current():
        assert gl.glIsProgram(program)
    work(gles)
    assert not gles._context.run(gl.glIsProgram, program)


@pytest.mark.guest
def test_no_finaliser_runs_while_the_context_is_current(gles, egl):
    seen = []

    class Garbage:
        def __del__(self):
            seen.append(egl.eglGetCurrentContext())

    def litter():
        for _ in range(3 * gc.get_threshold()[0]):
            garbage = Garbage()
            garbage.cycle = garbage

    gles._context.run(litter)
    gc.collect()
    assert set(seen) == {None}
    assert gc.isenabled()


def test_a_source_is_built_once(gles):
    first, second = (gles.kernel(KERNELS["gles"]["fill"], "fill") for _ in range(2))
    assert first._shader is second._shader


def test_exit_with_work_queued_and_an_array_alive():
    run_python("""
        backend = ac.open_backend("gles")
        array = backend.allocate(MIB).map().array
        place = ac.open_backend("gles", "memfd").allocate(MIB).gl_buffer
        region = backend.allocate(MIB)
        for value in range(5):
            kernel(backend, "fill")(MIB // 4, region, value)
    """)


def test_commands_still_run_in_an_exit_handler():
    output = run_python("""
        import atexit
        atexit.register(lambda: (add(16, region, region, 1), print(read(region)[0])))
        backend = ac.open_backend("gles")
        region, add = backend.allocate(64), kernel(backend, "add")
        kernel(backend, "fill")(16, region, 1)
    """)
    assert output.split() == ["2"]


@pytest.mark.parametrize("allocator", [None, "aligned_malloc"])
def test_random_interrupts_leave_no_object_and_no_context(allocator):
    run_python(f"""
        import random, sys, timeit
        from allocator_core.backends.gles.api import egl, gl
        from allocator_core.backends.gles.commands import Command
        sys.unraisablehook = lambda failure: None
        backend = ac.open_backend("gles", {allocator!r})
        context, add, armed = backend._context, kernel(backend, "add"), []
        def work():
            region = backend.allocate(5000)
            write(region, 1)
            add(4, region, region, 1)
            assert read(region.subregion(0, 16))[0] == 2
            with backend.make_current():
                add(4, region, region, 1)
            region.free()
            backend.trim()
        def handler(*_):
            if armed:
                raise armed.pop()
        def objects():
            gc.collect()
            backend.finish()
            backend.trim()
            buffers = context.run(lambda: sum(map(gl.glIsBuffer, range(1, 20_000))))
            return buffers, backend.stats().reserved_bytes
        signal.signal(signal.SIGALRM, handler)
        lap, before, chance = min(timeit.repeat(work, number=1)), objects(), random.Random(0)
        for _ in range(1000):
            try:
                armed.append(KeyboardInterrupt)
                signal.setitimer(signal.ITIMER_REAL, chance.uniform(1e-6, lap))
                while armed:
                    work()
            except KeyboardInterrupt:
                pass
            assert not egl.eglGetCurrentContext()
        work()
        assert objects() == before, (objects(), before)
        # Each holds a fence. The timeline remembers its newest, and one to bound the backlog.
        commands = [each for each in gc.get_objects() if issubclass(type(each), Command)]
        assert len(commands) < 10, commands
    """)


def test_a_forked_child_is_told_to_spawn_and_harms_nothing():
    run_python("""
        import pytest
        backend = ac.open_backend("gles")
        fill, region = kernel(backend, "fill"), backend.allocate(64)
        fill(16, region, 1)
        with region.map("r") as array:
            block = backend.make_current()
        if not os.fork():
            for call in (region.map, backend.make_current, lambda: fill(16, region, 2),
                         block.__enter__, lambda: ac.open_backend("gles")):
                with pytest.raises(ac.BackendUnavailableError, match="spawn"):
                    call()
            array.sum()
            raise SystemExit(7)
        assert os.waitstatus_to_exitcode(os.wait()[1]) == 7
        kernel(backend, "add")(16, region, region, 1)
        assert set(read(region)) == {2}
    """)


@pytest.mark.guest
def test_a_forked_child_flushes_its_output_and_runs_no_inherited_exit_handler():
    output = run_python("""
        import ctypes
        libc = ctypes.CDLL(None)
        libc.strdup.restype = ctypes.c_void_p
        libc["__cxa_atexit"](libc.puts, ctypes.c_void_p(libc.strdup(b"handler")), None)
        backend = ac.open_backend("gles")
        with backend.make_current():
            child = os.fork()
        if child:
            os.wait()
        else:
            print("python")
            libc.puts(b"c")
    """)
    assert sorted(output.split()) == ["c", "handler", "python"]


def test_an_array_that_outlives_every_module_ends_quietly():
    run_python("""
        backend = ac.open_backend("gles", "aligned_malloc")
        with backend.allocate(MIB).map() as array:
            pass
        cycle = lambda: array
    """)


def test_auto_takes_gles_where_there_is_no_opencl(tmp_path, monkeypatch):
    for name, value in without_drivers(tmp_path).items():
        if "EGL" not in name:
            monkeypatch.setenv(name, os.fspath(value))
    run_python("""
        assert ac.open_backend().name == "gles"
        assert ac.open_backend("auto", "memfd", require_zero_copy=True).name == "host"
    """)


@pytest.mark.parametrize(
    ("removal", "advice"),
    [
        ("import sys; sys.modules['OpenGL'] = None", "pip install PyOpenGL"),
        ("from OpenGL import platform; platform.PLATFORM.EGL = None", "apt install libegl1"),
        ("os.environ['__EGL_VENDOR_LIBRARY_FILENAMES'] = os.devnull", "apt install libegl1"),
    ],
)
def test_what_is_missing_is_named(removal, advice):
    assert advice in run_python(f"""
        {removal}
        try:
            ac.open_backend("gles")
        except ac.BackendUnavailableError as error:
            print(error)
    """)


@pytest.mark.guest
def test_a_call_beside_another_backends_leaves_the_collector_on(gles, monkeypatch):
    def as_the_other_call_ends():
        gc.enable()
        return False

    with monkeypatch.context() as patch:
        patch.setattr(gc, "isenabled", as_the_other_call_ends)
        gles._context.run(int)
    is_on = gc.isenabled()
    gc.enable()
    assert is_on
