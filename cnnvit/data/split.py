"""Stratified splits and subsets that depend on the pixels, not on any random number generator."""

import hashlib
from collections.abc import Sequence

import numpy as np

from cnnvit.metrics import Array


def pixel_hash(pixels: Array) -> bytes:
    """SHA-256 of a (height, width, 3) uint8 image at its own size."""
    height, width, _ = pixels.shape
    return hashlib.sha256(f"{height}x{width}:".encode() + pixels.tobytes()).digest()


def _keys(hashes: Sequence[bytes], seed: int) -> Array:
    return np.array([hashlib.sha256(f"{seed}:".encode() + h).digest() for h in hashes])


def hold_out(labels: Array, hashes: Sequence[bytes], fraction: float, seed: int) -> Array:
    """A mask of `fraction` of each class: at least one image, unless it is the class's only one."""
    keys = _keys(hashes, seed)
    held = np.zeros(len(labels), dtype=bool)
    for label in np.unique(labels):
        members = np.flatnonzero(labels == label)
        count = min(max(1, round(fraction * len(members))), len(members) - 1)
        held[members[np.argsort(keys[members], kind="stable")[:count]]] = True
    return held


def three_ways(
    labels: Array, hashes: Sequence[bytes], families: Array, shares: Sequence[float], seed: int
) -> Array:
    """Each image's side: 0 for training, or 1 + the place of its share. Families stay together.

    A family counts with the class of its first image. Every class keeps a family for training.
    """
    _, first, family, sizes = np.unique(
        families, return_index=True, return_inverse=True, return_counts=True
    )
    keys = _keys([hashes[image] for image in first], seed)
    sides = np.zeros(len(first), dtype=np.intp)
    for label in np.unique(labels[first]):
        members = np.flatnonzero(labels[first] == label)
        members = members[np.argsort(keys[members], kind="stable")]
        # The largest always trains; on another side it would outweigh the rest of its class.
        free = np.delete(members, sizes[members].argmax())
        for side, share in enumerate(shares, 1):
            wanted = max(1, round(share * sizes[members].sum()))
            taken = np.cumsum(sizes[free]) - sizes[free] < wanted
            sides[free[taken]], free = side, free[~taken]
    return sides[family]


def spread(total: int, count: int | None) -> Array:
    """`count` evenly spaced indices. Images are stored by class, so these are stratified."""
    count = total if count is None else min(count, total)
    return (2 * np.arange(count) + 1) * total // (2 * count)
