"""One image as people hold it in Python -> (height, width, 3) uint8 pixels."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from cnnvit.data import pixels
from cnnvit.errors import Refusal
from cnnvit.metrics import Array
from cnnvit.study.recipe import Recipe

CHANNELS = (1, 3)
OVERSHOOT = 2.5  # in levels of 255: what rounding may leave beyond black and white
LEAST_WHITE = 64  # Values that all stay below this are hardly on a scale up to 255.
ROUNDING = 0.2  # in levels of 255: what normalising in half precision may add


class Scale(NamedTuple):
    """Values times `gain`, plus `offset`, are levels from 0 to 255."""

    gain: float | Array = 1
    offset: float | Array = 0

    def levels(self, values: Array) -> Array:
        return np.asarray(values.astype(np.float32) * self.gain + self.offset)


LEVELS, UNIT = Scale(), Scale(255)


def to_numpy(value: Any) -> Array:
    """Tensors are known by their methods, since reading data loads no torch."""
    if not hasattr(value, "detach"):
        return np.asarray(value)
    if str(value.dtype) == "torch.bfloat16":  # which NumPy lacks
        value = value.float()
    return np.asarray(value.numpy(force=True))


def values_of(image: Any) -> Array:
    """(height, width, 3) of a file's path, a PIL image, an array or a tensor, on its own scale."""
    if isinstance(image, str | os.PathLike):
        try:
            return pixels.decode(Path(image))
        except pixels.UNREADABLE as error:
            raise Refusal(f"{image} cannot be read: {error}") from None
    if isinstance(image, Image.Image):
        return np.asarray(pixels.as_rgb(image))

    values = to_numpy(image)
    if values.dtype.kind not in "buif":
        raise Refusal(
            "An image must be an array, a tensor, a PIL image or a file's path, not "
            f"{type(image).__name__}."
        )
    if values.dtype.kind == "f" and not np.isfinite(values).all():
        raise Refusal("An image has NaN or infinite values. Replace them, or leave it out.")
    values = _channels_last(values)
    return values if values.shape[2] == 3 else values.repeat(3, axis=2)


def _channels_last(values: Array) -> Array:
    shape = values.shape
    if values.ndim == 2 and min(shape) > max(CHANNELS):
        return values[..., None]
    if values.ndim == 3 and values.size:
        is_first, is_last = shape[0] in CHANNELS, shape[2] in CHANNELS
        if is_first != is_last:
            return values if is_last else values.transpose(1, 2, 0)
    if values.ndim < 2:
        advice = "Give the images before the labels, and reshape flat rows into images."
    elif values.ndim == 3 and 4 in (shape[0], shape[2]):
        advice = "Keep three of its four channels."
    else:
        advice = "Give one image for each label."
    raise Refusal(
        f"An image has the shape {shape}. It must be (height, width), or have 1 or 3 channels "
        f"either first or last. {advice}"
    )


def find_scale(sample: Iterable[Array], recipe: Recipe) -> Scale:
    """The scale of a set of images, from some of them. One dark image alone could not tell it."""
    # Normalising is undone only where that gives whole levels, which other constants would not.
    normalised = Scale(255 * np.array(recipe.std), 255 * np.array(recipe.mean))
    lowest, highest, are_bytes, are_normalised = np.inf, -np.inf, True, True
    for values in sample:
        lowest = min(lowest, float(values.min()))
        highest = max(highest, float(values.max()))
        are_bytes = are_bytes and values.dtype == np.uint8
        are_normalised = are_normalised and _are_whole(normalised.levels(values))

    if _are_levels(255 * lowest, 255 * highest):
        return UNIT
    if are_bytes or (_are_levels(lowest, highest) and highest >= LEAST_WHITE):
        return LEVELS
    if are_normalised:
        return normalised
    if lowest < 0:
        advice = (
            "They seem to be normalised, but not with the recipe's mean and std. Leave out "
            "Normalize, since cnnvit does that itself, or give the recipe the same mean and std. "
            "If they only overshoot, clip them."
        )
    else:
        advice = "Divide them by the value that stands for white."
    raise Refusal(
        f"The images have values from {lowest:.3g} to {highest:.3g}, and must run from 0 to 1 or "
        f"from 0 to 255. {advice}"
    )


def _are_levels(lowest: float, highest: float) -> bool:
    return lowest >= -OVERSHOOT and highest <= 255 + OVERSHOOT


def _are_whole(levels: Array) -> bool:
    return bool(np.abs(levels - levels.round().clip(0, 255)).max() < ROUNDING)


def to_pixels(values: Array, scale: Scale) -> Array:
    if scale is LEVELS and values.dtype == np.uint8:
        return np.ascontiguousarray(values)
    levels = scale.levels(values)
    if not _are_levels(levels.min(), levels.max()):
        raise Refusal(
            f"An image has values from {values.min():.3g} to {values.max():.3g}, which is beyond "
            "the scale of the others. Put all the images on one scale, or clip them."
        )
    return np.ascontiguousarray(levels.round().clip(0, 255), np.uint8)
