"""The `gles` backend."""

import contextlib
import dataclasses
import functools
import struct
from typing import Any

from allocator_core import registry
from allocator_core.access.storage import Memory, Storage
from allocator_core.backends.base import Backend
from allocator_core.backends.gles import glsl, opaque
from allocator_core.backends.gles.array_transfers import ArrayTransfers
from allocator_core.backends.gles.commands import WORD, Command, Copy
from allocator_core.backends.gles.context import Context, LentContext
from allocator_core.backends.gles.kernel import Kernel, Shader
from allocator_core.backends.gles.storage import BufferStorage, GLBuffers, MirroredStorage
from allocator_core.backends.gles.timeline import GLTimeline
from allocator_core.contract import ICustomAllocator, MemorySource
from allocator_core.regions.region import MemoryRegion
from allocator_core.regions.scratch import Place

_MOST_CACHED_SHADERS = 256
_COPY_GROUP = 64
_COPY_CHANGES = f"""#version 310 es
layout(local_size_x = {_COPY_GROUP}) in;
layout(std430, binding = 0) buffer Target {{ uint target[]; }};
layout(std430, binding = 1) readonly buffer Source {{ uint source[]; }};
layout(std430, binding = 2) readonly buffer Baseline {{ uint baseline[]; }};
uniform uvec3 place;  // the target's offset, the source's offset and the size
#define BYTE(words, at) (words[(at) / 4u] >> (at) % 4u * 8u & 255u)
void main() {{
    uint index = gl_GlobalInvocationID.x;
    if (index >= place.z) return;
    uint value = BYTE(source, place.y + index), at = place.x + index;
    if (value == BYTE(baseline, index)) return;
    atomicAnd(target[at / 4u], ~(255u << at % 4u * 8u));
    atomicOr(target[at / 4u], value << at % 4u * 8u);
}}
"""


@dataclasses.dataclass(frozen=True)
class GLBuffer:
    """Where a region lies in a GL buffer. While held, it keeps the memory."""

    _name: int
    offset: int
    size: int
    _context: Context = dataclasses.field(repr=False)
    _pin: object = dataclasses.field(repr=False, compare=False)

    @property
    def name(self) -> int:
        """The buffer's name. Raises while a context is current in which it names another."""
        self._context.refuse_unrelated_context()
        return self._name


class GLESBackend(Backend):
    """Runs compute shaders in an OpenGL ES 3.1 context of its own, on the device `renderer`.

    With `share_context=True` its buffers are also those of the EGL context that is current now.
    """

    name = "gles"
    sources = MemorySource.Malloc | MemorySource.DmaBuf | MemorySource.OpaqueFd
    word_size = WORD

    def __init__(
        self,
        allocator: str | ICustomAllocator | None = None,
        *,
        share_context: bool = False,
        **options: Any,
    ) -> None:
        self._timeline = timeline = GLTimeline(bool(share_context))
        self._context = context = timeline.context
        self.renderer = context.renderer
        """The driver's name for the device."""
        self.view_alignment = max(context.offset_alignment, WORD)
        self.alignment = max(self.view_alignment, Backend.alignment)
        self._buffers = GLBuffers(timeline)
        self._array_transfers = ArrayTransfers(timeline)
        self._shader = functools.lru_cache(_MOST_CACHED_SHADERS)(
            functools.partial(Shader, timeline)
        )
        is_chosen = options.get("allocator_options") or registry.named_by_environment()
        if allocator is None and not is_chosen and "GL_EXT_buffer_storage" in context.extensions:
            allocator = self._buffers
        try:
            super().__init__(allocator, timeline=timeline, **options)
        except BaseException:
            context.end()
            raise

    def kernel(self, source: str, name: str = "main") -> Kernel:
        """Build a GLSL compute shader that starts in `name`. Raises `KernelError` with the log."""
        self._pool.prepare()
        self._context.refuse_if_lost()
        if not isinstance(source, str):
            raise TypeError(f"source must be GLSL in a string, not {type(source).__name__}")
        return Kernel(self, self._shader(glsl.with_entry_point(source, name)), name)

    def make_current(self) -> contextlib.AbstractContextManager[None]:
        """A `with` block in which this thread's GL calls go to the backend's context.

        They keep their order with the backend's commands. Other threads wait for the block to end.
        """
        self._pool.prepare()
        self._timeline.finish_downloads()
        return LentContext(self._context)

    def export_gl_buffer(self, region: MemoryRegion) -> GLBuffer:
        (name, offset, size), pin = region._expose()
        self._timeline.share(name)
        return GLBuffer(name, offset, size, self._context, pin)

    def opaque_fd_uuid(self) -> bytes:
        return opaque.device_uuid(self._context)

    def wrap(self, memory: Memory) -> Storage:
        if memory.source == MemorySource.OpaqueFd:
            return opaque.OpaqueStorage(memory, self._timeline)
        place = self._buffers.places.get(memory.handle) if type(memory.handle) is int else None
        if place is None:
            return MirroredStorage(memory, self._timeline)
        return BufferStorage(memory, self._context, *place)

    def copy_between_views(
        self, target: Place, source: Place, size: int, baseline: Any | None
    ) -> Command:
        if baseline is None:
            return self._timeline.enqueue(Copy(target, source, size), (target[0][0], source[0][0]))
        return self._shader(_COPY_CHANGES).enqueue(
            (-(-size // _COPY_GROUP), 1, 1),
            [0, 1, 2, "place"],
            [target[0], source[0], baseline, struct.pack("=3I", target[1], source[1], size)],
        )
