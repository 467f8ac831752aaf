"""Each promised rate, simulated where the true rate at any threshold is known."""

import numpy as np
import pytest
from hypothesis import given, strategies as st
from scipy import special, stats
from sklearn.metrics import roc_curve

from cnnvit.analysis.thresholds import (
    defects_needed,
    normal_margins,
    pass_limit,
    pass_rate,
    sure_limit,
    upper_bound,
    weighted_pass_rates,
)

TRIALS = 300
MOST_BROKEN = stats.binom.ppf(0.99, TRIALS, 0.05)


def related(rng, groups, correlation):
    """Standard normal values, alike within a group."""
    shared = rng.standard_normal(groups.max() + 1)[groups]
    return np.sqrt(correlation) * shared + np.sqrt(1 - correlation) * rng.standard_normal(
        len(groups)
    )


def test_the_bound_is_clopper_and_pearsons():
    for errors, count in ((0, 59), (3, 200), (10, 10)):
        exact = stats.binomtest(errors, count, alternative="less").proportion_ci().high
        assert upper_bound(errors / count, count) == pytest.approx(exact)
    assert defects_needed(0.05) == 59


@pytest.mark.parametrize(("size", "correlation"), [(1, 0), (6, 0.5), (6, 1)])
def test_the_misses_stay_under_the_limit(size, correlation):
    rng, groups = np.random.default_rng(0), np.arange(1200) // size
    is_normal = np.arange(1200) >= 900

    def true_rates(known_groups):
        margins = (related(rng, groups, correlation) + 3 * is_normal - 1 for _ in range(TRIALS))
        limits = [pass_limit(each, is_normal, known_groups, 0.05).margin for each in margins]
        return special.ndtr(-1 - np.array(limits))

    missed = true_rates(groups)
    assert (missed > 0.05).sum() <= MOST_BROKEN
    assert missed.mean() > 0.015  # it does not just refuse everything
    if correlation == 1:
        assert (true_rates(np.arange(1200)) > 0.05).sum() > 2 * MOST_BROKEN


@pytest.mark.parametrize(("defects", "is_promised"), [(58, False), (59, True)])
def test_too_few_defects_promise_less_and_none_of_them_passes(defects, is_promised):
    margins = np.random.default_rng(0).standard_normal(100)
    limit = pass_limit(margins, np.arange(100) >= defects, np.arange(100), 0.05)
    assert (limit.miss_rate == 0.05) == is_promised
    assert limit.margin > margins[:defects].max()


def test_no_defect_is_let_through_for_nothing():
    is_normal = np.arange(1000) < 200
    margins = np.where(is_normal, 5, -5) + np.random.default_rng(0).standard_normal(1000)
    assert pass_limit(margins, is_normal, np.arange(1000), 0.05).margin == 0


@pytest.mark.parametrize(
    ("size", "wanted", "is_flat"),
    [(1, None, False), (1, 0.1, False), (1, 0.1, True), (5, None, False), (5, 0.1, True)],
)
def test_the_errors_among_sure_answers_stay_under_the_stated_rate(size, wanted, is_flat):
    """The chance of an error falls from 50% to 0, or is just above the target throughout."""
    rng, groups = np.random.default_rng(0), np.arange(600 * size) // size
    broken, coverages, trials = 0, [], TRIALS // 3
    for _ in range(trials):
        confidence, luck = (special.ndtr(related(rng, groups, 0.9)) for _ in range(2))
        correct = luck > (0.101 if is_flat else 0.5 * (1 - confidence) ** 2)
        limit = sure_limit(confidence, correct, groups, wanted or (1 - correct.mean()) / 2)
        true_rate = 0.101 if is_flat else (1 - limit.confidence) ** 2 / 6
        broken += true_rate > limit.error_rate
        coverages.append((1 - limit.confidence) * limit.is_as_wanted)
    assert broken <= stats.binom.ppf(0.99, trials, 0.05)
    assert is_flat or np.median(coverages) > 0.5


def test_a_faultless_model_keeps_all_its_answers_and_promises_what_its_images_show():
    limit = sure_limit(np.linspace(0.6, 1, 100), np.ones(100, bool), np.arange(100), 0)
    assert limit.confidence == 0.6 and not limit.is_as_wanted
    assert limit.error_rate == pytest.approx(1 - (0.05 / 3) ** (1 / 80))


@given(st.integers(0, 1000), st.sampled_from([0.01, 0.05, 0.25]))
def test_the_pass_rate_is_a_point_of_the_roc_curve(seed, max_miss):
    rng = np.random.default_rng(seed)
    labels = np.arange(90) % 3
    logits = (2 * np.eye(3)[labels] + rng.standard_normal((90, 3))).round(1)  # with ties
    margins = normal_margins(logits, 1)
    assert ((margins > 0) <= (logits.argmax(axis=1) == 1)).all()
    for weights in (np.ones(90), rng.integers(1, 4, 90)):
        missed, passed, _ = roc_curve(
            labels == 1, margins, sample_weight=weights, drop_intermediate=False
        )
        expected = passed[missed <= max_miss + 1e-9].max()
        assert weighted_pass_rates(logits, labels, 1, max_miss, weights[None]) == pytest.approx(
            [expected]
        )
    assert pass_rate(10 * np.eye(3)[labels], labels, 1, max_miss) == 1
    assert pass_rate(np.zeros((90, 3)), labels, 1, max_miss) == 0
