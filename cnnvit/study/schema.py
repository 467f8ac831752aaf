"""The keys of a study file, with their types, ranges and defaults."""

from pathlib import Path
from typing import Annotated, Any, Final, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    JsonValue,
    ValidationInfo,
    field_validator,
    model_validator,
)

from cnnvit.study.weights import split_tag


def _listed(value: Any) -> Any:
    if isinstance(value, str) and value.startswith("[") and value.endswith("]"):  # a quoted list
        return [item.strip() for item in value[1:-1].split(",")]
    return value if isinstance(value, list | tuple) else [value]


def _not_a_flag(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("expected a number, not true or false")
    return value


def _distinct(values: tuple[Any, ...]) -> tuple[Any, ...]:
    if repeated := [value for value in values if values.count(value) > 1]:
        raise ValueError(f"{repeated[0]} is listed twice")
    return values


Whole = Annotated[int, BeforeValidator(_not_a_flag)]
Real = Annotated[float, BeforeValidator(_not_a_flag)]
Count = Annotated[Whole, Field(ge=1)]
Epochs = Annotated[Count, Field(le=100_000)]
Positive = Annotated[Real, Field(gt=0)]
Fraction = Annotated[Real, Field(ge=0, le=1)]
Seed = Annotated[Whole, Field(ge=0, lt=2**32)]
Text = Annotated[str, Field(min_length=1)]
ONE_OR_MORE = BeforeValidator(_listed)
DISTINCT = AfterValidator(_distinct)
EXPORTS: Final = ("onnx", "int8")  # the runtimes with a file, and so an accuracy, of their own


class Frozen(BaseModel):
    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True
    )


class ResizedCrop(Frozen):
    """The least and most of a crop's share of the image's area, and of its width over height."""

    scale: tuple[Annotated[Fraction, Field(gt=0)], Fraction]
    ratio: tuple[Positive, Positive]

    @model_validator(mode="after")
    def _ordered(self) -> Self:
        if any(low > high for _, (low, high) in self):
            raise ValueError("write the smaller end of each range first")
        return self


class Jitter(Frozen):
    """The largest change of each: a share of the value, and for hue, of a full turn."""

    brightness: Fraction = 0
    contrast: Fraction = 0
    saturation: Fraction = 0
    hue: Annotated[Real, Field(ge=0, le=0.5)] = 0


class Recipe(Frozen):
    """All that shapes the weights, besides the model, the images and the seed.

    A run's id leaves out keys at their defaults. So a default never changes, and a new key's
    default must mean what happened before the key existed.
    """

    epochs: Epochs = 100
    batch_size: Annotated[Whole, Field(ge=2, le=65_536)] = 128
    lr: Annotated[Positive, Field(le=10)] = 3e-4
    weight_decay: Annotated[Real, Field(ge=0, le=10)] = 0.05
    warmup_fraction: Annotated[Real, Field(ge=0, lt=1)] = 0.05
    clip_norm: Positive = 1.0
    image_size: Annotated[Whole, Field(ge=8, le=1024)] = 32
    crop_padding: Annotated[Whole, Field(ge=0)] = 4
    flip: bool = True
    mean: tuple[Fraction, Fraction, Fraction] = (0.5, 0.5, 0.5)
    std: tuple[Positive, Positive, Positive] = (0.25, 0.25, 0.25)
    validation_fraction: Annotated[Real, Field(gt=0, le=0.5)] = 0.1
    split_seed: Seed = 0
    resized_crop: ResizedCrop | None = None
    jitter: Jitter | None = None
    label_smoothing: Annotated[Real, Field(ge=0, lt=1)] = 0
    patience: Count | None = None
    tie_break: Literal["earlier", "macro_f1"] = "earlier"
    deterministic: bool = False

    @model_validator(mode="after")
    def _fits_the_image(self) -> Self:
        if self.crop_padding >= self.image_size:
            raise ValueError("crop_padding must be smaller than image_size")
        if max(self.std) > 1:
            raise ValueError("std is on a 0-1 scale: divide it by 255")
        return self

    def last_epoch(self, best_epoch: int) -> int:
        """The epoch that ends a run, unless a better one than `best_epoch` comes first."""
        return min(self.epochs, best_epoch + (self.patience or self.epochs))


Width = Annotated[Count, Field(le=16_384)]
Depth = Annotated[Whole, Field(ge=0, le=1000)]


class BuiltInArgs(Frozen):
    """Types and limits for `cnn` and `vit`. The models have the defaults, and refuse other keys."""

    model_config = ConfigDict(extra="allow")
    widths: Annotated[tuple[Width, ...], Field(min_length=1), ONE_OR_MORE] | None = None
    depths: Annotated[tuple[Depth, ...], ONE_OR_MORE] | None = None
    patch: Width | None = None
    width: Width | None = None
    depth: Depth | None = None
    heads: Width | None = None
    mlp_width: Annotated[Count, Field(le=65_536)] | None = None
    dropout: Annotated[int | float, Field(ge=0, le=1)] | None = None  # 0 is not 0.0 in an id


class Entry(Frozen):
    """One of a study's models."""

    model: Text
    args: dict[str, JsonValue] = Field(default_factory=dict)
    weights: Text | None = None
    label: Text | None = None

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
    sweep: Annotated[tuple[Fraction, ...], ONE_OR_MORE, DISTINCT] = tuple(i / 40 for i in range(9))
    corruptions: bool = True
    official_corruptions: Text | None = None
    robustness_images: Annotated[Whole, Field(ge=2)] | None = None
    adaptation_images: Annotated[Whole, Field(ge=0)] = 2048
    target_accuracy: Annotated[Real, Field(gt=0, le=1)] = 0.9
    timing: Timing = Timing()
    exports: Annotated[tuple[Literal["onnx", "int8"], ...], ONE_OR_MORE, DISTINCT] = EXPORTS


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


class StudyFile(Frozen):
    """What a study file may say, once its `extends` is merged in."""

    format: Literal[1] = 1
    title: Text | None = None
    note: Text | None = None
    data: Annotated[tuple[Text, ...], Field(min_length=1), ONE_OR_MORE, DISTINCT]
    seeds: Annotated[tuple[Seed, ...], Field(min_length=1), ONE_OR_MORE, DISTINCT]
    models: Annotated[dict[Text, Entry], Field(min_length=1)]
    budget: Budget | None = None
    recipe: Recipe = Recipe()
    evaluation: Evaluation = Evaluation()
    selection: Selection = Selection()
    skip_broken: bool = False
    publish_weights: bool = False

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        _distinct(tuple(self.labels.values()))
        if self.selection.weights.corruption and not self.evaluation.corruptions:
            raise ValueError("selection.weights.corruption needs evaluation.corruptions: true")
        if (runtime := self.selection.runtime) in set(EXPORTS) - set(self.evaluation.exports):
            raise ValueError(f"selection.runtime is {runtime}, so list it in evaluation.exports")
        return self

    @property
    def labels(self) -> dict[str, str]:
        """Each arch's name in figures and tables."""
        return {arch: entry.label or arch for arch, entry in self.models.items()}


class Study(StudyFile):
    path: Path

    @property
    def name(self) -> str:
        return self.path.stem
