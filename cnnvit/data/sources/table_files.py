"""A text file as people save it -> a table of text, and the image that each cell may name."""

import io
import re
from collections import defaultdict
from collections.abc import Collection
from itertools import takewhile

import charset_normalizer
import pandas as pd

from cnnvit.data.pixels import SUFFIXES
from cnnvit.data.sources.files import Key, composed, stem
from cnnvit.data.sources.source import words
from cnnvit.errors import Refusal

SEPARATORS = ("\t", ";", ",", "|", r"\s+")
ENCODINGS = ["utf_8", "utf_16", "cp1252"]  # those that spreadsheets save
IMAGE_WORDS = {"image", "img", "photo", "picture", "file", "filename", "fname", "path", "filepath"}
UPLOADED = re.compile(r"^[0-9a-f]{8}-(?=.*\.)")  # what Label Studio puts before a file's name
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
        parts = [part for part in re.split(r"[\\/]", _folded(cell)) if part.strip(".")]
        for start in range(len(parts)):
            for end in (parts[-1], _number(parts[-1]), UPLOADED.sub("", parts[-1])):
                if found := self.by_end.get((*parts[start:-1], end)):
                    return len(parts) - start, found
            if parts[start:-1] and parts[start] in self.folders and len(parts) - start == 2:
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
    return f"#{found[1]}" if (found := re.fullmatch(r"0*(\d+)(?:[.,]0+)?", text)) else text


def read_cells(content: bytes, name: str, find: Finder) -> pd.DataFrame | None:
    """The table under its header, or with numbered columns; None if no column names an image.

    The separator is the one that makes most cells name an image. The index is the line's number.
    """
    match = charset_normalizer.from_bytes(content, cp_isolation=ENCODINGS, threshold=1).best()
    lines = [line.strip(" ") for line in composed(str(match or "")).splitlines()]
    comments = len(list(takewhile(lambda line: line.startswith("#"), lines)))
    text = "\n".join([""] * comments + lines[comments:] if comments > 1 else lines)  # or a header
    grids = {
        sep: _grid(text, sep) for sep in SEPARATORS if sep == "," or re.search(_pattern(sep), text)
    }
    hits = {sep: {c: find.hits(grid[c]) for c in grid} for sep, grid in grids.items()}
    best = max(grids, key=lambda sep: max(hits[sep].values(), default=0))
    if not any(hits[best].values()):
        return None
    grid, most = grids[best], max(hits[best].values())
    column = next(c for c in grid if hits[best][c] == most)
    first = next(line for line, cell in grid[column].items() if find(cell)[1])
    grid = grid[(grid.index >= first) | ((grid != "").sum(axis=1) > 1)]  # without titles
    headers = [line for line in grid.index[grid.index < first] if _is_header(grid, line, column)]
    if headers:
        names, grid = grid.loc[headers[-1]], grid[grid.index > headers[-1]]
    else:
        names = pd.Series([str(c + 1) for c in grid])
    grid = grid[(grid != grid.iloc[0].where(names == "", names)).any(axis=1) | (not headers)]
    width = 1 + (names[names != ""].index[-1] if headers else _usual_width(grid) - 1)
    if best == r"\s+" and width > 1:  # a label may have spaces of its own
        grid[width - 1] = grid.loc[:, width - 1 :].agg(" ".join, axis=1).str.strip()
    elif len(long := grid.index[(grid.loc[:, width:] != "").any(axis=1)]):
        raise Refusal(
            f"{name}, line {long[0]}, has more cells than the table has columns. Put quotes around "
            f"a value that holds a {best!r}."
        )
    grid = grid.iloc[:, :width].loc[:, (names[:width] != "") | (grid.iloc[:, :width] != "").any()]
    # A first column without a name is the row numbers that pandas or R wrote.
    numbers = not names[0] and grid.shape[1] > 2 and 0 in grid and grid[0].str.isdigit().all()
    grid = grid.drop(columns=[0] * bool(numbers)).rename(columns=lambda c: names[c] or str(c + 1))
    if (twice := grid.columns.duplicated()).any():
        raise Refusal(f"{name} has two columns named {grid.columns[twice][0]!r}. Rename one.")
    grid.attrs["encoding"] = match and match.encoding
    return grid


def _pattern(separator: str) -> str:
    return separator.replace("|", r"\|")


def _grid(text: str, separator: str) -> pd.DataFrame:
    """Stripped cells, without the empty rows. It is empty if the quotes do not suit `separator`."""
    pattern = re.compile(_pattern(separator))
    width = 1 + max(len(pattern.findall(line)) for line in text.split("\n"))
    options = {"dtype": str, "na_filter": False, "skip_blank_lines": False}
    try:
        grid = pd.read_csv(
            io.StringIO(text), sep=separator, names=range(width), skipinitialspace=True, **options
        )
    except (pd.errors.ParserError, pd.errors.EmptyDataError):
        return pd.DataFrame()
    grid = grid.fillna("").apply(lambda cells: cells.str.strip()).set_axis(grid.index + 1)
    return grid[(grid != "").any(axis=1)]


def _usual_width(grid: pd.DataFrame) -> int:
    return int((grid != "").iloc[:, ::-1].cummax(axis=1).sum(axis=1).mode().min())


def _is_header(grid: pd.DataFrame, line: int, column: int) -> bool:
    """Or else it is a row whose image is missing."""
    cell = grid.at[line, column]
    if cell.lower().endswith(SUFFIXES) or re.search(r"\d", cell):
        return False
    recurs = (grid[grid.index > line] == grid.loc[line]).any() & (grid.loc[line] != "")
    return names_images(cell) or not recurs.any()


def names_images(column: str, known: Collection[str] = IMAGE_WORDS | {"id", "name"}) -> bool:
    return any(word in known for word in words(column))
