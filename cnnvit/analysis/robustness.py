"""Accuracy under noise and corruptions, and where the mistakes go."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from cnnvit import metrics
from cnnvit.analysis.evidence import Evidence
from cnnvit.analysis.intervals import Interval, difference_interval
from cnnvit.metrics import Array
from cnnvit.study.stages import SEVERITIES, family_condition


def crossings(curves: pd.DataFrame) -> list[tuple[float, str, str]]:
    """Each σ, by linear interpolation, at which the lead passes from one arch to another."""
    found, leader = [], curves.iloc[0].idxmax()
    for before, after in zip(curves.index, curves.index[1:], strict=False):
        rival = curves.loc[after].idxmax()
        lead = curves[leader] - curves[rival]
        if lead[after] < 0:
            share = lead[before] / (lead[before] - lead[after])
            found.append((float(before + share * (after - before)), str(leader), str(rival)))
            leader = rival
    return found


def corruption_grid(evidence: Evidence, arch: str) -> pd.DataFrame:
    """Mean top-1: a row for each family, a column for each severity."""
    families = evidence.families()
    cells = {
        level: [
            evidence.scores(arch, condition=family_condition(f, level)).mean() for f in families
        ]
        for level in SEVERITIES
    }
    return pd.DataFrame(cells, index=families)


def class_accuracy(evidence: Evidence, arch: str, condition: str) -> Array:
    """(seeds, classes) on test images."""
    labels, classes = evidence.labels["test", condition], evidence.dataset.classes
    runs = evidence.scores(arch, condition=condition)
    return np.stack([metrics.class_accuracy(labels, correct, classes) for correct in runs])


def by_class(evidence: Evidence, condition: str) -> pd.DataFrame:
    """Mean test top-1 (%): a row for each class, a column for each label."""
    classes = pd.Index(evidence.data.classes, name="Class")
    return evidence.by_model(
        lambda a: 100 * class_accuracy(evidence, a, condition).mean(0), classes
    )


def group_accuracy(evidence: Evidence, condition: str, arch: str) -> pd.Series:
    """Top-1 of the fine class, among each coarse group's test images."""
    groups = np.char.replace(evidence.data.groups or (), "_", " ")[
        evidence.labels["test", condition]
    ]
    return pd.Series(evidence.scores(arch, condition=condition).mean(axis=0)).groupby(groups).mean()


def prediction_shares(evidence: Evidence, arch: str, condition: str) -> Array:
    """(seeds, classes): the share of all test images that a run assigns to each class."""
    runs, classes = evidence.scores(arch, "prediction", condition), evidence.dataset.classes
    return np.stack([np.bincount(run, minlength=classes) / len(run) for run in runs])


def confused_pairs(evidence: Evidence, arch: str, condition: str, count: int) -> pd.DataFrame:
    """The wrong answers that take the largest share of a class's images, over all seeds."""
    predictions = evidence.scores(arch, "prediction", condition)
    labels = np.broadcast_to(evidence.labels["test", condition], predictions.shape).ravel()
    pairs = pd.DataFrame({"label": labels, "prediction": predictions.ravel()})
    counts = pairs[pairs["label"] != pairs["prediction"]].groupby(["label", "prediction"]).size()
    shares = counts.rename("share").reset_index()
    shares["share"] = shares["share"] / np.bincount(labels)[shares["label"]]
    return shares.sort_values("share", ascending=False, kind="stable").head(count)


@dataclass(frozen=True)
class Gain:
    """A model under noise, with BatchNorm statistics from noisy training images."""

    arch: str
    adapted: float
    over_control: Interval  # against statistics from clean training images
    rival: str | None  # the best other model under noise, as trained
    over_rival: Interval | None
    overtakes: str | None  # the rival, if it led before and the interval now puts it behind


def adaptation_gains(evidence: Evidence) -> list[Gain]:
    plain = {arch: evidence.scores(arch, condition="noise") for arch in evidence.archs}
    gains = []
    for arch in (arch for arch in evidence.archs if evidence.has(arch, "bn-adapted")):
        adapted, control = (
            evidence.scores(arch, "correct", "noise", "test", variant).astype(np.float64)
            for variant in ("bn-adapted", "bn-control")
        )
        # Both come from the same weights, so here, unlike between two models, seeds do pair.
        over_control = difference_interval(
            adapted - control, np.zeros_like(control), evidence.groups()
        )
        rival = max((a for a in plain if a != arch), key=lambda a: plain[a].mean(), default=None)
        over_rival = overtakes = None
        if rival:
            over_rival = difference_interval(adapted, plain[rival], evidence.groups())
            if over_rival.low > 0 and plain[rival].mean() > plain[arch].mean():
                overtakes = rival
        gains.append(Gain(arch, adapted.mean(), over_control, rival, over_rival, overtakes))
    return gains
