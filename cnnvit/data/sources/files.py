"""The files of a folder, or of a zip that is read in place."""

import bz2
import copy
import lzma
import os
import zipfile
import zlib
from contextlib import suppress
from functools import partial
from io import BytesIO, FileIO
from pathlib import Path, PurePosixPath
from typing import IO

from bs4 import UnicodeDammit

from cnnvit.data.sources.source import Opener
from cnnvit.errors import Refusal

Key = tuple[str, ...]  # a file's folders and name
Files = dict[Key, Opener]
MOST_FILE_GIB, MOST_ZIP_GIB = 1, 500
PASSWORD_FLAG, UTF8_FLAG = 0x1, 0x800
UNPACKABLE = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA)
DAMAGED = (zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError, OSError, NotImplementedError)
PIECE_BYTES = 2**13


def as_text(content: bytes) -> tuple[str, bool]:
    """The text, and whether it was in a form of Unicode, so that its letters are certain."""
    if not content:
        return "", True
    found = UnicodeDammit(content, user_encodings=["utf-8", "windows-1252", "latin-1"])
    return found.unicode_markup or "", str(found.original_encoding).startswith("utf")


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
    """A name that is not UTF-8 gets a spelling that can be printed and stored."""
    files: Files = {}
    for path in paths:
        parts = path.parts[len(folder.parts) :]
        key = tuple(part if part.isprintable() else as_text(os.fsencode(part))[0] for part in parts)
        if key in files:
            raise Refusal(f"Two files are named {'/'.join(key)}, in two encodings. Rename one.")
        files[key] = partial(FileIO, path)
    return files


def in_zip(path: Path) -> Files:
    try:
        archive = zipfile.ZipFile(path)  # it stays open for as long as the source's loaders live
    except (*DAMAGED, UnicodeError) as error:
        raise Refusal(f"It is not a whole zip file ({error}). Fetch it again.") from None
    members = [member for member in archive.infolist() if not member.is_dir()]
    gib = [member.file_size / 2**30 for member in members]
    faults = {
        f"unpacks to over {MOST_ZIP_GIB} GiB": sum(gib) > MOST_ZIP_GIB,
        f"holds a file over {MOST_FILE_GIB} GiB": max(gib, default=0) > MOST_FILE_GIB,
        "needs a password": any(member.flag_bits & PASSWORD_FLAG for member in members),
        "is packed in a way that Python cannot read, such as Windows' Deflate64": any(
            member.compress_type not in UNPACKABLE for member in members
        ),
    }
    for fault, is_found in faults.items():
        if is_found:
            raise Refusal(f"It {fault}. Unpack it yourself and give the folder.")
    return {_key(member): partial(_unpacked, archive, member) for member in members}


def _key(member: zipfile.ZipInfo) -> Key:
    """Many tools write UTF-8 without its flag. One zip may mix that with true CP437 names, all of
    which ZipFile's `metadata_encoding` would read one way."""
    name = member.filename
    if not member.flag_bits & UTF8_FLAG:
        with suppress(UnicodeError):
            name = name.encode("cp437").decode()
    return PurePosixPath(name.replace("\\", "/")).parts


def _unpacked(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> IO[bytes]:
    """A piece at a time, so that a header which understates the size costs no memory."""
    content = BytesIO()
    try:
        with _stream(archive, member) as stream:
            for piece in iter(partial(stream.read, PIECE_BYTES), b""):
                content.write(piece)
                if content.tell() > member.file_size:
                    raise zipfile.BadZipFile("it is larger than its header says")
        if zlib.crc32(content.getvalue()) != member.CRC:
            raise zipfile.BadZipFile("it has the wrong checksum")
    except DAMAGED as error:
        raise Refusal(f"{member.filename} is damaged ({error}). Fetch the zip again.") from None
    content.seek(0)
    return content


def _stream(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> IO[bytes]:
    if member.compress_type != zipfile.ZIP_BZIP2:
        return archive.open(member)
    # zipfile expands a whole piece of bzip2 at once, which can give gigabytes. BZ2File does not.
    packed = copy.copy(member)
    packed.compress_type = zipfile.ZIP_STORED
    packed.file_size = member.compress_size
    del packed.CRC  # which is that of the unpacked bytes
    return bz2.BZ2File(archive.open(packed))
