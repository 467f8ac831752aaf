"""The blur families. Each maps planes (N, 3, S, S) to planes."""

import numpy as np
from scipy import ndimage

from cnnvit.data.corruptions.draws import Streams, uniform
from cnnvit.data.corruptions.layout import Floats
from cnnvit.data.corruptions.resampling import gaussian_matrix, separable, streak, zoom_matrix


def defocus_blur(planes: Floats, radius: float, sigma: float) -> Floats:
    """Average over a disk of `radius`, then soften with a 3 x 3 Gaussian of deviation `sigma`.

    Below radius 1 the disk is a single pixel, and the Gaussian is the whole blur.
    """
    offsets = np.arange(-int(radius), int(radius) + 1)
    disk = np.hypot(offsets[:, None], offsets) <= radius
    averaged = ndimage.correlate(planes, (disk / disk.sum())[None, None], mode="mirror")
    return separable(averaged, gaussian_matrix(planes.shape[-1], sigma, "mirror", radius=1))


def glass_blur(planes: Floats, streams: Streams, sigma: float, shift: int, passes: int) -> Floats:
    """Blur, let each pixel take a random neighbour's colour `passes` times, and blur again.

    CIFAR-C describes swapping pixels, but its swap of two array views only copies one onto the
    other, and its offsets run from -shift to shift - 1. This follows what it does. At shift 1,
    the only one in use, its scan never reads a pixel it has written, so one gather is exact.
    """
    count, channels, side, _ = planes.shape
    blur = gaussian_matrix(side, sigma, "nearest", radius=round(4 * sigma))
    flat = separable(planes, blur).reshape(count, channels, -1)
    inner = slice(shift + 1, side - shift + 1)
    for _ in range(passes):
        draws = uniform(streams, (2, side - 2 * shift, side - 2 * shift), 0, 2 * shift)
        offsets = draws.astype(np.intp) - shift
        source = np.tile(np.arange(side * side).reshape(side, side), (count, 1, 1))
        source[:, inner, inner] += offsets[:, 0] * side + offsets[:, 1]
        flat = np.take_along_axis(flat, source.reshape(count, 1, -1), axis=2)
    return separable(flat.reshape(planes.shape), blur)


def motion_blur(planes: Floats, streams: Streams, radius: int, sigma: float) -> Floats:
    """Smear each image to one side, at a random angle within 45 degrees of horizontal."""
    return streak(planes, uniform(streams, (), -45, 45), radius, sigma)


def zoom_blur(planes: Floats, largest: float) -> Floats:
    """Average the image and its zooms by 1, 1.01, ... `largest`. It counts twice, as in CIFAR-C."""
    percents = range(100, round(100 * largest) + 1)
    total = planes.copy()
    for percent in percents:
        total += separable(planes, zoom_matrix(planes.shape[-1], percent / 100))
    total /= len(percents) + 1
    return total
