"""Scores of a classifier's predictions. NumPy alone, summed in float64."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
ECE_BINS = 15
UNEVEN = 1.5  # the largest class over the smallest


def log_softmax(logits: Array, log_prior: Sequence[float] = ()) -> Array:
    """At the classes' real frequencies. `log_prior` is empty unless training evened those out."""
    shifted = logits.astype(np.float64) + np.array(log_prior or 0)
    shifted -= shifted.max(axis=1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True))


def per_image(logits: Array, labels: Array, log_prior: Sequence[float] = ()) -> dict[str, Array]:
    """(images, classes) logits -> the stored columns. `rank` is 1 where the prediction is right.

    The logits alone give the prediction, so that a rare class is not outvoted by its rarity.
    """
    rows = np.arange(len(labels))
    log_p = log_softmax(logits, log_prior)
    p, true = np.exp(log_p), logits[rows, labels][:, None]
    # A tie goes to the lower class index, as in argmax, so rank and prediction always agree.
    ahead = (logits > true) | ((logits == true) & (np.arange(logits.shape[1]) < labels[:, None]))
    return {
        "label": labels.astype(np.int32),
        "prediction": logits.argmax(axis=1).astype(np.int32),
        "rank": (1 + ahead.sum(axis=1)).astype(np.int32),
        "confidence": p[rows, logits.argmax(axis=1)].astype(np.float32),
        "nll": (-log_p[rows, labels]).astype(np.float32),
        "brier": ((p**2).sum(axis=1) - 2 * p[rows, labels] + 1).astype(np.float32),
    }


def top_k(rank: Array, k: int, classes: int) -> float | None:
    """None where there are no more than k classes: every answer would count as right."""
    return float(np.mean(rank <= k)) if classes > k else None


def class_accuracy(labels: Array, correct: Array, classes: int) -> Array:
    """Recall of each class; NaN for a class with no image."""
    counts = np.bincount(labels, minlength=classes)
    hits = np.bincount(labels, weights=correct, minlength=classes)
    return np.divide(hits, counts, out=np.full(classes, np.nan), where=counts > 0)


def guessing(labels: Array) -> float:
    """The balanced accuracy of answers that ignore the image."""
    return 1 / len(np.unique(labels))


def balancing(labels: Array) -> Array:
    """A weight for each image, 1 on average, that makes every class count alike."""
    return len(labels) * guessing(labels) / np.bincount(labels)[labels]


def balanced_top1(labels: Array, correct: Array) -> float:
    """The mean recall of the classes that occur. `correct` is (images,) or (seeds, images)."""
    return float(np.mean(correct * balancing(labels)))


def is_uneven(labels: Array) -> bool:
    """Whether top-1, or a plain loss, would favour a model that ignores the small classes."""
    counts = np.unique(labels, return_counts=True)[1]
    return bool(counts.max() > max(UNEVEN * counts.min(), counts.min() + 1))


def log_prior(labels: Array, classes: int) -> tuple[float, ...]:
    """The logarithm of each class's share of these training labels; empty if they are even."""
    counts = np.bincount(labels, minlength=classes).clip(min=1)
    return tuple(np.log(counts / counts.sum()).tolist()) if is_uneven(labels) else ()


def majority_share(labels: Array) -> float | None:
    """The top-1 of always naming the largest class; None where the classes are about even."""
    counts = np.unique(labels, return_counts=True)[1]
    uneven = counts.max() > max(1.1 * counts.min(), counts.min() + 1)
    return float(counts.max() / len(labels)) if uneven else None


def spread(total: int, count: int | None) -> Array:
    """`count` evenly spaced indices. Images are stored by class, so these are stratified."""
    count = total if count is None else min(count, total)
    return (2 * np.arange(count) + 1) * total // (2 * count)


def macro_f1(labels: Array, predictions: Array) -> float:
    """The mean over classes that occur as a label or as a prediction."""
    either = np.bincount(np.concatenate([labels, predictions]))
    hits = np.bincount(labels[labels == predictions], minlength=len(either))
    return float(np.mean(2 * hits[either > 0] / either[either > 0]))


def width_bins(confidence: Array, bins: int = ECE_BINS) -> Array:
    """Each image's equal-width bin. The last is closed, so confidence 1.0 shares it."""
    return np.minimum((confidence.astype(np.float64) * bins).astype(np.intp), bins - 1)


def mass_bins(confidence: Array, bins: int = ECE_BINS) -> Array:
    """Each image's equal-count bin. Equal confidences share one, so image order plays no part."""
    return np.searchsorted(np.sort(confidence), confidence) * bins // len(confidence)


def ece(confidence: Array, correct: Array, bins: Array | None = None) -> float:
    """Top-label expected calibration error, over `bins` (default: 15 of equal width)."""
    bins = width_bins(confidence) if bins is None else bins
    gaps = np.bincount(bins, weights=correct - confidence.astype(np.float64))
    return float(np.abs(gaps).sum() / len(confidence))
