"""How firm a choice is: against other weights, other runs, and any weights at all."""

import numpy as np
import pandas as pd

from cnnvit.analysis.selection import FIGURE, Choice, utility
from cnnvit.study.schema import Selection

DRAWS = 10_000
CONCENTRATION = 20  # of the weights "near" the declared ones: 0.45 then varies by about 0.11


def flips(choice: Choice) -> pd.DataFrame:
    """For each criterion, the nearest weight at which another model wins, and which.

    Weights are shares of their sum, and the others keep their proportions. NaN: no weight does it.
    """
    weights = pd.Series(choice.weights) / sum(choice.weights.values())
    gaps = choice.utilities.iloc[0] - choice.utilities.iloc[1:]
    rows = {}
    for criterion, weight in weights.items():
        others = weights.drop(criterion)
        rest = gaps[others.index] @ others / others.sum() if len(others) else gaps[criterion]
        # The lead runs in a line from `rest` at weight 0 to the criterion's own gap at weight 1.
        crosses = (rest < 0) | (gaps[criterion] < 0)
        at = (rest / (rest - gaps[criterion]))[crosses]
        rival = (at - weight).abs().idxmin() if len(at) else None
        rows[criterion] = {"weight": weight, "flips_at": at.get(rival, np.nan), "to": rival}
    return pd.DataFrame.from_dict(rows, orient="index")


def leads(choice: Choice, criterion: str) -> pd.DataFrame:
    """Each model's score minus the winner's, as this criterion's weight runs from 0 to 1."""
    others = pd.Series(choice.weights).drop(criterion)
    gaps = choice.utilities - choice.utilities.iloc[0]
    rest = gaps[others.index] @ others / others.sum()
    return pd.DataFrame({w: (1 - w) * rest + w * gaps[criterion] for w in np.arange(41) / 40}).T


def acceptability(choice: Choice, runs: pd.DataFrame, rule: Selection) -> pd.DataFrame:
    """How often each eligible model wins over resampled runs, under three sets of weights.

    `runs` has a row of figures for each run, indexed by arch. Equal scores share the win.
    """
    rng, criteria = np.random.default_rng(0), list(choice.weights)
    means = []
    for arch in choice.ranking:
        own = runs.loc[[arch], [FIGURE[c] for c in criteria]].to_numpy(np.float64)
        means.append(own[rng.integers(len(own), size=(DRAWS, len(own)))].mean(axis=1))
    figures = np.stack(means, axis=-1)  # (draws, criteria, models)
    utilities = np.stack([utility(c, figures[:, i], rule) for i, c in enumerate(criteria)], axis=1)
    declared = np.array(list(choice.weights.values())) / sum(choice.weights.values())
    weights = {
        "declared": np.tile(declared, (DRAWS, 1)),
        "near": rng.dirichlet(CONCENTRATION * declared, DRAWS),
        "any": rng.dirichlet(np.ones(len(criteria)), DRAWS),
    }
    shares = {}
    for name, drawn in weights.items():
        scores = (drawn[..., None] * utilities).sum(axis=1)
        best = scores == scores.max(axis=1, keepdims=True)
        shares[name] = (best / best.sum(axis=1, keepdims=True)).mean(axis=0)
    return pd.DataFrame(shares, index=choice.ranking)


def pareto(goods: pd.DataFrame) -> pd.Series:
    """True for each row that no other equals in every column and beats in one. Higher is better."""
    values = goods.to_numpy()
    beaten = [((values >= row).all(axis=1) & (values > row).any(axis=1)).any() for row in values]
    return ~pd.Series(beaten, index=goods.index, dtype=bool)


def pareto_set(figures: pd.DataFrame) -> list[str]:
    """The models that are undominated on these columns of the selector's figures."""
    signs = [-1 if c in ("ece", "latency_ms", "macs", "params") else 1 for c in figures]
    return list(figures.index[pareto(figures * signs)])
