"""Data that shows when bytes are lost or misplaced, and the one kernel that the rules run."""

import numpy as np
from numpy.typing import NDArray

INVERT = {
    "host": "def invert(size, words): words[:] = ~words",
    "opencl": "kernel void invert(global uint *words) { words[get_global_id(0)] ^= ~0u; }",
    "gles": """#version 310 es
        layout(local_size_x = 1) in;
        layout(std430, binding = 0) buffer Words { uint words[]; };
        void invert() { words[gl_GlobalInvocationID.x] ^= ~0u; }""",
}


def pattern(size: int, seed: int) -> NDArray[np.uint8]:
    """Bytes that differ from those of any other seed, or of another place in the same one."""
    return np.frombuffer(np.random.default_rng(seed).bytes(size), np.uint8)
