"""The selector: eligibility limits first, then a weighted score, and how firm its choice is."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import pandas as pd

from cnnvit.metrics import Array
from cnnvit.study.schema import Selection

DRAWS = 10_000
CONCENTRATION = 20  # of the weights "near" the declared ones: 0.45 then varies by about 0.11
# Each criterion, and the column of measured figures behind it.
FIGURE = {
    "clean": "clean",
    "noise": "noise",
    "corruption": "corruption",
    "calibration": "ece",
    "latency": "latency_ms",
    "params": "params",
}
# Each limit, its column, and how a figure in that column reads.
LIMITS = {
    "max_params": ("params", "{:,.0f} parameters"),
    "max_latency_ms": ("latency_ms", "{:.3g} ms"),
    "max_p95_ms": ("p95_ms", "a p95 latency of {:.3g} ms"),
    "max_file_mib": ("file_mib", "a file of {:.3g} MiB"),
    "max_memory_mib": ("memory_mib", "{:,.0f} MiB of memory"),
    "min_class_recall": ("worst_recall", "a recall of {:.3g} in its worst class"),
}


@dataclass(frozen=True)
class Choice:
    """`utilities` has a row for each eligible model, best first, and a column a criterion."""

    utilities: pd.DataFrame
    weights: dict[str, float]
    excluded: dict[str, list[str]]  # each ineligible model's broken limits

    @property
    def ranking(self) -> list[str]:
        return list(self.utilities.index)

    @property
    def components(self) -> pd.DataFrame:
        return self.utilities * pd.Series(self.weights)

    @property
    def scores(self) -> pd.Series:
        return self.components.sum(axis=1)

    @property
    def margin_parts(self) -> pd.Series:
        """What each criterion adds to the winner's lead over the runner-up."""
        return self.components.iloc[0] - self.components.iloc[1]

    @property
    def margin(self) -> float:
        return float(self.margin_parts.sum())

    def leader_without(self, criterion: str) -> str:
        return str(self.components.drop(columns=criterion).sum(axis=1).idxmax())


def utility(criterion: str, figures: Array, rule: Selection) -> Array:
    """(..., eligible models) measured figures -> the same shape, from 0 to 1, higher better."""
    if criterion in ("latency", "params"):
        if rule.reference:
            return np.minimum(1, getattr(rule.reference, FIGURE[criterion]) / figures)
        return figures.min(axis=-1, keepdims=True, initial=np.inf) / figures
    return 1 - figures if criterion == "calibration" else figures


def broken_limits(model: Mapping[str, float], rule: Selection) -> list[str]:
    broken = []
    for key, (column, shown) in LIMITS.items():
        if (limit := getattr(rule, key)) is None:
            continue
        value, least = model.get(column, np.nan), key.startswith("min")
        if np.isnan(value):
            broken.append(f"no timing to hold against {key} {limit:,.10g}")
        elif value < limit if least else value > limit:
            side = "under" if least else "over"
            broken.append(f"{shown.format(value)}, {side} {key} {limit:,.10g}")
    return broken


def select(figures: pd.DataFrame, rule: Selection, barred: Mapping[str, str] = {}) -> Choice:
    """`figures` has a row for each model: means over seeds, in the columns of `FIGURE`.

    A criterion without a column is left out, and the other weights are not rescaled.
    `barred` says why a model may not be chosen, whatever its figures.
    """
    limits = {str(arch): broken_limits(row, rule) for arch, row in figures.iterrows()}
    limits |= {arch: [reason] for arch, reason in barred.items()}
    eligible = figures.loc[[arch for arch, broken in limits.items() if not broken]]
    weights = {c: weight for c, weight in rule.weights.used.items() if FIGURE[c] in figures}
    utilities = pd.DataFrame(
        {c: utility(c, eligible[FIGURE[c]].to_numpy(np.float64), rule) for c in weights},
        index=eligible.index,
    )
    order = np.argsort(-(utilities.to_numpy() * list(weights.values())).sum(axis=1), kind="stable")
    return Choice(utilities.iloc[order], weights, {a: why for a, why in limits.items() if why})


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
