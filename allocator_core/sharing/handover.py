"""A channel of bytes whose one reader owns what it receives: it may write to it, and keep it."""

import math
import secrets

import numpy as np
from numpy.typing import NDArray

from allocator_core.backends.base import Backend
from allocator_core.sharing.channel import Channel, Reader, Writer
from allocator_core.sharing.errors import WriterLostError
from allocator_core.sharing.frames import Frame
from allocator_core.sharing.joining import try_to_join
from allocator_core.sharing.regions import keep_alive
from allocator_core.sharing.ring import MOST_SLOTS

MOST_UNREAD = MOST_SLOTS // 2
"""The writer can always have this many frames on their way. The other slots are the reader's."""


def start_giving(backend: Backend) -> Writer:
    """Under a new name. What is published waits for the reader to come."""
    name = f"handover/{secrets.token_hex(16)}"
    writer = Channel.create(name, backend, dtype=np.uint8, slots=MOST_SLOTS, trust_readers=True)
    writer._stream.end.keep_backlog()
    return writer


def start_taking(name: str, backend: Backend) -> Reader:
    """Frames that it keeps beyond its slots leave the channel, and hold no descriptor."""
    subscriber = try_to_join(name, backend, False, math.inf)
    if subscriber is None:
        raise WriterLostError("the process that had frames for this one is gone.")
    subscriber.is_writable, subscriber.keeps_descriptors = True, False
    subscriber.end.most_held = MOST_SLOTS - MOST_UNREAD
    return Reader(name, backend, subscriber)


def bytes_of(frame: Frame) -> NDArray[np.uint8]:
    """A writable array that holds the frame. It needs no map, as the backend is the host."""
    return keep_alive(frame.region)  # type: ignore[no-any-return]
