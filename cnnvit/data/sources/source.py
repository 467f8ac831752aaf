"""A data set as its source has it, whatever the form."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

import pandas as pd

from cnnvit.errors import Refusal, counted, nearest
from cnnvit.metrics import Array
from cnnvit.study.schema import Reading

Loaders = Iterable[Callable[[], Array]]  # for each image, a call that gives its pixels
UNSPLIT = "all"
SPLIT_NAMES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation"), "validation"),
    **dict.fromkeys(("test", "testing"), "test"),
}
BLANKS = {"na", "n/a", "nan", "null", "?", "-"}
# Why something is left out.
LITTER, NOT_IMAGES, EXCLUDED = "hidden or system files", "not images", "excluded images"
COMPANIONS, NO_CLASS = "masks or thumbnails", "images without a class"
NO_ROW, NO_FILE, SEVERAL = (
    "images without a row",
    "rows without a file",
    "images of several classes",
)


@dataclass(frozen=True)
class Part:
    """One split."""

    labels: Array
    names: Sequence[str]
    loaders: Loaders
    owners: Sequence[str] = ()  # each image's group, such as its patient, if a column was named


@dataclass(frozen=True)
class Notes:
    """What a reader has to say about its reading."""

    skipped: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))  # by reason
    told: list[str] = field(default_factory=list)  # what it took for what
    doubts: list[str] = field(default_factory=list)  # each with its remedy
    stops: list[str] = field(default_factory=list)  # doubts that no study may train in spite of


@dataclass(frozen=True)
class Source:
    parts: dict[str, Part]  # train, test and perhaps validation; or UNSPLIT alone
    classes: list[str]
    groups: list[str] | None = None  # each class's coarse group
    notes: Notes = field(default_factory=Notes)
    depth: int | None = None  # the bits of its deep grey images, where their files declare none


def from_arrays(split: str, labels: Array, images: Array) -> Part:
    names = [f"{split} image {row}" for row in range(len(labels))]
    return Part(labels, names, (image.copy for image in images))


def words(name: str) -> list[str]:
    """As in train_labels, trainLabels or "Train labels"."""
    return re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())


def split_of(*names: str) -> str:
    """The split that the first of these file or folder names speaks of; empty if none does."""
    for name in names:
        name = re.sub(r"(?i)train[ _-]?val(id)?(?![a-z])", "train", name)  # both, beside a test set
        name = re.sub(r"(?i)(train|val|valid|test)(set|data)", r"\1", name)
        if len(found := {SPLIT_NAMES[word] for word in words(name) if word in SPLIT_NAMES}) == 1:
            return found.pop()
    return ""


def assemble(
    rows: pd.DataFrame,
    load: Callable[[pd.DataFrame], Loaders],
    reading: Reading,
    notes: Notes,
    order: Sequence[str] = (),
) -> Source:
    """`rows` has each image's name, label, split and perhaps owner, as text.

    Classes are numbered in the order of their names, unless the source has an `order`.
    """
    known = list(order) or sorted(set(rows["label"]) - {""})
    excluded = _excluded(reading.exclude, known)
    for reason, labels in ((NO_CLASS, [""]), (EXCLUDED, excluded)):
        out = rows["label"].isin(labels)
        notes.skipped[reason] += list(rows["name"][out])
        rows = rows[~out]
    if len(classes := [name for name in known if name not in excluded]) < 2:
        found = f"only {classes[0]!r}" if classes else "no image with a label"
        raise Refusal(f"A data set needs two classes, and this has {found}.")
    notes.doubts.extend(_doubts(classes))
    index = {name: label for label, name in enumerate(classes)}
    parts = {
        str(split): Part(
            own["label"].map(index).to_numpy(int),
            list(own["name"]),
            load(own),
            list(own.get("owner", ())),
        )
        for split, own in rows.groupby("split")
    }
    return Source(_settle(parts), classes, None, notes)


def _doubts(classes: list[str]) -> list[str]:
    """Of labels that may be no class of their own. Each kind is told once."""
    folded, known = pd.Index([name.casefold() for name in classes]), set(classes)
    alike = [
        n for n, twice in zip(classes, folded.duplicated(False), strict=True) if twice and n[1:]
    ]
    blank = [name for name in classes if name.casefold() in BLANKS]
    mixed = [n for n in classes if len(own := {*re.split(r"[ ,;|+]+", n)}) > 1 and own <= known]
    told = {
        "differ only in case. If they are one class, spell them alike.": alike,
        "may stand for a missing label. If so, leave it out with --exclude.": blank,
        "may be several labels in one. If so, leave them out with --exclude.": mixed,
    }
    return [f"{', '.join(map(repr, names[:4]))} {text}" for text, names in told.items() if names]


def _excluded(asked: Sequence[str], known: list[str]) -> list[str]:
    names = [n.strip() for text in asked for n in ([text] if text in known else text.split(","))]
    for name in (name for name in names if name not in known):
        raise Refusal(f"exclude: no image has the label {name!r}. {nearest(name, known)}")
    return names


def _settle(parts: dict[str, Part]) -> dict[str, Part]:
    """Where there is no labelled test set, the validation set serves as one."""
    if "train" not in parts and UNSPLIT not in parts:
        raise Refusal("It has no labelled training images. Copy its train split there too.")
    if len(parts) == 1:
        return {UNSPLIT: next(iter(parts.values()))}
    owners = pd.Series([owner for part in parts.values() for owner in set(part.owners) - {""}])
    if shared := sorted(set(owners[owners.duplicated()])):
        raise Refusal(
            f"Its own splits part {counted(len(shared), 'group')}, such as {shared[0]!r}, which "
            "would flatter the scores. Move each group into one split; or take away the split "
            "column or folders, and cnnvit splits by group."
        )
    if "test" not in parts:
        return {"train": parts["train"], "test": parts["validation"]}
    return {split: parts[split] for split in ("train", "validation", "test") if split in parts}
