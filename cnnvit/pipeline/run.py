"""`cnnvit run`: does what a study lacks, in order."""

import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from tqdm import tqdm

from cnnvit.data.cache import prepare
from cnnvit.data.dataset import open_dataset
from cnnvit.data.official import check_official
from cnnvit.errors import Refusal
from cnnvit.pipeline import view
from cnnvit.pipeline.execute import Execution, executing
from cnnvit.pipeline.sharing import Slot, find_devices, share
from cnnvit.records.run import NOTEBOOK, WEIGHTS, locked
from cnnvit.records.status import standings
from cnnvit.records.store import Store
from cnnvit.records.verify import verify
from cnnvit.study.datasets import BUILT_IN, DataName
from cnnvit.study.identity import Job, plan_jobs
from cnnvit.study.schema import Study
from cnnvit.study.stages import all_stages

POLL_SECONDS = 0.5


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


def run_study(
    study: Study, sources: dict[DataName, str], store: Store, at_once: int | None, retrain: bool
) -> None:
    """Everything but the report."""
    folder = store.study_folder(study)
    common = {"study": str(study.path), "runs": str(store.folder)}
    with locked(folder / "lock", f"Another `cnnvit run` is working on {study.name}."):
        jobs = plan_jobs(study, list(sources))
        local = [job for job in jobs if retrain or not store.published(job)]
        # Two archs may be one model under two names, and so one run.
        to_train = list({j.spec.id: j for j in local if not store.own(j).is_complete}.values())
        _check_first(study, sources, store, jobs, to_train)
        store.bind(study, list(sources))

        view.console.print(f"{study.name}: {len(jobs)} runs, {len(to_train)} to train")
        with executing("budget", folder / "budget.ipynb", common) as budget:
            devices = find_devices() if to_train else {}
            budget.check()
        if to_train:
            _train(to_train, jobs, sources, store, share(len(local), devices, at_once), retrain)
        if _lacking(store, jobs):
            view.console.print("Evaluating under noise and corruptions")
            with executing("evaluate", folder / "evaluate.ipynb", common) as evaluation:
                _watch(evaluation, partial(_lacking, store, jobs), "evaluation")
        if any(store.find(job).awaits_export(study) for job in jobs):
            view.console.print("Exporting to ONNX")
            with executing("export", folder / "export.ipynb", common) as export:
                _watch(export, partial(_unscored, store, jobs), "file")
        if all((store.find(job) / WEIGHTS).exists() for job in jobs):
            view.console.print("Timing")
            with executing("latency", folder / "latency.ipynb", common) as latency:
                latency.check()
        else:
            view.console.print("Some runs were published without weights: --retrain to time here")


def _lacking(store: Store, jobs: list[Job]) -> int:
    stages = all_stages(jobs[0].study)
    return sum(not run.has_stage(stage) for run in map(store.find, jobs) for stage in stages)


def _unscored(store: Store, jobs: list[Job]) -> int:
    """How many exported files still need the images."""
    study, runs = jobs[0].study, [r for r in map(store.find, jobs) if (r / WEIGHTS).exists()]
    return sum(not run.is_scored(study, name) for run in runs for name in study.evaluation.exports)


def _check_first(
    study: Study, sources: dict[DataName, str], store: Store, jobs: list[Job], to_train: list[Job]
) -> None:
    """Whatever would stop the study after hours of training stops it now."""
    for job in jobs:
        if job not in to_train and (run := store.find(job)).is_complete:
            verify(run, job.spec)
            if _lacking(store, [job]) and not (run / WEIGHTS).exists():
                raise Refusal(
                    f"{job.title} is stored without weights, so it cannot be evaluated in a new "
                    "way. Add --retrain."
                )
    for dataset, source in sources.items():
        own = [job for job in jobs if job.dataset == dataset]
        if any(job in to_train for job in own) or _lacking(store, own) or _unscored(store, own):
            prepare(source, study.recipe.image_size, study.skip_broken)
            test = open_dataset(dataset.digest, study.recipe).splits["test"]
            if study.evaluation.official_corruptions:
                check_official(Path(study.evaluation.official_corruptions), test.labels)


def _train(
    to_train: list[Job],
    jobs: list[Job],
    sources: dict[DataName, str],
    store: Store,
    slots: list[Slot],
    retrain: bool,
) -> None:
    """A failed run does not stop the others. Only a completion record counts as success."""
    waiting = sorted(to_train, key=lambda job: job.seed)  # so that every model has a result early
    running: dict[int, tuple[Job, Execution]] = {}
    failures = []
    with ExitStack() as stack:
        show = stack.enter_context(view.watching(len(slots)))
        while waiting or running:
            for place, slot in enumerate(slots):
                if waiting and place not in running:
                    job = waiting.pop(0)
                    parameters = {
                        "study": str(job.study.path),
                        "arch": job.arch,
                        "seed": job.seed,
                        "data": sources[job.dataset],
                        "device": slot.device,
                        "runs": str(store.folder),
                    }
                    output = store.own(job) / NOTEBOOK
                    started = executing("train", output, parameters, slot.environment())
                    running[place] = job, stack.enter_context(started)
            time.sleep(POLL_SECONDS)
            for place, (job, execution) in list(running.items()):
                if execution.process.poll() is not None:
                    del running[place]
                    reason = execution.failure()
                    if reason or not store.own(job).is_complete:
                        failures.append(f"{job.title} failed: {reason or 'it ended unfinished.'}")
                        view.console.print(failures[-1])
            show(standings(store, jobs, use_published=not retrain))
    if failures:
        kept = "The other runs are kept, and the same command goes on from here."
        raise Refusal("\n".join([*failures, kept]))


def _watch(execution: Execution, left: Callable[[], int], unit: str) -> None:
    total = left()
    with tqdm(total=total, unit=unit, disable=None, smoothing=0, leave=False) as bar:
        while execution.process.poll() is None:
            time.sleep(2 * POLL_SECONDS)
            bar.update(total - left() - bar.n)
    execution.check()
