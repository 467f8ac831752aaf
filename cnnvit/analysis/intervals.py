"""Intervals for a difference between two models, when both seeds and test images vary.

An adaptation of the Obuchowski-Rockette-Hillis method: docs/methods.md has the formulas.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache

import numpy as np
from numpy.typing import ArrayLike
from scipy import special  # scipy.stats takes three times as long to import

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
    freedom: float = np.inf  # the most degrees that so few groups allow
    bounds: tuple[float, float] = (-np.inf, np.inf)  # of what one model can have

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


def _freedom(groups: Array | None, weights: Array | None = None) -> float:
    """One less than Kish's effective count, which large groups lower."""
    if groups is None:
        return np.inf
    sizes = np.bincount(np.unique(groups, return_inverse=True)[1], weights)
    return max(1, sizes.sum() ** 2 / (sizes**2).sum() - 1)


def _stratified_sample(cells: Array, labels: Array, groups: Array) -> Sample:
    """Of the mean over classes. A column is a group: that mean, moved by the group's deviations
    from its classes' means, and scaled so that the columns' variance is the jackknife's."""
    own, weights, counts = (
        np.unique(groups, return_inverse=True)[1],
        balancing(labels),
        np.bincount(labels),
    )
    _, cell, sizes = np.unique(own * len(counts) + labels, return_inverse=True, return_counts=True)
    rest = np.maximum(1, counts[labels] - sizes[cell]) / counts[labels]  # of its class, without it
    moves = [
        np.bincount(own, weights * (row - np.bincount(labels, row)[labels] / counts[labels]) / rest)
        for row in cells
    ]
    means, units = cells @ weights / len(own), max(2, own.max() + 1)
    columns = means[:, None] + np.resize(moves, (len(cells), units)) * (units - 1) / len(own)
    return replace(_sample(means, columns, units), freedom=_freedom(groups, weights))


def per_image_sample(scores: ArrayLike, groups: Array | None = None) -> Sample:
    """From (seeds, images) scores whose mean is the figure of interest."""
    cells = np.atleast_2d(np.asarray(scores, dtype=np.float64))
    if cells.ndim != 2 or len(cells) < 1 or cells.shape[1] < 2 or not np.isfinite(cells).all():
        raise ValueError(f"Need finite (seeds, images) scores of 2 or more images: {cells.shape}")
    if groups is not None:
        return _stratified_sample(cells, np.zeros(cells.shape[1], int), groups)
    return _sample(cells.mean(axis=1), cells, cells.shape[1])


def balanced_sample(correct: Array, labels: Array, groups: Array | None = None) -> Sample:
    """Of balanced accuracy. A few images of a rare class often get the same answer from every run,
    and then show no variance. So one more of them is allowed to go either way."""
    if groups is None and not majority_share(labels):
        return replace(per_image_sample(correct * balancing(labels)), bounds=(0, 1))
    counts = np.unique(labels, return_counts=True)[1]
    cells, units = np.atleast_2d(correct).astype(float), np.arange(len(labels))
    found = _stratified_sample(cells, labels, units if groups is None else groups)
    return replace(found, unseen=(len(counts) * (counts.min() + 1.0)) ** -2, bounds=(0, 1))


def resampled_sample(values: Array, groups: Array | None = None) -> Sample:
    """For a figure that is no mean, such as ECE: (seeds, 1 + resamples), the real value first."""
    return replace(_sample(values[:, 0], values[:, 1:], 1), freedom=_freedom(groups))


@cache
def _draws(units: int) -> Array:
    drawn = np.random.default_rng(0).integers(units, size=(RESAMPLES, units))
    return np.stack([np.ones(units), *(np.bincount(row, minlength=units) for row in drawn)]) / units


def resamples(images: int, groups: Array | None = None) -> Array:
    """(1 + resamples, images) weights that sum to 1: the images as they are, then resampled."""
    if groups is None:
        return _draws(images)
    names, own = np.unique(groups, return_inverse=True)
    weights = _draws(len(names))[:, own]
    return weights / weights.sum(axis=1, keepdims=True)


def resampled_ece(confidence: Array, correct: Array, groups: Array | None = None) -> Array:
    """Two (seeds, images) arrays -> (seeds, 1 + resamples)."""
    gaps = correct - confidence.astype(np.float64)
    by_bin = gaps[..., None] * np.eye(ECE_BINS)[width_bins(confidence)]
    return np.abs(resamples(correct.shape[1], groups) @ by_bin).sum(axis=-1)


def share_interval(hits: ArrayLike, groups: ArrayLike | None = None) -> tuple[float, float]:
    """Wilson's 95% interval for one run's share of hits; NaN without any image.

    Where images share a group, they count as fewer by their design effect, as by Korn and Graubard.

    >>> [round(end, 3) for end in cnnvit.share_interval([True] * 9 + [False])]
    [0.596, 0.982]
    """
    hits = np.asarray(hits, np.float64)
    count = float(len(hits))
    if not count:
        return np.nan, np.nan
    share, z = hits.mean(), special.ndtri(1 - ALPHA / 2)
    if groups is not None and len(set(np.asarray(groups))) < count:
        groups = np.asarray(groups)
        sample = _stratified_sample(hits[None], np.zeros(len(hits), int), groups)
        variance = sample.columns.var(ddof=1) / sample.images
        fewer = share * (1 - share) / variance if variance else len(set(groups))
        count = min(fewer, count)
        z = special.stdtrit(max(sample.freedom, 4), 1 - ALPHA / 2)
    reach = z * np.sqrt(count * share * (1 - share) + z**2 / 4)
    low, high = ((count * share + z**2 / 2 + side * reach) / (count + z**2) for side in (-1, 1))
    return float(max(0, low)), float(min(1, high))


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
    freedom = min(freedom, a.freedom, b.freedom)
    estimate, error = a.mean - b.mean, float(np.sqrt(variance))
    reach = float(special.stdtrit(freedom, 1 - ALPHA / 2)) * error
    p_value = 2 * special.stdtr(freedom, -abs(estimate) / error) if error else estimate == 0
    covers_seeds = all(freedom for _, freedom in terms)
    low = max(estimate - reach, a.bounds[0] - b.bounds[1])
    high = min(estimate + reach, a.bounds[1] - b.bounds[0])
    return Interval(estimate, low, high, float(p_value), covers_seeds)


def mean_interval(a: Sample) -> Interval:
    """Of one model's own mean."""
    zero = Sample(np.zeros(2), np.zeros_like(a.columns), 0.0, a.images, bounds=(0, 0))
    return difference(a, zero)


def difference_interval(a: ArrayLike, b: ArrayLike, groups: ArrayLike | None = None) -> Interval:
    """The 95% interval for mean(a) - mean(b), from two (seeds, images) arrays of per-image scores.

    Both cover the same images in the same order. Seeds are not paired, and their counts may differ.
    `groups` names each image's group, such as its patient, which is then the unit.

    >>> interval = cnnvit.difference_interval([[1, 1, 1, 0], [1, 1, 1, 1]], [[1, 0, 0, 0]])
    >>> interval.estimate, interval.covers_seeds
    (0.625, False)
    """
    own = None if groups is None else np.asarray(groups)
    return difference(per_image_sample(a, own), per_image_sample(b, own))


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
    freedom = np.minimum(variance**2 * (seeds - 1) / (va**2 + vb**2), min(a.freedom, 1e6))
    shift = abs(a.mean - b.mean) / np.sqrt(variance)
    enough = special.nctdtr(freedom, -shift, special.stdtrit(freedom, alpha / 2)) >= POWER
    return int(seeds[enough][0]) if enough.any() else None
