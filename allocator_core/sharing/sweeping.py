"""Makes a writer's idle buffers part of its pool's cache, which decides when they go back."""

from typing import Any

from allocator_core.backends.base import Backend
from allocator_core.pool.attachment import Attachment
from allocator_core.sharing import regions


class Sweeping(Attachment):
    """Attached until `close`."""

    def __init__(self, backend: Backend, publisher: Any) -> None:
        self._pool, self._publisher = regions.pool_of(backend), publisher
        self._pool.attach(self)

    def plan(self) -> None:
        self._pool.plan_sweep()

    def sweep(self) -> bool:
        has_more: bool = self._publisher.give_back(everything=False)
        self._pool.catch_up()
        return has_more

    def collect(self, wait: bool) -> bool:
        if wait:  # for `trim`, or at exhaustion
            self._publisher.give_back(everything=True)
        return False

    def close(self) -> None:
        self._pool.detach(self)
