import collections
import json
import os
import signal
import subprocess
import sys

import numpy as np
import pytest

from installing import ROOT
from pipelines import plain_bytes
from support import eventually

# Neither has wheels for the newest Python.
onnx = pytest.importorskip("onnx")
pytest.importorskip("onnxruntime")

SIZE = "video/x-raw,width=854,height=480,framerate=30/1"
CLIP_FRAMES = 20
# The first ends, and so restarts, by itself. The second runs until it is killed.
CAMERAS = [
    f"videotestsrc pattern=red num-buffers={CLIP_FRAMES} ! {SIZE}",
    f"videotestsrc pattern=blue is-live=true ! {SIZE}",
]
COLOURS = {"camera0": [1, 0, 0], "camera1": [0, 0, 1]}


def save_model(path):
    """It gives the mean of each colour."""
    make, float32 = onnx.helper, onnx.TensorProto.FLOAT
    graph = make.make_graph(
        [make.make_node("ReduceMean", ["image"], ["means"], axes=[0, 2, 3], keepdims=0)],
        "colour",
        [make.make_tensor_value_info("image", float32, [1, 3, 224, 224])],
        [make.make_tensor_value_info("means", float32, [3])],
    )
    onnx.save(make.make_model(graph, opset_imports=[make.make_opsetid("", 13)], ir_version=8), path)


def lines_of(path):
    return list(map(json.loads, path.read_text().split("\n")[:-1])) if path.exists() else []


@pytest.mark.unified_memory
def test_no_result_is_lost_and_no_frame_copied_through_kills_and_restarts(tmp_path):
    def notes(kind):
        return [note[1:] for note in lines_of(tmp_path / "notes") if note[0] == kind]

    def runs_of(camera):
        """The process and the number of frames of each run so far."""
        published = collections.Counter((run, process) for process, _, run in notes("published"))
        return [(*key, count) for key, count in published.items() if key[0].startswith(camera)]

    def have_results(runs):
        found = {(each["run"], each["frame"]) for each in lines_of(folder / "results.jsonl")}
        return all((run, number) in found for run, _, count in runs for number in range(count))

    save_model(tmp_path / "model.onnx")
    folder, program = tmp_path / "recording", ROOT / "tests" / "watched_video_service.py"
    command = [sys.executable, program, "model.onnx", "--cameras", *CAMERAS]
    options = {"cwd": tmp_path, "stdout": subprocess.DEVNULL, "process_group": 0}
    with subprocess.Popen(command, **options) as service:
        try:
            eventually(lambda: len({note[0] for note in notes("inferred")}) == 2, 60)
            (tmp_path / "kill a worker").touch()
            eventually(lambda: runs_of("camera1") and not (tmp_path / "kill a worker").exists(), 60)
            os.kill(runs_of("camera1")[0][1], signal.SIGKILL)
            eventually(lambda: min(len(runs_of(camera)) for camera in COLOURS) > 1, 60)
            ended = [runs_of(camera)[0] for camera in COLOURS]
            eventually(lambda: have_results(ended), 60)
            eventually(lambda: len({note[0] for note in notes("inferred")}) == 3, 60)
            eventually(lambda: all(len(list(folder.glob(f"{c}*"))) > 1 for c in COLOURS), 60)
        finally:
            os.killpg(service.pid, signal.SIGKILL)

    assert ended[0][2] == CLIP_FRAMES
    for result in lines_of(folder / "results.jsonl"):
        np.testing.assert_allclose(result["output"], COLOURS[result["run"][:7]], atol=0.02)
    for run, _, count in ended:
        recorded = plain_bytes(f"filesrc location={folder}/{run}-0.mkv ! matroskademux")
        assert len(recorded) - count in (0, 1)  # The kill may come between a frame and its note.

    def places(kind):
        return {(inode, offset) for _, _, inode, offset in notes(kind)}

    assert places("converted") | places("encoded") <= places("captured")
    assert places("inferred") <= places("prepared")
    assert all(map(places, ("converted", "encoded", "inferred")))
    assert {note[2] for note in lines_of(tmp_path / "notes")} == {0}
