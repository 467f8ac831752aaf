"""The steps that supply what a study lacks. Each executes a notebook on the resolved study."""

from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import replace
from pathlib import Path
from typing import Any

from tqdm import tqdm

from cnnvit.analysis.inspection import normal_class
from cnnvit.data.dataset import Dataset, fetch_images, open_dataset
from cnnvit.data.official import check_official
from cnnvit.errors import Refusal
from cnnvit.pipeline.execute import TORCH, Kernel, Kernels, shipped
from cnnvit.pipeline.plan import Plan
from cnnvit.pipeline.progress import ProgressLine, watch
from cnnvit.pipeline.slots import Slot
from cnnvit.pipeline.status import standings, summary
from cnnvit.records.provenance import allowed_threads
from cnnvit.records.resolved import save_resolved, source_of
from cnnvit.records.run import NOTEBOOK, WEIGHTS
from cnnvit.records.screens import finalists, read_screening, screen_progress
from cnnvit.records.verify import verify, without_weights
from cnnvit.study.datasets import DataName
from cnnvit.study.identity import Job

VIEW_SECONDS = 2


def _notebook(plan: Plan, step: str) -> Path:
    own = [path for path in map(Path, plan.study.notebooks) if path.name == f"{step}.ipynb"]
    return own[0] if own else shipped(step)


def _parameters(plan: Plan) -> dict[str, Any]:
    file = save_resolved(plan.study, plan.store)
    return {"study": str(file), "runs": str(plan.store.folder)}


def _execute(plan: Plan, name: str, kernels: Kernels) -> Future[None]:
    output = plan.store.study_folder(plan.study) / f"{name}.ipynb"
    return kernels.main.execute(_notebook(plan, name), output, _parameters(plan), allowed_threads())


def _open(plan: Plan, dataset: DataName) -> Dataset:
    """Downloads built-in data, if need be."""
    fetch_images(dataset, plan.study)
    return open_dataset(dataset, plan.study.recipe)


def screen(plan: Plan, kernels: Kernels) -> Plan:
    """Executes the screen, unless it is stored, and returns the plan of its finalists."""
    study, store = plan.study, plan.store

    def count() -> tuple[int, int]:
        progress = screen_progress(study, store)
        return (progress.step, progress.steps) if progress else (0, 0)

    split_digest = _open(plan, study.datasets[0]).split_digest
    stored = read_screening(study, store, use_published=not plan.retrain)
    if not (stored and stored.is_current(study, split_digest)):
        print("Screening the frozen models")
        watch(_execute(plan, "screen", kernels), count)
    chosen = finalists(study, store)
    fetch_images(study.datasets[0], chosen)
    for candidate in chosen.candidates:
        if candidate.fate == "not loaded":
            print(f"{candidate.label} is left out: {candidate.reason}")
    return replace(plan, study=chosen)


def tell_of_data(plan: Plan) -> None:
    """Whatever the audit would say is said before any training."""
    for dataset in plan.study.datasets:
        if plan.study.selection.normal:
            normal_class(plan.study, _open(plan, dataset).classes)  # which refuses an unknown one
        if dataset.family_count:
            families = (
                "1 family" if dataset.family_count == 1 else f"{dataset.family_count:,} families"
            )
            print(f"{dataset.name} has {families} of related photos. Each stays in one split.")
        for line in (*dataset.notes, *dataset.doubts):
            print(line)


def check_runs(plan: Plan, kernels: Kernels) -> None:
    """Whatever would stop the study after hours of training stops it now."""
    study, store = plan.study, plan.store
    jobs = store.possible_jobs(study)
    if store.stored(jobs, not plan.retrain) or any(map(store.before_edit, jobs)):
        for line in kernels.main.call(
            "cnnvit.api.reuse:settle", store, jobs, plan.retrain
        ).result():
            print(line)
    to_train = plan.to_train()  # only now, since that may have moved and copied runs
    for job in plan.jobs:
        run = store.find(job)
        if job in to_train or not run.is_complete:
            continue
        verify(run, job.spec)
        if not job.trial and plan.lacking([job]) and not (run / WEIGHTS).exists():
            raise Refusal(f"{job.title} cannot be evaluated anew: {without_weights(run)}")
    for dataset in study.datasets:
        own = [job for job in plan.jobs if job.dataset == dataset]
        if plan.searching or plan.lacking(own) or plan.unscored(own) or plan.to_train(own):
            opened = _open(plan, dataset)
            if study.evaluation.official_corruptions:
                check_official(Path(study.evaluation.official_corruptions), opened["test"].labels)
    print(plan.describe())


def check_budget(plan: Plan, kernels: Kernels) -> None:
    _execute(plan, "budget", kernels).result()


def train(plan: Plan, jobs: list[Job], slots: list[Slot], kernels: Kernels) -> None:
    """Those of `jobs` that need it. A failed run does not stop the others."""
    waiting, failures = plan.to_train(jobs), []
    parameters = _parameters(plan)
    free = list(zip(kernels.first(min(len(slots), len(waiting)), TORCH), slots, strict=False))
    running: dict[Future[None], tuple[Job, tuple[Kernel, Slot]]] = {}
    with ProgressLine() as line:
        while waiting or running:
            while waiting and free:
                job, place = waiting.pop(0), free.pop(0)
                running[_start_training(plan, job, parameters, *place)] = job, place
            for notebook in wait(running, VIEW_SECONDS, FIRST_COMPLETED).done:
                job, place = running.pop(notebook)
                free.append(place)
                # Only a completion record counts as success.
                if notebook.exception() or not plan.store.own(job).is_complete:
                    reason = notebook.exception() or "it ended unfinished."
                    failures.append(f"{job.title} failed: {reason}")
                    tqdm.write(failures[-1])
            rows = standings(plan.store, jobs, use_published=not plan.retrain)
            each = [f"{row.job.title} {row.share:.0%}" for row in rows if row.state == "running"]
            share = sum(row.share for row in rows) / len(rows)
            finished = sum(row.state == "done" for row in rows)
            line.show(share, "; ".join([summary(rows, len(slots)), *each]), finished)
    if failures:
        kept = "The other runs are kept, and the same command goes on from here."
        raise Refusal("\n".join([*failures, kept]))


def _start_training(
    plan: Plan, job: Job, shared: dict[str, Any], kernel: Kernel, slot: Slot
) -> Future[None]:
    parameters = shared | {"arch": job.arch, "seed": job.seed, "device": slot.device}
    parameters["data"] = source_of(job.dataset)
    if job.trial:
        parameters["trial"] = job.trial
    output = plan.store.own(job) / NOTEBOOK
    return kernel.execute(_notebook(plan, "train"), output, parameters, slot.threads)


def evaluate(plan: Plan, kernels: Kernels) -> None:
    lacking = plan.lacking()
    if lacking:
        print("Evaluating")
        watch(_execute(plan, "evaluate", kernels), lambda: (lacking - plan.lacking(), lacking))
    if plan.awaits_export():
        print("Exporting to ONNX")
        unscored = plan.unscored()
        watch(_execute(plan, "export", kernels), lambda: (unscored - plan.unscored(), unscored))


def time_models(plan: Plan, kernels: Kernels) -> None:
    if not plan.study.is_timed:
        return
    bare = [run for run in map(plan.store.find, plan.jobs) if not (run / WEIGHTS).exists()]
    if bare:
        print(f"Only stored latencies are used, as {without_weights(bare[0])}")
        return
    print("Timing")
    _execute(plan, "latency", kernels).result()  # unwatched, so that the machine is idle
