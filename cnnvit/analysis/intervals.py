"""Intervals for a difference between two models, when both seeds and test images vary.

An adaptation of the Obuchowski-Rockette-Hillis method: docs/methods.md has the formulas.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache

import numpy as np
from numpy.typing import ArrayLike
from scipy import stats

from cnnvit.metrics import ECE_BINS, Array, balancing, majority_share, width_bins

ALPHA = 0.05
POWER = 0.8
MOST_SEEDS = 1000
RESAMPLES = 200


@dataclass(frozen=True)
class Sample:
    """What the interval needs to know of one model's scores."""

    per_seed: Array
    columns: Array  # each image's (or each resample's) mean over seeds
    residual: float  # the mean square that is left without seed and image means
    images: int  # 1 where the columns are resampled statistics, whose variance is already a mean's
    unseen: float = 0  # variance that so few images may fail to show

    @property
    def mean(self) -> float:
        return float(self.per_seed.mean())

    @property
    def seed_variance(self) -> float:
        return float(self.per_seed.var(ddof=1)) if len(self.per_seed) > 1 else 0.0


def _sample(per_seed: Array, cells: Array, images: int) -> Sample:
    columns = cells.mean(axis=0)
    left = cells - columns - cells.mean(axis=1, keepdims=True) + cells.mean()
    freedom = (cells.shape[0] - 1) * (cells.shape[1] - 1)
    return Sample(per_seed, columns, float((left**2).sum() / freedom) if freedom else 0.0, images)


def per_image_sample(scores: ArrayLike) -> Sample:
    """From (seeds, images) scores whose mean is the figure of interest."""
    cells = np.atleast_2d(np.asarray(scores, dtype=np.float64))
    if cells.ndim != 2 or len(cells) < 1 or cells.shape[1] < 2 or not np.isfinite(cells).all():
        raise ValueError(f"Need finite (seeds, images) scores of 2 or more images: {cells.shape}")
    return _sample(cells.mean(axis=1), cells, cells.shape[1])


def balanced_sample(correct: Array, labels: Array) -> Sample:
    """Of balanced accuracy. A few images of a rare class often get the same answer from every run,
    and then show no variance. So one more of them is allowed to go either way."""
    counts = np.unique(labels, return_counts=True)[1]
    unseen = (len(counts) * (counts.min() + 1.0)) ** -2 if majority_share(labels) else 0
    return replace(per_image_sample(correct * balancing(labels)), unseen=unseen)


def resampled_sample(values: Array) -> Sample:
    """For a figure that is no mean, such as ECE: (seeds, 1 + resamples), the real value first."""
    return _sample(values[:, 0], values[:, 1:], 1)


@cache
def resamples(images: int) -> Array:
    """(1 + resamples, images) weights that sum to 1: the images as they are, then resampled."""
    drawn = np.random.default_rng(0).integers(images, size=(RESAMPLES, images))
    counts = [np.ones(images), *(np.bincount(row, minlength=images) for row in drawn)]
    return np.stack(counts) / images


def resampled_ece(confidence: Array, correct: Array) -> Array:
    """Two (seeds, images) arrays -> (seeds, 1 + resamples)."""
    gaps = correct - confidence.astype(np.float64)
    by_bin = gaps[..., None] * np.eye(ECE_BINS)[width_bins(confidence)]
    return np.abs(resamples(correct.shape[1]) @ by_bin).sum(axis=-1)


def seed_sample(per_seed: ArrayLike) -> Sample:
    """For a figure that is taken to vary with the seed alone."""
    return Sample(np.asarray(per_seed, dtype=np.float64), np.zeros(2), 0.0, 1)


@dataclass(frozen=True)
class Interval:
    """A difference, its 95% interval and its two-sided p-value.

    `covers_seeds` is false if a model has one seed: its training variation is then left out.
    """

    estimate: float
    low: float
    high: float
    p_value: float
    covers_seeds: bool


def _image_variance(a: Sample, b: Sample) -> float:
    shared = (a.columns - b.columns).var(ddof=1)
    seen = max(0.0, shared - a.residual / len(a.per_seed) - b.residual / len(b.per_seed))
    return seen / a.images + a.unseen + b.unseen


def difference(a: Sample, b: Sample) -> Interval:
    if len(a.columns) != len(b.columns):
        raise ValueError(f"Need the same images for both: {len(a.columns)} and {len(b.columns)}")
    terms = [(s.seed_variance / len(s.per_seed), len(s.per_seed) - 1) for s in (a, b)]
    variance = sum(v for v, _ in terms) + _image_variance(a, b)
    spread = sum(v**2 / freedom for v, freedom in terms if freedom)
    freedom = variance**2 / spread if spread else len(a.columns) - 1
    estimate, error = a.mean - b.mean, float(np.sqrt(variance))
    reach = float(stats.t.ppf(1 - ALPHA / 2, freedom)) * error
    p_value = 2 * stats.t.sf(abs(estimate) / error, freedom) if error else estimate == 0
    covers_seeds = all(freedom for _, freedom in terms)
    return Interval(estimate, estimate - reach, estimate + reach, float(p_value), covers_seeds)


def mean_interval(a: Sample, least: float = 0, most: float = np.inf) -> Interval:
    """Of one model's own mean. It ends where the possible values do."""
    found = difference(a, Sample(np.zeros(2), np.zeros_like(a.columns), 0.0, a.images))
    return replace(found, low=max(found.low, least), high=min(found.high, most))


def difference_interval(a: ArrayLike, b: ArrayLike) -> Interval:
    """The 95% interval for mean(a) - mean(b), from two (seeds, images) arrays of per-image scores.

    Both cover the same images in the same order. Seeds are not paired, and their counts may differ.

    >>> interval = cnnvit.difference_interval([[1, 1, 1, 0], [1, 1, 1, 1]], [[1, 0, 0, 0]])
    >>> interval.estimate, interval.covers_seeds
    (0.625, False)
    """
    return difference(per_image_sample(a), per_image_sample(b))


def holm(p_values: Sequence[float]) -> Array:
    """Adjusted p-values: those under 0.05 are all right together with 95% confidence."""
    order = np.argsort(p_values, kind="stable")
    adjusted = np.empty(len(order))
    scaled = np.asarray(p_values)[order] * np.arange(len(order), 0, -1)
    adjusted[order] = np.minimum(1, np.maximum.accumulate(scaled))
    return adjusted


def seeds_needed(a: Sample, b: Sample, alpha: float = ALPHA) -> int | None:
    """Seeds for each model that would show a gap of the observed size with 80% power.

    None if no number up to 1,000 would, as when the test set itself is too small.
    """
    seeds = np.arange(max(len(a.per_seed), len(b.per_seed)) + 1, MOST_SEEDS + 1)
    va, vb = a.seed_variance / seeds, b.seed_variance / seeds
    if not (a.seed_variance or b.seed_variance):
        return None
    variance = va + vb + _image_variance(a, b)
    freedom = np.minimum(variance**2 * (seeds - 1) / (va**2 + vb**2), 1e6)
    shift = abs(a.mean - b.mean) / np.sqrt(variance)
    enough = stats.nct.sf(stats.t.ppf(1 - alpha / 2, freedom), freedom, shift) >= POWER
    return int(seeds[enough][0]) if enough.any() else None
