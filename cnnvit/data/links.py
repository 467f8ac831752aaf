"""Links the images that are much closer to each other than to their other neighbours."""

from collections.abc import Callable
from contextlib import suppress
from itertools import product
from pathlib import Path

import numpy as np
from PIL import Image

from cnnvit.data import features
from cnnvit.data.decoding import previews
from cnnvit.data.kept import save
from cnnvit.metrics import Array

# Two images' rows, and their distance as a share of the most that would still link them.
LINK = np.dtype([("one", np.int32), ("other", np.int32), ("distance", np.float32)])
# An image reaches this share of the way to its nth neighbour. The second one serves subjects
# with so many views that the 20th neighbour is one of them.
REACH = {20: 0.65, 200: 0.35}
IMAGES_A_CELL, CELLS_AN_IMAGE = 500, 12
CHUNK = 512
BANDS = 16  # the frequencies of an image's edges, along each side
COPY = 0.98  # how well the edges of copies correlate


def close_pairs(vectors: Array) -> Array:
    """The links between (images, features) vectors, by their cosine distance once standardised."""
    points = vectors.astype(np.float32)
    points -= points.mean(axis=0)
    deviation = np.sqrt(np.einsum("nf,nf->f", points, points) / len(points))
    points /= deviation + 0.1 * deviation.mean() + 1e-12  # A dead feature must not be blown up.
    points /= np.sqrt(np.einsum("nf,nf->n", points, points))[:, None] + 1e-12

    reach, found = np.empty(len(points), np.float32), []
    for asking, among in _cells(points):
        candidates = points[among]
        ranks = np.minimum(list(REACH), len(among) // 2)
        for start in range(0, len(asking), CHUNK):
            rows = asking[start : start + CHUNK]
            distances = (1 - points[rows] @ candidates.T).clip(min=1e-6)
            nearest = np.sort(np.partition(distances, ranks[-1])[:, : ranks[-1] + 1])
            reach[rows] = (nearest[:, ranks] * list(REACH.values())).max(axis=1)
            one, other = np.nonzero(distances < reach[rows, None])
            columns = rows[one], among[other], distances[one, other]
            found.append(np.rec.fromarrays(columns, dtype=LINK))
    links = np.concatenate(found)
    links["distance"] /= np.minimum(reach[links["one"]], reach[links["other"]])
    return links[(links["distance"] < 1) & (links["one"] != links["other"])]


def _cells(points: Array) -> list[tuple[Array, Array]]:
    """Some images, and those among which their neighbours lie. This keeps the search linear.

    An image asks in the cell with the nearest centre, and answers in the twelve nearest. So up to
    6,000 images, every pair is compared.
    """
    order = np.argsort(-points @ points[::IMAGES_A_CELL].T, axis=1)[:, :CELLS_AN_IMAGE]
    return [
        (np.flatnonzero(order[:, 0] == cell), np.flatnonzero((order == cell).any(axis=1)))
        for cell in np.unique(order[:, 0])
    ]


def look_alikes(folder: Path, hashes: Array) -> Array:
    """Views of one subject, as a pretrained model sees them."""
    return close_pairs(features.last_features(folder, hashes))


def copies(folder: Path, hashes: Array) -> Array:
    """One picture resized, recompressed, brightened, mirrored or turned by right angles.

    The model does not know a turned picture, nor tell a copy from a second shot. Edges do both.
    """
    edges = _edges(folder, hashes)
    # A flip changes only the signs of the frequencies, and a quarter turn only swaps the axes.
    unturned = np.abs(edges) + np.abs(edges.swapaxes(1, 2))
    links = close_pairs(unturned[:, *np.triu_indices(BANDS)])
    band, kept = np.arange(BANDS), []
    signs = [np.outer(rows**band, columns**band) for rows, columns in product((1, -1), repeat=2)]
    for some in np.array_split(links, 1 + len(links) // CHUNK):
        one, other = edges[some["one"]], edges[some["other"]]
        turns = np.tensordot([one * other, one * other.swapaxes(1, 2)], signs, ((2, 3), (1, 2)))
        kept.append(some[turns.max(axis=(0, 2)) >= COPY])
    return np.concatenate(kept)


def _edges(folder: Path, hashes: Array) -> Array:
    """(images, BANDS, BANDS): cosine transforms, of length 1, weighted by frequency."""
    side, band = 2 * BANDS, np.arange(BANDS)
    cosines = np.cos(np.outer(band, np.arange(side) + 0.5) * np.pi / side)
    weights = np.hypot(band, band[:, None])
    edges = np.empty((len(hashes), BANDS, BANDS), np.float32)
    for row, image in enumerate(map(Image.open, previews(folder, hashes))):
        image.draft("L", (side, side))
        grey = np.asarray(image.resize((side, side), Image.Resampling.BILINEAR))
        edges[row] = cosines @ grey @ cosines.T * weights
    # A blank image's edges stay near zero, and match none.
    return edges / np.linalg.norm(edges, axis=(1, 2), keepdims=True).clip(min=side**2)


def find(kind: Callable[[Path, Array], Array], folder: Path, hashes: Array, digest: str) -> Array:
    """The links of one kind. They depend on the set of pictures, not on their order or repeats."""
    distinct, first = np.unique(hashes, return_index=True)
    file = features.stored_folder() / f"{digest[:16]}-{kind.__name__}.npy"
    with suppress(OSError, ValueError, EOFError):
        return np.asarray(np.load(file))
    links = kind(folder, distinct)
    links["one"], links["other"] = first[links["one"]], first[links["other"]]
    save(file, links)
    return links
