"""Keeps each data set decoded, in memory-mapped arrays named by the digest of its pixels."""

import json
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from cnnvit import places
from cnnvit.data.decoding import Contents, decode_source
from cnnvit.data.pixels import READING
from cnnvit.data.problems import REMEDIES
from cnnvit.data.sources import download
from cnnvit.data.sources.detect import DIGITS, find_source
from cnnvit.data.sources.source import LITTER, NOT_IMAGES, Source
from cnnvit.data.sources.tables import TABLES
from cnnvit.errors import Refusal, writing
from cnnvit.lock import is_held, locked, patiently
from cnnvit.study.datasets import ARCHIVES, BUILT_IN, NAMES, DataName, name_data
from cnnvit.study.fingerprint import digest
from cnnvit.study.schema import Reading

CONTENTS = "contents.json"
EDITION = f"{READING}.5"  # Raise the last number with any change to a reader or to decoding.py.
AS_IT_IS = Reading()
MOST_LISTED = 50


def _root() -> Path:
    return places.cache() / "images-v2"


@contextmanager
def _lock() -> Iterator[None]:
    if is_held(_root() / "lock"):
        print("Waiting for another process, which is filling the cache", file=sys.stderr)
    with locked(_root() / "lock"), writing(_root()):
        for scratch in _root().glob("tmp*"):  # of a process that was killed
            shutil.rmtree(scratch, ignore_errors=True)
        yield


def cached_folder(data_digest: str, size: int) -> Path:
    """It is renamed into place when whole, so if it exists it is complete."""
    # Built-in data has pinned pixels and a plain split, so any edition's copy of it is good.
    pinned = any(known.digest == data_digest for known in BUILT_IN.values())
    return _root() / f"{data_digest[:16]}-{size}px{'' if pinned else f'-{EDITION}'}"


@contextmanager
def staging() -> Iterator[Path]:
    """An empty folder in the cache, which is deleted unless it is moved into place."""
    with _lock(), tempfile.TemporaryDirectory(dir=_root()) as scratch:
        staged = Path(scratch) / "staged"
        staged.mkdir()
        yield staged


def keep_arrays(staged: Path, data_digest: str, size: int) -> Path:
    """Images from memory have no previews, so they stay apart from the same ones from files."""
    folder = _root() / f"arrays-{data_digest[:16]}-{size}px-{EDITION}"
    if not folder.is_dir():
        patiently(staged.rename, folder)
    return folder


def prepare(data: str, size: int, reading: Reading = AS_IT_IS) -> DataName:
    """Makes sure that a built-in name, or the data at a path, is in the cache at this size."""
    if data in NAMES:
        reading.refuse_any(data)
    if data in BUILT_IN:
        cached = cached_folder(BUILT_IN[data].digest, size).is_dir()
        return BUILT_IN[data] if cached else _prepare_built_in(BUILT_IN[data], size)
    name, contents = look_into(locate(data), size, reading)
    refuse_unfit(locate(data), contents, reading)
    return name


def refuse_unfit(path: Path, contents: Contents, reading: Reading) -> None:
    """Stops at what no study may train in spite of."""
    if contents.stops:
        raise Refusal(f"{path}: {' '.join(contents.stops)}")
    if contents.broken and not reading.skip_broken:
        lines = [f"  {file}: {why}\n" for file, why in contents.broken.items()]
        if len(lines) > MOST_LISTED:
            more = len(lines) - MOST_LISTED
            lines[MOST_LISTED:] = [f"  and {more:,} more, which `cnnvit data` lists in a file\n"]
        raise Refusal(
            f"{path} has images that cannot be read:\n{''.join(lines)}Replace or remove them, or "
            "leave them out with --skip-broken (skip_broken in a study file and in Python)."
        )


def locate(data: str) -> Path:
    """Where the files of a path or of a built-in name are."""
    if data == "digits":
        return DIGITS
    return _archive(data) if data in ARCHIVES else places.in_project(data)


def _archive(name: str) -> Path:
    """The Hub's copy or the authors' file, downloaded unless it is in the cache."""
    (url, md5), folder = ARCHIVES[name], places.cache() / "archives"
    try:
        with _lock():
            ask_hub = name == "cifar10" and not (folder / Path(url).name).exists()
            if ask_hub and (copy := download.hub_cifar10(folder / name)):
                return copy
            download.fetch({url: f"md5:{md5}"}, folder)
    except Refusal as failure:
        raise Refusal(
            f"Could not download {name}: {failure}\nPut a copy of that file in {folder}, or name "
            "it with --data PATH."
        ) from None
    return folder / Path(url).name


def name_of(path: Path, contents: Contents) -> DataName:
    is_part = path.is_file() and path.suffix.lower() in (".parquet", *TABLES)
    named = (path.parent if is_part else path).resolve().name
    stem = named.removesuffix(".tar.gz").removesuffix(".zip") or "images"
    own = name_data(stem, contents.digest, len(contents.classes))
    for name, (url, md5) in ARCHIVES.items():
        is_named = path.name == Path(url).name and path.is_file()
        if is_named and download.file_hash(path, "md5") == md5:
            own = own.model_copy(update={"name": name})
    if download.is_hub_cifar10(path):
        own = own.model_copy(update={"name": "cifar10"})
    if own.name in BUILT_IN:
        return own
    notes = list(contents.told)
    left_out = [
        f"{len(each):,} {reason}"
        for reason, each in contents.skipped.items()
        if reason not in (LITTER, NOT_IMAGES, *REMEDIES)
    ]
    if left_out:
        notes.append(f"Left out: {'; '.join(left_out)}.")
    return own.with_(
        class_names=contents.classes,
        broken=list(contents.broken),
        notes=notes,
        doubts=[*contents.stops, *contents.doubts],
        depth=contents.depth,
    )


def _stamp(file: Path) -> tuple[str, int, int, int, int]:
    """A swap, or a copy that keeps the size and the date, changes the inode or its ctime."""
    stat = file.stat() if file.exists() else file.lstat()
    return str(file.absolute()), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns, stat.st_ino


def look_into(path: Path, size: int, reading: Reading = AS_IT_IS) -> tuple[DataName, Contents]:
    """Decodes the data at `path`, unless no file there has changed since that was last done."""
    files, read = find_source(path, reading)
    stamp = digest([EDITION, reading.columns, reading.exclude, *map(_stamp, files)])
    seen = _root() / f"source-{digest([str(path.absolute()), size])[:16]}.json"
    with _lock():
        contents = None
        with suppress(FileNotFoundError, KeyError, ValueError):
            contents = Contents.model_validate(json.loads(seen.read_bytes())[stamp])
        if not (contents and cached_folder(contents.digest, size).is_dir()):
            contents = _store(read, size)
            _replace(seen, json.dumps({stamp: contents.model_dump()}))
        name, folder = name_of(path, contents), cached_folder(contents.digest, size)
        # The same pixels may have come under other names before.
        if contents.superclasses or not json.loads((folder / CONTENTS).read_bytes())["groups"]:
            _replace(folder / CONTENTS, _summary(contents))
    return name, contents


def _summary(contents: Contents) -> str:
    summary = {"classes": contents.classes, "groups": contents.superclasses}
    return json.dumps(summary | {"names": contents.names})


def _replace(path: Path, text: str) -> None:
    path.with_suffix(".partial").write_text(text)
    patiently(path.with_suffix(".partial").replace, path)


def _prepare_built_in(wanted: DataName, size: int) -> DataName:
    with _lock():
        if cached_folder(wanted.digest, size).is_dir():  # another job came first
            return wanted
        if wanted.name == "digits":
            _store(find_source(DIGITS, AS_IT_IS)[1], size, wanted)
            return wanted
        failures = []
        for mirror in download.mirrors():
            with tempfile.TemporaryDirectory(dir=_root()) as folder:
                try:
                    download.fetch(mirror, Path(folder))
                    _store(find_source(Path(folder), AS_IT_IS)[1], size, wanted)
                    return wanted
                except Refusal as failure:
                    failures.append(f"  {failure}\n")
    raise Refusal(f"Could not download {wanted.name}:\n{''.join(failures)}{download.ADVICE}")


def _store(read: Callable[[], Source], size: int, wanted: DataName | None = None) -> Contents:
    with tempfile.TemporaryDirectory(dir=_root()) as scratch:
        (staged := Path(scratch) / "staged").mkdir()
        contents = decode_source(read(), size, staged)
        if wanted and contents.digest != wanted.digest:
            raise Refusal(f"the images are not those of {wanted.name}")
        (staged / CONTENTS).write_text(_summary(contents))
        if not cached_folder(contents.digest, size).is_dir():
            patiently(staged.rename, cached_folder(contents.digest, size))
    return contents
