"""The evaluations that a study asks of each run. Each is completed and stored on its own."""

from typing import Literal

from cnnvit.study.fingerprint import digest
from cnnvit.study.schema import Study
from cnnvit.study.values import FAMILIES, Frozen

OFFICIAL_FAMILIES = (*FAMILIES[:8], "frost", *FAMILIES[8:])
SEVERITIES = (1, 2, 3, 4, 5)


class Stage(Frozen):
    """An evaluation with all that decides its result. As in a recipe, defaults never change."""

    kind: Literal["clean", "noise", "sweep", "corruption", "official", "adaptation"]
    sigmas: tuple[float, ...] = ()
    family: str | None = None
    split: str = "test"
    images: int | None = None
    variant: str = "base"  # or the runtime whose exported file is scored
    logits: bool = False  # whether they are stored too

    @property
    def name(self) -> str:
        settings = self.model_dump(mode="json", exclude_defaults=True)
        return f"{self.family or self.kind}-{digest(settings)[:6]}"


def sigma_condition(sigma: float) -> str:
    return f"sigma:{sigma:g}"


def family_condition(family: str | None, severity: int) -> str:
    return f"{family}:{severity}"


def scaled_variant(variant: str) -> str:
    """The same predictions, with confidence after temperature scaling."""
    return "temperature" if variant == "base" else f"{variant}-temperature"


def export_stages(study: Study, runtime: str) -> list[Stage]:
    """What the selector needs of an exported file."""
    rule, stages = study.selection, core_stages(study)
    if rule.weights.corruption:
        stages += [s for s in all_stages(study) if s.family and s.split == rule.split]
    return [stage.model_copy(update={"variant": runtime}) for stage in stages]


def core_stages(study: Study) -> list[Stage]:
    """Clean images, and noisy ones unless nothing asks for them, on validation and test data."""
    asked = study.evaluation
    is_pooled = any(entry.pooled for entry in study.models.values())
    clean = Stage(kind="clean", logits=is_pooled or bool(study.selection.normal))
    is_weighed = study.selection.weights.noise and (study.budget or study.selection.has_weights)
    if asked.noise_images == 0 and not is_weighed:
        return [clean]
    noise = Stage(kind="noise", sigmas=(asked.noise_sigma,), images=asked.noise_images or None)
    return [clean, noise]


def all_stages(study: Study) -> list[Stage]:
    asked, stages = study.evaluation, core_stages(study)
    images = asked.robustness_images
    if asked.sweep:
        stages.append(Stage(kind="sweep", sigmas=tuple(sorted(asked.sweep)), images=images))
    if asked.adaptation_images:
        sigmas = (asked.noise_sigma,)
        stages.append(Stage(kind="adaptation", sigmas=sigmas, images=asked.adaptation_images))
    if asked.corruptions and asked.official_corruptions:
        stages += [Stage(kind="official", family=f, images=images) for f in OFFICIAL_FAMILIES]
    elif asked.corruptions:
        stages += [Stage(kind="corruption", family=f, images=images) for f in FAMILIES]
    if study.selection.weights.corruption and study.selection.split == "validation":
        stages += [
            Stage(kind="corruption", family=f, images=images, split="validation") for f in FAMILIES
        ]
    return stages
