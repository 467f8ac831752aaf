"""What a model's confidence is worth: reliability, the floor of ECE, and when to abstain.

This is `cnnvit.calibration`. Each function takes a row an image, with `confidence` and `correct`.

>>> images = cnnvit.load_run("paper", "cnn", 11).predictions()
>>> round(cnnvit.calibration.ece_floor(images), 2)
0.01
"""

import numpy as np
import pandas as pd

from cnnvit import metrics
from cnnvit.metrics import Array

FLOOR_DRAWS = 50
COVERAGES = np.arange(2, 101) / 100


def _columns(images: pd.DataFrame) -> tuple[Array, Array]:
    return images["confidence"].to_numpy(), images["correct"].to_numpy(bool)


def reliability(images: pd.DataFrame) -> pd.DataFrame:
    """For each equal-width bin in use: mean confidence, accuracy, and its share of the images."""
    confidence, correct = _columns(images)
    rows = pd.DataFrame({"confidence": confidence.astype(np.float64), "accuracy": correct})
    bins = rows.groupby(metrics.width_bins(confidence))
    return bins.mean().assign(share=bins.size() / len(rows))


def ece_floor(images: pd.DataFrame) -> float:
    """The equal-mass ECE that a perfectly calibrated model with these confidences would show."""
    confidence = images["confidence"].to_numpy()
    rng, bins = np.random.default_rng(0), metrics.mass_bins(confidence)
    draws = (rng.random(len(confidence)) < confidence for _ in range(FLOOR_DRAWS))
    return float(np.mean([metrics.ece(confidence, correct, bins) for correct in draws]))


def risk_coverage(images: pd.DataFrame) -> pd.DataFrame:
    """For each threshold, falling: the share of images answered, and the accuracy on those."""
    confidence, correct = _columns(images)
    order = np.argsort(-confidence, kind="stable")
    threshold, answered = confidence[order], np.arange(1, len(order) + 1)
    last_of_equals = np.append(threshold[1:] != threshold[:-1], True)
    curve = {
        "threshold": threshold,
        "coverage": answered / len(order),
        "accuracy": np.cumsum(correct[order]) / answered,
    }
    return pd.DataFrame(curve)[last_of_equals]


def accuracy_at_coverage(images: pd.DataFrame) -> pd.Series:
    """The accuracy on the most confident 2%, 3%, ... and 100% of the images."""
    curve = risk_coverage(images)
    return pd.Series(np.interp(COVERAGES, curve["coverage"], curve["accuracy"]), COVERAGES)


def threshold_for(images: pd.DataFrame, accuracy: float) -> float:
    """The lowest threshold at which the answered images reach `accuracy`; NaN if none does."""
    curve = risk_coverage(images)
    reached = curve["threshold"][curve["accuracy"] >= accuracy]
    return float(reached.iloc[-1]) if len(reached) else np.nan
