"""The two image layouts, and conversion between them.

Callers hold `Pixels`: uint8 (N, H, W, 3). The families work on "planes": float32 (N, 3, H, W)
on a 0-1 scale, where a separable filter is a matrix product on the last two axes.
"""

import numpy as np
from numpy.typing import NDArray

Pixels = NDArray[np.uint8]
Floats = NDArray[np.float32]


def check_pixels(images: Pixels) -> None:
    """Raise ValueError unless `images` is uint8 (N, H, W, 3)."""
    if images.dtype != np.uint8 or images.ndim != 4 or images.shape[3] != 3:
        raise ValueError(f"images must be uint8 (N, H, W, 3), not {images.dtype} {images.shape}")


def to_planes(images: Pixels) -> Floats:
    """Convert uint8 (N, H, W, 3) to float32 (N, 3, H, W) on a 0-1 scale."""
    planes = np.array(images.transpose(0, 3, 1, 2), dtype=np.float32, order="C")
    planes /= 255
    return planes


def to_pixels(planes: Floats) -> Pixels:
    """Clip (N, 3, H, W) to 0-1 and round it to uint8 (N, H, W, 3)."""
    levels: Pixels = np.rint(np.clip(planes, 0, 1) * 255).astype(np.uint8)
    return levels.transpose(0, 2, 3, 1)
