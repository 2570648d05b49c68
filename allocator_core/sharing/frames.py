"""A channel's tensors, and their `meta` as JSON."""

import json
from typing import Any

import numpy as np

from allocator_core.errors import format_bytes
from allocator_core.sharing.regions import descriptor_of_frame
from allocator_core.sharing.ring import NOTE_LIMIT
from allocator_core.tensors.tensor import Tensor


class Frame(Tensor):
    """A tensor that a channel lends."""

    __slots__ = ("_meta", "missed", "number", "timestamp")

    number: int | None
    """How many frames its writer published before it. None until it is published."""
    missed: int
    """How many frames this reader skipped just before it."""
    timestamp: int | None
    """`time.monotonic_ns()` at `publish`, or what the writer gave. None until then."""
    _meta: bytes | list[Any] | None  # as JSON, or decoded and alone in a list

    @property
    def meta(self) -> Any:
        """What the writer gave `publish`, as JSON restores it, or None."""
        meta = self._meta
        if isinstance(meta, bytes):
            meta = self._meta = [json.loads(meta.decode("utf-8", "surrogatepass"))]
        return None if meta is None else meta[0]

    def borrow_fileno(self) -> int:
        """The descriptor, with the frame at its start, for only as long as the frame is held.

        Unlike `region.fileno()`, it lets the channel go on reusing the memory.
        """
        return descriptor_of_frame(self.region)


def _plain(value: object) -> object:
    if isinstance(value, np.bool | np.integer | np.float16 | np.float32):
        return value.item()
    raise TypeError(f"JSON has no {type(value).__name__}")


_to_json = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"), default=_plain).encode


def encode_meta(meta: object) -> bytes:
    try:
        encoded = _to_json(meta).encode("utf-8", "surrogatepass")
    except TypeError as error:
        raise TypeError(f"meta must be something that JSON holds: {error}") from None
    except (ValueError, RecursionError) as error:
        raise ValueError(f"meta must be something that JSON holds: {error}") from None
    return checked_note(encoded, "meta")


def checked_note(encoded: bytes, what: str) -> bytes:
    if len(encoded) > NOTE_LIMIT:
        raise ValueError(
            f"{what} takes {len(encoded)} bytes as JSON, and the most is "
            f"{format_bytes(NOTE_LIMIT)}. Publish the bulk of it as a frame of its own."
        )
    return encoded
