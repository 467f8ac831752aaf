"""The keys that say how a model is trained.

A run's id leaves out keys at their defaults. So a default never changes, and a new key's default
must mean what happened before the key existed.
"""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from cnnvit.study.values import Count, Epochs, Fraction, Frozen, Positive, Real, Seed, Whole

ImageSize = Annotated[Whole, Field(ge=8, le=1024)]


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


class Noise(Frozen):
    """Gaussian noise for a share of the training images, each with a deviation from this range."""

    share: Annotated[Fraction, Field(gt=0)]
    sigma: tuple[Fraction, Fraction]

    @model_validator(mode="after")
    def _ordered(self) -> Self:
        if self.sigma[0] > self.sigma[1]:
            raise ValueError("write the smaller end of sigma's range first")
        return self


class Normalisation(Frozen):
    """Each channel's mean and deviation, on a 0-1 scale."""

    mean: tuple[float, float, float]
    std: tuple[float, float, float]


class Tuning(Frozen):
    """The keys in which a study's models may differ, and that a search may vary."""

    optimiser: Literal["adamw", "muon"] = "adamw"
    batch_size: Annotated[Whole, Field(ge=2, le=65_536)] = 128
    lr: Annotated[Positive, Field(le=10)] = 3e-4
    weight_decay: Annotated[Real, Field(ge=0, le=10)] = 0.05
    warmup_fraction: Annotated[Real, Field(ge=0, lt=1)] = 0.05
    decay: Literal["cosine", "linear"] = "cosine"
    clip_norm: Positive = 1.0
    label_smoothing: Annotated[Real, Field(ge=0, lt=1)] = 0
    crop_padding: Annotated[Whole, Field(ge=0)] = 4
    flip: bool = True
    resized_crop: ResizedCrop | None = None
    jitter: Jitter | None = None
    noise: Noise | None = None

    @property
    def given(self) -> dict[str, Any]:
        return {key: value for key, value in self if key in self.model_fields_set}


class Recipe(Tuning):
    """All that shapes the weights, besides the model, the images and the seed."""

    epochs: Epochs = 100
    image_size: ImageSize = 32
    mean: tuple[Fraction, Fraction, Fraction] = (0.5, 0.5, 0.5)
    std: tuple[Positive, Positive, Positive] = (0.25, 0.25, 0.25)
    validation_fraction: Annotated[Real, Field(gt=0, le=0.5)] = 0.1
    split_seed: Seed = 0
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

    @property
    def normalisation(self) -> Normalisation:
        return Normalisation(mean=self.mean, std=self.std)

    def fed(self, pair: Normalisation | None) -> Self:
        """With a checkpoint's own mean and deviation, if there are any."""
        return self.model_copy(update=dict(pair or {}))

    def last_epoch(self, best_epoch: int) -> int:
        """The epoch that ends a run, unless a better one than `best_epoch` comes first."""
        return min(self.epochs, best_epoch + (self.patience or self.epochs))


def merit(row: Mapping[Any, float]) -> tuple[float, ...]:
    """What ranks epochs, and trials. A row has more than top-1 only where that is to count."""
    accuracy = row.get("val_balanced_top1", row["val_top1"])
    return accuracy, row.get("val_macro_f1", 0), -row.get("val_balanced_loss", 0)


def best_epoch(history: Sequence[Mapping[Any, float]]) -> int:
    """The earliest of the best; 0 at the start."""
    merits = list(map(merit, history))
    return 1 + merits.index(max(merits)) if merits else 0
