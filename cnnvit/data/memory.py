"""Reads arrays, tensors and torch Datasets into the cache, in the form that files get there."""

import os
import tempfile
from collections.abc import Callable, Iterable, Mapping, Sequence, Sized
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
import pandas as pd
from tqdm import tqdm

from cnnvit.data import cache, decoding
from cnnvit.data.arrays import find_scale, to_numpy, to_pixels, values_of
from cnnvit.data.pixels import resize
from cnnvit.data.sources.names import SPLIT_NAMES
from cnnvit.data.sources.source import UNSPLIT
from cnnvit.data.split import pixel_hash
from cnnvit.errors import Refusal, counted, nearest
from cnnvit.metrics import Array, spread
from cnnvit.study.recipe import Recipe
from cnnvit.study.schema import Reading

SAMPLE = 32  # images that show a split's scale, and whether it is augmented at random
IMAGE_KEYS, LABEL_KEYS = ("image", "img", "pixel_values"), ("label", "labels")
FORMS = (
    "Give a path, a pair (images, labels), a torch Dataset of such pairs, or a dict such as "
    "{'train': (images, labels), 'test': (images, labels)}."
)
Label = int | str


@dataclass(frozen=True)
class Examples:
    """One split, as it was given."""

    count: int
    pair: Callable[[int], tuple[Any, Any]]  # an image and its label
    classes: Sequence[str] = ()  # the names of its labels, if those are numbers


class Stored(NamedTuple):
    folder: Path
    digest: str
    classes: list[str]
    names: dict[str, list[str]]  # of each split's images, in stored order
    places: dict[str, Array]  # where each of those was given


def store(data: Any, recipe: Recipe, reading: Reading, groups: Any = None) -> Stored:
    """Reads each image once, and never holds them all."""
    given = {split: _examples(own, reading) for split, own in _splits(data).items()}
    group_names = _group_names(groups, given)
    with cache.staging() as folder, tempfile.TemporaryFile(dir=folder.parent) as scratch:
        read = [_read(split, own, recipe, scratch) for split, own in given.items()]
        images = pd.concat(read, ignore_index=True)
        images["class"], classes = _classes(images, given, reading.exclude)
        images["group"] = group_names
        images = images[images["class"].isin(classes)]
        _check_classes(images, classes)

        numbers = {name: label for label, name in enumerate(classes)}
        parts: dict[str, list[decoding.Row]] = {}
        for split in given:
            own = images[images["split"] == split]
            columns = own["class"].map(numbers), own["hash"], own.index, own["name"], own["group"]
            parts[split] = sorted(map(decoding.Row, *columns))
            decoding.write_pixels(parts[split], scratch, recipe.image_size, folder / split)
        digest = decoding.write_index(parts, groups is not None, folder)
        kept = cache.keep_arrays(folder, digest, recipe.image_size)
    names = {split: [row.name for row in rows] for split, rows in parts.items()}
    places = {split: np.array([row.place for row in rows]) for split, rows in parts.items()}
    return Stored(kept, digest, classes, names, places)


def _splits(data: Any) -> dict[str, Any]:
    if not isinstance(data, Mapping):
        return {UNSPLIT: data}
    splits = {SPLIT_NAMES.get(str(key).lower()): own for key, own in data.items()}
    if "evaluation" in splits:
        splits["validation" if "test" in splits else "test"] = splits.pop("evaluation")
    if None in splits or len(splits) != len(data) or not data:
        raise Refusal(
            f"A dict's keys name splits: train, validation and test, not {list(data)}. {FORMS}"
        )
    if list(splits) == ["train"]:
        return {UNSPLIT: splits["train"]}
    if "train" not in splits and list(splits) != ["test"]:
        raise Refusal("Add a 'train' split, or give images that are only to be scored as 'test'.")
    if "test" not in splits:
        print("There is no test set, so the validation set is one. Another is drawn from training.")
        splits["test"] = splits.pop("validation")
    return {split: splits[split] for split in decoding.SPLITS if split in splits}


def _examples(data: Any, reading: Reading) -> Examples:
    if hasattr(data, "batch_sampler"):
        raise Refusal("cnnvit makes its own batches. Give the loader's .dataset in its place.")
    if isinstance(data, tuple | list) and len(data) == 2:
        return _paired(*data)
    if isinstance(data, str | Mapping) or hasattr(data, "ndim"):
        raise Refusal(f"The data cannot be one {type(data).__name__}. {FORMS}")
    classes = _declared_classes(data)
    if not _can_be_indexed(data):
        if not isinstance(data, Iterable):
            raise Refusal(f"The data cannot be {type(data).__name__}. {FORMS}")
        data = list(data)
    return Examples(len(data), partial(_item, data, reading), classes)


def _can_be_indexed(data: Any) -> bool:
    if not (isinstance(data, Sized) and hasattr(data, "__getitem__")):
        return False
    try:
        if len(data):
            data[0]
    except NotImplementedError:  # as an IterableDataset says
        return False
    return True


def _paired(images: Any, labels: Any) -> Examples:
    for part in (images, labels):
        if not isinstance(part, Sized) or isinstance(part, str | Mapping):
            raise Refusal(f"The images and the labels must be arrays or lists. {FORMS}")
    if len(images) != len(labels):
        raise Refusal(f"There are {len(images):,} images and {len(labels):,} labels. {FORMS}")
    # pandas would look each number up in its index.
    images, labels = (
        part.to_numpy() if isinstance(part, pd.Series | pd.DataFrame) else part
        for part in (images, labels)
    )
    return Examples(len(images), lambda place: (images[place], labels[place]))


def _item(dataset: Any, reading: Reading, place: int) -> tuple[Any, Any]:
    item = dataset[place]
    if isinstance(item, Mapping):
        image = _field(item, "image", [reading.image] if reading.image else IMAGE_KEYS)
        return image, _field(item, "label", [reading.label] if reading.label else LABEL_KEYS)
    if not isinstance(item, tuple | list) or len(item) < 2:
        raise Refusal(f"Each item must be (image, label), not {type(item).__name__}. {FORMS}")
    return item[0], item[1]


def _field(item: Mapping[str, Any], role: str, keys: Sequence[str]) -> Any:
    for key in keys:
        if key in item:
            return item[key]
    raise Refusal(f"Name the key of each item's {role} with {role}=. {nearest(keys[0], item)}")


def _declared_classes(dataset: Any) -> list[str]:
    """torchvision's data sets name their classes."""
    if hasattr(dataset, "indices") and hasattr(dataset, "dataset"):  # a Subset
        return _declared_classes(dataset.dataset)
    if hasattr(dataset, "cumulative_sizes"):  # a ConcatDataset
        first, *others = map(_declared_classes, dataset.datasets)
        if any(first and other and other != first for other in others):
            raise Refusal("The joined data sets have different classes, so their labels clash.")
        return first
    if getattr(dataset, "target_transform", None):  # its labels may no longer be those classes
        return []
    names = to_numpy(getattr(dataset, "classes", ()))
    are_names = names.ndim == 1 and names.dtype.kind == "U"
    return names.tolist() if are_names and len(set(names)) == len(names) else []


def _read(split: str, examples: Examples, recipe: Recipe, scratch: IO[bytes]) -> pd.DataFrame:
    """Adds the resized pixels to `scratch`, and returns a row for each image."""
    title = "image" if split == UNSPLIT else f"{split} image"
    if not examples.count:
        raise Refusal(f"There are no {title}s.")
    sample = (_steady_values(examples, int(place)) for place in spread(examples.count, SAMPLE))
    scale = find_scale(sample, recipe)
    rows = []
    for place in tqdm(range(examples.count), f"Reading {title}s", disable=None, leave=False):
        image, label = examples.pair(place)
        name = str(image) if isinstance(image, str | os.PathLike) else f"{title} {place}"
        try:
            pixels = to_pixels(values_of(image), scale)
            rows.append((split, name, _label(label), pixel_hash(pixels)))
        except Refusal as error:
            raise Refusal(f"{name}: {error}") from None
        scratch.write(resize(pixels, recipe.image_size).tobytes())
    return pd.DataFrame(rows, columns=["split", "name", "label", "hash"], dtype=object)


def _steady_values(examples: Examples, place: int) -> Array:
    first, again = (values_of(examples.pair(place)[0]) for _ in range(2))
    if not np.array_equal(first, again):
        raise Refusal(
            "The Dataset changes its images at random, and cnnvit reads each only once. Give it "
            "without random transforms, and augment with the recipe or with fit's augment=."
        )
    return first


def _label(given: Any) -> Label:
    """A name or a whole number. A one-hot row becomes the place of its 1."""
    values = to_numpy(given).ravel()
    if len(values) != 1:
        if np.count_nonzero(values) != 1 or values.max() != 1:
            raise Refusal(
                "Its label has several values, and is not one-hot. Each image needs exactly one "
                "class: for probabilities, give their argmax."
            )
        return int(values.argmax())
    label = values.tolist()[0]
    if isinstance(label, bytes):
        label = label.decode()
    if isinstance(label, str) and label.strip():
        return label
    if isinstance(label, int | float) and float(label).is_integer():
        return int(label)
    raise Refusal(f"Its label is {label!r}, and must be a class's name or a whole number.")


def _classes(
    images: pd.DataFrame, given: dict[str, Examples], exclude: Sequence[str]
) -> tuple[list[str], list[str]]:
    """Each image's class, and the classes in the order of the logits.

    That is the order in which the data declares them, or else that of their numbers or names.
    """
    declared = next((own.classes for own in given.values() if own.classes), [])
    names: list[Label] = []
    for split, examples in given.items():
        labels = images.loc[images["split"] == split, "label"].tolist()
        by_number: dict[Label, str] = dict(enumerate(examples.classes or declared))
        if set(labels) - {-1} <= by_number.keys():
            labels = [by_number.get(label, label) for label in labels]
        names += labels

    found = set(names)
    ordered: list[Label] = [name for name in declared if name in found]
    ordered += sorted(name for name in found if isinstance(name, int))
    ordered += sorted(name for name in found if isinstance(name, str))
    classes = list(dict.fromkeys(map(str, ordered)))
    for name in exclude:
        if name not in classes:
            raise Refusal(f"exclude: no image has the label {name!r}. {nearest(name, classes)}")
    if -1 in found and "-1" not in exclude:
        raise Refusal(
            "The label -1 often marks an image without a class. Leave those out with "
            "exclude=['-1'], or give that class another label."
        )
    return list(map(str, names)), [name for name in classes if name not in exclude]


def _check_classes(images: pd.DataFrame, classes: list[str]) -> None:
    trained = set(images.loc[images["split"].isin([UNSPLIT, "train"]), "class"])
    if len(classes) < (2 if trained else 1):
        raise Refusal(
            f"Training needs two classes, and the data has {len(classes)}. Give images that are "
            "only to be scored as {'test': (images, labels)}."
        )
    unknown = [name for name in classes if name not in trained]
    if trained and unknown:
        raise Refusal(
            f"These classes have no training image: {', '.join(unknown[:8])}. Check that every "
            "split labels its images in the same way."
        )


def _group_names(groups: Any, given: dict[str, Examples]) -> list[str] | str:
    """Each image's group as text, which is empty if it has none."""
    if groups is None:
        return ""
    if UNSPLIT not in given:
        raise Refusal("group= decides the split, so give it with data that is not split yet.")
    values, count = to_numpy(groups), given[UNSPLIT].count
    if values.shape != (count,):
        raise Refusal(f"group= needs {counted(count, 'value')}, one for each image.")
    return ["" if pd.isna(value) else str(value) for value in values]
