"""A model as an inspector: it passes the normal class, and may miss few images of the others."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pandas as pd

from cnnvit.analysis.intervals import Sample, resampled_sample, resamples, share_interval
from cnnvit.analysis.runs import ScoredRun, StudyRuns
from cnnvit.analysis.thresholds import normal_margins, pass_limit, weighted_pass_rates
from cnnvit.errors import Refusal, nearest
from cnnvit.metrics import Array
from cnnvit.study.schema import Study


class Answers(NamedTuple):
    logits: Array  # (images, classes)
    labels: Array
    groups: Array  # a number that an image shares with its relatives

    def among(self, kept: Array) -> "Answers":
        return Answers(self.logits[kept], self.labels[kept], self.groups[kept])


class Rate(NamedTuple):
    """A share of some images, with its 95% interval. NaN if there are none."""

    share: float
    low: float
    high: float
    images: int

    def __str__(self) -> str:
        return f"{self.share:.1%} (95% interval {100 * self.low:.1f} to {100 * self.high:.1f})"


def rate_of(hits: Array, groups: Array) -> Rate:
    if not len(hits):
        return Rate(np.nan, np.nan, np.nan, 0)
    low, high = share_interval(hits, groups)
    return Rate(float(hits.mean()), low, high, len(hits))


@dataclass(frozen=True)
class Inspection:
    """The threshold is from held-out images, and the rates and the curve from the test images."""

    model: str
    normal: str
    max_miss: float
    promised_miss: float  # above `max_miss` if there were too few held-out defects to show that
    held_out_defects: int
    offsets: list[float]  # added to the logits, they make the normal class the largest if it passes
    predictions: Array  # of the test images, with those offsets
    passed: Rate  # of the normal images
    missed: Rate  # of the others
    curve: pd.DataFrame  # `missed` and `passed` at each `margin`, from the strictest


def normal_class(study: Study, class_names: Sequence[str]) -> int | None:
    """The index of the study's normal class, if it names one. An unknown name is refused."""
    name = study.selection.normal
    if name is None:
        return None
    if name not in class_names:
        raise Refusal(
            f"--normal (selection.normal): the data has no class {name!r}. "
            f"{nearest(name, class_names)}"
        )
    return list(class_names).index(name)


def answers_on(runs: StudyRuns, run: ScoredRun, variant: str, split: str) -> Answers | None:
    """None if the record has no logits. An fp32 file gives those of PyTorch."""
    logits = run.logits.get(("base" if variant == "onnx" else variant, split))
    if logits is None:
        return None
    groups = runs.units(split)
    labels = runs.labels[split, "clean"]
    return Answers(logits, labels, np.arange(len(labels)) if groups is None else groups)


def held_out_answers(runs: StudyRuns, run: ScoredRun, variant: str) -> Answers | None:
    """Those that may set a threshold. Cross-validation gives a frozen model's for every image."""
    if run.folds and variant != "int8":
        return Answers(run.folds.logits, run.folds.labels, run.folds.families)
    answers = answers_on(runs, run, variant, "validation")
    return answers.among(runs.judged("validation")) if answers else None


def inspection(runs: StudyRuns, arch: str) -> Inspection | None:
    """Of the run and the file that `cnnvit export` takes. None without a normal class."""
    return inspect_run(runs, runs.best_run(arch), runs.variant(arch))


def inspect_run(runs: StudyRuns, run: ScoredRun, variant: str) -> Inspection | None:
    normal = normal_class(runs.study, runs.data.classes)
    if normal is None:
        return None
    held = _needed(held_out_answers(runs, run, variant), run)
    max_miss = runs.study.selection.max_miss
    held_margins = normal_margins(held.logits, normal)
    limit = pass_limit(held_margins, held.labels == normal, held.groups, max_miss)

    test = _needed(answers_on(runs, run, variant, "test"), run)
    margins = normal_margins(test.logits, normal)
    is_normal = test.labels == normal
    offsets = np.zeros(runs.dataset.classes)
    offsets[normal] = -limit.margin
    predictions = (test.logits + offsets).argmax(axis=1)
    passes, kept = predictions == normal, runs.judged("test")
    return Inspection(
        model=runs.label(run.job.arch),
        normal=runs.data.classes[normal],
        max_miss=max_miss,
        promised_miss=limit.miss_rate,
        held_out_defects=int(np.count_nonzero(held.labels != normal)),
        offsets=offsets.tolist(),
        predictions=predictions,
        passed=rate_of(passes[kept & is_normal], test.groups[kept & is_normal]),
        missed=rate_of(passes[kept & ~is_normal], test.groups[kept & ~is_normal]),
        curve=_trade_off(margins[kept], is_normal[kept]),
    )


def keeps_promise(runs: StudyRuns, arch: str) -> bool:
    """Whether it has enough held-out defects to show that it misses no more than is allowed."""
    found = inspection(runs, arch)
    return bool(found and found.promised_miss <= found.max_miss)


def _trade_off(margins: Array, is_normal: Array) -> pd.DataFrame:
    images = pd.DataFrame({"margin": margins, "missed": ~is_normal, "passed": is_normal})
    counts = images.groupby("margin").sum().sort_index(ascending=False)
    counts.loc[-np.inf] = 0
    above = counts.cumsum() - counts
    return (above / counts.sum()).reset_index()


def pass_sample(runs: StudyRuns, arch: str, split: str) -> Sample:
    """Of the pass rate at the study's rate of misses. Each resample sets its own threshold."""
    normal = normal_class(runs.study, runs.data.classes)
    assert normal is not None
    kept, units = runs.judged(split), runs.units(split)
    groups = None if units is None else units[kept]
    max_miss = runs.study.selection.max_miss
    rates = []
    for run in runs.records[arch]:
        answers = _needed(answers_on(runs, run, runs.variant(arch), split), run)
        logits, labels, _ = answers.among(kept)
        weights = resamples(len(labels), groups)
        rates.append(weighted_pass_rates(logits, labels, normal, max_miss, weights))
    return replace(resampled_sample(np.stack(rates), groups), bounds=(0, 1))


def _needed(answers: Answers | None, run: ScoredRun) -> Answers:
    if answers is None:
        raise Refusal(
            f"A normal class needs each image's logits, and the record of {run.job.title} lacks "
            "them. `cnnvit run` adds them without training."
        )
    return answers
