"""The iterator over an appsink's frames."""

import ctypes
import threading
import time
from collections.abc import Callable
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
from allocator_core.system.interrupts import WhenDropped

_POLL_NANOSECONDS = 50_000_000  # GStreamer's wait ends for neither an error nor Ctrl-C.
_QUEUED_FRAMES = 2


class Listener:
    """What the streaming threads tell the iterator. GStreamer holds it, so it holds no element."""

    def __init__(self, sink: Any, pipeline: Any, backend: Backend) -> None:
        self.supply, self._pipeline = Supply(backend), pipeline.weak_ref()
        self.has_run, self.has_ended = not _is_stopped(pipeline), False
        self.error: str | None = None
        self._forks, self._bus = lifecycle.fork_count(), pipeline.get_bus()
        self._pad = sink.get_static_pad("sink")
        kind = Gst.PadProbeType.QUERY_DOWNSTREAM
        self._probe = c.add_probe(c.pointer_to(self._pad), kind, *_callback(self._on_query))
        # This signal leaves the messages on the bus, for the program's own watch.
        self._bus.enable_sync_message_emission()
        handlers = {
            b"error": self._on_error,
            b"eos": self._on_end,
            b"state-changed": self._on_state,
        }
        self._handlers = [
            c.connect(c.pointer_to(self._bus), b"sync-message::" + name, *_callback(handler), 0)
            for name, handler in handlers.items()
        ]
        if self._pad.has_current_caps():  # It plays already, so its elements must ask again.
            self._pad.push_event(Gst.Event.new_reconfigure())

    def _on_query(self, pad: int, probe: int) -> int:
        query = c.ProbeInfo.from_address(probe).data
        if c.Query.from_address(query).kind != Gst.QueryType.ALLOCATION:
            return int(Gst.PadProbeReturn.OK)
        self.supply.offer(query, takes_any_layout=not _has_libav_decoder(self._pipeline()))
        return int(Gst.PadProbeReturn.HANDLED)

    def _on_error(self, bus: int, message: int) -> None:
        self.error = self.error or c.error_text(message)

    def _on_end(self, bus: int, message: int) -> None:
        self.has_ended = True

    def _on_state(self, bus: int, message: int) -> None:
        state = ctypes.c_int()
        c.parse_state_change(message, None, ctypes.byref(state), None)
        if state.value > Gst.State.READY:
            self.has_run = True

    def has_failed(self) -> bool:
        return self.error is not None or self.supply.failure is not None

    def leave(self) -> None:
        # A raised failure holds the sink, which holds the supply where the collector can't see.
        self.supply.backend = self.supply.failure = None
        # In a child, a thread that is gone may hold GStreamer's locks.
        if self._forks == lifecycle.fork_count():
            self._pad.remove_probe(self._probe)
            for handler in self._handlers:
                self._bus.disconnect(handler)
            self._bus.disable_sync_message_emission()


class Frames:
    """Like a generator, it is over once it has ended or raised the pipeline's error."""

    def __init__(self, appsink: Any, backend: Backend, pipeline: Any) -> None:
        if not _is_a(appsink, GstApp.AppSink):
            raise TypeError(f"frames takes an appsink element, not {appsink!r}")
        require_backend(backend)
        self._converter = Converter(backend)
        # None once it is over, as a stopped sink may still hold a buffer
        self._elements: tuple[Any, Any] | None = appsink, _pipeline_of(appsink, pipeline)
        self._turn = threading.RLock()  # An appsink loses wake-ups if several threads wait on it.
        self._pointer, self._backend = c.pointer_to(appsink), backend
        # Left alone, a sink would keep the newest buffer, and queue others until memory ran out.
        self._left_before_error = appsink.props.max_buffers or _QUEUED_FRAMES
        appsink.props.max_buffers, appsink.props.enable_last_sample = self._left_before_error, False
        self._forks, self._listener = lifecycle.fork_count(), Listener(*self._elements, backend)
        self._leave = WhenDropped(self, self._listener.leave)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Frame:
        if self._forks != lifecycle.fork_count():
            raise SharingError("a pipeline doesn't survive a fork. Start one in this process.")
        with self._turn:
            return self._wait_for_frame()

    def _wait_for_frame(self) -> Frame:
        listener = self._listener
        while (elements := self._elements) is not None:
            has_failed = listener.has_failed()
            if has_failed:  # The frames that were queued by then come first.
                self._left_before_error -= 1
            if self._left_before_error >= 0:
                loan = callbacks.pull(self._pointer, 0 if has_failed else _POLL_NANOSECONDS)
                if loan is not None:
                    if listener.supply.failure is None or _is_on_blocks(loan):
                        return self._converter.frame_of(loan)
                    has_failed = True  # This is the frame that the backend had no memory for.
            if has_failed:
                try:
                    raise listener.supply.failure or SharingError(listener.error)
                finally:
                    self._end()
            require_backend(self._backend)
            if self._has_ended(*elements) and not listener.has_failed():
                self._end()
        raise StopIteration

    def _has_ended(self, sink: Any, pipeline: Any) -> bool:
        """No frame came. The stream may have ended, or not begun."""
        is_on = not _is_stopped(sink)
        if is_on and not sink.props.eos:
            return False
        # After a restart through READY, `eos` is the last run's until the new stream arrives.
        if is_on and sink.get_static_pad("sink").get_sticky_event(Gst.EventType.EOS, 0) is not None:
            return True
        time.sleep(0.002)  # Such a sink, or one that is off, doesn't wait for a sample.
        # `playbin` leaves its sink off if there is no video.
        has_ended = self._listener.has_ended or (self._listener.has_run and _is_stopped(pipeline))
        return has_ended and not is_on

    def _end(self) -> None:
        self._elements = None
        self._leave()


def _is_on_blocks(loan: callbacks.Loan) -> bool:
    return all(isinstance(holder, callbacks.BlockUse) for _, holder in loan.owners)


def _callback(handler: Callable[[int, int], object]) -> tuple[int, int, int]:
    return callbacks.HANDLE, callbacks.hold(handler), callbacks.DROP


def _is_stopped(element: Any) -> bool:
    _, state, pending = element.get_state(0)
    return bool(max(state, pending) <= Gst.State.READY)


def _is_a(element: Any, kind: Any) -> bool:
    """`isinstance` fails for an element that was made before its class's module was imported."""
    return isinstance(element, Gst.Element) and element.__gtype__.is_a(kind.__gtype__)


def _pipeline_of(sink: Any, named: Any) -> Any:
    element = sink if named is None else named
    while isinstance(element, Gst.Element) and (parent := element.get_parent()) is not None:
        element = parent
    if not isinstance(element, Gst.Pipeline):
        raise ValueError(
            f"frames must hear the errors of the appsink's pipeline, and {element!r} is in none. "
            "Add it to one first, or for a playbin's sink pass pipeline=playbin."
        )
    return element


def _has_libav_decoder(pipeline: Any) -> bool:
    """Such a decoder copies each reference frame once, into GStreamer's memory if it may pad rows.

    If it must keep to the default layout, that one copy goes into the backend's memory.
    """
    found: list[Any] = []
    if pipeline is not None:
        elements = pipeline.iterate_recurse()
        while elements.foreach(found.append) == Gst.IteratorResult.RESYNC:
            elements.resync()
    decoders = (each for each in found if _is_a(each, GstVideo.VideoDecoder))
    return any(decoder.__gtype__.name.startswith("avdec_") for decoder in decoders)
