"""Tells which column of a table is the label, the split or a group. Every cell is text."""

from collections.abc import Collection, Sequence

import pandas as pd

from cnnvit.data.sources.names import SPLIT_NAMES, spelling, split_of, typed, words
from cnnvit.data.sources.source import Notes
from cnnvit.errors import Refusal, nearest

LABEL_WORDS = {"label", "labels", "class", "classes", "classname", "category", "target"}
FILLERS = {"name", "id", "idx", "index", "number", "image", "text"}
GROUP_WORDS = {
    *("group", "patient", "subject", "person", "user", "sender", "author", "owner", "case"),
    *("photographer", "session", "video", "slide", "lesion", "specimen", "animal", "plant", "site"),
}
TICKS = {"true": True, "1": True, "false": False, "0": False}
MANY = 20  # a column of text with more values than this, and repeats, looks like a group
SHOWN = 4


def named(asked: str, columns: Collection[str], role: str) -> str:
    """The column that the user means, in whichever spelling."""
    for column in sorted(columns, key=lambda column: column != asked):
        if spelling(column) == spelling(asked):
            return column
    raise Refusal(f"{role}: there is no column {asked!r}. {nearest(asked, columns)}")


def ask(role: str, table: pd.DataFrame) -> Refusal:
    """Lists the columns that could play a role."""
    lines = []
    width = max(map(len, table.columns))
    for column in table:
        values = table[column].value_counts().index
        some = [value[:30] or "(empty)" for value in values[:SHOWN]]
        if len(values) > SHOWN:
            some.append("...")
        lines.append(f"  {column:{width}}  {len(values):,} values: {', '.join(some)}\n")
    return Refusal(
        f"Several columns could be the {role}:\n{''.join(lines)}Name one with --{role} COLUMN. In "
        f"a study file that is '{role}: COLUMN', and in Python {role}='COLUMN'."
    )


def same_classes(*columns: pd.Series) -> bool:
    """Whether these columns part the rows alike, as a class's number and its name do."""
    return len(set(zip(*columns, strict=True))) == min(column.nunique() for column in columns)


def is_label(column: str) -> bool:
    said = set(words(column)) - FILLERS
    return bool(said) and said <= LABEL_WORDS


def _is_numeric(values: pd.Series) -> bool:
    return bool(pd.to_numeric(values[values != ""], errors="coerce").notna().all())


def take_split(table: pd.DataFrame, taken: Collection[str | None]) -> tuple[str, pd.Series] | None:
    """The column that gives the split, and its values under their usual names."""
    for column in table:
        if column in taken or is_label(column):
            continue
        values = table[column].map(spelling)
        own_split = split_of(column)
        if words(column)[:1] == ["is"] and own_split and values.isin(TICKS).all():  # is_valid
            other_split = "test" if own_split == "train" else "train"
            return column, values.map(TICKS).map({True: own_split, False: other_split})
        splits = values.map(SPLIT_NAMES)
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
    possible = [name for name in table if 2 <= counts[name] <= max(2, len(table) / 2)]
    possible = possible or list(table)
    if rivals:
        possible = [name for name in possible if not GROUP_WORDS & set(words(name))]
    plain = [name for name in table if is_label(name)]
    candidates = [*plain, *rivals] if plain else possible
    if not candidates:
        raise Refusal("Its table has no column of labels. Add one beside the images' names.")
    if same_classes(*(table[name] for name in candidates)):
        return min(candidates, key=lambda name: (name not in rivals, _is_numeric(table[name])))
    raise ask("label", table[list(dict.fromkeys([*candidates, *possible]))])


def take_group(table: pd.DataFrame, column: str, notes: Notes) -> pd.Series:
    count = len(set(table[column].map(spelling)) - {""})
    notes.told.append(f"The {count:,} groups are from the column {column!r}.")
    return table[column]


def question_groups(table: pd.DataFrame, labels: pd.Series, notes: Notes) -> None:
    """Notes each column that looks like a group. `table` lacks the columns that are used."""
    for column in table:
        values = table[column]
        count = values.nunique()
        is_called_so = (GROUP_WORDS | {"id"}) & set(words(column))
        looks_so = count > MANY and not _is_numeric(values)
        repeats = 3 <= count <= 0.95 * len(table)
        parts_classes = len(set(zip(values, labels, strict=True))) > labels.nunique()
        if (is_called_so or looks_so) and repeats and parts_classes:
            notes.doubts.append(
                f"The column {column!r} looks like a group: {len(table):,} images share its "
                f"{count:,} values. If images with one value are related, the scores are flattered "
                f"unless you add --group {typed(column)}."
            )
