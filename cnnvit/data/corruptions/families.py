"""The table of families and severities, and the function that applies one cell of it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from types import MappingProxyType

import numpy as np

from cnnvit.data.corruptions import blur, digital, noise, weather
from cnnvit.data.corruptions.draws import image_streams
from cnnvit.data.corruptions.layout import Floats, Pixels, check_pixels, to_pixels, to_planes

SEVERITIES = (1, 2, 3, 4, 5)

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

FAMILIES: Mapping[str, Family] = MappingProxyType(
    {
        "gaussian_noise": Family(
            noise.gaussian_noise, _single(0.04, 0.06, 0.08, 0.09, 0.10), random=True
        ),
        "shot_noise": Family(noise.shot_noise, _single(500, 250, 100, 75, 50), random=True),
        "impulse_noise": Family(
            noise.impulse_noise, _single(0.01, 0.02, 0.03, 0.05, 0.07), random=True
        ),
        "defocus_blur": Family(blur.defocus_blur, _DEFOCUS),
        "glass_blur": Family(blur.glass_blur, _GLASS, random=True),
        "motion_blur": Family(blur.motion_blur, _MOTION, random=True),
        "zoom_blur": Family(blur.zoom_blur, _single(1.06, 1.11, 1.15, 1.20, 1.25)),
        "snow": Family(weather.snow, _SNOW, random=True),
        "fog": Family(weather.fog, _FOG, random=True),
        "brightness": Family(weather.brightness, _single(0.05, 0.1, 0.15, 0.2, 0.3)),
        "contrast": Family(digital.contrast, _single(0.75, 0.5, 0.4, 0.3, 0.15)),
        "elastic_transform": Family(digital.elastic_transform, _ELASTIC, random=True),
        "pixelate": Family(digital.pixelate, _single(0.95, 0.9, 0.85, 0.75, 0.65)),
        "jpeg_compression": Family(digital.jpeg_compression, _single(80, 65, 58, 50, 40)),
    }
)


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
    check_pixels(images)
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
