"""Finds a job's run: among the user's own, or else among the published ones."""

import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path

from cnnvit import places
from cnnvit.errors import Refusal
from cnnvit.lock import locked
from cnnvit.records.files import read_sealed, write_sealed
from cnnvit.records.formats import DataBinding
from cnnvit.records.run import WEIGHTS, Run
from cnnvit.study.datasets import BUILT_IN, DataName
from cnnvit.study.identity import Job, plan_jobs
from cnnvit.study.schema import Study

BINDING = "datasets.json"


@dataclass(frozen=True)
class Store:
    """A runs folder."""

    folder: Path

    def own(self, job: Job) -> Run:
        return Run(self.folder / job.spec.folder_name)

    def published(self, job: Job) -> Run | None:
        """Our copy of the published record, if it has been added to here; else the record."""
        name = job.spec.folder_name
        candidates = [self.folder / "published" / name]
        for root in places.roots():
            candidates.append(root / "reports" / job.study.name / "records" / name)
            candidates += sorted(root.glob(f"reports/*/records/{name}"))
        return next((Run(folder) for folder in candidates if folder.is_dir()), None)

    def find(self, job: Job) -> Run:
        own = self.own(job)
        return own if own.is_complete else self.published(job) or own

    def writable(self, job: Job) -> Run:
        """The run, ready for new evaluations and timings. A published record is copied first."""
        run = self.find(job)
        if run.folder.is_relative_to(self.folder):
            return run
        copy = self.folder / "published" / run.folder.name
        copy_record(run, copy, weights=True)
        return Run(copy)

    def others(self) -> list[Run]:
        return [Run(spec.parent) for spec in sorted(self.folder.glob("*/spec.json"))]

    def study_folder(self, study: Study) -> Path:
        return self.folder / "studies" / study.name

    def bind(self, study: Study, datasets: list[DataName], keep_others: bool = False) -> None:
        """Remembers what the study's `data` stands for, so that a report needs no data."""
        path = self.study_folder(study) / BINDING
        with locked(path.with_suffix(".lock")):
            if not (keep_others and set(datasets) <= set(_bound(path, study) or ())):
                write_binding(path.parent, study, datasets)

    def datasets(self, study: Study) -> list[DataName] | None:
        """The data that the study last ran on, if that is known without reading it."""
        if bound := _bound(self.study_folder(study) / BINDING, study):
            return bound
        if all(name in BUILT_IN for name in study.data):
            return [BUILT_IN[name] for name in study.data]
        published = (root / "reports" / study.name / "records" / BINDING for root in places.roots())
        return next(filter(None, (_bound(path, study) for path in published)), None)

    def jobs(self, study: Study) -> list[Job]:
        if datasets := self.datasets(study):
            return plan_jobs(study, datasets)
        raise Refusal(f"{study.name} has no runs on its data in {self.folder}: `cnnvit run` it.")


def write_binding(folder: Path, study: Study, datasets: list[DataName]) -> None:
    write_sealed(folder / BINDING, DataBinding(declared=_declared(study), datasets=tuple(datasets)))


def _declared(study: Study) -> tuple[str, ...]:
    return tuple(Path(data).name for data in study.data)


def _bound(path: Path, study: Study) -> list[DataName] | None:
    if not path.is_file():
        return None
    try:
        binding = read_sealed(path, DataBinding)
    except Refusal as error:
        raise Refusal(f"{error} Delete it, and `cnnvit run` writes it again.") from None
    return list(binding.datasets) if binding.declared == _declared(study) else None


def copy_record(run: Run, to: Path, weights: bool) -> None:
    """Copies all but `local/`. The copy appears whole, and may replace the run itself."""
    to.parent.mkdir(parents=True, exist_ok=True)
    skip = shutil.ignore_patterns("local", ".*", *([] if weights else [WEIGHTS]))
    with tempfile.TemporaryDirectory(dir=to.parent, prefix=".") as scratch:
        staged = Path(scratch) / "new"
        shutil.copytree(run.folder, staged, ignore=skip, copy_function=shutil.copyfile)
        if to.exists():
            to.rename(Path(scratch) / "old")
        staged.rename(to)
