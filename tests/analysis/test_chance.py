"""The floor under every rule: how often it lets a guesser through, and stops a learner."""

import numpy as np
import pytest
from scipy import stats

from cnnvit.analysis.chance import TAIL, beats_chance, least_balanced_accuracy


def passes(rng, labels, family=1, skill=0.0, seeds=1, epochs=1):
    """Knows this share of the images, guesses the rest, and keeps its best validation epoch.

    Each image stands for a family of near copies, which all get its answer.
    """

    def correct(true, *shape):
        guesses = rng.integers(true.max() + 1, size=(*shape, len(true)))
        return (rng.random(guesses.shape) < skill) | (guesses == true)

    held = correct(labels[0], seeds, epochs)
    balanced = held @ (1 / np.bincount(labels[0])[labels[0]])
    scores = [held[range(seeds), balanced.argmax(axis=1)], correct(labels[1], seeds)]
    return beats_chance(
        [own.repeat(family, axis=1) for own in scores],
        [own.repeat(family) for own in labels],
        [np.arange(len(own)).repeat(family) if family > 1 else None for own in labels],
    )


def passing(validation, test, models=1, repeats=150, **how):
    """The share of studies in which some model passes, from each split's count of each class."""
    rng = np.random.default_rng(0)
    labels = [np.repeat(np.arange(len(counts)), counts) for counts in (validation, test)]
    studies = (any(passes(rng, labels, **how) for _ in range(models)) for _ in range(repeats))
    return np.mean(list(studies))


@pytest.mark.parametrize(
    ("validation", "test", "how"),
    [
        ((16, 16), (40, 40), {"epochs": 30}),
        ((20, 20), (20, 20), {"epochs": 10, "models": 3}),
        ((20, 20), (10, 10), {"epochs": 50, "seeds": 3}),  # mostly the images that picked
        ((8, 8, 8), (15, 15, 15), {"epochs": 8, "models": 6}),
        ((30, 2), (76, 4), {"epochs": 8}),
        ((2, 2), (4, 4), {"epochs": 8, "models": 4}),
        ((8, 8), (8, 8), {"epochs": 4, "models": 3, "family": 5}),
    ],
)
def test_guessers_seldom_pass(validation, test, how):
    assert passing(validation, test, **how) <= 0.05


@pytest.mark.parametrize(
    ("validation", "test", "how"),
    [
        ((3, 3), (6, 6), {"skill": 1}),  # what is held out of 60 images
        ((2, 2), (4, 4), {"skill": 1}),
        ((3, 3), (8, 8), {"skill": 0.9, "epochs": 20}),
        ((30, 2), (76, 4), {"skill": 0.9, "epochs": 8}),
        ((16, 16), (40, 40), {"skill": 0.5, "epochs": 30}),
        ((10,) * 10, (20,) * 10, {"skill": 0.1, "epochs": 10, "seeds": 3}),
    ],
)
def test_learners_seldom_fail(validation, test, how):
    assert passing(validation, test, repeats=40, **how) >= 0.95


@pytest.mark.parametrize("right", [0, 1, 23, 40])
def test_on_even_classes_the_interval_is_scipys(right):
    labels, correct = np.arange(40) % 4, np.arange(40) < right
    expected = stats.binomtest(right, 40).proportion_ci(1 - 2 * TAIL).low
    assert least_balanced_accuracy(correct[None], labels) == pytest.approx(expected)


def test_always_naming_the_largest_class_never_passes():
    labels = np.repeat([0, 1], [9900, 100])
    assert not beats_chance([labels[None] == 0] * 2, [labels] * 2, [None, None])
