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


EDGE_FILTERS: dict[str, Any] = {"opencl": _OPENCL, "host": _host}
"""What `backend.kernel(source, "edges")` takes, by backend."""
