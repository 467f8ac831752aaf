"""Finds copies: one picture mirrored, turned, resized, recompressed or brightened.

Thumbnails find the pairs that look alike. Their edges then tell a copy from another picture of the
same shape, such as the next egg on the same plain background.
"""

from collections.abc import Callable
from functools import partial
from itertools import product
from typing import NamedTuple

import numpy as np
from PIL import Image
from scipy.fft import dctn
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from scipy.spatial import KDTree

from cnnvit.data.split import FEW
from cnnvit.metrics import Array

SIDE, BANDS = 12, 16  # a thumbnail's pixels, and the frequencies of the edges, along each side
FREQUENCIES = np.hypot(*np.ogrid[:BANDS, :BANDS])
SKETCH = np.dtype(
    [("thumbnail", "u1", (SIDE, SIDE, 3)), ("edges", "i1", (BANDS, BANDS)), ("bands", "u1")]
)
ALIKE = 0.975  # how well the thumbnails of look-alikes correlate
REACH = np.sqrt(2 * (1 - ALIKE))  # the same, as a distance
COPY = 0.95  # how well both the thumbnails and the edges of copies do
STRICTER = (0.98, 0.99, 0.995, 0.999)
CROWD, CHAIN = 1 / 3, 1 / 20  # the most of a class that any family holds, and one that drifts
NEIGHBOURS = 8
LEAST_CONTRAST = 1.0  # grey levels; a blank image has no pattern to match
CHUNK = 4096
TURNS = list(product((1, -1), (1, -1), (False, True)))  # rows' and columns' order; whether swapped


class Kin(NamedTuple):
    """Three numbers for each image. It shares each with its relatives of that kind."""

    twins: Array  # its copies that are the same way up
    copies: Array
    alikes: Array  # its copies and look-alikes
    any_alike: bool  # even in a crowd, which the numbers do not show


def sketch(pixels: Array) -> tuple[Array, Array, int]:
    """One record of SKETCH. It is square, so that a turned photo gives a turned sketch."""
    image, smooth = Image.fromarray(pixels), Image.Resampling.BILINEAR
    grey = np.asarray(image.convert("L").resize((2 * BANDS, 2 * BANDS), smooth), np.float32)
    edges = dctn(grey, norm="ortho")[:BANDS, :BANDS] * FREQUENCIES
    edges *= 127 / max(np.abs(edges).max(), 1)
    bands = min(max(min(image.size), BANDS) // 2, BANDS)  # a small copy has lost the finer ones
    return np.asarray(image.resize((SIDE, SIDE), smooth)), edges.round(), bands


def _patterns(thumbnails: Array) -> Array:
    """Without each channel's mean, and of length 1; or all zero for a blank image."""
    centred = thumbnails - thumbnails.mean(axis=(1, 2), keepdims=True, dtype=np.float32)
    length = np.sqrt((centred**2).sum(axis=(1, 2, 3), keepdims=True))
    return centred / np.where(length < LEAST_CONTRAST * SIDE * np.sqrt(3), np.inf, length)


def _coarse(sketches: Array) -> Array:
    """The 4 x 4 lowest grey frequencies. Two patterns are never closer than these are."""
    grey = _patterns(sketches["thumbnail"]).sum(axis=3) / np.sqrt(3)
    return dctn(grey, axes=(1, 2), norm="ortho")[:, :4, :4].copy()


def _unturned(coarse: Array) -> Array:
    """The same for all eight turns: a flip changes only signs, and a swap only places."""
    one, other = np.abs(coarse), np.abs(coarse.swapaxes(1, 2))
    return np.triu(np.maximum(one, other)) + np.tril(np.minimum(one, other), -1)


def _flat(coarse: Array) -> Array:
    return coarse.reshape(len(coarse), -1)[:, 1:]


def _alike(left: Array, right: Array) -> Array:
    return np.einsum("nhwc,nhwc->n", _patterns(left["thumbnail"]), _patterns(right["thumbnail"]))


def _likeness(turns: list[tuple[int, int, bool]], left: Array, right: Array) -> Array:
    """How well each pair's edges correlate, at the best turn that makes it a copy; or else 0."""
    band = np.arange(BANDS)
    shared = np.maximum.outer(band, band) < np.minimum(left["bands"], right["bands"])[:, None, None]
    one, other = (side["edges"].astype(np.float32) * shared for side in (left, right))
    length = np.linalg.norm(one, axis=(1, 2)) * np.linalg.norm(other, axis=(1, 2))
    best = np.zeros(len(left))
    for rows, columns, swap in turns:
        turned = other.swapaxes(1, 2) if swap else other
        signs = np.outer(rows**band, columns**band).astype(np.float32)
        edges = np.einsum("nhw,nhw,hw->n", one, turned, signs) / np.maximum(length, 1)
        own = right[close := np.flatnonzero(edges >= np.maximum(best, COPY))]
        thumbnails = own["thumbnail"].swapaxes(1, 2) if swap else own["thumbnail"]
        own["thumbnail"] = thumbnails[:, ::rows, ::columns].copy()
        close = close[_alike(left[close], own) >= COPY]
        best[close] = edges[close]
    return best


def _each(measure: Callable[..., Array], sketches: Array, *rows: Array) -> Array:
    pieces = np.array_split(np.stack(rows), 1 + len(rows[0]) // CHUNK, axis=1)
    return np.concatenate([measure(*sketches[piece]) for piece in pieces])


def _near(points: Array, among: Array, asking: Array, slack: float = 0) -> Array:
    """(2, pairs): each image that is asking, with its nearest neighbours.

    Slack makes the search much faster. It is then sure only of those within REACH / (1 + slack).
    """
    _, near = KDTree(points[among]).query(
        points[asking], NEIGHBOURS + 1, slack, distance_upper_bound=REACH, workers=-1
    )
    row, place = np.nonzero(near < len(among))
    pairs = np.sort([asking[row], among[near[row, place]]], axis=0)
    return np.unique(pairs[:, pairs[0] != pairs[1]], axis=1)


def _join(pairs: Array, count: int) -> Array:
    links = coo_array((np.ones(pairs.shape[1]), tuple(pairs)), shape=(count, count))
    return connected_components(links, directed=False)[1]


def joined(*numberings: Array) -> Array:
    """Families in which images that share a number in any of these are together."""
    firsts = [np.unique(n, return_index=True, return_inverse=True)[1:] for n in numberings]
    pairs = [np.stack([first[own], np.arange(len(own))]) for first, own in firsts]
    return _join(np.hstack(pairs), len(numberings[0]))


def _holds(share: float, family: Array, labels: Array) -> Array:
    """Which images are in a family that holds more than this share of a class."""
    (number, label), sizes = np.unique([family, labels], axis=1, return_counts=True)
    return np.isin(family, number[(sizes > FEW) & (sizes > share * np.bincount(labels)[label])])


def _drifts(family: Array, points: Array) -> Array:
    """Which images are in a family that leads, step by step, from one picture to another."""
    sizes = np.bincount(family)[family]
    spread = sum((x - np.bincount(family, x)[family] / sizes) ** 2 for x in points.T)
    return np.bincount(family, spread)[family] / sizes > (REACH / 4) ** 2


def _turned_copies(sketches: Array, points: Array, distinct: Array) -> tuple[Array, Array]:
    """Pairs and their likeness. Many copies hide the rest, so each family asks again, as one."""
    pairs, likeness = np.empty((2, 0), np.intp), np.empty(0)
    among = asking = distinct
    while len(asking):
        near = _near(points, among, asking, slack=2)
        found = _each(partial(_likeness, TURNS), sketches, *near)
        pairs, likeness = np.hstack([pairs, near[:, found > 0]]), np.r_[likeness, found[found > 0]]
        family = _join(pairs, len(sketches))
        among = among[np.unique(family[among], return_index=True)[1]]
        asking = among[np.isin(family[among], family[near[0, found > 0]])]
    return pairs, likeness


def find(sketches: Array, hashes: Array, labels: Array) -> Kin:
    """`hashes` is (images, 32). The result does not depend on the order of the images."""
    _, distinct, copy_of = np.unique(hashes, axis=0, return_index=True, return_inverse=True)
    same = distinct[copy_of.ravel()]  # the first image with the same pixels

    def families(*pairs: Array) -> Array:
        return _join(np.hstack(pairs), len(labels))[same]

    coarse = _each(_coarse, sketches, np.arange(len(labels)))
    near = _near(_flat(coarse), distinct, distinct)
    alike = near[:, _each(_alike, sketches, *near) >= ALIKE]
    upright = _each(partial(_likeness, TURNS[:1]), sketches, *near)
    turned, likeness = _turned_copies(sketches, points := _flat(_unturned(coarse)), distinct)
    pairs, likeness = np.hstack([near, turned]), np.r_[upright, likeness]

    kept = likeness >= COPY
    copies = families(pairs[:, kept])
    crowd = _holds(CROWD, copies, labels)
    for bar in STRICTER:  # where many pictures are alike, a copy has to be more so
        chain = _holds(CHAIN, copies, labels) & _drifts(copies, points)
        kept &= ~(crowd | chain)[pairs[0]] | (likeness >= bar)
        copies = families(pairs[:, kept])
        crowd &= np.bincount(copies)[copies] > FEW
    apart = _holds(CROWD, families(pairs[:, kept], alike), labels)
    alikes = families(pairs[:, kept], alike[:, ~apart[alike[0]]])
    return Kin(families(near[:, kept[: len(upright)]]), copies, alikes, bool(alike.size))
