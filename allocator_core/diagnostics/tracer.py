"""Turns tracing on and off."""

import contextlib
from collections.abc import Callable
from typing import Self, TypeVar

import numpy as np

from allocator_core.backends.base import Backend
from allocator_core.diagnostics.call_site import Site, calling_line
from allocator_core.diagnostics.event_log import MOST_WAITING, EventLog
from allocator_core.diagnostics.recording import row_type
from allocator_core.diagnostics.tables import COPIED, MOMENT, SLAB_ADDED, SLAB_RELEASED, Tables
from allocator_core.diagnostics.trace import Trace
from allocator_core.pool.pool import Pool
from allocator_core.pool.slabs import Slab
from allocator_core.system.arguments import byte_count
from allocator_core.system.interrupts import WhenDropped, uninterrupted

_MOST_HISTORY = 4_000_000
_Answer = TypeVar("_Answer")


class Tracer:
    """Records a backend's allocations and copies, from now until `stop` or the backend's `close`.

    Live regions, the peak and all totals are always exact. Of the regions and of the copies that
    merely came and went, only the first `history` are kept one by one.
    """

    def __init__(self, backend: Backend, *, history: int = 1_000_000) -> None:
        if not isinstance(backend, Backend):
            raise TypeError(f"backend must come from open_backend(), not be {backend!r}")
        if (history := byte_count(history, "history")) > _MOST_HISTORY:
            raise ValueError(f"history can be at most {_MOST_HISTORY:,}, not {history:,}")
        self._names = backend.name, backend.allocator_name
        with backend._pool.lock:
            backend._pool.prepare()
            self._recorder = _Recorder(backend._pool, history)
        WhenDropped(self, self._recorder.stop)

    def snapshot(self) -> Trace:
        """What was recorded so far. Recording goes on."""
        self._recorder.pool.catch_up()
        self._recorder.note(MOMENT)
        return self._recorder.with_tables(self._trace_of)

    def _trace_of(self, tables: Tables) -> Trace:
        if self._recorder.failed:
            raise MemoryError("the trace is incomplete: no memory was left to record it in")
        return Trace(
            *self._names,
            tables.history,
            tables.now,
            tables.peak_time,
            [Site(*site) for site in tables.sites],
            list(tables.causes),
            {name: np.frombuffer(rows, row_type(name)) for name, rows in tables.copy().items()},
        )

    def stop(self) -> None:
        """Harmless twice. Regions that are live now stay so in every later snapshot."""
        self._recorder.pool.catch_up()
        self._recorder.stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.stop()


class _Recorder(EventLog):
    """Moves the log's events into the tables, a batch at a time and under the pool's lock."""

    def __init__(self, pool: Pool, history: int) -> None:
        super().__init__(pool)
        figures = pool.figures()
        self.tables = Tables(history, figures["live_bytes"], figures["reserved_bytes"])
        self._is_busy = False
        for slab in pool.all_slabs():
            self.tables.add_slab(id(slab), slab.reserved_bytes)
        pool.attach(self)

    def with_tables(self, look: Callable[[Tables], _Answer]) -> _Answer:
        """Bring them up to date. They stay so during `look`, even if a finaliser allocates."""
        with self.pool.lock, uninterrupted:
            was_busy, self._is_busy = self._is_busy, True
            try:
                for _ in range(0 if was_busy else len(self.events)):
                    self.tables.add(self.events.popleft())
                return look(self.tables)
            except MemoryError:
                self.failed = True
                raise
            finally:
                self._is_busy = was_busy

    def drain(self) -> None:
        with contextlib.suppress(MemoryError):
            self.with_tables(lambda tables: None)

    def slab_added(self, slab: Slab) -> None:
        self.note(SLAB_ADDED, id(slab), slab.reserved_bytes)

    def slab_released(self, slab: Slab) -> None:
        self.note(SLAB_RELEASED, id(slab))

    def copied(self, size: int, cause: str) -> None:
        self.note(COPIED, 0, size, (calling_line(), cause))
        if len(self.events) >= MOST_WAITING:
            self.drain()

    def sweep(self) -> bool:
        self.note(MOMENT)
        return False

    def closing(self) -> None:
        self.stop()  # What close is about to free is what the program left behind.

    def enter_child(self) -> None:
        self._is_busy = False
