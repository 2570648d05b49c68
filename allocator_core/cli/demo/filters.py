"""The Sobel edge filter, once for each backend.

Each takes a padded picture and writes half of |gx| + |gy|, capped at 255. The arithmetic is in
integers, so every backend must give the very same bytes.
"""

from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Picture: TypeAlias = NDArray[np.uint8]

PIXELS_PER_ITEM = 16

_OPENCL = r"""
// PoCL compiles vload16 and abs to slow code: a packed struct and max are four times faster.
typedef struct __attribute__((packed)) { uchar16 pixels; } unaligned;
#define AT(row, column) \
    convert_short16(((global const unaligned *)(corner + (row) * stride + (column)))->pixels)

kernel void edges(global const uchar *padded, global uchar16 *result) {
    size_t x = get_global_id(0), y = get_global_id(1), items_per_row = get_global_size(0);
    size_t stride = 16 * items_per_row + 2;
    global const uchar *corner = padded + y * stride + 16 * x;

    short16 falling = AT(2, 2) - AT(0, 0), rising = AT(0, 2) - AT(2, 0);
    short16 across = AT(1, 2) - AT(1, 0), down = AT(2, 1) - AT(0, 1);
    short16 gx = falling + rising + across + across;
    short16 gy = falling - rising + down + down;
    short16 strength = (max(gx, -gx) + max(gy, -gy)) >> (short16)1;
    result[y * items_per_row + x] = convert_uchar16(min(strength, (short16)255));
}
"""

_GLSL = """#version 310 es
layout(local_size_x = 1) in;
layout(std430, binding = 0) readonly buffer Padded { uint padded[]; };
layout(std430, binding = 1) writeonly buffer Result { uint result[]; };

// Four pixels from any byte on. GLSL reads only whole words.
ivec4 at(uint first) {
    uint shift = first % 4u * 8u, word = padded[first / 4u];
    if (shift != 0u) word = word >> shift | padded[first / 4u + 1u] << (32u - shift);
    return ivec4(uvec4(word) >> uvec4(0, 8, 16, 24) & 255u);
}

void edges() {
    uint x = gl_GlobalInvocationID.x, y = gl_GlobalInvocationID.y;
    uint items_per_row = gl_NumWorkGroups.x, stride = 16u * items_per_row + 2u;
    for (uint word = 0u; word < 4u; word++) {
        uint top = y * stride + 16u * x + 4u * word, middle = top + stride, low = middle + stride;
        ivec4 falling = at(low + 2u) - at(top), rising = at(top + 2u) - at(low);
        ivec4 gx = falling + rising + 2 * (at(middle + 2u) - at(middle));
        ivec4 gy = falling - rising + 2 * (at(low + 1u) - at(top + 1u));
        uvec4 bytes = uvec4(min((abs(gx) + abs(gy)) >> 1, 255)) << uvec4(0, 8, 16, 24);
        result[4u * (y * items_per_row + x) + word] = bytes.x | bytes.y | bytes.z | bytes.w;
    }
}
"""


def pad(picture: Picture) -> Picture:
    """Repeat the border by a pixel, and on to a whole number of work items in each row."""
    return np.pad(picture, ((1, 1), (1, 1 + -picture.shape[1] % PIXELS_PER_ITEM)), mode="edge")


def numpy_edges(padded: Picture) -> Picture:
    values = padded.astype(np.int16)
    smoothed_down = values[:-2] + 2 * values[1:-1] + values[2:]
    gx = smoothed_down[:, 2:] - smoothed_down[:, :-2]
    slope_down = values[2:] - values[:-2]
    gy = slope_down[:, :-2] + 2 * slope_down[:, 1:-1] + slope_down[:, 2:]
    edges: Picture = np.minimum((np.abs(gx) + np.abs(gy)) >> 1, 255).astype(np.uint8)
    return edges


def _host(global_size: tuple[int, ...], padded: Picture, result: Picture) -> None:
    result[:] = numpy_edges(padded)


EDGE_FILTERS: dict[str, Any] = {"opencl": _OPENCL, "gles": _GLSL, "host": _host}
"""What `backend.kernel(source, "edges")` takes, by backend."""
