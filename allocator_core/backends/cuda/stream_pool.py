"""A backend's pool as CUDA's libraries see it: misses, and how their memory goes back.

docs/internals/cuda.md says why each step is safe.
"""

import dataclasses
import math
from collections.abc import Hashable

from allocator_core.backends.cuda.bands import GRANULE, Band, Piece
from allocator_core.backends.cuda.gpu import Gpu, Marks
from allocator_core.backends.cuda.streams import Graph, Stream, StreamLane, Streams
from allocator_core.errors import OutOfMemoryError
from allocator_core.pool.attachment import Attachment
from allocator_core.pool.lanes import UNIT, Bundle, Lanes
from allocator_core.pool.pool import Pool
from allocator_core.pool.settings import UNBOUNDED
from allocator_core.system import background
from allocator_core.system.interrupts import uninterrupted

# Over the pool's budget. Making a stream wait costs more than this much of a GPU's memory.
_SLACK_BYTES, _SLACK_SHARE = 128 << 20, 24
_LARGE_SHARE = 256
# A stream may be waiting for this very thread, so a miss grows rather than wait longer.
_PATIENCE_SECONDS = 1.0
_CLOSING_PATIENCE_SECONDS = 0.05
_POLL_SECONDS = 0.02


@dataclasses.dataclass(eq=False)
class _Waiting:
    """Free blocks, until the work so far on `streams` is over."""

    blocks: Bundle
    streams: list[Stream]
    band: Band | None  # in which they become idle. With none, they return to their own lanes.
    marks: Marks | None = None  # None while a capture is in the way


class StreamPool(Attachment):
    """One backend's. It doesn't refer to that, and lasts until its last block has gone."""

    def __init__(self, pool: Pool, gpu: Gpu, joins: bool) -> None:
        self._pool, self.gpu = pool, gpu
        self.lanes = Lanes(pool, joins)
        self.streams = Streams(self.lanes, gpu)
        self._bands: dict[int, Band] = {}
        self._waiting: list[_Waiting] = []
        self._cache_limit = pool.settings.cache_limit if pool.settings.pooled else 0
        pool.attach(self)
        background.add(self._chore, math.inf)

    @property
    def mapped_bytes(self) -> int:
        return sum(band.mapped_bytes for band in list(self._bands.values()))

    def piece_at(self, address: int) -> Piece | None:
        """Hold the pool's lock."""
        return next(filter(None, (band.piece_at(address) for band in self._bands.values())), None)

    def count_free_blocks(self) -> int:
        with self._pool.lock:
            lanes = [*self.streams.lanes(), *(band.idle for band in self._bands.values())]
            return sum(len(lane.spans(1, lane)) for lane in lanes)

    def allocate(self, size: int, handle: int, holder: object, shared: Hashable = None) -> int:
        """An address for work on the stream `handle`, with `holder` as in `Streams.named`.

        Graphs that are captured with the same `shared` may reuse each other's freed blocks.
        """
        address = 0
        try:
            with self._pool.lock, self.gpu.current():
                stream = self.streams.named(handle, holder)
                graph = self.streams.graph_on(stream, shared)
                self._pool.prepare()
                self._pool.refuse_impossible(size)
                self.collect(not self.lanes.reuses)
                address = self._serve(size, stream, graph)
                if piece := self.piece_at(address):
                    self.lanes.announce(address, piece.held, piece.start)
                self._watch(UNBOUNDED)
        except BaseException:
            self.lanes.release(address)
            raise
        return address

    def drop_on(self, address: int, handle: int, holder: object, shared: Hashable = None) -> bool:
        """Ahead of a release while that stream is current. True if a graph keeps the block instead.

        Safe in a finaliser.
        """
        stream = self.streams.named(handle, holder)
        graph, lane = self.streams.graph_on(stream, shared), self.lanes.lane_at(address)
        if graph is None:
            self.lanes.note_use(address, stream.key)
        elif isinstance(lane, StreamLane) and lane.graph is not graph:
            graph.kept.append(address)
            return True
        return False

    # A miss

    def _serve(self, size: int, stream: Stream, graph: Graph | None) -> int:
        number = self.lanes.band_of(size)
        if number not in self._bands:
            self._bands[number] = Band(self._pool, self.lanes, self.gpu, number)
        band, lane = self._bands[number], self.streams.lane(number, stream, graph)
        capacity = size + -size % (UNIT if self.lanes.reuses else GRANULE)
        try:
            for make_way in (self._take_idle, self._take_if_over_budget):
                if address := lane.take(size, capacity):
                    return address
                make_way(band, lane, capacity)
            if address := lane.take(size, capacity):
                return address
            if self._should_spill(band, lane, capacity) and (
                address := self._take_in(number + 1, size, capacity, stream, graph)
            ):
                return address
            self._shed(band, lane, capacity)
            while not (address := lane.take(size, capacity)):
                band.grow(lane, size)
            return address
        except OutOfMemoryError:
            # The gaps between live blocks are idle by now, unless a capture was in the way.
            for number in list(self._bands):
                if address := self._take_in(number, size, capacity, stream, graph):
                    return address
            self._pool.catch_up()
            raise

    def _take_in(
        self, number: int, size: int, capacity: int, stream: Stream, graph: Graph | None
    ) -> int:
        """Any free block of that band, or 0."""
        band, lane = self._bands[number], self.streams.lane(number, stream, graph)
        for make_way in (self._take_idle, self._take_from_others):
            if address := lane.take(size, capacity):
                return address
            make_way(band, lane, capacity)
        return lane.take(size, capacity)

    def _excess(self, band: Band, lane: StreamLane, size: int) -> int:
        """How much must go back, if the lane is to grow for `size`."""
        missing, reserved = band.place(lane, size)[0], self._pool.reserved_bytes
        over_budget = self.lanes.over_budget(size) - _SLACK_BYTES - reserved // _SLACK_SHARE
        return missing + min(0, max(over_budget, reserved - self._pool.settings.most_bytes))

    def _should_spill(self, band: Band, lane: StreamLane, size: int) -> bool:
        may_spill = self.lanes.spills(lane.band) and lane.band + 1 in self._bands
        return may_spill and self._excess(band, lane, size) > 0

    def _take_idle(self, band: Band, lane: StreamLane, size: int) -> None:
        blocks = Bundle()
        if lane.graph is None:
            blocks.take_all(band.idle)
        else:  # A graph keeps all that it gets.
            blocks.take_fit(band.idle, size)
        blocks.give_to(lane)

    def _take_if_over_budget(self, band: Band, lane: StreamLane, size: int) -> None:
        if self._excess(band, lane, size) > 0:
            self._take_from_others(band, lane, size)

    def _take_from_others(self, band: Band, lane: StreamLane, size: int) -> None:
        """This makes the lane's stream wait for theirs."""
        others = [each for each in self.streams.lanes() if each.band == lane.band]
        others = [each for each in others if each is not lane]
        # Streams that run side by side would take everything from each other again and again. So a
        # lane at most doubles, unless the request is so large that the streams must take turns.
        if lane.graph is not None or size < band.mapped_bytes // _LARGE_SHARE:
            for wanted in (size if lane.graph else max(size, lane.used_bytes), size):
                for other in others:
                    blocks = Bundle()
                    if blocks.take_fit(other, wanted) and self._move(blocks, other, lane):
                        return
        self._end_waits(_PATIENCE_SECONDS)
        for other in others if lane.graph is None else []:
            (blocks := Bundle()).take_all(other)
            if blocks.size:
                self._move(blocks, other, lane)

    def _move(self, blocks: Bundle, source: StreamLane, target: StreamLane) -> bool:
        marks, is_ordered = None, False
        try:
            marks = self.streams.mark(self.streams.users_of(source))
            if marks is not None and self.streams.is_capturing():
                # A captured stream can wait for nothing outside its graph.
                is_ordered = marks.have_passed(_PATIENCE_SECONDS)
            elif marks is not None:
                self.gpu.hold_up(target.stream.handle, marks)
                is_ordered = True
        finally:
            blocks.give_to(target if is_ordered else source)
            if marks is not None:
                marks.destroy()
        return is_ordered

    def _shed(self, band: Band, lane: StreamLane, size: int) -> None:
        """Give up pieces that lie where the request can't use them, and first the smallest runs."""
        excess = self._excess(band, lane, size)
        if excess <= 0 or lane.graph is not None or self.streams.is_capturing():
            return
        growing_at, blocks = band.place(lane, size)[2], Bundle()
        for start, stop, *_ in reversed(lane.spans(GRANULE, lane)):
            for piece in reversed(band.pieces_within(start, stop) if stop != growing_at else []):
                if blocks.size < excess:
                    blocks.take_range(lane, piece.start, piece.stop)
        shed = self._send_off(blocks, band)
        if self.lanes.spills(lane.band - 1):  # Those sizes can use what this band gains.
            smaller = [each for each in self.streams.lanes() if each.band == lane.band - 1]
            shed += self._retire(smaller, excess - shed)
        if shed:
            self._end_waits(_PATIENCE_SECONDS)
            self._pool.catch_up()

    # Giving back

    def collect(self, wait: bool) -> bool:
        for address in self.streams.end_graphs():
            self.lanes.release(address)
        if not (wait or self._waiting or self.lanes.has_deferred or self.lanes.has_news):
            return False
        with uninterrupted:
            if (blocks := self.lanes.take_deferred()).size:
                streams = self.streams.with_bits(blocks.stream_bits)
                self._waiting.append(_Waiting(blocks, streams, None))
            self._end_waits(0)
        if wait and self.mapped_bytes and not self.streams.is_capturing():
            self._end_waits(math.inf)
            if self._retire(self.streams.lanes()):
                # As `cudaFree` would, this also covers streams that never came our way.
                self.gpu.finish()
                self._end_waits(math.inf)
        elif self.lanes.has_news and not self._waiting:
            self._keep_cache_limit()
        return False

    def _keep_cache_limit(self) -> None:
        self.lanes.has_news, used = False, self.lanes.used_bytes
        if (excess := self.mapped_bytes - used - self._cache_limit) <= 0:
            self._watch(UNBOUNDED)
        elif self.streams.is_capturing():
            self.lanes.has_news = True
        else:
            self._retire(self.streams.lanes(), excess if self._cache_limit else UNBOUNDED)
            self._watch(used)

    def _watch(self, used: int) -> None:
        """Have a release bring news, if it leaves too much cached and less than `used` in use."""
        self.lanes.least_used = min(used, self.mapped_bytes - self._cache_limit)

    def _retire(self, lanes: list[StreamLane], most: int = UNBOUNDED) -> int:
        """Start their free blocks on the way back: all, or pieces of about `most` bytes."""
        size = 0
        with uninterrupted:
            for lane in lanes:
                band, blocks = self._bands[lane.band], Bundle()
                if most == UNBOUNDED:
                    blocks.take_all(lane)
                for start, stop, *_ in lane.spans(GRANULE, lane):
                    for piece in reversed(band.pieces_within(start, stop)):
                        if size + blocks.size < most:
                            blocks.take_range(lane, piece.start, piece.stop)
                size += self._send_off(blocks, band)
        return size

    def _send_off(self, blocks: Bundle, band: Band) -> int:
        if blocks.size:
            self._waiting.append(_Waiting(blocks, self.streams.all(), band))
            _wake_chores()
        return blocks.size

    def _end_waits(self, seconds: float) -> None:
        """A finaliser may come in at any point, and call this too."""
        for waiting in self._waiting[:]:
            with uninterrupted:
                waiting.marks = waiting.marks or self.streams.mark(waiting.streams)
            if waiting.marks is None or not waiting.marks.have_passed(seconds):
                seconds = 0 if seconds < math.inf else seconds
                continue
            with uninterrupted:
                if waiting in self._waiting:
                    self._waiting.remove(waiting)
                    waiting.marks.destroy()
                    if waiting.band is None:
                        waiting.blocks.give_back(self.lanes)
                        self.lanes.has_news |= self._cache_limit < UNBOUNDED
                    else:
                        waiting.blocks.give_to(waiting.band.idle)
                        waiting.band.unmap_idle()

    def sweep(self) -> bool:
        """A lane that was unused gives up everything, and any other its unused pieces."""
        if self.streams.is_capturing():
            return True
        is_any_left = not self._waiting and not self.lanes.has_deferred and self.streams.prune()
        for lane in self.streams.lanes():
            band, blocks = self._bands[lane.band], Bundle()
            for start, stop, used_start, used_stop, _ in lane.spans(GRANULE, lane):
                for piece in band.pieces_within(start, stop):
                    if piece.stop <= used_start or piece.start >= used_stop:
                        blocks.take_range(lane, piece.start, piece.stop)
            if lane.age():
                is_any_left = True
            else:
                blocks.take_all(lane)
            self.lanes.lower_demand(self._send_off(blocks, band))
        return is_any_left or bool(self._waiting)

    def _chore(self) -> float | None:
        graphs = list(self.streams.graphs.values())
        has_graph_ended = not all(graph.count for graph in graphs)
        if not (self._waiting or self.lanes.has_news or has_graph_ended or self._pool.closed):
            return math.inf
        if not self._pool.lock.try_enter():
            return _POLL_SECONDS
        try:
            if self._pool.closed:
                self.lanes.has_news = True
                self.collect(False)
                self._end_waits(_POLL_SECONDS)
                self._end_empty_bands()
                if not self._bands and not self.streams.graphs:
                    return None
            else:
                self._pool.catch_up()
                self._pool.plan_sweep()
        finally:
            self._pool.lock.leave()
        return _POLL_SECONDS if self._waiting or self.lanes.has_news else math.inf

    def closing(self) -> None:
        """Perhaps in a finaliser, which mustn't wait long."""
        self._cache_limit, self.lanes.has_news = 0, True
        self.collect(False)
        self._end_waits(_CLOSING_PATIENCE_SECONDS)
        for band in self._bands.values():
            for piece in band.pieces:
                self.lanes.keep_past_close(piece.held)
        self._end_empty_bands()
        _wake_chores()

    def _end_empty_bands(self) -> None:
        if not self.mapped_bytes:
            while self._bands:
                self._bands.popitem()[1].end()


def _wake_chores() -> None:
    background.add(lambda: None, 0.001)
