"""Thresholds that keep a rate of errors under a limit with 95% confidence.

They are set on held-out answers. tests/analysis/test_thresholds.py simulates each promise.
"""

from dataclasses import dataclass

import numpy as np
from scipy import special

from cnnvit.metrics import Array

RISK = 0.05  # that a promise does not hold
# A search goes down the answers from the most confident, and must stop at its first failure. It
# starts at each of these shares, so that one early mistake does not end it. They share the risk.
STARTS = (0.15, 0.45, 0.8)
STEPS = 100
GAP = 1e-4  # between a threshold and the logit that it must keep out, well above rounding errors


def effective_count(groups: Array) -> float:
    """Kish's count of these images. It holds even if a group's images all get the same answer."""
    sizes = np.unique(groups, return_counts=True)[1]
    return float(sizes.sum() ** 2 / (sizes**2).sum())


def upper_bound(rate: Array | float, count: float, risk: float = RISK) -> Array:
    """Clopper and Pearson's, for the true rate behind one that was seen among `count` images."""
    errors = np.asarray(rate) * count
    return np.where(errors < count, special.betaincinv(errors + 1, count - errors, 1 - risk), 1.0)


@dataclass(frozen=True)
class SureLimit:
    """Answers of at least this `confidence` are wrong less often than `error_rate`."""

    confidence: float
    error_rate: float  # above `wanted` if the held-out images cannot show that
    wanted: float

    @property
    def is_as_wanted(self) -> bool:
        return self.error_rate <= self.wanted


def sure_limit(confidence: Array, correct: Array, groups: Array, wanted: float) -> SureLimit:
    """The lowest confidence at which the errors stay under `wanted`, or the nearest to that."""
    descending = np.sort(confidence)[::-1]
    shares = np.arange(1, STEPS + 1) / STEPS
    thresholds = descending[np.ceil(shares * len(descending)).astype(int) - 1]
    bounds = np.empty(STEPS)
    for step, threshold in enumerate(thresholds):
        kept = confidence >= threshold
        count = effective_count(groups[kept])
        bounds[step] = upper_bound(1 - correct[kept].mean(), count, RISK / len(STARTS))

    starts = np.searchsorted(shares, STARTS)
    error_rate = max(wanted, bounds[starts].min())
    last = max(start for start in starts if bounds[start] <= error_rate)
    while last + 1 < STEPS and bounds[last + 1] <= error_rate:
        last += 1
    return SureLimit(float(thresholds[last]), float(error_rate), wanted)


def normal_margins(logits: Array, normal: int) -> Array:
    """How far each image's logit of the normal class lies above its highest other one."""
    exact = logits.astype(np.float64)
    return exact[:, normal] - np.delete(exact, normal, axis=1).max(axis=1)


def pass_rate(logits: Array, labels: Array, normal: int, max_miss: float) -> float:
    """The share of the normal images that pass while `max_miss` of the others do, on these."""
    weights = np.ones((1, len(labels)))
    return float(weighted_pass_rates(logits, labels, normal, max_miss, weights)[0])


def weighted_pass_rates(
    logits: Array, labels: Array, normal: int, max_miss: float, weights: Array
) -> Array:
    """`pass_rate` for each row of (resamples, images) weights. It is 0 without normal images."""
    margins = normal_margins(logits, normal)
    is_normal = labels == normal
    order = np.lexsort((is_normal, -margins))  # of equal margins, the misses come first
    missed = np.cumsum(weights[:, order] * ~is_normal[order], axis=1)
    is_allowed = missed <= (max_miss + 1e-9) * missed[:, -1:]
    of_normal = weights[:, order] * is_normal[order]
    return (of_normal * is_allowed).sum(axis=1) / of_normal.sum(axis=1).clip(min=1e-12)


@dataclass(frozen=True)
class PassLimit:
    """Images above this `margin` pass as normal, and under `miss_rate` of the defects do."""

    margin: float
    miss_rate: float  # above the rate that was asked for, if there are too few defects to show that


def pass_limit(margins: Array, is_normal: Array, groups: Array, max_miss: float) -> PassLimit:
    """The lowest margin that keeps the misses under `max_miss`, or else one that misses none."""
    defects = np.sort(margins[~is_normal])[::-1]
    if not len(defects):
        return PassLimit(0.0, 1.0)
    misses = np.arange(len(defects))
    bounds = upper_bound(misses / len(defects), effective_count(groups[~is_normal]))
    allowed = misses[bounds <= max_miss].max(initial=0)
    margin = defects[allowed] + GAP
    # Going below the model's own boundary misses defects, so it must pass a normal image more.
    lowest_passed = margins[is_normal & (margins > margin)].min(initial=np.inf)
    margin = max(margin, min(0, lowest_passed - GAP))
    return PassLimit(float(margin), float(max(max_miss, bounds[0])))


def defects_needed(max_miss: float) -> int:
    """The fewest held-out defects, none of them missed, that show a rate under `max_miss`."""
    return int(np.ceil(np.log(RISK) / np.log1p(-max_miss)))
