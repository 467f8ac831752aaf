"""A network's outputs -> an answer's figures. The analysis and every export share this code."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

STATUSES = ("unfamiliar", "unsure", "ok")  # in the order in which they need a person


def class_probabilities(
    logits: NDArray[Any], temperature: float, offsets: Sequence[float] | float = 0
) -> NDArray[Any]:
    """(images, classes). The label is the likeliest class, and its probability the confidence.

    `offsets` hold back the normal class, so that few images of the others pass as normal.
    """
    scaled = (logits.astype(np.float64) + offsets) / temperature
    return np.exp(scaled - np.logaddexp.reduce(scaled, axis=1, keepdims=True))


def unit_features(features: NDArray[Any], scale: NDArray[Any]) -> NDArray[Any]:
    """(images, features): each feature on its usual scale, and then each image at length 1."""
    scaled = features.reshape(len(features), -1) / scale
    return scaled / (np.linalg.norm(scaled, axis=1, keepdims=True) + 1e-12)


def distances(features: NDArray[Any], statistics: Mapping[str, NDArray[Any]]) -> NDArray[Any]:
    """Each image's squared Mahalanobis distance to the nearest class, up to a common factor.

    Along the few `axes` in which the training images vary most, a difference counts less. In all
    other directions it counts alike, so no matrix of features by features is needed.
    """
    found = []
    for image in unit_features(features, statistics["scale"]):
        # einsum starts no threads, which would compete with ONNX Runtime's.
        differences = image - statistics["centres"]
        along_axes = np.einsum("af,f->a", statistics["axes"], image) - statistics["on_axes"]
        whole = np.einsum("cf,cf->c", differences, differences)
        found.append((whole - np.square(along_axes).sum(axis=1)).min())
    return np.array(found)


def contrast_and_grain(image: NDArray[Any]) -> tuple[float, float]:
    """Of a (3, size, size) image. A blank frame has no contrast, and noise has the most grain."""
    rows = image[:, :: 1 + len(image[0]) // 16]
    contrast = np.abs(rows - rows.mean(axis=(1, 2), keepdims=True)).mean()
    steps = np.abs(rows[..., 1:] - rows[..., :-1]).mean()
    return float(contrast), float(steps / (contrast + 1e-6))


def is_unfamiliar(
    distance: Any, contrast: Any, grain: Any, limits: Mapping[str, float]
) -> NDArray[Any]:
    """For numbers or arrays. NaN is unfamiliar too."""
    is_near = distance <= limits["max_distance"]
    is_photo = (contrast >= limits["min_contrast"]) & (grain <= limits["max_grain"])
    return np.logical_not(is_near & is_photo)
