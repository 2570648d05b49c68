import shutil
import sys
import textwrap

import pytest

from allocator_core.cli.run import arguments
from installing import COMMAND, install_plugin, offering, run


@pytest.fixture
def program(tmp_path):
    def write(source):
        (tmp_path / "my program.py").write_text(textwrap.dedent(source))
        return tmp_path / "my program.py"

    return write


def test_threads_and_exit_handlers_use_the_named_allocator(program, tmp_path):
    install_plugin(tmp_path, "pages", offering("{'pages': Pages}"))
    script = program("""
        import atexit, threading, numpy as np, pages
        sizes, allocate = [], pages.Pages.allocate
        pages.Pages.allocate = lambda self, size, to: sizes.append(size) or allocate(self, size, to)
        np.ones(1 << 20, "u1")
        threading.Timer(0.1, np.ones, (2 << 20, "u1")).start()
        atexit.register(lambda: print([size >> 20 for size in sizes if size >> 20]))
        atexit.register(np.ones, 4 << 20, "u1")
    """)
    done = run(COMMAND, "run", "--allocator", "pages", script, PYTHONPATH=tmp_path)
    assert (done.stdout, done.stderr) == ("[1, 2, 4]\n", "")


SHOW_MAIN = """
import sys
print([(name, type(value).__name__) for name, value in globals().items()])
print(globals().get("__file__"), __package__)
print(sys.argv, sys.orig_argv[1:], sys.path, sys.modules["__main__"].__dict__ is globals())
"""
# Every array is over the limit, so a process on the allocator can't make one.
LIMITED = "--limit", "1MiB"
REFUSED = """
def refused(_=None):
    import numpy as np
    try:
        return not np.empty(8 << 20, "u1").size
    except MemoryError:
        return True
"""


def assert_as_under_python(*words, **options):
    ours, python = run(COMMAND, "run", *words, **options), run(sys.executable, *words, **options)
    assert (ours.returncode, ours.stdout) == (python.returncode, python.stdout)
    assert ours.stderr == python.stderr


@pytest.mark.parametrize(
    "source",
    [
        SHOW_MAIN + "import sibling; sys.exit(3)",
        "def f(): raise EOFError('no input')\nf()",
        "not python",
        "1 +",
        "import sys; sys.exit('gave up')",
        "raise KeyboardInterrupt",
        "import sys; sys.excepthook = lambda *report: print(report[2].tb_lineno)\n1 / 0",
        "import atexit, pickle\nclass A: ...\natexit.register(lambda: print(pickle.dumps(A)))",
        "import numpy, sys; print(type(numpy.__spec__.loader), len(sys.meta_path))",
        """
        import multiprocessing, numpy as np
        def total(count): return float(np.ones(count).sum())
        if __name__ == "__main__":
            for method in ("fork", "spawn"):
                with multiprocessing.get_context(method).Pool(1) as pool:
                    print(pool.map(total, [5, 500_000]))
        """,
    ],
    ids=lambda source: source.strip()[-20:],
)
def test_a_program_behaves_as_under_python(program, tmp_path, source):
    (tmp_path / "sibling.py").write_text("x = 1")
    assert_as_under_python(program(source), "--allocator", "its own", "--help", "--", "-x")


@pytest.mark.parametrize(
    "words",
    [["-m", "app"], ["-mapp"], ["-m", "absent"], ["app"], ["app.zip"], ["./app/__main__.py"]],
    ids=" ".join,
)
def test_each_way_to_name_a_program_is_pythons(tmp_path, words):
    (tmp_path / "app").mkdir()
    (tmp_path / "app/__main__.py").write_text(SHOW_MAIN + "1 / 0")
    shutil.make_archive(tmp_path / "app", "zip", tmp_path / "app")
    assert_as_under_python(*words, "--limit", cwd=tmp_path)


def test_a_line_of_code_is_run_as_python_does():
    assert_as_under_python("-c", SHOW_MAIN, "--limit")


def test_indented_code_runs_where_python_runs_it():
    words = "-c", "\n    if True:\n        print(1)\n    "
    ours, python = run(COMMAND, "run", *words), run(sys.executable, *words)
    assert (ours.returncode, ours.stdout) == (python.returncode, python.stdout)


def test_the_program_pays_only_for_what_it_uses(tmp_path):
    install_plugin(tmp_path, "pages", offering("{'pages': Pages}"))
    source = """if True:
        import sys
        assert "numpy" not in sys.modules
        import numpy
        unneeded = {"typer", "rich", "importlib.metadata", "pyopencl", "allocator_core.regions"}
        print(unneeded & set(sys.modules))
    """
    for options in ([], ["--allocator", "pages"]):
        done = run(COMMAND, "run", *options, "-c", source, PYTHONPATH=tmp_path)
        assert (done.stdout, done.stderr) == ("set()\n", "")


def test_the_programs_own_modules_are_not_taken_for_the_standard_ones(program, tmp_path):
    for name in ("calendar", "csv", "email", "json", "random", "signal", "socket"):
        (tmp_path / f"{name}.py").write_text(f"print('its own {name}')")
    assert_as_under_python(program("import numpy; print(numpy.ones(3)); import email"))


def test_the_processes_that_the_program_starts_are_covered(program):
    script = program(
        REFUSED
        + textwrap.dedent("""
        if __name__ == "__main__":
            import multiprocessing, subprocess, sys, joblib
            for method in ("fork", "spawn", "forkserver"):
                with multiprocessing.get_context(method).Pool(1) as pool:
                    print(*pool.map(refused, [0]))
            print(*joblib.Parallel(2)([joblib.delayed(refused)()]), flush=True)
            child = "import runpy, sys; print(runpy.run_path(sys.argv[1])['refused']())"
            subprocess.run(["sh", "-c", '"$@"', "sh", sys.executable, "-c", child, __file__])
    """)
    )
    done = run(COMMAND, "run", *LIMITED, script)
    assert (done.stdout, done.stderr) == ("True\n" * 5, "")


@pytest.mark.guest
@pytest.mark.parametrize(
    "first",
    [
        "import allocator_core; allocator_core.open_backend('host')",
        "import pages",
        "import contextlib\nwith contextlib.suppress(EOFError): import pages.broken",
        "import importlib.util; importlib.util.find_spec('numpy')",
    ],
)
def test_it_makes_no_difference_what_imports_numpy(tmp_path, first):
    factory = "{'pages': lambda: __import__('numpy') and Pages()}"
    at_import = "" if "broken" in first else "import numpy"
    install_plugin(
        tmp_path, "pages", f"__path__ = [{str(tmp_path)!r}]\n{at_import}{offering(factory)}"
    )
    (tmp_path / "broken.py").write_text("import numpy; raise EOFError")
    child = sys.executable, "-c", f"{first}\n{REFUSED}\nprint(refused())"
    source = "import subprocess, sys; subprocess.run(sys.argv[1:])"
    options = *LIMITED, "--allocator=pages"
    done = run(COMMAND, "run", *options, "-c", source, *child, PYTHONPATH=tmp_path)
    assert (done.stdout, done.stderr) == ("True\n", "")


@pytest.mark.guest
@pytest.mark.parametrize("has_its_own", [True, False])
def test_each_process_keeps_its_path_and_its_own_sitecustomize(tmp_path, has_its_own):
    if has_its_own:
        (tmp_path / "sitecustomize.py").write_text("customised = True")
    child = "import sys; print(sys.path, sys.modules.get('sitecustomize'), flush=True)"
    source = f"{child}; import subprocess; subprocess.run([sys.executable, '-c', {child!r}])"
    assert_as_under_python("-c", source, PYTHONPATH=tmp_path)


def test_a_python_without_the_package_is_left_alone(tmp_path):
    (tmp_path / "numpy.py").write_text("print('its own')")
    assert run(sys.executable, "-m", "venv", "--without-pip", tmp_path / "venv").returncode == 0
    source = """if True:
        import os, subprocess
        os.environ["PYTHONPATH"] = os.environ["PYTHONPATH"].split(":")[0]
        subprocess.run(["venv/bin/python", "-c", "import numpy"])
    """
    done = run(COMMAND, "run", "-c", source, cwd=tmp_path)
    assert (done.stdout, done.stderr) == ("its own\n", "")


def test_arrays_come_from_the_pool_whichever_thread_imports_numpy():
    source = "import threading; t = threading.Thread(target=refused); t.start(); t.join()"
    done = run(COMMAND, "run", *LIMITED, "-c", f"{REFUSED}\n{source}\nprint(refused())")
    assert (done.stdout, done.stderr) == ("True\n", "")


@pytest.mark.parametrize(
    ("options", "freed"),
    [
        ("--cache-seconds 0.01", True),
        ("--cache-seconds none", False),
        ("--cache-seconds none --cache-limit 0", True),
    ],
)
def test_the_caches_settings_decide_when_memory_goes_back(tmp_path, options, freed):
    install_plugin(tmp_path, "pages", offering("{'pages': Pages}"))
    source = f"""if True:
        import os, threading, numpy as np, pages
        freed = threading.Event()
        pages.Pages.free = lambda self, handle: len(handle) >> 23 and freed.set()
        np.empty(8 << 20, "u1")
        print(freed.wait({20 if freed else 0.3}))
    """
    words = "--allocator", "pages", *options.split(), "-c", source
    assert run(COMMAND, "run", *words, PYTHONPATH=tmp_path).stdout == f"{freed}\n"


def test_the_inner_of_two_runs_decides():
    inner = COMMAND, "run", "-c", REFUSED + "print(refused())"
    source = "import subprocess, sys; subprocess.run(sys.argv[1:])"
    assert run(COMMAND, "run", *LIMITED, "-c", source, *inner).stdout == "False\n"


def test_pytest_runs_with_warnings_as_errors(tmp_path):
    (tmp_path / "test_it.py").write_text(
        REFUSED + "def test_it(allocator_core_backend): assert refused()"
    )
    options = *LIMITED, "--allocator", "aligned_malloc"
    only_ours = "--disable-plugin-autoload", "-p", "allocator_core"
    arguments = "-m", "pytest", *only_ours, "-W", "error", "-k", "host-memfd"
    done = run(COMMAND, "run", *options, *arguments, cwd=tmp_path)
    assert "1 passed, " in done.stdout, done.stderr


def test_the_allocator_is_built_once_with_its_options(tmp_path):
    factory = "{'pages': lambda **options: print(options) or Pages()}"
    install_plugin(tmp_path, "pages", offering(factory))
    options = "--option", "folder=/a b", "--option=wipe=true", "--option", "size=4"
    variables = {"PYTHONPATH": tmp_path, "ALLOCATOR_CORE_ALLOCATOR": "pages"}
    done = run(COMMAND, "run", *options, "-c", "import numpy", **variables)
    assert done.stdout == "{'folder': '/a b', 'wipe': True, 'size': 4}\n"


@pytest.mark.parametrize(
    ("text", "size"), [("0", 0), ("1.5k", 1536), ("2 MiB", 2 << 20), ("3GB", 3 * 10**9), ("7B", 7)]
)
def test_sizes_are_read_with_their_units(text, size):
    assert arguments.size("--limit", text) == size


@pytest.mark.parametrize(
    ("words", "reason"),
    [
        ("--allocator memfd app.py", "descriptor"),
        ("--allocator nonesuch app.py", "unknown allocator"),
        ("absent.py", "no file absent.py"),
        ("--option huge=1 app.py", "huge_pages"),
        ("--limit 1.5 app.py", "such as 512MiB"),
        ("--cache-limit -1 app.py", "such as 512MiB"),
        ("--cache-seconds nan app.py", "number of seconds"),
        ("--limt 1 app.py", "no option --limt"),
        ("--limit", "needs a value"),
        ("-m", "needs a program"),
    ],
)
def test_what_cannot_run_is_refused_in_one_line(tmp_path, words, reason):
    (tmp_path / "app.py").write_text("print('ran')")
    done = run(COMMAND, "run", *words.split(), cwd=tmp_path)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (1, "", 1)
    assert reason in done.stderr
