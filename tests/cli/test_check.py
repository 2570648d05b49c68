import pytest

from installing import COMMAND, ROOT, install_plugin, offering, run


def outcomes(done):
    return dict(line.split()[:2] for line in done.stdout.splitlines())


def test_a_sample_passes_with_its_options():
    done = run(COMMAND, "check", "aligned_malloc", "--option", "huge_pages=false")
    assert (done.returncode, done.stderr) == (0, "")
    found = outcomes(done)
    assert found["overlap"] == found["kernel_on_host"] == found["kernel_on_opencl"] == "passed"


def test_a_crash_is_one_line_of_the_report(tmp_path):
    install_plugin(tmp_path, "bad", "import faulty" + offering("{'bad': faulty.Crashes}"))
    done = run(COMMAND, "check", "bad", PYTHONPATH=f"{tmp_path}:{ROOT / 'tests'}")
    assert done.returncode == 1
    assert (outcomes(done)["sizes"], outcomes(done)["threads"]) == ("crashed", "passed")
    assert done.stderr.endswith("rules: sizes\n")


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        (["nonesuch"], "unknown allocator 'nonesuch'"),
        (["memfd", "--option", "size=3"], "Its options: protected"),
        (["memfd", "--option", "size"], "KEY=VALUE"),
        (["dmabuf", "--option", "heap=absent"], "no heap 'absent'"),
    ],
)
def test_what_cannot_be_checked_is_refused_in_one_line(arguments, reason):
    done = run(COMMAND, "check", *arguments)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (1, "", 1)
    assert reason in done.stderr
