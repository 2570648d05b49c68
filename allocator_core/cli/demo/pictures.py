"""Reads any ordinary image as 8-bit grey, and writes the result."""

import contextlib
import io
import os
import warnings
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFile, ImageOps, UnidentifiedImageError

from allocator_core.cli.demo import depth
from allocator_core.cli.demo.filters import Picture
from allocator_core.cli.failure import fail
from allocator_core.system.files import replacing


def read_grey(path: Path) -> Picture:
    """Return the image's first frame, the right way up."""
    try:
        with warnings.catch_warnings(action="ignore"), _decoders_silenced():
            warnings.simplefilter("error", Image.DecompressionBombWarning)
            with Image.open(path) as image:
                return _grey(_eight_bits_a_colour(image))
    except UnidentifiedImageError:
        fail(f"cannot read {path}: it isn't an image of a known format")
    except (Image.DecompressionBombWarning, Image.DecompressionBombError):
        limit = f"{Image.MAX_IMAGE_PIXELS:,}"
        fail(f"cannot read {path}: it has more than {limit} pixels")
    except Exception as error:  # Pillow's decoders report damage with many types of error.
        fail(f"cannot read {path}: {_cause(error)}")


def make_test_card() -> Picture:
    card = Image.linear_gradient("L").resize((1920, 1080))
    draw = ImageDraw.Draw(card)
    for step in range(8):
        draw.rectangle((240 * step, 0, 240 * step + 239, 160), fill=255 - 36 * step)
        radius = 420 - 50 * step
        draw.ellipse((960 - radius, 620 - radius, 960 + radius, 620 + radius), 200 * (step % 2))
    draw.text((60, 220), "allocator-core", fill=255, font_size=72)
    return np.asarray(card)


def write(picture: Picture, path: Path) -> None:
    image_format = format_of(path)
    encoded = io.BytesIO()  # Some encoders seek, which a pipe can't.
    try:
        Image.fromarray(picture).save(encoded, image_format)
        with replacing(path) as draft:
            draft.write_bytes(encoded.getvalue())
    except Exception as error:  # Each of Pillow's encoders has its own errors.
        fail(f"cannot write {path}: {_cause(error)}")


@contextlib.contextmanager
def _decoders_silenced() -> Iterator[None]:
    """libtiff prints its complaints straight to standard error."""
    with open(os.dup(2), "wb") as original, open(os.devnull, "wb") as nowhere:
        os.dup2(nowhere.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(original.fileno(), 2)


def _eight_bits_a_colour(image: ImageFile.ImageFile) -> Image.Image:
    opened = depth.open_low_bytes(image)
    if opened is None:
        return _upright(image)
    low_bytes, channels = opened
    low = np.asarray(_upright(low_bytes))[..., channels]
    return Image.fromarray(depth.narrowed_colours(np.asarray(_upright(image)), low))


def _upright(image: Image.Image) -> Image.Image:
    image.load()
    # Damaged EXIF data spoils only the rotation.
    with contextlib.suppress(Exception):
        ImageOps.exif_transpose(image, in_place=True)
    return image


def _grey(image: Image.Image) -> Picture:
    if image.mode.startswith("I;16"):
        return depth.narrowed(np.asarray(image))
    if image.mode in ("I", "F"):
        return _stretched(image)
    if image.mode == "LAB":
        return np.asarray(image.getchannel("L"))
    if image.has_transparency_data:
        # Both black and white shapes stand out from mid-grey.
        backdrop = Image.new("RGBA", image.size, "grey")
        image = Image.alpha_composite(backdrop, image.convert("RGBA"))
    return np.asarray(image.convert("L"))


def _stretched(image: Image.Image) -> Picture:
    """Spread the finite values over 0 to 255: these modes have no fixed white."""
    values = np.asarray(image, dtype=np.float64)
    finite = values[np.isfinite(values)]
    low, high = (finite.min(), finite.max()) if finite.size else (0, 0)
    values = np.nan_to_num(values, nan=low, neginf=low, posinf=high)
    grey: Picture = np.rint((values - low) * (255 / (high - low or 1))).astype(np.uint8)
    return grey


def format_of(path: Path) -> str:
    image_format = Image.registered_extensions().get(path.suffix.lower())
    if image_format not in Image.SAVE:
        fail(f"cannot write {path}: its extension names no image format. Try .png.")
    return image_format


def _cause(error: Exception) -> str:
    return getattr(error, "strerror", None) or str(error) or type(error).__name__
