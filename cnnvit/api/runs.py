"""One recorded run, for a notebook. Only `train` and `model` load torch."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import pandas as pd

from cnnvit.analysis.chance import beats_chance
from cnnvit.analysis.results import summarise
from cnnvit.errors import Refusal, calmly, clock, counted, nearest
from cnnvit.metrics import Array, majority_share, spread
from cnnvit.records import run as files
from cnnvit.records.resolved import open_study
from cnnvit.records.verify import restart_notice, verify
from cnnvit.study.arguments import checked
from cnnvit.study.datasets import NAMES, DataName
from cnnvit.study.identity import Job
from cnnvit.study.schema import Study
from cnnvit.study.stages import all_stages, core_stages
from cnnvit.study.values import Seed

if TYPE_CHECKING:
    from torch import nn

SPLITS = ("validation", "test")
COLUMNS = ["label", "prediction", "correct", "confidence", "rank", "nll", "brier"]
SCORES = ["top1", "balanced_top1", "ece", "nll", "brier"]


def per_image_frame(
    rows: pd.DataFrame,
    dataset: DataName,
    split_digest: str,
    split: str,
    images: int,
    groups: Sequence[int] | Array | None,
) -> pd.DataFrame:
    """Indexed by each image's place in its split, and marked so that `compare` knows the images."""
    if "rank" in rows:
        rows = rows.assign(correct=rows["rank"] == 1)
    frame = rows[[name for name in COLUMNS if name in rows]]
    if len(frame) < images:  # a subset
        frame = frame.set_axis(spread(images, len(frame)))
    if groups is not None:
        frame = frame.assign(group=pd.Series(groups))
    official = split == "test" and dataset.name in NAMES  # no split seed changes those
    frame.attrs["images"] = f"{dataset.digest}:{split}:{'' if official else split_digest}"
    return frame


@dataclass(frozen=True, repr=False)
class Run:
    """One model of a study, with one seed. It may not have been trained yet."""

    job: Job
    record: files.RunFolder
    plan: str = ""  # what training it takes, in words

    @property
    def id(self) -> str:
        return self.job.spec.id

    @property
    def folder(self) -> Path:
        return self.record.folder

    @property
    def _finished(self) -> files.RunFolder:
        if not self.record.is_complete:
            raise Refusal(f"{self.job.title} has not been trained yet: `cnnvit run` the study.")
        verify(self.record, self.job.spec)
        return self.record

    @property
    def history(self) -> pd.DataFrame:
        """A row an epoch."""
        return self._finished.history()

    @property
    def classes(self) -> list[str]:
        return list(self.job.dataset.class_names or self._finished.completion().data.classes)

    def model(self) -> "nn.Module":
        """The trained module, on the CPU and in evaluation mode.

        Its `normalisation` has the mean and deviation that its inputs need.
        """
        from cnnvit.evaluation.review import check
        from cnnvit.evaluation.scorer import fitted_model

        check([(self.job, self._finished)])
        return fitted_model(self.job, self.record)

    @checked
    def predictions(self, split: str = "test", condition: str = "clean") -> pd.DataFrame:
        """A row an image, as from `evaluate`. Sweeps and corruptions keep `label` and `correct`.

        >>> len(cnnvit.load_run("paper", "cnn", 11).predictions(split="test", condition="noise"))
        10000
        """
        done = self._finished.completion()
        for key, rows in self._evaluations(split):
            if key == condition:
                how = done.data.split_digest, split, done.data.counts[split]
                families = done.data.families.get(split)
                return per_image_frame(rows.reset_index(), self.job.dataset, *how, families)
        if not (known := self.conditions(split)):
            raise Refusal(f"{self.job.title} has not been evaluated: `cnnvit run` the study.")
        raise Refusal(
            f"{self.job.title} has no condition {condition!r} on {split} images. "
            f"{nearest(condition, known)} `cnnvit.evaluate` scores run.model() under others."
        )

    def conditions(self, split: str = "test") -> list[str]:
        """Those under which its predictions are stored."""
        return [condition for condition, _ in self._evaluations(split)]

    def _evaluations(self, split: str) -> Iterator[tuple[str, pd.DataFrame]]:
        if split not in SPLITS:
            raise Refusal(f"A run stores no split {split!r}. {nearest(split, SPLITS)}")
        weights = self._finished.completion().checksums[files.WEIGHTS]
        for stage in filter(self.record.has_stage, all_stages(self.job.study)):
            table, _ = self.record.read_stage(stage, weights)
            own = table[(table["variant"] == "base") & (table["split"] == split)]
            for condition, rows in own.groupby("condition", observed=True, sort=False):
                yield str(condition), rows

    @property
    def scores(self) -> pd.DataFrame:
        """The kept weights on clean and noisy images. Empty for a trial, which meets neither."""
        rows = {}
        for condition in () if self.job.trial else (s.kind for s in core_stages(self.job.study)):
            for split in SPLITS:
                columns = {k: v.to_numpy() for k, v in self.predictions(split, condition).items()}
                figures = summarise(columns, columns["label"], self.job.dataset.classes)
                rows[condition, split] = {name: figures[name] for name in SCORES}
                if share := majority_share(columns["label"]):
                    rows[condition, split]["majority_baseline"] = share
        return pd.DataFrame.from_dict(rows, orient="index")

    @property
    def learnt(self) -> bool | None:
        """Whether it is shown to do better than guessing; None for a trial."""
        if self.job.trial:
            return None
        frames = [self.predictions(split) for split in SPLITS]
        return beats_chance(
            [frame["correct"].to_numpy()[None] for frame in frames],
            [frame["label"].to_numpy() for frame in frames],
            [frame["group"].to_numpy() if "group" in frame else None for frame in frames],
        )

    @checked
    def train(
        self, *, device: str = "auto", on_epoch: Callable[[pd.DataFrame], object] | None = None
    ) -> None:
        """Trains what is left, with a checkpoint an epoch, and scores the kept weights."""
        import torch

        from cnnvit.api.live import show_progress
        from cnnvit.evaluation.evaluate import evaluate
        from cnnvit.training.attempt import train_run
        from cnnvit.training.device import choose_machine

        job, machine, epochs = self.job, choose_machine(device), self.job.spec.recipe.epochs
        how = f"{machine.device}, {machine.precision}, {counted(torch.get_num_threads(), 'thread')}"
        if self.record.is_complete:
            print("Already trained.")
            if on_epoch:
                on_epoch(self.history)
        elif self.record.lost_checkpoint:
            print(restart_notice(job))
        with (
            calmly("The finished epochs are saved. Run it again, and it goes on from there."),
            closing(train_run(job, self.record, machine, on_epoch)) as attempt,  # and its lock
        ):
            show_progress(
                f"{job.title} ({how}): epoch {-(-p.step * epochs // p.steps)}/{epochs}, "
                f"step {p.step:,}/{p.steps:,}, {clock(p.seconds_left)} left"
                for p in attempt
            )
            if not job.trial:
                list(evaluate([(job, self.record)], core_stages(job.study), machine))

    def __repr__(self) -> str:
        title = f"Run {self.id}: {self.job.arch}, seed {self.job.seed}, on {self.job.dataset.name}"
        if self.plan or not self.record.is_complete:
            return f"{title}\n{self.plan}".strip()
        done, history = self.record.completion(), self.history
        return (
            f"{title}\n{done.params:,} parameters, {done.macs:,} MACs\n"
            f"Epoch {done.best_epoch} of {len(history)} was kept, with a validation top-1 of "
            f"{history['val_top1'][done.best_epoch - 1]:.2%}"
        )


@checked
def load_run(
    study: Study | str | Path,
    arch: str,
    seed: Seed,
    *,
    runs: str | Path | None = None,
    dataset: str | None = None,
) -> Run:
    """A finished run: your own, or else a published one. `dataset` is for a study of several.

    >>> run = cnnvit.load_run("paper", "cnn", 11)
    >>> len(run.history), type(run.model()).__name__
    (100, 'CNN')
    """
    study, store = open_study(study, runs)
    if arch not in study.models:
        raise Refusal(f"{study.name} has no arch {arch!r}. {nearest(arch, study.models)}")
    jobs = {job.dataset.name: job for job in store.jobs(study) if job.arch == arch}
    if dataset not in jobs and (dataset or len(jobs) > 1):
        raise Refusal(f"Give dataset= one of {study.name}'s data sets: {', '.join(jobs)}.")
    job = jobs[dataset or next(iter(jobs))].with_seed(seed)
    if not (record := store.find(job)).is_complete:
        done = [s for s in study.seeds if store.find(job.with_seed(s)).is_complete]
        others = f" The finished seeds are {done}." if done else ""
        raise Refusal(f"{job.title} has not been trained: `cnnvit run` the study.{others}")
    verify(record, job.spec)
    return Run(job, record)
