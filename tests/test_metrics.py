import numpy as np
import pandas as pd
import pytest
from hypothesis import given, strategies as st
from scipy.special import softmax
from sklearn import metrics as oracle

from cnnvit import metrics
from cnnvit.analysis import calibration
from cnnvit.evaluation.evaluate import fit_temperature
from cnnvit.records.run import rounded

SEEDS = st.integers(0, 2**16)


def predictions(seed, images=60, classes=7):
    rng = np.random.default_rng(seed)
    return 2 * rng.normal(size=(images, classes)).astype(np.float32), rng.integers(
        classes, size=images
    )


@pytest.mark.fault
@given(SEEDS)
def test_scores_agree_with_scikit_learn(seed):
    logits, labels = predictions(seed)
    got, p, classes = metrics.per_image(logits, labels), softmax(np.float64(logits), 1), range(7)
    assert got["nll"].mean() == pytest.approx(oracle.log_loss(labels, p, labels=classes), 1e-5)
    assert got["brier"] == pytest.approx(((p - np.eye(7)[labels]) ** 2).sum(1), abs=1e-6)
    assert got["confidence"] == pytest.approx(p.max(1))
    for k in (1, 5):
        expected = oracle.top_k_accuracy_score(labels, p, k=k, labels=classes)
        assert metrics.top_k(got["rank"], k, 7) == pytest.approx(expected)
    f1 = oracle.f1_score(labels, got["prediction"], average="macro")
    assert metrics.macro_f1(labels, got["prediction"]) == pytest.approx(f1)
    balanced = oracle.balanced_accuracy_score(labels, got["prediction"])
    assert metrics.balanced_top1(labels, got["rank"] == 1) == pytest.approx(balanced)
    recall = oracle.recall_score(
        labels, got["prediction"], labels=classes, average=None, zero_division=np.nan
    )
    np.testing.assert_allclose(metrics.class_accuracy(labels, got["rank"] == 1, 7), recall)


def test_the_last_bin_is_closed():
    assert metrics.ece(np.array([0.96, 1.0]), np.array([True, False])) == pytest.approx(0.48)


def test_equal_mass_ece_by_hand():
    confidence, correct = np.array([0.9, 0.2, 0.8, 0.3]), np.array([1, 0, 0, 1])
    bins = metrics.mass_bins(confidence, 2)
    assert metrics.ece(confidence, correct, bins) == pytest.approx((0.25 + 0.35) / 2)


def test_top_five_of_five_classes_does_not_apply():
    assert metrics.top_k(np.array([1, 5]), 5, classes=5) is None


def test_equal_logits_are_right_for_one_class_only():
    assert metrics.per_image(np.zeros((3, 3)), np.arange(3))["rank"].tolist() == [1, 2, 3]


def test_the_temperature_undoes_a_known_overconfidence():
    rng = np.random.default_rng(0)
    logits = 2 * rng.normal(size=(20_000, 10))
    labels = (logits + rng.gumbel(size=logits.shape)).argmax(axis=1)  # drawn from their softmax
    assert fit_temperature(2.5 * logits, labels) == pytest.approx(2.5, rel=0.03)


def test_without_a_mistake_no_temperature_is_fitted():
    assert fit_temperature(np.eye(4), np.arange(4)) == 1


def test_the_floor_is_the_sampling_error_of_each_bin():
    confidence = np.random.default_rng(3).uniform(0.2, 1, 10_000)
    deviations = np.sqrt(confidence * (1 - confidence) / (10_000 / 15))
    expected = np.sqrt(2 / np.pi) * deviations.mean()
    assert calibration.ece_floor(pd.DataFrame({"confidence": confidence})) == pytest.approx(
        expected, rel=0.1
    )


def test_reliability_agrees_with_scikit_learn():
    from sklearn.calibration import calibration_curve

    rng = np.random.default_rng(1)
    confidence, correct = rng.random(500), rng.random(500) < 0.6
    accuracy, mean = calibration_curve(correct, confidence, n_bins=15)
    bins = calibration.reliability(pd.DataFrame({"confidence": confidence, "correct": correct}))
    np.testing.assert_allclose([bins["accuracy"], bins["confidence"]], [accuracy, mean])


def test_risk_coverage_and_thresholds_by_hand():
    confidence, correct = np.array([0.6, 0.9, 0.8, 0.8, 0.5]), np.array([1, 1, 1, 0, 0])
    curve = calibration.risk_coverage(pd.DataFrame({"confidence": confidence, "correct": correct}))
    assert curve["coverage"].tolist() == [0.2, 0.6, 0.8, 1]  # equal confidences go together
    assert curve["accuracy"].tolist() == pytest.approx([1, 2 / 3, 0.75, 0.6])
    assert (
        calibration.threshold_for(pd.DataFrame({"confidence": confidence, "correct": correct}), 0.7)
        == 0.6
    )
    assert np.isnan(
        calibration.threshold_for(
            pd.DataFrame({"confidence": confidence, "correct": 0 * correct}), 0.7
        )
    )


def test_stored_scores_keep_their_order_and_their_mean():
    values = np.sort(np.random.default_rng(0).lognormal(size=10_000)).astype(np.float32)
    stored = rounded(values, 8)
    assert rounded(np.float32([0, 1, 1 / 3]), 8).tolist() == [0, 1, 171 / 512]
    assert np.abs(stored / values - 1).max() <= 2**-8 and (np.diff(stored) >= 0).all()
    assert stored.mean(dtype=float) == pytest.approx(values.mean(dtype=float), rel=1e-4)
