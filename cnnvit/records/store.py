"""Finds a job's run: among the user's own, or else among the published ones."""

from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from cnnvit import places
from cnnvit.errors import Refusal
from cnnvit.lock import locked
from cnnvit.records.copies import copy_record, top_up
from cnnvit.records.files import read_sealed, write_sealed
from cnnvit.records.formats import DataBinding, Screening, Shelf, TimingRecord
from cnnvit.records.run import WEIGHTS, Run
from cnnvit.records.verify import faults, verify
from cnnvit.study.datasets import BUILT_IN, DataName
from cnnvit.study.identity import Job, plan_jobs, plan_trials, screen_id, shelf_id
from cnnvit.study.load import load_study, with_flags
from cnnvit.study.recipe import merit
from cnnvit.study.schema import FROZEN, Study

BINDING, COPIES, SCREENS = "datasets.json", "published", "screens"


@dataclass(frozen=True)
class Store:
    """A runs folder."""

    folder: Path

    def own(self, job: Job) -> Run:
        return Run(self.folder / job.spec.folder_name)

    def published(self, job: Job) -> Run | None:
        """Our copy of the published record, if it has been added to here; else the record."""
        copy = self.folder / COPIES / job.spec.folder_name
        return Run(copy) if copy.is_dir() else _record(job.study, copy.name)

    def came_published(self, job: Job, timing: TimingRecord) -> bool:
        """Whether the timing came with a published record, and was not made in this folder."""
        record = None if self.own(job).is_complete else _record(job.study, job.spec.folder_name)
        return record is not None and timing.measured in {t.measured for t in record.timings()}

    def catch_up(self, study: Study, timings: bool = False) -> None:
        """Gives our copies what their published records have gained since, as after an upgrade.

        The newest timings choose the model, so other machines' come only when asked for.
        """
        for copy in map(Run, sorted(self.folder.glob(f"{COPIES}/*"))):
            if (record := _record(study, copy.folder.name)) and not copy.is_busy:
                top_up(copy, record, timings)

    def find(self, job: Job) -> Run:
        own = self.own(job)
        return own if own.is_complete else self.published(job) or own

    def writable(self, job: Job) -> Run:
        """The run, ready for new evaluations and timings. A published record is copied first."""
        run = self.find(job)
        if run.folder.is_relative_to(self.folder):
            return run
        copy = self.folder / COPIES / run.folder.name
        with locked(self.folder / f"{COPIES}.lock"):  # two notebooks may ask at once
            if not copy.is_dir():
                copy_record(run, copy, weights=True)
        return Run(copy)

    def others(self) -> list[Run]:
        return [Run(spec.parent) for spec in sorted(self.folder.glob("*/spec.json"))]

    def study_folder(self, study: Study) -> Path:
        return self.folder / "studies" / study.name

    def stored(self, jobs: list[Job], use_published: bool) -> list[tuple[Job, Run]]:
        """The runs that would be reused or resumed, each once. One that is training is left out."""
        found = {(self.find(job) if use_published else self.own(job)): job for job in jobs}
        return [(job, run) for run, job in found.items() if run.folder.is_dir() and not run.is_busy]

    def before_edit(self, job: Job) -> list[tuple[Job, Run]]:
        """For a job without a run, those that differ only in the text of the model's own file."""
        if not job.spec.source or self.find(job).folder.exists():
            return []
        found, stem = [], job.spec.folder_name.rpartition("-")[0]
        for run in map(Run, sorted(self.folder.glob(f"{stem}-*"))):
            with suppress(Refusal):
                earlier = job.spec.model_copy(update={"source": run.spec().source})
                whole = not faults(run, earlier) and (run / WEIGHTS).exists()
                if whole and run.completion().outputs:
                    found.append((replace(job, spec=earlier), run))
        return found

    def bind(self, study: Study, sources: dict[DataName, str], keep_others: bool = False) -> None:
        """Remembers what the study's `data` stands for, so that a report needs no data."""
        known = _bound(self.study_folder(study) / BINDING, study) if keep_others else None
        if not (known and known.self_normalising and set(sources) <= set(known.datasets)):
            found: dict[str, Any] = {"datasets": tuple(sources), "sources": tuple(sources.values())}
            found["flags"] = study.flags
            self.rebind(
                study, DataBinding(declared=_declared(study), self_normalising=True, **found)
            )

    def rebind(self, study: Study, binding: DataBinding) -> None:
        path = self.study_folder(study) / BINDING
        with locked(path.with_suffix(".lock")):
            write_sealed(path, binding)

    def binding(self, study: Study) -> DataBinding | None:
        """What the study last ran on: here, or else where it was published."""
        if own := _bound(self.study_folder(study) / BINDING, study):
            return own
        if all(name in BUILT_IN for name in study.data):
            datasets = tuple(BUILT_IN[name] for name in study.data)
            return DataBinding(declared=study.data, datasets=datasets, self_normalising=True)
        published = (root / "reports" / study.name / "records" / BINDING for root in places.roots())
        return next(filter(None, (_bound(path, study) for path in published)), None)

    def datasets(self, study: Study) -> list[DataName] | None:
        """The data that the study last ran on, if that is known without reading it."""
        return list(binding.datasets) if (binding := self.binding(study)) else None

    def publish_binding(self, study: Study, folder: Path) -> None:
        if binding := self.binding(study):
            write_sealed(folder / BINDING, binding.model_copy(update={"sources": ()}))
            if study.screen and (screening := self.screening(study, binding.datasets[0])):
                write_sealed(folder / _screen_name(study, binding.datasets[0]), screening)

    def shelf(self, study: Study) -> Shelf | None:
        with suppress(Refusal):  # it is soon measured again
            return read_sealed(self.folder / SCREENS / f"shelf-{shelf_id(study)}.json", Shelf)
        return None

    def write_shelf(self, study: Study, shelf: Shelf) -> None:
        write_sealed(self.folder / SCREENS / f"shelf-{shelf_id(study)}.json", shelf)

    def screening(self, study: Study, dataset: DataName, own: bool = False) -> Screening | None:
        """A funnel's screen: ours, or else a published one."""
        name, roots = _screen_name(study, dataset), [] if own else places.roots()
        published = (root / "reports" / study.name / "records" / name for root in roots)
        for path in filter(Path.is_file, [self.folder / SCREENS / name, *published]):
            try:
                return read_sealed(path, Screening)
            except Refusal as error:
                raise Refusal(f"{error} Delete it, and `cnnvit run` screens again.") from None
        return None

    def write_screening(self, study: Study, dataset: DataName, screening: Screening) -> None:
        write_sealed(self.folder / SCREENS / _screen_name(study, dataset), screening)

    def finals(self, study: Study, dataset: DataName) -> Study:
        """A funnel as a study of its finalists, with the seeds that all of them have finished."""
        if not (study.screen and (screening := self.screening(study, dataset))):
            return study
        tuned = () if study.screen.quick else screening.tuned
        archs, seeds = [*(arch + FROZEN for arch in screening.frozen), *tuned], 1
        while tuned and seeds < len(study.unscreened.seeds):
            jobs = plan_jobs(study.finals(archs, seeds + 1), [dataset])
            if not all(self.find(job).is_complete for job in jobs):
                break
            seeds += 1
        return study.finals(archs, seeds)

    def _as_run(
        self, study: Study, datasets: list[DataName] | None
    ) -> tuple[Study, list[DataName]]:
        """Unless the data is given, the study as it last ran, so that its records are found."""
        if datasets:
            return study, datasets
        if not (binding := self.binding(study)):
            raise Refusal(
                f"{study.name} has no runs on its data in {self.folder}: `cnnvit run` it."
            )
        if not binding.self_normalising:
            study = study.model_copy(update={"self_normalised": frozenset()})
        return study, list(binding.datasets)

    def trials(self, study: Study, datasets: list[DataName] | None = None) -> list[Job]:
        study, datasets = self._as_run(study, datasets)
        return [
            trial
            for dataset in datasets
            for arch in study.models
            for trial in plan_trials(study, arch, dataset)
        ]

    def possible_jobs(self, study: Study, datasets: list[DataName] | None = None) -> list[Job]:
        """Every run that the study may ask for, whichever trials win."""
        trials = self.trials(study, datasets)
        others = [trial.with_seed(seed) for trial in trials for seed in study.seeds[1:]]
        return [*trials, *others] or self.jobs(study, datasets)

    def winner(self, study: Study, arch: str, dataset: DataName) -> Job:
        return self._winners(study, plan_trials(study, arch, dataset))[0]

    def _winners(self, study: Study, trials: list[Job]) -> list[Job]:
        if left := [trial.title for trial in trials if not self.find(trial).is_complete]:
            raise Refusal(
                f"{study.name}'s search has not ended: it lacks {', '.join(left)}. "
                "`cnnvit run` goes on with it."
            )
        return self.leaders(trials)

    def leaders(self, trials: list[Job]) -> list[Job]:
        """For each model and data set, the finished trial with the best validation accuracy.

        A tie keeps the earlier one.
        """
        scores: dict[tuple[str, DataName], list[tuple[float, Job]]] = defaultdict(list)
        for trial in trials:
            if (run := self.find(trial)).is_complete:
                verify(run, trial.spec)
                accuracy = max(map(merit, run.history().to_dict("records")))[0]
                scores[trial.arch, trial.dataset].append((accuracy, trial))
        return [max(own, key=lambda pair: pair[0])[1] for own in scores.values()]

    def is_searching(self, study: Study) -> bool:
        return not all(self.find(trial).is_complete for trial in self.trials(study))

    def jobs(self, study: Study, datasets: list[DataName] | None = None) -> list[Job]:
        """Each model and seed. Where the study has a search, they follow its winners."""
        study, datasets = self._as_run(study, datasets)
        if study.screen and not study.shelf:
            raise Refusal(f"{study.name}'s screen has not ended. `cnnvit run` goes on with it.")
        if not study.search:
            return plan_jobs(study, datasets)
        winners = self._winners(study, self.trials(study, datasets))
        return [winner.with_seed(seed) for winner in winners for seed in study.seeds]


def open_study(study: Study | str | Path, runs: str | Path | None) -> tuple[Study, Store]:
    """A study as it last ran in this runs folder: with the flags of that command."""
    study, store = load_study(study), Store(places.runs(runs))
    binding = store.binding(study)
    study = with_flags(study, binding.flags if binding else {})
    return store.finals(study, binding.datasets[0]) if binding else study, store


def _screen_name(study: Study, dataset: DataName) -> str:
    return f"screen-{screen_id(study.unscreened, dataset)}.json"


def _record(study: Study, name: str) -> Run | None:
    candidates = []
    for root in places.roots():
        candidates.append(root / "reports" / study.name / "records" / name)
        candidates += sorted(root.glob(f"reports/*/records/{name}"))
    return next((Run(folder) for folder in candidates if folder.is_dir()), None)


def _declared(study: Study) -> tuple[str, ...]:
    return tuple(Path(data).name for data in study.data)


def _bound(path: Path, study: Study) -> DataBinding | None:
    if not path.is_file():
        return None
    try:
        binding = read_sealed(path, DataBinding)
    except Refusal as error:
        raise Refusal(f"{error} Delete it, and `cnnvit run` writes it again.") from None
    return binding if binding.declared == _declared(study) else None
