import sys
import textwrap

import pytest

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


@pytest.mark.parametrize(
    "source",
    [
        "import sys, sibling; print(__name__, __file__, sys.argv, sibling.x); sys.exit(3)",
        "def f(): raise EOFError('no input')\nf()",
        "not python",
        "1 +",
        "import sys; sys.exit('gave up')",
        """
        import multiprocessing, numpy as np
        def total(count): return float(np.ones(count).sum())
        if __name__ == "__main__":
            for method in ("fork", "spawn"):
                with multiprocessing.get_context(method).Pool(1) as pool:
                    print(pool.map(total, [5, 500_000]))
        """,
    ],
)
def test_a_program_behaves_as_under_python(program, tmp_path, source):
    (tmp_path / "sibling.py").write_text("x = 1")
    command = program(source), "--allocator", "its own", "--help", "--", "-x"
    ours, python = run(COMMAND, "run", *command), run(sys.executable, *command)
    assert (ours.returncode, ours.stdout) == (python.returncode, python.stdout)
    assert ours.stderr == python.stderr


@pytest.mark.parametrize(
    ("allocator", "script", "reason"),
    [
        ("memfd", "my program.py", "descriptor"),
        ("nonesuch", "my program.py", "unknown allocator"),
        ("aligned_malloc", "absent.py", "no file absent.py"),
    ],
)
def test_what_cannot_run_is_refused_in_one_line(program, allocator, script, reason):
    folder = program("print('ran')").parent
    done = run(COMMAND, "run", "--allocator", allocator, script, cwd=folder)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (1, "", 1)
    assert reason in done.stderr
