"""Rows of numbers in a folder of the cache, each kept under its image's pixel hash.

So whatever was computed of a photo is found again in any data set that has it, under any label.
"""

import uuid
from contextlib import suppress
from pathlib import Path

import numpy as np

from cnnvit.errors import writing
from cnnvit.metrics import Array


def save(path: Path, values: Array) -> None:
    """In one step, so that processes can share the folder without a lock."""
    unfinished = path.with_name(f"{uuid.uuid4().hex}.partial")
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        with unfinished.open("wb") as file:
            np.save(file, values)
        unfinished.replace(path)


def keep(folder: Path, hashes: Array, values: Array) -> None:
    record = np.dtype([("hash", hashes.dtype), ("features", values.dtype, values.shape[1:])])
    save(folder / f"{uuid.uuid4().hex}.npy", np.rec.fromarrays([hashes, values], dtype=record))


def fill(values: Array, folder: Path, hashes: Array) -> Array:
    """Writes the kept rows into `values`, and returns whether each image had one."""
    is_found = np.zeros(len(hashes), bool)
    for file in sorted(folder.glob("*.npy")):
        with suppress(OSError, ValueError, EOFError):  # A damaged file's images are computed again.
            stored = np.load(file, mmap_mode="r")
            places = {key: place for place, key in enumerate(stored["hash"].tolist())}
            found = np.array([places.get(key, -1) for key in hashes.tolist()], np.intp)
            values[found >= 0] = stored["features"][found[found >= 0]]
            is_found |= found >= 0
    return is_found
