"""Random draws that belong to an image, not to its place in a batch."""

import hashlib
from collections.abc import Sequence

import numpy as np

from cnnvit.data.corruptions.layout import Floats, Pixels

Streams = Sequence[np.random.Generator]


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
