"""Finds the image that a table's cell names, and the column that names the images."""

import re
from collections import defaultdict
from urllib.parse import unquote

import pandas as pd

from cnnvit.data.pixels import SUFFIXES
from cnnvit.data.sources import columns
from cnnvit.data.sources.files import Key
from cnnvit.data.sources.names import composed, split_of, stem, words

IMAGE_WORDS = {"image", "img", "photo", "picture", "file", "filename", "fname", "path", "filepath"}
NAME_WORDS = IMAGE_WORDS | {"id", "name"}
UPLOADED = re.compile(r"^[0-9a-f]{8}-(?=.*\.)")  # what Label Studio puts before a file's name
QUERY = re.compile(r"\?d=|\?.*")  # before Label Studio's local path, or after any other address
TRIED_ROWS = 300


class Finder:
    """Finds an image by the end of its path, with or without its extension or leading zeros."""

    def __init__(self, images: list[Key]) -> None:
        self.by_end: dict[Key, list[Key]] = defaultdict(list)
        self.folders = {_folded(part) for key in images for part in key[:-1]}
        for key in images:
            *folders, name = map(_folded, key)
            for end in {name, stem(name), _number(stem(name))}:
                for start in range(len(key)):
                    self.by_end[*folders[start:], end].append(key)

    def __call__(self, cell: str) -> tuple[int, list[Key]]:
        """How many parts of the path agree, and the images for which they do."""
        as_path = self._by_path(cell)
        address = unquote(QUERY.sub("/", cell))
        if address == cell:
            return as_path
        return max(as_path, self._by_path(address), key=lambda found: found[0])

    def _by_path(self, path: str) -> tuple[int, list[Key]]:
        parts = [part for part in re.split(r"[\\/]", _folded(path)) if part.strip(".")]
        for start in range(len(parts)):
            *folders, name = parts[start:]
            for end in (name, _number(name), UPLOADED.sub("", name)):
                if (*folders, end) in self.by_end:
                    return len(folders) + 1, self.by_end[*folders, end]
            if len(folders) == 1 and folders[0] in self.folders:
                break  # its folder is here, so a namesake in another is not meant
        return 0, []

    def hits(self, column: pd.Series) -> int:
        """How many different images some of its cells name."""
        some = column.iloc[:: 1 + len(column) // TRIED_ROWS]
        return sum(bool(self(cell)[1]) for cell in set(some))


def _folded(text: str) -> str:
    return composed(text).casefold().strip()


def _number(text: str) -> str:
    """A spreadsheet writes 007 as 7, and a script may write it as 7.0."""
    return re.sub(r"^0*(\d+)(?:[.,]0+)?$", r"#\1", text)


def choose_image(table: pd.DataFrame, find: Finder) -> str | None:
    """Row numbers and counts also name files such as 1.jpg, so a column's looks count too."""
    hits = {name: find.hits(table[name]) for name in table}
    if not any(hits.values()):
        return None
    with_suffix = [
        name for name in table if table[name].str.lower().str.endswith(SUFFIXES).mean() > 0.5
    ]
    merits = {
        name: (
            name in with_suffix,
            bool(IMAGE_WORDS & set(words(name))),
            bool(NAME_WORDS & set(words(name))),
            not table[name].str.isdigit().all(),
        )
        for name in table
        if hits[name] > max(hits.values()) / 2
    }
    first, *others = (name for name in merits if merits[name] == max(merits.values()))
    if with_suffix and table[first].str.isdigit().all():  # names fit no file, and numbers fit any
        raise columns.ask("image", table[[*with_suffix, first]])
    for other in others:
        if any(find(a)[1] != find(b)[1] for a, b in table[[first, other]][:20].to_numpy()):
            raise columns.ask("image", table[[first, *others]])
    return first


def nearest_images(namesakes: list[Key], table: Key, cell: str, row: set[str]) -> list[Key]:
    """Those beside the table, in a folder that the row names, and spelt the same as the cell."""
    hints = {*row, *map(split_of, row), split_of(table[-1])} - {""}
    merits = {
        key: (
            key[: len(table) - 1] == table[:-1],
            sum(folder in hints or split_of(folder) in hints for folder in key[:-1]),
            cell.endswith((key[-1], stem(key[-1]))),
        )
        for key in namesakes
    }
    most = max(merits.values())
    best = [key for key in namesakes if merits[key] == most]
    # Folders whose names differ in case alone are copies of each other.
    return list({"/".join(key[:-1]).lower() + key[-1]: key for key in best}.values())
