"""Readers for the forms that a data set comes in. None runs code or writes a file."""

import io
import json
import pickle
import tarfile
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from cnnvit.data.pixels import to_rgb
from cnnvit.data.split import hold_out, pixel_hash
from cnnvit.errors import Refusal
from cnnvit.metrics import Array

ARCHIVE_MEMBERS = ("train", "test", "meta")
FORMS = (
    "a folder of Hugging Face Parquet files (train-*.parquet and test-*.parquet), "
    "cifar-100-python.tar.gz, or that archive unpacked"
)


@dataclass(frozen=True)
class Part:
    """One split as its source has it: labels at once, pixels one image at a time."""

    labels: Array
    images: Iterable[Array]


@dataclass(frozen=True)
class Source:
    parts: dict[str, Part]
    classes: list[str]
    groups: list[str] | None = None  # each class's coarse group


def source_files(path: Path) -> list[Path]:
    """The files that hold the data set at `path`."""
    if not path.exists():
        raise Refusal(f"There is no data at {path}. Give {FORMS}; or cifar100 or digits.")
    if path.is_file():
        return source_files(path.parent) if path.suffix == ".parquet" else [path]
    for folder in (path, path / "cifar-100-python"):
        if all((folder / name).is_file() for name in ARCHIVE_MEMBERS):
            return [folder / name for name in ARCHIVE_MEMBERS]
    if (archive := path / "cifar-100-python.tar.gz").is_file():
        return [archive]
    # A copy of a Hub repository keeps its Parquet files one folder down.
    for pattern in ("*.parquet", "*/*.parquet"):
        if files := sorted(f for f in path.glob(pattern) if f.name.startswith(("train", "test"))):
            if len(folders := sorted({f.parent.name for f in files})) > 1:
                raise Refusal(f"{path} holds several data sets ({', '.join(folders)}); name one.")
            return files
    raise Refusal(f"{path} holds no data set that cnnvit reads. Give {FORMS}.")


def read_source(files: list[Path]) -> Source:
    if files[0].suffix == ".parquet":
        return _read_parquet(files)
    try:
        if len(files) > 1:
            return _from_batches({f.name: _unpickle(io.BytesIO(f.read_bytes())) for f in files})
        with tarfile.open(files[0]) as archive:
            batches = {
                name: _unpickle(content)
                for member in archive
                if (name := Path(member.name).name) in ARCHIVE_MEMBERS
                and (content := archive.extractfile(member))
            }
        return _from_batches(batches)
    except (
        tarfile.TarError,
        pickle.UnpicklingError,
        zlib.error,
        EOFError,
        KeyError,
        OSError,
        ValueError,
    ) as error:
        place = files[0] if len(files) == 1 else files[0].parent
        reason = str(error).splitlines()[0]
        raise Refusal(
            f"{place} is not a whole CIFAR-100 archive ({reason}). Fetch it again, or give {FORMS}."
        ) from None


def read_digits() -> Source:
    """scikit-learn's 8x8 digits. It has no test set, so a fixed fifth of each class is one."""
    from sklearn.datasets import load_digits

    digits = load_digits()
    grey = (digits.images.astype(np.int64) * 255 // 16).astype(np.uint8)
    images = np.repeat(grey[..., None], 3, axis=-1)
    test = hold_out(digits.target, [pixel_hash(image) for image in images], 0.2, seed=0)
    parts = {
        "train": Part(digits.target[~test], images[~test]),
        "test": Part(digits.target[test], images[test]),
    }
    return Source(parts, [str(digit) for digit in range(10)])


class _ArraysOnly(pickle.Unpickler):
    """The official archive is pickled, and a pickle may call anything. This one may make arrays."""

    def find_class(self, module: str, name: str) -> Any:
        if module.partition(".")[0] == "numpy" and name in ("_reconstruct", "ndarray", "dtype"):
            return np.empty(0).__reduce__()[0] if name == "_reconstruct" else getattr(np, name)
        if (module, name) == ("_codecs", "encode"):  # how Python 3 writes bytes for Python 2
            return str.encode
        raise pickle.UnpicklingError(f"it asks to run {module}.{name}")


def _unpickle(file: IO[bytes]) -> dict[str, Any]:
    return {_text(key): value for key, value in _ArraysOnly(file, encoding="latin1").load().items()}


def _text(value: str | bytes) -> str:
    return value.decode() if isinstance(value, bytes) else value


def _from_batches(batches: dict[str, dict[str, Any]]) -> Source:
    parts = {
        split: Part(
            np.asarray(batches[split]["fine_labels"]),
            batches[split]["data"].reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1),
        )
        for split in ("train", "test")
    }
    fine, coarse = (
        [_text(name) for name in batches["meta"][f"{kind}_label_names"]]
        for kind in ("fine", "coarse")
    )
    group = dict(zip(parts["train"].labels, batches["train"]["coarse_labels"], strict=True))
    return Source(parts, fine, [coarse[group[label]] for label in range(len(fine))])


def _read_parquet(files: list[Path]) -> Source:
    tables = {file: _read_labels(file) for file in files}
    parts = {}
    for split in ("train", "test"):
        shards = [file for file in files if file.name.startswith(split)]
        _check_shards(shards, split, files[0].parent)
        labels = np.concatenate([tables[file].column(0).to_numpy() for file in shards])
        parts[split] = Part(labels, _decode(shards))
    first = tables[files[0]]
    metadata = json.loads((first.schema.metadata or {}).get(b"huggingface", "{}"))
    features = metadata.get("info", {}).get("features", {})
    names = [features.get(column, {}).get("names") for column in first.column_names]
    classes = names[0] or [str(label) for label in range(parts["train"].labels.max() + 1)]
    # The Hub's copy of CIFAR-100 has this class's name cut short.
    classes = ["crab" if (i, name) == (26, "cra") else name for i, name in enumerate(classes)]
    groups = None
    if len(names) == 2 and names[1]:
        both = pa.concat_tables(tables.values())
        group = dict(zip(*both.to_pydict().values(), strict=True))
        groups = [names[1][group[i]] if i in group else "" for i in range(len(classes))]
    return Source(parts, classes, groups)


def _check_shards(shards: list[Path], split: str, folder: Path) -> None:
    if not shards:
        raise Refusal(f"{folder} has no {split}-*.parquet. Copy both splits there.")
    total = shards[0].stem.partition("-of-")[2].partition("-")[0]
    if total.isdigit() and int(total) != len(shards):
        raise Refusal(
            f"{folder} has {len(shards)} {split}-*.parquet files, but their names say "
            f"{int(total)}. Copy the whole set, once."
        )


def _column(file: Path, *choices: str) -> str:
    columns = pq.read_schema(file).names
    for choice in choices:
        if choice in columns:
            return choice
    raise Refusal(f"{file} has no column named {' or '.join(choices)}, only {', '.join(columns)}.")


def _read_labels(file: Path) -> pa.Table:
    """The label column, then the coarse one if there is one."""
    try:
        coarse = {"coarse_label"}.intersection(pq.read_schema(file).names)
        table = pq.read_table(file, columns=[_column(file, "fine_label", "label"), *coarse])
    except (pa.ArrowException, OSError) as error:
        raise Refusal(f"{file} is not a whole Parquet file ({error}). Fetch it again.") from None
    if not pa.types.is_integer(table.schema.types[0]) or table.column(0).null_count:
        raise Refusal(f"{file}: {table.column_names[0]} must be a class index in every row.")
    return table


def _decode(shards: list[Path]) -> Iterator[Array]:
    for file in shards:
        column, row = _column(file, "img", "image"), 0
        try:
            for batch in pq.ParquetFile(file).iter_batches(256, columns=[column]):
                for cell in batch.column(0).to_pylist():
                    yield to_rgb(Image.open(io.BytesIO(cell["bytes"])))
                    row += 1
        except (pa.ArrowException, OSError, TypeError) as error:
            raise Refusal(f"{file}, row {row}: not an image ({error}). Fetch it again.") from None
