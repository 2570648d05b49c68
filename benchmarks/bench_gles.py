"""The GLES backend against moderngl, with the same shader on the same device.

moderngl's context stays current throughout, so each of our calls pays for putting it back.
"""

from collections.abc import Iterator

import moderngl
import numpy as np

import allocator_core as ac
from harness import Row, compare

GROUP = 64
INVERT = f"""
layout(local_size_x = {GROUP}) in;
layout(std430, binding = 0) readonly buffer Source {{ uvec4 source[]; }};
layout(std430, binding = 1) writeonly buffer Result {{ uvec4 result[]; }};
void main() {{ result[gl_GlobalInvocationID.x] = ~source[gl_GlobalInvocationID.x]; }}
"""
FULL_HD = (1080, 1920, 4)


def round_trips(
    peer: moderngl.Context,
    backend: ac.Backend,
    work: str,
    shape: tuple[int, ...],
    target: float | None,
) -> Iterator[Row]:
    """A frame goes from an array to the device, is inverted, and the host reads every byte."""
    frame = np.random.default_rng(0).integers(1, 256, shape, np.uint8)
    items = frame.nbytes // 16
    source, result = backend.tensor(shape, np.uint8), backend.tensor(shape, np.uint8)
    invert = backend.kernel("#version 310 es" + INVERT, "main")
    shader = peer.compute_shader("#version 430" + INVERT)
    buffers = [peer.buffer(reserve=frame.nbytes, dynamic=True) for _ in range(2)]
    for binding, buffer in enumerate(buffers):
        buffer.bind_to_storage_buffer(binding)
    kept = np.empty_like(frame)

    def ours() -> int:
        with source.map("discard") as pixels:
            pixels[:] = frame
        invert(items, source, result)
        with result.map("r") as pixels:
            return pixels.max()

    def write_and_run() -> None:
        buffers[0].write(frame)
        shader.run(items // GROUP)
        peer.memory_barrier()

    def with_read() -> int:
        write_and_run()
        return np.frombuffer(buffers[1].read(), np.uint8).max()

    def with_read_into() -> int:
        write_and_run()
        buffers[1].read_into(kept)
        return kept.max()

    assert ours() == with_read() == with_read_into() == (~frame).max()
    assert np.array_equal(result.numpy(), kept)
    yield compare(work, ours, "moderngl write, run, read", with_read, target=target)
    if target:
        yield compare(work, ours, "the same with read_into", with_read_into, target=target)


def run() -> Iterator[Row]:
    peer = moderngl.create_standalone_context(
        require=430, backend="egl", libgl="libGL.so.1", libegl="libEGL.so.1"
    )
    with ac.open_backend("gles") as backend, ac.open_backend("gles", "aligned_malloc") as staged:
        assert backend.renderer == peer.info["GL_RENDERER"]
        yield from round_trips(peer, backend, "1080p RGBA round trip", FULL_HD, 1)
        yield from round_trips(peer, staged, "1080p RGBA round trip, staged", FULL_HD, None)
        yield from round_trips(peer, backend, "4K RGBA round trip", (2160, 3840, 4), None)
        yield from round_trips(peer, backend, "64 x 64 RGBA round trip", (64, 64, 4), None)
        for label, size in (("4 KiB", 4096), ("a 1080p frame", int(np.prod(FULL_HD)))):
            yield compare(
                f"allocate and drop {label}",
                lambda size=size: backend.allocate(size),
                "moderngl buffer, release",
                lambda size=size: peer.buffer(reserve=size).release(),
                target=2,
            )
