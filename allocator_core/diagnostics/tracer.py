"""Turns tracing on and off."""

import weakref
from typing import Self

import numpy as np

from allocator_core.backends.base import Backend
from allocator_core.diagnostics.call_site import Site
from allocator_core.diagnostics.recorder import Recorder
from allocator_core.diagnostics.recording import COLUMNS, row_type
from allocator_core.diagnostics.trace import Trace
from allocator_core.system.arguments import byte_count

_MOST_HISTORY = 4_000_000


class Tracer:
    """Records a backend's allocations and copies, from now until `stop` or the backend's `close`.

    Live regions, the peak and all totals are always exact. Of the regions and of the copies that
    merely came and went, only the first `history` are kept one by one.
    """

    def __init__(self, backend: Backend, *, history: int = 1_000_000) -> None:
        if not isinstance(backend, Backend):
            raise TypeError(f"backend must come from open_backend(), not be {backend!r}")
        self._history = byte_count(history, "history")
        if self._history > _MOST_HISTORY:
            raise ValueError(f"history can be at most {_MOST_HISTORY:,}, not {history:,}")
        self._names = backend.name, backend.allocator_name
        self._pool = pool = backend._pool
        with pool.lock:
            pool.prepare()
            self._recorder = Recorder(pool, self._history)
        weakref.finalize(self, self._recorder.stop).atexit = False

    def snapshot(self) -> Trace:
        """What was recorded so far. Recording goes on."""
        self._pool.catch_up()
        contents = self._recorder.contents()
        tables = {name: np.frombuffer(contents[name], row_type(name)) for name in COLUMNS}
        for name in ("regions", "slabs"):
            rows = tables[name]
            if len(rows) > self._history:
                rows = rows[rows["start"] >= 0]
                tables[name] = rows[np.argsort(rows["start"], kind="stable")]
        return Trace(
            *self._names,
            self._history,
            contents["duration"],
            contents["peak_time"],
            [Site(*site) for site in contents["sites"]],
            contents["causes"],
            tables,
        )

    def stop(self) -> None:
        """Harmless twice. Regions that are live now stay so in every later snapshot."""
        self._pool.catch_up()
        self._recorder.stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.stop()
