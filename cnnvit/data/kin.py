"""Finds near-duplicates: the same picture resized, recompressed or slightly brightened."""

import numpy as np
from PIL import Image
from scipy.fft import dctn
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from scipy.spatial import KDTree

from cnnvit.metrics import Array

SIDE = 12
# Among 2,404 Tiny ImageNet photos no two reached 0.962, and none of 300 shrunken JPEG copies fell
# below 0.977.
CORRELATION = 0.975
NEIGHBOURS = 8  # larger families are still found, through chains of neighbours
LEAST_CONTRAST = 1.0  # grey levels; a blank image has no pattern to match
CHUNK = 4096


def thumbnail(pixels: Array) -> Array:
    return np.asarray(Image.fromarray(pixels).resize((SIDE, SIDE), Image.Resampling.BILINEAR))


def _patterns(thumbnails: Array) -> Array:
    """Without each channel's mean, and of length 1; or all zero for a blank image."""
    centred = thumbnails - thumbnails.mean(axis=(1, 2), keepdims=True, dtype=np.float32)
    length = np.sqrt((centred**2).sum(axis=(1, 2, 3), keepdims=True))
    return centred / np.where(length < LEAST_CONTRAST * SIDE * np.sqrt(3), np.inf, length)


def _coarse(thumbnails: Array) -> Array:
    """The 15 lowest grey frequencies. Two patterns are never closer than these are."""
    grey = _patterns(thumbnails).sum(axis=3) / np.sqrt(3)
    return dctn(grey, axes=(1, 2), norm="ortho")[:, :4, :4].reshape(len(grey), -1)[:, 1:]


def families(thumbnails: Array, hashes: Array) -> Array:
    """A number for each image, shared by its copies and near-copies. `hashes` is (images, 32)."""
    _, first, copy_of = np.unique(hashes, axis=0, return_index=True, return_inverse=True)
    pieces = np.array_split(first, -(-len(first) // CHUNK))
    coarse = np.concatenate([_coarse(thumbnails[piece]) for piece in pieces])
    reach = np.sqrt(2 * (1 - CORRELATION))
    _, near = KDTree(coarse).query(coarse, NEIGHBOURS + 1, distance_upper_bound=reach, workers=-1)
    left, place = np.nonzero((near < len(first)) & (near != np.arange(len(first))[:, None]))
    pairs = np.stack([left, near[left, place]])
    alike = [
        np.einsum("nhwc,nhwc->n", *(_patterns(thumbnails[first[side]]) for side in some))
        for some in np.array_split(pairs, 1 + len(left) // CHUNK, axis=1)
    ]
    left, right = pairs[:, np.concatenate(alike) >= CORRELATION]
    links = coo_array((np.ones(len(left)), (left, right)), shape=(len(first), len(first)))
    return connected_components(links, directed=False)[1][copy_of.ravel()]
