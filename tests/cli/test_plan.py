from pathlib import Path

import pytest
from typer.testing import CliRunner

from allocator_core.cli.commands import app
from installing import COMMAND, run
from solver import needs_solver

BLOCKS = "id,lower,upper,size\nkept,0,4,100\n=early,0,2,60\nlate,2,4,60\n"


@pytest.fixture(autouse=True)
def _blocks_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("net.csv").write_text(BLOCKS)


def plan(*arguments):
    return CliRunner().invoke(app, ["plan", *arguments])


def test_it_prints_the_size_and_writes_the_offsets():
    result = plan("net.csv", "--alignment", "64")
    assert "192 bytes (192 B), 0.00% over the lower bound" in result.stdout
    assert Path("net.offsets.csv").read_text() == (
        "id,lower,upper,size,offset\nkept,0,4,100,0\n'=early,0,2,60,128\nlate,2,4,60,128\n"
    )


def test_its_output_plans_to_the_same_file():
    plan("net.csv", "-o", "first.csv")
    plan("first.csv", "-o", "second.csv")
    assert Path("first.csv").read_text() == Path("second.csv").read_text()


def test_it_never_overwrites_the_input():
    Path("link.csv").symlink_to("net.csv")
    result = plan("net.csv", "-o", "link.csv")
    assert (result.exit_code, Path("net.csv").read_text()) == (1, BLOCKS)
    assert "it is the input" in result.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["absent.csv"], "absent.csv: No such file"),
        (["bad.csv"], "bad.csv: line 5: size is 'big'"),
        (["net.csv", "--strategy", "best"], "not 'best'"),
        (["net.csv", "-o", "absent/out.csv"], "absent/out.csv: there is no folder"),
    ],
)
def test_a_failure_names_its_cause_and_writes_nothing(arguments, message):
    Path("bad.csv").write_text(BLOCKS + "x,0,1,big\n")
    result = plan(*arguments)
    assert result.exit_code == 1
    assert message in result.stderr
    assert not list(Path().glob("*.offsets.csv"))


def test_a_full_disk_leaves_the_earlier_offsets():
    Path("net.offsets.csv").write_text("earlier")
    done = run("prlimit", "--fsize=20", COMMAND, "plan", "net.csv")
    assert (done.returncode, done.stderr) == (1, "error: net.offsets.csv: File too large\n")
    assert Path("net.offsets.csv").read_text() == "earlier"


@pytest.mark.parametrize("strategy", ["greedy", pytest.param("exact", marks=needs_solver)])
def test_alignments_and_filled_offsets_are_obeyed(strategy):
    Path("net.csv").write_text(
        "buffer,start,end,size,offset,alignment\na,0,1,10,0,\nb,1,2,70,,48\nc,2,2,10,200\n"
    )
    result = plan("net.csv", "--strategy", strategy)
    assert ("3, 2 of them fixed" in result.stdout, result.stderr) == (True, "")
    assert Path("net.offsets.csv").read_text() == (
        "id,lower,upper,size,alignment,offset\na,0,2,10,1,0\nb,1,3,70,48,48\nc,2,3,10,1,200\n"
    )


def test_fixed_offsets_that_collide_name_both_rows():
    Path("net.csv").write_text("id,lower,upper,size,offset\na,0,2,8,0\n\nb,0,2,8,\nc,1,3,8,4\n")
    result = plan("net.csv")
    assert result.exit_code == 1
    assert "'a' on line 2 (steps 0 to 2, bytes 0 to 8) overlaps 'c' on line 5" in result.stderr
    assert not Path("net.offsets.csv").exists()


def test_it_says_which_columns_it_did_not_use():
    Path("net.csv").write_text("id,lower,upper,size,gaps,layer,blank\na,0,9,8,2-4,64,\n")
    result = plan("net.csv")
    assert result.exit_code == 0
    gaps, others = result.stderr.splitlines()
    assert "gaps is not used" in gaps
    assert others.endswith("not used: 'layer'")


def test_it_says_which_rows_it_took_for_comments():
    Path("net.csv").write_text("id,lower,upper,size\na,0,9,8\n#2,0,9,8\n")
    result = plan("net.csv")
    assert result.stderr == "note: lines that start with # are left out: 3\n"
    assert Path("net.offsets.csv").read_text().splitlines()[1:] == ["a,0,9,8,0"]
