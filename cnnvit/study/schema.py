"""The keys of a study file, with their types, ranges and defaults."""

import math
import textwrap
from collections.abc import Iterable
from itertools import product
from pathlib import Path
from typing import Annotated, Any, Final, Literal, Self

from pydantic import (
    BeforeValidator,
    ConfigDict,
    Field,
    JsonValue,
    ValidationInfo,
    field_validator,
    model_validator,
)

from cnnvit.errors import Refusal, nearest
from cnnvit.study.datasets import DataName
from cnnvit.study.publication import Appendix, Publication
from cnnvit.study.recipe import ImageSize, Recipe, Tuning
from cnnvit.study.values import (
    DISTINCT,
    FAMILIES,
    ONE_OR_MORE,
    Count,
    Fraction,
    Frozen,
    Positive,
    Real,
    Seed,
    Text,
    Whole,
    distinct,
    is_file,
    split_tag,
)

EXPORTS: Final = ("onnx", "int8")  # the runtimes with a file, and so an accuracy, of their own
FROZEN = "-frozen"  # ends the name of a finalist that is not fine-tuned
TAUGHT = "-taught"  # and of one that a better model teaches
TAUGHT_EPOCHS = 2  # times the recipe's
SMALL_MIB = 15  # a screen always offers a model whose file is no larger
STEPS = ("screen", "budget", "train", "evaluate", "export", "latency")  # each has a notebook
MOST_TRIALS = 64
NORMALISATION_KEYS = {"mean", "std"}
FEATURE_KEYS = {*NORMALISATION_KEYS, "image_size", "validation_fraction", "split_seed"}


Width = Annotated[Count, Field(le=16_384)]
Depth = Annotated[Whole, Field(ge=0, le=1000)]


class BuiltInArgs(Frozen):
    """Types and limits for `cnn` and `vit`. The models have the defaults, and refuse other keys."""

    model_config = ConfigDict(extra="allow")
    widths: Annotated[tuple[Width, ...], Field(min_length=1), ONE_OR_MORE] | None = None
    depths: Annotated[tuple[Depth, ...], ONE_OR_MORE] | None = None
    patch: Width | None = None
    stem: Annotated[tuple[Width, ...], ONE_OR_MORE] | None = None
    width: Width | None = None
    depth: Depth | None = None
    heads: Width | None = None
    mlp_width: Annotated[Count, Field(le=65_536)] | None = None
    dropout: Annotated[int | float, Field(ge=0, le=1)] | None = None  # 0 is not 0.0 in an id


def _tunable(keys: Any) -> Any:
    for key in keys if isinstance(keys, dict) else ():
        if key in Recipe.model_fields.keys() - Tuning.model_fields.keys():
            raise ValueError(f"{key} is the same for all runs: set it in the study's own recipe")
    return keys


class Entry(Frozen):
    """One of a study's models."""

    model: Text
    args: dict[str, JsonValue] = Field(default_factory=dict)
    weights: Text | None = None
    label: Text | None = None
    tier: Text | None = None
    licence: Text | None = None  # of its checkpoint
    head: Literal["frozen", "fitted"] | None = None  # to its features; "fitted" then trains it all
    recipe: Annotated[Tuning, BeforeValidator(_tunable)] = Tuning()
    # A screen sets these for its finalists.
    image_size: ImageSize | None = None  # in place of the recipe's
    pooled: bool = False  # whether its head also reads earlier layers
    teacher: "Entry | None" = None  # whose frozen features it learns too
    int8: bool = False  # whether it ships as int8, since only that file can meet the limits

    @model_validator(mode="before")
    @classmethod
    def _one_spelling(cls, keys: Any) -> Any:
        if isinstance(keys, dict) and isinstance(keys.get("model"), str):
            if not isinstance(weights := keys.get("weights"), str | None):
                raise ValueError("weights must be a tag, such as IMAGENET1K_V1, or a file")
            model, weights = split_tag(keys["model"], weights)
            return {**keys, "model": model, "weights": weights}
        return keys

    @field_validator("args")
    @classmethod
    def _typed(cls, args: dict[str, JsonValue], info: ValidationInfo) -> dict[str, JsonValue]:
        if info.data.get("model") not in ("cnn", "vit"):
            return args  # to the user's own model, a quoted number may be meant as text
        return BuiltInArgs.model_validate(args).model_dump(mode="json", exclude_unset=True)

    @property
    def repository(self) -> str:
        """Where the Hugging Face Hub has its weights, if they are timm's."""
        if not self.weights or is_file(self.weights):
            return ""
        name = self.weights if ":" in self.weights else f"{self.model}.{self.weights}"
        return name.replace(":", "/") if name.startswith("timm:") else ""


class Screen(Frozen):
    """A first step that ranks the study's models, frozen, so that only the best are trained."""

    finalists: Count = 2
    larger_size: ImageSize | None = None  # at which the best small models are tried too
    quick: bool = False


class Budget(Frozen):
    """The models' parameter counts, and their MACs, may differ by this share of the smallest."""

    tolerance: Fraction


class Timing(Frozen):
    warmups: Annotated[Whole, Field(ge=0, le=10_000)] = 10
    repeats: Annotated[Count, Field(le=100_000)] = 50
    threads: Annotated[Count, Field(le=1024)] = 1


class Evaluation(Frozen):
    """What is measured on stored weights. None of it renames a run."""

    batch_size: Annotated[Count, Field(le=65_536)] = 256
    noise_sigma: Annotated[Real, Field(gt=0, le=1)] = 0.15
    noise_images: Annotated[Whole, Field(ge=2)] | Literal[0] | None = None  # 0 leaves noise out
    sweep: Annotated[tuple[Fraction, ...], ONE_OR_MORE, DISTINCT] = tuple(i / 40 for i in range(9))
    corruptions: bool = True
    held_out: Annotated[tuple[Text, ...], ONE_OR_MORE, DISTINCT] = ()  # families, reported apart
    official_corruptions: Text | None = None
    robustness_images: Annotated[Whole, Field(ge=2)] | None = None
    adaptation_images: Annotated[Whole, Field(ge=0)] = 2048
    target_accuracy: Annotated[Real, Field(gt=0, le=1)] | None = None
    timing: Timing = Timing()
    exports: Annotated[tuple[Literal["onnx", "int8"], ...], ONE_OR_MORE, DISTINCT] = EXPORTS

    @field_validator("held_out")
    @classmethod
    def _known(cls, families: tuple[str, ...]) -> tuple[str, ...]:
        for family in families:
            if family not in FAMILIES:
                raise ValueError(f"there is no corruption {family!r}. {nearest(family, FAMILIES)}")
        return families


class Weights(Frozen):
    clean: Fraction = 0
    noise: Fraction = 0
    corruption: Fraction = 0
    calibration: Fraction = 0
    latency: Fraction = 0
    params: Fraction = 0

    @model_validator(mode="after")
    def _some(self) -> Self:
        if not self.used:
            raise ValueError("at least one weight must be above 0")
        return self

    @property
    def used(self) -> dict[str, float]:
        return {criterion: weight for criterion, weight in self if weight > 0}


class Reference(Frozen):
    """The latency and size that earn full marks, in place of the best among the models listed."""

    latency_ms: Positive
    params: Count


class Selection(Frozen):
    split: Literal["validation", "test"] = "validation"
    max_params: Count | None = None
    max_latency_ms: Positive | None = None
    max_p95_ms: Positive | None = None
    max_file_mib: Positive | None = None
    max_memory_mib: Positive | None = None
    min_class_recall: Fraction | None = None
    runtime: Literal["eager", "cuda-graph", "onnx", "int8"] = "eager"
    hardware: Text | None = None
    weights: Weights = Weights(clean=0.45, noise=0.20, calibration=0.15, latency=0.10, params=0.10)
    reference: Reference | None = None
    ties: Literal["cheapest", "most-accurate"] = "cheapest"  # where accuracy alone chooses
    normal: Text | None = None  # the harmless class
    max_miss: Annotated[Real, Field(gt=0, lt=1)] = 0.05  # of the others, that may pass as normal

    @property
    def has_weights(self) -> bool:
        """Whether the study set its own. The default ones count only under a matched budget."""
        return "weights" in self.model_fields_set


class Reading(Frozen):
    """The keys that say how to read the data."""

    image: Text | None = None
    label: Text | None = None
    group: Text | None = None
    exclude: Annotated[tuple[Text, ...], ONE_OR_MORE] = ()
    skip_broken: bool = False

    @property
    def columns(self) -> dict[str, str]:
        return self.model_dump(include={"image", "label", "group"}, exclude_none=True)

    def refuse_any(self, data: object) -> None:
        given = [*self.columns, "exclude"] if self.exclude else list(self.columns)
        if given:
            raise Refusal(f"{data} is read as it was published, so leave out `{given[0]}`.")


class StudyFile(Reading):
    """What a study file may say, once its `extends` is merged in."""

    format: Literal[1] = 1
    title: Text | None = None
    note: Text | None = None
    data: Annotated[tuple[Text, ...], Field(min_length=1), ONE_OR_MORE, DISTINCT]
    seeds: Annotated[tuple[Seed, ...], Field(min_length=1), ONE_OR_MORE, DISTINCT]
    models: Annotated[dict[Text, Entry], Field(min_length=1)]
    budget: Budget | None = None
    recipe: Recipe = Recipe()
    search: dict[str, Annotated[tuple[Any, ...], Field(min_length=1), ONE_OR_MORE]] = Field(
        default_factory=dict
    )
    screen: Screen | None = None
    evaluation: Evaluation = Evaluation()
    selection: Selection = Selection()
    baseline: Text | None = None
    published: Publication | None = None
    appendix: tuple[Appendix, ...] = ()
    notebooks: Annotated[tuple[Text, ...], ONE_OR_MORE, DISTINCT] = ()  # in place of the shipped
    publish_weights: bool = False

    @field_validator("search")
    @classmethod
    def _typed(cls, grid: dict[str, tuple[Any, ...]]) -> dict[str, tuple[Any, ...]]:
        for key in sorted(_tunable(grid).keys() - Tuning.model_fields.keys()):
            raise ValueError(f"unknown key {key}. {nearest(key, Tuning.model_fields)}")
        if (count := math.prod(map(len, grid.values()))) > MOST_TRIALS:
            raise ValueError(f"that is {count} trials a model; keep it to {MOST_TRIALS}")
        return {
            key: distinct(tuple(Tuning.model_validate({key: value}).given[key] for value in values))
            for key, values in grid.items()
        }

    @model_validator(mode="after")
    def _recipes_hold(self) -> Self:
        for arch, entry in self.models.items():
            for key in sorted(entry.recipe.given.keys() & self.search.keys()):
                raise ValueError(f"models.{arch}.recipe sets {key}, which search varies: keep one")
            for settings in self.trials or [{}]:
                if self.recipe_of(arch, settings).crop_padding >= self.recipe.image_size:
                    raise ValueError(f"{arch}'s crop_padding must be smaller than image_size")
        return self

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        distinct(tuple(self.labels.values()))
        tiers = {arch: entry.tier for arch, entry in self.models.items()}
        if any(tiers.values()) and (without := [arch for arch in tiers if not tiers[arch]]):
            raise ValueError(f"models.{without[0]} needs a tier, as other models have one")
        borrowed = self.published.labels if self.published else {}
        known, names = [*self.models, *borrowed], [Path(data).stem for data in self.data]
        for claim in self.published.claims if self.published else ():
            for arch in sorted(set(claim.models) - set(known)):
                raise ValueError(f"published: no model {arch!r}. {nearest(arch, known)}")
            if claim.data and claim.data not in names and not borrowed:
                raise ValueError(f"published: no data {claim.data!r}. {nearest(claim.data, names)}")
        if self.selection.weights.corruption and not self.evaluation.corruptions:
            raise ValueError("selection.weights.corruption needs evaluation.corruptions: true")
        runtime = self.selection.runtime
        if runtime in set(EXPORTS) - set(self.evaluation.exports):
            raise ValueError(f"selection.runtime is {runtime}, so list it in evaluation.exports")
        return self

    @model_validator(mode="after")
    def _can_be_screened(self) -> Self:
        clashes = {
            "a budget": self.budget,
            "a search": self.search,
            "tiers": any(self.tiers),
            "several data sets": self.data[1:],
            "selection.split: test": self.selection.split == "test",
        }
        for clash in filter(clashes.get, clashes if self.screen else ()):
            raise ValueError(f"a screen does not go with {clash}. Remove one, with null")
        return self

    @property
    def trials(self) -> list[dict[str, Any]]:
        """Every combination of the search's values, the last key changing fastest."""
        combinations = product(*self.search.values()) if self.search else ()
        return [dict(zip(self.search, values, strict=True)) for values in combinations]

    def recipe_of(self, arch: str, settings: dict[str, Any]) -> Recipe:
        """The study's recipe, changed by the model's own keys and by one trial's."""
        entry = self.models[arch]
        recipe = self.recipe.model_copy(update={"image_size": self.size_of(arch)})
        if entry.head == "frozen":  # only what decides its images, so that no other key renames it
            return Recipe(**recipe.model_dump(include=FEATURE_KEYS), epochs=1, crop_padding=0)
        if entry.teacher:
            recipe = recipe.model_copy(update={"epochs": TAUGHT_EPOCHS * recipe.epochs})
        return recipe.model_copy(update=entry.recipe.given | settings)

    def size_of(self, arch: str) -> int:
        return self.models[arch].image_size or self.recipe.image_size

    def runtime_of(self, arch: str) -> str:
        """In which the model is judged, and exported unless that is PyTorch."""
        return "int8" if self.models[arch].int8 else self.selection.runtime

    def exports_of(self, arch: str) -> tuple[str, ...]:
        """The runtimes for which the model's runs get a file."""
        needed = ("int8",) if self.models[arch].int8 else ()
        return tuple(dict.fromkeys((*self.evaluation.exports, *needed)))

    @property
    def tiers(self) -> dict[str | None, list[str]]:
        """The archs that share each budget. Without tiers, they all share one."""
        found: dict[str | None, list[str]] = {}
        for arch, entry in self.models.items():
            found.setdefault(entry.tier, []).append(arch)
        return found

    @property
    def report_notebooks(self) -> tuple[str, ...]:
        """Those that it names for its page. One that is named like a step replaces that step."""
        return tuple(each for each in self.notebooks if Path(each).stem not in STEPS)

    @property
    def labels(self) -> dict[str, str]:
        """Each arch's name in figures and tables."""
        return {arch: entry.label or arch for arch, entry in self.models.items()}


class Candidate(Frozen):
    """A model that was considered for a study, whether or not it became one of its models."""

    arch: str
    label: str
    licence: str | None = None
    image_size: int | None = None
    params: int
    macs: int
    latency_ms: float  # of one image, in PyTorch
    file_mib: float  # in fp32
    images: int = 0  # on which it was cross-validated, frozen; 0 if it was not tried
    accuracy: float | None = None  # balanced, on those images
    fate: Literal["finalist", "behind", "over a limit", "teacher", "not loaded"]
    reason: str = ""  # for the last three


class Study(StudyFile):
    """A study file with the command's flags merged in. Once it has `datasets`, it is resolved."""

    path: Path
    self_normalised: frozenset[str] = frozenset()  # archs fed their checkpoint's mean and deviation
    flags: dict[str, JsonValue] = Field(default_factory=dict)  # keys that the command line set
    datasets: tuple[DataName, ...] = ()  # what `data`, or --data in its place, was found to be
    candidates: tuple[Candidate, ...] = ()  # from which its models were picked, if they were
    is_timed: bool = True
    is_quick: bool = False  # whether --quick left out a model that would have been fine-tuned
    is_public: bool = False  # whether its report is to be published, and so may show no image

    @property
    def name(self) -> str:
        return self.path.stem

    def candidate_of(self, arch: str) -> Candidate | None:
        """The screened model from which this finalist was made."""
        names = (arch, arch.removesuffix(FROZEN), arch.removesuffix(TAUGHT))
        return next((each for each in self.candidates if each.arch in names), None)

    def on(self, datasets: Iterable[DataName]) -> Self:
        return self.model_copy(update={"datasets": tuple(datasets)})

    def __repr__(self) -> str:
        def listed(keys: Frozen, **options: Any) -> str:
            values = keys.model_dump(mode="json", exclude_none=True, **options)
            return ", ".join(f"{key} {value}" for key, value in values.items())

        lines = [f"Study {self.name}: {self.title}" if self.title else f"Study {self.name}"]
        lines.append("models:")
        for arch, entry in self.models.items():
            lines.append(f"  {arch}: {listed(entry, exclude_defaults=True)}")
        lines.append(f"data: {', '.join(self.data)}")
        lines.append(f"seeds: {list(self.seeds)}")
        lines.append(textwrap.fill(f"recipe: {listed(self.recipe)}", 100, subsequent_indent="  "))
        return "\n".join(lines)

    __str__ = __repr__
