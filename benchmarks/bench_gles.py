"""The GLES backend against moderngl, with the same shader on the same device.

moderngl's context stays current on this thread throughout.
"""

from collections.abc import Callable, Iterator

import moderngl
import numpy as np

import allocator_core as ac
from harness import Row, compare

GROUP = 64
BUFFERS = f"""
layout(local_size_x = {GROUP}) in;
layout(std430, binding = 0) readonly buffer Source {{ uvec4 source[]; }};
layout(std430, binding = 1) buffer Result {{ uvec4 result[]; }};
#define AT gl_GlobalInvocationID.x
"""
INVERT = BUFFERS + "void main() { result[AT] = ~source[AT]; }"
FULL_HD = (1080, 1920, 4)
READ, READ_INTO = "moderngl write, run, read", "the same with read_into"
OWN_ARRAYS = "the same, from and into arrays of its own"

Sides = tuple[Callable[[], int], dict[str, Callable[[], int]]]


def bound_buffers(peer: moderngl.Context, size: int) -> list[moderngl.Buffer]:
    buffers = [peer.buffer(reserve=size, dynamic=True) for _ in range(2)]
    for binding, buffer in enumerate(buffers):
        buffer.bind_to_storage_buffer(binding)
    return buffers


def round_trip(peer: moderngl.Context, backend: ac.Backend, shape: tuple[int, ...]) -> Sides:
    """A frame goes from an array to the device, is inverted, and the host reads every byte.

    Ours first puts the frame in the allocator's memory. Where that is staged, it is one copy more
    than `write` makes straight from the array, and only `OWN_ARRAYS` does the same work.
    """
    frame = np.random.default_rng(0).integers(1, 256, shape, np.uint8)
    items = frame.nbytes // 16
    source, result = backend.tensor(shape, np.uint8), backend.tensor(shape, np.uint8)
    invert = backend.kernel("#version 310 es" + INVERT, "main")
    shader = peer.compute_shader("#version 430" + INVERT)
    buffers = bound_buffers(peer, frame.nbytes)
    filled, kept = np.empty_like(frame), np.empty_like(frame)

    def ours() -> int:
        with source.map("discard") as pixels:
            pixels[:] = frame
        invert(items, source.region, result.region)
        with result.map("r") as pixels:
            return pixels.max()

    def write_and_run(pixels: np.ndarray) -> None:
        buffers[0].write(pixels)
        shader.run(items // GROUP)
        peer.memory_barrier()

    def with_read() -> int:
        write_and_run(frame)
        return np.frombuffer(buffers[1].read(), np.uint8).max()

    def with_read_into(pixels: np.ndarray = frame) -> int:
        write_and_run(pixels)
        buffers[1].read_into(kept)
        return kept.max()

    def with_own_arrays() -> int:
        filled[:] = frame
        return with_read_into(filled)

    assert ours() == with_read() == with_read_into() == with_own_arrays() == (~frame).max()
    assert np.array_equal(result.numpy(), kept)
    return ours, {READ: with_read, READ_INTO: with_read_into, OWN_ARRAYS: with_own_arrays}


def row(work: str, sides: Sides, tuned: str) -> Row:
    ours, peers = sides
    return compare(work, ours, READ, peers[READ], tuned={tuned: peers[tuned]})


def run() -> Iterator[Row]:
    peer = moderngl.create_standalone_context(
        require=430, backend="egl", libgl="libGL.so.1", libegl="libEGL.so.1"
    )
    with ac.open_backend("gles") as backend, ac.open_backend("gles", "aligned_malloc") as staged:
        assert backend.renderer == peer.info["GL_RENDERER"]
        yield row("1080p RGBA round trip", round_trip(peer, backend, FULL_HD), READ_INTO)
        yield row("4K RGBA round trip", round_trip(peer, backend, (2160, 3840, 4)), READ_INTO)
        yield row("1080p RGBA round trip, staged", round_trip(peer, staged, FULL_HD), OWN_ARRAYS)
        for label, size in (("4 KiB", 4096), ("a 1080p frame", int(np.prod(FULL_HD)))):
            yield compare(
                f"allocate and drop {label}",
                lambda size=size: backend.allocate(size),
                "moderngl buffer, release",
                lambda size=size: peer.buffer(reserve=size).release(),
            )
