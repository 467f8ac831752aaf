"""Looks through a decoded data set for related photos, mirror images and problems."""

import os
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from cnnvit.data import families, links, mirror, problems
from cnnvit.data.cache import cached_folder
from cnnvit.data.dataset import open_dataset
from cnnvit.data.decoding import SPLITS, Contents, Index, read_index
from cnnvit.data.features import NoModel
from cnnvit.data.split import FEW
from cnnvit.metrics import Array, spread
from cnnvit.study.datasets import DataName
from cnnvit.study.fingerprint import digest
from cnnvit.study.recipe import Recipe

FOUND = {"families", "families_digest", "searched", "crowded", "mirror_changes_label"}
EXAMPLES, NAMES_AN_EXAMPLE = 5, 4
MOST_RELATED = 0.1  # of the test images. Any real set has a few look-alikes.
MIRROR_NOTE = "In a mirror, some classes look like others, so training mirrors no image."
SWITCHED_OFF = "Related photos were not looked for, since CNNVIT_FIND_RELATED is 0."
NOT_SEARCHED = (
    "Related photos were not looked for, so the scores may be flattered. Only copies and what the "
    "files' names state are kept together. {} Run this again once the model can be fetched."
)


class Survey(NamedTuple):
    name: DataName  # with all that decides the split, and a sentence for each problem
    problems: list[problems.Problem]
    families: list[list[str]]
    conflicts: list[list[str]]


def survey(
    data: DataName, contents: Contents, recipe: Recipe, known: Sequence[DataName] = ()
) -> Survey:
    """One of `known` that has the same pixels and was searched keeps its families."""
    folder = cached_folder(data.digest, recipe.image_size)
    index = read_index(folder)
    names = np.array([name for split in SPLITS for name in contents.names.get(split, [])], object)
    classes = np.array(contents.classes, object)[index.labels]
    copies = families.NO_LINKS
    if not data.is_published:
        copies = links.find(links.copies, folder, index.hashes, data.digest)
    earlier = [each for each in known if each.digest == data.digest and each.searched]
    if earlier:
        data = data.with_(**earlier[0].model_dump(include=FOUND))
    elif not data.is_published:
        data = _search(
            data, index, families.stated(names.tolist(), classes.tolist()), copies, recipe
        )

    dataset = open_dataset(data, recipe)
    related = families.members(families.unpack(data.families, len(names)))
    related.sort(key=len, reverse=True)
    # Look-alikes of two classes, such as a part with and without a defect, are no copies.
    copies = copies[index.labels[copies["one"]] == index.labels[copies["other"]]]
    leaks = _spanning(families.joined(index.hashes, links=copies), index.splits)
    conflicts = _spanning(families.joined(index.hashes), index.labels)
    crowded = [n for n in data.crowded if np.count_nonzero(index.labels == n) > FEW]
    found = {
        problems.LEAKS: _named(leaks, names),
        problems.CONFLICTS: _named(conflicts, _with_classes(names, classes)),
        problems.CROWDED: [[contents.classes[label]] for label in crowded],
    }
    if len(dataset.with_relative()) > max(len(leaks), MOST_RELATED * len(dataset["test"])):
        paths = dataset["test"][dataset.with_relative()].paths
        found[problems.RELATED] = [[path] for path in paths]
    listed = problems.list_problems(contents, dataset.counts, found)

    family_names = [sorted(names[rows]) for rows in related]
    examples = [family_names[place] for place in spread(len(related), EXAMPLES)]
    data = data.with_(
        leaks=found[problems.LEAKS],
        notes=[*data.notes, MIRROR_NOTE] if data.mirror_changes_label else data.notes,
        doubts=[*data.doubts, *map(str, listed)],
        family_count=len(related),
        family_examples=[family[:NAMES_AN_EXAMPLE] for family in examples],
    )
    return Survey(data, listed, family_names, _named(conflicts, names))


def _search(
    data: DataName, index: Index, stated: list[Array], copies: Array, recipe: Recipe
) -> DataName:
    """Adds the families, and whether a mirror changes the label."""
    folder = cached_folder(data.digest, recipe.image_size)
    if os.environ.get("CNNVIT_FIND_RELATED") == "0":
        data = data.with_(notes=[*data.notes, SWITCHED_OFF])
        return _with_families(data, index, stated, copies)
    try:
        alike = links.find(links.look_alikes, folder, index.hashes, data.digest)
        found = _with_families(data, index, stated, np.concatenate([copies, alike]))
        train = open_dataset(found, recipe)["train"]  # Its file is the first of the index.
        rows = train.rows
        changes = mirror.changes_label(
            folder, index.hashes[rows], train.labels, train.families[rows]
        )
    except NoModel as failure:
        data = data.with_(doubts=[*data.doubts, NOT_SEARCHED.format(failure)])
        return _with_families(data, index, stated, copies)
    return found.with_(searched=True, mirror_changes_label=changes)


def _with_families(data: DataName, index: Index, stated: list[Array], found: Array) -> DataName:
    groups = np.arange(len(index.labels)) if index.groups is None else index.groups
    numbers, crowded = families.gather(index.labels, index.hashes, groups, stated, found)
    packed = families.pack(numbers)
    families_digest = digest(numbers.tolist())[:16] if packed else None
    return data.with_(families=packed, families_digest=families_digest, crowded=crowded)


def _spanning(numbering: Array, kinds: Array) -> list[Array]:
    """The rows of each family that has images of more than one kind."""
    return [rows for rows in families.members(numbering) if len(set(kinds[rows])) > 1]


def _named(sets: list[Array], names: Array) -> list[list[str]]:
    return sorted(sorted(names[rows]) for rows in sets)


def _with_classes(names: Array, classes: Array) -> Array:
    """Adds each image's class to its name, unless a folder gives it."""
    pairs = zip(names, classes, strict=True)
    return np.array([n if own in n.split("/") else f"{n} ({own})" for n, own in pairs], object)
