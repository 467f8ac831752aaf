"""A study's runs on one data set, read and checked. Scores have one shape: (seeds, images)."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from cnnvit.metrics import Array, balancing, majority_share, spread
from cnnvit.records.formats import Attempt, Completion, DataRecord, ExportRecord, Screening
from cnnvit.records.run import Key
from cnnvit.records.store import Store
from cnnvit.records.timings import Occasion, setting
from cnnvit.study.datasets import DataName
from cnnvit.study.identity import Job
from cnnvit.study.schema import EXPORTS, Study
from cnnvit.study.stages import SEVERITIES, all_stages, family_condition

FLOPS_A_MAC = 6  # two for each product, which the backward pass does twice more


@dataclass(frozen=True)
class Trained:
    job: Job
    completion: Completion
    history: pd.DataFrame

    @property
    def attempts(self) -> list[Attempt]:
        """Those whose epochs are in the run. If their list was deleted, the last stands in."""
        every, used = self.completion.attempts, set(self.history["attempt"])
        return [attempt for attempt in every if attempt.number in used] or [every[-1]]

    @property
    def spent(self) -> pd.DataFrame:
        """By each epoch's end. The seconds count the optimiser and augmentation; FLOPs do not."""
        examples = self.completion.data.counts["train"] * self.history["epoch"]
        seconds = self.history["train_seconds"].cumsum()
        flops = 2 if self.job.spec.head == "frozen" else FLOPS_A_MAC
        tflops = flops * (self.completion.macs / 1e12) * examples
        return pd.DataFrame({"examples": examples, "tflops": tflops, "seconds": seconds})


@dataclass(frozen=True)
class Record(Trained):
    scores: dict[Key, dict[str, Array]]  # per-image columns; always `correct`
    temperatures: dict[str, float]  # by variant
    exports: dict[str, ExportRecord]  # by runtime


@dataclass(frozen=True)
class Evidence:
    study: Study
    dataset: DataName
    records: dict[str, list[Record]]  # by arch, in the study's order
    labels: dict[tuple[str, str], Array]  # by split and condition
    timings: list[Occasion]  # newest first
    notes: list[str]
    trials: dict[str, list[Trained]]  # by arch; empty without a search
    store: Store  # where they were found, and where a baseline's runs would be
    screening: Screening | None = None  # of a funnel

    @property
    def archs(self) -> list[str]:
        return list(self.records)

    @property
    def names(self) -> list[str]:
        """The archs' labels."""
        return list(self.study.labels.values())

    @property
    def all_records(self) -> list[Record]:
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

    def among(self, archs: list[str]) -> "Evidence":
        """As if the study had only these models."""

        def only(by_arch: dict[str, Any]) -> dict[str, Any]:
            return {arch: value for arch, value in by_arch.items() if arch in archs}

        return replace(
            self,
            study=self.study.model_copy(update={"models": only(self.study.models)}),
            records=only(self.records),
            timings=list(filter(None, map(only, self.timings))),
            trials=only(self.trials),
        )

    @property
    def sizes(self) -> pd.DataFrame:
        """Each arch's `params` and `macs`."""
        done = [runs[0].completion for runs in self.records.values()]
        return pd.DataFrame([{"params": d.params, "macs": d.macs} for d in done], self.archs)

    def label(self, arch: object) -> str:
        return self.study.labels[str(arch)]

    def by_model(self, column: Callable[[str], Any], index: Any = None) -> pd.DataFrame:
        """A table with `column(arch)` under each model's label."""
        return pd.DataFrame({self.label(arch): column(arch) for arch in self.archs}, index)

    def has(self, arch: str, variant: str) -> bool:
        return any(key[0] == variant for key in self.records[arch][0].scores)

    def scores(
        self,
        arch: str,
        column: str = "correct",
        condition: str = "clean",
        split: str = "test",
        variant: str = "base",
    ) -> Array:
        return np.stack([r.scores[variant, split, condition][column] for r in self.records[arch]])

    def groups(self, split: str = "test", images: int | None = None) -> Array | None:
        """Each image's group, if the data has any; of a subset, if there are fewer `images`."""
        owners = self.all_records[0].completion.data.owners.get(split)
        return np.array(owners)[spread(len(owners), images)] if owners else None

    def best_run(self, arch: str) -> Record:
        """The seed that is exported: the best in balanced accuracy on validation images."""
        weights = balancing(self.labels["validation", "clean"])
        return self.records[arch][
            (self.scores(arch, split="validation") @ weights).round(9).argmax()
        ]

    def families(self, split: str = "test") -> list[str]:
        return [s.family for s in all_stages(self.study) if s.family and s.split == split]

    def is_corrupted(self, arch: str, split: str, variant: str) -> bool:
        """Whether it was scored under corruptions. An export is only if they had a weight."""
        keys = [(variant, split, family_condition(family, 1)) for family in self.families(split)]
        return any(key in self.records[arch][0].scores for key in keys)

    def corruption_scores(self, arch: str, split: str = "test", variant: str = "base") -> Array:
        """Each image's correctness, averaged over every family and severity."""
        cells = [family_condition(f, level) for f in self.families(split) for level in SEVERITIES]
        total = sum(self.scores(arch, "correct", c, split, variant).astype(int) for c in cells)
        return np.asarray(total) / len(cells)

    def unavailable(self, runtime: str) -> dict[str, str]:
        """The models that cannot be had in this runtime, for one seed or more, and why."""
        reasons, rule = {}, self.study.selection
        for record in reversed(self.all_records if runtime in EXPORTS else []):
            if not (export := record.exports.get(runtime)):
                reasons[record.job.arch] = "it has not been exported"
            elif export.failure:
                reasons[record.job.arch] = f"with seed {record.job.seed}, {export.failure}"
            elif rule.weights.corruption and not self.is_corrupted(
                record.job.arch, rule.split, runtime
            ):
                reasons[record.job.arch] = "its file has not been scored under corruptions"
        return reasons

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

    def latency_ms(self, arch: str, percentile: float = 50) -> Array:
        """The percentile within each run."""
        return np.array([np.percentile(t.samples_ms, percentile) for t in self.timed[arch]])


def _folded(hardware: str) -> str:
    """Study files hold both "1 core" and "1 cores"."""
    return hardware.casefold().replace("cores", "core")


def _setting(work: Attempt) -> str:
    """In words. A GPU's pace needs one thread."""
    threads = f", {work.threads} thread{'s' * (work.threads > 1)} a run"
    how = f"{work.hardware}, {work.precision}{', compiled' * work.compiled}"
    return how + threads * (not work.hardware.accelerator)


def common_setting(runs: Iterable[Trained]) -> str | None:
    """How they were all trained; None if that differs, and their seconds with it."""
    first, *others = {_setting(attempt) for run in runs for attempt in run.attempts}
    return None if others else first


def totals(runs: Sequence[Trained]) -> pd.DataFrame:
    """A row for each run: what it spent in all, its speed, and its memory."""
    whole = pd.DataFrame([run.spent.iloc[-1] for run in runs]).reset_index(drop=True)
    return whole.assign(
        images_per_second=whole["examples"] / whole["seconds"],
        minutes=whole["seconds"] / 60,
        peak_memory_mib=[run.history["peak_memory_mib"].max() for run in runs],
    )
