"""Joins related photos into families, which stay on one side of every split.

A numbering gives each image a number, which it shares with the images that belong with it.
"""

import base64
import zlib
from collections.abc import Sequence

import numpy as np
import pandas as pd

from cnnvit.data.links import LINK
from cnnvit.metrics import Array

NO_LINKS = np.empty(0, LINK)
FEWEST_FOLDERS = 5  # in a typical class. Fewer are more often kinds or batches than subjects.
FEWEST_FAMILIES = 3  # in a class: one for each split
MOST_OF_A_CLASS = 0.5  # that links may gather in one family
CLOSE = 0.7  # Links between unrelated images are seldom shorter.
LARGE_GROUP = 10


def joined(*numberings: Array, links: Array = NO_LINKS) -> Array:
    """Numbers each image by the first one that any of these connect it with."""
    from scipy.sparse import coo_array  # slow to import
    from scipy.sparse.csgraph import connected_components

    count = len(numberings[0])
    one = np.concatenate([links["one"], *map(_firsts, numberings)])
    other = np.concatenate([links["other"], *(np.arange(count) for _ in numberings)])
    graph = coo_array((np.ones(len(one), bool), (one, other)), shape=(count, count))
    return _firsts(connected_components(graph, directed=False)[1])


def _firsts(numbering: Array) -> Array:
    _, first, inverse = np.unique(numbering, return_index=True, return_inverse=True)
    return first[inverse]


def members(numbering: Array) -> list[Array]:
    """The rows of each family of two or more."""
    rows = np.argsort(numbering, kind="stable")
    rows = rows[np.bincount(numbering)[numbering[rows]] > 1]
    starts = np.flatnonzero(np.diff(numbering[rows])) + 1
    return np.split(rows, starts) if len(rows) else []


def stated(names: Sequence[str], class_names: Sequence[str]) -> list[Array]:
    """Two numberings: by Roboflow's name for the original, and by the folder below the class's."""
    originals, folders = [], []
    for name, class_name in zip(names, class_names, strict=True):
        *path, file = name.split("/")
        original, found, _ = file.partition(".rf.")
        originals.append(original if found else None)
        below = path[path.index(class_name) + 1 :] if class_name in path else []
        folders.append(below)
    # The first level with enough folders, as in class/images/clip or class/patient/visit.
    for level in range(1, 1 + max(map(len, folders))):
        subjects = pd.Series(["/".join(below[:level]) or None for below in folders])
        if subjects.groupby(np.array(class_names)).nunique().median() >= FEWEST_FOLDERS:
            return [_numbered(originals), _numbered(subjects.tolist())]
    return [_numbered(originals)]


def _numbered(names: Sequence[str | None]) -> Array:
    numbers = pd.factorize(pd.Series(names))[0]
    return np.where(numbers < 0, -1 - np.arange(len(numbers)), numbers)


def gather(
    labels: Array, hashes: Array, groups: Array, named: list[Array], links: Array
) -> tuple[Array, list[int]]:
    """Each image's family, and the classes in which related photos had to be parted.

    Identical pictures and the user's groups always hold. What the names state holds unless it
    leaves a class too few families. Links can form a chain through a class, so where they gather
    too much of one, the longest go until they no longer do.
    """
    alone = -1 - np.arange(len(labels))
    parted = _starved(joined(hashes, groups, *named), labels)
    named = [np.where(parted, alone, numbering) for numbering in named]
    given = joined(hashes, groups, *named)
    # Large groups have so many pairs between them that chance would link them all.
    is_large = np.bincount(given)[given] >= LARGE_GROUP
    links = links[(links["distance"] < CLOSE) | ~is_large[links["one"]] | ~is_large[links["other"]]]
    for longest in np.arange(19, -1, -1) / 20:
        together = joined(given, links=links)
        starved = _starved(together, labels)
        crowded = starved | _swallowed(together, labels)
        if not crowded.any():
            break
        cut = (crowded[links["one"]] | crowded[links["other"]]) & (links["distance"] >= longest)
        links = links[~cut]
        parted |= crowded if longest < CLOSE else starved
    # Where the user's own groups are too few or too large, cutting links changed nothing.
    parted &= ~_starved(joined(hashes, groups), labels) & ~_swallowed(given, labels)
    return joined(hashes, *named, links=links), np.unique(labels[parted]).tolist()


def _starved(families: Array, labels: Array) -> Array:
    """Which images' class has too few families to reach every split."""
    counts = pd.Series(families).groupby(labels).transform("nunique")
    return counts.to_numpy() < FEWEST_FAMILIES


def _swallowed(families: Array, labels: Array) -> Array:
    """Which images are in a family that holds too much of their class."""
    sizes = pd.Series(labels).groupby([families, labels]).transform("size")
    return sizes.to_numpy() > MOST_OF_A_CLASS * np.bincount(labels)[labels]


def pack(families: Array) -> str:
    """As text: how many rows before each image its family begins. Empty if none is linked."""
    offsets = (np.arange(len(families)) - _firsts(families)).astype("<u4")
    return base64.b64encode(zlib.compress(offsets.tobytes(), 9)).decode() if offsets.any() else ""


def unpack(text: str, count: int) -> Array:
    offsets = np.frombuffer(zlib.decompress(base64.b64decode(text)), "<u4") if text else 0
    return np.arange(count) - offsets
