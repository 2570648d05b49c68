"""Runs pytest in an empty project, which finds the plugin by its entry point."""

import sys
import textwrap

import pytest

from installing import run


@pytest.fixture
def run_tests(tmp_path):
    def run_them(source, *options):
        (tmp_path / "test_theirs.py").write_text(textwrap.dedent(source))
        command = sys.executable, "-m", "pytest", "-rA", "--strict-markers", *options
        return run(*command, cwd=tmp_path).stdout

    return run_them


def test_an_unrelated_run_loads_next_to_nothing(run_tests):
    source = """
        import sys
        def test_modules():
            ours = {name.partition(".")[2] for name in sys.modules if "allocator_core" in name}
            always = {"", "contract", "errors", "system", "system.providers", "system.unwinder"}
            assert ours == always | {"testing", "testing.pytest_plugin"}
            assert not {"numpy", "pyopencl"} & set(sys.modules)
    """
    assert "1 passed" in run_tests(source, "--disable-plugin-autoload", "-p", "allocator_core")


def test_the_backend_fixture_covers_each_pair_that_works(run_tests):
    report = run_tests("""
        def test_it(allocator_core_backend, request):
            pair = f"{allocator_core_backend.name}-{allocator_core_backend.allocator_name}"
            assert request.node.callspec.id == pair
    """)
    for pair in ("host-aligned_malloc", "host-memfd", "opencl-memfd", "opencl-cl_mem"):
        assert f"PASSED test_theirs.py::test_it[{pair}]" in report
    assert "needs the opencl backend" in report
    assert "FAILED" not in report


def test_a_leak_fails_its_test_and_nothing_else_does(run_tests):
    report = run_tests("""\
        import numpy as np, pytest, allocator_core as ac
        pytestmark = pytest.mark.allocator_core_no_leaks
        backend, kept = ac.open_backend("host"), []
        def test_region():
            kept.append(backend.allocate(3072))
        def test_array():
            with ac.open_backend("host") as own, ac.use_for_numpy(own):
                kept.append(np.empty(640))
        @pytest.fixture
        def region():
            return backend.allocate(10)
        def test_tidy(region):
            cycle = [backend.allocate(10)]
            cycle.append(cycle)
            with ac.use_for_numpy(backend):
                np.ones(10)
            with ac.open_backend("host") as own:
                kept.append(own.allocate(10))
    """)
    assert "2 failed, 1 passed" in report
    assert "PASSED test_theirs.py::test_tidy" in report
    assert "test_theirs.py:5 in test_region: 3.0 KiB" in report
    assert "test_theirs.py:8 in test_array: 5.0 KiB" in report


def test_an_author_enrols_a_class_beside_the_tests(run_tests):
    report = run_tests(
        """
        import allocator_core as ac
        from allocator_core.testing import AllocatorConformance
        class Careless(ac.ICustomAllocator):
            def allocate(self, size, alignment): return 0
            def free(self, handle): pass
            def GetMemorySourceType(self): return ac.MemorySource.Malloc
        class TestMine(AllocatorConformance):
            allocator = Careless
    """,
        "-k",
        "alignment",
    )
    assert "alignment failed: allocate returned 0x0, a null" in report


def test_two_files_of_one_name_are_each_tested(run_tests, tmp_path):
    for folder, address in ("broken", "0"), ("sound", "super().allocate(size, alignment)"):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "plugin.py").write_text(
            "from allocator_core_aligned_malloc import AlignedMallocAllocator\n"
            "class Mine(AlignedMallocAllocator):\n"
            f"    def allocate(self, size, alignment): return {address}"
        )
    source = """
        from allocator_core.testing import AllocatorConformance
        class TestBroken(AllocatorConformance):
            allocator = "broken/plugin.py:Mine"
        class TestSound(AllocatorConformance):
            allocator = "sound/plugin.py:Mine"
    """
    report = run_tests(source, "-k", "overlap")
    assert "FAILED test_theirs.py::TestBroken" in report
    assert "PASSED test_theirs.py::TestSound" in report
