"""Two cameras, an OpenCL step, two ONNX workers and an encoder: `video_pipeline.py MODEL.onnx`.

    camera --+--> preprocess --- "inputs" ---+--> worker --+--> results.jsonl
    camera --+--> encode --> *.mkv           `--> worker --'

Each stage is a process, and no frame is copied between them. Kill a camera or a worker: it starts
again, and every frame still gets its result, at worst twice. Ctrl-C ends the service. The model
takes 1 x 3 x 224 x 224 floats, RGB from 0 to 1. Install the `gstreamer` and `onnxruntime` extras.
"""

import argparse
import asyncio
import atexit
import contextlib
import json
import multiprocessing
import os
import time
from pathlib import Path

import gi
import numpy as np

import allocator_core as ac
from allocator_core.interop.gstreamer import frames, to_buffer

gi.require_version("Gst", "1.0")
from gi.repository import Gst  # noqa: E402

SIDE, NV12 = 224, "video/x-raw,format=NV12"
ENCODER = """appsrc name=in format=time
    caps=video/x-raw,format=NV12,width={width},height={height},framerate=0/1 ! jpegenc
    ! matroskamux streamable=true ! filesink location="{to}/{run}-{n}.mkv" """
PREPROCESS = """
kernel void to_rgb(global const uchar *nv12, int width, int height,
                   int y_start, int y_stride, int uv_start, int uv_stride, global float *rgb) {
    int x = get_global_id(0), y = get_global_id(1), side = get_global_size(0);
    int row = y * height / side, column = x * width / side;
    global const uchar *pair = nv12 + uv_start + row / 2 * uv_stride + column / 2 * 2;
    float grey = 1.164f * (nv12[y_start + row * y_stride + column] - 16);
    float u = pair[0] - 128, v = pair[1] - 128;
    float colour[] = {1.596f * v, -0.392f * u - 0.813f * v, 2.017f * u};  // BT.601
    for (int c = 0; c < 3; c++)
        rgb[(c * side + y) * side + x] = clamp((grey + colour[c]) / 255, 0.0f, 1.0f);
}
"""


def camera(name, source):
    pipeline = Gst.parse_launch(f"{source} ! videoconvert ! appsink name=sink caps={NV12}")
    atexit.register(pipeline.set_state, Gst.State.NULL)
    backend, run = ac.open_backend("host", "memfd"), f"{name.rpartition('/')[2]}-{time.time_ns()}"
    # A real camera's dma-bufs can't be sealed against writing, so the readers must be trusted.
    with ac.Channel.create(name, backend, min_readers=2, trust_readers=True) as channel:
        stream = frames(pipeline.get_by_name("sink"), backend)
        pipeline.set_state(Gst.State.PLAYING)
        for frame in stream:
            channel.publish(frame, meta=frame.meta | {"run": run})


async def follow(cameras, backend, consumer):
    readers = [ac.Channel.open(name, backend, reconnect="always") for name in cameras]
    await asyncio.gather(*map(consumer, readers))


def preprocess(cameras, inputs):
    backend = ac.open_backend("opencl", "memfd")
    to_rgb = backend.kernel(PREPROCESS, "to_rgb")
    channel = ac.Channel.create(inputs, backend, (1, 3, SIDE, SIDE), np.float32, min_readers=1)

    async def convert(reader):
        async for frame in reader:
            meta, rgb = frame.meta, channel.borrow()
            layout = [n for plane in meta["planes"] for n in (plane["offset"], plane["strides"][0])]
            to_rgb((SIDE, SIDE), frame, meta["width"], meta["height"], *layout, rgb)
            channel.publish(rgb, meta={"run": meta["run"], "frame": frame.number})

    asyncio.run(follow(cameras, backend, convert))


def work(inputs, model, folder):
    import onnxruntime

    session = onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"])
    reader = ac.Channel.open(inputs, ac.open_backend("host"), group="workers", reconnect="always")
    with (folder / "results.jsonl").open("ab", buffering=0) as log:
        for frame in reader:
            output = session.run(None, {session.get_inputs()[0].name: np.asarray(frame)})[0]
            log.write(f"{json.dumps(frame.meta | {'output': output.tolist()})}\n".encode())
            frame.free()  # If this process dies any sooner, the frame goes to the other worker.


def encode(cameras, folder):
    async def record(reader):
        with contextlib.ExitStack() as file:
            meta = None
            async for frame in reader:
                if meta != (meta := frame.meta):  # A new run or size starts a new file.
                    file.close()
                    pipeline = Gst.parse_launch(ENCODER.format(**meta, to=folder, n=frame.number))
                    pipeline.set_state(Gst.State.PLAYING)
                    file.callback(finish, pipeline)
                pipeline.get_by_name("in").emit("push-buffer", to_buffer(frame, keep_layout=True))
                if failure := pipeline.get_bus().pop_filtered(Gst.MessageType.ERROR):
                    raise failure.parse_error()[0]

    asyncio.run(follow(cameras, ac.open_backend("host"), record))


def finish(pipeline):
    pipeline.get_by_name("in").emit("end-of-stream")
    pipeline.get_bus().timed_pop_filtered(10 * Gst.SECOND, Gst.MessageType.EOS)
    pipeline.set_state(Gst.State.NULL)


def serve(stage, *arguments):
    Gst.init([])
    print(f"{stage.__name__} runs in process {os.getpid()}", flush=True)
    with contextlib.suppress(KeyboardInterrupt):
        stage(*arguments)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition(":")[0])
    parser.add_argument("model", type=Path)
    parser.add_argument("--cameras", nargs="+", default=["videotestsrc is-live=true"] * 2)
    parser.add_argument("--output", type=Path, default=Path("recording"), help="a folder")
    options, inputs = parser.parse_args(), f"video-{os.getpid()}/inputs"
    if not options.model.is_file():
        parser.error(f"there is no file {options.model}")
    options.output.mkdir(parents=True, exist_ok=True)
    cameras = [f"video-{os.getpid()}/camera{n}" for n in range(len(options.cameras))]
    stages = [(camera, *each) for each in zip(cameras, options.cameras, strict=True)]
    stages += [(preprocess, cameras, inputs), (encode, cameras, options.output)]
    stages += [(work, inputs, options.model, options.output)] * 2
    processes = [None] * len(stages)
    while True:
        for index, process in enumerate(processes):
            if process is None or not process.is_alive():
                processes[index] = multiprocessing.Process(target=serve, args=stages[index])
                processes[index].start()
        time.sleep(0.5)


if __name__ == "__main__":
    multiprocessing.set_start_method("spawn")
    with contextlib.suppress(KeyboardInterrupt):
        main()
