"""Decode, infer and record in three processes: `video_pipeline.py CLIP MODEL.onnx`.

    decode, preprocess --- "frames": NV12, every one -------------------------> record
              `--- "inputs": the newest ---> infer --- "results": any shape ---^

The model takes one float image, 1 x 3 x height x width, in RGB from 0 to 1. The clip may change its
resolution. Kill the inference process, whose id is printed: the decoder waits while it restarts,
and the recording misses nothing. It needs `pip install av onnxruntime`.
"""

import argparse
import json
import multiprocessing
import multiprocessing.connection
import os
import sys
from fractions import Fraction
from pathlib import Path

import av
import numpy as np

import allocator_core as ac

PATIENCE = 120  # seconds; a driver's first build can be slow
LAST_RESULT_SECONDS = 10
MOST_RESTARTS = 5
TICK = Fraction(1, 10**9)
PREPROCESS = """
kernel void preprocess(global const uchar *nv12, int width, int height, global float *rgb) {
    int x = get_global_id(0), y = get_global_id(1);
    int columns = get_global_size(0), rows = get_global_size(1);
    int column = x * width / columns, row = y * height / rows;
    int pair = (height + row / 2) * width + column / 2 * 2;
    float luma = 1.164f * (nv12[row * width + column] - 16);
    float u = nv12[pair] - 128, v = nv12[pair + 1] - 128;
    float3 colour = luma + (float3)(1.596f * v, -0.392f * u - 0.813f * v, 2.017f * u);  // BT.601
    colour = clamp(colour / 255, 0.0f, 1.0f);
    rgb[y * columns + x] = colour.x;
    rgb[(rows + y) * columns + x] = colour.y;
    rgb[(2 * rows + y) * columns + x] = colour.z;
}
"""


def open_model(path):
    import onnxruntime

    return onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])


def rows_of(plane, width):
    """A decoder pads its rows."""
    return np.frombuffer(plane, np.uint8).reshape(-1, plane.line_size)[: plane.height, :width]


def decode(prefix, clip, input_shape):
    with (
        av.open(clip) as container,
        ac.open_backend("opencl", "memfd") as backend,
        ac.Channel.create(f"{prefix}/frames", backend, dtype=np.uint8, min_readers=1) as frames,
        ac.Channel.create(f"{prefix}/inputs", backend, input_shape, "f4", min_readers=1) as inputs,
    ):
        preprocess = backend.kernel(PREPROCESS, "preprocess")
        number, rate = -1, container.streams.video[0].guessed_rate or 30
        for number, picture in enumerate(container.decode(video=0)):
            width, height = picture.width & ~1, picture.height & ~1
            planes = picture.reformat(width, height, "nv12").planes
            frame = frames.borrow(PATIENCE, shape=(height * 3 // 2, width))
            with frame.map("discard") as nv12:
                nv12[:height], nv12[height:] = (rows_of(plane, width) for plane in planes)
            rgb = inputs.borrow(PATIENCE)
            preprocess((input_shape[3], input_shape[2]), frame, width, height, rgb)
            timestamp = round(number / Fraction(rate) / TICK)
            inputs.publish(rgb, meta={"frame": number}, timestamp=timestamp)
            frames.publish(frame, timestamp=timestamp)
        inputs.wait_for_readers(1, PATIENCE)  # A stage that is restarting must learn of the end.
    print(f"decoded {number + 1} frames", flush=True)


def infer(prefix, model):
    session = open_model(model)
    with (
        ac.open_backend("host", "memfd") as backend,
        ac.Channel.create(f"{prefix}/results", backend, slots=16, min_readers=1) as results,
        ac.Channel.open(f"{prefix}/inputs", backend, PATIENCE, latest=True) as inputs,
    ):
        print(f"inference runs in process {os.getpid()}", flush=True)
        for frame in inputs:
            with frame.map("r") as rgb:
                output = session.run(None, {session.get_inputs()[0].name: rgb})[0]
            result = results.borrow(PATIENCE, shape=output.shape, dtype=output.dtype)
            result.copy_from(output)
            results.publish(result, meta=frame.meta, timestamp=frame.timestamp)


class Recording:
    """A lossless file for each run of frames of one size."""

    def __init__(self, folder):
        self.folder, self.file, self.shape = folder, None, None

    def add(self, frame):
        if frame.shape != self.shape:
            self.close()
            self.file = av.open(self.folder / f"from-{frame.number:06}.mkv", "w")
            self.stream, self.shape = self.file.add_stream("ffv1"), frame.shape
            self.stream.width, self.stream.height = frame.shape[1], frame.shape[0] * 2 // 3
            self.stream.codec_context.time_base = Fraction(1, 1000)
        picture = av.VideoFrame.from_ndarray(frame.numpy(), "nv12")
        picture.pts, picture.time_base = frame.timestamp, TICK
        self.file.mux(self.stream.encode(picture))

    def close(self):
        if self.file is not None:
            self.file.mux(self.stream.encode())
            self.file.close()


def log_results(results, log, timeout):
    try:
        while True:
            result = results.receive(timeout)
            print(json.dumps(result.meta | {"output": result.numpy().tolist()}), file=log)
    except (TimeoutError, EOFError):
        log.flush()


def record(prefix, folder):
    recording, count = Recording(folder), 0
    with (
        ac.open_backend("host") as backend,
        ac.Channel.open(f"{prefix}/results", backend, PATIENCE, reconnect=True) as results,
        ac.Channel.open(f"{prefix}/frames", backend, PATIENCE) as frames,
        (folder / "results.jsonl").open("w") as log,
    ):
        for frame in frames:
            recording.add(frame)
            count += 1
            log_results(results, log, 0)
        recording.close()
        log_results(results, log, LAST_RESULT_SECONDS)
    print(f"recorded {count} frames in {folder}", flush=True)


def supervise(stages):
    """Run each stage in a process, and restart the inference when it is killed."""
    running, restarts = {}, 0

    def start(stage):
        process = multiprocessing.get_context("spawn").Process(target=stage, args=stages[stage])
        process.start()
        running[process.sentinel] = stage, process

    try:
        for stage in stages:
            start(stage)
        while running:
            stage, process = running.pop(multiprocessing.connection.wait(running)[0])
            process.join()
            if stage is infer and process.exitcode < 0 and restarts < MOST_RESTARTS:
                restarts += 1
                if any(other is decode for other, _ in running.values()):
                    start(stage)
            elif process.exitcode:
                sys.exit(f"the {stage.__name__} stage ended with status {process.exitcode}")
    finally:
        for _, process in running.values():
            process.kill()


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition(":")[0])
    parser.add_argument("clip")
    parser.add_argument("model")
    parser.add_argument("--output", type=Path, default=Path("recording"), help="a folder")
    arguments = parser.parse_args()
    for path in (arguments.clip, arguments.model):
        if not os.path.exists(path):
            parser.error(f"there is no file {path}")
    # An axis that the model leaves open has a name, or None.
    given = open_model(arguments.model).get_inputs()[0].shape
    if len(given) != 4:
        parser.error(f"the model must take an image of 1 x 3 x height x width, not {given}")
    shape = (1, 3, *(extent if isinstance(extent, int) else 224 for extent in given[2:]))
    arguments.output.mkdir(parents=True, exist_ok=True)
    prefix = f"video-{os.getpid()}"
    supervise(
        {
            decode: (prefix, arguments.clip, shape),
            infer: (prefix, arguments.model),
            record: (prefix, arguments.output),
        }
    )


if __name__ == "__main__":
    main()
