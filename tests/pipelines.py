"""What the tests of GStreamer share. Importing it skips them where there is none."""

import contextlib
import os

import numpy as np
import pytest

import allocator_core as ac
from allocator_core.interop.gstreamer import frames

try:
    from allocator_core.interop.gstreamer.library import Gst, GstAllocators, GstVideo
except ac.BackendUnavailableError as error:
    if os.environ.get("REQUIRE_GSTREAMER"):
        raise
    pytest.skip(str(error), allow_module_level=True)

__all__ = ["Gst", "GstAllocators", "GstVideo"]
SINK = "appsink name=sink sync=false"
# Through a decoder that pads its planes, and reads earlier frames again.
RECODING = "avenc_mpeg4 ! avdec_mpeg4"
PATIENCE = 60 * Gst.SECOND


def source(count=6, name="NV12", width=64, height=48, options=""):
    """Colour bars that move, so that each frame differs from the one before."""
    caps = f"video/x-raw,format={name},width={width},height={height}"
    return f"videotestsrc name=source num-buffers={count} horizontal-speed=3 {options} ! {caps}"


@contextlib.contextmanager
def playing(description, backend, prepare=None):
    """Yields the frames, and the pipeline that ends in `description`'s last element."""
    pipeline = Gst.parse_launch(f"{description} ! {SINK}")
    stream = frames(pipeline.get_by_name("sink"), backend)
    if prepare:
        prepare(pipeline)
    pipeline.set_state(Gst.State.PLAYING)
    try:
        yield stream, pipeline
    finally:
        pipeline.set_state(Gst.State.NULL)


def plain_bytes(description, prepare=None):
    """Each buffer as GStreamer alone gives it. With no video meta, that is the default layout."""
    pipeline = Gst.parse_launch(f"{description} ! {SINK}")
    if prepare:
        prepare(pipeline)
    pipeline.set_state(Gst.State.PLAYING)
    found = []
    while sample := pipeline.get_by_name("sink").try_pull_sample(PATIENCE):
        buffer = sample.get_buffer()
        found.append(np.frombuffer(buffer.extract_dup(0, buffer.get_size()), np.uint8))
    pipeline.set_state(Gst.State.NULL)
    return found


def rows(data, offset, stride, height, used):
    return np.lib.stride_tricks.as_strided(data[offset:], (height, used), (stride, 1))


def feed(buffers, caps):
    """A `prepare` that queues these at `appsrc name=source`, and then ends the stream."""

    def prepare(pipeline):
        element = pipeline.get_by_name("source")
        element.props.caps, element.props.format = Gst.Caps.from_string(caps), Gst.Format.TIME
        pipeline.set_state(Gst.State.PAUSED)
        for buffer in buffers:
            element.emit("push-buffer", buffer)
        element.emit("end-of-stream")

    return prepare
