"""Noise: three families on planes (N, 3, S, S), and unquantised Gaussian noise for sweeps."""

import math

import numpy as np

from cnnvit.data.corruptions.draws import Streams, image_streams, normal, uniform
from cnnvit.data.corruptions.layout import Floats, Pixels, check_pixels


def noise_field(images: Pixels) -> Floats:
    """Draw the standard normal field of each image: uint8 (N, H, W, 3) to float32 of that shape.

    It is seeded by the image's pixels, and independent of the gaussian_noise family's draws.
    """
    check_pixels(images)
    return normal(image_streams(images, "noise_field"), images.shape[1:])


def add_noise(images: Pixels, sigma: float, field: Floats | None = None) -> Floats:
    """Return pixels / 255 + sigma * z, clipped to 0-1 and not quantised: float32 (N, H, W, 3).

    An image's z is the same at every sigma, so the points of a sweep differ by sigma alone.
    Pass `field=noise_field(images)` to draw it once for the sweep; it is left unchanged.
    """
    check_pixels(images)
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


def gaussian_noise(planes: Floats, streams: Streams, sigma: float) -> Floats:
    """Add independent normal noise of deviation `sigma` to every value."""
    return planes + np.float32(sigma) * normal(streams, planes.shape[1:])


def shot_noise(planes: Floats, streams: Streams, photons: float) -> Floats:
    """Replace each value by a Poisson count, where white collects `photons` on average."""
    counts = [s.poisson(image * photons) for s, image in zip(streams, planes, strict=True)]
    return np.array(counts, dtype=np.float32) / np.float32(photons)


def impulse_noise(planes: Floats, streams: Streams, share: float) -> Floats:
    """Set `share` of the values to 0 or 1, evenly. Channels are hit apart, so specks are colour."""
    draws = uniform(streams, planes.shape[1:], 0, 1)
    return np.where(draws < share, draws < share / 2, planes)
