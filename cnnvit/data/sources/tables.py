"""Reads labels from the tables that lie beside the images."""

import re
from dataclasses import dataclass

import pandas as pd

from cnnvit.data.sources import columns
from cnnvit.data.sources.files import Files, Key
from cnnvit.data.sources.folders import other_folders
from cnnvit.data.sources.matching import Finder, choose_image, nearest_images
from cnnvit.data.sources.names import is_series, spelling, split_of, stem
from cnnvit.data.sources.source import FOLDER, NO_FILE, NO_ROW, SEVERAL, SUBFOLDER, UNSPLIT, Notes
from cnnvit.data.sources.table_files import WORKBOOKS, read_file
from cnnvit.errors import Refusal
from cnnvit.study.schema import Reading

TABLES = (".csv", ".tsv", ".txt", ".jsonl", *WORKBOOKS)
NO_LABELS = re.compile(r"(?i)submission|readme|licen[cs]e|^~\$")  # ~$ is Excel's lock file
ROBOFLOW, UNLABELLED = "_classes.csv", "Unlabeled"
MOST_MISSING = 0.5


@dataclass(frozen=True)
class Labels:
    rows: (
        pd.DataFrame | None
    )  # key, split, label and perhaps group; None if the folders say as much
    column: str  # that the labels are from, or FOLDER; empty for ticked columns


def find_tables(
    others: list[Key], images: list[Key], suffixes: tuple[str, ...] = TABLES
) -> list[Key]:
    """Not one photo's own notes or boxes, and not a competition's form, whose labels are false."""
    stems = {stem(key[-1]) for key in images}
    tables = [key for key in others if key[-1].lower().endswith(suffixes)]
    return [key for key in tables if not (stem(key[-1]) in stems or NO_LABELS.search(key[-1]))]


def read_tables(
    keys: list[Key],
    images: list[Key],
    files: Files,
    by_folder: dict[Key, str],
    reading: Reading,
    notes: Notes,
) -> Labels | None:
    """None if the tables are not about these images.

    `by_folder` has the images' class folders, if those may be what labels them.
    """
    find = Finder(images)
    tables = {}
    for file in keys:
        for key, table in read_file(file, files, find, notes):
            image = columns.named(reading.image, table, "image") if reading.image else None
            image = image or choose_image(table, find)
            if image:
                tables[key] = table[table[image] != ""].set_index(image, append=True)
    # A short list of classes, such as "0 cat", also names files such as 0.jpg.
    long = [key for key, table in tables.items() if len(table) >= len(images) / 20]
    if long or by_folder:
        tables = {key: own for key, own in tables.items() if key in long or not _is_numbered(own)}
    if not tables:
        return None

    cells = pd.concat(tables.values(), ignore_index=True)
    rows = _matched(tables, find)
    names_column = set(reading.columns.values()) - {FOLDER, SUBFOLDER}
    if by_folder and not names_column and rows["key"].nunique() < len(by_folder) / 2:
        return None
    _check_missing(rows, images)
    missing = rows["place"][rows["key"].isna()]
    rows = rows.dropna(subset="key")
    # Tables may hold different images, or different columns of the same ones.
    cells = cells.loc[rows.index]
    cells = cells.fillna(cells.groupby(rows["key"]).transform("first")).fillna("")
    found = _labels(cells, rows, by_folder, reading, notes)
    if found.rows is None:
        return found
    first = next(iter(tables.values()))
    if _is_numbered(first):
        notes.told.append(f"The images are named by the column {first.index.names[1]!r}.")
    notes.skipped[NO_FILE] += list(missing)
    notes.skipped[NO_ROW] += map("/".join, sorted(set(images) - set(found.rows["key"])))
    return Labels(_once_each(found.rows, rows["table"], notes), found.column)


def _is_numbered(table: pd.DataFrame) -> bool:
    return all(cell.isdigit() for _, cell in table.index)


def _matched(tables: dict[Key, pd.DataFrame], find: Finder) -> pd.DataFrame:
    """For each row: its table, its place in words, and its image's key or None."""
    rows = []
    for key, table in tables.items():
        for (line, cell), others in zip(table.index, table.to_numpy(), strict=True):
            agreeing, found = find(cell)
            if len(found) > 1:
                found = nearest_images(found, key, cell, set(others))
            place = f"{'/'.join(key)}, line {line}: {cell}"
            if len(found) > 1:
                raise Refusal(
                    f"{place} could be {'/'.join(found[0])} or {'/'.join(found[1])}. Write each "
                    "image's folder and extension in the table."
                )
            rows.append((key, place, found[0] if found else None, agreeing))
    frame = pd.DataFrame(rows, columns=["table", "place", "key", "agreeing"])
    # A row whose folder is missing must not take the image that another names more fully.
    most = frame.groupby("key")["agreeing"].transform("max")
    return frame.assign(key=frame["key"].where(frame["agreeing"] == most))


def _check_missing(rows: pd.DataFrame, images: list[Key]) -> None:
    """Of the longest table: one of test images that were not downloaded is no reason to stop."""
    table, own = max(rows.groupby("table"), key=lambda each: len(each[1]))
    missing = own["place"][own["key"].isna()]
    if len(missing) > MOST_MISSING * len(own):
        raise Refusal(
            f"{len(missing):,} of the {len(own):,} rows of {table[-1]} name no image there, as "
            f"{missing.iloc[0]}. The images are named like {'/'.join(images[0])}. Put the table in "
            "a folder that holds them all, or mend their names in it."
        )


def _labels(
    cells: pd.DataFrame,
    rows: pd.DataFrame,
    by_folder: dict[Key, str],
    reading: Reading,
    notes: Notes,
) -> Labels:
    """Gives each column of `cells` its role. Class folders compete as one more column."""
    folders = rows["key"].map(lambda key: by_folder.get(key, ""))
    asked = reading.label
    if asked == SUBFOLDER and asked not in cells:
        asked = FOLDER
    group = None
    if reading.group and (reading.group != FOLDER or FOLDER in cells):
        group = columns.named(reading.group, cells, "group")
    rivals = []
    if by_folder and FOLDER not in cells:
        corrected = any((cells[column] == folders).mean() > 0.5 for column in cells)
        if asked == FOLDER or cells.columns.empty or not (is_series(set(folders)) or corrected):
            cells = cells.assign(**{FOLDER: folders})
            rivals = [FOLDER]
    label = columns.named(asked, cells, "label") if asked else None
    split_column, splits = columns.take_split(cells, (label, group)) or (None, None)
    free = cells.drop(columns=[name for name in (split_column, group) if name])

    names = ", ".join(list(dict.fromkeys(key[-1] for key in rows["table"]))[:3])
    ticked = None if label else _ticked(free, names)
    if ticked is not None:
        used, origin = list(ticked), f"the ticked columns of {names}"
        ticked = ticked.drop(columns=UNLABELLED, errors="ignore")
        labels = pd.Series(
            [list(ticked.columns[row]) or [""] for row in ticked.to_numpy()], rows.index
        )
    else:
        label = label or _label_column(free, rivals)
        used = [label]
        origin = "the folders" if label in rivals else f"the column {label!r} of {names}"
        labels = cells[label].str.replace(r"^(-?\d+)\.0+$", r"\1", regex=True).replace("#N/A", "")
        is_placeholder = (labels == "-1").groupby(rows["table"]).transform("all")
        labels = labels.mask(is_placeholder, "")
    column = label or ""

    folder_splits, table_splits = _splits(rows, labels)
    splits = table_splits if splits is None else splits
    found = pd.DataFrame({"key": rows["key"], "split": splits, "label": labels})
    if group:
        found["group"] = columns.take_group(cells, group, notes)
    elif not reading.group:
        spare = free.drop(columns=[*used, *rivals], errors="ignore")[~rows["key"].duplicated()]
        columns.question_groups(spare, labels[spare.index].astype(str), notes)
    as_folders = label in rivals or labels.astype(str).equals(folders.astype(str))
    if by_folder and as_folders and not group and splits.equals(folder_splits):
        return Labels(None, column)
    notes.told.insert(0, f"The labels are from {origin}.")
    return Labels(found[splits != ""].explode("label"), column)


def _label_column(free: pd.DataFrame, rivals: list[str]) -> str:
    others = [free[name] for name in free if name not in rivals]
    if rivals and any(columns.same_classes(other, free[FOLDER]) for other in others):
        return FOLDER
    return columns.choose_label(free, rivals)


def _ticked(table: pd.DataFrame, names: str) -> pd.DataFrame | None:
    """If there is a column of 0 and 1 for each class, those columns as booleans."""
    own = table.loc[:, table.isin(["", "0", "1", "0.0", "1.0"]).all()]
    ticked = own.isin(["1", "1.0"])
    ticks = ticked[(own != "").any(axis=1)].sum(axis=1)
    if names == ROBOFLOW and (ticks > 1).mean() > MOST_MISSING:
        raise Refusal(
            f"Most rows of {names} have several labels, and cnnvit gives an image one. To learn "
            "whether an image has one of them, name that column with --label."
        )
    is_plain = (ticks == 1).mean() > 0.9 and not any(map(columns.is_label, table.columns))
    return ticked if own.shape[1] > 1 and (is_plain or names == ROBOFLOW) else None


def _splits(rows: pd.DataFrame, labels: pd.Series) -> tuple[pd.Series, pd.Series]:
    """Each row's split by its folders' names; and by its table's name, failing that by those."""
    by_folder = [split_of(*reversed(folders)) for folders in other_folders(rows["key"], labels)]
    by_table = [
        "" if spelling(stem(table[-1])) == spelling(str(label)) else split_of(table[-1])
        for table, label in zip(rows["table"], labels, strict=True)
    ]
    either = [first or second for first, second in zip(by_table, by_folder, strict=True)]
    return _completed(by_folder, rows["key"]), _completed(either, rows["key"])


def _completed(found: list[str], keys: pd.Series) -> pd.Series:
    """Empty for a row that is in none of the splits, as a table of icons beside train.csv and
    test.csv is."""
    splits = pd.Series(found, keys.index).replace("", None)
    splits = splits.fillna(splits.groupby(keys).transform("first"))
    named = set(splits.dropna())
    if named <= {"train"} or (len(named) == 1 and splits.notna().all()):
        return pd.Series(UNSPLIT, keys.index)
    return splits.fillna("" if "train" in named else "train")


def _once_each(found: pd.DataFrame, tables: pd.Series, notes: Notes) -> pd.DataFrame:
    """A repeated row counts once. An image with two labels is left out, not guessed."""
    found = found.drop_duplicates()
    is_twice = found["key"].duplicated(keep=False)
    for key, own in found[is_twice].groupby("key"):
        name = "/".join(key)
        places = sorted(set(tables[own.index]))
        if len(places) > 1:
            raise Refusal(
                f"{'/'.join(places[0])} and {'/'.join(places[1])} disagree about {name}. Give the "
                "right table in place of the folder, or move the other away."
            )
        if own["label"].nunique() == 1:
            raise Refusal(f"{name} is listed in two splits or groups. Keep one of its rows.")
        notes.skipped[SEVERAL].append(f"{name}: {', '.join(own['label'])}")
    return found[~is_twice]
