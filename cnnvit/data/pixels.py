"""One conversion from any image to uint8 RGB, and one resize."""

import numpy as np
from PIL import Image, ImageOps

from cnnvit.metrics import Array


def to_rgb(image: Image.Image) -> Array:
    """(height, width, 3) uint8, upright."""
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I"):  # 16-bit grey, which Pillow would clip to white
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    return np.asarray(image.convert("RGB"))


def resize(pixels: Array, size: int) -> Array:
    """Bicubic, straight to size x size."""
    if pixels.shape[:2] == (size, size):
        return pixels
    return np.asarray(Image.fromarray(pixels).resize((size, size), Image.Resampling.BICUBIC))
