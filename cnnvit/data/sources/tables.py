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
    # A list of classes, such as "0 cat", also names files such as 0.jpg.
    many = {key: own for key, own in read.items() if len(own) >= len(images) / 20}
    read = {
        key: own
        for key, own in read.items()
        if key in many or not (own.attrs["numbered"] and (many or by_folder))
    }
    if not read:
        return None
    whole = pd.concat([own.reset_index(drop=True) for own in read.values()], ignore_index=True)
    places = [(key, line, cell) for key, own in read.items() for line, cell in own.index]
    rows = _matched(places, whole, find)
    if by_folder and not reading.columns and rows["key"].nunique() < len(by_folder) / 2:
        return None
    _check_missing(rows, images)
    missing, rows = rows["told"][rows["key"].isna()], rows.dropna(subset="key")
    # Tables may hold different images, or different columns of the same ones.
    table = whole.loc[rows.index]
    table = table.fillna(table.groupby(rows["key"]).transform("first")).fillna("")
    if (found := _roles(table, rows, by_folder, reading, notes)) is None:
        return None
    first = next(iter(read.values()))
    if first.attrs["numbered"]:
        notes.told.append(f"The images are named by the column {first.index.names[1]!r}.")
    if first.attrs["encoding"] == "cp1252":
        notes.told.append("It is not UTF-8. If the labels look wrong, save it as CSV UTF-8.")
    notes.skipped[NO_FILE] += list(missing)
    notes.skipped[NO_ROW] += map("/".join, sorted(set(images) - set(found["key"])))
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
    if not (column := column or _choose_image(table, find)):
        return None
    table = table[table[column] != ""]
    table.attrs["numbered"] = bool(table[column].str.isdigit().all())
    return table.set_index(column, append=True)


def _choose_image(table: pd.DataFrame, find: Finder) -> str | None:
    """Row numbers and counts also name files such as 1.jpg, so a column's looks count too."""
    hits = pd.Series({column: find.hits(table[column]) for column in table})
    named = [c for c in table if table[c].str.lower().str.endswith(SUFFIXES).mean() > 0.5]
    if not hits.any():
        return None
    merits = {
        column: (
            column in named,
            names_images(column, IMAGE_WORDS),
            names_images(column),
            not table[column].str.isdigit().all(),
        )
        for column in map(str, hits.index[hits > hits.max() / 2])
    }
    first, *others = (column for column in merits if merits[column] == max(merits.values()))
    if named and table[first].str.isdigit().all():  # the names fit no file, and numbers fit any
        raise columns.ask("image", table[[*named, first]])
    if any(find(a)[1] != find(b)[1] for c in others for a, b in table[[first, c]][:20].to_numpy()):
        raise columns.ask("image", table[[first, *others]])
    return first


def _matched(places: list[tuple[Key, int, str]], whole: pd.DataFrame, find: Finder) -> pd.DataFrame:
    """For each row: its table, its place in words, and its image's key or None."""
    rows = []
    for place, (table, line, cell) in enumerate(places):
        depth, found = find(cell)
        if len(found) > 1:
            found = _nearest(found, table, cell, {*whole.iloc[place].dropna(), split_of(table[-1])})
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
    best = (key for key in found if merits[key] == max(merits.values()))
    # Folders whose names differ in case alone are copies of each other.
    return list({"/".join(key[:-1]).lower() + key[-1]: key for key in best}.values())


def _check_missing(rows: pd.DataFrame, images: list[Key]) -> None:
    """A table of test images that were not downloaded is no reason to stop."""
    shares = rows["key"].isna().groupby(rows["table"]).agg(["sum", "size"])
    missing, count = shares.loc[[shares["size"].idxmax()]].iloc[0]
    if missing > MOST_MISSING * count:
        raise Refusal(
            f"{missing:,} of the {count:,} rows of {shares['size'].idxmax()[-1]} name no image "
            f"there, as {rows['told'][rows['key'].isna()].iloc[0]}. The images are named like "
            f"{'/'.join(images[0])}. Put the table in a folder that holds them all, or mend their "
            "names in it."
        )


def _splits(rows: pd.DataFrame, by_folder: bool = False) -> pd.Series:
    """By the names of the tables, and then of the folders. Empty for a row that is in none of
    the splits, as a table of icons beside train.csv and test.csv is."""
    places = zip(rows["table"], rows["key"], strict=True)
    found = [split_of(*table[-1:] * (not by_folder), *key[-2::-1]) for table, key in places]
    splits = pd.Series(found, rows.index).replace("", None)
    splits = splits.fillna(splits.groupby(rows["key"]).transform("first"))
    if not (named := set(splits.dropna())) - {"train"} or (
        len(named) == 1 and splits.notna().all()
    ):
        return pd.Series(UNSPLIT, rows.index)
    return splits.fillna("" if "train" in named else "train")


def _roles(
    table: pd.DataFrame,
    rows: pd.DataFrame,
    by_folder: dict[Key, str],
    reading: Reading,
    notes: Notes,
) -> pd.DataFrame | None:
    rivals, folders = [], rows["key"].map(lambda key: by_folder.get(key, ""))
    if by_folder and FOLDER not in table:
        batches = folders.str.replace(r"\d+", "", regex=True).nunique() == 1  # part_1, part_2
        corrected = any((table[column] == folders).mean() > 0.5 for column in table)
        if reading.label == FOLDER or table.columns.empty or not (batches or corrected):
            table, rivals = table.assign(**{FOLDER: folders}), [FOLDER]
    label, group = (
        asked and columns.named(asked, table.columns, role)
        for role, asked in (("label", reading.label), ("group", reading.group))
    )
    split_column, splits = columns.take_split(table, (label, group)) or (None, _splits(rows))
    free = table.drop(columns=[c for c in (split_column, group) if c])
    names = ", ".join(list(dict.fromkeys(key[-1] for key in rows["table"]))[:3])
    if not label and (ticked := _ticked(free, names)) is not None:
        table, told = table.drop(columns=ticked.columns), f"the ticked columns of {names}"
        ticked = ticked.drop(columns=UNLABELLED, errors="ignore")
        labels = ticked.dot(ticked.columns + "\n").str.strip().str.split("\n")
    else:
        agreed = any(columns.same_classes(free, c, *rivals) for c in free if c not in rivals)
        label = label or (FOLDER if rivals and agreed else columns.choose_label(free, rivals))
        labels, told = table.pop(label), f"the column {label!r} of {names}"
        labels = labels.str.replace(r"^(-?\d+)\.0+$", r"\1", regex=True).replace("#N/A", "")
        labels = labels.mask((labels == "-1").groupby(rows["table"]).transform("all"), "")
    spare = table.drop(columns=[split_column, *rivals], errors="ignore")
    spare = spare if group else spare[~rows["key"].duplicated()]
    owners = columns.take_owners(spare, labels[spare.index].astype(str), reading, notes)
    plain = by_folder and (label in rivals or labels.astype(str).equals(folders.astype(str)))
    if plain and not group and splits.equals(_splits(rows, by_folder=True)):
        return None
    notes.told.insert(0, f"The labels are from {'the folders' if label in rivals else told}.")
    found = pd.DataFrame({"key": rows["key"], "split": splits, "label": labels})
    return (found.assign(owner=owners) if group else found)[splits != ""].explode("label")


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
    plain = (ticks == 1).mean() > 0.9 and not any(map(columns.is_label, table.columns))
    return ticked if own.shape[1] > 1 and (plain or names == ROBOFLOW) else None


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
