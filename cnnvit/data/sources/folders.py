"""Reads labels and splits from the names of folders."""

import re
from collections import defaultdict

import pandas as pd

from cnnvit.data.sources.files import Files, Key, composed
from cnnvit.data.sources.source import SPLIT_NAMES, UNSPLIT, split_of
from cnnvit.errors import Refusal

TINY_LABELS = ("val", "val_annotations.txt")
UNLABELLED = re.compile("(?i)pred|unlabel|infer")


def root_of(images: list[Key]) -> Key:
    """The folders that only wrap the data, as when a folder is zipped."""
    root: Key = ()
    while len(inner := {key[: len(root) + 1] for key in images if len(key) > len(root) + 1}) == 1:
        root = inner.pop()
    return root


def read_folders(images: list[Key], files: Files) -> pd.DataFrame:
    """Each image's key, split and label. Outside any class folder, those two are empty."""
    found = _labelled(images, root_of(images), files)
    rows = [(key, *map(composed, found.get(key, ("", "")))) for key in images]
    return pd.DataFrame(rows, columns=["key", "split", "label"])


def doubts(rows: pd.DataFrame) -> list[str]:
    """Whether the classes lie one folder deeper, as under color/ and grayscale/."""
    inner = defaultdict(set)
    for key, label in zip(rows["key"], rows["label"], strict=True):
        if label and composed(key[-2]) != label:
            inner[label].add(key[-2])
    first, *others = list(inner.values()) or [set()]
    if len(first) > 1 and others and all(own == first for own in others):
        return [
            f"Each class, such as {min(inner)!r}, holds the same folders, such as {min(first)!r}. "
            "If those are the real classes, give the path of just one outer folder."
        ]
    return []


def _labelled(images: list[Key], root: Key, files: Files) -> dict[Key, tuple[str, str]]:
    inside = {key: key[len(root) :] for key in images if len(key) > len(root) + 1}
    tops = {top: SPLIT_NAMES.get(top.lower()) for top in sorted({p[0] for p in inside.values()})}
    deep = {path[0] for path in inside.values() if len(path) > 2}
    if any(split_of(top) == "train" for top in deep):  # as in seg_train, seg_test and seg_pred
        tops = {top: split_of(top) for top in tops if not UNLABELLED.search(top)}
        # Unpacking a split's own zip doubles its folder.
        inside = {k: p[p[0] == p[1] and len(p) > 3 :] for k, p in inside.items() if p[0] in tops}
    # "train" may well be a class, beside "car" and "bus". As a split it has folders of its own.
    if not any(tops[path[0]] and len(path) > 2 for path in inside.values()):
        if all(map(split_of, tops)):
            return {}
        return {key: (UNSPLIT, path[0]) for key, path in inside.items()}
    if others := [top for top, split in tops.items() if not split]:
        raise Refusal(
            f"{others[0]!r} lies beside train, val or test folders, so it is neither a split nor a "
            "class. Move it away, or into a split."
        )
    labelled = {k: (str(tops[p[0]]), p[1]) for k, p in inside.items() if len(p) > 2}
    if opener := files.get((*root, *TINY_LABELS)):  # Tiny ImageNet: val/ is flat, test/ unlabelled
        with opener() as file:
            rows = [line.split() for line in file.read().decode("utf-8-sig").splitlines()]
        names = {row[0]: row[1] for row in rows if len(row) > 1}
        validation = [key for key, (split, _) in labelled.items() if split == "validation"]
        if unlisted := [key[-1] for key in validation if key[-1] not in names]:
            raise Refusal(f"{TINY_LABELS[1]} gives no class for {unlisted[0]}.")
        train = {key: place for key, place in labelled.items() if place[0] == "train"}
        return train | {key: ("validation", names[key[-1]]) for key in validation}
    return labelled
