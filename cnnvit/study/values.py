"""The kinds of value in a study file, as people type them."""

from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field

from cnnvit.errors import Refusal

LIBRARIES = ("torchvision", "timm")
FAMILIES = (  # of corruption
    *("gaussian_noise", "shot_noise", "impulse_noise"),
    *("defocus_blur", "glass_blur", "motion_blur", "zoom_blur"),
    *("snow", "fog", "brightness"),
    *("contrast", "elastic_transform", "pixelate", "jpeg_compression"),
)
WEIGHTS_SUFFIXES = (".safetensors", ".pt", ".pth", ".bin")


def is_file(weights: str) -> bool:
    return weights.lower().endswith(WEIGHTS_SUFFIXES)


def split_tag(model: str, weights: str | None) -> tuple[str, str | None]:
    """timm:NAME.TAG is timm:NAME with the weights TAG."""
    name, _, tag = model.partition(".") if model.startswith("timm:") else (model, "", "")
    if weights and weights.startswith(f"{name}.") and name.startswith("timm:"):
        weights = weights.removeprefix(f"{name}.")
    if tag and weights not in (None, tag):
        raise Refusal(f"{model} names its weights already: write {name}, or leave weights out.")
    return name, tag or weights


def _listed(value: Any) -> Any:
    if isinstance(value, str) and value.startswith("[") and value.endswith("]"):  # a quoted list
        return [item.strip() for item in value[1:-1].split(",")]
    return value if isinstance(value, list | tuple) else [value]


def _not_a_flag(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("expected a number, not true or false")
    return value


def distinct(values: tuple[Any, ...]) -> tuple[Any, ...]:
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
DISTINCT = AfterValidator(distinct)


class Frozen(BaseModel):
    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True
    )
