"""What is measured of each model: the figures that a choice rests on, and their uncertainty."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import pandas as pd

from cnnvit import metrics
from cnnvit.analysis.chance import beats_chance
from cnnvit.analysis.comparisons import MEASURES
from cnnvit.analysis.inspection import pass_sample
from cnnvit.analysis.intervals import (
    Sample,
    balanced_sample,
    per_image_sample,
    resampled_ece,
    resampled_sample,
    resamples,
    seed_sample,
)
from cnnvit.analysis.results import TIMING_COLUMNS, timing_figures
from cnnvit.analysis.runs import ScoredRun, StudyRuns, cached
from cnnvit.analysis.selection import COLUMN
from cnnvit.metrics import Array
from cnnvit.study.stages import scaled_variant

HELD_OUT = ("validation", "test")


def criteria_by_run(runs: StudyRuns) -> pd.DataFrame:
    """On the selection's split and in its runtime: a row for each run, indexed by arch.

    Rounded, because a matrix product's last bit differs between CPUs and could tip a digit.
    """
    split, rows = runs.study.selection.split, []
    labels = runs.labels[split, "clean"]
    for arch, records in runs.records.items():
        resampled = _resampled_criteria(runs, arch)
        correct = runs.scores(arch, split=split, variant=runs.variant(arch))
        for place, record in enumerate(records):
            recall = metrics.class_accuracy(labels, correct[place], runs.dataset.classes)
            row = {column: values[place, 0] for column, values in resampled.items()}
            row |= {"balanced": np.nanmean(recall), "worst_recall": np.nanmin(recall)}
            if runs.study.selection.normal is not None:
                row["passed"] = pass_sample(runs, arch, split).per_seed[place]
            row |= {"params": record.completion.params, "macs": record.completion.macs}
            if arch in runs.timed:
                row |= timing_figures(runs.timed[arch][place])
            elif runs.timed:
                row |= dict.fromkeys(TIMING_COLUMNS, np.nan)
            else:
                row |= _screened_figures(runs, record)
            rows.append(row)
    archs = pd.Index([record.job.arch for record in runs.all_records], name="arch")
    return pd.DataFrame(rows, archs, dtype=float).rename(columns={"p50_ms": "latency_ms"}).round(12)


def _screened_figures(runs: StudyRuns, record: ScoredRun) -> dict[str, float]:
    """The speed and the size of the file that would ship, where no run was timed."""
    arch = record.job.arch
    candidate = runs.study.candidate_of(arch)
    if not candidate:
        return {}
    if runs.variant(arch) != "int8":
        return {"p50_ms": candidate.latency_ms, "file_mib": candidate.file_mib}
    export = record.exports["int8"]
    (kept,) = (trial for trial in export.trials if trial.method == export.method)
    return {"p50_ms": kept.latency_ms, "file_mib": export.file_bytes / 2**20}


@cached
def is_above_chance(runs: StudyRuns, arch: str, variant: str) -> bool:
    """Images with a relative in training are left out, since remembering would get them right."""
    correct, labels, units = [], [], []
    for split in HELD_OUT:
        kept, own = runs.unrelated(split), runs.units(split)
        correct.append(runs.scores(arch, split=split, variant=variant)[:, kept])
        labels.append(runs.labels[split, "clean"][kept])
        units.append(None if own is None else own[kept])
    return any(map(len, labels)) and beats_chance(correct, labels, units)


@cached
def balanced_on(runs: StudyRuns, arch: str, split: str, variant: str) -> Sample:
    correct = runs.scores(arch, split=split, variant=variant)
    labels, units = runs.labels[split, "clean"], runs.units(split)
    kept = runs.judged(split) if split == "validation" else np.ones(len(labels), bool)
    return balanced_sample(correct[:, kept], labels[kept], None if units is None else units[kept])


def sample(runs: StudyRuns, measure: str, arch: str) -> Sample:
    """One of `MEASURES` on test images, but for the score and its parts."""
    if measure == "latency_ms":
        return replace(seed_sample(runs.latency_ms(arch)), bounds=(0, np.inf))
    if measure == "latency_ratio":  # a difference of logarithms is a ratio
        return seed_sample(np.log(runs.latency_ms(arch)))
    if measure == "best_epoch":
        epochs = seed_sample([record.completion.best_epoch for record in runs.records[arch]])
        return replace(epochs, bounds=(1, runs.records[arch][0].job.spec.recipe.epochs))
    if measure == "classes_at_zero":
        labels, classes = runs.labels["test", "noise"], runs.dataset.classes
        recalls = [
            metrics.class_accuracy(labels, correct, classes)
            for correct in runs.scores(arch, condition="noise")
        ]
        return replace(seed_sample((np.array(recalls) == 0).sum(axis=1)), bounds=(0, classes))
    return replace(_image_sample(runs, measure, arch), bounds=(0, MEASURES[measure].most))


@cached
def _image_sample(runs: StudyRuns, measure: str, arch: str) -> Sample:
    if measure == "balanced":
        return balanced_on(runs, arch, "test", "base")
    if measure in ("ece", "scaled_ece"):
        variant = "base" if measure == "ece" else scaled_variant("base")
        return resampled_sample(_resampled_ece(runs, arch, "test", variant), runs.units())
    if measure == "corruption":
        scores = runs.corruption_scores(arch)
    elif measure in ("clean", "noise"):
        scores = runs.scores(arch, condition=measure)
    elif measure == "top5":
        scores = runs.scores(arch, "rank") <= 5
    else:
        scores = runs.scores(arch, measure)
    return per_image_sample(scores, runs.units("test", scores.shape[1]))


def score_sample(
    runs: StudyRuns, arch: str, utilities: pd.Series, weights: Mapping[str, float]
) -> Sample:
    """Each run's weighted score, with each utility taken as a line through its mean."""
    resampled = _resampled_criteria(runs, arch)
    total = np.zeros_like(resampled["ece"])
    for criterion, weight in weights.items():
        deviation: Array | float = 0.0  # all seeds have the same size
        if criterion == "latency" and runs.timed:
            latency = runs.latency_ms(arch)[:, None]
            deviation = -utilities[criterion] * (latency / latency.mean() - 1)
        elif criterion not in ("latency", "params"):
            values = resampled[COLUMN[criterion]]
            sign = -1 if criterion == "calibration" else 1
            deviation = sign * (values - values[:, 0].mean())
        total += weight * (utilities[criterion] + deviation)
    found = resampled_sample(total, runs.units(runs.study.selection.split))
    return replace(found, bounds=(0, sum(weights.values())))


def _resampled_criteria(runs: StudyRuns, arch: str) -> dict[str, Array]:
    """Those that depend on the images, each (seeds, 1 + resamples), on the same resamples."""
    split, variant = runs.study.selection.split, runs.variant(arch)
    conditions = ["clean", "noise"] if runs.has_noise else ["clean"]
    if runs.is_corrupted(arch, split, variant):
        conditions.append("corruption")
    found = {name: _resampled_top1(runs, arch, split, variant, name) for name in conditions}
    judged = scaled_variant(variant) if runs.is_scaled else variant
    return found | {"ece": _resampled_ece(runs, arch, split, judged)}


@cached
def _resampled_top1(runs: StudyRuns, arch: str, split: str, variant: str, condition: str) -> Array:
    if condition == "corruption":
        correct = runs.corruption_scores(arch, split, variant)
    else:
        correct = runs.scores(arch, "correct", condition, split, variant)
    images = correct.shape[1]
    return correct @ resamples(images, runs.units(split, images)).T


@cached
def _resampled_ece(runs: StudyRuns, arch: str, split: str, variant: str) -> Array:
    confidence = runs.scores(arch, "confidence", "clean", split, variant)
    correct = runs.scores(arch, "correct", "clean", split, variant)
    return resampled_ece(confidence, correct, runs.units(split))
