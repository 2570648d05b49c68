"""Data that shows when bytes are lost or misplaced, and the one kernel that the rules run."""

import numpy as np
from numpy.typing import NDArray

from allocator_core.regions.region import MemoryRegion
from allocator_core.testing.verdict import Violation

Bytes = NDArray[np.uint8]

INVERT = {
    "host": "def invert(size, words): words[:] = ~words",
    "opencl": "kernel void invert(global uint *words) { words[get_global_id(0)] ^= ~0u; }",
    "gles": """#version 310 es
        layout(local_size_x = 1) in;
        layout(std430, binding = 0) buffer Words { uint words[]; };
        void invert() { words[gl_GlobalInvocationID.x] ^= ~0u; }""",
}


def pattern(size: int, seed: int) -> Bytes:
    """Bytes that differ from those of any other seed, or of another place in the same one."""
    return np.random.SFC64(seed).random_raw(size // 8 + 1).view(np.uint8)[:size]


def write(region: MemoryRegion, seed: int) -> Bytes:
    with region.map("discard") as array:
        array[:] = written = pattern(region.size, seed)
    return written


def expect(region: MemoryRegion, expected: Bytes, fault: str) -> None:
    with region.map("r") as array:
        wrong = np.flatnonzero(array != expected)
    if wrong.size:
        raise Violation(
            f"{fault}: {wrong.size} wrong bytes of {region.size}, the first at offset {wrong[0]}"
        )
