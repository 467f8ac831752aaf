"""Reads the official CIFAR-100 archive, packed or unpacked, without running its pickles' code."""

import io
import pickle
import tarfile
import zlib
from pathlib import Path
from typing import IO, Any

import numpy as np

from cnnvit.data.source import Source, from_arrays
from cnnvit.errors import Refusal

MEMBERS = ("train", "test", "meta")


def read_archive(files: list[Path]) -> Source:
    try:
        if len(files) > 1:
            return _from_batches({f.name: _unpickle(io.BytesIO(f.read_bytes())) for f in files})
        with tarfile.open(files[0]) as archive:
            batches = {
                name: _unpickle(content)
                for member in archive
                if (name := Path(member.name).name) in MEMBERS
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
            f"{place} is not a whole CIFAR-100 archive ({reason}). Fetch it again."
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


def _from_batches(batches: dict[str, dict[str, Any]]) -> Source:
    parts = {
        split: from_arrays(
            split,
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
