"""The parts of a selection rule: its limits, the utilities that it weighs, and how firm it is."""

from collections.abc import Mapping

import numpy as np
import pandas as pd

from cnnvit.metrics import Array
from cnnvit.study.schema import Reference, Selection

DRAWS = 10_000
CONCENTRATION = 20  # of the weights "near" the declared ones: 0.45 then varies by about 0.11
# Each criterion, and the column of measured figures behind it.
COLUMN = {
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


def broken_limits(model: Mapping[str, float], rule: Selection) -> list[str]:
    broken = []
    for key, (column, shown) in LIMITS.items():
        limit, value = getattr(rule, key), model.get(column, np.nan)
        if limit is None:
            continue
        if np.isnan(value):
            broken.append(f"no timing to hold against {key} {limit:,.10g}")
        elif key.startswith("min") and value < limit:
            broken.append(f"{shown.format(value)}, under {key} {limit:,.10g}")
        elif key.startswith("max") and value > limit:
            broken.append(f"{shown.format(value)}, over {key} {limit:,.10g}")
    return broken


def utilities(models: pd.DataFrame, reference: Reference | None = None) -> pd.DataFrame:
    """Rows of `report.criteria` -> each criterion on a scale from 0 to 1, where higher is better.

    Accuracies stay as they are, and calibration is 1 - ECE. Latency and size are the best model's
    over each one's own, or the `reference`'s over it, up to 1.

    >>> cnnvit.utilities(cnnvit.load_report("paper").criteria)["params"].round(3).tolist()
    [0.996, 1.0]
    """
    columns = {
        criterion: _utility(criterion, models[column].to_numpy(np.float64), reference)
        for criterion, column in COLUMN.items()
        if column in models
    }
    return pd.DataFrame(columns, index=models.index)


def _utility(criterion: str, figures: Array, reference: Reference | None) -> Array:
    """The models are along the last axis."""
    if criterion == "calibration":
        return 1 - figures
    if criterion not in ("latency", "params"):
        return figures
    if reference:
        return np.minimum(1, getattr(reference, COLUMN[criterion]) / figures)
    return figures.min(axis=-1, keepdims=True, initial=np.inf) / figures


def win_shares(
    runs: pd.DataFrame, weights: Mapping[str, float], reference: Reference | None
) -> pd.DataFrame:
    """How often each model wins over resampled runs: under these weights, near ones, and any.

    `runs` has a row of figures for each run, indexed by arch. Equal scores share the win.
    """
    rng, archs, means = np.random.default_rng(0), list(runs.index.unique()), []
    for arch in archs:
        own = runs.loc[[arch], [COLUMN[name] for name in weights]].to_numpy(np.float64)
        means.append(own[rng.integers(len(own), size=(DRAWS, len(own)))].mean(axis=1))
    figures = np.stack(means, axis=-1)  # (draws, criteria, models)
    values = [_utility(name, figures[:, place], reference) for place, name in enumerate(weights)]

    declared = np.array(list(weights.values())) / sum(weights.values())
    drawn_weights = {
        "declared": np.tile(declared, (DRAWS, 1)),
        "near": rng.dirichlet(CONCENTRATION * declared, DRAWS),
        "any": rng.dirichlet(np.ones(len(weights)), DRAWS),
    }
    shares = {}
    for name, drawn in drawn_weights.items():
        scores = (drawn[..., None] * np.stack(values, axis=1)).sum(axis=1)
        best = scores == scores.max(axis=1, keepdims=True)
        shares[name] = (best / best.sum(axis=1, keepdims=True)).mean(axis=0)
    return pd.DataFrame(shares, index=archs)


def pareto(goods: pd.DataFrame) -> pd.Series:
    """True for each row that no other equals in every column and beats in one. Higher is better.

    >>> criteria = cnnvit.load_report("paper").criteria
    >>> cnnvit.pareto(criteria[["clean", "latency_ms"]] * [1, -1]).to_dict()
    {'cnn': True, 'vit': False}
    """
    values = goods.to_numpy()
    beaten = [((values >= row).all(axis=1) & (values > row).any(axis=1)).any() for row in values]
    return ~pd.Series(beaten, index=goods.index, dtype=bool)
