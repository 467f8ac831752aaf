"""The cells of the notebooks that work on weights: train, evaluate, export and latency."""

from dataclasses import dataclass
from itertools import groupby
from statistics import median

import pandas as pd
import torch

from cnnvit import places
from cnnvit.data.cache import prepare
from cnnvit.data.dataset import is_cached, open_dataset
from cnnvit.deploy.latency import time_runs
from cnnvit.errors import Refusal, clock, counted
from cnnvit.evaluation.review import adopt, check
from cnnvit.evaluation.stages import evaluate
from cnnvit.models.budget import matched_costs
from cnnvit.notebook.parameters import Parameters
from cnnvit.notebook.progress import show_progress
from cnnvit.records.run import WEIGHTS, Run
from cnnvit.records.store import Store
from cnnvit.records.timings import Occasion, comparable_timings, noise, setting
from cnnvit.records.verify import restart_notice
from cnnvit.study.datasets import BUILT_IN, NAMES, DataName
from cnnvit.study.identity import Job, plan_job
from cnnvit.study.schema import Study
from cnnvit.study.stages import all_stages, core_stages
from cnnvit.training.attempt import train_run
from cnnvit.training.device import Machine, choose_machine
from cnnvit.training.loop import batch_sizes


@dataclass(frozen=True)
class Training:
    job: Job
    run: Run
    machine: Machine


def plan_training(parameters: Parameters) -> Training:
    """Checks everything that can be checked before training, quickest first."""
    study, machine = parameters.load(), choose_machine(parameters.device)
    plan_job(study, parameters.arch, parameters.seed, BUILT_IN["digits"], parameters.trial)
    if len(study.data) > 1 and not parameters.data:
        raise Refusal(f"{study.name} has several data sets: choose one with -p data NAME.")
    source = parameters.data or study.data[0]
    dataset = prepare(source, study.recipe.image_size, study.skip_broken)
    whole = parameters.model_copy(update={"epochs": None}).load()
    job = plan_job(study, parameters.arch, parameters.seed, dataset, parameters.trial)
    if study.search and not job.trial:
        try:
            winner = parameters.store.winner(whole, job.arch, dataset)
        except Refusal as error:
            raise Refusal(f"{error} To train one trial, add -p trial NUMBER.") from None
        job = plan_job(study, job.arch, job.seed, dataset, winner.trial).with_seed(job.seed)
    cost = matched_costs(study, dataset.classes).loc[job.arch]
    if len(study.data) == 1:
        where = source if source in NAMES else str(places.in_project(source))
        parameters.store.bind(study, {dataset: where}, keep_others=True)
    for line in adopt(parameters.store, [job]):
        print(line)
    if (run := parameters.store.own(job)).is_complete:
        check([(job, run)], reuse=True)

    recipe = job.spec.recipe
    splits = open_dataset(dataset.digest, recipe).splits
    per_epoch = len(batch_sizes(len(splits["train"]), recipe.batch_size))
    print(f"Run {job.spec.id}: {job.arch}, seed {job.seed}, on {dataset.name}")
    if job.trial:
        print(f"Trial {job.trial} of {len(study.trials)}, which will meet no test image")
    print(f"{cost['params']:,.0f} parameters, {cost['macs']:,.0f} MACs")
    print(", ".join(f"{len(split):,} {name}" for name, split in splits.items()), "images")
    each, total = (counted(steps, "step") for steps in (per_epoch, recipe.epochs * per_epoch))
    print(f"{counted(recipe.epochs, 'epoch')} of {each}: {total}")
    if recipe.patience:
        print(f"It stops after {counted(recipe.patience, 'epoch')} without a better one.")
    if (epochs := whole.recipe.epochs) != recipe.epochs:
        length = counted(epochs, "epoch")
        print(f"{study.name} has {length}, so this run does not count towards it.")
    return Training(job, run, machine)


def train(training: Training) -> None:
    job, machine = training.job, training.machine
    epochs = job.spec.recipe.epochs
    how = f"{machine.device}, {machine.precision}, {counted(torch.get_num_threads(), 'thread')}"
    print(f"Training on {how}")
    if training.run.lost_checkpoint:
        print(restart_notice(job))
    show_progress(
        f"{job.title} ({how}): epoch {-(-p.step * epochs // p.steps)}/{epochs}, "
        f"step {p.step:,}/{p.steps:,}, {clock(p.seconds_left)} left"
        for p in train_run(job, training.run, machine)
    )
    if not job.trial:
        list(evaluate([(job, training.run)], core_stages(job.study), machine))


def _finished_runs(parameters: Parameters) -> list[tuple[Job, Run]]:
    store = parameters.store
    runs = [(job, store.find(job)) for job in store.jobs(parameters.load())]
    return [(job, run) for job, run in runs if run.is_complete]


def _check_trained(parameters: Parameters, some_will_do: bool) -> None:
    store = parameters.store
    jobs = store.jobs(parameters.load())
    if missing := [job.title for job in jobs if not store.find(job).is_complete]:
        told = f"Not trained yet: {', '.join(missing)}."
        if not some_will_do or len(missing) == len(jobs):
            raise Refusal(f"{told} `cnnvit run` the study first.")
        print(f"{told} Going on with the rest.")


def _fetch(dataset: DataName, study: Study) -> None:
    if not is_cached(dataset.digest, study.recipe):
        if dataset.name not in NAMES:
            raise Refusal(f"{dataset.name} is not in the cache: `cnnvit run` with its --data.")
        prepare(dataset.name, study.recipe.image_size)


def evaluate_study(parameters: Parameters) -> None:
    machine, study = choose_machine(parameters.device), parameters.load()
    _check_trained(parameters, some_will_do=True)
    stages = all_stages(study)
    for dataset, pairs in groupby(_finished_runs(parameters), lambda pair: pair[0].dataset):
        lacking = [job for job, run in pairs if not all(map(run.has_stage, stages))]
        if lacking:
            check([(job, parameters.store.find(job)) for job in lacking])
            _fetch(dataset, study)
        runs = [(job, parameters.store.writable(job)) for job in lacking]
        done = enumerate(evaluate(runs, stages, machine), 1) if runs else ()
        show_progress(f"{dataset.name}: {n} of {len(stages)} evaluations" for n, _ in done)


def print_stages(parameters: Parameters) -> None:
    stages = all_stages(parameters.load())
    for job, run in _finished_runs(parameters):
        print(f"{job.title}: {sum(map(run.has_stage, stages))} of {len(stages)} evaluations stored")


def export_study(parameters: Parameters) -> None:
    from cnnvit.deploy.exports import export_runs  # ONNX takes seconds to import

    study, store = parameters.load(), parameters.store
    choose_machine("cpu")  # it sets the threads
    _check_trained(parameters, some_will_do=True)
    waiting = [job for job, run in _finished_runs(parameters) if run.awaits_export(study)]
    check([(job, store.find(job)) for job in waiting])
    for job in waiting:
        if not all(store.find(job).is_scored(study, r) for r in study.evaluation.exports):
            _fetch(job.dataset, study)
    show_progress(export_runs([(job, store.writable(job)) for job in waiting]))


def export_table(parameters: Parameters) -> pd.DataFrame:
    """A row for each run's fp32 file, and for each quantisation that was tried."""
    rows: list[tuple[object, ...]] = []
    for job, run in _finished_runs(parameters):
        for export in filter(None, map(run.export, job.study.evaluation.exports)):
            rows += [
                (job.title, t.method, 100 * t.lost, t.latency_ms, t.method == export.method)
                for t in export.trials
            ] or [(job.title, export.precision, None, None, export.failure or True)]
    return pd.DataFrame(rows, columns=["run", "file", "points_lost", "latency_ms", "kept"])


def _timed_here(runs: list[tuple[Job, Run]], machine: Machine, store: Store) -> list[Occasion]:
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


def _check_idle(store: Store) -> None:
    if busy := [run.folder.name for run in store.others() if run.is_busy_here]:
        raise Refusal(f"{busy[0]} is training, which would spoil the timings. Try again later.")


def time_study(parameters: Parameters) -> pd.DataFrame:
    """Times every run, unless the newest timings are this machine's. Returns each run's median."""
    machine, store = choose_machine(parameters.device), parameters.store
    _check_trained(parameters, some_will_do=False)  # runs are timed in turns, to be comparable
    runs = _finished_runs(parameters)
    if not all((run / WEIGHTS).exists() for _, run in runs):
        print("Some runs are stored without weights, so only their stored timings can be used.")
        known = comparable_timings(runs)
    elif parameters.again or not (known := _timed_here(runs, machine, store)):
        _check_idle(store)
        check(runs)
        runs = [(job, store.writable(job)) for job, _ in runs]
        time_runs(runs, machine)
        known = _timed_here(runs, machine, store)
    for occasion in known:
        if reason := noise(occasion):
            print(f"Too noisy to rank in {setting(occasion).runtime}: {reason}.")
    rows = [
        (job.title, t.runtime, len(t.samples_ms), t.settings.threads, median(t.samples_ms))
        for occasion in known
        for job, t in zip(
            [job for arch in occasion for job, _ in runs if job.arch == arch],
            [timing for timings in occasion.values() for timing in timings],
            strict=True,
        )
    ]
    return pd.DataFrame(rows, columns=["run", "runtime", "timings", "threads", "median_ms"])
