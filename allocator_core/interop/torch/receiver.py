"""The loader's side: it turns what a worker sent into a batch on that worker's frames."""

import pickle
import secrets
import weakref
from typing import Any, NamedTuple, TypeAlias

from allocator_core.backends.base import Backend
from allocator_core.backends.opening import open_backend
from allocator_core.interop.torch import pinning
from allocator_core.sharing import handover
from allocator_core.sharing.channel import Reader
from allocator_core.system import lifecycle

Place: TypeAlias = tuple[int, int, int] | bytearray
"""Of an out-of-band buffer: which of the batch's frames, an offset and a size. Or the bytes."""

_receivers: "weakref.WeakValueDictionary[str, Receiver]" = weakref.WeakValueDictionary()


class Delivery(NamedTuple):
    """What a worker puts on PyTorch's queue. It comes off as the batch.

    So PyTorch can pin it, and a batch that PyTorch discards gives its frames back.
    """

    receiver: str
    channel: str
    frame_numbers: list[int | None]
    pickled: bytes
    places: list[Place]

    def __reduce__(self) -> tuple[Any, ...]:
        return _deliver, tuple(self)


def _deliver(key: str, *contents: Any) -> Any:
    return _receivers[key].unpack(*contents)


class Receiver:
    def __init__(self, pins: bool) -> None:
        self.key = secrets.token_hex(8)
        self._readers: dict[str, Reader] = {}
        self._generation = lifecycle.fork_count()
        driver = pinning.find_driver() if pins else None
        self._copies = None if driver is None else pinning.PendingCopies(driver)
        self._backend: Backend = (
            open_backend("host", "aligned_malloc")
            if driver is None
            else pinning.PinningBackend(driver)
        )
        _receivers[self.key] = self

    def unpack(self, channel: str, numbers: list[int], pickled: bytes, places: list[Place]) -> Any:
        frames = [self._receive(channel, number) for number in numbers]
        buffers = [
            place if isinstance(place, bytearray) else frames[place[0]][place[1] :][: place[2]]
            for place in places
        ]
        return pickle.loads(pickled, buffers=buffers)

    def _receive(self, channel: str, number: int) -> Any:
        reader = self._readers.get(channel)
        if reader is None:
            reader = self._readers[channel] = handover.start_taking(channel, self._backend)
        # A batch that failed may have left frames behind.
        while (frame := reader.receive()).number != number:
            pass
        stored = handover.bytes_of(frame)
        return stored if self._copies is None else self._copies.guard(stored)

    def recycle(self) -> None:
        """Call before each batch."""
        if self._copies is not None:
            self._copies.poll()

    def rest(self) -> None:
        """Call when no batch may be asked for in a long time."""
        if self._copies is not None:
            self._copies.finish()

    def close(self) -> None:
        if self._generation == lifecycle.fork_count():
            self.rest()
            while self._readers:
                self._readers.popitem()[1].close()
