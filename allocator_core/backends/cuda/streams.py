"""Which of CUDA's streams exist and have which lanes, and which graphs hold memory."""

import dataclasses
import threading
import time
from collections.abc import Hashable, Iterator

from allocator_core.backends.cuda.c_calls import GraphCount, key_of
from allocator_core.backends.cuda.gpu import Gpu, Marks
from allocator_core.pool.lanes import Lane, Lanes, bit_of

_PER_THREAD = 2  # the handle of the calling thread's default stream
LASTING, FOREIGN = object(), object()
# Whether a capture on a foreign stream has ended can't be asked, so it is given this long.
_CAPTURE_SECONDS = 30


@dataclasses.dataclass(eq=False)
class Stream:
    key: int
    handle: int
    holder: object
    is_recent: bool = True
    capturing_until: float = 0
    graph: "Graph | None" = None  # of that capture, once it is known

    def may_be_capturing(self) -> bool:
        """For a foreign stream. A capture is over by the time its graph has gone."""
        has_graph_gone = self.graph is not None and not self.graph.count
        return self.capturing_until > time.monotonic() and not has_graph_gone

    @property
    def marked(self) -> int:
        """Where its events go. Stream 0 waits for each thread's default stream."""
        return 0 if self.handle == _PER_THREAD else self.handle


@dataclasses.dataclass(eq=False)
class Graph:
    """One captured graph, or all that share one of PyTorch's pools."""

    count: GraphCount = dataclasses.field(default_factory=GraphCount)
    captures: set[int] = dataclasses.field(default_factory=set)
    kept: list[int] = dataclasses.field(default_factory=list)  # older blocks, freed in the capture


class StreamLane(Lane):
    """A graph's lane serves only that graph. It keeps its `graph` after the graph has ended."""

    def __init__(self, lanes: Lanes, band: int, stream: Stream, graph: Graph | None) -> None:
        super().__init__(lanes, band, stream.key, graph is None)
        self.band, self.stream, self.graph = band, stream, graph

    @property
    def is_held(self) -> bool:
        return self.graph is not None and bool(self.graph.count)


class Streams:
    """Callers hold the pool's lock, except that finalisers may call `named` and `graph_on`."""

    def __init__(self, lanes: Lanes, gpu: Gpu) -> None:
        self._lanes, self._gpu = lanes, gpu
        self._streams = {0: Stream(0, 0, LASTING)}
        self._by_user: dict[tuple[int, Stream, Graph | None], StreamLane] = {}
        self.graphs: dict[Hashable, Graph] = {}

    def named(self, handle: int, holder: object) -> Stream:
        """`holder` keeps the handle valid, unless that is LASTING or FOREIGN.

        A foreign stream may be destroyed at any time, and the driver then crashes on its handle.
        """
        key = key_of(handle)
        if handle == _PER_THREAD:
            holder = threading.current_thread()
        stream = self._streams.setdefault(key, Stream(key, handle, holder))
        stream.is_recent = True
        if stream.holder is not LASTING and (holder is LASTING or holder is FOREIGN):
            stream.holder = holder
        return stream

    def note_capture(self, stream: Stream, is_on: bool) -> None:
        stream.capturing_until = time.monotonic() + _CAPTURE_SECONDS if is_on else 0
        stream.graph = None

    def graph_on(self, stream: Stream, shared_pool: Hashable = None) -> Graph | None:
        """What the stream is being captured into, if anything."""
        capture = self._gpu.capture_on(stream.handle) if stream.handle else None
        self.note_capture(stream, capture is not None)
        if capture is None:
            return None
        number, handle = capture
        graph = self.graphs.get(shared_pool or number) or Graph()
        if number not in graph.captures:
            self._gpu.tie_to_graph(handle, graph.count)
            graph.captures.add(number)
        self.graphs[shared_pool or number] = stream.graph = graph
        return graph

    def lane(self, band: int, stream: Stream, graph: Graph | None) -> StreamLane:
        if (user := (band, stream, graph)) not in self._by_user:
            self._by_user[user] = StreamLane(self._lanes, *user)
        return self._by_user[user]

    def lanes(self) -> list[StreamLane]:
        """Those that no graph holds."""
        return [lane for lane in self._by_user.values() if not lane.is_held]

    def all(self) -> list[Stream]:
        return list(self._streams.values())

    def with_bits(self, bits: int) -> list[Stream]:
        return [stream for stream in self.all() if bit_of(stream.key) & bits]

    def users_of(self, lane: StreamLane) -> list[Stream]:
        """A graph's results are read on any stream, and PyTorch asks for no `record_stream`."""
        return [lane.stream] if lane.graph is None else self.all()

    def mark(self, streams: list[Stream]) -> Marks | None:
        """None if a capture is in the way."""
        owned = [stream for stream in streams if stream.holder is not FOREIGN]
        has_foreign = len(owned) < len(streams)
        if has_foreign and self.is_capturing():
            return None
        # The context's event would leave out the streams of other GPUs.
        marks = self._gpu.mark_streams({stream.marked for stream in owned})
        if has_foreign and marks is not None:
            marks.events.append(self._gpu.mark())
        return marks

    def is_capturing(self) -> bool:
        return any(
            stream.may_be_capturing()
            if stream.holder is FOREIGN
            else self._gpu.is_capturing(stream.marked)
            for stream in self.all()
        )

    def end_graphs(self) -> Iterator[int]:
        """Forget those that have gone, and yield the addresses that they kept."""
        for key, graph in list(self.graphs.items()):
            if not graph.count:
                del self.graphs[key]
                kept, graph.kept = graph.kept, []  # A finaliser may yet bring the graph back.
                yield from kept

    def prune(self) -> bool:
        """Let go of empty lanes, and of streams that were unused since the last call.

        Tell whether a later call may let go of more.
        """
        for user, lane in list(self._by_user.items()):
            if not lane.is_held and lane.unroute():
                del self._by_user[user]
        in_use, is_any_left = {lane.stream for lane in self._by_user.values()}, False
        for stream in self.all():
            # A live block may name one of PyTorch's streams, from `record_stream`.
            if (
                stream.holder is not LASTING
                and stream.holder is not FOREIGN
                and stream not in in_use
            ):
                del self._streams[stream.key]  # First, as a finaliser may name it meanwhile.
                if stream.is_recent:
                    self._streams[stream.key] = stream
                    stream.is_recent, is_any_left = False, True
        return is_any_left
