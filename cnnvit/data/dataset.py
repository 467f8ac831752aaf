"""A cached data set, split for a recipe."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from html import escape
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from cnnvit import places
from cnnvit.data.cache import AS_PUBLISHED, CONTENTS, cached_folder, locate, prepare
from cnnvit.data.sources.source import UNSPLIT
from cnnvit.data.split import divide, divide_groups
from cnnvit.errors import Refusal, counted, nearest
from cnnvit.metrics import Array
from cnnvit.study.arguments import checked
from cnnvit.study.datasets import NAMES, PUBLISHED, DataName
from cnnvit.study.recipe import Recipe
from cnnvit.study.schema import Reading
from cnnvit.study.values import Text

TEST_FRACTION = 0.2  # of a data set that brings no splits
FEWEST_SCORED = 5  # test images: with fewer, one mistake moves a recall by over 20 points
MOST_NAMED = 8


@dataclass(frozen=True, repr=False)
class Split:
    """Some rows of a memory-mapped file, in stored order: by class, then by pixel hash."""

    file: Path
    size: int
    rows: Array
    labels: Array
    families: Array  # for all the file's rows, a number that an image shares with its kin
    names: Sequence[str] = ()  # of all the file's rows, where the source has any
    owners: Array | None = None  # likewise, a number for each group, where a column was named

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: ArrayLike | slice) -> "Split":
        """By a slice, a mask or places, such as the index of a frame of scores."""
        which: Any = index if isinstance(index, slice) else np.atleast_1d(index)
        return replace(self, rows=self.rows[which], labels=self.labels[which])

    @property
    def images(self) -> Array:
        """(images, size, size, 3) uint8. The file is mapped only while they are copied out."""
        stored = np.memmap(self.file, np.uint8, "r").reshape(-1, self.size, self.size, 3)
        return np.asarray(stored[self.rows])

    @property
    def paths(self) -> list[str]:
        """Each image's file, or its name in an archive."""
        return [self.names[r] if self.names else f"{self.file.stem} image {r}" for r in self.rows]

    @property
    def groups(self) -> Array | None:
        """A number for each image that it shares with its group; None if no group was named."""
        return None if self.owners is None else self.owners[self.rows]

    def __repr__(self) -> str:
        return f"{counted(len(self), 'image')} of {self.size} pixels: .images, .labels, .paths"


@dataclass(frozen=True, repr=False)
class Dataset:
    """Without a `name`, `classes` are those of the last source with these pixels."""

    classes: list[str]
    groups: list[str] | None
    splits: dict[str, Split]
    keeps_copies: bool = False  # whether copies played a part in a split that was made here
    name: DataName | None = None

    def __getitem__(self, split: str) -> Split:
        if split not in self.splits:
            raise Refusal(f"There is no split {split!r}. {nearest(split, self.splits)}")
        return self.splits[split]

    @property
    def counts(self) -> pd.DataFrame:
        """A row for each class, and a column for each split."""
        classes = len(self.classes)
        counts = {
            n: np.bincount(split.labels, minlength=classes) for n, split in self.splits.items()
        }
        return pd.DataFrame(counts, self.classes)

    @property
    def small_classes(self) -> list[str]:
        counts = self.counts
        small = (counts["test"] < FEWEST_SCORED) | (counts == 0).any(axis=1)
        return list(counts.index[small & counts.any(axis=1)])

    @property
    def test_with_relative(self) -> tuple[int, ...]:
        """In splits that the user made, the places of test images with a relative in training."""
        return ()

    def warnings(self, name: DataName) -> list[str]:
        """What to know before training on it."""
        told = [*name.notes, *name.doubts]
        if name.leaks:
            leaks = counted(len(name.leaks), "picture")
            told.append(f"{leaks} in two splits will flatter the scores. `cnnvit data` names them.")
        if small := self.small_classes:
            more = f" and {len(small) - MOST_NAMED:,} more" * (len(small) > MOST_NAMED)
            told.append(
                f"Too small to score, with under {FEWEST_SCORED} test images or none in a split: "
                f"{', '.join(small[:MOST_NAMED])}{more}. Add images, or use --exclude."
            )
        return told

    def __repr__(self) -> str:
        counts = ", ".join(f"{len(split):,} {name}" for name, split in self.splits.items())
        title = self.name.name if self.name else "Data"
        return f"{title}: {len(self.classes)} classes; {counts} images"

    def _repr_html_(self) -> str:
        table = self.counts.to_html(max_rows=12, border=0)
        return f'<div class="mathjax_ignore"><p>{escape(repr(self))}</p>{table}</div>'

    @property
    def split_digest(self) -> str:
        """Which images were held out, for validation and, if the source had none, for testing."""
        held = [self.splits["validation"]]
        if held[0].file.stem == UNSPLIT:
            held.append(self.splits["test"])
        rows = np.concatenate([split.rows for split in held]).astype("<i8")
        return hashlib.sha256(rows.tobytes()).hexdigest()[:16]


@checked
def load_data(
    data: str | Path,
    recipe: Recipe,
    *,
    image: Text | None = None,
    label: Text | None = None,
    group: Text | None = None,
    exclude: Text | list[Text] | tuple[Text, ...] = (),
    skip_broken: bool = False,
) -> Dataset:
    """A built-in data set or your own images, at the recipe's size and split as a study would.

    `image`, `label` and `group` name columns of a table of labels, and `exclude` drops labels.

    >>> data = cnnvit.load_data("digits", cnnvit.load_study("demo").recipe)
    >>> data.classes[:3], data["test"].images.shape
    (['0', '1', '2'], (359, 16, 16, 3))
    """
    keys: dict[str, Any] = {"image": image, "label": label, "group": group, "exclude": exclude}
    name = prepare(str(data), recipe.image_size, Reading(**keys, skip_broken=skip_broken))
    found = open_dataset(name, recipe)
    found = replace(found, name=name, classes=list(name.class_names or found.classes))
    if str(data) in NAMES:
        return found
    path = places.in_project(data)
    for key, split in found.splits.items():
        for folder in (f for f in (path, *path.parents[:2]) if (f / split.paths[0]).is_file()):
            found.splits[key] = replace(split, names=[str(folder / n) for n in split.names])
            break
    for line in found.warnings(name):
        print(line)
    return found


def is_cached(digest: str, recipe: Recipe) -> bool:
    return cached_folder(digest, recipe.image_size).is_dir()


def resolve_data(
    source: str, recipe: Recipe, reading: Reading, known: Sequence[DataName] = ()
) -> DataName:
    """Reads the data into the cache, and names it with all that decides its split.

    `known` are those that the study's stored runs were split by.
    """
    name = prepare(source, recipe.image_size, reading)
    return name if source in NAMES else name.model_copy(update={"path": str(locate(source))})


def open_dataset(data: DataName, recipe: Recipe) -> Dataset:
    folder = cached_folder(data.digest, recipe.image_size)
    if not folder.is_dir():
        raise Refusal(f"{folder} has gone from the cache. `cnnvit run` decodes the images again.")
    try:
        contents = json.loads((folder / CONTENTS).read_bytes())
        plain = data.digest in PUBLISHED or (folder / AS_PUBLISHED).exists()
        splits, related = _split(folder, recipe, plain, contents.get("names", {}))
    except (OSError, KeyError, ValueError, BadZipFile) as error:
        raise Refusal(f"The cache at {folder} is damaged ({error}). Delete it.") from None
    if small := [name for name, split in splits.items() if len(split) < 2]:
        raise Refusal(
            f"There are too few different images to make a {small[0]} set. A class needs at least "
            "three that are not near-copies of each other, or of one group."
        )
    return Dataset(contents["classes"], contents["groups"], splits, related)


def _split(
    folder: Path, recipe: Recipe, plain: bool, names: dict[str, list[str]]
) -> tuple[dict[str, Split], bool]:
    """Whichever splits the source lacks are made here. Also tells whether copies played a part."""
    parts = {
        f.stem: _open_part(f, recipe.image_size, names.get(f.stem, ()))
        for f in folder.glob("*.npz")
    }
    if "validation" in parts:
        return {name: parts[name] for name in ("train", "validation", "test")}, False
    name, seed = UNSPLIT if UNSPLIT in parts else "train", recipe.split_seed
    shares = {} if "test" in parts else {"test": TEST_FRACTION}
    shares["validation"] = recipe.validation_fraction
    with np.load(folder / f"{name}.npz") as index:
        whole, hashes = parts[name], [row.tobytes() for row in index["hashes"]]
        families = np.arange(len(whole)) if plain else index["families"]
        related = not plain and bool(index["related"])
    rule, families = (divide, families) if whole.owners is None else (divide_groups, whole.owners)
    sides = rule(whole.labels, hashes, families, list(shares.values()), seed)
    parts |= {name: whole[sides == side] for side, name in enumerate(["train", *shares])}
    return {name: parts[name] for name in ("train", "validation", "test")}, related


def _open_part(index_file: Path, size: int, names: Sequence[str]) -> Split:
    with np.load(index_file) as index:
        labels, owners = index["labels"], index.get("owners")
        families = index.get("families", np.arange(len(labels))) if owners is None else owners
    if (file := index_file.with_suffix(".u8")).stat().st_size != len(labels) * size * size * 3:
        raise ValueError(f"{file.name} has the wrong length")
    return Split(file, size, np.arange(len(labels)), labels, families, names, owners)
