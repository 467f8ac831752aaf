"""A text file or a workbook, as people save it -> tables of text under their headers."""

import io
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import takewhile

import pandas as pd

from cnnvit.data.pixels import SUFFIXES
from cnnvit.data.sources.files import Files, Key, as_text
from cnnvit.data.sources.matching import NAME_WORDS, Finder
from cnnvit.data.sources.names import composed, words
from cnnvit.data.sources.source import Notes
from cnnvit.errors import Refusal

WORKBOOKS = (".xlsx", ".xlsm")
SPACES = r"\s+"
SEPARATORS = {"\t": "\t", ";": ";", ",": ",", "|": r"\|", SPACES: SPACES}  # each with its pattern

# What cnnvit's own tables put before a cell that a spreadsheet would take for a formula or a date.
AS_TEXT = re.compile(r"^'(?=[=+\-@\t\r']|\d+([-/:]\d+)+$)")


def read_file(
    key: Key, files: Files, find: Finder, notes: Notes
) -> Iterator[tuple[Key, pd.DataFrame]]:
    """The file's table, or each sheet's, if it names images. Its index is the line's number."""
    with files[key]() as file:
        content = file.read()
    if key[-1].lower().endswith(WORKBOOKS):
        sheets = _sheets(content, key)
        for title, grid in sheets.items():
            own_key = (*key[:-1], f"{key[-1]} [{title}]") if len(sheets) > 1 else key
            if _most_hits(grid, find):
                yield own_key, _under_header(grid, "/".join(own_key), find, None)
        return
    text, is_unicode = as_text(content)
    if key[-1].lower().endswith(".jsonl"):
        with suppress(ValueError):
            lines = pd.read_json(io.StringIO(text), lines=True, dtype=False)
            text = lines.convert_dtypes().to_csv(index=False)
    grids = _grids(text)
    separator = max(grids, key=lambda separator: _most_hits(grids[separator], find))
    if _most_hits(grids[separator], find):
        if not is_unicode:
            notes.told.append(
                f"{key[-1]} is not UTF-8. If the labels look wrong, save it as CSV UTF-8."
            )
        yield key, _under_header(grids[separator], "/".join(key), find, separator)


def _most_hits(grid: pd.DataFrame, find: Finder) -> int:
    return max((find.hits(grid[column]) for column in grid), default=0)


def _sheets(content: bytes, key: Key) -> dict[str, pd.DataFrame]:
    try:
        sheets = pd.read_excel(
            io.BytesIO(content), None, header=None, dtype=str, na_filter=False, engine="openpyxl"
        )
    except Exception as error:  # those of zipfile, the XML parser and openpyxl have no common base
        raise Refusal(
            f"{'/'.join(key)} cannot be read as an Excel workbook ({error}). Save it again without "
            "a password, or as CSV, or move it away."
        ) from None
    return {title: _tidied(sheet) for title, sheet in sheets.items() if not sheet.empty}


def _grids(text: str) -> dict[str, pd.DataFrame]:
    """The cells as each separator parts them. A grid is empty if the quotes do not suit it."""
    lines = [line.strip(" ") for line in text.splitlines()]
    comments = len(list(takewhile(lambda line: line.startswith("#"), lines)))
    if comments > 1:  # a single one may be a header
        lines[:comments] = [""] * comments
    grids = {}
    for separator, pattern in SEPARATORS.items():
        width = 1 + max((len(re.findall(pattern, line)) for line in lines), default=0)
        if width == 1 and separator != ",":
            continue
        try:
            grid = pd.read_csv(
                io.StringIO("\n".join(lines)),
                sep=separator,
                names=range(width),
                dtype=str,
                na_filter=False,
                skip_blank_lines=False,
                skipinitialspace=True,
            )
            grids[separator] = _tidied(grid)
        except (pd.errors.ParserError, pd.errors.EmptyDataError):
            grids[separator] = pd.DataFrame()
    return grids


def _tidied(grid: pd.DataFrame) -> pd.DataFrame:
    """Stripped cells, by their line's number, without the empty rows."""
    grid = grid.fillna("").map(lambda cell: AS_TEXT.sub("", composed(cell)).strip())
    grid = grid.reset_index(drop=True)
    grid.index += 1
    return grid[(grid != "").any(axis=1)]


def _under_header(
    grid: pd.DataFrame, name: str, find: Finder, separator: str | None
) -> pd.DataFrame:
    """The table under its header, or with its columns numbered from 1 if it has none."""
    column = max(grid, key=lambda column: find.hits(grid[column]))
    first = next(line for line, cell in grid[column].items() if find(cell)[1])
    is_title = (grid.index < first) & ((grid != "").sum(axis=1) == 1)
    grid = grid[~is_title]
    headers = [line for line in grid.index[grid.index < first] if _is_header(grid, line, column)]
    if headers:
        # A title may lie above it, and a row of units below.
        header_line = max(headers, key=lambda line: (grid.at[line, column] != "", line))
        header = grid.loc[header_line]
        is_repeat = (grid == header).loc[:, header != ""].all(axis=1)
        grid = grid[(grid.index > header_line) & ~is_repeat]
        width = 1 + header.index[header != ""][-1]
    else:
        header = pd.Series([str(place + 1) for place in grid])
        widths = (grid != "").iloc[:, ::-1].cummax(axis=1).sum(axis=1)
        width = int(widths.mode().min())

    too_long = grid.index[(grid.loc[:, width:] != "").any(axis=1)]
    if separator == SPACES and width > 1:  # a label may have spaces of its own
        grid[width - 1] = grid.loc[:, width - 1 :].agg(" ".join, axis=1).str.strip()
    elif separator and len(too_long):  # in a workbook, such a cell is only a remark
        raise Refusal(
            f"{name}, line {too_long[0]}, has more cells than the table has columns. Put quotes "
            f"around a value that holds a {separator!r}."
        )
    kept = [place for place in range(width) if header[place] or (grid[place] != "").any()]
    # A first column without a name is the row numbers that pandas or R wrote.
    if not header[0] and len(kept) > 2 and grid[0].str.isdigit().all():
        kept.remove(0)
    table = grid[kept].rename(columns=lambda place: header[place] or str(place + 1))
    twice = table.columns[table.columns.duplicated()]
    if len(twice):
        raise Refusal(f"{name} has two columns named {twice[0]!r}. Rename one.")
    return table


def _is_header(grid: pd.DataFrame, line: int, column: int) -> bool:
    """Or else it is a row whose image is missing."""
    cell = grid.at[line, column]
    if cell.lower().endswith(SUFFIXES) or re.search(r"\d", cell):
        return False
    recurs = (grid[grid.index > line] == grid.loc[line]).any() & (grid.loc[line] != "")
    return bool(NAME_WORDS & set(words(cell))) or not recurs.any()
