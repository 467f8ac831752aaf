"""The digital families. Each maps planes (N, 3, S, S) to planes."""

import io
from collections.abc import Callable

import numpy as np
from PIL import Image

from cnnvit.data.corruptions.draws import Streams, uniform
from cnnvit.data.corruptions.layout import Floats, to_pixels, to_planes
from cnnvit.data.corruptions.resampling import gaussian_matrix, sample, separable


def contrast(planes: Floats, factor: float) -> Floats:
    """Scale each channel of each image by `factor` about its own mean."""
    # Sums of 8-bit levels are exact in float64, so the order of summation cannot matter.
    means = planes.mean(axis=(2, 3), keepdims=True, dtype=np.float64).astype(np.float32)
    flattened: Floats = means + factor * (planes - means)
    return flattened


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
    points: Floats = back[:, 0] * rows + back[:, 1] * columns + back[:, 2]
    return points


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
