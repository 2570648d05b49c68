"""`send` and `receive`: one tensor or region over a Unix socket."""

import socket
import weakref
from typing import Any

from allocator_core.backends.base import Backend
from allocator_core.errors import SharingError
from allocator_core.regions.lending import close_descriptor
from allocator_core.regions.region import MemoryRegion
from allocator_core.sharing import seals
from allocator_core.sharing.backends import require_backend
from allocator_core.sharing.description import describe, understand
from allocator_core.sharing.payload import (
    Item,
    Payload,
    are_descriptors_scarce,
    as_item,
    import_arrival,
)
from allocator_core.sharing.wire import Connection, Kind, Message, Wire
from allocator_core.system.waiting import deadline_after

# A receiver keeps memory mapped for next time only once it is known to be sent more than once.
_sent: weakref.WeakSet[MemoryRegion] = weakref.WeakSet()


def send(
    connection: Connection, tensor: Item, *, read_only: bool = False, timeout: float | None = None
) -> None:
    """Share a tensor or a region over a Unix socket or a duplex `multiprocessing` pipe.

    Waits for the commands that use it. Memory with no descriptor of its own goes by one counted
    copy. `read_only=True` has the kernel forbid writing by every receiver from now on, and raises
    `SharingError` where it can't.
    """
    deadline = _deadline(connection, timeout)
    payload = Payload(tensor)
    description = b"" if payload.info is None else describe(payload.info)
    kind = Kind.REGION if payload.info is None else Kind.TENSOR
    with Wire(connection) as wire:

        def write(descriptors: list[int], is_repeat: bool = False) -> None:
            if read_only and not all(map(seals.forbid_writing, descriptors)):
                raise SharingError(
                    "the kernel can't make this memory read-only for a receiver: it is a dma-buf, "
                    "or a memfd that takes no seals. Send a copy in 'memfd' memory, or drop "
                    "read_only."
                )
            wire.write(Message(kind, payload.size, description, descriptors, is_repeat), deadline)

        if (descriptor := payload.descriptor()) is not None:
            write([descriptor], payload.region in _sent)
            _sent.add(payload.region)
        elif payload.size:
            with payload.copied() as descriptor:
                write([descriptor])
        else:
            write([])


def receive(connection: Connection, backend: Backend, *, timeout: float | None = None) -> Any:
    """The next tensor or region that `send` sent, as one of `backend`'s.

    Raises `EOFError` once the sender has closed, and `TimeoutError` after `timeout` seconds, which
    default to a socket's own. Both are also `AllocatorError`, as is the error for a bad message.
    """
    require_backend(backend)
    with Wire(connection) as wire:
        message = wire.read(_deadline(connection, timeout))
        if message.kind not in (Kind.REGION, Kind.TENSOR):
            raise SharingError(f"a message of kind {message.kind} is no tensor and no region.")
        info = understand(message.description) if message.kind == Kind.TENSOR else None
        needed = message.size if info is None else info.nbytes
        if message.size != needed or len(message.descriptors) != min(needed, 1):
            raise SharingError(
                f"the message describes {needed} bytes, and brings {message.size} in "
                f"{len(message.descriptors)} descriptors."
            )
        if not message.size:
            return as_item(backend.allocate(0), info)
        region = import_arrival(backend, message.descriptors[0], message.size, message.is_repeat)
    if are_descriptors_scarce(region):
        close_descriptor(region)
    return as_item(region, info)


def _deadline(connection: Connection, timeout: float | None) -> float:
    if timeout is None and isinstance(connection, socket.socket):
        timeout = connection.gettimeout()
    return deadline_after(timeout)
