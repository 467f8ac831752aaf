"""Stratified splits and subsets that depend on the pixels, not on any random number generator."""

import hashlib
from collections.abc import Sequence

import numpy as np

from cnnvit.metrics import Array

FEW = 16  # a family of no more images is never too big to hold out


def pixel_hash(pixels: Array) -> bytes:
    """SHA-256 of a (height, width, 3) uint8 image at its own size."""
    height, width, _ = pixels.shape
    return hashlib.sha256(f"{height}x{width}:".encode() + pixels.tobytes()).digest()


def _keys(hashes: Sequence[bytes], seed: int) -> Array:
    return np.array([hashlib.sha256(f"{seed}:".encode() + h).digest() for h in hashes])


def hold_out(labels: Array, hashes: Sequence[bytes], fraction: float, seed: int) -> Array:
    """A mask of `fraction` of each class: at least one image, unless it is the class's only one."""
    return divide(labels, hashes, np.arange(len(labels)), [fraction], seed) == 1


def divide(
    labels: Array, hashes: Sequence[bytes], families: Array, shares: Sequence[float], seed: int
) -> Array:
    """Each image's side: 0 for training, or 1 + the place of its share. Families stay together.

    A family is ranked by its first image's hash, and counts with that image's class. Every class
    keeps a family for training. Stored runs depend on each detail of this rule.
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
        largest = np.flatnonzero(sizes[members] == sizes[members].max())
        free = np.delete(members, largest[0 if len(shares) > 1 else -1])
        for side, share in enumerate(shares, 1):
            wanted = max(1, round(share * sizes[members].sum()))
            free = free[np.argsort(sizes[free] > max(wanted, FEW), kind="stable")]  # too big: last
            taken = np.cumsum(sizes[free]) - sizes[free] < wanted
            sides[free[taken]], free = side, free[~taken]
    _reach_every_side(sides, family, labels, len(shares) + 1)
    return sides[family]


def _reach_every_side(sides: Array, family: Array, labels: Array, count: int) -> None:
    """Moves a family to each side that lacks a class, as one may that shares its families."""
    for side in range(count):
        for label in np.setdiff1d(labels, labels[sides[family] == side]):
            if label in labels[sides[family] == side]:  # It came along with another class.
                continue
            for own in np.unique(family[labels == label]):
                left_behind = labels[(sides[family] == sides[own]) & (family != own)]
                if side == 0 or np.isin(labels[family == own], left_behind).all():
                    sides[own] = side
                    break


def divide_groups(
    labels: Array, hashes: Sequence[bytes], groups: Array, shares: Sequence[float], seed: int
) -> Array:
    """As `divide`, for groups that may hold several classes, such as a patient's photos.

    From the rarest class on, each group goes to the side that lacks most of that class.
    """
    from scipy.sparse import coo_array

    _, first, group = np.unique(groups, return_index=True, return_inverse=True)
    counts = coo_array((np.ones(len(labels)), (group, labels))).tocsr()
    order = np.argsort(_keys([hashes[image] for image in first], seed), kind="stable")
    totals, sides = np.bincount(labels), np.full(len(first), -1)
    wanted = np.outer([1 - sum(shares), *shares], totals)
    held = np.zeros_like(wanted)
    for label in np.argsort(totals, kind="stable"):
        for own in order[np.isin(order, group[labels == label]) & (sides[order] < 0)]:
            # Training gets a class first, and then each other side, before shares count.
            empty = np.flatnonzero(held[:, label] == 0)
            sides[own] = empty[0] if len(empty) else (wanted - held)[:, label].argmax()
            held[sides[own]] += counts[[own]].toarray()[0]
    return sides[group]
