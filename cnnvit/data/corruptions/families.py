"""The families: noise, blur, weather and digital. Each maps planes (N, 3, S, S) to planes."""

import io
from collections.abc import Callable

import numpy as np
from PIL import Image
from scipy import ndimage

from cnnvit.data.corruptions.planes import (
    Floats,
    Streams,
    gaussian_matrix,
    normal,
    sample,
    separable,
    streak,
    to_pixels,
    to_planes,
    uniform,
    zoom_matrix,
)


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
    return (planes + strength * cloud) * (peak / (peak + strength))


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
    return colour * np.minimum(value + amount, 1)


def contrast(planes: Floats, factor: float) -> Floats:
    """Scale each channel of each image by `factor` about its own mean."""
    # Sums of 8-bit levels are exact in float64, so the order of summation cannot matter.
    means = planes.mean(axis=(2, 3), keepdims=True, dtype=np.float64).astype(np.float32)
    return means + factor * (planes - means)


def elastic_transform(
    planes: Floats, streams: Streams, amplitude: float, smoothing: float, jitter: float
) -> Floats:
    """Warp by a random affine map, then by a smooth random displacement.

    All three parameters are shares of the image's side. The jitter falls as the displacement
    grows rougher, so severity does not order the pixel error. CIFAR-C's affine step rounds
    positions to 1/32 of a pixel; this one does not.
    """
    side = planes.shape[-1]
    warped = sample(planes, _affine_points(streams, side, jitter * side), "mirror")
    if amplitude == 0:
        return warped
    sigma = smoothing * side
    smooth = gaussian_matrix(side, sigma, "reflect", radius=round(3 * sigma))
    reach = amplitude * side
    displacement = separable(uniform(streams, (2, side, side), -reach, reach), smooth)
    return sample(warped, np.indices((side, side), dtype=np.float32) + displacement, "reflect")


def _affine_points(streams: Streams, side: int, jitter: float) -> Floats:
    """Return where each output pixel reads from, (N, 2, S, S), under a random affine map.

    The map moves three corners of a central square by up to `jitter` pixels on each axis.
    """
    corners = side // 2 + side // 3 * np.array([[1.0, 1.0], [-1.0, 1.0], [-1.0, -1.0]])
    moved = np.ones((len(streams), 3, 3))
    moved[:, :, :2] = corners + uniform(streams, (3, 2), -jitter, jitter)
    # Solved from the moved corners back to the originals, the direction that sampling needs.
    back = np.linalg.solve(moved, corners[None]).astype(np.float32)[..., None, None]
    rows, columns = np.indices((side, side), dtype=np.float32)
    return back[:, 0] * rows + back[:, 1] * columns + back[:, 2]


def pixelate(planes: Floats, scale: float) -> Floats:
    """Shrink by `scale` and enlarge again, both with a box filter."""
    small = int(planes.shape[-1] * scale)

    def coarsen(image: Image.Image) -> Image.Image:
        shrunk = image.resize((small, small), Image.Resampling.BOX)
        return shrunk.resize(image.size, Image.Resampling.BOX)

    return _through_pillow(planes, coarsen)


def jpeg_compression(planes: Floats, quality: int) -> Floats:
    """Encode as JPEG at `quality` and decode. Exact levels may vary with Pillow's codec."""

    def round_trip(image: Image.Image) -> Image.Image:
        encoded = io.BytesIO()
        image.save(encoded, "JPEG", quality=quality)
        return Image.open(encoded, formats=["JPEG"])

    return _through_pillow(planes, round_trip)


def _through_pillow(planes: Floats, edit: Callable[[Image.Image], Image.Image]) -> Floats:
    edited = [np.asarray(edit(Image.fromarray(image))) for image in to_pixels(planes)]
    return to_planes(np.stack(edited))
