import os
import re
import shutil
import sys
import sysconfig
import textwrap
import zipfile

import pytest

from installing import COMMAND, ROOT, output_of, run
from support import shares_host_memory

OFFLINE = ("--no-deps", "--no-index", "--no-build-isolation")


def succeed(*command, **options):
    done = run(*command, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def pip(*arguments, **options):
    return succeed(sys.executable, "-m", "pip", *arguments, **options)


def test_third_party_plugin_installs_and_loads_by_name(tmp_path):
    # pip builds inside the folder that it is given.
    source = shutil.copytree(ROOT / "examples/third_party_plugin", tmp_path / "source")
    pip("install", *OFFLINE, "--target", tmp_path / "site", source)
    program = """
        import allocator_core as ac
        print(*(r.distribution for r in ac.list_plugins() if r.name == "pages"))
        with ac.open_backend("opencl", allocator="pages") as backend:
            tensor = backend.tensor((4,), "int32")
            backend.kernel("kernel void f(global int *x) { x[get_global_id(0)] = 7; }", "f")(
                (4,), tensor
            )
            with tensor.map("r") as values:
                print(values, backend.stats().copied_bytes if tensor.region.zero_copy else 0)
    """
    assert output_of(program, PYTHONPATH=tmp_path / "site") == "page-allocator\n[7 7 7 7] 0"


def test_no_page_or_message_sends_pip_to_an_index_for_this_package():
    texts = [ROOT / "README.md", *ROOT.glob("docs/*.md"), *ROOT.glob("examples/**/*.py")]
    texts += [*ROOT.glob("allocator_core/**/*.py"), *ROOT.glob("plugins/**/*.py")]
    advice = re.compile(r"pip install\W+allocator.core")
    assert [path for path in texts if advice.search(path.read_text())] == []


def test_pytest_may_find_any_of_our_packages_imported_already():
    for package in (ROOT / "allocator_core", *ROOT.glob("plugins/allocator_core_*")):
        assert "PYTEST_DONT_REWRITE" in (package / "__init__.py").read_text(), package


@pytest.mark.slow
def test_wheel_built_from_a_git_url_runs_the_demo_outside_the_checkout(tmp_path):
    # A repository of the working tree, so that uncommitted changes count.
    repository = tmp_path / "repository"
    succeed("git", "init", repository)
    git = ("git", "--git-dir", repository / ".git", "--work-tree", ROOT)
    succeed(*git, "add", "--all", cwd=ROOT)
    author = ("-c", "user.name=test", "-c", "user.email=test@example.invalid")
    succeed(*git, *author, "commit", "--no-gpg-sign", "--no-verify", "--message=Snapshot", cwd=ROOT)
    # `pip install git+...` makes this same wheel and installs it: one build covers both routes.
    pip("wheel", *OFFLINE, "-w", tmp_path, f"git+{repository.as_uri()}", CFLAGS="-O0")
    tools = f"{COMMAND.parent}:{os.environ['PATH']}"
    succeed("auditwheel", "repair", "-w", tmp_path / "dist", *tmp_path.glob("*.whl"), PATH=tools)
    (wheel,) = tmp_path.glob("dist/*manylinux*.whl")
    # A library bundled here would be a second copy of the user's driver or its loader.
    assert not [name for name in zipfile.ZipFile(wheel).namelist() if ".libs/" in name]

    venv = tmp_path / "venv"
    succeed(sys.executable, "-m", "venv", "--without-pip", venv)
    pip("--python", venv / "bin/python", "install", *OFFLINE, wheel)
    # This lends the dependencies, but not the editable install, which is itself a .pth file.
    (site,) = venv.glob("lib/*/site-packages")
    (site / "dependencies.pth").write_text(sysconfig.get_path("purelib"))

    where = "import allocator_core as a, allocator_core_memfd as b; print(a.__file__, b.__file__)"
    assert succeed(venv / "bin/python", "-c", where, cwd=venv).count(str(site)) == 2
    child = "import numpy; print(numpy._core.multiarray.get_handler_name(numpy.ones(9)))"
    test = f"""
        import subprocess, sys
        def test_it():
            assert b"allocator_core" in subprocess.check_output([sys.executable, "-c", {child!r}])
    """
    (venv / "test_it.py").write_text(textwrap.dedent(test))
    pytest_run = "--allocator", "aligned_malloc", "-m", "pytest", "-W", "error", "test_it.py"
    succeed(venv / "bin/allocator-core", "run", *pytest_run, cwd=venv)
    report = succeed(venv / "bin/allocator-core", "demo", cwd=venv)
    copies = "yes +0 B" if shares_host_memory() else "no "
    assert re.search(rf"on opencl.*aligned_malloc +correct +{copies}", report, re.S)


@pytest.mark.parametrize("step", ["import allocator_core", "runpy.run_path('setup.py')"])
def test_a_32_bit_python_is_refused(step):
    program = f"import runpy, sys; sys.maxsize = 2**31 - 1; {step}"
    done = run(sys.executable, "-c", program, cwd=ROOT)
    assert done.returncode
    assert "needs a 64-bit Python" in done.stderr
