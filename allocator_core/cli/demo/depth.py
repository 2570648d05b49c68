"""Brings 16-bit samples down to 8 bits. A camera often fills only the low 10, 12 or 14."""

import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageFile

# The share of samples that may clip, so that a few stuck pixels don't darken all the others.
_OUTLIERS = 0.001
_OTHER_BYTE = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}
# For each of Pillow's raw modes that drop the low bytes: one that reads them, and into which bands.
_LOW_BYTES = {
    f"{bands};16{order}": (f"{bands};16{other}", slice(None))
    for bands in ("RGB", "RGBA", "RGBX")
    for order, other in _OTHER_BYTE.items()
} | {"LA;16B": ("RGBA", [1, 1, 1, 3])}


def narrowed(samples: NDArray[Any]) -> NDArray[np.uint8]:
    """The top 8 of the bits that the samples use."""
    brightest = int(np.quantile(samples, 1 - _OUTLIERS, method="higher"))
    shifted = samples >> max(brightest.bit_length() - 8, 0)
    return np.asarray(np.minimum(shifted, 255), np.uint8)


def narrowed_colours(high: NDArray[Any], low: NDArray[Any]) -> NDArray[np.uint8]:
    """The same for RGB or RGBA given as two bytes. Opacity may have a depth of its own."""
    samples = high.astype(np.uint16) << 8 | low
    return np.dstack([narrowed(part) for part in (samples[..., :3], samples[..., 3:]) if part.size])


def open_low_bytes(image: ImageFile.ImageFile) -> tuple[Image.Image, Any] | None:
    """Pillow keeps only the high bytes of 16-bit colour. For such an image, yet to be loaded, give
    a twin that decodes the low ones, and an index that puts its bands in the image's order.
    """
    if image.format not in ("PNG", "TIFF") or not image.tile:
        return None
    arguments: Any = image.tile[0].args
    raw_mode = arguments if isinstance(arguments, str) else arguments[0]
    if raw_mode not in _LOW_BYTES:
        return None
    other_mode, bands = _LOW_BYTES[raw_mode]
    assert image.fp is not None
    twin = Image.open(image.fp)
    changed = other_mode if isinstance(arguments, str) else None
    twin.tile = [
        tile._replace(args=changed or (other_mode, *tile.args[1:]))  # type: ignore[index]
        for tile in twin.tile
    ]
    return twin, bands
