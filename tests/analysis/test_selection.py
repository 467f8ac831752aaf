import numpy as np
import pandas as pd
import pytest
from hypothesis import given, strategies as st

from cnnvit.analysis import selection
from cnnvit.analysis.selection import select
from cnnvit.study.load import load_study
from cnnvit.study.schema import Reference, Selection, Weights

RULE = load_study("paper").selection
# Only gaps are known: 5.34 and 7.87 points, about 0.018 of ECE, about 3.3 times the latency.
PUBLISHED = pd.DataFrame(
    {
        "clean": [0.60, 0.60 - 0.0534],
        "noise": [0.04, 0.04 + 0.0787],
        "ece": [0.150, 0.150 - 0.0177],
        "latency_ms": [1.0, 3.345],
        "params": [959_452, 955_236],
    },
    index=["cnn", "vit"],
)


def rule(weights=None, **changes):
    merged = Weights(**{**dict(RULE.weights), **(weights or {})})
    return RULE.model_copy(update={"weights": merged, **changes})


def random_models(seed, count=4):
    rng = np.random.default_rng(seed)
    return pd.DataFrame(rng.uniform(0.1, 1, (count, 5)), list("abcdef"[:count]), PUBLISHED.columns)


def test_the_published_margin_and_its_parts():
    choice = select(PUBLISHED, RULE)
    latency = choice.margin_parts["latency"]
    assert choice.ranking == ["cnn", "vit"]
    assert [round(x, 4) for x in (choice.margin, latency, choice.margin - latency)] == [
        0.0753,
        0.0701,
        0.0052,
    ]


def test_the_published_winner_flips_when_noise_weighs_more():
    with_latency = selection.flips(select(PUBLISHED, RULE))
    without = selection.flips(select(PUBLISHED, rule({"latency": 0})))
    assert with_latency.at["noise", "flips_at"] == pytest.approx(0.59, abs=0.005)
    assert without.at["noise", "flips_at"] == pytest.approx(0.275, abs=0.001)
    assert np.isnan(with_latency.at["latency", "flips_at"])


def test_each_excluded_model_is_told_its_limits():
    choice = select(PUBLISHED, rule(max_params=958_000, max_latency_ms=2))
    assert choice.ranking == []
    assert choice.excluded == {
        "cnn": ["959,452 parameters, over max_params 958,000"],
        "vit": ["3.35 ms, over max_latency_ms 2"],
    }


def test_a_limit_is_inclusive_and_fastest_is_among_the_eligible():
    choice = select(PUBLISHED, rule(max_params=955_236))
    assert choice.utilities["latency"].to_dict() == {"vit": 1}


def test_a_useless_fast_model_reverses_the_pair_unless_references_are_declared():
    three = PUBLISHED.copy()
    three.loc["useless"] = [0.01, 0.01, 0.5, 0.2, 959_452]
    weights = {"clean": 0.25, "noise": 0.40}
    declared = rule(weights, reference=Reference(latency_ms=1, params=955_236))
    assert select(PUBLISHED, rule(weights)).ranking == ["cnn", "vit"]
    assert select(three, rule(weights)).ranking[:2] == ["vit", "cnn"]
    assert select(three, declared).ranking[:2] == ["cnn", "vit"]


@pytest.mark.fault
@given(st.integers(0, 2**16))
def test_with_references_no_new_model_changes_a_score(seed):
    models = random_models(seed).assign(params=lambda t: 1000 * t["params"])
    declared = rule(reference=Reference(latency_ms=0.3, params=300))
    fewer = select(models.iloc[:3], declared).scores
    assert select(models, declared).scores[fewer.index].equals(fewer)


@pytest.mark.fault
@given(st.integers(0, 2**16))
def test_the_winner_really_changes_at_each_flip(seed):
    models = random_models(seed)
    choice = select(models, RULE)

    def winner(criterion, weight):
        rest = (1 - weight) / (1 - choice.weights[criterion])
        weights = {c: weight if c == criterion else w * rest for c, w in choice.weights.items()}
        return select(models, rule(weights)).ranking[0]

    for criterion, weight, at, to in selection.flips(choice).itertuples():
        if np.isnan(at):
            assert winner(criterion, 0) == winner(criterion, 1) == choice.ranking[0]
        else:
            step = 1e-7 * np.sign(at - weight)
            assert winner(criterion, at - step) == choice.ranking[0]
            assert winner(criterion, at + step) == to
        drawn = selection.leads(choice, criterion)
        assert drawn.loc[0.75].idxmax() == winner(criterion, 0.75)


def test_win_rates_by_hand():
    """With two criteria a random weight is uniform, and a wins where 0.3 w > 0.1 (1 - w)."""
    runs = pd.DataFrame({"clean": [0.8, 0.5], "noise": [0.4, 0.5], "params": 1}, ["a", "b"])
    two = RULE.model_copy(update={"weights": Weights(clean=0.5, noise=0.5)})
    wins = selection.acceptability(select(runs, two), runs, two)
    assert wins.loc["a", ["declared", "any"]].tolist() == pytest.approx([1, 0.75], abs=0.02)


def test_win_rates_resample_whole_runs():
    """a loses only if both draws are its bad run."""
    runs = pd.DataFrame({"clean": [0.9, 0.3, 0.5, 0.5], "params": 1}, list("aabb"))
    one = RULE.model_copy(update={"weights": Weights(clean=1)})
    wins = selection.acceptability(select(runs.groupby(level=0).mean(), one), runs, one)
    assert wins.at["a", "declared"] == pytest.approx(0.75, abs=0.02)


def test_the_pareto_set():
    models = PUBLISHED.copy()
    models.loc["twin"] = models.loc["cnn"]
    models.loc["slower"] = models.loc["cnn"] + [0, 0, 0, 0.1, 0]
    assert selection.pareto_set(models) == ["cnn", "vit", "twin"]


def test_without_a_criterion_the_third_model_may_lead():
    figures = pd.DataFrame({"clean": [0.9, 0.6, 0.2], "noise": [0.1, 0.2, 0.3]}, index=[*"abc"])
    choice = select(figures, Selection(weights={"clean": 0.5, "noise": 0.5}))
    assert choice.ranking == ["a", "b", "c"] and choice.leader_without("clean") == "c"
