import numpy as np
import pandas as pd
import pytest
from hypothesis import given, strategies as st

from cnnvit import pareto, utilities
from cnnvit.analysis.selection import broken_limits, win_shares
from cnnvit.study.load import load_study
from cnnvit.study.schema import Reference, Selection

WEIGHTS = pd.Series(load_study("paper").selection.weights.used)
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


def test_the_published_margin_and_its_parts():
    parts = utilities(PUBLISHED) * WEIGHTS
    gaps = parts.loc["cnn"] - parts.loc["vit"]
    assert [round(gaps.sum(), 4), round(gaps["latency"], 4)] == [0.0753, 0.0701]


def test_each_excluded_model_is_told_its_limits_which_are_inclusive():
    rule = Selection(max_params=955_236, max_latency_ms=1)
    assert {arch: broken_limits(row, rule) for arch, row in PUBLISHED.iterrows()} == {
        "cnn": ["959,452 parameters, over max_params 955,236"],
        "vit": ["3.35 ms, over max_latency_ms 1"],
    }


def test_a_useless_fast_model_reverses_the_pair_unless_references_are_declared():
    three, weights = PUBLISHED.copy(), pd.Series({**WEIGHTS, "clean": 0.25, "noise": 0.4})
    three.loc["useless"] = [0.01, 0.01, 0.5, 0.2, 959_452]
    assert (utilities(PUBLISHED) @ weights).idxmax() == "cnn"
    assert (utilities(three) @ weights).idxmax() == "vit"
    assert (utilities(three, Reference(latency_ms=1, params=955_236)) @ weights).idxmax() == "cnn"


@pytest.mark.fault
@given(st.integers(0, 2**16))
def test_with_references_no_new_model_changes_a_score(seed):
    models = pd.DataFrame(
        np.random.default_rng(seed).uniform(0.1, 1, (4, 5)), None, PUBLISHED.columns
    )
    models["params"] *= 1000
    declared = Reference(latency_ms=0.3, params=300)
    assert utilities(models, declared).head(3).equals(utilities(models.head(3), declared))


def test_win_rates_by_hand():
    """With two criteria a random weight is uniform, and a wins where 0.3 w > 0.1 (1 - w)."""
    runs = pd.DataFrame({"clean": [0.8, 0.5], "noise": [0.4, 0.5]}, ["a", "b"])
    wins = win_shares(runs, {"clean": 0.5, "noise": 0.5}, None)
    assert wins.loc["a", ["declared", "any"]].tolist() == pytest.approx([1, 0.75], abs=0.02)


def test_win_rates_resample_whole_runs():
    """a loses only if both draws are its bad run."""
    runs = pd.DataFrame({"clean": [0.9, 0.3, 0.5, 0.5]}, list("aabb"))
    assert win_shares(runs, {"clean": 1}, None).at["a", "declared"] == pytest.approx(0.75, abs=0.02)


def test_the_pareto_set():
    models = PUBLISHED.copy()
    models.loc["twin"] = models.loc["cnn"]
    models.loc["slower"] = models.loc["cnn"] + [0, 0, 0, 0.1, 0]
    assert pareto(utilities(models)).tolist() == [True, True, True, False]
