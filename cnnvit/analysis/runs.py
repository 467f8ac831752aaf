"""A study's runs on one data set, read and checked. Scores have one shape: (seeds, images)."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property, wraps
from typing import Any, TypeVar, cast

import numpy as np
import pandas as pd

from cnnvit.analysis.thresholds import pass_rate
from cnnvit.metrics import Array, balancing, majority_share, spread
from cnnvit.records.formats import Attempt, Completion, DataRecord, ExportRecord
from cnnvit.records.run import Folds, Key
from cnnvit.records.store import Store
from cnnvit.records.timings import Occasion, setting
from cnnvit.study.datasets import DataName, is_other_data
from cnnvit.study.identity import Job
from cnnvit.study.schema import EXPORTS, Selection, Study
from cnnvit.study.stages import SEVERITIES, all_stages, family_condition

MATCHED = 1.25  # the largest model over the smallest, up to which they have one budget
Function = TypeVar("Function", bound=Callable[..., Any])


@dataclass(frozen=True)
class TrainedRun:
    job: Job
    completion: Completion
    history: pd.DataFrame

    @property
    def attempts(self) -> list[Attempt]:
        """Those whose epochs are in the run. If their list was deleted, the last stands in."""
        every, used = self.completion.attempts, set(self.history["attempt"])
        return [attempt for attempt in every if attempt.number in used] or [every[-1]]


@dataclass(frozen=True)
class ScoredRun(TrainedRun):
    scores: dict[Key, dict[str, Array]]  # per-image columns; always `correct`
    temperatures: dict[str, float]  # by variant
    exports: dict[str, ExportRecord]  # by runtime
    folds: Folds | None = None  # of a frozen model
    # By variant and split, where they are stored: (images, classes), without the prior.
    logits: dict[tuple[str, str], Array] = field(default_factory=dict)


@dataclass(frozen=True)
class StudyRuns:
    study: Study
    dataset: DataName
    records: dict[str, list[ScoredRun]]  # by arch, in the study's order
    labels: dict[tuple[str, str], Array]  # by split and condition
    timings: list[Occasion]  # newest first
    notes: list[str]
    trials: dict[str, list[TrainedRun]]  # by arch; empty without a search
    store: Store  # where they were found, and where a baseline's runs would be
    unscaled: bool = False  # whether the score must judge calibration without the temperature
    cache: dict[tuple[object, ...], Any] = field(default_factory=dict, init=False, compare=False)

    @property
    def archs(self) -> list[str]:
        return list(self.records)

    @property
    def all_records(self) -> list[ScoredRun]:
        return [record for records in self.records.values() for record in records]

    @property
    def data(self) -> DataRecord:
        """Names follow the data as it was last read: a folder may have been renamed since."""
        recorded, now = self.all_records[0].completion.data, self.dataset
        names = {"classes": now.class_names, "broken": now.broken} if now.class_names else {}
        return recorded.model_copy(update=names)

    @property
    def majority_share(self) -> float | None:
        """The test top-1 of always naming the largest class; None where the classes are even."""
        return majority_share(self.labels["test", "clean"])

    @property
    def has_noise(self) -> bool:
        return ("test", "noise") in self.labels

    def label(self, arch: object) -> str:
        return self.study.labels[str(arch)]

    def changed(self, **fields: Any) -> "StudyRuns":
        """With other fields but the same scores, so that what was computed of them still holds."""
        other = replace(self, **fields)
        object.__setattr__(other, "cache", self.cache)
        return other

    def under(self, rule: Selection) -> "StudyRuns":
        return self.changed(study=self.study.model_copy(update={"selection": rule}))

    def among(self, archs: list[str]) -> "StudyRuns":
        """As if the study had only these models."""

        def only(by_arch: dict[str, Any]) -> dict[str, Any]:
            return {arch: value for arch, value in by_arch.items() if arch in archs}

        return self.changed(
            study=self.study.model_copy(update={"models": only(self.study.models)}),
            records=only(self.records),
            timings=[only(occasion) for occasion in self.timings if only(occasion)],
            trials=only(self.trials),
        )

    @property
    def is_matched(self) -> bool:
        """Whether the models of each tier are near enough in size to be called one budget."""
        for archs in self.study.tiers.values():
            completions = [self.records[arch][0].completion for arch in archs]
            sizes = np.array([(done.params, done.macs) for done in completions])
            if (sizes.max(axis=0) > MATCHED * sizes.min(axis=0)).any():
                return False
        return True

    @property
    def is_weighted(self) -> bool:
        """Whether the weighted score chooses. If not, balanced accuracy does."""
        one_budget = self.study.budget and len(self.study.tiers) == 1 and self.is_matched
        rule = self.study.selection
        return not rule.normal and (rule.has_weights or bool(one_budget))

    @property
    def is_scaled(self) -> bool:
        """Whether calibration is judged as an export has it, and not as a published score does."""
        claims = self.study.published.claims if self.study.published else ()
        claims_a_score = any(claim.measure in ("score", "other_parts") for claim in claims)
        repeats_it = claims_a_score and not is_other_data(self.study, [self.dataset])
        return not (repeats_it or self.unscaled)

    def scores(
        self,
        arch: str,
        column: str = "correct",
        condition: str = "clean",
        split: str = "test",
        variant: str = "base",
    ) -> Array:
        return np.stack([r.scores[variant, split, condition][column] for r in self.records[arch]])

    def units(self, split: str = "test", images: int | None = None) -> Array | None:
        """Each image's group or family, if there are any; of a subset, if `images` are fewer."""
        units = self.all_records[0].completion.data.families.get(split)
        return np.array(units)[spread(len(units), images)] if units else None

    def unrelated(self, split: str = "test") -> Array:
        """True for each image that has no relative in training."""
        places = np.arange(len(self.labels[split, "clean"]))
        return ~np.isin(places, self.data.with_relative.get(split, ()))

    def judged(self, split: str) -> Array:
        """True for the images that may choose or promise: the unrelated ones, if there are any."""
        kept = self.unrelated(split)
        return kept if kept.any() else ~kept

    def best_run(self, arch: str) -> ScoredRun:
        """The seed that is exported: the best on validation images, by what the study ranks by."""
        rule, labels = self.study.selection, self.labels["validation", "clean"]
        if rule.normal in self.data.classes:
            normal = self.data.classes.index(rule.normal)
            logits = [record.logits["base", "validation"] for record in self.records[arch]]
            rates = [pass_rate(own, labels, normal, rule.max_miss) for own in logits]
            return self.records[arch][np.argmax(rates)]
        weights = balancing(labels)
        accuracies = self.scores(arch, split="validation") @ weights
        return self.records[arch][accuracies.round(9).argmax()]

    def corruptions(self, split: str = "test") -> list[str]:
        return [s.family for s in all_stages(self.study) if s.family and s.split == split]

    def is_corrupted(self, arch: str, split: str, variant: str) -> bool:
        """Whether it was scored under corruptions. An export is only if they had a weight."""
        keys = [(variant, split, family_condition(name, 1)) for name in self.corruptions(split)]
        return any(key in self.records[arch][0].scores for key in keys)

    def corruption_scores(self, arch: str, split: str = "test", variant: str = "base") -> Array:
        """Each image's correctness, averaged over every corruption and severity."""
        names = self.corruptions(split)
        conditions = [family_condition(name, level) for name in names for level in SEVERITIES]
        total = sum(self.scores(arch, "correct", c, split, variant).astype(int) for c in conditions)
        return np.asarray(total) / len(conditions)

    def unavailable(self, asked: str | None = None) -> dict[str, str]:
        """The models that cannot be had in this runtime, or else in their own, and why."""
        reasons, rule = {}, self.study.selection
        for record in reversed(self.all_records):
            arch = record.job.arch
            runtime = asked or self.study.runtime_of(arch)
            if runtime not in EXPORTS:
                continue
            export = record.exports.get(runtime)
            if export is None:
                reasons[arch] = "it has not been exported"
            elif export.failure:
                reasons[arch] = f"with seed {record.job.seed}, {export.failure}"
            elif (runtime, "test", "clean") not in record.scores:
                reasons[arch] = "its file has not been scored"
            elif rule.weights.corruption and not self.is_corrupted(arch, rule.split, runtime):
                reasons[arch] = "its file has not been scored under corruptions"
        return reasons

    def variant(self, arch: str) -> str:
        """Whose scores count for the choice: an exported file's, if it is judged in one."""
        runtime = self.study.runtime_of(arch)
        return runtime if runtime in EXPORTS and arch not in self.unavailable(runtime) else "base"

    @cached_property
    def timed(self) -> Occasion:
        """The timings in the selection's runtime and on its hardware; empty if there are none.

        Unless hardware is named, it is the machine that ran the study last.
        """
        rule = self.study.selection
        found = [each for each in self.timings if setting(each).runtime == rule.runtime]
        if rule.hardware:
            named = {_folded(str(setting(each).hardware)): each for each in reversed(found)}
            wanted = _folded(rule.hardware)
            found = [each for name, each in named.items() if wanted in name]
            return named.get(wanted) or (found[0] if len(found) == 1 else {})
        return min(found, key=lambda each: setting(each).imported, default={})

    def latency_ms(self, arch: str) -> Array:
        """The median within each run."""
        return np.array([np.median(timing.samples_ms) for timing in self.timed[arch]])


def cached(function: Function) -> Function:
    """For a function of the scores and its arguments alone, which no selection key changes."""

    @wraps(function)
    def look_up(runs: StudyRuns, *arguments: object) -> Any:
        key = (function.__name__, *arguments)
        if key not in runs.cache:
            runs.cache[key] = function(runs, *arguments)
        return runs.cache[key]

    return cast(Function, look_up)


def _folded(hardware: str) -> str:
    """Study files hold both "1 core" and "1 cores"."""
    return hardware.casefold().replace("cores", "core")
