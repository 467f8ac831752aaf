"""The headline figures of one data set: the choice, and each difference with its interval."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import combinations

import numpy as np
import pandas as pd

from cnnvit import metrics
from cnnvit.analysis.evidence import Evidence
from cnnvit.analysis.intervals import (
    ALPHA,
    Interval,
    Sample,
    difference,
    holm,
    per_image_sample,
    resampled_sample,
    seeds_needed,
)
from cnnvit.analysis.results import results_table
from cnnvit.analysis.selection import FIGURE, Choice, select
from cnnvit.metrics import Array

RESAMPLES = 200
LOWER_IS_BETTER = ("ece", "nll", "brier", "latency_ms")


@dataclass(frozen=True)
class Comparison:
    """`interval` is for `leader` minus `rival`."""

    measure: str
    leader: str
    rival: str
    means: tuple[float, float]
    interval: Interval
    holm_p: float
    seeds_needed: int | None

    @property
    def is_tie(self) -> bool:
        return self.holm_p >= ALPHA


def compare(samples: dict[str, dict[str, Sample]]) -> list[Comparison]:
    """On each measure, its leader against each other model, closest first.

    The leader is known only afterwards, so Holm's correction counts every pair.
    """
    pairs = []
    for measure, by_arch in samples.items():
        sign = 1 if measure in LOWER_IS_BETTER else -1
        ranked = sorted(by_arch, key=lambda arch: sign * by_arch[arch].mean)
        pairs += [(measure, a, b, a == ranked[0]) for a, b in combinations(ranked, 2)]
    intervals = [difference(samples[m][a], samples[m][b]) for m, a, b, _ in pairs]
    adjusted = holm([interval.p_value for interval in intervals])
    level = ALPHA / max(1, int((adjusted >= ALPHA).sum()))  # what the first open one has to pass
    found = []
    for (measure, a, b, shown), interval, p in zip(pairs, intervals, adjusted, strict=True):
        if shown:
            first, second = samples[measure][a], samples[measure][b]
            needed = seeds_needed(first, second, level) if p >= ALPHA else None
            found.append(Comparison(measure, a, b, (first.mean, second.mean), interval, p, needed))
    return found


@cache
def _resamples(images: int) -> Array:
    """(1 + resamples, images) weights that sum to 1: the images as they are, then resampled."""
    drawn = np.random.default_rng(0).integers(images, size=(RESAMPLES, images))
    counts = [np.ones(images), *(np.bincount(row, minlength=images) for row in drawn)]
    return np.stack(counts) / images


def _resampled_ece(confidence: Array, correct: Array) -> Array:
    by_bin = np.zeros((len(correct), metrics.ECE_BINS))
    by_bin[np.arange(len(correct)), metrics.width_bins(confidence)] = correct - confidence
    return np.abs(_resamples(len(correct)) @ by_bin).sum(axis=1)


@dataclass(frozen=True)
class Findings:
    evidence: Evidence

    @cached_property
    def results(self) -> pd.DataFrame:
        return results_table(self.evidence)

    def by_seed(self, metric: str, condition: str = "clean", variant: str = "base") -> pd.DataFrame:
        """A test figure of results.csv: a row for each seed, a column for each label."""
        keys = self.results[["metric", "condition", "variant", "split"]]
        rows = self.results[(keys == [metric, condition, variant, "test"]).all(axis=1)]
        table = rows.pivot(index="seed", columns="arch", values="value")[self.evidence.archs]
        return table.loc[list(self.evidence.study.seeds)].rename(columns=self.evidence.label)

    def _resampled(self, arch: str, split: str) -> dict[str, Array]:
        """The selector's figures, each (seeds, 1 + resamples), on the same resampled images."""
        evidence = self.evidence
        scores = {c: evidence.scores(arch, "correct", c, split) for c in ("clean", "noise")}
        if evidence.families(split):
            scores["corruption"] = evidence.corruption_scores(arch, split)
        figures = {name: cells @ _resamples(cells.shape[1]).T for name, cells in scores.items()}
        confidence = evidence.scores(arch, "confidence", "clean", split).astype(np.float64)
        figures["ece"] = np.stack(list(map(_resampled_ece, confidence, scores["clean"])))
        ones = np.ones_like(figures["ece"])
        if evidence.timings:
            figures["latency_ms"] = ones * evidence.latency_ms(arch)[:, None]
        return {**figures, "params": ones * evidence.records[arch][0].completion.params}

    @cached_property
    def _selection_figures(self) -> dict[str, dict[str, Array]]:
        split = self.evidence.study.selection.split
        return {arch: self._resampled(arch, split) for arch in self.evidence.archs}

    @cached_property
    def runs(self) -> pd.DataFrame:
        """The selector's figures on the selection split: a row for each run, indexed by arch.

        Rounded, because a matrix product's last bit differs between CPUs and could tip a digit.
        """
        return pd.concat(
            pd.DataFrame({name: values[:, 0] for name, values in figures.items()}).rename(
                index=lambda _, arch=arch: arch
            )
            for arch, figures in self._selection_figures.items()
        ).round(12)

    @cached_property
    def figures(self) -> pd.DataFrame:
        return self.runs.groupby(level=0, sort=False).mean()

    @cached_property
    def choice(self) -> Choice:
        return select(self.figures, self.evidence.study.selection)

    def _score_sample(self, arch: str) -> Sample:
        """Each run's score, with each utility taken as a line through the model's mean."""
        total = np.zeros_like(self._selection_figures[arch]["ece"])
        for criterion, weight in self.choice.weights.items():
            values = self._selection_figures[arch][FIGURE[criterion]]
            mean, at_mean = values[:, 0].mean(), self.choice.utilities.at[arch, criterion]
            slopes = {"calibration": -1, "params": 0}
            slope = -at_mean / mean if criterion == "latency" else slopes.get(criterion, 1)
            total += weight * (at_mean + slope * (values - mean))
        return resampled_sample(total)

    @cached_property
    def comparisons(self) -> list[Comparison]:
        """The primary comparisons, on test images; the score is on the selection split."""
        evidence = self.evidence
        resampled = {arch: self._resampled(arch, "test") for arch in evidence.archs}
        measures: dict[str, Callable[[str], Sample]] = {
            "clean": lambda arch: per_image_sample(evidence.scores(arch)),
            "noise": lambda arch: per_image_sample(evidence.scores(arch, condition="noise")),
            "corruption": lambda arch: per_image_sample(evidence.corruption_scores(arch)),
            "ece": lambda arch: resampled_sample(resampled[arch]["ece"]),
            "nll": lambda arch: per_image_sample(evidence.scores(arch, "nll")),
            "brier": lambda arch: per_image_sample(evidence.scores(arch, "brier")),
            "latency_ms": lambda arch: resampled_sample(resampled[arch]["latency_ms"]),
        }
        if not evidence.families():
            del measures["corruption"]
        if not evidence.timings or len(evidence.study.seeds) == 1:  # no spread to judge it by
            del measures["latency_ms"]
        samples = {name: {a: of(a) for a in evidence.archs} for name, of in measures.items()}
        samples["score"] = {arch: self._score_sample(arch) for arch in self.choice.ranking}
        return compare(samples)

    def closest(self, measure: str) -> Comparison | None:
        """The leader on this measure against the runner-up."""
        return next((c for c in self.comparisons if c.measure == measure), None)
