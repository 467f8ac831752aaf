"""What a study still lacks, and the notebooks that supply it, on this machine or on a cluster."""

import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from tqdm import tqdm

from cnnvit.data.cache import prepare
from cnnvit.data.dataset import open_dataset
from cnnvit.data.official import check_official
from cnnvit.errors import Refusal, counted
from cnnvit.pipeline import view
from cnnvit.pipeline.execute import Execution, executing
from cnnvit.pipeline.reuse import review_runs
from cnnvit.pipeline.sharing import Slot
from cnnvit.records.run import CHECKPOINT, NOTEBOOK, WEIGHTS
from cnnvit.records.status import restart_notice
from cnnvit.records.store import Store
from cnnvit.records.verify import verify, without_weights
from cnnvit.study.datasets import BUILT_IN, DataName
from cnnvit.study.identity import Job
from cnnvit.study.schema import Study
from cnnvit.study.stages import all_stages

WATCH_SECONDS = 1


def find_datasets(study: Study, data: list[str]) -> dict[DataName, str]:
    """Each data set, and the name or path that it came from. Nothing is downloaded yet."""
    size = study.recipe.image_size
    found = {
        BUILT_IN.get(source) or prepare(source, size, study.skip_broken): source
        for source in data or study.data
    }
    if len({dataset.name for dataset in found}) < len(data or study.data):
        raise Refusal("Two of the data sets have the same name or the same images.")
    return found


@dataclass(frozen=True)
class Plan:
    study: Study
    sources: dict[DataName, str]
    store: Store
    retrain: bool

    @cached_property
    def searching(self) -> bool:
        """Whether trials were left when this was first asked. A new plan follows the search."""
        return bool(self._untrained(self.store.trials(self.study, list(self.sources))))

    @cached_property
    def jobs(self) -> list[Job]:
        """The trials while the search lasts, and then the study's runs."""
        listed = self.store.trials if self.searching else self.store.jobs
        return listed(self.study, list(self.sources))

    def _is_local(self, job: Job) -> bool:
        return self.retrain or not self.store.published(job)

    @property
    def local(self) -> list[Job]:
        """The runs that no published record serves."""
        return list(filter(self._is_local, self.jobs))

    def _untrained(self, jobs: list[Job]) -> list[Job]:
        return [job for job in jobs if self._is_local(job) and not self.store.own(job).is_complete]

    def to_train(self) -> list[Job]:
        """By seed or trial, so that every model has a result early. Two archs may be one run."""
        left = {job.spec.id: job for job in self._untrained(self.jobs)}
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

    def check(self) -> None:
        """Whatever would stop the study after hours of training stops it now."""
        study, datasets = self.study, list(self.sources)
        self.store.catch_up(study)
        for line in review_runs(
            self.store, self.store.possible_jobs(study, datasets), self.retrain
        ):
            view.console.print(line)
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
                prepare(source, study.recipe.image_size, study.skip_broken)
                test = open_dataset(dataset.digest, study.recipe).splits["test"]
                if study.evaluation.official_corruptions:
                    check_official(Path(study.evaluation.official_corruptions), test.labels)
        self.store.bind(study, self.sources)

    def executing(self, name: str) -> AbstractContextManager[Execution]:
        parameters = {"study": str(self.study.path), "runs": str(self.store.folder)}
        return executing(name, self.store.study_folder(self.study) / f"{name}.ipynb", parameters)

    @contextmanager
    def checking_models(self) -> Iterator[None]:
        """Executes budget.ipynb meanwhile, unless runs only resume: those check for themselves."""
        resuming = [(self.store.own(job) / CHECKPOINT).exists() for job in self.to_train()]
        if resuming and all(resuming):
            yield
            return
        with self.executing("budget") as budget:
            yield
            budget.check()

    def training(self, job: Job, slot: Slot) -> AbstractContextManager[Execution]:
        parameters = {
            "study": str(self.study.path),
            "arch": job.arch,
            "seed": job.seed,
            "data": self.sources[job.dataset],
            "device": slot.device,
            "runs": str(self.store.folder),
            **({"trial": job.trial} if job.trial else {}),
        }
        return executing("train", self.store.own(job) / NOTEBOOK, parameters, slot.environment())

    def failure(self, job: Job, training: Execution) -> str | None:
        """Waits for the end. Only a completion record counts as success."""
        if (reason := training.failure()) or not self.store.own(job).is_complete:
            return f"{job.title} failed: {reason or 'it ended unfinished.'}"
        return None

    def evaluate(self) -> None:
        if self.lacking():
            view.console.print("Evaluating under noise and corruptions")
            with self.executing("evaluate") as evaluation:
                _watch(evaluation, self.lacking, "evaluation")
        if self.awaits_export():
            view.console.print("Exporting to ONNX")
            with self.executing("export") as export:
                _watch(export, self.unscored, "file")

    def time(self) -> None:
        bare = [run for run in map(self.store.find, self.jobs) if not (run / WEIGHTS).exists()]
        if bare:
            view.console.print(f"No latency is timed here, as {without_weights(bare[0])}")
            return
        view.console.print("Timing")
        with self.executing("latency") as latency:
            latency.check()


def _watch(execution: Execution, left: Callable[[], int], unit: str) -> None:
    total = left()
    with tqdm(total=total, unit=unit, disable=None, smoothing=0, leave=False) as bar:
        while execution.process.poll() is None:
            time.sleep(WATCH_SECONDS)
            bar.update(total - left() - bar.n)
    execution.check()
