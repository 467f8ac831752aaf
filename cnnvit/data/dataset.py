"""A cached data set, split for a recipe."""

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from cnnvit.data.cache import cached_folder
from cnnvit.data.split import hold_out
from cnnvit.errors import Refusal
from cnnvit.metrics import Array
from cnnvit.study.schema import Recipe


@dataclass(frozen=True)
class Split:
    """Some rows of a memory-mapped file, in stored order: by class, then by pixel hash."""

    stored: Array
    rows: Array
    labels: Array

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: Array | slice) -> "Split":
        return Split(self.stored, self.rows[index], self.labels[index])

    def images(self) -> Array:
        """(images, size, size, 3) uint8, read into memory."""
        return np.asarray(self.stored[self.rows])


@dataclass(frozen=True)
class Dataset:
    classes: list[str]
    groups: list[str] | None
    splits: dict[str, Split]

    @property
    def split_digest(self) -> str:
        """Which of the training images were held out for validation."""
        rows = self.splits["validation"].rows.astype("<i8")
        return hashlib.sha256(rows.tobytes()).hexdigest()[:16]


def is_cached(digest: str, recipe: Recipe) -> bool:
    return cached_folder(digest, recipe.image_size).is_dir()


def open_dataset(digest: str, recipe: Recipe) -> Dataset:
    folder = cached_folder(digest, recipe.image_size)
    try:
        names = json.loads((folder / "names.json").read_bytes())
        train, hashes = _open_split(folder, "train", recipe.image_size)
        test, _ = _open_split(folder, "test", recipe.image_size)
    except (OSError, ValueError) as error:
        raise Refusal(f"The cache at {folder} is damaged ({error}). Delete it.") from None
    held = hold_out(train.labels, hashes, recipe.validation_fraction, recipe.split_seed)
    if held.sum() < 2:
        raise Refusal("There are too few training images to hold some out for validation.")
    splits = {"train": train[~held], "validation": train[held], "test": test}
    return Dataset(names["classes"], names["groups"], splits)


def _open_split(folder: Path, split: str, size: int) -> tuple[Split, list[bytes]]:
    with np.load(folder / f"{split}.npz") as index:
        labels, hashes = index["labels"], index["hashes"]
    stored = np.memmap(folder / f"{split}.u8", np.uint8, "r", shape=(len(labels), size, size, 3))
    return Split(stored, np.arange(len(labels)), labels), [row.tobytes() for row in hashes]
