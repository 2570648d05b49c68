import contextlib
import fcntl
import json
import os
import runpy
import subprocess
import sys
import zlib
from pathlib import Path

import pytest

import allocator_core as ac
from support import open_descriptors

pytestmark = pytest.mark.dmabuf

EXAMPLE = Path(__file__).parents[2] / "examples/v4l2_capture.py"
SINGLE_PLANAR, MULTI_PLANAR = "/dev/video0", "/dev/video1"
WIDTH, HEIGHT = 320, 180


@pytest.fixture
def example():
    return runpy.run_path(str(EXAMPLE))


def set_format(example, path, name, pitch=0):
    """As `v4l2-ctl --set-fmt-video` would."""
    layout, kind = ("Format", 1) if path == SINGLE_PLANAR else ("PlanarFormat", 9)
    code = int.from_bytes(name.encode(), "little")
    wanted = example[layout](type=kind, width=WIDTH, height=HEIGHT, code=code, pitch=pitch)
    with open(path, "r+b", buffering=0) as device:
        fcntl.ioctl(device, example["SET_FORMAT"], wanted)
    assert wanted.code == code


@pytest.mark.parametrize("path", [SINGLE_PLANAR, MULTI_PLANAR])
def test_frames_reach_a_kernel_uncopied(example, monkeypatch, capsys, path):
    set_format(example, path, "RGB3")  # which the example must change
    monkeypatch.setattr("sys.argv", [EXAMPLE.name, path, "--frames", "6"])
    example["main"]()
    *frames, copies = capsys.readouterr().out.splitlines()
    assert (len(frames), copies) == (6, "0 bytes copied")


@pytest.mark.parametrize(
    ("path", "name", "luma", "start"),
    [
        (SINGLE_PLANAR, "YUYV", slice(0, 2 * WIDTH, 2), 0),
        (MULTI_PLANAR, "UYVY", slice(1, 2 * WIDTH, 2), 0),
        (MULTI_PLANAR, "NV12", slice(WIDTH), 0),
        (MULTI_PLANAR, "NM12", slice(WIDTH), 0),
        (MULTI_PLANAR, "NM16", slice(WIDTH), 128),  # vivid puts a header before this one.
    ],
)
def test_the_kernel_sees_the_picture_in_padded_rows(example, open_backend, path, name, luma, start):
    pitch, backend = 768, open_backend("opencl")
    set_format(example, path, name, pitch)
    camera = example["Camera"](path)
    frames, expected = camera.frames, []

    def watched(*arguments):
        for plane, found_start in frames(*arguments):
            rows = plane.numpy()[start : start + HEIGHT * pitch].reshape(HEIGHT, pitch)
            expected.append(rows[:, luma].mean())
            yield plane, found_start

    camera.frames = watched
    try:
        measured = list(example["brightness"](backend, camera, 6))
    finally:
        backend.close()
        camera.close()
    assert measured == pytest.approx(expected)
    assert min(expected) > 16  # which is black


@pytest.mark.parametrize("path", [SINGLE_PLANAR, MULTI_PLANAR])
def test_a_camera_with_no_usable_format_has_its_own_named(example, monkeypatch, path):
    example["LUMA"].clear()
    example["LUMA"]["NONE"] = 0, 1
    monkeypatch.setattr("sys.argv", [EXAMPLE.name, path])
    before = open_descriptors()
    with pytest.raises(SystemExit, match=rf"{path}: it offers YUYV, .*RGB3.* needs one of NONE"):
        example["main"]()
    assert open_descriptors() == before


def test_a_file_that_is_no_camera_is_refused(example, monkeypatch):
    monkeypatch.setattr("sys.argv", [EXAMPLE.name, os.devnull])
    with pytest.raises(SystemExit, match="cannot capture from /dev/null"):
        example["main"]()


READER = """
import json, os, sys, zlib, numpy as np, allocator_core as ac
backend, first = ac.open_backend("host"), None
for frame in ac.Channel.open(sys.argv[1], backend, 120):
    first = first or frame  # kept to the end, while the camera goes on with its other buffers
    sums = [zlib.crc32(np.asarray(each)) for each in (frame, first)]
    print(json.dumps([os.fstat(frame.borrow_fileno()).st_ino, *sums, backend.stats().copied_bytes]))
"""


def test_a_cameras_own_buffers_reach_another_process_and_come_back(example, open_backend):
    set_format(example, SINGLE_PLANAR, "YUYV")
    backend, camera = open_backend("host"), example["Camera"](SINGLE_PLANAR)
    name, sums = f"camera-{os.getpid()}", []
    inodes = {os.fstat(descriptor).st_ino for descriptor in camera.descriptors}
    with (
        subprocess.Popen([sys.executable, "-c", READER, name], stdout=subprocess.PIPE) as reader,
        contextlib.closing(camera),
    ):
        with ac.Channel.create(name, backend, trust_readers=True) as writer:
            writer.wait_for_readers(1, 120)
            # With four buffers, and a writer that blocks on the camera, only on_release feeds it.
            for plane, _ in camera.frames(backend, 16):
                sums.append(zlib.crc32(plane.numpy()))
                writer.publish(plane)
        seen = [json.loads(line) for line in reader.stdout]
    assert [each[1:] for each in seen] == [[each, sums[0], 0] for each in sums]
    assert {each[0] for each in seen} == inodes
    assert seen[0][0] not in [each[0] for each in seen[1:]]
    assert (len(set(sums)) > 4, backend.stats().copied_bytes) == (True, 0)


def test_only_trusted_readers_get_a_cameras_writable_buffer(example, open_backend):
    backend, name = open_backend("host"), f"camera-{os.getpid()}"
    with (
        contextlib.closing(example["Camera"](SINGLE_PLANAR)) as camera,
        ac.Channel.create(name, backend) as writer,
    ):
        plane, _ = next(camera.frames(backend, 1))
        with pytest.raises(ac.SharingError, match="trust_readers"):
            writer.publish(plane)
    with (
        open(SINGLE_PLANAR, "r+b", buffering=0) as device,
        ac.Channel.create(f"{name}-2", backend) as writer,
        ac.Channel.open(f"{name}-2", open_backend("host"), 120) as reader,
    ):
        fcntl.ioctl(device, example["REQUEST_BUFFERS"], example["Request"](2, 1, 1))
        export = example["Export"](type=1, flags=os.O_RDONLY)
        fcntl.ioctl(device, example["EXPORT"], export)
        region = backend.import_memory(export.descriptor, ac.MemorySource.DmaBuf)
        writer.publish(ac.Tensor(ac.TensorInfo(region.size, "u1"), region))
        assert os.path.sameopenfile(reader.receive(120).borrow_fileno(), export.descriptor)
        os.close(export.descriptor)
