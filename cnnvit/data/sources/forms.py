"""Tells which form a data set has, and hands it to that form's reader."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

from cnnvit.data.pixels import SUFFIXES
from cnnvit.data.sources import archive, parquet
from cnnvit.data.sources.files import Files, Key, in_folder, in_zip, load, sort_out, walk
from cnnvit.data.sources.folders import TINY_LABELS, doubts, read_folders, root_of
from cnnvit.data.sources.source import (
    NOT_IMAGES,
    Notes,
    Source,
    assemble,
    from_arrays,
    split_of,
    words,
)
from cnnvit.data.sources.tables import FOLDER, TABLES, find_tables, read_tables
from cnnvit.data.split import hold_out, pixel_hash
from cnnvit.errors import Refusal
from cnnvit.study.datasets import NAMES
from cnnvit.study.schema import Reading

DIGITS = Path("digits")  # which are in no file of the user's
FORMS = (
    "a folder or zip that holds class folders, a CSV table of labels beside the images, or Hugging "
    "Face Parquet files; such a table itself; or an official CIFAR archive"
)


def find_source(path: Path, reading: Reading) -> tuple[list[Path], Callable[[], Source]]:
    """The files that hold the data set at `path`, and a call that reads them."""
    if path is DIGITS:
        return [], read_digits
    if not path.exists():
        raise Refusal(
            f"There is no data at {path}. With --data, or in the study file, give {FORMS}; or one "
            f"of {', '.join(NAMES)}."
        )
    if packed := _cifar_files(path):
        reading.refuse_any(path)
        return packed, partial(archive.read_archive, packed)
    suffix, folder, table = path.suffix.lower() * path.is_file(), path.parent, None
    if suffix == ".zip":
        return [path], partial(_read, path, partial(in_zip, path), None, reading)
    if suffix == ".parquet":
        paths = sorted(folder.glob("*.parquet")) if split_of(path.stem) else [path]
    elif suffix in TABLES:
        if not any(file.name.lower().endswith(SUFFIXES) for file in walk(folder)):
            folder = folder.parent  # as annotations/labels.csv lies beside images/
        paths, table = walk(folder), path.relative_to(folder).parts
        paths = [file for file in paths if file == path or file.name.lower().endswith(SUFFIXES)]
    elif path.is_dir():
        paths = walk(folder := path)
    else:
        advice = "Save it as CSV." if suffix in (".xlsx", ".xls", ".ods") else f"Give {FORMS}."
        raise Refusal(f"{path} is no data set that cnnvit reads. {advice}")
    return paths, partial(_read, path, partial(in_folder, folder, paths), table, reading)


def _cifar_files(path: Path) -> list[Path]:
    if path.is_file():
        return [path] * (path.suffix in (".gz", ".tgz", ".tar"))
    for inner, members in archive.MEMBERS.items():
        for folder in (path, path / inner):
            if all(map(Path.is_file, files := [folder / name for name in members])):
                return files
    return [path / name for name in archive.PACKED if (path / name).is_file()][:1]


def _read(path: Path, listed: Callable[[], Files], table: Key | None, reading: Reading) -> Source:
    try:
        files, notes = listed(), Notes()
        images, others = sort_out(files, notes)
        if shards := parquet.find_shards(others, files):
            return parquet.read_parquet(shards, files, reading, notes)
        rows = _labelled(images, others, files, table, reading, notes)
        rows["name"] = rows["key"].map("/".join)
        return assemble(
            rows, lambda own: [partial(load, files[key]) for key in own["key"]], reading, notes
        )
    except Refusal as error:
        raise Refusal(f"{path}: {error}") from None


def _labelled(
    images: list[Key],
    others: list[Key],
    files: Files,
    table: Key | None,
    reading: Reading,
    notes: Notes,
) -> pd.DataFrame:
    """By a table, if there is one that says more than the folders do."""
    tiny = (*root_of(images), *TINY_LABELS) in files
    tables = [table] if table else [] if tiny else find_tables(others, images)
    by_folder: dict[Key, str] = {}
    try:
        in_folders = read_folders(images, files)
        labelled = in_folders[in_folders["label"] != ""]
        if labelled["label"].nunique() > 1 and (not table or reading.label == FOLDER):
            by_folder = dict(zip(labelled["key"], labelled["label"], strict=True))
        fault = (
            f"It has {len(images):,} images but no two class folders. Put each class's images in a "
            "folder of its own, as in photos/cat/1.jpg, or add a CSV table of names and labels."
        )
    except Refusal as error:
        fault = str(error)
    rows = read_tables(tables, images, files, by_folder, reading, notes) if tables else None
    unused = others if rows is None else [key for key in others if key not in tables]
    notes.skipped[NOT_IMAGES] += map("/".join, unused)
    if rows is not None:
        return rows
    if not tables and reading.label != FOLDER and (asked := list(reading.columns)):
        raise Refusal(f"It has no table of labels, so there is no {asked[0]} column to name.")
    if tables and images and (reading.group or not by_folder):
        fault = (
            f"No column of {'/'.join(tables[0])} names its images, which are named like "
            f"{'/'.join(images[0])}. Check the names and their extensions there, and save it "
            "as CSV UTF-8."
        )
    elif by_folder:
        notes.doubts.extend(doubts(in_folders))
        if lists := [key for key in tables if split_of(key[-1]) or "split" in words(key[-1])]:
            notes.told.append(f"No split was taken from {'/'.join(lists[0])}.")
        return in_folders
    raise Refusal(fault)


def read_digits() -> Source:
    """scikit-learn's 8x8 digits. It has no test set, so a fixed fifth of each class is one."""
    from sklearn.datasets import load_digits

    digits = load_digits()
    grey = (digits.images.astype(np.int64) * 255 // 16).astype(np.uint8)
    images = np.repeat(grey[..., None], 3, axis=-1)
    test = hold_out(digits.target, [pixel_hash(image) for image in images], 0.2, seed=0)
    parts = {
        "train": from_arrays("train", digits.target[~test], images[~test]),
        "test": from_arrays("test", digits.target[test], images[test]),
    }
    return Source(parts, [str(digit) for digit in range(10)])
