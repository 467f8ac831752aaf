"""Stratified splits and subsets that depend on the pixels, not on any random number generator."""

import hashlib
from collections.abc import Sequence

import numpy as np

from cnnvit.metrics import Array


def pixel_hash(pixels: Array) -> bytes:
    """SHA-256 of a (height, width, 3) uint8 image at its own size."""
    height, width, _ = pixels.shape
    return hashlib.sha256(f"{height}x{width}:".encode() + pixels.tobytes()).digest()


def hold_out(labels: Array, hashes: Sequence[bytes], fraction: float, seed: int) -> Array:
    """A mask of `fraction` of each class: at least one image, unless it is the class's only one."""
    keys = np.array([hashlib.sha256(f"{seed}:".encode() + h).digest() for h in hashes])
    held = np.zeros(len(labels), dtype=bool)
    for label in np.unique(labels):
        members = np.flatnonzero(labels == label)
        count = min(max(1, round(fraction * len(members))), len(members) - 1)
        held[members[np.argsort(keys[members], kind="stable")[:count]]] = True
    return held


def spread(total: int, count: int | None) -> Array:
    """`count` evenly spaced indices. Images are stored by class, so these are stratified."""
    count = total if count is None else min(count, total)
    return (2 * np.arange(count) + 1) * total // (2 * count)
