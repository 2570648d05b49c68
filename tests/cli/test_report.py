import shutil
import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner

from allocator_core.cli.commands import app
from installing import COMMAND, run

pytest.importorskip("matplotlib")


@pytest.fixture(autouse=True)
def _folder_with_a_trace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(Path(__file__).parents[1] / "diagnostics/data/version-1.trace", "run.trace")


def invoke(*arguments):
    return CliRunner().invoke(app, arguments)


def test_report_writes_a_page_and_a_file_that_plan_reads():
    result = invoke("report", "run.trace", "--csv", "run.csv")
    assert "peak             13.0 KiB" in result.output
    assert "pipeline.py:2" in Path("run.html").read_text()
    assert "lower bound  13288 bytes" in invoke("plan", "run.csv").output


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["absent.trace"], "absent.trace: No such file"),
        ([__file__], "not a trace"),
        (["run.trace", "-o", "run.trace"], "it is the input"),
        (["run.trace", "--csv", "run.trace"], "it is the input"),
        (["run.trace", "--csv", "run.html"], "the page also goes to"),
        (["run.trace", "-o", "absent/run.html"], "absent/run.html: there is no folder"),
        (["run.trace", "-o", "."], "it is a folder"),
    ],
)
def test_a_mistake_gets_one_line_and_loses_nothing(arguments, cause):
    before = Path("run.trace").read_bytes()
    result = invoke("report", *arguments)
    assert (result.exit_code, result.output.count("\n")) == (1, 1)
    assert cause in result.output
    assert [path.read_bytes() for path in Path().iterdir()] == [before]


def test_the_missing_extra_is_named(monkeypatch):
    import allocator_core.diagnostics

    monkeypatch.setitem(sys.modules, "matplotlib", None)
    for name in ("plots", "report"):
        monkeypatch.delitem(sys.modules, f"allocator_core.diagnostics.{name}", raising=False)
        monkeypatch.delattr(allocator_core.diagnostics, name, raising=False)
    assert "'report' extra" in invoke("report", "run.trace").output


def test_run_reports_on_a_program_however_it_ends(tmp_path):
    Path("matplotlib.py").write_text("raise SystemExit('shadowed')")
    Path("app.py").write_text(
        "import os, sys, numpy as np\n"
        "kept = np.ones(3 << 20, 'u1')\n"
        "if not os.fork(): sys.exit()\n"
        "os.wait(); os.chdir('/'); print('done'); sys.exit(3)\n"
    )
    done = run(COMMAND, "run", "--report", tmp_path / "app.html", tmp_path / "app.py")
    assert (done.returncode, done.stdout) == (3, "done\n")
    assert done.stderr.count("live at the end  3.0 MiB") == 1
    assert "app.py:2 in" in Path("app.html").read_text()


def test_run_reports_on_a_program_that_ends_at_its_limit():
    Path("app.py").write_text(
        "import numpy as np\nkept = []\nwhile True: kept.append(np.ones(999, 'u1'))\n"
    )
    done = run(COMMAND, "run", "--limit", "4MiB", "--report", "app.html", "app.py")
    assert Path("app.html").exists(), done.stderr
    assert "app.py:3 in" in Path("app.html").read_text()


@pytest.mark.parametrize(
    ("output", "cause"), [("app.py", "it is the input"), ("no/a.html", "folder"), (".", "folder")]
)
def test_run_refuses_a_bad_report_before_it_starts(output, cause):
    Path("app.py").write_text("print('started')")
    result = invoke("run", "--report", output, "app.py")
    assert (result.exit_code, result.output.count("\n")) == (1, 1)
    assert cause in result.output
