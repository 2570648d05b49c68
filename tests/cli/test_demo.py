import re
import struct
import zlib

import numpy as np
import pytest
import tifffile
from PIL import ExifTags, Image
from typer.testing import CliRunner

from allocator_core.cli.commands import app
from allocator_core.cli.demo import filters, frames, pictures
from installing import COMMAND, install_plugin, offering, run, without_drivers

# Dark on the left and bright on the right, in an odd size.
STEP = np.repeat([[0] * 9 + [255] * 10], 7, axis=0).astype(np.uint8)


@pytest.fixture(autouse=True)
def _in_an_empty_folder_and_quick(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(frames, "_SECONDS_PER_ALLOCATOR", 0)


def demo(*arguments):
    return CliRunner().invoke(app, ["demo", *arguments], catch_exceptions=False)


def edges_of(file, *options):
    result = demo(file, "--allocator", "aligned_malloc", "--output", "edges.PNG", *options)
    assert result.exit_code == 0, result.output
    with Image.open("edges.PNG") as image:
        return np.asarray(image)


def sobel(picture):
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(picture, 1, mode="edge"), (3, 3))
    weights = np.array([[-1, 0, 1], [-2, 0, 2], [-1, 0, 1]])
    gx, gy = ((windows * each).sum(axis=(2, 3)) for each in (weights, weights.T))
    return np.minimum((abs(gx) + abs(gy)) // 2, 255)


def assert_refused(result, reason):
    assert result.exit_code == 1
    (line,) = result.stderr.splitlines()
    assert line.startswith("error: ")
    assert reason in line


@pytest.mark.unified_memory
def test_test_card_runs_through_every_allocator():
    result = demo()
    assert result.exit_code == 0, result.output
    for name in ("aligned_malloc", "memfd"):
        assert re.search(rf"{name} +correct +yes +0 B +[\d.]+ ms +[\d.]+x", result.stdout)
    # One picture goes to the device and one comes back.
    assert re.search(r"cl_mem +correct +no +4.0 MiB", result.stdout)


@pytest.mark.parametrize("backend", ["opencl", "gles", "host"])
@pytest.mark.parametrize("shape", [(1, 1), (1, 16), (33, 1), (31, 47)])
def test_result_is_the_sobel_filter(backend, shape):
    picture = np.random.default_rng(0).integers(0, 256, shape, dtype=np.uint8)
    Image.fromarray(picture).save("in.png")
    np.testing.assert_array_equal(edges_of("in.png", "--backend", backend), sobel(picture))


@pytest.mark.parametrize("mode", ["1", "L", "LA", "P", "PA", "RGB", "RGBA", "CMYK"])
def test_every_8_bit_mode_gives_the_same_grey(mode, tmp_path):
    Image.fromarray(STEP).convert(mode).save("in.tiff")
    np.testing.assert_array_equal(pictures.read_grey(tmp_path / "in.tiff"), STEP)


@pytest.mark.parametrize(
    ("file", "dtype", "scale"),
    [
        ("in.png", "<u2", 257),
        ("in.tiff", ">u2", 257),
        ("in.tiff", "i4", 100_000),
        ("in.tiff", "f4", 1 / 255),
    ],
)
def test_deep_images_keep_their_shades(file, dtype, scale, tmp_path):
    ramp = np.arange(256).reshape(16, 16)
    Image.fromarray((ramp * scale).astype(dtype)).save(file)
    np.testing.assert_array_equal(pictures.read_grey(tmp_path / file), ramp)


def save_deep_png(path, samples):
    """Pillow writes no 16-bit colour."""

    def chunk(kind, body):
        return (
            struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))
        )

    height, width, bands = samples.shape
    header = struct.pack(">IIBBBBB", width, height, 16, [0, 4, 2, 6][bands - 1], 0, 0, 0)
    rows = zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in samples))
    chunks = chunk(b"IHDR", header) + chunk(b"IDAT", rows) + chunk(b"IEND", b"")
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + chunks)


@pytest.mark.parametrize("bits", [8, 10, 12, 14, 16])
@pytest.mark.parametrize("mode", ["L", "LA", "RGB", "RGBA"])
def test_camera_data_in_a_16_bit_png_keeps_its_shades(mode, bits, tmp_path):
    ramp = np.arange(256).reshape(8, 32)
    bands = [np.full_like(ramp, 2**bits - 1) if b == "A" else ramp << bits - 8 for b in mode]
    save_deep_png(tmp_path / "in.png", np.dstack(bands))
    np.testing.assert_array_equal(pictures.read_grey(tmp_path / "in.png"), ramp)


@pytest.mark.parametrize("byte_order", "<>")
@pytest.mark.parametrize("compression", [None, "zlib"])
def test_camera_data_in_a_16_bit_colour_tiff_keeps_its_shades(byte_order, compression, tmp_path):
    ramp = np.arange(256).reshape(8, 32)
    samples = np.dstack([ramp << 4] * 3).astype(np.uint16)
    tifffile.imwrite("in.tiff", samples, byteorder=byte_order, compression=compression)
    np.testing.assert_array_equal(pictures.read_grey(tmp_path / "in.tiff"), ramp)


def test_a_stuck_pixel_does_not_darken_the_rest(tmp_path):
    ramp = np.tile(np.arange(256), (16, 1))
    samples = (ramp << 2).astype(np.uint16)
    samples[3, 255] = 65535
    Image.fromarray(samples).save("in.png")
    np.testing.assert_array_equal(pictures.read_grey(tmp_path / "in.png"), ramp)


def test_floats_that_are_not_finite_do_no_harm(tmp_path):
    Image.fromarray(np.float32([[np.nan, -np.inf, 1, 2, np.inf]])).save("in.tiff")
    assert pictures.read_grey(tmp_path / "in.tiff").tolist() == [[0, 0, 0, 255, 255]]


def test_shape_drawn_only_in_alpha_has_edges():
    Image.fromarray(np.dstack([0 * STEP, STEP])).save("in.png")
    assert np.flatnonzero(edges_of("in.png")[3]).tolist() == [8, 9]


def test_exif_rotation_is_applied():
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.fromarray(STEP).save("in.png", exif=exif)
    np.testing.assert_array_equal(edges_of("in.png"), sobel(np.rot90(STEP, -1)))


def test_damaged_exif_is_ignored():
    Image.fromarray(STEP).save("in.png", exif=b"Exif\0\0nonsense")
    np.testing.assert_array_equal(edges_of("in.png"), sobel(STEP))


def test_damaged_tiff_gets_only_our_line():
    Image.effect_noise((64, 64), 50).save("in.tiff", compression="tiff_lzw")
    with open("in.tiff", "r+b") as file:
        file.seek(100)
        file.write(b"\xff" * 1000)
    done = run(COMMAND, "demo", "in.tiff")
    assert done.returncode == 1
    assert re.fullmatch(r"error: cannot read in.tiff: .*\n", done.stderr)


def test_animation_gives_its_first_frame():
    Image.fromarray(STEP).save("in.gif", save_all=True, append_images=[Image.new("L", (19, 7))])
    np.testing.assert_array_equal(edges_of("in.gif"), sobel(STEP))


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        (["missing.png"], "No such file"),
        (["."], "directory"),
        (["text.png"], "isn't an image"),
        (["cut.png"], "truncated"),
        (["in.png", "--output", "./in.png"], "it is the input"),
        (["in.png", "--output", "link.png"], "it is the input"),
        (["in.png", "--output", "out.xyz"], "extension"),
        (["in.png", "--output", "out"], "extension"),
        (["in.png", "--output", "."], "folder"),
        (["in.png", "--output", "nowhere/out.png"], "no folder"),
        (["in.png", "--output", "dangling.png"], "cannot write"),
        (["in.png", "--allocator", "nope"], "aligned_malloc"),
        (["in.png", "--allocator", "cl_mem", "--backend", "host"], "opencl"),
        (["in.png", "--backend", "nope"], "no filter for backend"),
        (["in.png", "--device", "99"], "no OpenCL device matches 99"),
    ],
)
def test_bad_input_gets_one_line(arguments, reason, tmp_path):
    Image.effect_noise((64, 64), 50).save("in.png")
    original = (tmp_path / "in.png").read_bytes()
    (tmp_path / "cut.png").write_bytes(original[: len(original) // 2])
    (tmp_path / "text.png").write_text("not a picture")
    (tmp_path / "link.png").symlink_to("in.png")
    (tmp_path / "dangling.png").symlink_to("nowhere/out.png")
    assert_refused(demo(*arguments), reason)
    assert (tmp_path / "in.png").read_bytes() == original


@pytest.mark.parametrize("side", [10_000, 60_000])
def test_decompression_bomb_is_refused(side, tmp_path):
    (tmp_path / "bomb.pgm").write_text(f"P5 {side} {side} 255 ")
    assert_refused(demo("bomb.pgm"), "more than")


def test_wrong_result_fails_and_is_not_saved(monkeypatch, tmp_path):
    monkeypatch.setitem(filters.EDGE_FILTERS, "host", lambda *arguments: None)
    assert_refused(demo("--backend", "host", "--output", "out.png"), "differs from NumPy")
    assert not (tmp_path / "out.png").exists()


def test_without_opencl_it_runs_on_host_and_reports_unusable_allocators(tmp_path):
    install_plugin(tmp_path, "camera", offering("{'camera': lambda: open('/no/camera')}"))
    done = run(COMMAND, "demo", PYTHONPATH=tmp_path, **without_drivers(tmp_path))
    assert done.returncode == 0, done.stderr
    assert re.search(r"on host, since .*install-driver", done.stdout)
    assert re.search(r"memfd +correct +yes +0 B", done.stdout)
    assert re.search(r"camera can't run here: .*/no/camera", done.stdout)
    assert "cl_mem can't run here" in done.stdout
