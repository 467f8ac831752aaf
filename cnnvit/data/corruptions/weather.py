"""The weather families. Each maps planes (N, 3, S, S) to planes."""

import numpy as np

from cnnvit.data.corruptions.draws import Streams, normal, uniform
from cnnvit.data.corruptions.layout import Floats
from cnnvit.data.corruptions.resampling import separable, streak, zoom_matrix


def snow(
    planes: Floats,
    streams: Streams,
    mean: float,
    deviation: float,
    zoom: float,
    threshold: float,
    radius: int,
    sigma: float,
    blend: float,
) -> Floats:
    """Whiten the scene, keeping `blend` of it, and add white streaks within 45 degrees of vertical.

    Flakes are the values of an enlarged normal field that reach `threshold`. Their layer is
    added twice, the second time turned by half a circle.
    """
    side = planes.shape[-1]
    field = np.float32(mean) + np.float32(deviation) * normal(streams, (1, side, side))
    field = separable(field, zoom_matrix(side, zoom))
    flakes = np.where(field < threshold, 0, np.minimum(field, 1))
    layer = streak(flakes, uniform(streams, (), -135, -45), radius, sigma)

    red, green, blue = np.split(planes, 3, axis=1)
    luma = 0.299 * red + 0.587 * green + 0.114 * blue
    scene: Floats = blend * planes + (1 - blend) * np.maximum(planes, 1.5 * luma + 0.5)
    return scene + (layer + layer[..., ::-1, ::-1])


def fog(planes: Floats, streams: Streams, strength: float, decay: float) -> Floats:
    """Add a fractal cloud of height `strength`, and rescale to stay under the brightest value."""
    side = planes.shape[-1]
    # The fractal halves its grid, so other sizes take a corner of the next power of two.
    cloud = _cloud(streams, 1 << (side - 1).bit_length(), decay)[:, None, :side, :side]
    peak = planes.max(axis=(1, 2, 3), keepdims=True)
    fogged: Floats = (planes + strength * cloud) * (peak / (peak + strength))
    return fogged


def _cloud(streams: Streams, side: int, decay: float) -> Floats:
    """Grow a diamond-square fractal on a torus: (N, side, side), each spanning 0 to 1.

    Every cell starts as its own random offset. From coarse to fine, the offset is scaled and
    the mean of four finished neighbours is added.
    """
    height = uniform(streams, (side, side), -1, 1)
    height[:, 0, 0] = 0
    step, roughness = side, 1.0
    while step > 1:
        half = step // 2
        corners = height[:, ::step, ::step]
        centres = height[:, half::step, half::step]
        tops = height[:, ::step, half::step]
        lefts = height[:, half::step, ::step]
        across = corners + np.roll(corners, -1, axis=2)
        down = corners + np.roll(corners, -1, axis=1)
        centres[:] = roughness * centres + (across + np.roll(across, -1, axis=1)) / 4
        tops[:] = roughness * tops + (across + centres + np.roll(centres, 1, axis=1)) / 4
        lefts[:] = roughness * lefts + (down + centres + np.roll(centres, 1, axis=2)) / 4
        # CIFAR-C applies its decaying scale twice to each offset, hence the square.
        step, roughness = half, roughness / decay**2
    height -= height.min(axis=(1, 2), keepdims=True)
    height /= height.max(axis=(1, 2), keepdims=True)
    return height


def brightness(planes: Floats, amount: float) -> Floats:
    """Add `amount` to the HSV value, up to 1, keeping hue and saturation."""
    # At fixed hue and saturation RGB is proportional to the value. Black counts as grey.
    value = planes.max(axis=1, keepdims=True)
    colour = np.divide(planes, value, out=np.ones_like(planes), where=value > 0)
    brighter: Floats = colour * np.minimum(value + amount, 1)
    return brighter
