"""What the families share: the layout of their images, random draws, and spatial operators.

Callers hold `Pixels`: uint8 (N, H, W, 3). The families work on "planes": float32 (N, 3, H, W)
on a 0-1 scale, where a separable filter is a matrix product on the last two axes.
"""

import hashlib
import math
from collections.abc import Sequence
from typing import Literal

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray
from scipy import ndimage

Pixels = NDArray[np.uint8]
Floats = NDArray[np.float32]
Streams = Sequence[np.random.Generator]  # draws belong to an image, not to its place in a batch


def to_planes(images: Pixels) -> Floats:
    """Convert uint8 (N, H, W, 3) to float32 (N, 3, H, W) on a 0-1 scale."""
    planes = np.array(images.transpose(0, 3, 1, 2), dtype=np.float32, order="C")
    planes /= 255
    return planes


def to_pixels(planes: Floats) -> Pixels:
    """Clip (N, 3, H, W) to 0-1 and round it to uint8 (N, H, W, 3)."""
    levels: Pixels = np.rint(np.clip(planes, 0, 1) * 255).astype(np.uint8)
    return levels.transpose(0, 2, 3, 1)


def image_streams(images: Pixels, condition: str) -> Streams:
    """Seed one generator for each image of (N, H, W, 3) from its pixels and `condition`."""
    prefix = condition.encode() + b"\0"
    digests = (hashlib.sha256(prefix + image.tobytes()).digest() for image in images)
    # PCG64 by name, because default_rng is free to change its bit generator.
    return [np.random.Generator(np.random.PCG64(int.from_bytes(d, "little"))) for d in digests]


def normal(streams: Streams, shape: tuple[int, ...]) -> Floats:
    """Draw standard normal values, (N, *shape), each row from its own stream."""
    values = np.empty((len(streams), *shape), dtype=np.float32)
    for stream, row in zip(streams, values, strict=True):
        stream.standard_normal(dtype=np.float32, out=row)
    return values


def uniform(streams: Streams, shape: tuple[int, ...], low: float, high: float) -> Floats:
    """Draw uniform values from `low` to `high`, (N, *shape), each row from its own stream."""
    values = np.stack([stream.random(shape, dtype=np.float32) for stream in streams])
    values *= high - low
    values += low
    return values


def separable(planes: Floats, matrix: Floats) -> Floats:
    """Apply the one-dimensional operator `matrix` (S, S) down the columns and along the rows."""
    # One small product per plane. Folding the batch into one large product would let BLAS
    # choose its order of summation by batch size, and a last bit can flip a rounded pixel.
    return matrix @ np.ascontiguousarray(planes) @ np.ascontiguousarray(matrix.T)


def gaussian_matrix(
    side: int, sigma: float, border: Literal["nearest", "reflect", "mirror"], radius: int
) -> Floats:
    """Return the (side, side) operator of a Gaussian filter with `radius` taps on each side."""
    identity = np.eye(side, dtype=np.float32)
    matrix = ndimage.gaussian_filter1d(identity, sigma, axis=0, mode=border, radius=radius)
    # Far tails are denormal in float32, and those make a product many times slower.
    return np.where(matrix < 1e-12, 0, matrix).astype(np.float32)


def zoom_matrix(side: int, factor: float) -> Floats:
    """Return the (side, side) operator that magnifies the middle by about `factor`.

    As in CIFAR-C, the crop and its enlargement are whole pixels wide, so the magnification and
    its centre are off by up to a pixel. At 32 pixels that is a good part of the blur.
    """
    crop = math.ceil(side / factor)
    enlarged = round(crop * factor)
    kept = np.arange(side) + (enlarged - side) // 2
    source = (side - crop) // 2 + kept * (crop - 1) / (enlarged - 1)
    weights: Floats = np.maximum(0, 1 - np.abs(source[:, None] - np.arange(side)))
    return weights.astype(np.float32)


def streak(planes: Floats, degrees: Floats, radius: int, sigma: float) -> Floats:
    """Smear each image along its own direction `degrees` (N,): 0 is across, 90 is down.

    This is the motion blur of ImageMagick, which CIFAR-C calls: half a Gaussian over
    2 * radius + 1 steps to one side, each taken to the nearest pixel, with the border repeated.
    """
    reach = 2 * radius
    steps = np.arange(reach + 1)
    weights = np.exp(-0.5 * (steps / sigma) ** 2)
    weights = (weights / weights.sum()).astype(np.float32)
    angles = [math.radians(angle) for angle in degrees.tolist()]
    rows = reach + np.rint(np.outer(steps, [math.sin(a) for a in angles])).astype(np.intp)
    columns = reach + np.rint(np.outer(steps, [math.cos(a) for a in angles])).astype(np.intp)

    padded = np.pad(planes, ((0, 0), (0, 0), (reach, reach), (reach, reach)), mode="edge")
    shifted = sliding_window_view(padded, planes.shape[2:], axis=(2, 3))
    each = np.arange(len(planes))
    total = np.zeros_like(planes)
    for weight, row, column in zip(weights, rows, columns, strict=True):
        if weight > 1e-8:  # The rest cannot move an 8-bit level.
            total += weight * shifted[each, :, row, column]
    return total


def sample(planes: Floats, points: Floats, border: Literal["reflect", "mirror"]) -> Floats:
    """Read each image bilinearly at its `points` (N, 2, S, S), given as (row, column).

    Borders have SciPy's names: "mirror" folds at the last pixel's centre, "reflect" at its edge.
    """
    count, channels, side, _ = planes.shape
    margin = 0.5 if border == "reflect" else 0.0
    span = side - 1 + 2 * margin
    moved = points.reshape(count, 2, -1) + margin
    folded = np.abs(moved - 2 * span * np.rint(moved / (2 * span))) - margin
    folded = np.clip(folded, 0, side - 1)
    whole = np.minimum(np.floor(folded), side - 2)
    down, across = np.split(folded - whole, 2, axis=1)

    row, column = np.split(whole.astype(np.intp), 2, axis=1)
    starts = np.arange(count * channels).reshape(count, channels, 1) * side * side
    corner = starts + (row * side + column)
    flat = planes.ravel()
    upper = flat[corner] * (1 - across) + flat[corner + 1] * across
    lower = flat[corner + side] * (1 - across) + flat[corner + side + 1] * across
    values: Floats = upper * (1 - down) + lower * down
    return values.reshape(planes.shape)
