import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from support import eventually

EXAMPLE = Path(__file__).parents[2] / "examples" / "video_pipeline.py"
SIZES = [(160, 120)] * 200 + [(320, 180)] * 40

# Neither has wheels for the newest Python.
onnx = pytest.importorskip("onnx")
pytest.importorskip("onnxruntime")


def encoded_clip():
    """One piece for each frame. Frame n is a grey of n, and the stream changes its size."""
    import av

    pieces = []
    for number, (width, height) in enumerate(SIZES):
        encoder = av.CodecContext.create("mpeg2video", "w")
        encoder.width, encoder.height, encoder.pix_fmt = width, height, "yuv420p"
        encoder.framerate, encoder.options = 25, {"flags": "+low_delay"}
        pixels = np.full((height, width, 3), number, np.uint8)
        picture = av.VideoFrame.from_ndarray(pixels, "rgb24").reformat(format="yuv420p")
        pieces.append(b"".join(map(bytes, [*encoder.encode(picture), *encoder.encode()])))
    return pieces


def save_model(path):
    """It gives the mean of each colour, or no row at all for a dark image."""
    make, float32 = onnx.helper, onnx.TensorProto.FLOAT
    nodes = [
        make.make_node("ReduceMean", ["image"], ["means"], axes=[2, 3], keepdims=0),
        make.make_node("ReduceMax", ["means"], ["brightest"], axes=[1], keepdims=0),
        make.make_node("Greater", ["brightest", "dark"], ["is_bright"]),
        make.make_node("Compress", ["means", "is_bright"], ["found"], axis=0),
    ]
    graph = make.make_graph(
        nodes,
        "brightness",
        [make.make_tensor_value_info("image", float32, [1, 3, 32, 48])],
        [make.make_tensor_value_info("found", float32, [None, 3])],
        [make.make_tensor("dark", float32, [], [0.3])],
    )
    onnx.save(make.make_model(graph, opset_imports=[make.make_opsetid("", 13)], ir_version=8), path)


def test_the_recorder_gets_every_frame_through_a_new_size_and_a_killed_stage(tmp_path):
    import av

    clip, model, folder = tmp_path / "clip.m2v", tmp_path / "model.onnx", tmp_path / "recording"
    save_model(model)
    pieces, log = encoded_clip(), folder / "results.jsonl"
    os.mkfifo(clip)  # so that the kill comes in the middle of the clip, however quick the stages
    command = [sys.executable, EXAMPLE, clip, model, "--output", folder]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, process_group=0) as pipeline:
        try:
            with clip.open("wb", buffering=0) as camera:
                camera.write(b"".join(pieces[:180]))  # The decoder looks 5 s ahead.
                first = int(pipeline.stdout.readline().split()[-1])
                eventually(lambda: log.exists() and log.stat().st_size, 60)
                os.kill(first, signal.SIGKILL)
                second = int(pipeline.stdout.readline().split()[-1])
                camera.write(b"".join(pieces[180:]))
            printed = pipeline.communicate(timeout=60)[0]
        finally:
            if pipeline.poll() is None:
                os.killpg(pipeline.pid, signal.SIGKILL)
    assert (pipeline.returncode, first != second) == (0, True)
    assert "recorded 240 frames" in printed
    recorded = []
    for path in sorted(folder.glob("*.mkv")):
        with av.open(path) as file:
            recorded += [picture.to_ndarray(format="rgb24") for picture in file.decode(video=0)]
    assert [pixels.shape[1::-1] for pixels in recorded] == SIZES
    np.testing.assert_allclose([pixels.mean() for pixels in recorded], range(240), atol=3)
    results = [json.loads(line) for line in log.read_text().splitlines()]
    assert results[-1]["frame"] == 239
    for result in results:
        grey = result["frame"] / 255
        if abs(grey - 0.3) > 0.02:
            np.testing.assert_allclose(result["output"], [[grey] * 3] * (grey > 0.3), atol=0.02)
