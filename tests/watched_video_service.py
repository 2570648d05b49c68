"""Runs examples/video_pipeline.py, and notes where each stage finds its bytes.

Each process appends to the file `notes` in the working folder. A worker that finds the file
`kill a worker` there is killed, with a frame in hand and no result for it.
"""

import contextlib
import json
import multiprocessing
import os
import signal
import sys
from pathlib import Path

import onnxruntime

from allocator_core.sharing.channel import Writer
from places import address_of, address_of_buffer, place_of

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
import video_pipeline as service

service.Gst.init([])
Gst, parse_launch = service.Gst, service.Gst.parse_launch
open_backend, publish, run = (
    service.ac.open_backend,
    Writer.publish,
    onnxruntime.InferenceSession.run,
)
backends = []


def note(kind, *values):
    copied = sum(backend.stats().copied_bytes for backend in backends)
    with open("notes", "ab", buffering=0) as notes:
        notes.write(json.dumps([kind, os.getpid(), copied, *values]).encode() + b"\n")


def watched_pipeline(description):
    def note_buffer(_, probe):
        note(kind, *place_of(address_of_buffer(probe.get_buffer())))
        return Gst.PadProbeReturn.OK

    pipeline = parse_launch(description)
    kind = "encoded" if "jpegenc" in description else "captured"
    pipeline.iterate_sources().next()[1].get_static_pad("src").add_probe(
        Gst.PadProbeType.BUFFER, note_buffer
    )
    return pipeline


def watched_backend(*arguments):
    def kernel(*source):
        def launch(size, frame, *others):
            note("converted", *place_of(address_of(frame)))
            note("prepared", *place_of(address_of(others[-1])))
            built(size, frame, *others)

        built = type(backend).kernel(backend, *source)
        return launch

    backends.append(backend := open_backend(*arguments))
    backend.kernel = kernel
    return backend


def watched_publish(writer, frame, meta):
    publish(writer, frame, meta=meta)
    if "planes" in meta:
        note("published", meta["run"])


def watched_run(session, names, inputs):
    note("inferred", *place_of(inputs["image"].ctypes.data))
    with contextlib.suppress(FileNotFoundError):
        os.remove("kill a worker")
        os.kill(os.getpid(), signal.SIGKILL)
    return run(session, names, inputs)


Gst.parse_launch, service.ac.open_backend = watched_pipeline, watched_backend
Gst.init = id  # With gst-python, a second call would put `parse_launch` back.
Writer.publish, onnxruntime.InferenceSession.run = watched_publish, watched_run

if __name__ == "__main__":
    multiprocessing.set_start_method("spawn")
    with contextlib.suppress(KeyboardInterrupt):
        service.main()
