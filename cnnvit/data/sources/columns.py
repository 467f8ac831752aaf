"""Tells which column of a table is the label, the split or a group. Every cell is text."""

from collections.abc import Collection, Sequence

import pandas as pd

from cnnvit.data.sources.source import SPLIT_NAMES, Notes, split_of, words
from cnnvit.errors import Refusal, nearest
from cnnvit.study.schema import Reading

LABEL_WORDS = {"label", "labels", "class", "classes", "classname", "category", "target"}
FILLERS = {"name", "id", "idx", "index", "number", "image", "text"}
GROUP_WORDS = {
    *("id", "group", "patient", "subject", "person", "user", "sender", "author", "owner", "case"),
    *("photographer", "session", "video", "slide", "lesion", "specimen", "animal", "plant", "site"),
}
MANY = 20  # a column of text with more values than this, and repeats, looks like a group
SHOWN = 4


def named(asked: str, columns: Collection[str], role: str) -> str:
    """The column that the user means, in whichever case."""
    by_fold = {column.casefold(): column for column in columns}
    if found := asked if asked in columns else by_fold.get(asked.strip().casefold()):
        return found
    raise Refusal(f"{role}: there is no column {asked!r}. {nearest(asked, columns)}")


def ask(role: str, table: pd.DataFrame) -> Refusal:
    """Lists the columns that could play a role."""
    lines, width = [], max(map(len, table.columns))
    for column in table:
        values = table[column].value_counts().index
        some = ", ".join(value[:30] or "(empty)" for value in values[:SHOWN])
        some += ", ..." * (len(values) > SHOWN)
        lines.append(f"  {column:{width}}  {len(values):,} values: {some}\n")
    return Refusal(
        f"Several columns could be the {role}:\n{''.join(lines)}Name one with --{role} COLUMN. In "
        f"a study file that is '{role}: COLUMN', and in Python {role}='COLUMN'."
    )


def same_classes(table: pd.DataFrame, *columns: str) -> bool:
    """Whether these columns part the rows alike, as a class's number and its name do."""
    return len(table[list(columns)].drop_duplicates()) == table[list(columns)].nunique().min()


def is_label(column: str) -> bool:
    return bool(own := set(words(column)) - FILLERS) and own <= LABEL_WORDS


def _is_numeric(values: pd.Series) -> bool:
    return bool(pd.to_numeric(values[values != ""], errors="coerce").notna().all())


def take_split(table: pd.DataFrame, taken: Collection[str | None]) -> tuple[str, pd.Series] | None:
    """The column that gives the split, and its values under their usual names."""
    for column in (column for column in table if column not in taken):
        splits = table[column].str.lower().map(SPLIT_NAMES)
        ticks = table[column].str.lower().map({"true": 1, "1": 1, "false": 0, "0": 0})
        if words(column)[:1] == ["is"] and split_of(column) and ticks.notna().all():  # is_valid
            other = "test" if split_of(column) == "train" else "train"
            return column, ticks.map({1: split_of(column), 0: other})
        if splits.notna().all():
            return column, splits
        if column.lower() == "split" or (splits.notna().mean() > 0.8 and splits.nunique() > 1):
            raise Refusal(
                f"The column {column!r} has the split {table[column][splits.isna()].iloc[0]!r}. "
                "Write train, validation or test in every row, or take the column away."
            )
    return None


def choose_label(table: pd.DataFrame, rivals: Sequence[str] = ()) -> str:
    """Among columns that have no other role. `rivals` are in the running whatever their name."""
    counts = table.replace("", None).nunique()
    possible = [c for c in table if 2 <= counts[c] <= max(2, len(table) / 2)] or list(table)
    possible = [c for c in possible if not (rivals and GROUP_WORDS - {"id"} & set(words(c)))]
    plain = [*filter(is_label, table.columns)]
    if not (candidates := [*plain, *rivals] if plain else possible):
        raise Refusal("Its table has no column of labels. Add one beside the images' names.")
    if same_classes(table, *candidates):
        return min(candidates, key=lambda c: (c not in rivals, _is_numeric(table[c])))
    raise ask("label", table[list(dict.fromkeys([*candidates, *possible]))])


def take_owners(table: pd.DataFrame, label: pd.Series, reading: Reading, notes: Notes) -> pd.Series:
    """Each row's group, or no values where no column is named. `table` lacks the used columns."""
    if reading.group:
        column = named(reading.group, table.columns, "group")
        notes.told.append(f"The {table[column].nunique():,} groups are from the column {column!r}.")
        return table[column]
    for column, count in table.nunique().items():
        looks = GROUP_WORDS & set(words(column)) or (
            count > MANY and not _is_numeric(table[column])
        )
        pair = pd.DataFrame({"own": table[column], "label": label})
        if (
            looks
            and 3 <= count <= 0.95 * len(table)
            and len(pair.drop_duplicates()) > label.nunique()
        ):
            notes.doubts.append(
                f"The column {column!r} looks like a group: {len(table):,} images share its "
                f"{count:,} values. If images with one value are related, the scores are flattered "
                f"unless you add --group {column if column.isidentifier() else repr(column)}."
            )
    return pd.Series(dtype=str)
