"""Decodes a source into a folder of arrays: each split by class, then by pixel hash."""

import hashlib
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from joblib import Parallel, cpu_count, delayed
from tqdm import tqdm

from cnnvit.data.pixels import UNREADABLE, resize
from cnnvit.data.sources.source import UNSPLIT, Part, Source
from cnnvit.data.split import pixel_hash
from cnnvit.errors import Refusal
from cnnvit.metrics import Array
from cnnvit.study.values import Frozen

MOST_THREADS = 4  # each holds a few copies of one photo


class Contents(Frozen):
    """What a source turned out to hold. Unlike the pixels, all of it may differ between copies."""

    digest: str
    classes: list[str]
    groups: list[str] | None
    skipped: dict[str, list[str]]  # by reason
    told: list[str]
    doubts: list[str]
    broken: dict[str, str]  # each unreadable image, and why
    names: dict[str, list[str]]  # each of the source's own splits' images, in stored order
    copies: list[list[str]]  # each picture that is there more than once
    leaks: list[list[str]]  # those of them that are in two of the source's own splits
    conflicts: list[list[str]]  # in two classes, the same way up: a mirror may be another class


class _Row(NamedTuple):
    label: int
    pixel_hash: bytes
    place: int  # in the order of decoding
    name: str
    owner: str


def decode_source(source: Source, size: int, folder: Path) -> Contents:
    from cnnvit.data import kin  # with much of SciPy, which no reader of the cache should wait for

    _check_labels(source)
    whole, parts = hashlib.sha256(), {}
    broken: dict[str, str] = {}
    sketches = np.empty(sum(len(part.labels) for part in source.parts.values()), kin.SKETCH)
    rows: list[_Row] = []
    for split, part in source.parts.items():
        parts[split] = _decode_part(part, size, folder / split, broken, sketches[len(rows) :])
        rows += parts[split]
        whole.update(f"{split}:{len(parts[split])}:".encode())
        for row in parts[split]:
            whole.update(row.label.to_bytes(4, "big") + row.pixel_hash)
    labels = np.array([row.label for row in rows], np.int64)
    hashes = np.frombuffer(b"".join(row.pixel_hash for row in rows), np.uint8).reshape(-1, 32)
    splits = np.repeat(range(len(parts)), list(map(len, parts.values())))
    found, names = kin.find(sketches, hashes, labels), [row.name for row in rows]
    columns: dict[str, Array] = {"labels": labels, "hashes": hashes}
    if any(part.owners for part in source.parts.values()):
        # Numbered as they come, so that their names play no part. An empty cell is no group.
        numbers = pd.factorize(pd.Series([row.owner or n for n, row in enumerate(rows)]))[0]
        whole.update(b"groups:" + numbers.astype("<i8").tobytes())
        columns["owners"] = kin.joined(numbers, found.copies)
    for number, split in enumerate(parts):
        own = splits == number
        families = (found.alikes if split == UNSPLIT else found.copies)[own]
        related = len(set(families)) < len(families) or (split == UNSPLIT and found.any_alike)
        each: dict[str, Any] = {name: values[own] for name, values in columns.items()}
        np.savez(folder / f"{split}.npz", families=families, related=related, **each)
    return Contents(
        digest=whole.hexdigest(),
        classes=source.classes,
        groups=source.groups,
        skipped={reason: each for reason, each in source.notes.skipped.items() if each},
        told=source.notes.told,
        doubts=source.notes.doubts,
        broken=broken,
        names={split: [row.name for row in own] for split, own in parts.items()},
        copies=_spanning(names, found.copies, np.arange(len(rows))),
        leaks=_spanning(names, found.copies, splits),
        conflicts=_spanning(names, found.twins, labels),
    )


def _spanning(names: list[str], families: Array, kinds: Array) -> list[list[str]]:
    """The names in each family that has images of more than one kind."""
    mixed = np.bincount(np.unique([families, kinds], axis=1)[0]) > 1
    members = defaultdict(list)
    for image in np.flatnonzero(mixed[families]):
        members[families[image]].append(names[image])
    return sorted(map(sorted, members.values()))


def _shrink(size: int, load: Callable[[], Array]) -> tuple[bytes, Array, Any] | str:
    """The hash, the pixels at the study's size and a sketch; or why there are none."""
    from cnnvit.data.kin import sketch

    try:
        pixels = load()
    except (*UNREADABLE, zipfile.BadZipFile, zlib.error) as error:
        return str(error)
    return pixel_hash(pixels), resize(pixels, size), sketch(pixels)


def _decode_part(
    part: Part, size: int, stem: Path, broken: dict[str, str], sketches: Array
) -> list[_Row]:
    """Writes the pixels, adds to `broken`, and fills the start of `sketches`."""
    threads = min(MOST_THREADS, cpu_count())
    workers = Parallel(threads, prefer="threads", return_as="generator", batch_size=16)
    decoded = workers(map(delayed(partial(_shrink, size)), part.loaders))
    bar = tqdm(decoded, f"Decoding {stem.name}", len(part.labels), disable=None, leave=False)
    unsorted = stem.with_suffix(".unsorted")
    rows: list[_Row] = []
    with unsorted.open("w+b") as scratch, stem.with_suffix(".u8").open("wb") as file:
        owners = part.owners or [""] * len(part.names)
        for image, label, name, owner in zip(
            bar, part.labels.tolist(), part.names, owners, strict=True
        ):
            if isinstance(image, str):
                broken[name] = image
                continue
            sketches[len(rows)] = image[2]
            rows.append(_Row(label, image[0], len(rows), name, owner))
            scratch.write(image[1].tobytes())
        rows.sort()
        for row in rows:
            scratch.seek(row.place * size * size * 3)
            file.write(scratch.read(size * size * 3))
    unsorted.unlink()
    if not rows:
        raise Refusal(f"No image of {stem.name} can be read. {name}: {broken[name]}.")
    sketches[: len(rows)] = sketches[[row.place for row in rows]]
    return rows


def _check_labels(source: Source) -> None:
    train, *others = (set(part.labels.tolist()) for part in source.parts.values())
    every = train.union(*others)
    if wrong := sorted(every - set(range(len(source.classes)))):
        raise Refusal(f"Label {wrong[0]} is no class index: every image needs a class.")
    if unknown := [source.classes[label] for label in sorted(every - train)]:
        raise Refusal(
            f"These classes have no training image: {', '.join(unknown)}. Check that each class "
            "is spelt the same in every split, or put all the images into one set of class folders."
        )
    if len(train) < 2:
        raise Refusal("A data set needs at least two classes.")
