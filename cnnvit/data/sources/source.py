"""A data set as its source has it, whatever the form."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import IO

import pandas as pd

from cnnvit.data import pixels
from cnnvit.data.sources import names
from cnnvit.errors import Refusal, counted, nearest
from cnnvit.metrics import Array
from cnnvit.study.schema import Reading

Opener = Callable[[], IO[bytes]]
Loaders = Iterable[Callable[[], Array]]  # for each image, a call that gives its pixels
UNSPLIT = "all"
FOLDER, SUBFOLDER = "folder", "subfolder"  # what `label` and `group` say in place of a column
NEVER_DEEP = (".jpg", ".jpeg", ".heic", ".webp")
# Why something is left out.
LITTER = "hidden or system files"
NOT_IMAGES = "not images"
EXCLUDED = "excluded images"
COMPANIONS = "masks or thumbnails"
NO_CLASS = "images without a class"
NO_ROW = "images without a row"
NO_FILE = "rows without a file"
NO_SPLIT = "Parquet files of no split"
SEVERAL = "images of several classes"


class ToScore(Reading):
    """How to read images for a model that is trained already. Any classes and splits will do."""

    classes: tuple[str, ...]  # the model's
    depth: int | None  # at which it reads deep grey images


@dataclass(frozen=True)
class Part:
    """One split."""

    labels: Array
    names: Sequence[str]
    loaders: Loaders  # to be iterated once
    groups: Sequence[str] = ()  # each image's group, such as its patient, if `group` was given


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
    superclasses: list[str] | None = None  # each class's coarse group
    notes: Notes = field(default_factory=Notes)
    depth: int | None = None  # of its deep grey images that declare none: see `pixels.depth_of`


def from_arrays(split: str, labels: Array, images: Array) -> Part:
    image_names = [f"{split} image {row}" for row in range(len(labels))]
    return Part(labels, image_names, (image.copy for image in images))


def load(opener: Opener, depth: int | None = None) -> Array:
    with opener() as file:
        return pixels.decode(file, depth=depth)


def assemble(
    rows: pd.DataFrame,
    openers: Callable[[pd.DataFrame], Iterable[Opener]],
    reading: Reading,
    notes: Notes,
    order: Sequence[str] = (),
    label_column: str = "",
) -> Source:
    """`rows` has each image's name, label, split and perhaps group, as text.

    Classes are numbered in the order of their names, unless the source has an `order`.
    `label_column` is what a user can give as `label` to confirm these classes.
    """
    excluded = _excluded(reading.exclude, list(order) or sorted(set(rows["label"]) - {""}))
    if not order:
        respelt = names.usual_spellings(rows["label"], keep=excluded)
        rows = rows.assign(label=rows["label"].replace(respelt))
        if respelt:
            changes = [f"{rare!r} as {usual!r}" for rare, usual in respelt.items()]
            notes.told.append(f"Other spellings of a label were joined: {', '.join(changes[:8])}.")
    if "group" in rows:
        spellings = rows["group"].map(names.spelling)
        rows = rows.assign(group=rows["group"].groupby(spellings).transform("first"))
    for reason, labels in ((NO_CLASS, [""]), (EXCLUDED, excluded)):
        left_out = rows["label"].isin(labels)
        notes.skipped[reason] += list(rows["name"][left_out])
        rows = rows[~left_out]

    classes = [name for name in order or sorted(set(rows["label"])) if name not in excluded]
    if len(classes) < (1 if isinstance(reading, ToScore) else 2):
        found = f"only {classes[0]!r}" if classes else "no image with a label"
        raise Refusal(f"A data set needs two classes, and this has {found}.")
    _question_classes(sorted(set(rows["label"])), label_column, reading, notes)
    if isinstance(reading, ToScore):
        splits = {UNSPLIT: rows}
        depth = reading.depth
    else:
        splits = _splits(rows)
        depth = _depth(rows["name"], openers(rows), notes)
    index = {name: label for label, name in enumerate(classes)}
    parts = {
        split: Part(
            labels=own["label"].map(index).to_numpy(int),
            names=list(own["name"]),
            loaders=(partial(load, opener, depth) for opener in openers(own)),
            groups=list(own.get("group", ())),
        )
        for split, own in splits.items()
    }
    return Source(parts, classes, None, notes, depth)


def _excluded(asked: Sequence[str], known: list[str]) -> list[str]:
    labels = []
    for text in asked:
        labels += [text] if text in known else [label.strip() for label in text.split(",")]
    for label in labels:
        if label not in known:
            raise Refusal(f"exclude: no image has the label {label!r}. {nearest(label, known)}")
    return labels


def _question_classes(classes: list[str], column: str, reading: Reading, notes: Notes) -> None:
    """Notes the labels that may be no class of their own."""
    unlabelled = [name for name in classes if names.means_unlabelled(name)]
    if unlabelled and column and not reading.label:
        flags = " ".join(f"--exclude {names.typed(name)}" for name in unlabelled)
        notes.stops.append(
            f"{unlabelled[0]!r} may stand for a missing label. To leave its images out, add "
            f"{flags}. If it really is a class, add --label {names.typed(column)}."
        )
    elif reading.label != FOLDER:
        notes.doubts.extend(names.doubts(classes))


def _splits(rows: pd.DataFrame) -> dict[str, pd.DataFrame]:
    """The rows of each split. Where there is no labelled test set, the validation set is one."""
    given = set(rows["split"])
    if not given & {"train", UNSPLIT}:
        raise Refusal("It has no labelled training images. Copy its train split there too.")
    if len(given) == 1:
        return {UNSPLIT: rows}
    if "test" in given:
        split = rows["split"].replace("evaluation", "validation")
    else:
        split = rows["split"].replace(
            "evaluation" if "evaluation" in given else "validation", "test"
        )
    if "group" in rows:
        sides = split.groupby(rows["group"].to_numpy()).nunique().drop("", errors="ignore")
        parted = sides.index[sides > 1]
        if len(parted):
            raise Refusal(
                f"Its own splits part {counted(len(parted), 'group')}, such as {parted[0]!r}, "
                "which would flatter the scores. Move each group into one split; or take away the "
                "split column or folders, and cnnvit splits by group."
            )
    found = {name: rows[split == name] for name in ("train", "validation", "test")}
    return {name: own for name, own in found.items() if len(own)}


def _depth(image_names: Iterable[str], openers: Iterable[Opener], notes: Notes) -> int | None:
    """One depth for all deep grey images that declare none: alone, a dark one looks shallow."""
    ranges = {}
    for name, opener in zip(image_names, openers, strict=True):
        if name.lower().endswith(NEVER_DEEP):
            continue
        with suppress(*pixels.UNREADABLE), opener() as file:  # decoding names the broken ones
            ranges[name] = pixels.undeclared_range(file)
    found = {name: own for name, own in ranges.items() if own}
    if not found:
        return None
    lowest, highest = zip(*found.values(), strict=True)
    tops = pd.Series({name: max(high, -low) for name, (low, high) in found.items()})
    are_floats = all(isinstance(value, float) for value in highest)
    if are_floats and tops.max() < 2:  # 0 to 1, which needs no depth
        return None
    depth = pixels.depth_of(min(lowest), max(highest), likely=(2, 4) if are_floats else ())
    sign = "signed " if depth < 0 else ""
    notes.told.append(f"Grey images that declare no depth are read as {sign}{abs(depth)}-bit.")
    if tops.quantile(0.9, "lower") < tops.max() / 16:
        notes.doubts.append(
            f"{tops.idxmax()} has values up to {tops.max():g}, so most of the other grey images "
            "are read as nearly black. If it has another scale or a faulty pixel, remove it."
        )
    return depth
