import fcntl
import mmap
import os
import runpy
from pathlib import Path

import numpy as np
import pytest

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

    def watched(count):
        for frame in frames(count):
            with mmap.mmap(frame[0], start + HEIGHT * pitch) as pages:
                rows = np.frombuffer(pages[start:], np.uint8).reshape(HEIGHT, pitch)
            expected.append(rows[:, luma].mean())
            yield frame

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
