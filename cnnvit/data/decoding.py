"""Decodes a source into a folder of arrays: each split by class, then by pixel hash."""

import hashlib
import shlex
from collections.abc import Callable, Iterator
from functools import partial
from io import BytesIO
from pathlib import Path
from typing import IO, NamedTuple
from zipfile import ZipFile

import numpy as np
import pandas as pd
from joblib import Parallel, cpu_count, delayed
from PIL import Image
from tqdm import tqdm

from cnnvit.data.pixels import UNREADABLE, resize
from cnnvit.data.sources.source import UNSPLIT, Part, Source
from cnnvit.data.split import pixel_hash
from cnnvit.errors import Refusal
from cnnvit.metrics import Array
from cnnvit.study.values import Frozen

MOST_THREADS = 4  # each holds a few copies of one photo
SPLITS = (UNSPLIT, "train", "validation", "test")
# Related photos are looked for in previews, so that the study's image size plays no part.
PREVIEWS, PREVIEW_PIXELS = "previews.zip", 128
COPIED_SHARE, FEWEST_COPIED = 0.8, 5  # of the pictures of a class that only repeats others


class Contents(Frozen):
    """What a source turned out to hold. Unlike the pixels, all of it may differ between copies."""

    digest: str
    classes: list[str]
    superclasses: list[str] | None  # each class's coarse class
    depth: int | None
    skipped: dict[str, list[str]]  # by reason
    told: list[str]
    doubts: list[str]
    stops: list[str]
    broken: dict[str, str]  # each unreadable image, and why
    names: dict[str, list[str]]  # each of the source's own splits' images, in stored order


class Index(NamedTuple):
    """All the images of a cached data set: split after split, and each in stored order."""

    labels: Array
    hashes: Array  # of 32 bytes each
    groups: Array | None  # a number for each of the user's groups
    splits: Array  # the name of the source's own split


class Row(NamedTuple):
    label: int
    pixel_hash: bytes
    place: int  # in the order of decoding
    name: str
    group: str


def decode_source(source: Source, size: int, folder: Path) -> Contents:
    _check_labels(source)
    broken: dict[str, str] = {}
    with ZipFile(folder / PREVIEWS, "w") as archive:
        parts = {
            split: _decode_part(part, size, folder / split, broken, archive)
            for split, part in source.parts.items()
        }
    rows = [row for own in parts.values() for row in own]
    has_groups = any(part.groups for part in source.parts.values())
    return Contents(
        digest=write_index(parts, has_groups, folder),
        classes=source.classes,
        superclasses=source.superclasses,
        depth=source.depth,
        skipped={reason: each for reason, each in source.notes.skipped.items() if each},
        told=source.notes.told,
        doubts=source.notes.doubts,
        stops=[*source.notes.stops, *_copied_class(rows, source.classes)],
        broken=broken,
        names={split: [row.name for row in own] for split, own in parts.items()},
    )


def write_index(parts: dict[str, list[Row]], has_groups: bool, folder: Path) -> str:
    """Writes each split's labels, hashes and groups, and returns the digest of them all."""
    rows = [row for own in parts.values() for row in own]
    # Numbered as they come, so that their names play no part. An empty cell is no group.
    groups = pd.factorize(pd.Series([row.group or n for n, row in enumerate(rows)]))[0]
    whole, start = hashlib.sha256(), 0
    for split, own in parts.items():
        whole.update(f"{split}:{len(own)}:".encode())
        for row in own:
            whole.update(row.label.to_bytes(4, "big") + row.pixel_hash)
        np.savez(
            folder / f"{split}.npz",
            labels=np.array([row.label for row in own], np.int64),
            hashes=np.array([np.frombuffer(row.pixel_hash, np.uint8) for row in own]),
            groups=groups[start : start + len(own)] if has_groups else [],
        )
        start += len(own)
    if has_groups:
        whole.update(b"groups:" + groups.astype("<i8").tobytes())
    return whole.hexdigest()


def write_pixels(rows: list[Row], scratch: IO[bytes], size: int, stem: Path) -> None:
    """Copies these images, in this order, from `scratch`, which has them as they were decoded."""
    length = size * size * 3
    with stem.with_suffix(".u8").open("wb") as file:
        for row in rows:
            scratch.seek(row.place * length)
            file.write(scratch.read(length))


def read_index(folder: Path) -> Index:
    labels, hashes, groups, splits = [], [], [], []
    for split in SPLITS:
        if (folder / f"{split}.npz").exists():
            with np.load(folder / f"{split}.npz") as stored:
                labels.append(stored["labels"])
                hashes.append(stored["hashes"].view("V32").ravel())
                groups += list(stored.get("groups", []))
            splits += [split] * len(labels[-1])
    numbers = np.array(groups) if groups else None
    return Index(np.concatenate(labels), np.concatenate(hashes), numbers, np.array(splits))


def previews(folder: Path, hashes: Array) -> Iterator[BytesIO]:
    """Square JPEG files of at most PREVIEW_PIXELS."""
    with ZipFile(folder / PREVIEWS) as archive:
        for key in hashes.tolist():
            yield BytesIO(archive.read(key.hex()))


def _shrink(size: int, load: Callable[[], Array]) -> tuple[bytes, Array, bytes] | str:
    """The hash, the pixels at the study's size and a preview; or why there are none."""
    try:
        pixels = load()
    except UNREADABLE as error:
        return str(error)
    side, file = min(PREVIEW_PIXELS, max(pixels.shape[:2])), BytesIO()
    preview = Image.fromarray(pixels).resize((side, side), Image.Resampling.BILINEAR)
    preview.save(file, "JPEG", quality=95, subsampling=0)
    return pixel_hash(pixels), resize(pixels, size), file.getvalue()


def _decode_part(
    part: Part, size: int, stem: Path, broken: dict[str, str], archive: ZipFile
) -> list[Row]:
    """Writes the pixels, adds their previews to `archive`, and adds to `broken`."""
    threads = min(MOST_THREADS, cpu_count())
    workers = Parallel(threads, prefer="threads", return_as="generator", batch_size=16)
    decoded = workers(map(delayed(partial(_shrink, size)), part.loaders))
    bar = tqdm(decoded, f"Decoding {stem.name}", len(part.labels), disable=None, leave=False)
    groups = part.groups or [""] * len(part.names)
    unsorted, archived = stem.with_suffix(".unsorted"), set(archive.namelist())
    rows: list[Row] = []
    with unsorted.open("w+b") as scratch:
        for image, label, name, group in zip(
            bar, part.labels.tolist(), part.names, groups, strict=True
        ):
            if isinstance(image, str):
                broken[name] = image
                continue
            key, pixels, preview = image
            rows.append(Row(label, key, len(rows), name, group))
            scratch.write(pixels.tobytes())
            if key.hex() not in archived:
                archive.writestr(key.hex(), preview)
                archived.add(key.hex())
        rows.sort()
        write_pixels(rows, scratch, size, stem)
    unsorted.unlink()
    if not rows:
        raise Refusal(f"No image of {stem.name} can be read. {name}: {broken[name]}.")
    return rows


def _copied_class(rows: list[Row], classes: list[str]) -> list[str]:
    """Names a class that repeats the others, as when a download holds itself once more."""
    pictures = pd.DataFrame({(row.label, row.pixel_hash) for row in rows}, columns=["label", "key"])
    repeated = pictures.duplicated("key", keep=False).groupby(pictures["label"])
    counts = repeated.sum()[(repeated.mean() >= COPIED_SHARE) & (repeated.sum() >= FEWEST_COPIED)]
    if counts.empty:
        return []
    name = classes[counts.idxmax()]
    return [
        f"The class {name!r} is a copy of the rest: {counts.max():,} of its pictures are in other "
        f"classes too. Remove it, or leave it out with --exclude {shlex.quote(name)}."
    ]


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
