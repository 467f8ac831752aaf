"""A cached data set, split for a recipe."""

import hashlib
import json
import os
import zlib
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
from cnnvit.data import families, memory
from cnnvit.data.cache import (
    CONTENTS,
    cached_folder,
    locate,
    look_into,
    prepare,
    refuse_unfit,
)
from cnnvit.data.changes import files_digest
from cnnvit.data.decoding import Index, read_index
from cnnvit.data.sources.source import UNSPLIT
from cnnvit.data.split import divide, divide_groups
from cnnvit.errors import Refusal, counted, nearest
from cnnvit.metrics import Array
from cnnvit.study.arguments import checked
from cnnvit.study.datasets import BUILT_IN, NAMES, DataName, name_data
from cnnvit.study.recipe import Recipe
from cnnvit.study.schema import Reading, Study
from cnnvit.study.values import Text

TEST_FRACTION = 0.2  # of a data set that brings no splits


@dataclass(frozen=True, repr=False)
class Split:
    """Some rows of a memory-mapped file, which is sorted by class and then by pixel hash."""

    file: Path
    size: int
    rows: Array
    labels: Array
    families: Array  # for all the file's rows, a number that an image shares with its relatives
    names: Sequence[str] = ()  # of all the file's rows, where the source has any
    is_grouped: bool = False  # whether the data set has any group or family
    places: Array | None = None  # of all the file's rows, in the arrays that they came from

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
        """Each image's number, which its group and its family share; None if there are none."""
        return self.families[self.rows] if self.is_grouped else None

    def in_stored_order(self) -> "Split":
        return self[np.argsort(self.rows, kind="stable")]

    def in_given_order(self) -> "Split":
        """Images from memory go back into their order. For files it is the stored order."""
        keys = self.rows if self.places is None else self.places[self.rows]
        return self[np.argsort(keys, kind="stable")]

    def __repr__(self) -> str:
        return f"{counted(len(self), 'image')} of {self.size} pixels: .images, .labels, .paths"


@dataclass(frozen=True, repr=False)
class Dataset:
    """The training, validation and test images, and the names of their classes."""

    classes: list[str]
    superclasses: list[str] | None  # each class's coarse class
    splits: dict[str, Split]
    name: DataName

    def __getitem__(self, split: str) -> Split:
        if split not in self.splits:
            raise Refusal(f"There is no split {split!r}. {nearest(split, self.splits)}")
        return self.splits[split]

    def given_splits(self) -> list[Split]:
        """All the images, in the source's own splits, or as one if it had none."""
        by_file: dict[Path, Split] = {}
        for split in self.splits.values():
            earlier = by_file.get(split.file, split[:0])
            rows = np.concatenate([earlier.rows, split.rows])
            labels = np.concatenate([earlier.labels, split.labels])
            by_file[split.file] = replace(split, rows=rows, labels=labels)
        return [split.in_given_order() for split in by_file.values()]

    def with_relative(self, split: str = "test") -> list[int]:
        """The places of the images with a relative in training. Only a user's split has any.

        For a test image, validation counts as training, since a frozen model learns from both.
        """
        held = self[split]
        learnt = [self[name] for name in ("train", "validation") if name != split]
        known = np.concatenate([each.families[each.rows] for each in learnt])
        is_related = np.isin(held.families[held.rows], known)
        return np.flatnonzero(is_related).tolist()

    @property
    def counts(self) -> pd.DataFrame:
        """A row for each class, and a column for each split."""
        classes = len(self.classes)
        counts = {
            n: np.bincount(split.labels, minlength=classes) for n, split in self.splits.items()
        }
        return pd.DataFrame(counts, self.classes)

    def __repr__(self) -> str:
        counts = ", ".join(f"{len(split):,} {name}" for name, split in self.splits.items())
        return f"{self.name.name}: {len(self.classes)} classes; {counts} images"

    def _repr_html_(self) -> str:
        table = self.counts.to_html(max_rows=12, border=0)
        return f'<div class="mathjax_ignore"><p>{escape(repr(self))}</p>{table}</div>'

    @property
    def split_digest(self) -> str:
        """Which images were held out, for validation and, if the source had none, for testing."""
        if "validation" not in self.splits:
            return ""
        held = [self.splits["validation"]]
        if held[0].file.stem == UNSPLIT:
            held.append(self.splits["test"])
        rows = np.concatenate([np.sort(split.rows) for split in held]).astype("<i8")
        return hashlib.sha256(rows.tobytes()).hexdigest()[:16]


@checked
def load_data(
    data: Any,
    recipe: Recipe,
    *,
    image: Text | None = None,
    label: Text | None = None,
    group: Any = None,
    exclude: Text | list[Text] | tuple[Text, ...] = (),
    skip_broken: bool = False,
) -> Dataset:
    """A built-in data set or your own images, at the recipe's size and split as a study would.

    `data` is a name, a path, a pair (images, labels), a torch Dataset, or a dict of splits.
    `image`, `label` and `group` name columns of a table of labels, and `exclude` drops labels.
    For images in memory, `group` has a value for each image.

    >>> data = cnnvit.load_data("digits", cnnvit.load_study("demo").recipe)
    >>> data.classes[:3], data["test"].images.shape
    (['0', '1', '2'], (359, 16, 16, 3))
    """
    keys: dict[str, Any] = {"image": image, "label": label, "exclude": exclude}
    if not isinstance(data, str | os.PathLike | int):  # papermill makes a number of "2024"
        return _from_memory(data, recipe, Reading(**keys), group)
    if not isinstance(group, str | int | None):
        raise Refusal("For images in files, group= names a column of their table, or 'folder'.")
    keys |= {"group": str(group) if group else None, "skip_broken": skip_broken}
    source = str(data)
    name = resolve_data(source, recipe, Reading(**keys))
    found = open_dataset(name, recipe)
    if source in NAMES:
        return found
    path = places.in_project(source)
    for key, split in found.splits.items():
        for folder in (f for f in (path, *path.parents[:2]) if (f / split.paths[0]).is_file()):
            found.splits[key] = replace(split, names=[str(folder / n) for n in split.names])
            break
    for line in (*name.notes, *name.doubts):
        print(line)
    return found


def _from_memory(data: Any, recipe: Recipe, reading: Reading, groups: Any) -> Dataset:
    """Identical images and the given groups stay together. No model looks for related photos."""
    stored = memory.store(data, recipe, reading, groups)
    index = read_index(stored.folder)
    name = name_data("arrays", stored.digest, len(stored.classes))
    if not name.is_published:
        copies = families.pack(families.joined(index.hashes))
        name = name.with_(class_names=stored.classes, families=copies)
    parts = _open_parts(stored.folder, index, name, recipe.image_size, stored.names)
    parts = {key: replace(part, places=stored.places[key]) for key, part in parts.items()}
    if list(parts) == ["test"]:
        return Dataset(stored.classes, None, {"test": parts["test"].in_given_order()}, name)

    splits = {key: split.in_given_order() for key, split in _divided(parts, index, recipe).items()}
    dataset = Dataset(stored.classes, None, splits, name)
    for key in ("validation", "test"):
        leaks = dataset.with_relative(key)
        if leaks:
            first = dataset[key][leaks[0]].paths[0]
            print(
                f"The training set has copies of {counted(len(leaks), f'{key} image')}, such as "
                f"{first}. They flatter the scores, so keep each picture in one split."
            )
    return dataset


def is_cached(digest: str, recipe: Recipe) -> bool:
    return cached_folder(digest, recipe.image_size).is_dir()


def fetch_images(data: DataName, study: Study) -> None:
    """Fills the cache from where the images were, at each size that the study's models take."""
    source = data.path or data.name
    for size in {study.recipe.image_size, *map(study.size_of, study.models)}:
        if not cached_folder(data.digest, size).is_dir() and (data.path or data.name in NAMES):
            prepare(source, size, study)
        if not cached_folder(data.digest, size).is_dir():
            raise Refusal(
                f"The images that {study.name} ran on are not in the cache, and not at "
                f"{source}. `cnnvit run` it with their --data."
            )


def resolve_data(
    source: str, recipe: Recipe, reading: Reading, known: Sequence[DataName] = ()
) -> DataName:
    """Reads the data into the cache, and names it with all that decides its split.

    `known` are those that the study's stored runs were split by.
    """
    from cnnvit.data.survey import survey  # which opens the data set to look at its splits

    if source in NAMES:
        return prepare(source, recipe.image_size, reading)
    path = locate(source)
    name, contents = look_into(path, recipe.image_size, reading)
    refuse_unfit(path, contents, reading)
    if name.name not in BUILT_IN:
        name = survey(name, contents, recipe, known).name
    return name.with_(path=str(places.tidy(path)), files_digest=files_digest(path))


def open_dataset(data: DataName, recipe: Recipe) -> Dataset:
    """The same split on any machine: it depends on the pixels, `data` and the recipe alone."""
    folder = cached_folder(data.digest, recipe.image_size)
    if not folder.is_dir():
        raise Refusal(f"{folder} has gone from the cache. `cnnvit run` decodes the images again.")
    try:
        contents = json.loads((folder / CONTENTS).read_bytes())
        index = read_index(folder)
        parts = _open_parts(folder, index, data, recipe.image_size, contents.get("names", {}))
    except (OSError, KeyError, ValueError, BadZipFile, zlib.error) as error:
        raise Refusal(f"The cache at {folder} is damaged ({error}). Delete it.") from None
    classes = list(data.class_names or contents["classes"])
    return Dataset(classes, contents["groups"], _divided(parts, index, recipe), data)


def _open_parts(
    folder: Path, index: Index, data: DataName, size: int, names: dict[str, list[str]]
) -> dict[str, Split]:
    """The source's own splits."""
    numbers = families.unpack(data.families, len(index.labels))
    if index.groups is not None:
        numbers = families.joined(numbers, index.groups)
    is_grouped = bool(data.families) or index.groups is not None
    parts = {}
    for name in np.unique(index.splits).tolist():
        file, own = folder / f"{name}.u8", index.splits == name
        rows = np.arange(own.sum())
        if file.stat().st_size != len(rows) * size * size * 3:
            raise ValueError(f"{file.name} has the wrong length")
        labels = index.labels[own]
        parts[name] = Split(file, size, rows, labels, numbers[own], names.get(name, ()), is_grouped)
    return parts


def _divided(parts: dict[str, Split], index: Index, recipe: Recipe) -> dict[str, Split]:
    """Makes whichever splits the source lacks."""
    shares = {"test": TEST_FRACTION, "validation": recipe.validation_fraction}
    shares = {name: share for name, share in shares.items() if name not in parts}
    if shares:
        name = UNSPLIT if UNSPLIT in parts else "train"
        whole, hashes = parts[name], index.hashes[index.splits == name].tolist()
        rule = divide if index.groups is None else divide_groups
        sides = rule(whole.labels, hashes, whole.families, [*shares.values()], recipe.split_seed)
        parts = parts | {name: whole[sides == side] for side, name in enumerate(["train", *shares])}
    splits = {name: parts[name] for name in ("train", "validation", "test")}
    for name, split in splits.items():
        if len(split) < 2:
            raise Refusal(
                f"There are too few different images to make a {name} set. A class needs at least "
                "three that are not identical, or of one group."
            )
    return splits
