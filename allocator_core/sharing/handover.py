"""A channel of bytes whose one reader owns what it receives: it may write to it, and keep it."""

import math
import secrets

import numpy as np
from numpy.typing import NDArray

from allocator_core.backends.base import Backend
from allocator_core.errors import SharingError
from allocator_core.regions.lending import keep_alive
from allocator_core.sharing.channel import Channel, Frame, Reader, Writer
from allocator_core.sharing.channel.dispatch import MOST_SLOTS
from allocator_core.sharing.channel.subscriber import Subscriber
from allocator_core.sharing.channel.subscription import Terms

MOST_UNREAD = MOST_SLOTS // 2
"""The writer can always have this many frames on their way. The other slots are the reader's."""


def start_giving(backend: Backend) -> Writer:
    """Under a new name. What is published waits for the reader to come."""
    name = f"handover/{secrets.token_hex(16)}"
    writer = Channel.create(name, backend, dtype=np.uint8, slots=MOST_SLOTS, trust_readers=True)
    publisher = writer._publisher
    publisher.buffers.clears_tails = False  # The reader has seen every earlier frame.
    with publisher.dispatcher.lock:
        publisher.dispatcher.most_held = MOST_SLOTS - MOST_UNREAD
        publisher.dispatcher.keep_backlog()
    return writer


def start_taking(name: str, backend: Backend) -> Reader:
    """Frames that it keeps beyond its slots leave the channel, and hold no descriptor."""
    subscriber = Subscriber(backend, Terms(name))
    subscriber.owns_frames = True
    if not subscriber.join(math.inf):
        raise SharingError("the process that had frames for this one is gone.")
    subscriber.start()
    return Reader(name, backend, subscriber)


def bytes_of(frame: Frame) -> NDArray[np.uint8]:
    """A writable array that holds the frame. It needs no map, as the backend is the host."""
    return keep_alive(frame.region)
