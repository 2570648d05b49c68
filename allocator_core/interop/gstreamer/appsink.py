"""The iterator over an appsink's frames."""

import threading
import time
import weakref
from typing import Any, Self

from allocator_core.backends.base import Backend
from allocator_core.errors import SharingError
from allocator_core.interop.gstreamer import callbacks
from allocator_core.interop.gstreamer import library as c
from allocator_core.interop.gstreamer.allocator import Supply
from allocator_core.interop.gstreamer.library import Gst, GstApp, GstVideo
from allocator_core.interop.gstreamer.samples import Converter
from allocator_core.sharing.backends import require_backend
from allocator_core.sharing.channel.frames import Frame
from allocator_core.system import lifecycle

_POLL_NANOSECONDS = 50_000_000  # GStreamer's wait ends for neither an error nor Ctrl-C.
_QUEUED_FRAMES = 2


class Listener:
    """What the streaming threads tell the iterator. GStreamer holds it, so it holds no element."""

    def __init__(self, sink: Any, backend: Backend) -> None:
        self.supply, self._sink = Supply(backend), sink.weak_ref()
        self.has_run = False
        self.error: str | None = None
        self._bus: Any = None
        self._handler = 0

    def on_query(self, pad: int, probe: int, _: int) -> int:
        query = c.ProbeInfo.from_address(probe).data
        if c.Query.from_address(query).kind != Gst.QueryType.ALLOCATION:
            return int(Gst.PadProbeReturn.OK)
        self.has_run = True
        self.supply.offer(query, takes_any_layout=not _has_libav_decoder(_top_of(self._sink())))
        return int(Gst.PadProbeReturn.HANDLED)

    def watch(self, element: Any) -> None:
        """Hear of errors without taking them from the program's own watch on the bus."""
        element = _top_of(element)
        # A sink that was given to `playbin` joins the pipeline only once that plays.
        if self._bus is None and isinstance(element, Gst.Pipeline):
            bus = element.get_bus()
            bus.enable_sync_message_emission()
            data = callbacks.HANDLE, callbacks.hold(self._on_error), callbacks.DROP
            self._handler = c.connect(c.pointer_to(bus), b"sync-message::error", *data, 0)
            self._bus = bus

    def _on_error(self, bus: int, message: int, _: int) -> None:
        self.error = self.error or c.error_text(message)

    def has_failed(self) -> bool:
        return self.error is not None or self.supply.failure is not None

    def leave(self, pad: Any, probe: int, forks: int) -> None:
        self.supply.backend = None
        if forks == lifecycle.fork_count():  # In a child, a thread that is gone may hold its locks.
            pad.remove_probe(probe)
            if self._bus is not None:
                self._bus.disconnect(self._handler)
                self._bus.disable_sync_message_emission()


class Frames:
    """Like a generator, it is over once it has ended or raised the pipeline's error."""

    def __init__(self, appsink: Any, backend: Backend) -> None:
        if not _is_a(appsink, GstApp.AppSink):
            raise TypeError(f"frames takes an appsink element, not {appsink!r}")
        require_backend(backend)
        self._converter = Converter(backend)
        self._turn = threading.RLock()  # An appsink loses wake-ups if several threads wait on it.
        self._sink: Any = appsink  # None once it is over, as a stopped sink may still hold a buffer
        self._pointer, self._backend = c.pointer_to(appsink), backend
        self._forks, self._listener = lifecycle.fork_count(), Listener(appsink, backend)
        # Left alone, a sink would keep the newest buffer, and queue others until memory ran out.
        self._left_before_error = appsink.props.max_buffers or _QUEUED_FRAMES
        appsink.props.max_buffers, appsink.props.enable_last_sample = self._left_before_error, False
        pad = appsink.get_static_pad("sink")
        data = callbacks.HANDLE, callbacks.hold(self._listener.on_query), callbacks.DROP
        probe = c.add_probe(c.pointer_to(pad), Gst.PadProbeType.QUERY_DOWNSTREAM, *data)
        self._leave = weakref.finalize(self, self._listener.leave, pad, probe, self._forks)
        self._leave.atexit = False
        self._listener.watch(appsink)
        if pad.has_current_caps():  # It plays already, so its elements must ask again.
            self._listener.has_run = True
            pad.push_event(Gst.Event.new_reconfigure())

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Frame:
        if self._forks != lifecycle.fork_count():
            raise SharingError("a pipeline doesn't survive a fork. Start one in this process.")
        with self._turn:
            return self._wait_for_frame()

    def _wait_for_frame(self) -> Frame:
        listener = self._listener
        while (sink := self._sink) is not None:
            has_failed = listener.has_failed()
            if has_failed:  # The frames that were queued by then come first.
                self._left_before_error -= 1
            if self._left_before_error >= 0:
                loan = callbacks.pull(self._pointer, 0 if has_failed else _POLL_NANOSECONDS)
                if loan is not None:
                    listener.has_run = True
                    return self._converter.frame_of(loan)
            if has_failed:
                self._end()
                raise listener.supply.failure or SharingError(listener.error)
            self._look_around(sink)
        raise StopIteration

    def _look_around(self, sink: Any) -> None:
        """No frame came. The stream may have ended, or not begun."""
        require_backend(self._backend)
        self._listener.watch(sink)
        # A sink that is off says that it is at the end, and doesn't wait for a sample.
        is_off = sink.get_state(0).state == Gst.State.NULL
        if is_off and not self._listener.has_run:
            time.sleep(0.002)
        elif sink.props.eos and not self._listener.has_failed():
            self._end()

    def _end(self) -> None:
        self._sink = None
        self._leave()


def _is_a(element: Any, kind: Any) -> bool:
    """`isinstance` fails for an element that was made before its class's module was imported."""
    return isinstance(element, Gst.Element) and element.__gtype__.is_a(kind.__gtype__)


def _top_of(element: Any) -> Any:
    while (parent := element.get_parent()) is not None:
        element = parent
    return element


def _has_libav_decoder(pipeline: Any) -> bool:
    """Such a decoder copies each reference frame once, into GStreamer's memory if it may pad rows.

    If it must keep to the default layout, that one copy goes into the backend's memory.
    """
    found: list[Any] = []
    if isinstance(pipeline, Gst.Bin):
        elements = pipeline.iterate_recurse()
        while elements.foreach(found.append) == Gst.IteratorResult.RESYNC:
            elements.resync()
    decoders = (each for each in found if _is_a(each, GstVideo.VideoDecoder))
    return any(decoder.__gtype__.name.startswith("avdec_") for decoder in decoders)
