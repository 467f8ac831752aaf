"""What a report hands to a notebook about someone's own photos: what to ship and what to mend."""

from collections.abc import Iterable
from dataclasses import dataclass
from importlib.util import find_spec

import numpy as np
import pandas as pd

from cnnvit.analysis import improvement
from cnnvit.analysis.improvement import Forecast
from cnnvit.analysis.inspection import Inspection, inspection
from cnnvit.analysis.runs import ScoredRun
from cnnvit.analysis.statuses import statuses_of
from cnnvit.errors import Refusal
from cnnvit.metrics import Array
from cnnvit.records.run import WEIGHTS
from cnnvit.report import advice
from cnnvit.report.display import Prose, paragraphs
from cnnvit.report.frames import Frames
from cnnvit.report.next_steps import Evidence, next_steps
from cnnvit.study.stages import scaled_variant

LISTED = ["file", "label", "prediction", "confidence"]


@dataclass(frozen=True, eq=False, repr=False)
class PhotoFrames(Frames):
    def _chosen_run(self, asked: str) -> ScoredRun:
        """The one that `cnnvit export` takes, or else the most accurate."""
        choice = self._choice(asked)
        return choice.runs.best_run(choice.arch or str(choice.criteria["balanced"].idxmax()))

    @property
    def shipping(self) -> Prose:
        """The model to ship and its small alternative, in everyday words, with their commands."""
        choice = self._choice("shipping")
        found = [*advice.shipping(choice), *advice.teaching(choice), *advice.changed_data(choice)]
        if self.study.candidates:  # or the page has these with its `verdict`
            found += paragraphs(self.study.note or "", "note")[:1]
            found += advice.warnings_in_short(choice.runs)
        return Prose(found)

    @property
    def warnings(self) -> list[str]:
        """Whatever may spoil the figures, each with its remedy."""
        return advice.warnings(self._one("warnings"))

    @property
    def next_steps(self) -> Prose:
        """At most three things to do, each with its evidence and its command."""
        choice = self._choice("next_steps")
        evidence = Evidence(self.chosen_predictions, self.held_out, self.forecast)
        return Prose(list(next_steps(choice, evidence)))

    @property
    def chosen_predictions(self) -> pd.DataFrame:
        """`predictions` of the run that `cnnvit export` takes, or else of the most accurate."""
        run, runs = self._chosen_run("chosen_predictions"), self.by_dataset[0]
        variant = runs.variant(run.job.arch)
        rows = self.predictions(variant=scaled_variant(variant))
        rows = rows[(rows["arch"] == run.job.arch) & (rows["seed"] == run.job.seed)]
        rows = rows.reset_index(drop=True)
        exported = statuses_of(runs, run, variant).test
        if exported is not None:  # an export evens the classes out, and applies a limit on misses
            answers = ["prediction", "correct", "confidence"]
            rows[answers] = exported[answers]
        return rows

    @property
    def inspection(self) -> Inspection | None:
        """With a normal class: the chosen run's `passed` and `missed` rates, and their `curve`."""
        arch = self._chosen_run("inspection").job.arch
        return inspection(self.by_dataset[0], arch)

    @property
    def mistakes(self) -> pd.DataFrame:
        """The test images that the chosen run gets wrong, the most confident first.

        The index is each one's place among the test images.
        """
        self._one("mistakes")
        rows = self.chosen_predictions.assign(file=self.images().paths)
        rows = rows[~rows["correct"]].sort_values("confidence", ascending=False, kind="stable")
        return self._with_class_names(rows)[LISTED]

    @property
    def held_out(self) -> pd.DataFrame:
        """A row for each image, with the answer of a model that did not learn from it.

        The least likely label comes first. `image` is its place in its `split`, and a label is
        `disputed` if the answer is ten times as likely. Training images are there after a screen.
        """
        runs = self._one("held_out")
        run = improvement.cross_validated_run(runs) or self._chosen_run("held_out")
        return improvement.held_out_table(runs, run)

    @property
    def suspects(self) -> pd.DataFrame:
        """The rows of `held_out` by their files and class names, as in suspects.csv."""
        self._one("suspects")
        rows = self.held_out
        paths = {split: self.images(split).paths for split in rows["split"].unique()}
        rows["file"] = [paths[split][image] for split, image in rows[["split", "image"]].values]
        return self._with_class_names(rows)[[*LISTED, "split", "label_probability"]]

    def _with_class_names(self, rows: pd.DataFrame) -> pd.DataFrame:
        names = np.array(self.data.classes, object)
        return rows.assign(
            label=names[rows["label"]],
            prediction=names[rows["prediction"]],
            confidence=rows["confidence"].astype(float).round(4),
        )

    @property
    def needs(self) -> pd.DataFrame:
        """The classes that need more images, the neediest first, with their `missed` share."""
        table = improvement.needs_table(self.held_out)
        return table.rename(index=dict(enumerate(self.data.classes)))

    def _stored_curve(self, asked: str) -> pd.DataFrame | None:
        runs = self._one(asked)
        run = improvement.cross_validated_run(runs)
        return runs.store.find(run.job).curve() if run else None

    @property
    def learning_curve(self) -> pd.DataFrame | None:
        """The best frozen model's `accuracy` by the `images` that it learnt from, or None."""
        curve = self._stored_curve("learning_curve")
        return None if curve is None else improvement.curve_points(curve)

    @property
    def forecast(self) -> Forecast | None:
        """The `gain` in top-1 from twice the images, from `low` to `high`; None without a curve."""
        curve = self._stored_curve("forecast")
        return None if curve is None else improvement.forecast(curve)

    def heatmaps(self, places: Iterable[int]) -> list[Array]:
        """These test images, each glowing where the chosen run finds evidence for its answer.

        It is refused without the images, the weights or PyTorch.
        """
        job = self._chosen_run("heatmaps()").job
        run = self.by_dataset[0].store.find(job)
        if not (self.has_images and (run / WEIGHTS).exists() and find_spec("torch")):
            raise Refusal("Heat maps need the images, the run's weights and PyTorch.")
        from cnnvit.evaluation.overlays import overlays

        places = list(places)
        answers = self.chosen_predictions.loc[places, "prediction"].tolist()
        return overlays(job, run, places, answers)
