"""The files of a folder, or of a zip that is read in place, and which of them are photos."""

import os
import re
import unicodedata
import zipfile
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from io import FileIO
from pathlib import Path, PurePosixPath
from typing import IO

import numpy as np

from cnnvit.data.pixels import SUFFIXES, UNREADABLE, decode, is_litter, resize
from cnnvit.data.sources.source import COMPANIONS, LITTER, Notes
from cnnvit.errors import Refusal
from cnnvit.metrics import Array

Key = tuple[str, ...]  # a file's folders and name
Files = dict[Key, Callable[[], IO[bytes]]]
MOST_FILE_GIB, MOST_ZIP_GIB = 1, 500
UTF8_FLAG = 0x800
UNPACKABLE = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA)
THUMBNAILS = re.compile(r"_?thumb(s|nails?)", re.IGNORECASE)
BESIDE = re.compile(
    r"mask|thumb|preview|small|label|annot|seg|truth|trimap|(\b|_)gt", re.IGNORECASE
)
LOOKED_AT = 8  # pairs of each kind
FLAT = 0.85  # the share of a mask's pixels that equal their neighbour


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


def in_folder(folder: Path, paths: list[Path]) -> Files:
    return {path.parts[len(folder.parts) :]: partial(FileIO, path) for path in paths}


def in_zip(path: Path) -> Files:
    try:
        archive = zipfile.ZipFile(path)  # it stays open for as long as the source's loaders live
    except zipfile.BadZipFile as error:
        raise Refusal(f"It is not a whole zip file ({error}). Fetch it again.") from None
    members = [member for member in archive.infolist() if not member.is_dir()]
    gib = [member.file_size / 2**30 for member in members]
    faults = {
        f"unpacks to over {MOST_ZIP_GIB} GiB": sum(gib) > MOST_ZIP_GIB,
        f"holds a file over {MOST_FILE_GIB} GiB": max(gib, default=0) > MOST_FILE_GIB,
        "needs a password": any(member.flag_bits & 1 for member in members),
        "is packed in a way that Python cannot read, such as Windows' Deflate64": any(
            member.compress_type not in UNPACKABLE for member in members
        ),
    }
    for fault in filter(faults.get, faults):
        raise Refusal(f"It {fault}. Unpack it yourself and give the folder.")
    return {_key(member): partial(archive.open, member) for member in members}


def _key(member: zipfile.ZipInfo) -> Key:
    """Many tools write UTF-8 without its flag. One zip may mix that with true CP437 names, all of
    which ZipFile's `metadata_encoding` would read one way."""
    name = member.filename
    if not member.flag_bits & UTF8_FLAG:
        with suppress(UnicodeError):
            name = name.encode("cp437").decode()
    return PurePosixPath(name.replace("\\", "/")).parts


def composed(text: str) -> str:
    """macOS spells é in two parts."""
    return unicodedata.normalize("NFC", text)


def stem(name: str) -> str:
    return name.rpartition(".")[0] or name


def load(opener: Callable[[], IO[bytes]]) -> Array:
    with opener() as file:
        return decode(file)


def sort_out(files: Files, notes: Notes) -> tuple[list[Key], list[Key]]:
    """The photos, and the files that are no images."""
    images: list[Key] = []
    others: list[Key] = []
    for key in sorted(files):
        if is_litter(key):
            notes.skipped[LITTER].append("/".join(key))
        else:
            (images if key[-1].lower().endswith(SUFFIXES) else others).append(key)
    companions = _companions(images, files)
    notes.skipped[COMPANIONS] += map("/".join, sorted(companions))
    return [key for key in images if key not in companions], others


def _companions(images: list[Key], files: Files) -> set[Key]:
    """Masks and thumbnails. Their names pair them with a photo, as 7.png, 7_mask.png or masks/7.png
    with 7.jpg. Their pixels then decide for each such kind, since "mask" may well be a class."""
    folders = {key[:-1] for key in images}
    marks = {folder: tuple(filter(BESIDE.search, folder)) for folder in folders}
    by_stem: dict[str, dict[Key, list[Key]]] = defaultdict(lambda: defaultdict(list))
    for key in images:
        by_stem[stem(key[-1])][key[:-1]].append(key)
    kinds = defaultdict(list)
    for key in images:
        folder, name = key[:-1], key[-1]
        parts = re.split(r"([ _.-])", stem(name))
        for base in ("".join(p) for p in (parts, parts[:-2], parts[2:], parts[:-4]) if p):
            places = by_stem.get(base, {})
            photos = [other for other in places.get(folder, ()) if other != key]
            if marks[folder] and not photos:
                apart = [place for place in places if set(marks[folder]) - set(place)]
                photos = places[max(apart, key=lambda p: len({*p} & {*folder}))] if apart else []
            if photos:
                kinds[marks[folder], name.replace(base, "", 1)].append((key, photos[0]))
                break
    found = {key for key in images if any(map(THUMBNAILS.fullmatch, key[:-1]))}
    found = found if len(found) < len(images) else set()  # or they are all that there is
    for pairs in kinds.values():
        some = pairs[:: -(-len(pairs) // LOOKED_AT)]
        if np.mean([_accompanies(files[own], files[photo]) for own, photo in some]) > 0.5:
            found.update(own for own, _ in pairs)
    return found


def _accompanies(*openers: Callable[[], IO[bytes]]) -> bool:
    try:
        own, photo = map(load, openers)
    except (*UNREADABLE, zipfile.BadZipFile):  # which decoding will name
        return False
    flat = [(image[:, 1:] == image[:, :-1]).all(axis=2).mean() for image in (own, photo)]
    if flat[0] > FLAT and 1 - flat[0] < (1 - flat[1]) / 2:
        return True
    looks = [resize(image, 8).astype(float) for image in (own, photo)]
    return own.size <= photo.size / 2 and bool(np.abs(np.subtract(*looks)).mean() < 8)
