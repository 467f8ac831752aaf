"""Reads the official CIFAR archives, packed or unpacked, without running their pickles' code."""

import io
import pickle
import tarfile
from itertools import chain
from pathlib import Path
from typing import IO, Any

import numpy as np

from cnnvit.data.sources.files import DAMAGED
from cnnvit.data.sources.source import Part, Source, from_arrays
from cnnvit.errors import Refusal

TEN_TRAIN = tuple(f"data_batch_{number}" for number in range(1, 6))
MEMBERS = {  # by the folder that the archive unpacks to
    "cifar-100-python": ("train", "test", "meta"),
    "cifar-10-batches-py": (*TEN_TRAIN, "test_batch", "batches.meta"),
}
PACKED = ("cifar-100-python.tar.gz", "cifar-10-python.tar.gz")


def find_archive(path: Path) -> list[Path]:
    """The packed file, or the unpacked ones, if `path` is or holds such an archive."""
    if path.is_file():
        return [path] if path.suffix in (".gz", ".tgz", ".tar") else []
    for inner, members in MEMBERS.items():
        for folder in (path, path / inner):
            files = [folder / name for name in members]
            if all(file.is_file() for file in files):
                return files
    return [path / name for name in PACKED if (path / name).is_file()][:1]


def read_archive(files: list[Path]) -> Source:
    try:
        if len(files) > 1:
            return _from_batches({f.name: _unpickle(io.BytesIO(f.read_bytes())) for f in files})
        batches = {}
        with tarfile.open(files[0]) as archive:
            for member in archive:
                name = Path(member.name).name
                content = archive.extractfile(member) if name in chain(*MEMBERS.values()) else None
                if content:
                    batches[name] = _unpickle(content)
        return _from_batches(batches)
    except (*DAMAGED, tarfile.TarError, pickle.UnpicklingError, KeyError, ValueError) as error:
        place = files[0] if len(files) == 1 else files[0].parent
        reason = str(error).splitlines()[0]
        raise Refusal(
            f"{place} is not a whole CIFAR archive ({reason}). Fetch it again; or if it holds "
            "class folders, unpack it."
        ) from None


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


def _part(split: str, batches: list[dict[str, Any]], key: str) -> Part:
    pixels = np.concatenate([batch["data"] for batch in batches]).reshape(-1, 3, 32, 32)
    labels = np.concatenate([batch[key] for batch in batches])
    return from_arrays(split, labels, pixels.transpose(0, 2, 3, 1))


def _from_batches(batches: dict[str, dict[str, Any]]) -> Source:
    if "batches.meta" in batches:
        parts = {
            "train": _part("train", [batches[name] for name in TEN_TRAIN], "labels"),
            "test": _part("test", [batches["test_batch"]], "labels"),
        }
        return Source(parts, list(map(_text, batches["batches.meta"]["label_names"])))
    parts = {split: _part(split, [batches[split]], "fine_labels") for split in ("train", "test")}
    fine, coarse = (
        [_text(name) for name in batches["meta"][f"{kind}_label_names"]]
        for kind in ("fine", "coarse")
    )
    group = dict(zip(parts["train"].labels, batches["train"]["coarse_labels"], strict=True))
    return Source(parts, fine, [coarse[group[label]] for label in range(len(fine))])
