"""The headline figures of one data set: the choice, and each difference with its interval."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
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
    seed_sample,
    seeds_needed,
)
from cnnvit.analysis.results import TIMING_COLUMNS, results_table, timing_figures
from cnnvit.analysis.selection import FIGURE, Choice, select
from cnnvit.metrics import Array
from cnnvit.study.schema import EXPORTS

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


def compare(samples: Iterable[tuple[str, dict[str, Sample]]]) -> list[Comparison]:
    """On each measure, its leader against each other model, closest first.

    The leader is known only afterwards, so Holm's correction counts every pair.
    """
    pairs = []
    for measure, by_arch in samples:
        sign = 1 if measure in LOWER_IS_BETTER else -1
        ranked = sorted(by_arch, key=lambda arch: sign * by_arch[arch].mean)
        pairs += [(measure, by_arch, a, b, a == ranked[0]) for a, b in combinations(ranked, 2)]
    intervals = [difference(by_arch[a], by_arch[b]) for _, by_arch, a, b, _ in pairs]
    adjusted = holm([interval.p_value for interval in intervals])
    level = ALPHA / max(1, int((adjusted >= ALPHA).sum()))  # what the first open one has to pass
    found = []
    for (measure, by_arch, a, b, shown), interval, p in zip(
        pairs, intervals, adjusted, strict=True
    ):
        if shown:
            first, second = by_arch[a], by_arch[b]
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

    def under(self, runtime: str, hardware: str) -> "Findings":
        """The same runs, with the choice made in another runtime or on other hardware."""
        study = self.evidence.study
        rule = study.selection.model_copy(update={"runtime": runtime, "hardware": hardware})
        return Findings(replace(self.evidence, study=study.model_copy(update={"selection": rule})))

    @cached_property
    def tiers(self) -> dict[str, "Findings"]:
        """Each tier as a study of its own; empty if the study has none."""
        tiers = self.evidence.study.tiers.items()
        return {tier: Findings(self.evidence.among(archs)) for tier, archs in tiers if tier}

    @cached_property
    def unavailable(self) -> dict[str, str]:
        return self.evidence.unavailable(self.evidence.study.selection.runtime)

    def _figures(self, arch: str) -> dict[str, Array]:
        """The selector's figures, each (seeds, 1 + resamples), on the same resampled images."""
        evidence, rule = self.evidence, self.evidence.study.selection
        split, exported = rule.split, rule.runtime in EXPORTS
        variant = rule.runtime if exported and arch not in self.unavailable else "base"
        scores = {
            c: evidence.scores(arch, "correct", c, split, variant) for c in ("clean", "noise")
        }
        if evidence.families(split) and (rule.weights.corruption or not exported):
            scores["corruption"] = evidence.corruption_scores(arch, split, variant)
        figures = {name: cells @ _resamples(cells.shape[1]).T for name, cells in scores.items()}
        figures["ece"] = self._ece(arch, split, variant)
        labels, classes = evidence.labels[split, "clean"], evidence.dataset.classes
        recall = [metrics.class_accuracy(labels, run, classes) for run in scores["clean"]]
        fixed = pd.DataFrame({"worst_recall": np.nanmin(recall, axis=1)})
        fixed["params"] = evidence.records[arch][0].completion.params
        if evidence.timed:
            timings = pd.DataFrame(map(timing_figures, evidence.timed.get(arch, [])))
            timings = timings.reindex(columns=list(TIMING_COLUMNS))
            fixed = fixed.join(timings.rename(columns={"p50_ms": "latency_ms"}))
        ones = np.ones_like(figures["ece"])
        return figures | {name: ones * fixed[[name]].to_numpy(float) for name in fixed}

    def _ece(self, arch: str, split: str = "test", variant: str = "base") -> Array:
        confidence, correct = (
            self.evidence.scores(arch, column, "clean", split, variant)
            for column in ("confidence", "correct")
        )
        return np.stack(list(map(_resampled_ece, confidence.astype(np.float64), correct)))

    @cached_property
    def _selection_figures(self) -> dict[str, dict[str, Array]]:
        return {arch: self._figures(arch) for arch in self.evidence.archs}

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
        return select(self.figures, self.evidence.study.selection, self.unavailable)

    def score_sample(self, arch: str, criteria: Collection[str]) -> Sample:
        """These parts of each run's score, each utility taken as a line through its mean."""
        total = np.zeros_like(self._selection_figures[arch]["ece"])
        for criterion, weight in self.choice.weights.items():
            if criterion not in criteria:
                continue
            values = self._selection_figures[arch][FIGURE[criterion]]
            mean, at_mean = values[:, 0].mean(), self.choice.utilities.at[arch, criterion]
            slopes = {"calibration": -1, "params": 0}
            slope = -at_mean / mean if criterion == "latency" else slopes.get(criterion, 1)
            total += weight * (at_mean + slope * (values - mean))
        return resampled_sample(total)

    def sample(self, measure: str, arch: str) -> Sample:
        """On test images."""
        if measure in ("clean", "noise"):
            return per_image_sample(self.evidence.scores(arch, condition=measure))
        if measure == "corruption":
            return per_image_sample(self.evidence.corruption_scores(arch))
        if measure == "ece":
            return resampled_sample(self._ece(arch))
        if measure == "latency_ms":
            return seed_sample(self.evidence.latency_ms(arch))
        return per_image_sample(self.evidence.scores(arch, measure))

    @cached_property
    def comparisons(self) -> list[Comparison]:
        """The primary comparisons, on test images; the score is on the selection split."""
        evidence, choice = self.evidence, self.choice
        names = [
            "clean",
            "noise",
            *["corruption"] * bool(evidence.families()),
            "ece",
            "nll",
            "brier",
        ]
        samples = {name: {a: self.sample(name, a) for a in evidence.archs} for name in names}
        if evidence.timed and len(evidence.study.seeds) > 1:  # one has no spread to judge it by
            samples["latency_ms"] = {a: self.sample("latency_ms", a) for a in evidence.timed}
        samples["score"] = {a: self.score_sample(a, choice.weights) for a in choice.ranking}
        return compare(samples.items())

    @property
    def winners(self) -> list[str]:
        """The model with the highest score, and those that it ties with."""
        tied = [c.rival for c in self.comparisons if c.measure == "score" and c.is_tie]
        return [*self.choice.ranking[:1], *tied]

    def closest(self, measure: str) -> Comparison | None:
        """The leader on this measure against the runner-up."""
        return next((c for c in self.comparisons if c.measure == measure), None)
