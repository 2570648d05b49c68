"""A channel's tensors, and their `meta` as JSON."""

import json
from typing import Any

import numpy as np

from allocator_core.backends.base import Backend
from allocator_core.contract import MemorySource
from allocator_core.errors import AllocatorError, format_bytes
from allocator_core.regions.lending import own_descriptor
from allocator_core.regions.region import MemoryRegion
from allocator_core.sharing.channel.mailbox import MOST_NOTE_BYTES
from allocator_core.tensors.info import TensorInfo
from allocator_core.tensors.tensor import Tensor

_NO_IMPORTS = MemorySource.Undefined


class Frame(Tensor):
    """A tensor in a stream."""

    __slots__ = ("_meta", "missed", "number", "timestamp")

    number: int | None
    """How many frames its writer published before it. None until it is published."""
    missed: int
    """How many frames this reader, or its whole group, skipped just before it."""
    timestamp: int | None
    """`time.monotonic_ns()` at `publish`, or what the writer gave. None until then."""
    _meta: bytes | list[Any]  # as JSON, which is empty for None, or decoded and alone in a list

    def __init__(
        self,
        info: TensorInfo,
        region: MemoryRegion,
        backend: Backend,
        timestamp: int | None = None,
        encoded_meta: bytes = b"",
    ) -> None:
        self._set_up(info, region, backend, _NO_IMPORTS)
        self.number, self.missed = None, 0
        self.timestamp, self._meta = timestamp, encoded_meta

    @property
    def meta(self) -> Any:
        """What the writer gave `publish`, as JSON restores it, or None."""
        meta = self._meta
        if isinstance(meta, bytes):
            meta = self._meta = [json.loads(meta.decode("utf-8", "surrogatepass") or "null")]
        return meta[0]

    @meta.setter
    def meta(self, meta: Any) -> None:
        self._meta = [meta]

    def borrow_fileno(self) -> int:
        """The descriptor, with the frame at its start, for only as long as the frame is held.

        Unlike `region.fileno()`, it lets the channel go on reusing the memory.
        """
        found = own_descriptor(self.region)
        if found is None:
            raise AllocatorError(
                "this frame has no descriptor of its own. A received frame loses it if the process "
                "has used half of those that it may open: raise `ulimit -n` to keep them."
            )
        return found[0]


def encoded_meta_of(tensor: Tensor) -> bytes:
    """A frame's own `meta`. One that nobody has read is passed on without being decoded."""
    meta = tensor._meta if isinstance(tensor, Frame) else b""
    return meta if isinstance(meta, bytes) else encode_meta(meta[0])


def _plain(value: object) -> object:
    if isinstance(value, np.bool | np.integer | np.float16 | np.float32):
        return value.item()
    if isinstance(value, np.ndarray):
        if value.dtype.kind not in "biufU":
            raise TypeError(f"JSON has no array of {value.dtype}")
        # Each element takes two bytes or more, so a large array is refused before it is converted.
        if value.size > MOST_NOTE_BYTES // 2:
            raise ValueError(_too_large(f"an array of {value.size} elements"))
        return value.tolist()
    raise TypeError(f"JSON has no {type(value).__name__}")


_to_json = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"), default=_plain).encode


def encode_meta(meta: object) -> bytes:
    if meta is None:
        return b""
    try:
        encoded = _to_json(meta).encode("utf-8", "surrogatepass")
    except TypeError as error:
        raise TypeError(f"meta must be something that JSON holds: {error}") from None
    except (ValueError, RecursionError) as error:
        raise ValueError(f"meta must be something that JSON holds: {error}") from None
    return checked_note(encoded, "meta")


def checked_note(encoded: bytes, what: str) -> bytes:
    if len(encoded) > MOST_NOTE_BYTES:
        raise ValueError(_too_large(f"{what}, at {len(encoded)} bytes,"))
    return encoded


def _too_large(what: str) -> str:
    return (
        f"{what} is too large: the most is {format_bytes(MOST_NOTE_BYTES)} of JSON. "
        "Publish the bulk of it as a frame of its own."
    )
