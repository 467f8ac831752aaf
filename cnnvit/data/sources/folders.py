"""Reads labels, splits and groups from the names of folders."""

import re
from itertools import takewhile

import pandas as pd

from cnnvit.data.pixels import SUFFIXES
from cnnvit.data.sources.columns import same_classes
from cnnvit.data.sources.files import Files, Key, as_text
from cnnvit.data.sources.names import (
    SPLIT_NAMES,
    composed,
    is_series,
    means_unlabelled,
    spelling,
    split_of,
    stem,
    words,
)
from cnnvit.data.sources.source import FOLDER, SUBFOLDER, UNSPLIT, Notes, Opener, ToScore
from cnnvit.errors import Refusal
from cnnvit.study.schema import Reading

TINY_LABELS = ("val", "val_annotations.txt")
TO_PREDICT = re.compile(r"(?i)pred(ict|s?(\b|_))|unlabel|infer")
SUBJECT_WORDS = {"patient", "subject", "participant", "person", "case", "donor", "specimen"}
SUBJECT_WORDS |= {"video", "clip", "slide", "session", "visit", "camera", "cam", "site", "user"}
CLASS_WORDS = {"class", "label", "category", "type", "grade", "stage", "level"}
BATCH_WORDS = {"batch", "chunk", "shard", "upload", "images", "folder"}
OTHER_SPREADSHEETS = (".xls", ".ods", ".numbers")
NOT, PERHAPS, SURELY = range(3)


def root_of(images: list[Key]) -> Key:
    """The folders that only wrap the data, as when a folder is zipped."""
    root: Key = ()
    while True:
        inner = {key[: len(root) + 1] for key in images if len(key) > len(root) + 1}
        if len(inner) != 1:
            return root
        root = inner.pop()


def read_folders(images: list[Key], files: Files, reading: Reading) -> pd.DataFrame:
    """Each image's key, split and label, and the folders below its class's.

    Outside any class folder, the split and the label are empty.
    """
    root = root_of(images)
    if isinstance(reading, ToScore):  # whose images may all be of one class
        root = tuple(takewhile(lambda name: name not in reading.classes, root))
    folders = {key: key[len(root) : -1] for key in images if len(key) > len(root) + 1}
    places = _places(folders, are_classes=reading.label == FOLDER)
    if (*root, *TINY_LABELS) in files:
        with files[*root, *TINY_LABELS]() as file:
            places = _tiny_imagenet(places, as_text(file.read())[0])
    rows = []
    for key in images:
        split, label, *below = map(composed, places.get(key, ("", "")))
        rows.append((key, split, label, tuple(below)))
    return pd.DataFrame(rows, columns=["key", "split", "label", "below"])


def _places(folders: dict[Key, Key], are_classes: bool) -> dict[Key, Key]:
    """Each labelled image's split, followed by its class folder and those below."""
    tops = sorted({path[0] for path in folders.values()})
    nested = {path[0] for path in folders.values() if len(path) > 1}
    if any(split_of(top) == "train" for top in nested):  # as in seg_train, seg_test and seg_pred
        unlabelled = {top for top in tops if TO_PREDICT.search(top) or means_unlabelled(top)}
        splits = {top: split_of(top) for top in tops if top not in unlabelled}
    else:
        splits = {top: SPLIT_NAMES.get(top.lower(), "") for top in tops}
    others = [top for top, split in splits.items() if not split]
    as_classes = {key: (UNSPLIT, *path) for key, path in folders.items()}

    # "train" may well be a class, beside "car" and "bus". As a split it has folders of its own.
    if not any(splits.get(top) for top in nested):
        return as_classes if are_classes or not all(map(split_of, tops)) else {}
    if others and (are_classes or (nested == set(tops) and len(others) > len(tops) / 2)):
        return as_classes
    if others:
        raise Refusal(
            f"{others[0]!r} lies beside train, val or test folders, so it is neither a split nor a "
            "class. Move it away, or into a split. If they are all classes, add --label folder."
        )
    places = {}
    for key, (top, *inner) in folders.items():
        if len(inner) > 1 and inner[0] == top:  # unpacking a split's own zip doubles its folder
            inner = inner[1:]
        if inner and top in splits:
            places[key] = (splits[top], *inner)
    return places


def _tiny_imagenet(places: dict[Key, Key], annotations: str) -> dict[Key, Key]:
    """Its val/ is flat, with a list of labels, and its test/ has no labels."""
    rows = [line.split() for line in annotations.splitlines()]
    labels = {row[0]: row[1] for row in rows if len(row) > 1}
    found = {key: place for key, place in places.items() if place[0] == "train"}
    for key, place in places.items():
        if place[0] == "validation":
            if key[-1] not in labels:
                raise Refusal(f"{TINY_LABELS[1]} gives no class for {key[-1]}.")
            found[key] = ("validation", labels[key[-1]])
    return found


def choose_classes(rows: pd.DataFrame, reading: Reading, notes: Notes) -> pd.DataFrame:
    """The rows of `read_folders`, labelled by the inner folders if those are the classes.

    Names cannot prove whether a layout is patient/class/ or class/patient/. So where the outer
    folders share their inner ones, and those do not look like subjects, the user is asked.
    """
    if reading.label == FOLDER:
        return rows
    inner, is_shared = _inner_folders(rows)
    outer_names, inner_names = set(rows["label"]) - {""}, set(inner) - {""}
    outer_looks = _like_subjects(outer_names, len(inner_names))
    inner_looks = _like_subjects(inner_names, len(outer_names))
    by_group = reading.group == FOLDER
    if reading.label == SUBFOLDER or (is_shared and by_group and outer_looks > inner_looks):
        notes.told.append("The labels are from the inner folders.")
        return rows.assign(label=inner)
    if not is_shared or inner_looks == SURELY > outer_looks:
        return rows
    if by_group and len(inner_names) > len(outer_names):
        return rows

    finding = (
        f"Each class, such as {min(outer_names)!r}, holds the same folders, such as "
        f"{min(inner_names)!r}."
    )
    advice = (
        "If those are the real classes, and the outer folders are patients or the like, add "
        "--label subfolder --group folder. If the outer folders are versions of the same photos, "
        "give the path of just one. If they really are the classes, add --label folder."
    )
    if all(name.lower() in SPLIT_NAMES for name in inner_names):
        notes.doubts.append(f"{finding} To keep those splits, put the classes inside them.")
    elif inner_looks > outer_looks:
        notes.doubts.append(f"{finding} {advice}")
    else:
        notes.stops.append(f"{finding} {advice}")
    return rows


def _inner_folders(rows: pd.DataFrame) -> tuple[pd.Series, bool]:
    """Each image's folder below the outer one, and whether the outer folders share those names."""
    first = rows["below"].map(lambda below: below[0] if below else "")
    last = rows["below"].map(lambda below: below[-1] if below else "")
    shared = []
    for inner in (first, last):
        spelt = inner[inner != ""].map(spelling)
        holders = rows["label"].groupby(spelt).nunique()
        recurs = spelt.isin(holders.index[holders > 1])
        if len(holders) > 1 and recurs.sum() > (rows["label"] != "").sum() / 2:
            shared.append(inner)
    if not shared:
        return first, False
    return min(shared, key=lambda inner: _like_subjects(set(inner) - {""}, 0)), True


def _like_subjects(names: set[str], rivals: int) -> int:
    """Subjects are numbered, and either called so or more in number than the other level."""
    if all(SUBJECT_WORDS & set(words(name)) for name in names):
        return SURELY
    is_numbered = is_series(names) and not CLASS_WORDS & set(words(min(names)))
    return PERHAPS if is_numbered and len(names) >= rivals else NOT


def question_batches(rows: pd.DataFrame, unread: list[Key], files: Files, notes: Notes) -> None:
    """Stops at class folders that look like batches. `unread` are files that may hold labels."""
    classes = set(rows["label"]) - {""}
    said = set(words(min(classes)))
    is_numbered = is_series(classes) and not (said & CLASS_WORDS or min(classes).isdigit())
    suspects = [key for key in unread if key[-1].lower().endswith(OTHER_SPREADSHEETS)]
    if is_numbered:
        suspects += [key for key in unread if _may_name_images(files[key], rows["key"])]
    if suspects:
        remedy = (
            f"No labels could be read from {'/'.join(suspects[0])}. If it holds "
            "them, save it as CSV or .xlsx, with a column of the images' file names."
        )
    elif is_numbered and said & BATCH_WORDS:
        remedy = "If they are only batches, add a table of the images' names and labels."
    else:
        return
    notes.stops.append(
        f"The classes would be the folders, such as {min(classes)!r}. {remedy} If the folders "
        "really are the classes, add --label folder."
    )


def _may_name_images(opener: Opener, images: pd.Series) -> bool:
    """Unlike a list of what the classes' codes mean. A binary file may hold anything."""
    with opener() as file:
        start = file.read(2**20).lower()
    stems = [stem(key[-1]).lower() for key in images[:100]]
    signs = ["\0", *SUFFIXES, *(name for name in stems if not name.isdigit())]
    return any(sign.encode() in start for sign in signs)


def other_folders(keys: pd.Series, labels: pd.Series) -> list[Key]:
    """The folders of each image without its class's, since a class may be named like a split."""
    levels = pd.DataFrame([key[:-1] for key in keys], index=keys.index).fillna("")
    classes = labels.astype(str)
    # A table may number the classes that the folders name.
    of_classes = [level for level in levels if same_classes(levels[level], classes)]
    found = []
    for key, label in zip(keys, classes, strict=True):
        named_so = [
            level for level, name in enumerate(key[:-1]) if spelling(name) == spelling(label)
        ]
        dropped = of_classes or named_so[-1:]
        found.append(tuple(name for level, name in enumerate(key[:-1]) if level not in dropped))
    return found


def group_folders(rows: pd.DataFrame, notes: Notes) -> list[str]:
    """Each image's group: its first folder, other than its split's and its class's, that varies."""
    root = root_of(list(rows["key"]))
    inside = rows["key"].map(lambda key: key[len(root) :])
    paths = [
        [name for name in folders if name.lower() not in SPLIT_NAMES and split_of(name) != split]
        for folders, split in zip(other_folders(inside, rows["label"]), rows["split"], strict=True)
    ]
    wrappers = len(root_of([(*path, "file") for path in paths]))
    groups = [composed(path[wrappers]) if len(path) > wrappers else "" for path in paths]
    count = len(set(map(spelling, groups)) - {""})
    if count < 2:
        raise Refusal(
            "group: there are no folders to take as groups. Put each subject's photos in a folder "
            "below their class, as in cat/felix/1.jpg, or leave out --group folder."
        )
    notes.told.append(f"The {count:,} groups are from the folders.")
    return groups
