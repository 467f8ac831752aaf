"""The images of each evaluation stage, one condition at a time."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from cnnvit.data.corruptions import add_noise, corrupt, noise_field
from cnnvit.data.dataset import Dataset
from cnnvit.data.official import check_official, read_official
from cnnvit.data.split import spread
from cnnvit.metrics import Array
from cnnvit.study.schema import Study
from cnnvit.study.stages import SEVERITIES, Stage, family_condition, sigma_condition

CHUNK_VALUES = 2**24  # 64 MiB in fp32, so that memory does not grow with the data set


@dataclass(frozen=True)
class Chunk:
    split: str
    condition: str
    images: Array
    labels: Array


def chunks(stage: Stage, dataset: Dataset, study: Study) -> Iterator[Chunk]:
    """Within a split and condition, images come in stored order."""
    size = study.recipe.image_size
    if stage.kind == "official":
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
        step = max(1, CHUNK_VALUES // (3 * size**2))
        for first in range(0, len(split), step):
            part = split[first : first + step]
            for condition, images in _conditions(stage, part.images()):
                yield Chunk(name, condition, images, part.labels)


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
    clean = train[spread(len(train), max(2, stage.images or 0))].images()
    return {"bn-adapted": add_noise(clean, stage.sigmas[0]), "bn-control": clean}
