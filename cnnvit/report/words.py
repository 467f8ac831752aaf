"""The names and phrases that every section shares."""

from collections.abc import Iterable
from typing import Any

import pandas as pd

from cnnvit import metrics
from cnnvit.analysis.comparisons import MEASURES
from cnnvit.metrics import Array
from cnnvit.records.formats import TimingRecord
from cnnvit.study.recipe import Recipe

CRITERIA = {
    "clean": "clean accuracy",
    "noise": "noisy accuracy",
    "corruption": "corruption accuracy",
    "calibration": "calibration",
    "latency": "latency",
    "params": "size",
}
RUNTIMES = {
    "eager": "eager PyTorch",
    "cuda-graph": "a CUDA graph",
    "onnx": "ONNX Runtime fp32",
    "int8": "ONNX Runtime int8",
}
MIB_A_PARAMETER = 4 / 2**20
CONDITIONS = {"clean": "Clean", "noise": "Noisy"}
CLEAN, NOISY = MEASURES["clean"].title, MEASURES["noise"].title


def where(timing: TimingRecord) -> str:
    return f"in {RUNTIMES[timing.runtime]} on {timing.hardware}"


def against_guessing(labels: Array) -> str:
    """For uneven classes, where top-1 alone misleads; empty for even ones."""
    if not (share := metrics.majority_share(labels)):
        return ""
    return (
        f"The classes are uneven: always naming the largest gets {share:.2%} in top-1 (the "
        f"majority baseline), and {metrics.guessing(labels):.2%} in balanced top-1, which counts "
        "every class alike."
    )


def listing(items: Iterable[object]) -> str:
    *most, last = map(str, items)
    return f"{', '.join(most)} and {last}" if most else last


def percent_interval(low: float, high: float) -> str:
    return f"(95% interval {100 * low:.1f} to {100 * high:.1f})"


def settings(recipe: Recipe, **which: Any) -> str:
    """As in "lr 0.003, flip True". `which` is pydantic's `include` or `exclude`."""
    keys = recipe.model_dump(mode="json", exclude_none=True, **which)
    return ", ".join(f"{key} {value}".replace("'", "") for key, value in keys.items())


def side_by_side(tables: dict[str, pd.DataFrame]) -> pd.DataFrame:
    """Tables by condition -> one, with columns such as "CNN, clean"."""
    return pd.concat([t.add_suffix(f", {title.lower()}") for title, t in tables.items()], axis=1)
