"""The floor under every rule: how often it lets a guesser through, and stops a learner."""

import numpy as np
import pandas as pd
import pytest

from cnnvit.analysis.guessing import Answers, guessers, tries


def labelled(validation, test):
    """From each split's count of each class."""
    counts = {"validation": validation, "test": test}
    return {split: np.repeat(np.arange(len(own)), own) for split, own in counts.items()}


def trained(rng, labels, skill=0.0, seeds=1, epochs=1):
    """Knows this share of the images, guesses the rest, and keeps its best validation epoch."""

    def answers(true, *shape):
        guesses = rng.integers(true.max() + 1, size=(*shape, len(true)))
        return np.where(rng.random(guesses.shape) < skill, true, guesses)

    held = answers(labels["validation"], seeds, epochs)
    top1 = (held == labels["validation"]).mean(axis=2)
    counts = tuple(tries(pd.DataFrame({"val_top1": run})) for run in top1)
    return Answers(held[range(seeds), top1.argmax(axis=1)], answers(labels["test"], seeds), counts)


def passing(labels, models=1, repeats=150, **how):
    """The share of studies in which some model passes."""
    rng = np.random.default_rng(0)
    studies = ({str(m): trained(rng, labels, **how) for m in range(models)} for _ in range(repeats))
    return np.mean([len(guessers(answers, labels)) < models for answers in studies])


@pytest.mark.parametrize(
    ("validation", "test", "how", "most"),
    [
        ((16, 16), (40, 40), {"epochs": 30}, 0.03),
        ((20, 20), (10, 10), {"epochs": 50, "seeds": 3}, 0.03),  # mostly the images that picked
        ((8, 8, 8), (15, 15, 15), {"epochs": 8, "models": 6}, 0.03),
        ((30, 2), (76, 4), {"epochs": 8}, 0.06),
        ((2, 2), (4, 4), {"epochs": 8, "models": 4}, 0.06),
    ],
)
def test_guessers_seldom_pass(validation, test, how, most):
    assert passing(labelled(validation, test), **how) <= most


@pytest.mark.parametrize(
    ("validation", "test", "how"),
    [
        ((3, 3), (8, 8), {"skill": 0.9, "epochs": 20}),
        ((30, 2), (76, 4), {"skill": 0.9, "epochs": 8}),
        ((16, 16), (40, 40), {"skill": 0.5, "epochs": 30}),
        ((10,) * 10, (20,) * 10, {"skill": 0.1, "epochs": 10, "seeds": 3}),
    ],
)
def test_learners_seldom_fail(validation, test, how):
    assert passing(labelled(validation, test), repeats=40, **how) >= 0.95


@pytest.mark.parametrize("counts", [((2, 2), (4, 4)), ((30, 2), (76, 4)), ((6, 0), (8, 3))])
def test_perfect_models_pass_on_few_images_and_a_constant_one_never(counts):
    labels = labelled(*counts)
    perfect = Answers(labels["validation"][None], labels["test"][None], (8,))
    constant = Answers(0 * perfect.validation, 0 * perfect.test, (1,))
    models = {**dict.fromkeys("abcdef", perfect), "constant": constant}
    assert list(guessers(models, labels)) == ["constant"]


def test_a_weak_learner_passes_beside_many_guessers():
    rng, labels = np.random.default_rng(0), labelled((20,) * 10, (40,) * 10)
    models = {str(m): trained(rng, labels, skill=0.15 * (m == 0), epochs=5) for m in range(15)}
    assert models.keys() - guessers(models, labels).keys() == {"0"}


def test_a_model_at_chance_on_the_images_that_choose_is_stopped_whatever_the_others_show():
    labels = labelled((10, 10), (50, 50))
    models = {"a": Answers(0 * labels["validation"][None], labels["test"][None], (1,))}
    assert "no better than guessing" in guessers(models, labels)["a"]
    assert guessers(models, labels, "test") == {}
