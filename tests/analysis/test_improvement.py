import numpy as np
import pandas as pd
import pytest

from cnnvit.analysis.improvement import forecast, inseparable_pair, needs_table
from cnnvit.training.curve import learning_curve


def answers(counts):
    """From a confusion matrix."""
    cells = np.repeat(list(np.ndindex(np.shape(counts))), np.ravel(counts), axis=0)
    return pd.DataFrame(cells, columns=["label", "prediction"])


@pytest.mark.parametrize(
    ("counts", "expected"),
    [
        ([[90, 5, 5], [0, 55, 45], [0, 50, 50]], (1, 2, 0.475)),
        ([[90, 5, 5], [0, 85, 15], [0, 15, 85]], None),
        ([[90, 5, 5], [0, 95, 5], [0, 18, 2]], None),  # a rare class, which needs images
        ([[90, 5, 5], [0, 2, 1], [0, 1, 2]], None),  # too few to tell
    ],
)
def test_only_classes_that_nothing_separates_are_to_be_merged(counts, expected):
    assert inseparable_pair(answers(counts)) == expected


def test_a_rare_class_that_is_often_missed_needs_images_most():
    table = needs_table(answers([[980, 10, 10], [120, 180, 0], [6, 0, 14]]))
    assert list(table.index) == [2, 1]
    assert table.to_numpy().tolist() == [[20, 0.3], [300, 0.4]]
    assert needs_table(answers([[90, 5, 5], [0, 55, 45], [0, 50, 50]])).empty


def nearest_mean(features, labels):
    def answer(taught, asked):
        means = np.stack([features[taught][labels[taught] == n].mean(axis=0) for n in range(4)])
        return features[asked] @ means.T - (means**2).sum(axis=1) / 2

    return answer


def test_the_forecasts_range_holds_the_true_gain_of_simulated_tasks():
    rng, held = np.random.default_rng(0), 0
    labels, first = np.arange(6000) % 4, np.arange(400)
    for task in range(20):
        centres = rng.normal(size=(4, 100)) * rng.uniform(0.15, 0.3)
        answer = nearest_mean(centres[labels] + rng.normal(size=(6000, 100)), labels)
        folds = np.array_split(first, 5)
        found = forecast(learning_curve(answer, labels[first], first, folds))
        unseen = np.arange(1000, 6000)
        before, after = (
            (answer(np.arange(count), unseen).argmax(axis=1) == labels[unseen]).mean()
            for count in (320, 640)
        )
        held += found.low <= after - before <= found.high
        assert 0 <= found.low <= found.gain <= found.high < 0.2, task
    assert held >= 16


def test_a_perfect_model_has_a_flat_curve_and_two_families_have_none():
    labels, rows = np.arange(400) % 4, np.arange(400)
    answer = nearest_mean(np.eye(4)[labels], labels)
    found = forecast(learning_curve(answer, labels, rows, np.array_split(rows, 5)))
    assert found.is_flat and found.high < 0.002
    assert forecast(learning_curve(answer, labels, rows // 200, np.array_split(rows, 2))) is None
