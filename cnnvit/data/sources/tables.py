"""Reads labels from the tables that lie beside the images."""

import re
from contextlib import suppress

import pandas as pd

from cnnvit.data.pixels import SUFFIXES
from cnnvit.data.sources import columns
from cnnvit.data.sources.cells import IMAGE_WORDS, Finder, names_images, read_cells
from cnnvit.data.sources.files import Files, Key, stem
from cnnvit.data.sources.source import NO_FILE, NO_ROW, SEVERAL, UNSPLIT, Notes, split_of
from cnnvit.errors import Refusal
from cnnvit.study.schema import Reading

TABLES = (".csv", ".tsv", ".txt", ".jsonl")
ROBOFLOW, UNLABELLED = "_classes.csv", "Unlabeled"
FOLDER = "folder"  # what `label` calls the class folders
MOST_MISSING = 0.5


def find_tables(others: list[Key], images: list[Key]) -> list[Key]:
    """Not one photo's own notes or boxes, and not a competition's form, whose labels are false."""
    stems = {stem(key[-1]) for key in images}
    return [
        key
        for key in others
        if key[-1].lower().endswith(TABLES)
        and not (stem(key[-1]) in stems or re.search("(?i)submission|readme|licen[cs]e", key[-1]))
    ]


def read_tables(
    tables: list[Key],
    images: list[Key],
    files: Files,
    by_folder: dict[Key, str],
    reading: Reading,
    notes: Notes,
) -> pd.DataFrame | None:
    """Each labelled image's key, split, label and owner; None if the tables have nothing to add.

    `by_folder` has the images' class folders, if those may be what labels them.
    """
    find = Finder(images)
    read = {key: own for key in tables if (own := _read(key, files, find, reading)) is not None}
    if len(read) > 1:  # a list of classes or of test images has no part in it
        numbered = [key for key, own in read.items() if own.attrs["numbered"]]
        widest = max((own for own in read.values()), key=lambda own: own.count().size)
        read = {
            key: own
            for key, own in read.items()
            if not (key in numbered and len(own) < len(images) / 20)
            and (own.shape[1] == widest.shape[1] or _may_label(own, reading))
        }
    if not read:
        return None
    whole = pd.concat(read, join="outer" if ROBOFLOW in next(iter(read)) else "inner").fillna("0")
    whole.index = pd.MultiIndex.from_tuples(
        [(key, *place) for key, own in read.items() for place in own.index]
    )
    rows = _matched(whole, find)
    keys = rows.pop("key").dropna()
    if by_folder and not reading.columns and keys.nunique() < len(by_folder) / 2:
        return None
    _check_missing(rows, keys, images, list(read))
    table = whole.reset_index(drop=True).loc[keys.index]
    found = _roles(table, keys, rows["table"][keys.index], by_folder, reading, notes)
    if found is None:
        return None
    notes.skipped[NO_FILE] += list(rows["told"].drop(keys.index))
    notes.skipped[NO_ROW] += map("/".join, sorted(set(images) - set(keys)))
    return _once_each(found, rows["table"], notes)


def _read(key: Key, files: Files, find: Finder, reading: Reading) -> pd.DataFrame | None:
    """A table's other columns, indexed by the line and by the cell that names the image."""
    with files[key]() as file:
        content = file.read()
    if key[-1].lower().endswith(".jsonl"):
        with suppress(ValueError), files[key]() as file:
            lines = pd.read_json(file, lines=True, dtype=False)
            content = lines.convert_dtypes().to_csv(index=False).encode()
    if (table := read_cells(content, "/".join(key), find)) is None:
        return None
    column = columns.named(reading.image, table.columns, "image") if reading.image else None
    column = column or _choose_image(table, find)
    table = table[table[column] != ""]
    table.attrs["numbered"] = bool(table[column].str.isdigit().all())
    return table.set_index(column, append=True)


def _choose_image(table: pd.DataFrame, find: Finder) -> str:
    """Row numbers and counts also name files such as 1.jpg, so a column's looks count too."""
    hits = pd.Series({column: find.hits(table[column]) for column in table})
    merits = {
        column: (
            table[column].str.lower().str.endswith(SUFFIXES).mean() > 0.5,
            names_images(column, IMAGE_WORDS),
            names_images(column),
            not table[column].str.isdigit().all(),
        )
        for column in map(str, hits.index[hits > hits.max() / 2])
    }
    first, *others = (column for column in merits if merits[column] == max(merits.values()))
    if any(find(a)[1] != find(b)[1] for c in others for a, b in table[[first, c]][:20].to_numpy()):
        raise columns.ask("image", table[[first, *others]])
    return first


def _may_label(table: pd.DataFrame, reading: Reading) -> bool:
    return any(map(columns.is_label, table.columns)) or reading.label in table


def _matched(whole: pd.DataFrame, find: Finder) -> pd.DataFrame:
    """For each row: its table, its place in words, and its image's key or None."""
    rows = []
    for place, (table, line, cell) in enumerate(whole.index):
        depth, found = find(cell)
        if len(found) > 1:
            found = _nearest(found, table, cell, {*whole.iloc[place], split_of(table[-1])})
        told = f"{'/'.join(table)}, line {line}: {cell}"
        if len(found) > 1:
            raise Refusal(
                f"{told} could be {'/'.join(found[0])} or {'/'.join(found[1])}. Write each image's "
                "folder and extension in the table."
            )
        rows.append((table, told, found[0] if found else None, depth))
    frame = pd.DataFrame(rows, columns=["table", "told", "key", "depth"])
    # A row whose folder is missing must not take the image that another names more fully.
    deepest = frame.groupby("key")["depth"].transform("max")
    return frame.assign(key=frame["key"].where(frame["depth"] == deepest))


def _nearest(found: list[Key], table: Key, cell: str, hints: set[str]) -> list[Key]:
    """Of namesakes, those beside the table, in a folder that the row names, and spelt the same."""
    hints = hints | set(map(split_of, hints))
    merits = {
        key: (
            key[: len(table) - 1] == table[:-1],
            sum(part in hints or (split_of(part) or None) in hints for part in key[:-1]),
            cell.endswith((key[-1], stem(key[-1]))),
        )
        for key in found
    }
    return [key for key in found if merits[key] == max(merits.values())]


def _check_missing(rows: pd.DataFrame, keys: pd.Series, images: list[Key], read: list[Key]) -> None:
    if len(missing := rows["told"].drop(keys.index)) > MOST_MISSING * len(rows):
        raise Refusal(
            f"{len(missing):,} of the {len(rows):,} rows of {read[0][-1]} name no image there, as "
            f"{missing.iloc[0]}. The images are named like {'/'.join(images[0])}. Put the table in "
            "a folder that holds them all, or name the column of their names with --image."
        )


def _roles(
    table: pd.DataFrame,
    keys: pd.Series,
    tables: pd.Series,
    by_folder: dict[Key, str],
    reading: Reading,
    notes: Notes,
) -> pd.DataFrame | None:
    rivals = []
    if by_folder and FOLDER not in table:
        folders = keys.map(lambda key: by_folder.get(key, ""))
        # Folders such as part_1 and part_2, or train_images and test_images, are no classes.
        batches = folders.str.replace(r"\d+", "", regex=True).nunique() == 1
        batches |= all(map(split_of, folders.unique()))
        corrected = any((table[column] == folders).mean() > 0.5 for column in table)
        if reading.label == FOLDER or not (batches or corrected):
            table, rivals = table.assign(**{FOLDER: folders}), [FOLDER]
    label, group = (
        asked and columns.named(asked, table.columns, role)
        for role, asked in (("label", reading.label), ("group", reading.group))
    )
    split_column, splits = columns.take_split(table, (label, group)) or (None, None)
    free = table.drop(columns=[c for c in (split_column, group) if c])
    names = " and ".join(list(dict.fromkeys(key[-1] for key in tables))[:3])
    if not label and _is_one_hot(free.drop(columns=rivals), names):
        ticked = free.drop(columns=[*rivals, UNLABELLED], errors="ignore").astype(float) == 1
        labels = ticked.dot(ticked.columns + "\n").str.strip().str.split("\n")
        table, told = table.drop(columns=free.columns), f"the ticked columns of {names}"
    else:
        agreed = any(columns.same_classes(free, c, *rivals) for c in free if c not in rivals)
        label = label or (FOLDER if rivals and agreed else columns.choose_label(free, rivals))
        labels, told = table.pop(label), f"the column {label!r} of {names}"
    spare = table.drop(columns=[split_column, *rivals], errors="ignore")
    owners = columns.take_owners(spare, labels.astype(str), reading, notes)
    plain = by_folder and labels.equals(keys.map(by_folder.get).astype(labels.dtype))
    if (plain or label in rivals) and not (split_column or group):
        return None
    notes.told.insert(0, f"The labels are from {'the folders' if label in rivals else told}.")
    if splits is None:
        places = zip(tables, keys, strict=True)
        splits = pd.Series([split_of(t[-1], *key[-2::-1]) for t, key in places], keys.index)
    if not splits.all() or splits.nunique() == 1:
        splits = UNSPLIT
    found = pd.DataFrame({"key": keys, "split": splits, "label": labels})
    return (found.assign(owner=owners) if group else found).explode("label")


def _is_one_hot(table: pd.DataFrame, names: str) -> bool:
    if table.shape[1] < 2 or not table.isin(["0", "1", "0.0", "1.0"]).all(axis=None):
        return False
    ticks = table.astype(float).sum(axis=1)
    if names == ROBOFLOW and (ticks > 1).mean() > MOST_MISSING:
        raise Refusal(
            f"Most rows of {names} have several labels, and cnnvit gives an image one. To learn "
            "whether an image has one of them, name that column with --label."
        )
    return names == ROBOFLOW or (ticks == 1).mean() > 0.9


def _once_each(found: pd.DataFrame, tables: pd.Series, notes: Notes) -> pd.DataFrame:
    """A repeated row counts once. An image with two labels is left out, not guessed."""
    found = found.drop_duplicates()
    twice = found[found["key"].duplicated(keep=False)]
    for _, own in twice.groupby("key"):
        name, places = "/".join(own["key"].iloc[0]), sorted(set(tables[own.index]))
        if places[1:]:
            raise Refusal(
                f"{'/'.join(places[0])} and {'/'.join(places[1])} disagree about {name}. Give the "
                "right table in place of the folder, or move the other away."
            )
        if own["label"].nunique() == 1:
            raise Refusal(f"{name} is listed in two splits or groups. Keep one of its rows.")
        notes.skipped[SEVERAL].append(f"{name}: {', '.join(own['label'])}")
    return found[~found["key"].duplicated(keep=False)]
