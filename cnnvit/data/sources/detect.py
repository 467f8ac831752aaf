"""Tells which form a data set has, and hands it to that form's reader."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

from cnnvit.data.pixels import SUFFIXES, is_litter
from cnnvit.data.sources import archive, folders, parquet
from cnnvit.data.sources.additions import add, find_additions
from cnnvit.data.sources.files import Files, Key, in_folder, in_zip, walk
from cnnvit.data.sources.masks import find_companions
from cnnvit.data.sources.matching import Finder
from cnnvit.data.sources.names import split_of, words
from cnnvit.data.sources.source import (
    COMPANIONS,
    FOLDER,
    LITTER,
    NO_ROW,
    NOT_IMAGES,
    SUBFOLDER,
    Notes,
    Source,
    ToScore,
    assemble,
    from_arrays,
)
from cnnvit.data.sources.table_files import read_file
from cnnvit.data.sources.tables import TABLES, find_tables, read_tables
from cnnvit.data.split import hold_out, pixel_hash
from cnnvit.errors import Refusal
from cnnvit.study.datasets import NAMES
from cnnvit.study.schema import Reading

DIGITS = Path("digits")  # which are in no file of the user's
FORMS = (
    "a folder or zip that holds class folders, a CSV or Excel table of labels beside the images, "
    "or Hugging Face Parquet files; such a table itself; or an official CIFAR archive"
)
MAY_HOLD_LABELS = (*TABLES, *folders.OTHER_SPREADSHEETS, ".json", ".xml", ".parquet")


def find_source(path: Path, reading: Reading) -> tuple[list[Path], Callable[[], Source]]:
    """The files that hold the data set at `path`, and a call that reads them."""
    if path is DIGITS:
        return [], read_digits
    if not path.exists():
        raise Refusal(
            f"There is no data at {path}. With --data, or in the study file, give {FORMS}; or one "
            f"of {', '.join(NAMES)}."
        )
    packed = archive.find_archive(path)
    if packed:
        reading.refuse_any(path)
        return packed, partial(archive.read_archive, packed)
    suffix = path.suffix.lower()
    folder, table = path.parent, None
    if path.is_dir():
        folder = path
        paths = walk(folder)
    elif suffix == ".zip":
        return [path], partial(_read, path, partial(in_zip, path), None, reading)
    elif suffix == ".parquet":
        paths = sorted(folder.glob("*.parquet")) if split_of(path.stem) else [path]
    elif suffix in TABLES:
        if not any(_is_image(file.name) for file in walk(folder)):
            folder = folder.parent  # as annotations/labels.csv lies beside images/
        paths = [file for file in walk(folder) if file == path or _is_image(file.name)]
        (table,) = in_folder(folder, [path])
    else:
        advice = "Save it as CSV." if suffix in folders.OTHER_SPREADSHEETS else f"Give {FORMS}."
        raise Refusal(f"{path} is no data set that cnnvit reads. {advice}")
    return paths, partial(_read, path, partial(in_folder, folder, paths), table, reading)


def _is_image(name: str) -> bool:
    return name.lower().endswith(SUFFIXES)


def _read(path: Path, listed: Callable[[], Files], table: Key | None, reading: Reading) -> Source:
    try:
        files, notes = listed(), Notes()
        images, others = _sort_out(files, notes)
        shards = parquet.find_shards(others, files)
        if shards:
            notes.skipped[NO_ROW] += map("/".join, images)
            notes.skipped[NOT_IMAGES] += ["/".join(key) for key in others if key not in shards]
            return parquet.read_parquet(shards, files, reading, notes)
        rows, column = _with_additions(images, others, files, table, reading, notes)
        rows = rows.assign(name=rows["key"].map("/".join))
        return assemble(
            rows, lambda own: map(files.__getitem__, own["key"]), reading, notes, (), column
        )
    except Refusal as error:
        raise Refusal(f"{path}: {error}") from None


def _sort_out(files: Files, notes: Notes) -> tuple[list[Key], list[Key]]:
    """The photos, and the files that are no images."""
    images, others = [], []
    for key in sorted(files):
        if is_litter(key):
            notes.skipped[LITTER].append("/".join(key))
        elif _is_image(key[-1]):
            images.append(key)
        else:
            others.append(key)
    companions = find_companions(images, files)
    notes.skipped[COMPANIONS] += map("/".join, sorted(companions))
    return [key for key in images if key not in companions], others


def _with_additions(
    images: list[Key],
    others: list[Key],
    files: Files,
    table: Key | None,
    reading: Reading,
    notes: Notes,
) -> tuple[pd.DataFrame, str]:
    """As `_labelled`, with the photos that a table of checked predictions adds to the others."""
    tables = [] if table else find_tables(others, images)
    additions = find_additions(tables, images, files, reading)
    if not additions:
        rows, column = _labelled(images, others, files, table, reading, notes)
        return _grouped(rows, reading, notes), column
    new_folders = additions.folders
    earlier = [key for key in images if key[:-1] not in new_folders]
    has_folders = len({key[:-1] for key in earlier}) > 1
    if not (has_folders or _name_any(set(tables) - set(additions.tables), images, files)):
        rows, column = _labelled(images, others, files, table, reading, notes)  # they are all
        return _grouped(rows, reading, notes), column

    others = [key for key in others if key not in additions.tables]
    rows, column = _labelled(images, others, files, None, reading, notes, earlier)
    shares_a_class = rows["label"].isin(additions.rows["label"]).any()
    if column == FOLDER and not (shares_a_class or reading.label):
        notes.stops.append(
            f"The classes would be the folders, such as {rows['label'].max()!r}, but no row of "
            f"{'/'.join(additions.tables[0])} has such a label. To use that table alone, give it "
            "in place of the folder. If the folders really are classes, add --label folder."
        )
    return add(_grouped(rows, reading, notes), additions, images, notes), column


def _grouped(rows: pd.DataFrame, reading: Reading, notes: Notes) -> pd.DataFrame:
    """By the folders, if groups are asked for and no table gives them."""
    if not reading.group or "group" in rows:
        return rows
    rows = rows.copy()
    has_label = rows["label"] != ""
    rows.loc[has_label, "group"] = folders.group_folders(rows[has_label], notes)
    return rows.fillna({"group": ""})


def _name_any(tables: set[Key], images: list[Key], files: Files) -> bool:
    find = Finder(images)
    return any(list(read_file(table, files, find, Notes())) for table in tables)


def _labelled(
    images: list[Key],
    others: list[Key],
    files: Files,
    table: Key | None,
    reading: Reading,
    notes: Notes,
    in_classes: list[Key] | None = None,
) -> tuple[pd.DataFrame, str]:
    """The images' rows and the labels' column: by a table, if it says more than the folders do.

    `in_classes` are the images whose folders may be classes, if not all are.
    """
    is_tiny_imagenet = (*folders.root_of(images), *folders.TINY_LABELS) in files
    candidates = [] if is_tiny_imagenet else others
    tables = [table] if table else find_tables(candidates, images)
    folder_notes = Notes()  # which count only if the folders turn out to give the labels
    by_folder: dict[Key, str] = {}
    fault = (
        f"It has {len(images):,} images but no two class folders. Put each class's images in a "
        "folder of its own, as in photos/cat/1.jpg, or add a CSV table of names and labels. If "
        "your classes are named like splits, add --label folder."
    )
    try:
        as_listed = folders.read_folders(in_classes or images, files, reading)
        in_folders = folders.choose_classes(as_listed, reading, folder_notes)
        labelled = in_folders[in_folders["label"] != ""]
        has_classes = labelled["label"].nunique() > 1
        if isinstance(reading, ToScore):
            has_classes |= labelled["label"].isin(reading.classes).any()
        if has_classes and (not table or reading.label in (FOLDER, SUBFOLDER)):
            by_folder = dict(zip(labelled["key"], labelled["label"], strict=True))
    except Refusal as error:
        fault = str(error)

    found = read_tables(tables, images, files, by_folder, reading, notes) if tables else None
    rows = found.rows if found else None
    notes.skipped[NOT_IMAGES] += ["/".join(key) for key in others if not found or key not in tables]
    if not found:
        asked = [role for role, name in reading.columns.items() if name not in (FOLDER, SUBFOLDER)]
        if tables and images and (asked or not by_folder):
            raise Refusal(
                f"No column of {'/'.join(tables[0])} names its images, which are named like "
                f"{'/'.join(images[0])}. Check the names and their extensions there, and save it "
                "as CSV UTF-8."
            )
        if asked:
            raise Refusal(f"It has no table of labels, so there is no {asked[0]} column to name.")
        if not by_folder:
            raise Refusal(fault)
        lists = [key for key in tables if split_of(key[-1]) or "split" in words(key[-1])]
        if lists:
            notes.told.append(f"No split was taken from {'/'.join(lists[0])}.")
    column = found.column if found else FOLDER
    if column == FOLDER and by_folder:
        if not reading.label:
            unread = [] if found else find_tables(candidates, images, MAY_HOLD_LABELS)
            folders.question_batches(in_folders, unread, files, notes)
        notes.told.extend(folder_notes.told)
        notes.doubts.extend(folder_notes.doubts)
        notes.stops.extend(folder_notes.stops)
        column = FOLDER if in_folders is as_listed else SUBFOLDER
    return in_folders if rows is None else rows, column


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
