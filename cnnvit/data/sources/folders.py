"""Reads class folders, from a folder or straight from a zip. Nothing is unpacked."""

import io
import os
import unicodedata
import zipfile
from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path, PurePosixPath

import numpy as np

from cnnvit.data.pixels import SUFFIXES, decode, is_litter
from cnnvit.data.sources.source import SPLIT_NAMES, UNSPLIT, Part, Source, settle
from cnnvit.errors import Refusal
from cnnvit.metrics import Array

MOST_FILE_GIB, MOST_ZIP_GIB = 1, 500
UTF8_FLAG = 0x800
TINY_LABELS = ("val", "val_annotations.txt")
Key = tuple[str, ...]  # a file's folders and name
Files = dict[Key, Callable[[], bytes]]


def walk(folder: Path) -> list[Path]:
    """Class folders are often links to other places, so links are followed, but not in circles."""

    def refuse(error: OSError) -> None:
        raise Refusal(f"Cannot read {error.filename}: {error.strerror}.")

    found = []
    for place, folders, names in os.walk(folder, onerror=refuse, followlinks=True):
        above = {path.resolve() for path in (Path(place), *Path(place).parents)}
        folders[:] = [name for name in folders if Path(place, name).resolve() not in above]
        found += [Path(place, name) for name in names]
    return sorted(found)


def read_folder(folder: Path, paths: list[Path]) -> Source:
    return _sort_out({path.relative_to(folder).parts: path.read_bytes for path in paths}, folder)


def read_zip(path: Path) -> Source:
    try:
        archive = zipfile.ZipFile(path)  # it stays open for as long as the source's loaders live
    except zipfile.BadZipFile as error:
        raise Refusal(f"{path} is not a whole zip file ({error}). Fetch it again.") from None
    members = [member for member in archive.infolist() if not member.is_dir()]
    gib = [member.file_size / 2**30 for member in members]
    if sum(gib) > MOST_ZIP_GIB or max(gib, default=0) > MOST_FILE_GIB:
        raise Refusal(
            f"{path} unpacks to over {MOST_ZIP_GIB} GiB, or holds a file over {MOST_FILE_GIB} GiB. "
            "Unpack the images yourself and give their folder."
        )
    if any(member.flag_bits & 1 for member in members):
        raise Refusal(f"{path} needs a password. Unpack it yourself and give the folder.")
    return _sort_out({_key(member): partial(archive.read, member) for member in members}, path)


def _key(member: zipfile.ZipInfo) -> Key:
    """Many tools write UTF-8 without its flag. One zip may mix that with true CP437 names, all of
    which ZipFile's `metadata_encoding` would read one way."""
    name = member.filename
    if not member.flag_bits & UTF8_FLAG:
        with suppress(UnicodeError):
            name = name.encode("cp437").decode()
    return PurePosixPath(name.replace("\\", "/")).parts


def _sort_out(files: Files, where: Path) -> Source:
    skipped: Counter[str] = Counter()
    images = []
    for key in sorted(files):
        if is_litter(key):
            skipped["hidden or system files"] += 1
        elif PurePosixPath(key[-1]).suffix.lower() not in SUFFIXES:
            skipped["not images"] += 1
        else:
            images.append(key)
    root = _root(images)
    found: dict[str, dict[Key, str]] = defaultdict(dict)
    for key, (split, name) in _labelled(images, root, files, where).items():
        found[split][key] = unicodedata.normalize("NFC", name)  # macOS spells é in two parts
    if unlabelled := len(images) - sum(map(len, found.values())):
        skipped["images without a class"] = unlabelled
    classes = sorted({name for split in found.values() for name in split.values()})
    if len(classes) < 2:
        raise Refusal(
            f"{where} has {len(images):,} images but no two class folders. Put each class's "
            "images in a folder of its own, as in photos/cat/1.jpg or photos/train/cat/1.jpg."
        )
    index = {name: label for label, name in enumerate(classes)}
    parts = {
        split: Part(
            np.array([index[name] for name in own.values()]),
            ["/".join(key) for key in own],
            [partial(_load, files[key]) for key in own],
        )
        for split, own in found.items()
    }
    return Source(settle(parts, where), classes, None, dict(skipped))


def _load(read: Callable[[], bytes]) -> Array:
    return decode(io.BytesIO(read()))


def _root(images: list[Key]) -> Key:
    """The folders that only wrap the data, as when a folder is zipped."""
    root: Key = ()
    while len(inner := {key[: len(root) + 1] for key in images if len(key) > len(root) + 1}) == 1:
        root = inner.pop()
    return root


def _labelled(
    images: list[Key], root: Key, files: Files, where: Path
) -> dict[Key, tuple[str, str]]:
    """Each labelled image's split and class."""
    inside = {key: key[len(root) :] for key in images if len(key) > len(root) + 1}
    tops = {top: SPLIT_NAMES.get(top.lower()) for top in sorted({p[0] for p in inside.values()})}
    # "train" may well be a class, beside "car" and "bus". As a split it has folders of its own.
    if not any(tops[path[0]] and len(path) > 2 for path in inside.values()):
        if all(tops.values()):
            return {}
        return {key: (UNSPLIT, path[0]) for key, path in inside.items()}
    if others := [top for top, split in tops.items() if not split]:
        raise Refusal(
            f"{where}: {others[0]!r} lies beside train, val or test folders, so it is neither a "
            "split nor a class. Move it away, or into a split."
        )
    labelled = {k: (str(tops[p[0]]), p[1]) for k, p in inside.items() if len(p) > 2}
    if read := files.get((*root, *TINY_LABELS)):  # Tiny ImageNet: val/ is flat, test/ unlabelled
        rows = [line.split() for line in read().decode("utf-8-sig").splitlines()]
        names = {row[0]: row[1] for row in rows if len(row) > 1}
        validation = [key for key, (split, _) in labelled.items() if split == "validation"]
        if unlisted := [key[-1] for key in validation if key[-1] not in names]:
            raise Refusal(f"{where}: {TINY_LABELS[1]} gives no class for {unlisted[0]}.")
        train = {key: place for key, place in labelled.items() if place[0] == "train"}
        return train | {key: ("validation", names[key[-1]]) for key in validation}
    return labelled
