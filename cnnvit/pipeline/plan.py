"""Resolves a study, and works out what it still lacks. Nothing here changes the runs folder."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from cnnvit.data.dataset import resolve_data
from cnnvit.errors import Refusal, counted
from cnnvit.records.resolved import known_datasets
from cnnvit.records.run import WEIGHTS
from cnnvit.records.store import Store
from cnnvit.records.verify import restart_notice
from cnnvit.study.datasets import BUILT_IN, NAMES
from cnnvit.study.identity import Job
from cnnvit.study.schema import Study
from cnnvit.study.stages import all_stages


def resolve(study: Study, data: list[str], store: Store) -> Study:
    """The study on these paths or names, or else on its own. Built-in data is not downloaded."""
    sources = data or list(study.data)
    if study.screen and len(sources) > 1:
        raise Refusal(f"{study.name} screens one data set at a time. Give --data once.")
    for name in set(sources) & set(NAMES):
        study.refuse_any(name)
    known = known_datasets(study, store)
    datasets = [
        BUILT_IN.get(source) or resolve_data(source, study.recipe, study, known)
        for source in sources
    ]
    names, digests = {d.name for d in datasets}, {d.digest for d in datasets}
    if min(len(names), len(digests)) < len(sources):
        raise Refusal("Two of the data sets have the same name or the same images.")
    return study.on(datasets)


@dataclass(frozen=True)
class Plan:
    """What `cnnvit run` was asked for. Its methods read from the runs folder what is left."""

    study: Study  # resolved
    store: Store
    retrain: bool = False
    out: Path | None = None
    publish: bool = False

    @cached_property
    def trials(self) -> list[Job]:
        return self.store.trials(self.study)

    @cached_property
    def searching(self) -> bool:
        """Whether trials were left when this was first asked. A new plan follows the search."""
        return bool(self.trials and self.to_train(self.trials))

    @cached_property
    def jobs(self) -> list[Job]:
        """The trials while the search lasts, and then the study's runs."""
        return self.trials if self.searching else self.store.jobs(self.study)

    def local(self, jobs: list[Job] | None = None) -> list[Job]:
        """The runs that no published record serves."""
        return [job for job in jobs or self.jobs if self.retrain or not self.store.published(job)]

    def to_train(self, jobs: list[Job] | None = None) -> list[Job]:
        """By seed or trial, so that every model has a result early. Two archs may be one run."""
        left = {job.spec.id: job for job in self.local(jobs) if not self.store.own(job).is_complete}
        return sorted(left.values(), key=lambda job: job.trial or job.seed)

    def describe(self) -> str:
        jobs = counted(len(self.jobs), "trial" if self.searching else "run")
        left = self.to_train()
        lost = [restart_notice(job) for job in left if self.store.own(job).lost_checkpoint]
        return "\n".join([f"{self.study.name}: {jobs}, {len(left)} to train", *lost])

    def lacking(self, jobs: list[Job] | None = None) -> int:
        """How many evaluations are not stored."""
        stages, runs = all_stages(self.study), map(self.store.find, jobs or self.jobs)
        return sum(not run.has_stage(stage) for run in runs for stage in stages)

    def unscored(self, jobs: list[Job] | None = None) -> int:
        """How many exported files still need the images."""
        count = 0
        for job in jobs or self.jobs:
            run, exports = self.store.find(job), self.study.exports_of(job.arch)
            if (run / WEIGHTS).exists():
                count += sum(not run.is_scored(self.study, name) for name in exports)
        return count

    def awaits_export(self) -> bool:
        return any(self.store.find(job).awaits_export(job) for job in self.jobs)
