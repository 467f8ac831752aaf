"""One conversion from any image to uint8 RGB, and one resize."""

from typing import IO

import numpy as np
from PIL import Image, ImageOps

from cnnvit.metrics import Array

FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM")
# The last three cannot be read. They are listed so as to be reported, not passed over.
SUFFIXES = (
    *(".jpg", ".jpeg", ".jfif", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff", ".ppm", ".pgm"),
    *(".avif", ".heic", ".heif"),
)


def decode(file: IO[bytes]) -> Array:
    """(height, width, 3) uint8, upright. Pillow refuses an image of over 178 megapixels."""
    image = Image.open(file, formats=FORMATS)
    ImageOps.exif_transpose(image, in_place=True)
    if image.mode == "F":
        raise ValueError("floating-point pixels have no known range: save it with 8 or 16 bits")
    if image.mode.startswith("I"):  # 16-bit grey, which Pillow would clip to white
        return np.repeat((np.asarray(image) >> 8).astype(np.uint8)[..., None], 3, axis=2)
    return np.asarray(image.convert("RGB"))


def resize(pixels: Array, size: int) -> Array:
    """Bicubic, straight to size x size."""
    if pixels.shape[:2] == (size, size):
        return pixels
    return np.asarray(Image.fromarray(pixels).resize((size, size), Image.Resampling.BICUBIC))
