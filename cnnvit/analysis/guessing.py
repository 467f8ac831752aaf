"""Which models are shown to do better than guessing: a permutation test of balanced accuracy.

Shuffling the labels is exact for a class of two images, and for a model that names one class.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import pandas as pd

from cnnvit import metrics
from cnnvit.metrics import Array

SHUFFLES = 1999
LEVEL = 0.002  # strict, because copies of one picture count as several images
LENIENT_LEVEL = 0.05  # for a model that is halfway from guessing to perfect, on however few images
MOST_IMAGES = 2000  # of a split, shared among its classes: a lead that needs more is of no use
SPLITS = ("validation", "test")


@dataclass(frozen=True)
class Answers:
    """One model's predicted classes, each (seeds, images)."""

    validation: Array
    test: Array
    tries: tuple[int, ...]  # for each seed, among how many the validation images picked its weights


def tries(history: pd.DataFrame, trials: int = 0) -> int:
    """The epochs, over how many were as good as the kept one: what all reach is not luck."""
    top1 = history.get("val_balanced_top1", history["val_top1"])
    return max(1, trials) * -(-len(top1) // int((top1 == top1.max()).sum()))


def guessers(
    answers: Mapping[str, Answers],
    labels: Mapping[str, Array],
    split: str = "validation",
    groups: Mapping[str, Array | None] = {},
) -> dict[str, str]:
    """The models that may be guessing, and why. `labels` is by split, and `split` chooses."""
    rows = {name: _enough(labels[name], groups.get(name)) for name in SPLITS}
    true = {name: labels[name][rows[name]] for name in SPLITS}
    counts = np.bincount(np.concatenate(list(true.values())))
    classes = np.count_nonzero(counts)
    most = min(SHUFFLES, max(max(model.tries) for model in answers.values()))
    drawn, epochs = _shuffles(most, *(tuple(true[name].tolist()) for name in SPLITS))

    def part(name: str, predictions: Array) -> Array:
        """What this split adds to the balanced accuracy over both, under each labelling."""
        named = predictions[rows[name]]
        worth = 1 / (classes * counts.take(named, mode="clip").clip(min=1))  # if it is right
        return np.einsum("di,i->d", drawn[name] == named, worth)

    pooled = []
    for model in answers.values():
        runs = []
        for held, test, count in zip(model.validation, model.test, model.tries, strict=True):
            picked = part("validation", held)
            # A guesser also keeps its luckiest epoch.
            picked[1:] = picked[epochs[:, :count]].max(axis=1)
            runs.append(picked + part("test", test))
        pooled.append(np.mean(runs, axis=0).round(12))
    # Each model is held against the luckiest of them all, as by Westfall and Young.
    scores = np.array(pooled)
    null = scores[:, 1:]
    spread = null.std(axis=1, keepdims=True) + 1e-6  # a constant model has none
    z = ((scores - null.mean(axis=1, keepdims=True)) / spread).round(6)
    p_values = (z.max(axis=0) >= z[:, :1]).mean(axis=1)

    found, chance = {}, metrics.guessing(labels[split])
    for (arch, model), both, p_value in zip(answers.items(), pooled, p_values, strict=True):
        own = metrics.balanced_top1(labels[split], getattr(model, split) == labels[split])
        level = LENIENT_LEVEL if both[0] >= (1 + 1 / classes) / 2 else LEVEL
        told = f"balanced accuracy of {own:.1%} on {split} images, against {chance:.1%}"
        if own <= chance + 1e-9 and chance < 1:  # a split of one class can show nothing
            found[arch] = f"it does no better than guessing (a {told})"
        elif p_value > level:
            found[arch] = f"it is not shown to do better than guessing (its {told}, may be luck)"
    return found


@lru_cache(maxsize=2)  # a report asks again for each runtime
def _shuffles(tries: int, *splits: tuple[int, ...]) -> tuple[dict[str, Array], Array]:
    """Each split's (1 + shuffles, images) labels, the real ones first; and one for each try."""
    rng, drawn = np.random.default_rng(0), {}
    for name, own in zip(SPLITS, splits, strict=True):
        drawn[name] = labels = np.tile(np.array(own, np.int32), (1 + SHUFFLES, 1))
        rng.permuted(labels[1:], axis=1, out=labels[1:])
    return drawn, 1 + rng.integers(SHUFFLES, size=(SHUFFLES, tries))


def _enough(labels: Array, groups: Array | None) -> Array:
    """True for the first images of each class. A group's images of one class count as one."""
    units = np.arange(len(labels)) if groups is None else groups
    first = ~pd.DataFrame({"label": labels, "group": units}).duplicated()
    place = first.groupby(labels).cumsum() - 1
    return (first & (place < max(10, MOST_IMAGES * metrics.guessing(labels)))).to_numpy()
