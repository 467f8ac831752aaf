"""The cells of the notebooks that work on weights: train, evaluate and latency."""

from dataclasses import dataclass
from itertools import groupby

import pandas as pd
import torch

from cnnvit.data.cache import prepare
from cnnvit.data.dataset import is_cached, open_dataset
from cnnvit.deploy.latency import time_runs
from cnnvit.errors import Refusal
from cnnvit.evaluation.stages import evaluate
from cnnvit.models.budget import check_budget
from cnnvit.notebook.parameters import Parameters
from cnnvit.notebook.progress import show_progress
from cnnvit.records.run import WEIGHTS, Run
from cnnvit.records.status import clock
from cnnvit.records.timings import comparable_timings
from cnnvit.study.datasets import BUILT_IN, NAMES
from cnnvit.study.identity import Job, plan_job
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
    plan_job(study, parameters.arch, parameters.seed, BUILT_IN["digits"])  # before any download
    if len(study.data) > 1 and not parameters.data:
        raise Refusal(f"{study.name} has several data sets: choose one with -p data NAME.")
    dataset = prepare(parameters.data or study.data[0], study.recipe.image_size, study.skip_broken)
    job = plan_job(study, parameters.arch, parameters.seed, dataset)
    cost = check_budget(study, dataset.classes).loc[job.arch]
    if len(study.data) == 1:
        parameters.store.bind(study, [dataset], keep_others=True)

    recipe = study.recipe
    splits = open_dataset(dataset.digest, recipe).splits
    per_epoch = len(batch_sizes(len(splits["train"]), recipe.batch_size))
    print(f"Run {job.spec.id}: {job.arch}, seed {job.seed}, on {dataset.name}")
    print(f"{cost['params']:,.0f} parameters, {cost['macs']:,.0f} MACs")
    print(", ".join(f"{len(split):,} {name}" for name, split in splits.items()), "images")
    print(f"{recipe.epochs} epochs of {per_epoch:,} steps: {recipe.epochs * per_epoch:,} steps")
    if recipe.patience:
        print(f"It stops after {recipe.patience} epochs without a better one.")
    if (full := parameters.model_copy(update={"epochs": None}).load().recipe) != recipe:
        print(f"{study.name} has {full.epochs} epochs, so this run does not count towards it.")
    return Training(job, parameters.store.own(job), machine)


def train(training: Training) -> None:
    job, machine = training.job, training.machine
    epochs = job.spec.recipe.epochs
    how = f"{machine.device}, {machine.precision}, {torch.get_num_threads()} threads"
    print(f"Training on {how}")
    show_progress(
        f"{job.title} ({how}): epoch {-(-p.step * epochs // p.steps)}/{epochs}, "
        f"step {p.step:,}/{p.steps:,}, {clock(p.seconds_left)} left"
        for p in train_run(job, training.run, machine)
    )
    list(evaluate([(job, training.run)], core_stages(job.study), machine))


def _finished_runs(parameters: Parameters) -> list[tuple[Job, Run]]:
    store = parameters.store
    jobs = store.jobs(parameters.load())
    if missing := [job.title for job in jobs if not store.find(job).is_complete]:
        raise Refusal(f"Not trained yet: {', '.join(missing)}. `cnnvit run` the study first.")
    return [(job, store.find(job)) for job in jobs]


def evaluate_study(parameters: Parameters) -> None:
    machine, study = choose_machine(parameters.device), parameters.load()
    stages = all_stages(study)
    for dataset, pairs in groupby(_finished_runs(parameters), lambda pair: pair[0].dataset):
        lacking = [job for job, run in pairs if not all(map(run.has_stage, stages))]
        if lacking and not is_cached(dataset.digest, study.recipe):
            if dataset.name not in NAMES:
                raise Refusal(f"{dataset.name} is not in the cache: `cnnvit run` with its --data.")
            prepare(dataset.name, study.recipe.image_size)
        runs = [(job, parameters.store.writable(job)) for job in lacking]
        done = enumerate(evaluate(runs, stages, machine), 1) if runs else ()
        show_progress(f"{dataset.name}: {n} of {len(stages)} evaluations" for n, _ in done)


def print_stages(parameters: Parameters) -> None:
    stages = all_stages(parameters.load())
    for job, run in _finished_runs(parameters):
        print(f"{job.title}: {sum(map(run.has_stage, stages))} of {len(stages)} evaluations stored")


def time_study(parameters: Parameters) -> pd.DataFrame:
    """Times every run, unless the newest timings are this machine's. Returns each run's median."""
    machine, store = choose_machine(parameters.device), parameters.store
    settings, runs = parameters.load().evaluation.timing, _finished_runs(parameters)
    known = comparable_timings([run for _, run in runs], settings)
    if not all((run / WEIGHTS).exists() for _, run in runs):
        print("Some runs are stored without weights, so only their stored timings can be used.")
    elif parameters.again or not known or known[0][0].hardware != machine.hardware:
        if busy := [run.folder.name for run in store.others() if run.is_busy]:
            raise Refusal(f"{busy[0]} is training, which would spoil the timings. Try again later.")
        runs = [(job, store.writable(job)) for job, _ in runs]
        time_runs(runs, machine)
        known = comparable_timings([run for _, run in runs], settings)
    rows = [
        {
            "run": job.title,
            "timings": len(timing.samples_ms),
            "threads": timing.settings.threads,
            "median_ms": round(pd.Series(timing.samples_ms).median(), 3),
            "hardware": str(timing.hardware),
        }
        for newest in known[:1]
        for (job, _), timing in zip(runs, newest, strict=True)
    ]
    return pd.DataFrame(rows, columns=["run", "timings", "threads", "median_ms", "hardware"])
