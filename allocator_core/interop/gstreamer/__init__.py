"""Video frames from and to GStreamer, with no copy. All but `planes` need the `gstreamer` extra."""

from collections.abc import Iterator
from typing import Any

from allocator_core.backends.base import Backend
from allocator_core.interop.gstreamer.layout import planes
from allocator_core.regions.region import MemoryRegion
from allocator_core.sharing.channel.frames import Frame
from allocator_core.tensors.tensor import Tensor

__all__ = ["frames", "planes", "to_buffer"]


def frames(appsink: Any, backend: Backend, *, pipeline: Any = None) -> Iterator[Frame]:
    """The raw video from `appsink`, as read-only tensors. Call it before the pipeline plays.

    Upstream elements then allocate from `backend`, and a source's own dma-bufs are imported.
    The end of the stream ends the iterator, and a pipeline's error raises `SharingError`.
    Name the `pipeline` if the sink isn't in it yet, as with the `video-sink` of a `playbin`.
    """
    from allocator_core.interop.gstreamer.appsink import Frames

    return Frames(appsink, backend, pipeline)


def to_buffer(tensor: Tensor | MemoryRegion, *, keep_layout: bool = False) -> Any:
    """A `Gst.Buffer` on the same memory, which it holds as a view until GStreamer is done.

    A frame that began in `frames` brings its timestamp. If it is padded more than its caps say, it
    goes by one counted copy, or with `keep_layout` as it is, for an element that reads video meta.
    """
    from allocator_core.interop.gstreamer.memory import buffer_on

    return buffer_on(tensor, keep_layout)
