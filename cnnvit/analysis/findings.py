"""The headline figures of one data set: the verdict, and each difference with its interval."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from functools import cached_property, wraps
from typing import Any, TypeVar, cast

import numpy as np
import pandas as pd

from cnnvit import metrics
from cnnvit.analysis import funnel
from cnnvit.analysis.comparisons import Comparison, compare
from cnnvit.analysis.evidence import Evidence
from cnnvit.analysis.guessing import SPLITS, Answers, guessers, tries
from cnnvit.analysis.intervals import (
    Sample,
    balanced_sample,
    per_image_sample,
    resampled_ece,
    resampled_sample,
    resamples,
    seed_sample,
)
from cnnvit.analysis.results import TIMING_COLUMNS, results_table, timing_figures
from cnnvit.analysis.selection import FIGURE, Choice, select
from cnnvit.analysis.verdict import SAME_COST, Verdict, by_accuracy, by_score
from cnnvit.metrics import Array
from cnnvit.records.timings import noise
from cnnvit.study.datasets import is_other_data
from cnnvit.study.schema import EXPORTS, FROZEN, Selection
from cnnvit.study.stages import scaled_variant

MATCHED = 1.25  # the largest model over the smallest, up to which the published weights make sense
Method = TypeVar("Method", bound=Callable[..., Any])


def _once(method: Method) -> Method:
    """For what depends on the runs and its arguments alone, so that every what-if can share it."""

    @wraps(method)
    def remembered(self: "Findings", *arguments: object) -> Any:
        if (key := (method.__name__, *arguments)) not in self.measured:
            self.measured[key] = method(self, *arguments)
        return self.measured[key]

    return cast(Method, remembered)


@dataclass(frozen=True)
class Findings:
    evidence: Evidence
    as_published: bool = False  # whether it is held against another study's publication
    whole: "Findings | None" = None  # of which this is a tier
    measured: dict[tuple[object, ...], Any] = field(default_factory=dict)

    @cached_property
    def results(self) -> pd.DataFrame:
        return results_table(self.evidence)

    @cached_property
    def _by_figure(self) -> Any:
        return self.results.groupby(["metric", "condition", "variant", "split"])

    def by_seed(self, metric: str, condition: str = "clean", variant: str = "base") -> pd.DataFrame:
        """A test figure of results.csv: a row for each seed, a column for each label."""
        rows = self._by_figure.get_group((metric, condition, variant, "test"))
        table = rows.pivot(index="seed", columns="arch", values="value").rename_axis(
            columns="Model"
        )
        study = self.evidence.study
        return table.loc[list(study.seeds), self.evidence.archs].rename(columns=study.labels)

    def what_if(self, rule: Selection) -> "Findings":
        """The same runs under another rule."""
        study = self.evidence.study.model_copy(update={"selection": rule})
        return replace(self, evidence=replace(self.evidence, study=study))

    def under(self, runtime: str, hardware: str) -> "Findings":
        """The same runs, with the choice made in another runtime or on other hardware."""
        changes = {"runtime": runtime, "hardware": hardware}
        return self.what_if(self.evidence.study.selection.model_copy(update=changes))

    @cached_property
    def tiers(self) -> dict[str, "Findings"]:
        """Each tier as a study of its own; empty if the study has fewer than two."""
        tiers = self.evidence.study.tiers
        return {
            str(tier): replace(self, evidence=self.evidence.among(archs), whole=self)
            for tier, archs in tiers.items()
            if len(tiers) > 1
        }

    @property
    def is_matched(self) -> bool:
        """Whether the models of each tier are near enough in size to be called one budget."""
        sizes = (self.evidence.sizes.loc[archs] for archs in self.evidence.study.tiers.values())
        return all((own.max() <= MATCHED * own.min()).all() for own in sizes)

    @property
    def is_weighted(self) -> bool:
        """Whether the weighted score chooses. If not, balanced accuracy does."""
        study = self.evidence.study
        one_budget = study.budget and not self.tiers and self.is_matched
        return study.selection.has_weights or bool(one_budget)

    @property
    def is_scaled(self) -> bool:
        """Whether calibration is judged as an export has it, and not as a published score does."""
        study = self.evidence.study
        claims = study.published.claims if study.published else ()
        scored = any(c.measure in ("score", "other_parts") for c in claims)
        repeats = scored and not is_other_data(study, [self.evidence.dataset])
        return not (repeats or self.as_published)

    @property
    def chance(self) -> float:
        """The balanced accuracy of guessing, on the selection split."""
        return metrics.guessing(self.evidence.labels[self.evidence.study.selection.split, "clean"])

    @cached_property
    def unavailable(self) -> dict[str, str]:
        return self.evidence.unavailable(self.evidence.study.selection.runtime)

    def _variant(self, arch: str) -> str:
        runtime = self.evidence.study.selection.runtime
        return runtime if runtime in EXPORTS and arch not in self.unavailable else "base"

    @cached_property
    def guessing(self) -> dict[str, str]:
        """The models that no rule may choose, and why."""
        evidence = self.evidence
        if self.whole:
            return {a: why for a, why in self.whole.guessing.items() if a in evidence.records}
        return self._guessers(evidence.study.selection.split, *map(self._variant, evidence.archs))

    @_once
    def _guessers(self, choosing: str, *variants: str) -> dict[str, str]:
        evidence, answers = self.evidence, {}
        for (arch, runs), variant in zip(evidence.records.items(), variants, strict=True):
            held, test = (evidence.scores(arch, "prediction", "clean", s, variant) for s in SPLITS)
            picked = tuple(tries(run.history, len(evidence.study.trials)) for run in runs)
            answers[arch] = Answers(held, test, picked)
        labels = {split: evidence.labels[split, "clean"] for split in SPLITS}
        groups = {split: evidence.groups(split) for split in SPLITS}
        return guessers(answers, labels, choosing, groups)

    def balanced(self, arch: str, split: str = "test", variant: str | None = None) -> Sample:
        """Balanced accuracy, in the selection's runtime unless a variant is named."""
        correct = self.evidence.scores(arch, split=split, variant=variant or self._variant(arch))
        labels, groups = self.evidence.labels[split, "clean"], self.evidence.groups(split)
        return balanced_sample(correct, labels, groups)

    def _figures(self, arch: str) -> dict[str, Array]:
        """The selector's figures, each (seeds, 1 + resamples), on the same resampled images."""
        evidence, rule = self.evidence, self.evidence.study.selection
        split, variant = rule.split, self._variant(arch)
        conditions = [
            "clean",
            "noise",
            *["corruption"] * evidence.is_corrupted(arch, split, variant),
        ]
        figures = {c: self._resampled(arch, split, variant, c) for c in conditions}
        judged = scaled_variant(variant) if self.is_scaled else variant
        figures["ece"] = self._ece(arch, split, judged)
        labels, classes = evidence.labels[split, "clean"], evidence.dataset.classes
        runs = evidence.scores(arch, split=split, variant=variant)
        recall = [metrics.class_accuracy(labels, run, classes) for run in runs]
        fixed = pd.DataFrame({"worst_recall": np.nanmin(recall, axis=1)})
        fixed["balanced"] = np.nanmean(recall, axis=1)
        fixed["params"] = evidence.records[arch][0].completion.params
        fixed["macs"] = evidence.records[arch][0].completion.macs
        if evidence.timed:
            timings = pd.DataFrame(map(timing_figures, evidence.timed.get(arch, [])))
            timings = timings.reindex(columns=list(TIMING_COLUMNS))
            fixed = fixed.join(timings.rename(columns={"p50_ms": "latency_ms"}))
        elif evidence.screening and not evidence.study.is_timed:
            cost = evidence.screening.models[evidence.study.on_shelf(arch)].cost.figures
            fixed = fixed.assign(latency_ms=cost["latency_ms"], file_mib=cost["file_mib"])
        ones = np.ones_like(figures["ece"])
        return figures | {name: ones * fixed[[name]].to_numpy(float) for name in fixed}

    @_once
    def _resampled(self, arch: str, split: str, variant: str, condition: str) -> Array:
        evidence = self.evidence
        if condition == "corruption":
            cells = evidence.corruption_scores(arch, split, variant)
        else:
            cells = evidence.scores(arch, "correct", condition, split, variant)
        return cells @ resamples(cells.shape[1], evidence.groups(split, cells.shape[1])).T

    @_once
    def _ece(self, arch: str, split: str, variant: str) -> Array:
        confidence, correct = (
            self.evidence.scores(arch, column, "clean", split, variant)
            for column in ("confidence", "correct")
        )
        return resampled_ece(confidence, correct, self.evidence.groups(split))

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
        """Who is eligible, and their weighted scores. Only `verdict` says whom to choose."""
        return select(self.figures, self.evidence.study.selection, self.guessing | self.unavailable)

    @property
    def costs(self) -> pd.DataFrame:
        """The columns of `figures` that can say which model is cheaper."""
        timed = self.evidence.timed
        trusted = timed and not noise(timed)
        return self.figures[[cost for cost in SAME_COST if trusted or cost != "latency_ms"]]

    @cached_property
    def verdict(self) -> Verdict:
        choice, split = self.choice, self.evidence.study.selection.split
        if self.is_weighted:
            scored = [c for c in self.comparisons if c.measure == "score"]
            return by_score(choice, scored, noisy="latency_ms" not in self.costs)
        if self.evidence.screening:
            return self._most_accurate
        # Where a tier has chosen by its score, only its choice goes on.
        tiers = [tier for tier in self.tiers.values() if tier.is_weighted]
        beaten = {a for tier in tiers for a in tier.evidence.archs if a != tier.verdict.arch}
        samples = {
            arch: self.balanced(arch, split)
            for arch in self.evidence.archs
            if arch not in choice.excluded and arch not in beaten
        }
        found = by_accuracy(samples, self.costs, self.chance, choice.excluded)
        # Winning across the tiers does not settle a tie within one.
        within = [a for tier in tiers if tier.verdict.arch == found.arch for a in tier.verdict.tied]
        return replace(found, tied=list(dict.fromkeys([*found.tied, *within])))

    @cached_property
    def contenders(self) -> dict[str, Sample]:
        """In a funnel, each model that went through the whole screen, and each fine-tuned one."""
        evidence, screening = self.evidence, self.evidence.screening
        assert screening
        screened = [arch for arch, own in screening.models.items() if own.correct]
        found = {arch + FROZEN: funnel.sample(screening, arch) for arch in screened}
        for arch in evidence.archs:
            if arch not in found or self._variant(arch) != "base":
                held = evidence.scores(arch, split="validation", variant=self._variant(arch))
                found[arch] = funnel.sample(screening, evidence.study.on_shelf(arch), held)
        return found

    @cached_property
    def cheapest(self) -> Verdict:
        """In a funnel, the cheapest of the finalists that tie with the most accurate."""
        evidence, excluded = self.evidence, self.choice.excluded
        samples = {arch: self.contenders[arch] for arch in evidence.archs if arch not in excluded}
        costs = self.figures if not evidence.study.is_timed else self.costs
        return by_accuracy(samples, costs, self.chance, excluded)

    @property
    def _most_accurate(self) -> Verdict:
        """A funnel's limits have said what may be spent. In a draw the frozen one comes first."""
        found = self.cheapest
        best = found.comparisons[0].leader if found.comparisons else found.arch
        return replace(found, arch=best, cheapest_in=[])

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
        return resampled_sample(total, self.evidence.groups(self.evidence.study.selection.split))

    def sample(self, measure: str, arch: str) -> Sample:
        """On test images."""
        evidence = self.evidence
        if measure == "balanced":
            return self.balanced(arch, variant="base")
        if measure in ("ece", "scaled_ece"):
            variant = "base" if measure == "ece" else scaled_variant("base")
            return resampled_sample(self._ece(arch, "test", variant), evidence.groups())
        if measure == "latency_ms":
            return seed_sample(evidence.latency_ms(arch))
        if measure == "corruption":
            scores = evidence.corruption_scores(arch)
        elif measure in ("clean", "noise"):
            scores = evidence.scores(arch, condition=measure)
        elif measure == "top5":
            scores = evidence.scores(arch, "rank") <= 5
        else:
            scores = evidence.scores(arch, measure)
        return per_image_sample(scores, evidence.groups("test", scores.shape[1]))

    @cached_property
    def comparisons(self) -> list[Comparison]:
        """The primary comparisons, on test images; the score is on the selection split."""
        evidence, choice = self.evidence, self.choice
        ece = "scaled_ece" if self.is_scaled else "ece"
        names = ["clean", *["balanced"] * bool(evidence.majority_share), "noise"]
        names += [*["corruption"] * bool(evidence.families()), ece, "nll", "brier"]
        samples = {name: {a: self.sample(name, a) for a in evidence.archs} for name in names}
        for arch in self.guessing:  # whoever knows nothing is easily well calibrated
            del samples[ece][arch]
        if evidence.timed and len(evidence.study.seeds) > 1:  # one has no spread to judge it by
            samples["latency_ms"] = {a: self.sample("latency_ms", a) for a in evidence.timed}
        if self.is_weighted:
            samples["score"] = {a: self.score_sample(a, choice.weights) for a in choice.ranking}
        return compare(samples.items())

    def closest(self, measure: str) -> Comparison | None:
        """The leader on this measure against the runner-up."""
        return next((c for c in self.comparisons if c.measure == measure), None)
