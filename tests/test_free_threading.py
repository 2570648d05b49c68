"""What turns a free-threaded Python's GIL on, and first uses from many threads at once."""

import sys

import pytest

from installing import ROOT, output_of, run
from support import IS_FREE_THREADED

TESTS = ROOT / "tests"

free_threaded = pytest.mark.skipif(not IS_FREE_THREADED, reason="the GIL is always on")

HOST_WORK = """
import sys
import numpy as np
import allocator_core as ac
import allocator_core.testing.leaks, allocator_core.testing.pytest_plugin

ac.list_plugins()
for name in set(ac.__all__) - {"ContextControl", "pyopencl_allocator"}:
    getattr(ac, name)
for allocator in ("memfd", "aligned_malloc"):
    backend = ac.open_backend("host", allocator, debug=True)
    tracer, group = ac.Tracer(backend), backend.memory_group()
    group.manage("a", (4, 4), "u1")
    tensor = group.allocate()["a"]
    backend.kernel(lambda size, array: array.fill(1))(1, tensor[1:])
    tensor.import_memory(np.ones((4, 4), "u1"))
    np.from_dlpack(tensor)
with ac.use_for_numpy(backend):
    np.zeros(1 << 20)
tracer.snapshot()
"""
DEVICE_MODULES = (
    r"pyopencl|OpenGL|allocator_core\.(backends\.(opencl|gles|cuda)"
    r"|interop\.opencl_arrays)"
)


def test_the_host_path_loads_nothing_that_needs_the_gil(tmp_path):
    (tmp_path / "test_host.py").write_text(
        f"""{HOST_WORK}
import re, pytest, sysconfig

@pytest.mark.allocator_core_no_leaks
def test_it():
    assert [name for name in sys.modules if re.match({DEVICE_MODULES!r}, name)] == []
    assert not sysconfig.get_config_var("Py_GIL_DISABLED") or not sys._is_gil_enabled()
"""
    )
    command = sys.executable, "-c", "from allocator_core.cli import main; main()"
    done = run(*command, "run", "-m", "pytest", "test_host.py", cwd=tmp_path, PYTHON_GIL="")
    assert done.returncode == 0, done.stdout + done.stderr


@free_threaded
@pytest.mark.parametrize("name", ["opencl", "gles"])
def test_a_devices_backend_turns_the_gil_on_before_it_opens(name):
    source = f"""
        import sys
        import allocator_core as ac
        from support import kernel, read
        from together import together

        host, seen = ac.open_backend("host"), [sys._is_gil_enabled()]
        initialise = ac.Backend.__init__

        def watched(*arguments, **options):
            seen.append(sys._is_gil_enabled())
            initialise(*arguments, **options)

        ac.Backend.__init__ = watched

        def work(seed):
            backend = ac.open_backend({name!r}) if seed < 2 else host
            fill, region = kernel(backend, "fill"), backend.allocate(64)
            for step in range(50):
                fill(16, region, seed + step)
                assert (read(region) == seed + step).all()

        together(work)
        print(seen)
    """
    assert output_of(source, PYTHON_GIL="", PYTHONPATH=TESTS) == "[False, True, True]"


def test_threads_may_be_the_first_to_use_any_name():
    source = """
        import random
        from together import together

        def work(seed):
            import allocator_core as ac

            names = sorted(set(ac.__all__) - {"ContextControl", "pyopencl_allocator"})
            for name in random.Random(seed).sample(names, len(names)):
                getattr(ac, name)
            for _ in range(5):
                assert "memfd" in [record.name for record in ac.list_plugins() if not record.error]
                backend = ac.open_backend("host", ("memfd", "aligned_malloc")[seed % 2], debug=True)
            return backend.tensor(seed, "u1").nbytes

        print(together(work))
    """
    assert output_of(source, PYTHONPATH=TESTS) == str(list(range(8)))
