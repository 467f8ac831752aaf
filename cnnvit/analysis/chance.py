"""Whether a model is shown to do better than guessing."""

import numpy as np
import pandas as pd
from scipy import special

from cnnvit.metrics import Array, balanced_top1, balancing, guessing

# Far below the usual 0.025, because several models are tried, and because the validation images
# have picked each one's luckiest epoch. tests/analysis/test_chance.py simulates both.
TAIL = 0.002


def least_balanced_accuracy(correct: Array, labels: Array, units: Array | None = None) -> float:
    """The lower end of a Clopper-Pearson interval. `correct` is (seeds, images).

    Uneven classes count as fewer images, and so do the images of one class in one group or family.
    """
    images = pd.DataFrame({"label": labels, "weight": balancing(labels) / len(labels)})
    images["unit"] = np.arange(len(labels)) if units is None else units
    weights = images.groupby(["unit", "label"])["weight"].sum()
    count = 1 / (weights**2).sum()  # Kish's effective count
    right = min(1, balanced_top1(labels, correct)) * count
    return float(special.betaincinv(right, count - right + 1, TAIL)) if right else 0.0


def beats_chance(correct: list[Array], labels: list[Array], units: list[Array | None]) -> bool:
    """Each list has the validation and then the test images, which decide together."""
    every_label = np.concatenate(labels)
    joined = None
    if all(own is not None for own in units):
        # Each split numbers its own.
        joined = np.concatenate([2 * np.asarray(own) + place for place, own in enumerate(units)])
    least = least_balanced_accuracy(np.hstack(correct), every_label, joined)
    return least > guessing(every_label)
