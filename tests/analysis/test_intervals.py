import numpy as np
import pytest
from scipy import stats

import cnnvit
from cnnvit.analysis import intervals
from cnnvit.analysis.comparisons import differences
from cnnvit.analysis.intervals import holm, per_image_sample, seeds_needed


@pytest.mark.parametrize(
    ("seed_deviation", "own_difficulty"), [(0.1, 0.3), (0.02, 0.8), (0.05, 0.5), (0.0, 0.5)]
)
def test_coverage_at_three_seeds(seed_deviation, own_difficulty):
    """Probit models whose true accuracies are known, with seeds or images as the main variation."""
    rng, images, trials, covered = np.random.default_rng(7), 1000, 1500, 0
    scale = np.sqrt(1 + own_difficulty**2 + seed_deviation**2 + 0.5**2)
    truth = stats.norm.cdf(0.3 / scale) - stats.norm.cdf(0.1 / scale)
    for _ in range(trials):
        shared = rng.normal(size=images)
        a, b = (
            skill
            + shared
            + own_difficulty * rng.normal(size=images)
            + seed_deviation * rng.normal(size=(3, 1))
            + 0.5 * rng.normal(size=(3, images))
            > 0
            for skill in (0.3, 0.1)
        )
        interval = cnnvit.difference_interval(a, b)
        covered += interval.low <= truth <= interval.high
    assert 0.92 <= covered / trials <= 0.98


def test_where_only_seeds_vary_it_is_welchs_interval():
    a, b = np.array([0.50, 0.53, 0.58]), np.array([0.41, 0.44, 0.42, 0.49])
    ours = cnnvit.difference_interval(*(np.tile(x[:, None], 20) for x in (a, b)))
    welch = stats.ttest_ind(a, b, equal_var=False)
    assert (ours.low, ours.high) == pytest.approx(welch.confidence_interval())
    assert ours.p_value == pytest.approx(welch.pvalue)


def test_with_one_seed_it_is_the_paired_interval_over_images_and_says_so():
    a, b = np.random.default_rng(0).random((2, 50))
    ours = cnnvit.difference_interval(a[None], b[None])
    assert (ours.low, ours.high) == pytest.approx(stats.ttest_rel(a, b).confidence_interval())
    assert not ours.covers_seeds


def test_seeds_are_not_paired():
    a, b = np.random.default_rng(0).random((2, 3, 50))
    assert cnnvit.difference_interval(a, b[::-1]).low == pytest.approx(
        cnnvit.difference_interval(a, b).low
    )


@pytest.mark.parametrize("b", [np.ones((3, 9)), np.full((3, 10), np.nan), np.ones((2, 3, 10))])
def test_unusable_scores_are_refused(b):
    with pytest.raises(ValueError, match="Need"):
        cnnvit.difference_interval(np.ones((3, 10)), b)


def test_holm_by_hand():
    assert holm([0.01, 0.04, 0.03, 0.005]) == pytest.approx([0.03, 0.06, 0.06, 0.02])


def runs(mean, deviation=0.01):
    return per_image_sample(np.tile(mean + deviation * np.array([[-1], [0], [1]]), 20))


@pytest.mark.parametrize(("deviations", "seeds"), [(2.03, 5), (1.33, 10), (0.5, 64)])
def test_seeds_needed_matches_the_t_tests_power_table(deviations, seeds):
    assert seeds_needed(runs(0.5 + 0.01 * deviations), runs(0.5)) == seeds


def test_a_gap_that_passes_alone_can_be_a_tie_among_many():
    close = {"a": runs(0.525), "b": runs(0.5)}
    (alone,) = differences({"clean": close})
    together = differences(dict.fromkeys(("clean", "noise", "corruption"), close))
    assert not alone.is_tie
    assert all(found.is_tie and found.seeds_needed > 3 for found in together)


def test_the_lower_error_leads():
    (found,) = differences({"ece": {"a": runs(0.5), "b": runs(0.1)}})
    assert (found.leader, found.interval.estimate) == ("b", pytest.approx(-0.4))


@pytest.mark.parametrize(("rare", "recall"), [(4, 0.85), (10, 0.9), (4, 0.5)])
def test_a_rare_class_keeps_the_balanced_interval_honest(rare, recall):
    """Hard images are hard for both models, which are equally good on the large class."""
    rng, labels, covered = np.random.default_rng(0), np.repeat([0, 1], [60, rare]), []
    for _ in range(500):
        hardness = rng.random(len(labels))
        a, b = (
            intervals.balanced_sample(hardness[None] < np.where(labels, own, 0.9), labels)
            for own in (recall, recall - 0.2)
        )
        found = intervals.difference(a, b)
        covered.append(found.low <= 0.1 <= found.high)
    assert np.mean(covered) > 0.93


def test_groups_of_one_image_leave_a_share_its_plain_interval():
    hits = [True] * 9 + [False] * 3
    assert cnnvit.share_interval(hits, range(12)) == pytest.approx((0.468, 0.911), abs=1e-3)
