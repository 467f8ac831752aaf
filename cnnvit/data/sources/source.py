"""A data set as its source has it, whatever the form."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

from cnnvit.errors import Refusal
from cnnvit.metrics import Array

UNSPLIT = "all"
SPLIT_NAMES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation"), "validation"),
    **dict.fromkeys(("test", "testing"), "test"),
}


@dataclass(frozen=True)
class Part:
    """One split: labels and names at once, and for each image a call that gives its pixels."""

    labels: Array
    names: Sequence[str]
    loaders: Iterable[Callable[[], Array]]


@dataclass(frozen=True)
class Source:
    parts: dict[str, Part]  # train, test and perhaps validation; or UNSPLIT alone
    classes: list[str]
    groups: list[str] | None = None  # each class's coarse group
    skipped: dict[str, int] = field(default_factory=dict)  # files that are no data, by reason


def from_arrays(split: str, labels: Array, images: Array) -> Part:
    names = [f"{split} image {row}" for row in range(len(labels))]
    return Part(labels, names, (image.copy for image in images))


def settle(parts: dict[str, Part], where: object) -> dict[str, Part]:
    """Where there is no labelled test set, the validation set serves as one."""
    if "train" not in parts and UNSPLIT not in parts:
        raise Refusal(f"{where} has no labelled training images. Copy its train split there too.")
    if len(parts) == 1:
        return {UNSPLIT: next(iter(parts.values()))}
    if "test" not in parts:
        return {"train": parts["train"], "test": parts["validation"]}
    return {split: parts[split] for split in ("train", "validation", "test") if split in parts}
