"""CIFAR-C-style corruptions (Hendrycks and Dietterich, 2019) and plain Gaussian noise.

A corrupted image depends on its own pixels and the condition alone, so any subset of a test
set, in any order and at any batch size, meets the same corruptions.

The parameters are CIFAR-C's, but scores are not comparable with its leaderboard:

- Its generator was unseeded, so the random draws differ.
- Its fifteenth family, frost, needs photographs and is absent.
- It truncates to 8 bits, which darkens by half a level, and does so midway through glass blur
  and snow too. Here the result is rounded, once.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from cnnvit.data.corruptions import families
from cnnvit.data.corruptions.planes import (
    Floats,
    Pixels,
    image_streams,
    normal,
    to_pixels,
    to_planes,
)
from cnnvit.study.stages import SEVERITIES

_SMALLEST_SIDE = 8
# 64 images of 32 pixels: enough to hide NumPy's overhead, few enough to stay in the cache.
_CHUNK_PIXELS = 64 * 32 * 32


@dataclass(frozen=True)
class Family:
    """A kind of corruption, and its arguments at each severity.

    `apply` takes planes (N, 3, S, S), then one random stream per image if `random`, then the
    values of one entry of `levels`. Its result may stray outside 0-1.
    """

    apply: Callable[..., Floats]
    levels: tuple[tuple[float, ...], ...]
    random: bool = False


def _single(*values: float) -> tuple[tuple[float, ...], ...]:
    return tuple((value,) for value in values)


_DEFOCUS = ((0.3, 0.4), (0.4, 0.5), (0.5, 0.6), (1, 0.2), (1.5, 0.1))
_GLASS = ((0.05, 1, 1), (0.25, 1, 1), (0.4, 1, 1), (0.25, 1, 2), (0.4, 1, 2))
_MOTION = ((6, 1), (6, 1.5), (6, 2), (8, 2), (9, 2.5))
_SNOW = (
    (0.1, 0.2, 1, 0.6, 8, 3, 0.95),
    (0.1, 0.2, 1, 0.5, 10, 4, 0.9),
    (0.15, 0.3, 1.75, 0.55, 10, 4, 0.9),
    (0.25, 0.3, 2.25, 0.6, 12, 6, 0.85),
    (0.3, 0.3, 1.25, 0.65, 14, 12, 0.8),
)
_FOG = ((0.2, 3), (0.5, 3), (0.75, 2.5), (1, 2), (1.5, 1.75))
_ELASTIC = (
    (0, 0, 0.08),
    (0.05, 0.2, 0.07),
    (0.08, 0.06, 0.06),
    (0.1, 0.04, 0.05),
    (0.1, 0.03, 0.03),
)

FAMILIES = {
    family.apply.__name__: family
    for family in (
        Family(families.gaussian_noise, _single(0.04, 0.06, 0.08, 0.09, 0.10), random=True),
        Family(families.shot_noise, _single(500, 250, 100, 75, 50), random=True),
        Family(families.impulse_noise, _single(0.01, 0.02, 0.03, 0.05, 0.07), random=True),
        Family(families.defocus_blur, _DEFOCUS),
        Family(families.glass_blur, _GLASS, random=True),
        Family(families.motion_blur, _MOTION, random=True),
        Family(families.zoom_blur, _single(1.06, 1.11, 1.15, 1.20, 1.25)),
        Family(families.snow, _SNOW, random=True),
        Family(families.fog, _FOG, random=True),
        Family(families.brightness, _single(0.05, 0.1, 0.15, 0.2, 0.3)),
        Family(families.contrast, _single(0.75, 0.5, 0.4, 0.3, 0.15)),
        Family(families.elastic_transform, _ELASTIC, random=True),
        Family(families.pixelate, _single(0.95, 0.9, 0.85, 0.75, 0.65)),
        Family(families.jpeg_compression, _single(80, 65, 58, 50, 40)),
    )
}


def _check_pixels(images: Pixels) -> None:
    """Raise ValueError unless `images` is uint8 (N, H, W, 3)."""
    if images.dtype != np.uint8 or images.ndim != 4 or images.shape[3] != 3:
        raise ValueError(f"images must be uint8 (N, H, W, 3), not {images.dtype} {images.shape}")


def corrupt(images: Pixels, family: str, severity: int) -> Pixels:
    """Corrupt square images, uint8 (N, S, S, 3), into a new array of that shape and type.

    The constants are made for S = 32, and any S from 8 up works. Lengths in pixels (blur radii,
    shifts, flakes) do not scale with S, so they are milder on larger images. Zoom, pixelate, the
    fog's cloud and the elastic parameters are relative to S. Zoom works in whole pixels, so at
    S = 8 the mildest zoom_blur changes nothing.
    """
    if family not in FAMILIES:
        raise ValueError(f"unknown corruption {family!r}; choose from {', '.join(FAMILIES)}")
    if not isinstance(severity, int | np.integer) or severity not in SEVERITIES:
        raise ValueError(f"severity must be an integer from 1 to 5, not {severity!r}")
    _check_pixels(images)
    count, height, width, _ = images.shape
    if height != width or height < _SMALLEST_SIDE:
        raise ValueError(
            f"images must be square and at least {_SMALLEST_SIDE} pixels, not {height} x {width}"
        )

    chosen = FAMILIES[family]
    level = chosen.levels[severity - 1]
    corrupted = np.empty(images.shape, dtype=np.uint8)
    step = max(1, _CHUNK_PIXELS // (height * width))
    for start in range(0, count, step):
        chunk = np.asarray(images[start : start + step])
        if chosen.random:
            streams = image_streams(chunk, f"{family}/{severity:d}")
            planes = chosen.apply(to_planes(chunk), streams, *level)
        else:
            planes = chosen.apply(to_planes(chunk), *level)
        corrupted[start : start + step] = to_pixels(planes)
    return corrupted


def noise_field(images: Pixels) -> Floats:
    """Draw the standard normal field of each image: uint8 (N, H, W, 3) to float32 of that shape.

    It is seeded by the image's pixels, and independent of the gaussian_noise family's draws.
    """
    _check_pixels(images)
    return normal(image_streams(images, "noise_field"), images.shape[1:])


def add_noise(images: Pixels, sigma: float, field: Floats | None = None) -> Floats:
    """Return pixels / 255 + sigma * z, clipped to 0-1 and not quantised: float32 (N, H, W, 3).

    An image's z is the same at every sigma, so the points of a sweep differ by sigma alone.
    Pass `field=noise_field(images)` to draw it once for the sweep; it is left unchanged.
    """
    _check_pixels(images)
    if not (math.isfinite(sigma) and sigma >= 0):
        raise ValueError(f"sigma must be finite and at least 0, not {sigma!r}")
    if field is not None and field.shape != images.shape:
        raise ValueError(f"field has shape {field.shape}, but images have {images.shape}")
    noisy = np.array(images, dtype=np.float32, order="C")
    noisy /= 255
    if sigma > 0:
        noisy += np.float32(sigma) * (noise_field(images) if field is None else field)
        np.clip(noisy, 0, 1, out=noisy)
    return noisy
