import pytest
from typer.testing import CliRunner

from allocator_core.cli.commands import app
from installing import COMMAND, ROOT, run


def outcomes(done):
    return dict(line.split()[:2] for line in done.stdout.splitlines())


def test_a_sample_passes_with_its_options():
    done = run(COMMAND, "check", "aligned_malloc", "--option", "huge_pages=false")
    assert (done.returncode, done.stderr) == (0, "")
    found = outcomes(done)
    assert found["overlap"] == found["kernel_on_host"] == found["kernel_on_opencl"] == "passed"


@pytest.mark.parametrize("name", ["mine:Mine", "mine.py:Mine"])
def test_a_class_is_checked_where_it_lies(tmp_path, name):
    source = "print('imported')\nfrom faulty import Sound\nclass Mine(Sound):\n"
    (tmp_path / "mine.py").write_text(source + "    def allocate(self, size, alignment): return 0")
    done = run(COMMAND, "check", name, cwd=tmp_path, PYTHONPATH=ROOT / "tests")
    assert (done.returncode, done.stdout) == (1, "")
    assert "'Mine' returned 0" in done.stderr


def test_a_crash_is_one_line_of_the_report():
    done = run(COMMAND, "check", "faulty:Crashes", cwd=ROOT / "tests")
    assert done.returncode == 1
    assert (outcomes(done)["sizes"], outcomes(done)["threads"]) == ("crashed", "passed")
    assert done.stderr.endswith("rules: sizes\n")


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        (["nonesuch"], "unknown allocator 'nonesuch'"),
        (["nonesuch:memfd"], "No module named 'nonesuch'. Nor is it an installed name"),
        (["os:Absent"], "no attribute 'Absent'"),
        (["os:sep"], "not a class"),
        (["memfd", "--option", "size=3"], "Its options: protected"),
        (["memfd", "--option", "size"], "KEY=VALUE"),
        (["dmabuf", "--option", "heap=absent"], "no heap 'absent'"),
    ],
)
def test_what_cannot_be_checked_is_refused_in_one_line(arguments, reason):
    done = CliRunner().invoke(app, ["check", *arguments])
    assert (done.exit_code, done.stdout, done.stderr.count("\n")) == (1, "", 1)
    assert reason in done.stderr
