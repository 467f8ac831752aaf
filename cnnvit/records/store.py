"""Finds a job's run: among the user's own, or else among the published ones."""

from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from cnnvit import places
from cnnvit.errors import Refusal
from cnnvit.lock import locked
from cnnvit.records.copies import copy_record
from cnnvit.records.formats import TimingRecord
from cnnvit.records.run import WEIGHTS, RunFolder
from cnnvit.records.verify import faults, verify
from cnnvit.study.datasets import BUILT_IN, DataName
from cnnvit.study.identity import Job, plan_jobs
from cnnvit.study.schema import Study
from cnnvit.study.search import best_trials, plan_trials

COPIES = "published"


@dataclass(frozen=True)
class Store:
    """A runs folder."""

    folder: Path

    def own(self, job: Job) -> RunFolder:
        return RunFolder(self.folder / job.spec.folder_name)

    def published(self, job: Job) -> RunFolder | None:
        """Our copy of the published record, if it has been added to here; else the record."""
        copy = self.folder / COPIES / job.spec.folder_name
        return RunFolder(copy) if copy.is_dir() else _record(job)

    def came_published(self, job: Job, timing: TimingRecord) -> bool:
        """Whether the timing came with a published record, and was not made in this folder."""
        record = None if self.own(job).is_complete else _record(job)
        return record is not None and timing.measured in {t.measured for t in record.timings()}

    def find(self, job: Job) -> RunFolder:
        own = self.own(job)
        return own if own.is_complete else self.published(job) or own

    def writable(self, job: Job) -> RunFolder:
        """The run, ready for new evaluations and timings. A published record is copied first."""
        run = self.find(job)
        if run.folder.is_relative_to(self.folder):
            return run
        copy = self.folder / COPIES / run.folder.name
        with locked(self.folder / f"{COPIES}.lock"):  # two notebooks may ask at once
            if not copy.is_dir():
                copy_record(run, copy, weights=True)
        return RunFolder(copy)

    def others(self) -> list[RunFolder]:
        return [RunFolder(spec.parent) for spec in sorted(self.folder.glob("*/spec.json"))]

    def study_folder(self, study: Study) -> Path:
        return self.folder / "studies" / study.name

    def stored(self, jobs: list[Job], use_published: bool) -> list[tuple[Job, RunFolder]]:
        """The runs that would be reused or resumed, each once. One that is training is left out."""
        found = {(self.find(job) if use_published else self.own(job)): job for job in jobs}
        return [(job, run) for run, job in found.items() if run.folder.is_dir() and not run.is_busy]

    def before_edit(self, job: Job) -> list[tuple[Job, RunFolder]]:
        """For a job without a run, those that differ only in the text of the model's own file."""
        if not job.spec.source or self.find(job).folder.exists():
            return []
        found = []
        stem = job.spec.folder_name.rpartition("-")[0]
        for run in map(RunFolder, sorted(self.folder.glob(f"{stem}-*"))):
            with suppress(Refusal):
                earlier = job.spec.model_copy(update={"source": run.spec().source})
                is_whole = not faults(run, earlier) and (run / WEIGHTS).exists()
                if is_whole and run.completion().outputs:
                    found.append((replace(job, spec=earlier), run))
        return found

    def trials(self, study: Study) -> list[Job]:
        return [
            trial
            for dataset in _datasets(study)
            for arch in study.models
            for trial in plan_trials(study, arch, dataset)
        ]

    def possible_jobs(self, study: Study) -> list[Job]:
        """Every run that the study may ask for, whichever trials win."""
        trials = self.trials(study)
        others = [trial.with_seed(seed) for trial in trials for seed in study.seeds[1:]]
        return [*trials, *others] or self.jobs(study)

    def winner(self, study: Study, arch: str, dataset: DataName) -> Job:
        return self._winners(study, plan_trials(study, arch, dataset))[0]

    def _winners(self, study: Study, trials: list[Job]) -> list[Job]:
        left = [trial.title for trial in trials if not self.find(trial).is_complete]
        if left:
            raise Refusal(
                f"{study.name}'s search has not ended: it lacks {', '.join(left)}. "
                "`cnnvit run` goes on with it."
            )
        return self.leaders(trials)

    def leaders(self, trials: list[Job]) -> list[Job]:
        """For each model and data set, the best of the finished trials."""
        histories = {}
        for trial in trials:
            run = self.find(trial)
            if run.is_complete:
                verify(run, trial.spec)
                histories[trial.spec.id] = run.history().to_dict("records")
        return best_trials(trials, histories)

    def is_searching(self, study: Study) -> bool:
        return not all(self.find(trial).is_complete for trial in self.trials(study))

    def jobs(self, study: Study) -> list[Job]:
        """Each model and seed. Where the study has a search, they follow its winners."""
        if not study.search:
            return plan_jobs(study, _datasets(study))
        winners = self._winners(study, self.trials(study))
        return [winner.with_seed(seed) for winner in winners for seed in study.seeds]


def _datasets(study: Study) -> list[DataName]:
    """Built-in data needs no resolving."""
    if study.datasets:
        return list(study.datasets)
    if not all(name in BUILT_IN for name in study.data):
        raise Refusal(f"{study.name} has not been run on its data yet: `cnnvit run` it.")
    return [BUILT_IN[name] for name in study.data]


def _record(job: Job) -> RunFolder | None:
    folders = []
    for root in places.roots():
        folders.append(root / "reports" / job.study.name / "records" / job.spec.folder_name)
        folders += sorted(root.glob(f"reports/*/records/{job.spec.folder_name}"))
    return next((RunFolder(folder) for folder in folders if folder.is_dir()), None)
