"""Decodes a source once into memory-mapped arrays, named by the digest of its pixels."""

import hashlib
import json
import sys
import tempfile
from pathlib import Path

import numpy as np
from filelock import FileLock
from tqdm import tqdm

from cnnvit import places
from cnnvit.data import download
from cnnvit.data.pixels import resize
from cnnvit.data.sources import Source, read_digits, read_source, source_files
from cnnvit.data.split import pixel_hash
from cnnvit.errors import Refusal
from cnnvit.study.datasets import BUILT_IN, DataName, name_data
from cnnvit.study.fingerprint import digest


def _root() -> Path:
    return places.cache() / "images-v1"


def cached_folder(data_digest: str, size: int) -> Path:
    """It is renamed into place when whole, so if it exists it is complete."""
    return _root() / f"{data_digest[:16]}-{size}px"


def prepare(data: str, size: int) -> DataName:
    """Makes sure that a built-in name, or the data at a path, is in the cache at this size."""
    if data in BUILT_IN and cached_folder(BUILT_IN[data].digest, size).is_dir():
        return BUILT_IN[data]
    _root().mkdir(parents=True, exist_ok=True)
    with FileLock(_root() / "lock"):
        if data not in BUILT_IN:
            return _prepare_path(places.in_project(data), size)
        if not cached_folder(BUILT_IN[data].digest, size).is_dir():  # another job may have won
            if data == "digits":
                _decode(read_digits(), size, BUILT_IN[data])
            else:
                _download(BUILT_IN[data], size)
        return BUILT_IN[data]


def _prepare_path(path: Path, size: int) -> DataName:
    files = source_files(path)
    stamp = [(str(f.resolve()), f.stat().st_size, f.stat().st_mtime_ns) for f in files]
    seen = _root() / f"source-{digest(stamp)[:16]}"
    data_digest = seen.read_text() if seen.exists() else ""
    if not cached_folder(data_digest, size).is_dir():
        data_digest = _decode(read_source(files), size)
        seen.write_text(data_digest)
    names = json.loads((cached_folder(data_digest, size) / "names.json").read_bytes())
    named = (path.parent if path.suffix == ".parquet" else path).resolve()
    return name_data(named.name.removesuffix(".tar.gz"), names["digest"], len(names["classes"]))


def _download(wanted: DataName, size: int) -> None:
    failures = []
    for mirror in download.mirrors():
        with tempfile.TemporaryDirectory(dir=_root()) as folder:
            try:
                _decode(read_source(download.fetch(mirror, Path(folder))), size, wanted)
                return
            except Refusal as failure:
                failures.append(f"  {failure}\n")
    raise Refusal(f"Could not download {wanted.name}:\n{''.join(failures)}{download.ADVICE}")


def _decode(source: Source, size: int, wanted: DataName | None = None) -> str:
    """Stores each split by class, then by pixel hash, and returns the data set's digest."""
    _check_labels(source)
    whole = hashlib.sha256()
    with tempfile.TemporaryDirectory(dir=_root()) as scratch:
        staged = Path(scratch) / "staged"
        staged.mkdir()
        for split, part in source.parts.items():
            shape, hashes = (len(part.labels), size, size, 3), []
            unsorted = Path(scratch) / split
            with unsorted.open("wb") as file:
                quiet = not sys.stderr.isatty()
                for pixels in tqdm(part.images, f"Decoding {split}", shape[0], disable=quiet):
                    hashes.append(pixel_hash(pixels))
                    file.write(resize(pixels, size).tobytes())
            rows = sorted(zip(part.labels.tolist(), hashes, range(shape[0]), strict=True))
            whole.update(f"{split}:{len(rows)}:".encode())
            whole.update(b"".join(label.to_bytes(4, "big") + pixels for label, pixels, _ in rows))
            with (staged / f"{split}.u8").open("wb") as file, unsorted.open("rb") as decoded:
                for *_, index in rows:
                    decoded.seek(index * size * size * 3)
                    file.write(decoded.read(size * size * 3))
            np.savez(
                staged / f"{split}.npz",
                labels=np.array([row[0] for row in rows], dtype=np.int64),
                hashes=np.frombuffer(b"".join(row[1] for row in rows), np.uint8).reshape(-1, 32),
            )
        found = whole.hexdigest()
        if wanted and found != wanted.digest:
            raise Refusal(f"the images are not those of {wanted.name} (digest {found[:12]})")
        names = {"digest": found, "classes": source.classes, "groups": source.groups}
        (staged / "names.json").write_text(json.dumps(names))
        if not cached_folder(found, size).is_dir():
            staged.rename(cached_folder(found, size))
    return found


def _check_labels(source: Source) -> None:
    train, test = (set(source.parts[split].labels.tolist()) for split in ("train", "test"))
    if wrong := sorted((train | test) - set(range(len(source.classes)))):
        raise Refusal(f"Label {wrong[0]} is no class index: every image needs a class.")
    if unknown := [source.classes[label] for label in sorted(test - train)]:
        raise Refusal(f"Classes with test images but no training image: {', '.join(unknown)}.")
    if len(train) < 2 or len(source.parts["test"].labels) < 2:
        raise Refusal("A data set needs at least two classes and two test images.")
