import gzip
import json
import os
import random
import stat
from pathlib import Path

import pytest

import allocator_core as ac
from support import read, write

VERSION_1 = Path(__file__).parent / "data" / "version-1.trace"


def answers(trace):
    questions = ("live_regions", "peak_by_site", "allocated_by_site", "copies", "copies_by_site")
    return [trace.peak_bytes, *(getattr(trace, question)() for question in questions)]


def parts(path=VERSION_1):
    first_line, _, rest = path.read_bytes().partition(b"\n")
    header, _, tables = gzip.decompress(rest).partition(b"\n")
    return first_line + b"\n", json.loads(header), tables


def rewritten(tables=None, **changes):
    first_line, header, old_tables = parts()
    body = json.dumps(header | changes).encode() + b"\n" + (tables or old_tables)
    return first_line + gzip.compress(body, 1)


def test_a_saved_trace_gives_the_same_answers(backend, tmp_path):
    with ac.Tracer(backend) as tracer:
        region = backend.allocate(400)
        write(region, 1)
        read(backend.allocate(800))
    tracer.snapshot().save(tmp_path / "a.trace")
    assert answers(ac.load_trace(tmp_path / "a.trace")) == answers(tracer.snapshot())


def test_version_1_still_opens():
    trace = ac.load_trace(VERSION_1)
    assert (trace.backend, trace.allocator, trace.peak_bytes) == ("opencl", "cl_mem", 13_288)
    assert [(str(region.site), region.size) for region in trace.live_regions()] == [
        ("pipeline.py:2 in <module>", 4096),
        ("pipeline.py:6 in <module>", 1000),
    ]
    assert [(copy.site.line, copy.size, copy.cause) for copy in trace.copies()] == [
        (4, 4096, "to the device"),
        (5, 4096, "from the device"),
    ]


def test_version_1_opens_whole(tmp_path):
    ac.load_trace(VERSION_1).save(tmp_path / "again.trace")
    assert parts(tmp_path / "again.trace") == parts()


def test_a_failed_save_leaves_the_old_file(tmp_path, monkeypatch):
    def full_disk(_):
        raise OSError(28, "No space left on device")

    path = tmp_path / "a.trace"
    path.write_bytes(b"old")
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match=r"No space.*a\.trace"):
        ac.load_trace(VERSION_1).save(path)
    assert (list(tmp_path.iterdir()), path.read_bytes()) == ([path], b"old")


def test_saving_keeps_a_link_and_the_files_privacy(tmp_path):
    path, link = tmp_path / "a.trace", tmp_path / "link"
    path.touch(0o600)
    link.symlink_to(path)
    ac.load_trace(VERSION_1).save(link)
    assert link.is_symlink()
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    assert ac.load_trace(path).peak_bytes == 13_288


@pytest.mark.parametrize(
    ("contents", "cause"),
    [
        (lambda _: b"", "not a trace"),
        (lambda _: b"id,lower,upper,size\n", "not a trace"),
        (lambda good: good.replace(b"trace 1", b"trace 2"), "version 2.*Upgrade"),
        (lambda good: good.replace(b"\n", b"\r\n"), "copied as text"),
        (lambda good: good[:-3], "cut short"),
        (lambda good: good[:-8] + bytes(8), "CRC"),
        (lambda good: good + gzip.compress(b"more"), "goes on after"),
        (lambda _: parts()[0] + gzip.compress(b"[" * 100_000 + b"\n"), "not a JSON object"),
        (lambda _: parts()[0] + gzip.compress(bytes(17 << 20), 1), "at most 16 MiB"),
        (lambda _: rewritten(rows=parts()[1]["rows"] | {"regions": 10**12}), "at most 8,000,000"),
        (lambda _: rewritten(rows=parts()[1]["rows"] | {"regions": 8_000_000}), "cut short"),
        (lambda _: rewritten(causes=[]), "a cause in copies is out of range"),
        (lambda _: rewritten(sites=[["a.py", "1", ""]]), "list of sites"),
    ],
)
def test_a_bad_file_is_refused_with_its_name_and_the_cause(tmp_path, contents, cause):
    (tmp_path / "bad.trace").write_bytes(contents(VERSION_1.read_bytes()))
    with pytest.raises(ValueError, match=rf"bad\.trace: .*{cause}"):
        ac.load_trace(tmp_path / "bad.trace")


def mutations(choose):
    good, (_, header, tables) = VERSION_1.read_bytes(), parts()
    values = [None, True, -1, 0, 1, 1 << 61, 1 << 64, 1.5, "", "\udc80", [], [[]], ["a"], {}]
    while True:
        at = choose.randrange(len(good))
        yield good[:at] + choose.randbytes(choose.randrange(3)) + good[at + choose.randrange(3) :]
        yield rewritten(**{choose.choice(list(header)): choose.choice(values)})
        at = 8 * choose.randrange(len(tables) // 8)
        number = choose.choice([-(1 << 63), -2, -1, 0, 1, 7, 1 << 40, 1 << 61, (1 << 63) - 1])
        yield rewritten(tables[:at] + number.to_bytes(8, "little", signed=True) + tables[at + 8 :])


def test_a_mutated_file_is_refused_or_usable(tmp_path):
    path, usable = tmp_path / "a.trace", 0
    for _, contents in zip(range(600), mutations(random.Random(1)), strict=False):
        path.write_bytes(contents)
        try:
            trace = ac.load_trace(path)
        except ValueError as error:
            assert str(error).startswith(f"{path}: ")  # noqa: PT017
        else:
            answers(trace)
            usable += 1
    assert 20 < usable < 300
