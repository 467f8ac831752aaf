"""What a report hands to a notebook: tidy DataFrames, intervals, and the choice."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from cnnvit.analysis import tables
from cnnvit.analysis.choice import Choice, choose
from cnnvit.analysis.comparisons import MEASURES, Measure, differences_table
from cnnvit.analysis.criteria import balanced_on, criteria_by_run, sample, score_sample
from cnnvit.analysis.intervals import Interval, Sample, difference, mean_interval
from cnnvit.analysis.results import results_table
from cnnvit.analysis.runs import StudyRuns, cached
from cnnvit.analysis.selection import win_shares
from cnnvit.errors import Refusal, nearest
from cnnvit.metrics import Array, class_accuracy
from cnnvit.records.formats import DataRecord
from cnnvit.study.arguments import checked
from cnnvit.study.datasets import DataName
from cnnvit.study.schema import Candidate, Study

if TYPE_CHECKING:
    from cnnvit.data.dataset import Split

SCORE_PARTS = ("score", "latency_part", "other_parts")


class Unknown(Refusal, KeyError):
    """A name that the report lacks. As a KeyError, it lets `in` and `get` work on the tables."""

    def __init__(self, kind: str, name: str, known: list[str]) -> None:
        guess = nearest(name, known)
        guess = f" {guess}" if guess.endswith("?") else ""
        super().__init__(f"This report has no {kind} {name!r}.{guess} It has: {', '.join(known)}.")

    def __str__(self) -> str:
        return self.args[0]  # a KeyError would put it in quotes


@cached
def _results(runs: StudyRuns, *archs: str) -> pd.DataFrame:
    return results_table(runs)


@dataclass(frozen=True, eq=False, repr=False)
class Frames:
    """Each frame is new, and yours to change. Most are about one data set: see `Report.on`."""

    by_dataset: list[StudyRuns]

    @cached_property
    def choices(self) -> list[Choice]:
        return [choose(runs) for runs in self.by_dataset]

    def _one(self, asked: str) -> StudyRuns:
        if len(self.by_dataset) > 1:
            typed = " or ".join(f"report.on({name!r}).{asked}" for name in self.datasets)
            raise Refusal(f"That depends on the data set. Ask for {typed}.")
        return self.by_dataset[0]

    def _choice(self, asked: str) -> Choice:
        self._one(asked)
        return self.choices[0]

    @property
    def study(self) -> Study:
        return self.by_dataset[0].study

    @property
    def datasets(self) -> list[str]:
        return [runs.dataset.name for runs in self.by_dataset]

    @property
    def dataset(self) -> DataName:
        """What was found on reading the data: its path, notes, doubts, leaks and families."""
        return self._one("dataset").dataset

    @property
    def data(self) -> DataRecord:
        """The `classes`, their `superclasses`, and the `counts` of the splits."""
        return self._one("data").data

    @property
    def is_weighted(self) -> bool:
        """Whether a weighted score chooses. If not, balanced accuracy does."""
        return self._one("is_weighted").is_weighted

    @property
    def has_noise(self) -> bool:
        """Whether the runs were scored on noisy images."""
        return self._one("has_noise").has_noise

    @property
    def is_scaled(self) -> bool:
        """Whether the score judges calibration after temperature scaling."""
        return self._one("is_scaled").is_scaled

    @property
    def majority_share(self) -> float | None:
        """The test top-1 of always naming the largest class; None where the classes are even."""
        return self._one("majority_share").majority_share

    @property
    def choice(self) -> str | None:
        """The arch to use, or None where no model can be recommended."""
        if len({choice.arch for choice in self.choices}) > 1:
            self._one("choice")
        return self.choices[0].arch

    @property
    def results(self) -> pd.DataFrame:
        """Every figure of every run, one to a row, as in results.csv."""
        each = [_results(runs, *runs.archs) for runs in self.by_dataset]
        return pd.concat(each, ignore_index=True)

    @property
    def runs(self) -> pd.DataFrame:
        """A row for each run: its size, its cost, its recipe and what made it."""
        runs = self._one("runs")
        return tables.runs_table(runs, runs.all_records)

    @property
    def trials(self) -> pd.DataFrame:
        """The same for each trial of a search, with its validation accuracy and whether it won."""
        return tables.trials_table(self._one("trials"))

    @property
    def history(self) -> pd.DataFrame:
        """A row for each run and epoch."""
        return tables.history_table(self._one("history"))

    @property
    def timings(self) -> pd.DataFrame:
        """A row for each run, machine and runtime. `chooses` marks those behind the choice."""
        return tables.timings_table(self._one("timings"))

    @property
    def exports(self) -> pd.DataFrame:
        """A row for each model and exported runtime."""
        return tables.exports_table(self._one("exports"))

    @property
    def candidates(self) -> pd.DataFrame:
        """A row for each model that was considered, where the study's were picked among more."""
        rows = [each.model_dump() for each in self.study.candidates]
        return pd.DataFrame(rows, columns=list(Candidate.model_fields))

    @property
    def criteria(self) -> pd.DataFrame:
        """A row for each arch: what limits and weights apply to, as means over seeds."""
        return self._choice("criteria").criteria.copy()

    @property
    def standings(self) -> pd.DataFrame:
        """A row for each arch: its `standing` in the choice, and its `gap` to the leader there.

        `balanced` is its balanced accuracy on the images that choose. Both have 95% intervals.
        """
        choice = self._choice("standings")
        runs, rows = choice.runs, {}
        for arch in runs.archs:
            accuracy = balanced_on(runs, arch, self.study.selection.split, runs.variant(arch))
            own = mean_interval(accuracy)
            rows[arch] = {"standing": "not its tier's choice", "balanced": own.estimate}
            rows[arch] |= {"low": own.low, "high": own.high}
            rows[arch] |= dict.fromkeys(["gap", "gap_low", "gap_high"], np.nan)
        for lead in choice.outcome.leads:
            gap = lead.interval
            rows[lead.rival] |= {"gap": gap.estimate, "gap_low": gap.low, "gap_high": gap.high}
            rows[lead.rival]["standing"] = "behind, but not proven" if lead.is_tie else "behind"
        table = pd.DataFrame.from_dict(rows, orient="index").rename_axis("arch")
        table.loc[choice.outcome.tied, "standing"] = "tied"
        table.loc[list(choice.excluded), "standing"] = "excluded"
        table.loc[table.index == choice.arch, "standing"] = "chosen"
        return table

    @property
    def differences(self) -> pd.DataFrame:
        """Every pair of models on each measure, as from `compare`, all corrected together.

        `measure` is a key of `measures`, and `is_best` marks the rows of each measure's leader.
        """
        choice = self._choice("differences")
        table = differences_table(choice.differences, choice.runs.label)
        table["measure"] = [each.measure for each in choice.differences]
        table["is_best"] = np.array([each.is_best for each in choice.differences], bool)
        is_noisy = [each.is_noisy and each.measure != "score" for each in choice.differences]
        table.loc[np.array(is_noisy, bool), "Verdict"] = "too noisy"
        return table

    @property
    def measures(self) -> dict[str, Measure]:
        """Each measure's `title`, `gap_title`, `scale` and `digits`."""
        return dict(MEASURES)

    @property
    def wins(self) -> pd.DataFrame:
        """How often each eligible model has the best score when runs and weights are redrawn."""
        choice = self._choice("wins")
        ranking = choice.parts.sum(axis=1).sort_values(ascending=False, kind="stable").index
        runs = criteria_by_run(choice.runs).loc[ranking]
        return win_shares(runs, choice.weights, self.study.selection.reference)

    def interval(self, measure: str, arch: str, rival: str | None = None) -> Interval | None:
        """A model's mean of one of `measures`, or its lead over a rival, with a 95% interval.

        It is None where that was not measured.

        >>> round(cnnvit.load_report("paper").interval("clean", "cnn", "vit").estimate, 4)
        0.0505
        """
        if measure not in MEASURES or measure == "top1":
            raise Unknown("measure", measure, [name for name in MEASURES if name != "top1"])
        samples = [self._sample(measure, each) for each in (arch, rival) if each is not None]
        if any(each is None for each in samples):
            return None
        first, *others = filter(None, samples)
        found = difference(first, others[0]) if others else mean_interval(first)
        if measure == "latency_ratio":
            estimate, low, high = np.exp([found.estimate, found.low, found.high]).tolist()
            return replace(found, estimate=estimate, low=low, high=high)
        return found

    def _sample(self, measure: str, arch: str) -> Sample | None:
        runs = self._one("interval(...)")
        if arch not in runs.archs:
            raise Unknown("arch", arch, runs.archs)
        if measure in SCORE_PARTS:
            choice = self.choices[0]
            weights = choice.weights
            if measure == "score" and runs.study.selection.weights.latency and not runs.timed:
                return None  # what is left of it is `other_parts`
            if measure != "score":
                is_latency = measure == "latency_part"
                weights = {c: w for c, w in weights.items() if (c == "latency") == is_latency}
            if arch in choice.excluded or not weights:
                return None
            return score_sample(runs, arch, choice.utilities.loc[arch], weights)
        if measure in ("latency_ms", "latency_ratio") and arch not in runs.timed:
            return None
        if measure == "corruption" and not runs.corruptions():
            return None
        if measure in ("noise", "classes_at_zero") and not runs.has_noise:
            return None
        return sample(runs, measure, arch)

    @checked
    def predictions(
        self, condition: str = "clean", variant: str = "base", split: str = "test"
    ) -> pd.DataFrame:
        """A row for each run and image, under a condition and a variant of `results`.

        >>> len(cnnvit.load_report("paper").predictions("noise"))
        60000
        """
        runs = self._one("predictions()")
        keys = [key for run in runs.all_records for key in run.scores]
        for place, kind, name in ((1, "split", split), (2, "condition", condition)):
            known = list(dict.fromkeys(key[place] for key in keys))
            if name not in known:
                raise Unknown(kind, name, known)
            keys = [key for key in keys if key[place] == name]
        if (variant, split, condition) not in keys:
            raise Unknown("variant", variant, list(dict.fromkeys(key[0] for key in keys)))
        return tables.predictions_table(runs, condition, variant, split)

    @checked
    def by_class(self, condition: str = "clean") -> pd.DataFrame:
        """Each class's test top-1 (%) as a mean over seeds, under a condition of `results`.

        >>> cnnvit.load_report("paper").by_class("fog:3").shape
        (100, 2)
        """
        runs = self._one(f"by_class({condition!r})")
        if ("test", condition) not in runs.labels:
            raise Unknown("condition", condition, list(dict.fromkeys(c for _, c in runs.labels)))
        labels, columns = runs.labels["test", condition], {}
        for arch in runs.archs:
            correct = runs.scores(arch, condition=condition).mean(axis=0)
            columns[runs.label(arch)] = 100 * class_accuracy(labels, correct, runs.dataset.classes)
        return pd.DataFrame(columns, pd.Index(runs.data.classes, name="Class"))

    @property
    def has_images(self) -> bool:
        """Whether `images` can be had on this machine."""
        try:
            self.images()
        except Refusal:
            return False
        return True

    def images(self, split: str = "test") -> "Split":
        """A split's `images`, `labels` and `paths`. Nothing else in a report reads images."""
        from cnnvit.data.dataset import is_cached, open_dataset

        runs = self._one("images()")
        if self.study.is_public:
            raise Refusal("A published report shows no image. Ask `report.has_images` first.")
        if not is_cached(runs.dataset.digest, self.study.recipe):
            raise Refusal(f"The images of {runs.dataset.name} are not on this machine.")
        today = open_dataset(runs.dataset, self.study.recipe)
        if today.split_digest != runs.data.split_digest:
            raise Refusal("These runs held out other images than today's split does.")
        return today[split]

    def with_noise(self, images: Array) -> Array:
        """uint8 images -> from 0 to 1, with the noise under which they were scored."""
        from cnnvit.data.corruptions import add_noise

        return add_noise(images, self.study.evaluation.noise_sigma)
