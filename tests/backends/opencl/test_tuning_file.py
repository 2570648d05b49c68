import json
import os
import random
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import allocator_core as ac
from allocator_core.backends.opencl import tuning_file
from allocator_core.backends.opencl.tuning_file import Choice, Launch
from support import run_python

LAUNCH = Launch("Gerät", "driver 1", "blur", "abc", (64, 8))
CHOICE = Choice((16, 2), "normal")
ENTRY = LAUNCH._asdict() | CHOICE._asdict()
VERSION_1 = Path(__file__).parent / "data" / "tuning-version-1.json"


@pytest.fixture
def file(tmp_path):
    return tmp_path / "tuning.json"


def document(*entries, version=1):
    return json.dumps({"version": version, "entries": entries}, indent=1, ensure_ascii=False)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_it_reads_what_an_editor_saves(file, encoding):
    file.write_text(f"\n{document(ENTRY)}\n\n", encoding=encoding, newline="\r\n")
    assert tuning_file.read(file) == {LAUNCH: CHOICE}


def test_an_empty_file_has_no_entries(file):
    file.touch()
    assert tuning_file.read(file) == {}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (document(ENTRY)[:-9], "line"),
        ("[]", "an object with version, entries"),
        ("[" * 100_000, "recursion|overflow"),
        (document(version=2), "version is 2"),
        ('{"version": 1, "entries": {}}', "must be a list"),
        ('{"version": 1, "Entries": []}', "'entries' is missing and 'Entries' is unknown"),
        (document(ENTRY, ENTRY | {"local_size": [5, 2]}), "entry 2.*must divide"),
        (document(ENTRY, ENTRY | {"local_size": None}), "entry 2.*earlier entry"),
        (document(ENTRY | {"global_size": "64"}), "entry 1.*global_size"),
        (document(ENTRY | {"level": "best"}), "entry 1.*'best'"),
        (document(ENTRY | {"kernel": 3}), "entry 1.*strings"),
        ('{"version": 1, "entries": [], "entries": []}', "'entries' is given twice"),
    ],
    ids=range(12),
)
def test_damage_is_named_and_never_overwritten(file, text, cause):
    file.write_text(text)
    with pytest.raises(ac.AllocatorError, match=cause):
        tuning_file.add(file, LAUNCH, CHOICE)
    assert file.read_text() == text


def test_a_stored_file_of_version_1_opens():
    assert tuning_file.read(VERSION_1) == {
        LAUNCH: CHOICE,
        LAUNCH._replace(driver="driver 2"): Choice(None, "rapid"),
    }


def mutated(chance):
    if chance.random() < 0.5:
        text = bytearray(VERSION_1.read_bytes())
        start = chance.randrange(len(text))
        filling = chance.choice([chance.randbytes(2), b"", b"9", b"-", b"\0", text[start:][:60]])
        text[start : start + chance.choice([0, 1, 5, 400])] = filling
        return text
    odd = [None, True, -1, 0, 8, 1.5, float("nan"), 1 << 70, "", "\ud800", "rapid", {}, [[]]]
    value = chance.choice([chance.choice(odd), chance.choices(odd, k=chance.randrange(5))])
    whole = json.loads(VERSION_1.read_text())
    record = chance.choice([whole, *whole["entries"]])
    record[chance.choice(list(record))] = value
    return json.dumps(whole).encode()


def test_a_mutated_file_is_refused_or_survives_a_write(file, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda _: None)
    chance, added, refused = random.Random(0), LAUNCH._replace(kernel="added"), 0
    for _ in range(1000):
        file.write_bytes(mutated(chance))
        try:
            entries = tuning_file.read(file)
        except ac.AllocatorError:
            refused += 1
            continue
        tuning_file.add(file, added, CHOICE)
        assert tuning_file.read(file) == entries | {added: CHOICE}
    assert 500 < refused < 950


def test_an_oversized_file_is_refused_unread(file):
    file.touch()
    os.truncate(file, 1 << 40)
    with pytest.raises(ac.AllocatorError, match=r"limit of 16\.0 MiB"):
        tuning_file.read(file)


def test_a_write_never_makes_the_file_too_large_to_read(file, monkeypatch):
    tuning_file.add(file, LAUNCH, CHOICE)
    monkeypatch.setattr(tuning_file, "_MOST_BYTES", file.stat().st_size)
    with pytest.raises(ac.AllocatorError, match="full"):
        tuning_file.add(file, LAUNCH._replace(kernel="other"), CHOICE)
    assert tuning_file.read(file) == {LAUNCH: CHOICE}


@pytest.mark.parametrize("make", [os.mkdir, os.mkfifo])
def test_what_is_no_file_is_refused(file, make):
    make(file)
    with pytest.raises(ac.AllocatorError, match="not a regular file"):
        tuning_file.read(file)


def test_a_quicker_tuning_does_not_replace_a_more_thorough_one(file):
    tuning_file.add(file, LAUNCH, CHOICE)
    tuning_file.add(file, LAUNCH, Choice(None, "rapid"))
    assert tuning_file.read(file) == {LAUNCH: CHOICE}


def test_a_failed_write_leaves_the_old_file(file, monkeypatch):
    def fail(_):
        raise OSError("the disk is full")

    tuning_file.add(file, LAUNCH, CHOICE)
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(OSError, match="full"):
        tuning_file.add(file, LAUNCH._replace(kernel="other"), CHOICE)
    assert tuning_file.read(file) == {LAUNCH: CHOICE}


def test_a_write_keeps_the_files_permissions(file):
    file.touch(0o600)
    tuning_file.add(file, LAUNCH, CHOICE)
    assert file.stat().st_mode & 0o777 == 0o600


def test_two_processes_lose_none_of_each_others_entries(file):
    program = f"""
        import os
        from allocator_core.backends.opencl.tuning_file import *
        path = Path({str(file)!r})
        path.with_name(f"ready{{os.getpid()}}").touch()
        while len(list(path.parent.glob("ready*"))) < 2:
            os.sched_yield()
        for count in range(1, 41):
            add(path, Launch(str(os.getpid()), "", "", "", (count,)), Choice(None, "rapid"))
    """
    with ThreadPoolExecutor(2) as threads:
        list(threads.map(run_python, [program] * 2))
    assert len(tuning_file.read(file)) == 80
