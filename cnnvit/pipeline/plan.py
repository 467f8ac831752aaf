"""What a study still lacks, given what is stored, today's code, and the data as it is now."""

import pickle
import subprocess
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from cnnvit import places
from cnnvit.data.cache import lost_classes, prepare
from cnnvit.data.dataset import open_dataset
from cnnvit.data.official import check_official
from cnnvit.errors import Refusal, counted
from cnnvit.pipeline import warm
from cnnvit.pipeline.preloads import TORCH
from cnnvit.records.provenance import is_trusted
from cnnvit.records.run import WEIGHTS, Run
from cnnvit.records.store import Store
from cnnvit.records.verify import restart_notice, verify, without_weights
from cnnvit.study.datasets import BUILT_IN, NAMES, DataName
from cnnvit.study.identity import Job
from cnnvit.study.load import load_study, with_flags
from cnnvit.study.schema import Study
from cnnvit.study.stages import Stage, all_stages

LIGHT_MACS = 2e10  # for one pass over the test images


def find_datasets(study: Study, data: list[str]) -> dict[DataName, str]:
    """Each data set, and the name or path that it came from. Nothing is downloaded yet."""
    size = study.recipe.image_size
    for source in set(data or study.data) & set(NAMES):
        study.refuse_any(source)
    found = {
        BUILT_IN.get(source) or prepare(source, size, study): source
        for source in data or study.data
    }
    if len({dataset.name for dataset in found}) < len(data or study.data):
        raise Refusal("Two of the data sets have the same name or the same images.")
    return found


@dataclass(frozen=True)
class Plan:
    """What `cnnvit run` was asked for. Its methods read from the runs folder what is left."""

    study: Study
    sources: dict[DataName, str]
    store: Store
    retrain: bool
    out: str | None = None
    publish: bool = False

    @cached_property
    def trials(self) -> list[Job]:
        return self.store.trials(self.study, list(self.sources))

    @cached_property
    def searching(self) -> bool:
        """Whether trials were left when this was first asked. A new plan follows the search."""
        return bool(self.trials and self.to_train(self.trials))

    @cached_property
    def jobs(self) -> list[Job]:
        """The trials while the search lasts, and then the study's runs."""
        return self.trials if self.searching else self.store.jobs(self.study, list(self.sources))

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
        runs = [run for run in map(self.store.find, jobs or self.jobs) if (run / WEIGHTS).exists()]
        exports = self.study.evaluation.exports
        return sum(not run.is_scored(self.study, name) for run in runs for name in exports)

    def awaits_export(self) -> bool:
        return any(self.store.find(job).awaits_export(self.study) for job in self.jobs)

    def is_light(self) -> bool:
        """Whether the runs score their images in seconds, and have what an export is held to."""
        runs = list(map(self.store.find, self.jobs))
        work = (done.macs * done.data.counts["test"] for done in map(Run.completion, runs))
        return all(run.has_stage(Stage(kind="clean")) for run in runs) and max(work) < LIGHT_MACS

    def check(self) -> None:
        """Whatever would stop the study after hours of training stops it now."""
        study = self.study
        self.store.catch_up(study)
        _review(self.store, self.store.possible_jobs(study, list(self.sources)), self.retrain)
        to_train = self.to_train()  # only now, as the review moves and copies runs
        for job in self.jobs:
            if job not in to_train and (run := self.store.find(job)).is_complete:
                verify(run, job.spec)
                if not job.trial and self.lacking([job]) and not (run / WEIGHTS).exists():
                    raise Refusal(f"{job.title} cannot be evaluated anew: {without_weights(run)}")
        for dataset, source in self.sources.items():
            own = [job for job in self.jobs if job.dataset == dataset]
            to_score = self.searching or self.lacking(own) or self.unscored(own)
            if to_score or any(job in to_train for job in own):
                prepare(source, study.recipe.image_size, study)
                opened = open_dataset(dataset, study.recipe)
                for line in [] if study.screen else opened.warnings(dataset):  # or it was told
                    print(line)
                if study.evaluation.official_corruptions:
                    check_official(
                        Path(study.evaluation.official_corruptions), opened["test"].labels
                    )
        self.store.bind(study, self.sources)
        print(self.describe())


def make_plan(
    study: Study | str | Path,
    data: list[str],
    runs: str | Path | None,
    retrain: bool,
    out: str | Path | None,
    publish: bool,
    flags: dict[str, Any] | None = None,
) -> Plan:
    """Relative paths start at the project. A plan's are absolute, as other processes read them."""
    if out and publish:
        raise Refusal("publish writes the report to reports/STUDY/, so leave out `out`.")
    study = with_flags(load_study(study), flags or {})
    data, store = (
        [d if d in NAMES else str(places.in_project(d)) for d in data],
        Store(places.runs(runs)),
    )
    if study.screen:
        _foretell(study, store, data or list(study.data))
    sources = find_datasets(study, data)
    if publish:
        from cnnvit.pipeline.publish import check_publishable

        check_publishable(study, list(sources))
    out = str(places.in_project(out)) if out else None
    return Plan(study, sources, store, retrain, out, publish)


def _foretell(study: Study, store: Store, sources: list[str]) -> None:
    """Unless the funnel has screened this data already."""
    from cnnvit.pipeline.forecast import forecast

    if sources[1:]:
        raise Refusal(f"{study.name} screens one data set at a time. Give --data once.")
    bound = store.binding(study)
    if not (bound and [*bound.sources] == sources and store.screening(study, bound.datasets[0])):
        print(forecast(study, store, sources[0]))


def _review(store: Store, jobs: list[Job], retrain: bool) -> None:
    """`evaluation.review.settle` in a process of its own, unless nothing can have changed."""
    doubtful = any(
        job.dataset.name not in BUILT_IN
        or not all(is_trusted(attempt.code, job.spec) for attempt in run.last_attempts())
        for job, run in store.stored(jobs, use_published=not retrain)
    )
    if not (doubtful or any(map(store.before_edit, jobs))):
        return
    words = warm.python("cnnvit.evaluation.review", imports=TORCH)
    task = pickle.dumps((store, jobs, retrain))
    done = subprocess.run(words, input=task, capture_output=True, check=False)
    if done.returncode:
        told = done.stderr.decode(errors="replace")[-1000:]
        raise Refusal(f"The stored runs could not be checked against today's code:\n{told}")
    told, refusal = pickle.loads(done.stdout)
    if refusal:
        raise Refusal(refusal)
    for line in told:
        print(line)


def follow_data(study: Study, store: Store) -> None:
    """Takes new names from data that is still where the study last ran on it."""
    if not (binding := store.binding(study)):
        return
    datasets = list(binding.datasets)
    # Where the sources were not written down, the study's own may be the same images.
    for place, (then, source) in enumerate(
        zip(binding.datasets, binding.sources or study.data, strict=False)
    ):
        if then.name in NAMES or not Path(source).exists():
            continue
        try:
            now = prepare(
                source, study.recipe.image_size, study.model_copy(update={"skip_broken": True})
            )
        except Refusal:  # the records do without it
            continue
        changed = f"{source} has changed since {study.name} ran on it"
        if now.digest == then.digest:
            known = {"name": then.name, "resplit": _is_resplit(study, store, then)}
            datasets[place] = now.model_copy(update=known)
        elif lost := lost_classes(then, now, study.recipe.image_size):
            raise Refusal(
                f"{changed}: what these runs call {lost[0]!r} is now gone, or has another name. "
                "`cnnvit run` trains on it as it is now, and keeps the earlier runs."
            )
        elif binding.sources:
            print(f"{changed}. This is of the earlier images; `cnnvit run` trains on today's.")
    if datasets != list(binding.datasets):
        store.rebind(study, binding.model_copy(update={"datasets": tuple(datasets)}))


def _is_resplit(study: Study, store: Store, dataset: DataName) -> bool:
    runs = [store.find(job) for job in store.possible_jobs(study) if job.dataset == dataset]
    with suppress(Refusal):  # a damaged record is named later
        then = {run.completion().data.split_digest for run in runs if run.is_complete}
        return bool(then - {open_dataset(dataset, study.recipe).split_digest})
    return False
