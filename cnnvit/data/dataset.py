"""A cached data set, split for a recipe."""

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path
from zipfile import BadZipFile

import numpy as np

from cnnvit.data.cache import AS_PUBLISHED, CONTENTS, cached_folder
from cnnvit.data.sources.source import UNSPLIT
from cnnvit.data.split import divide
from cnnvit.errors import Refusal
from cnnvit.metrics import Array
from cnnvit.study.datasets import PUBLISHED
from cnnvit.study.recipe import Recipe

TEST_FRACTION = 0.2  # of a data set that brings no splits


@dataclass(frozen=True)
class Split:
    """Some rows of a memory-mapped file, in stored order: by class, then by pixel hash."""

    file: Path
    size: int
    rows: Array
    labels: Array

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: Array | slice) -> "Split":
        return Split(self.file, self.size, self.rows[index], self.labels[index])

    def images(self) -> Array:
        """(images, size, size, 3) uint8. The file is mapped only while they are copied out."""
        stored = np.memmap(self.file, np.uint8, "r").reshape(-1, self.size, self.size, 3)
        return np.asarray(stored[self.rows])


@dataclass(frozen=True)
class Dataset:
    """`classes` and `broken` are those of the last source with these pixels; see DataName."""

    classes: list[str]
    groups: list[str] | None
    splits: dict[str, Split]
    broken: list[str]  # unreadable images that were left out
    keeps_copies: bool = False  # whether copies played a part in a split that was made here

    @property
    def split_digest(self) -> str:
        """Which images were held out, for validation and, if the source had none, for testing."""
        held = [self.splits["validation"]]
        if held[0].file.stem == UNSPLIT:
            held.append(self.splits["test"])
        rows = np.concatenate([split.rows for split in held]).astype("<i8")
        return hashlib.sha256(rows.tobytes()).hexdigest()[:16]


def is_cached(digest: str, recipe: Recipe) -> bool:
    return cached_folder(digest, recipe.image_size).is_dir()


def open_dataset(digest: str, recipe: Recipe) -> Dataset:
    folder = cached_folder(digest, recipe.image_size)
    try:
        contents = json.loads((folder / CONTENTS).read_bytes())
        plain = digest in PUBLISHED or (folder / AS_PUBLISHED).exists()
        splits, related = _split(folder, recipe, plain)
    except (OSError, KeyError, ValueError, BadZipFile) as error:
        raise Refusal(f"The cache at {folder} is damaged ({error}). Delete it.") from None
    if small := [name for name, split in splits.items() if len(split) < 2]:
        raise Refusal(
            f"There are too few different images to make a {small[0]} set. A class needs at least "
            "three that are not near-copies of each other."
        )
    return Dataset(contents["classes"], contents["groups"], splits, [*contents["broken"]], related)


def _split(folder: Path, recipe: Recipe, plain: bool) -> tuple[dict[str, Split], bool]:
    """Whichever splits the source lacks are made here. Also tells whether copies played a part."""
    parts = {f.stem: _open_part(f, recipe.image_size) for f in folder.glob("*.npz")}
    if "validation" in parts:
        return {name: parts[name] for name in ("train", "validation", "test")}, False
    name, seed = UNSPLIT if UNSPLIT in parts else "train", recipe.split_seed
    shares = {} if "test" in parts else {"test": TEST_FRACTION}
    shares["validation"] = recipe.validation_fraction
    with np.load(folder / f"{name}.npz") as index:
        whole, hashes = parts[name], [row.tobytes() for row in index["hashes"]]
        families = np.arange(len(whole)) if plain else index["families"]
        related = not plain and bool(index["related"])
    sides = divide(whole.labels, hashes, families, list(shares.values()), seed)
    parts |= {name: whole[sides == side] for side, name in enumerate(["train", *shares])}
    return {name: parts[name] for name in ("train", "validation", "test")}, related


def _open_part(index_file: Path, size: int) -> Split:
    with np.load(index_file) as index:
        labels = index["labels"]
    if (file := index_file.with_suffix(".u8")).stat().st_size != len(labels) * size * size * 3:
        raise ValueError(f"{file.name} has the wrong length")
    return Split(file, size, np.arange(len(labels)), labels)
