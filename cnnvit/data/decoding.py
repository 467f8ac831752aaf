"""Decodes a source into a folder of arrays: each split by class, then by pixel hash."""

import hashlib
import zipfile
import zlib
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from joblib import Parallel, cpu_count, delayed
from tqdm import tqdm

from cnnvit.data import kin
from cnnvit.data.source import UNSPLIT, Part, Source
from cnnvit.data.split import pixel_hash
from cnnvit.errors import Refusal
from cnnvit.metrics import Array
from cnnvit.portable import UNREADABLE, resize
from cnnvit.study.values import Frozen

MOST_THREADS = 4  # each holds a few copies of one photo


class Contents(Frozen):
    """What a source turned out to hold. Unlike the pixels, all of it may differ between copies."""

    digest: str
    classes: list[str]
    groups: list[str] | None
    skipped: dict[str, int]
    broken: dict[str, str]  # each unreadable image, and why


def decode_source(source: Source, size: int, folder: Path) -> tuple[Contents, dict[str, list[str]]]:
    """Also returns each split's image names, in stored order."""
    _check_labels(source)
    whole, names = hashlib.sha256(), {}
    broken: dict[str, str] = {}
    for split, part in source.parts.items():
        labels, hashes, names[split] = _decode_part(part, size, folder / split, broken)
        whole.update(f"{split}:{len(labels)}:".encode())
        for label, pixels in zip(labels, hashes, strict=True):
            whole.update(label.to_bytes(4, "big") + pixels)
    contents = Contents(
        digest=whole.hexdigest(),
        classes=source.classes,
        groups=source.groups,
        skipped=source.skipped,
        broken=broken,
    )
    return contents, names


def _shrink(size: int, load: Callable[[], Array]) -> tuple[bytes, Array, Array] | str:
    """The hash, the pixels at the study's size and a thumbnail; or why there are none."""
    try:
        pixels = load()
    except (*UNREADABLE, zipfile.BadZipFile, zlib.error) as error:
        return str(error)
    return pixel_hash(pixels), resize(pixels, size), kin.thumbnail(pixels)


def _decode_part(
    part: Part, size: int, stem: Path, broken: dict[str, str]
) -> tuple[list[int], list[bytes], list[str]]:
    threads = min(MOST_THREADS, cpu_count())
    workers = Parallel(threads, prefer="threads", return_as="generator", batch_size=16)
    decoded = workers(map(delayed(partial(_shrink, size)), part.loaders))
    bar = tqdm(decoded, f"Decoding {stem.name}", len(part.labels), disable=None, leave=False)
    unsorted = stem.with_suffix(".unsorted")
    rows: list[tuple[int, bytes, int, str]] = []
    thumbnails = np.empty((len(part.labels), kin.SIDE, kin.SIDE, 3), np.uint8)
    with unsorted.open("w+b") as scratch, stem.with_suffix(".u8").open("wb") as file:
        for image, label, name in zip(bar, part.labels.tolist(), part.names, strict=True):
            if isinstance(image, str):
                broken[name] = image
                continue
            thumbnails[len(rows)] = image[2]
            rows.append((label, image[0], len(rows), name))
            scratch.write(image[1].tobytes())
        rows.sort()
        for _, _, place, _ in rows:
            scratch.seek(place * size * size * 3)
            file.write(scratch.read(size * size * 3))
    unsorted.unlink()
    if not rows:
        raise Refusal(f"No image of {stem.name} can be read. {name}: {broken[name]}.")
    labels, hashes, order, names = map(list, zip(*rows, strict=True))
    index: dict[str, Any] = {
        "labels": np.array(labels, np.int64),
        "hashes": np.frombuffer(b"".join(hashes), np.uint8).reshape(-1, 32),
        "thumbnails": thumbnails[order],
    }
    if stem.name == UNSPLIT:  # ours to split
        index["families"] = kin.families(index["thumbnails"], index["hashes"])
    np.savez(stem.with_suffix(".npz"), **index)
    return labels, hashes, names


def _check_labels(source: Source) -> None:
    train, *others = (set(part.labels.tolist()) for part in source.parts.values())
    every = train.union(*others)
    if wrong := sorted(every - set(range(len(source.classes)))):
        raise Refusal(f"Label {wrong[0]} is no class index: every image needs a class.")
    if unknown := [source.classes[label] for label in sorted(every - train)]:
        raise Refusal(
            f"These classes have no training image: {', '.join(unknown)}. Add some, or check that "
            "each class is spelt the same in every split."
        )
    if len(train) < 2:
        raise Refusal("A data set needs at least two classes.")
