"""A stream of tensors between processes. docs/internals/channel.md explains how it works."""

from allocator_core.sharing.channel.ends import Channel, Reader, Writer
from allocator_core.sharing.channel.frames import Frame

__all__ = ["Channel", "Frame", "Reader", "Writer"]
