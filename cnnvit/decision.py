"""Logits -> probabilities, labels and distances. The analysis and every export share this code."""

from collections.abc import Sequence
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
