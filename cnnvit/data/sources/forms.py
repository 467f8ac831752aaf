"""Tells which form a data set has, and hands it to that form's reader."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

from cnnvit.data.sources import archive, folders, parquet
from cnnvit.data.sources.source import Source, from_arrays
from cnnvit.data.split import hold_out, pixel_hash
from cnnvit.errors import Refusal
from cnnvit.study.datasets import NAMES

FORMS = (
    "a folder or zip of class folders, a folder of Hugging Face Parquet files, "
    "or an official CIFAR archive, packed or not"
)


def find_source(path: Path) -> tuple[list[Path], Callable[[], Source]]:
    """The files that hold the data set at `path`, and a call that reads them."""
    if not path.exists():
        raise Refusal(
            f"There is no data at {path}. With --data, or in the study file, give {FORMS}; or one "
            f"of {', '.join(NAMES)}."
        )
    if path.is_file():
        if path.suffix == ".parquet":
            return find_source(path.parent)
        if path.suffix.lower() == ".zip":
            return [path], partial(folders.read_zip, path)
        if path.suffix not in (".gz", ".tgz", ".tar"):
            raise Refusal(f"{path} is no data set that cnnvit reads. Give {FORMS}.")
        return [path], partial(archive.read_archive, [path])
    for inner, members in archive.MEMBERS.items():
        for folder in (path, path / inner):
            if all(map(Path.is_file, files := [folder / name for name in members])):
                return files, partial(archive.read_archive, files)
    for name in archive.PACKED:
        if (path / name).is_file():
            return find_source(path / name)
    # A copy of a Hub repository keeps its Parquet files one folder down.
    for pattern in ("*.parquet", "*/*.parquet"):
        if files := sorted(filter(parquet.split_of, path.glob(pattern))):
            if len(places := sorted({file.parent.name for file in files})) > 1:
                raise Refusal(f"{path} holds several data sets ({', '.join(places)}); name one.")
            return files, partial(parquet.read_parquet, files)
    files = folders.walk(path)
    return files, partial(folders.read_folder, path, files)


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
