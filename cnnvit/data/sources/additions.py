"""Adds photos to a data set by the table of `cnnvit predict --csv`, once it has been checked."""

from dataclasses import dataclass

import pandas as pd

from cnnvit.data.sources.files import Files, Key
from cnnvit.data.sources.matching import Finder, nearest_images
from cnnvit.data.sources.names import spelling
from cnnvit.data.sources.source import NO_FILE, NO_ROW, UNSPLIT, Notes
from cnnvit.data.sources.table_files import read_file
from cnnvit.errors import Refusal, counted
from cnnvit.study.schema import Reading


@dataclass(frozen=True)
class Additions:
    tables: list[Key]
    rows: pd.DataFrame  # key, label and group
    missing: list[str]  # the rows without a file

    @property
    def folders(self) -> set[Key]:
        """Those that hold the added photos, and so are no classes."""
        return {key[:-1] for key in self.rows["key"]}


def find_additions(
    tables: list[Key], images: list[Key], files: Files, reading: Reading
) -> Additions | None:
    """From each table that has predict's columns, and names photos outside the class folders."""
    if not tables:
        return None
    find = Finder(images)
    used, rows, missing = [], [], []
    for file in tables:
        for _, table in read_file(file, files, find, Notes()):
            if not ({"path", "label"} <= set(table) and {"confidence", "status"} & set(table)):
                continue
            classes = set(table["label"].map(spelling))
            own, lacking = [], []
            for line, row in table.to_dict("index").items():
                place = f"{'/'.join(file)}, line {line}: {row['path']}"
                found = find(row["path"])[1]
                found = found and nearest_images(found, file, row["path"], set())
                if len(found) > 1:
                    raise Refusal(f"{place} could be several images. Write its folder there too.")
                if not found:
                    lacking.append(place)
                elif not classes & set(map(spelling, found[0][:-1])):
                    label = row.get(reading.label, row["label"])
                    own.append((found[0], label, row.get(reading.group, "")))
            if own:
                used.append(file)
                rows += own
                missing += lacking
    frame = pd.DataFrame(rows, columns=["key", "label", "group"]).drop_duplicates()
    twice = frame["key"][frame["key"].duplicated()]
    if len(twice):
        raise Refusal(f"{'/'.join(twice.iloc[0])} has two rows that disagree. Keep one.")
    return Additions(used, frame, missing) if used else None


def add(rows: pd.DataFrame, additions: Additions, images: list[Key], notes: Notes) -> pd.DataFrame:
    """An image that has a label keeps it, so a table that nobody has checked replaces none."""
    labelled = rows[rows["label"] != ""]
    added = additions.rows[~additions.rows["key"].isin(set(labelled["key"]))]
    added = added.assign(split="train" if "train" in set(rows["split"]) else UNSPLIT)
    if "group" not in rows:
        added = added.drop(columns="group")
    joined = pd.concat([rows[~rows["key"].isin(set(added["key"]))], added], ignore_index=True)

    names = ", ".join("/".join(key) for key in additions.tables)
    notes.told.append(f"The labels of {counted(len(added), 'more image')} are from {names}.")
    if len(added) < len(additions.rows):
        notes.told.append("Its other images have a label already, and keep it.")
    notes.skipped[NO_FILE] += additions.missing
    notes.skipped[NO_ROW] = ["/".join(key) for key in sorted(set(images) - set(joined["key"]))]
    return joined
