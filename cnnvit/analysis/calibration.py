"""What a model's confidence is worth: reliability, the floor of ECE, and when to abstain."""

import numpy as np
import pandas as pd

from cnnvit import metrics
from cnnvit.analysis.evidence import Record
from cnnvit.metrics import Array

FLOOR_DRAWS = 50
COVERAGES = np.arange(2, 101) / 100


def reliability(confidence: Array, correct: Array) -> pd.DataFrame:
    """For each equal-width bin in use: mean confidence, accuracy, and its share of the images."""
    rows = pd.DataFrame({"confidence": confidence.astype(np.float64), "accuracy": correct})
    bins = rows.groupby(metrics.width_bins(confidence))
    return bins.mean().assign(share=bins.size() / len(rows))


def ece_floor(confidence: Array) -> float:
    """The equal-mass ECE that a perfectly calibrated model with these confidences would show."""
    rng, bins = np.random.default_rng(0), metrics.mass_bins(confidence)
    draws = (rng.random(len(confidence)) < confidence for _ in range(FLOOR_DRAWS))
    return float(np.mean([metrics.ece(confidence, correct, bins) for correct in draws]))


def risk_coverage(confidence: Array, correct: Array) -> pd.DataFrame:
    """For each threshold, falling: the share of images answered, and the accuracy on those."""
    order = np.argsort(-confidence, kind="stable")
    threshold, answered = confidence[order], np.arange(1, len(order) + 1)
    last_of_equals = np.append(threshold[1:] != threshold[:-1], True)
    curve = {
        "threshold": threshold,
        "coverage": answered / len(order),
        "accuracy": np.cumsum(correct[order]) / answered,
    }
    return pd.DataFrame(curve)[last_of_equals]


def accuracy_at_coverage(confidence: Array, correct: Array) -> Array:
    curve = risk_coverage(confidence, correct)
    return np.interp(COVERAGES, curve["coverage"], curve["accuracy"])


def threshold_for(confidence: Array, correct: Array, accuracy: float) -> float | None:
    """The lowest threshold at which the answered images reach `accuracy`; None if none does."""
    curve = risk_coverage(confidence, correct)
    reached = curve["threshold"][curve["accuracy"] >= accuracy]
    return float(reached.iloc[-1]) if len(reached) else None


def answering(run: Record, variant: str, accuracy: float) -> tuple[float, float, float]:
    """The threshold from validation images, the share of test images over it, and their accuracy.

    NaN where there is no such threshold, or no such image.
    """
    held, test = (run.scores[variant, split, "clean"] for split in ("validation", "test"))
    threshold = threshold_for(held["confidence"], held["correct"], accuracy) or np.nan
    right = test["correct"][test["confidence"] >= threshold]
    return threshold, len(right) / len(test["correct"]), right.mean() if len(right) else np.nan
