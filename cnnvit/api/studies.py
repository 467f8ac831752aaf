"""The steps of a study that need torch. Each does what is lacking, and is what a notebook calls."""

import io
from contextlib import redirect_stdout
from dataclasses import dataclass
from functools import wraps
from itertools import groupby
from pathlib import Path
from statistics import median
from typing import Any

import pandas as pd
import torch

from cnnvit import places
from cnnvit.api.live import show_progress
from cnnvit.api.reuse import adopt
from cnnvit.api.runs import Run
from cnnvit.data.dataset import fetch_images, is_cached, open_dataset, resolve_data
from cnnvit.deploy.latency import time_runs
from cnnvit.errors import Refusal, counted
from cnnvit.evaluation.evaluate import evaluate
from cnnvit.evaluation.review import check
from cnnvit.models.budget import matched_costs
from cnnvit.records import run as files
from cnnvit.records.resolved import known_datasets, open_study, save_resolved, source_of
from cnnvit.records.store import Store
from cnnvit.records.timings import Occasion, comparable_timings, noise, setting
from cnnvit.study.arguments import checked
from cnnvit.study.datasets import BUILT_IN
from cnnvit.study.finalists import of_finalists
from cnnvit.study.identity import Job, plan_job
from cnnvit.study.load import load_study
from cnnvit.study.schema import Study
from cnnvit.study.stages import all_stages
from cnnvit.study.values import Count, Epochs, Seed
from cnnvit.training.device import Machine, choose_machine, devices
from cnnvit.training.loop import batch_sizes

Runs = list[tuple[Job, files.RunFolder]]


def on_one_dataset(study: Study, data: str | Path | None, store: Store) -> Study:
    """The study on this data, or else on its own. What a command has resolved is taken as it is."""
    sources = list(map(source_of, study.datasets)) or list(study.data)
    if len(sources) > 1 and not data:
        raise Refusal(f"{study.name} has several data sets: choose one with -p data NAME.")
    source = str(data or sources[0])
    resolved = [dataset for dataset in study.datasets if source_of(dataset) == source]
    if resolved and is_cached(resolved[0].digest, study.recipe):
        return study.on(resolved)
    known = [*study.datasets, *known_datasets(study, store)]
    return study.on([resolve_data(source, study.recipe, study, known)])


def device_memory() -> tuple[dict[str, float], str]:
    """Each device with its memory in GiB, and what there is to say if a GPU goes unused."""
    with redirect_stdout(io.StringIO()) as notice:
        memory = dict.fromkeys(devices(), 0.0)
    for name in memory:
        if name.startswith("cuda"):
            memory[name] = torch.cuda.get_device_properties(name).total_memory / 2**30
    return memory, notice.getvalue().strip()


@checked
def plan_run(
    study: Study | str | Path,
    arch: str,
    seed: Seed,
    *,
    trial: Count | None = None,
    data: str | Path | None = None,
    epochs: Epochs | None = None,
    runs: str | Path | None = None,
) -> Run:
    """A run of your own, ready for its `train()`. All that can be checked beforehand has been.

    `trial` takes a search's trial in place of its winner. Other `epochs` make another run, which
    the study does not count.

    >>> cnnvit.plan_run("demo", "vit", 11).id == cnnvit.plan_run("demo", "vit", "11").id
    True
    """
    given, store = load_study(study), Store(places.runs(runs))
    whole = of_finalists(given, [arch]) if given.screen else given
    recipe = whole.recipe.model_copy(update={"epochs": epochs or whole.recipe.epochs})
    study = whole.model_copy(update={"recipe": recipe})
    plan_job(study, arch, seed, BUILT_IN["digits"], trial)  # so a typo waits for no download
    (dataset,) = on_one_dataset(study, data, store).datasets
    fetch_images(dataset, study)  # at the model's own size
    job = plan_job(study, arch, seed, dataset, trial)
    if study.search and not trial:
        try:
            winner = store.winner(whole, arch, dataset)
        except Refusal as error:
            raise Refusal(f"{error} To train one trial, add -p trial NUMBER.") from None
        job = plan_job(study, arch, seed, dataset, winner.trial).with_seed(seed)
    told = adopt(store, [job])
    if store.own(job).is_complete:
        check([(job, store.own(job))], reuse=True)
    told += _describe(job)
    if recipe != whole.recipe:
        full = counted(whole.recipe.epochs, "epoch")
        told.append(f"{study.name} has {full}, so this run does not count towards it.")
    counts = recipe == whole.recipe and not given.datasets and len(given.data) == 1
    return _OwnRun(job, store.own(job), "\n".join(told), given.on([dataset]) if counts else None)


@dataclass(frozen=True, repr=False)
class _OwnRun(Run):
    """A report reads no image, so a run that no command asked for says which images it had."""

    resolved: Study | None = None

    @wraps(Run.train)
    def train(self, **keywords: Any) -> None:
        super().train(**keywords)
        if self.resolved:
            save_resolved(self.resolved, Store(self.folder.parent), by_command=False)


def _describe(job: Job) -> list[str]:
    recipe = job.spec.recipe
    cost = matched_costs(job.study, job.dataset.classes).loc[job.arch]
    splits = open_dataset(job.dataset, recipe).splits
    told = [*job.dataset.notes, *job.dataset.doubts]
    if job.trial:
        told.append(f"Trial {job.trial} of {len(job.study.trials)}, which will meet no test image")
    told.append(f"{cost['params']:,.0f} parameters, {cost['macs']:,.0f} MACs")
    told.append(", ".join(f"{len(split):,} {name}" for name, split in splits.items()) + " images")
    if job.spec.head == "frozen":
        return [*told, "Only its head is fitted."]
    steps = len(batch_sizes(len(splits["train"]), recipe.batch_size))
    length = f"{counted(recipe.epochs, 'epoch')} of {counted(steps, 'step')}"
    told.append(f"{length}: {counted(recipe.epochs * steps, 'step')}")
    if recipe.patience:
        told.append(f"It stops after {counted(recipe.patience, 'epoch')} without a better one.")
    return told


def _finished(study: Study, store: Store, some_will_do: bool = True) -> Runs:
    runs = [(job, store.find(job)) for job in store.jobs(study)]
    if missing := [job.title for job, run in runs if not run.is_complete]:
        told = f"Not trained yet: {', '.join(missing)}."
        if not some_will_do or len(missing) == len(runs):
            raise Refusal(f"{told} `cnnvit run` the study first.")
        print(f"{told} Going on with the rest.")
    return [(job, run) for job, run in runs if run.is_complete]


def _writable(store: Store, runs: Runs) -> Runs:
    """For work on their weights, which must still be those of today's networks."""
    check(runs)
    return [(job, store.writable(job)) for job, _ in runs]


@checked
def evaluate_study(
    study: Study | str | Path, *, device: str = "auto", runs: str | Path | None = None
) -> dict[str, Run]:
    """Gives each finished run the evaluations that it lacks, and returns the runs by title.

    >>> cnnvit.evaluate_study("paper")["vit seed 11"].predictions(condition="fog:3").shape
    (10000, 2)
    """
    (study, store), machine = open_study(study, runs), choose_machine(device)
    finished, stages = _finished(study, store), all_stages(study)
    for dataset, pairs in groupby(finished, lambda pair: pair[0].dataset):
        if lacking := [(job, run) for job, run in pairs if not all(map(run.has_stage, stages))]:
            fetch_images(dataset, study)
            done = enumerate(evaluate(_writable(store, lacking), stages, machine), 1)
            show_progress(f"{dataset.name}: {n} of {len(stages)} evaluations" for n, _ in done)
    return {job.title: Run(job, store.find(job)) for job, _ in finished}


@checked
def export_study(study: Study | str | Path, *, runs: str | Path | None = None) -> pd.DataFrame:
    """Makes and scores each finished run's ONNX files.

    Returns a row for each fp32 file, and for each quantisation that was tried.

    >>> cnnvit.export_study("tuned").empty
    tuned asks for no files: see evaluation.exports.
    True
    """
    from cnnvit.deploy.exports import export_runs  # ONNX takes seconds to import

    study, store = open_study(study, runs)
    if not any(map(study.exports_of, study.models)):
        print(f"{study.name} asks for no files: see evaluation.exports.")
    choose_machine("cpu")  # it sets the threads
    finished = _finished(study, store)
    waiting = _writable(store, [(job, run) for job, run in finished if run.awaits_export(job)])
    for job, run in waiting:
        if not all(run.is_scored(study, runtime) for runtime in study.exports_of(job.arch)):
            fetch_images(job.dataset, study)
    show_progress(export_runs(waiting))
    rows: list[tuple[object, ...]] = []
    for job, _ in finished:
        for export in filter(None, map(store.find(job).export, study.exports_of(job.arch))):
            rows += [
                (job.title, t.method, 100 * t.lost, t.latency_ms, t.method == export.method)
                for t in export.trials
            ] or [(job.title, export.precision, None, None, export.failure or True)]
    return pd.DataFrame(rows, columns=["run", "file", "points_lost", "latency_ms", "kept"])


def _timed_here(runs: Runs, machine: Machine, store: Store) -> list[Occasion]:
    """The newest sitting's timings, if it was on this machine and left out no file that is here.

    Published timings are another machine's, even if its hardware has the same name.
    """
    own = [
        each
        for each in comparable_timings(runs)
        if not setting(each).imported
        and not all(store.came_published(job, setting(each)) for job, _ in runs)
    ]
    newest = [each for each in own if setting(each).measured == setting(own[0]).measured]
    found = {setting(each).runtime: setting(each).hardware for each in newest}
    by_arch = [[run for job, run in runs if job.arch == arch] for arch in runs[0][0].study.models]
    exports = runs[0][0].study.evaluation.exports
    files = {r for r in exports if any(all(run.has_file(r) for run in one) for one in by_arch)}
    return newest if found.get("eager") == machine.hardware and files <= found.keys() else []


@checked
def time_study(
    study: Study | str | Path,
    *,
    device: str = "auto",
    runs: str | Path | None = None,
    again: bool = False,
) -> pd.DataFrame:
    """Times every run, unless the newest timings are this machine's. Returns each run's median.

    >>> sorted(set(cnnvit.time_study("tuned")["runtime"]))
    Some runs are stored without weights, so only their stored timings can be used.
    ['eager']
    """
    (study, store), machine = open_study(study, runs), choose_machine(device)
    finished = _finished(study, store, some_will_do=False)  # they take turns, to be comparable
    if not all((run / files.WEIGHTS).exists() for _, run in finished):
        print("Some runs are stored without weights, so only their stored timings can be used.")
        known = comparable_timings(finished)
    elif again or not (known := _timed_here(finished, machine, store)):
        if busy := [run.folder.name for run in store.others() if run.is_busy_here]:
            raise Refusal(f"{busy[0]} is training, which would spoil the timings. Try again later.")
        time_runs(finished := _writable(store, finished), machine)
        known = _timed_here(finished, machine, store)
    for occasion in known:
        if reason := noise(occasion):
            print(f"Too noisy to rank in {setting(occasion).runtime}: {reason}.")
    rows = [
        (job.title, t.runtime, len(t.samples_ms), t.settings.threads, median(t.samples_ms))
        for occasion in known
        for job, t in zip(
            [job for arch in occasion for job, _ in finished if job.arch == arch],
            [timing for timings in occasion.values() for timing in timings],
            strict=True,
        )
    ]
    return pd.DataFrame(rows, columns=["run", "runtime", "timings", "threads", "median_ms"])
