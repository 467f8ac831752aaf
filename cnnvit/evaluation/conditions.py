"""The images of each evaluation stage, one condition at a time."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from cnnvit.data.corruptions import add_noise, corrupt, noise_field
from cnnvit.data.dataset import Dataset, Split
from cnnvit.data.official import check_official, read_official
from cnnvit.errors import Refusal, nearest
from cnnvit.metrics import Array, spread
from cnnvit.study.schema import Study
from cnnvit.study.stages import SEVERITIES, Stage, family_condition, sigma_condition
from cnnvit.study.values import FAMILIES

CHUNK_VALUES = 2**24  # 64 MiB in fp32, so that memory does not grow with the data set


@dataclass(frozen=True)
class Chunk:
    split: str
    condition: str
    images: Array
    labels: Array
    places: Array | None = None  # in the split


def chunks(stage: Stage, dataset: Dataset, study: Study) -> Iterator[Chunk]:
    """Within a split and condition, images come in stored order."""
    if stage.kind == "official":
        size = dataset["test"].size
        folder = Path(str(study.evaluation.official_corruptions))
        labels = check_official(folder, dataset.splits["test"].labels)
        for severity in SEVERITIES:
            read = read_official(folder, str(stage.family), severity, labels, stage.images, size)
            yield Chunk("test", family_condition(stage.family, severity), *read)
        return
    both = stage.kind in ("clean", "noise")
    for name in ("validation", "test") if both else (stage.split,):
        split = dataset.splits[name]
        if stage.kind != "adaptation":  # there, `images` counts training images
            split = split[spread(len(split), stage.images)]
        for part in pieces(split):
            places = np.searchsorted(dataset[name].rows, part.rows)
            for condition, images in _conditions(stage, part.images):
                yield Chunk(name, condition, images, part.labels, places)


def pieces(split: Split) -> Iterator[Split]:
    step = max(1, CHUNK_VALUES // (3 * split.size**2))
    return (split[first : first + step] for first in range(0, len(split), step))


def spoiled(images: Array, condition: str, noise_sigma: float) -> Array:
    """The images under one condition, by its name in results.csv."""
    kind, _, level = condition.partition(":")
    if condition == "clean":
        return images
    if condition == "noise":
        return add_noise(images, noise_sigma)
    if kind == "sigma" and re.fullmatch(r"0|0?\.\d+", level):
        return add_noise(images, float(level))
    if kind in FAMILIES and level in map(str, SEVERITIES):
        return corrupt(images, kind, int(level))
    known = ["clean", "noise", "sigma:0.05", *(family_condition(family, 3) for family in FAMILIES)]
    raise Refusal(
        f"There is no condition {condition!r}. {nearest(condition, known)} "
        "Severities run from 1 to 5."
    )


def _conditions(stage: Stage, images: Array) -> Iterator[tuple[str, Array]]:
    if stage.kind in ("clean", "adaptation"):
        yield "clean", images
    if stage.kind in ("noise", "adaptation"):
        yield "noise", add_noise(images, stage.sigmas[0])
    if stage.kind == "sweep":
        field = noise_field(images)
        for sigma in stage.sigmas:
            yield sigma_condition(sigma), add_noise(images, sigma, field)
    if stage.kind == "corruption":
        for level in SEVERITIES:
            yield family_condition(stage.family, level), corrupt(images, str(stage.family), level)


def adaptation_images(stage: Stage, dataset: Dataset) -> dict[str, Array]:
    """For each variant, the training images that its BatchNorm statistics come from."""
    train = dataset.splits["train"]
    clean = train[spread(len(train), max(2, stage.images or 0))].images
    return {"bn-adapted": add_noise(clean, stage.sigmas[0]), "bn-control": clean}
