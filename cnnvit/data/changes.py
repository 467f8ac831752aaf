"""What has become of a data set's files since a study ran on them."""

import os
from contextlib import suppress
from pathlib import Path

import pandas as pd

from cnnvit.data.cache import AS_IT_IS, cached_folder, look_into
from cnnvit.data.decoding import read_index
from cnnvit.data.sources.detect import find_source
from cnnvit.errors import Refusal
from cnnvit.study.datasets import DataName
from cnnvit.study.fingerprint import digest
from cnnvit.study.schema import Reading


def files_digest(path: Path) -> str:
    """Of the names and sizes of a data set's files. It reads no image, and survives a copy."""
    files, _ = find_source(path, AS_IT_IS)
    root = path if path.is_dir() else path.parent
    listed = [(os.path.relpath(file, root), file.lstat().st_size) for file in files]
    return digest(sorted(listed))[:16]


def has_changed(data: DataName) -> bool:
    """Whether the place that it was read from now holds other files."""
    if not data.files_digest:
        return False
    with suppress(Refusal, OSError):  # it has gone, and the records do without it
        return files_digest(Path(data.path)) != data.files_digest
    return False


def todays_class_names(data: DataName, size: int, reading: Reading) -> tuple[str, ...]:
    """For each class, the one that most of its images are in now, after renaming or swapping.

    The names stay as they were where that cannot be told, or where classes have been merged.
    """
    if not (data.class_names and data.path):
        return data.class_names
    try:
        today, _ = look_into(Path(data.path), size, reading)
    except (Refusal, OSError):
        return data.class_names
    if today.digest == data.digest:
        return today.class_names
    if not (today.class_names and cached_folder(data.digest, size).is_dir()):
        return data.class_names
    pairs = _classes(data, size).merge(_classes(today, size), on="image")
    commonest = pairs.groupby("name_x")["name_y"].agg(lambda names: names.mode()[0])
    names = tuple(commonest.get(name, name) for name in data.class_names)
    return names if len(set(names)) == len(names) else data.class_names


def _classes(data: DataName, size: int) -> pd.DataFrame:
    index = read_index(cached_folder(data.digest, size))
    names = [data.class_names[label] for label in index.labels]
    return pd.DataFrame({"image": index.hashes.tolist(), "name": names})
