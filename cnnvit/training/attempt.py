"""One attempt at a run: resumes it, drives the loop, and keeps the run's folder up to date."""

import time
from collections.abc import Callable, Generator
from contextlib import suppress
from dataclasses import replace

import pandas as pd
import torch
from safetensors.torch import save
from torch import nn

from cnnvit.data.dataset import Dataset, open_dataset
from cnnvit.data.pixels import READING
from cnnvit.errors import Refusal
from cnnvit.lock import locked
from cnnvit.metrics import is_uneven, log_prior
from cnnvit.models.budget import build_arch
from cnnvit.models.cost import count_macs, count_params
from cnnvit.models.fitted import TrainingRecord
from cnnvit.models.pretrained import NORMALISATION_KEY, read_weights, weights_digest
from cnnvit.models.restoring import isolated
from cnnvit.records import provenance, run as files
from cnnvit.records.files import write_atomic, write_sealed
from cnnvit.records.formats import Attempt, Attempts, Code, Completion, DataRecord, Progress
from cnnvit.records.provenance import disagreements, is_trusted
from cnnvit.records.run import RunFolder
from cnnvit.records.verify import OTHER_SPLIT, Outdated, verify
from cnnvit.study.datasets import NAMES, PUBLISHED
from cnnvit.study.identity import Job
from cnnvit.training import finalist
from cnnvit.training.checkpoint import load_checkpoint, restore, save_checkpoint
from cnnvit.training.device import Machine
from cnnvit.training.examples import examples
from cnnvit.training.fast.layers import keep_freed_memory
from cnnvit.training.loop import (
    State,
    batch_sizes,
    end_epoch,
    fit,
    needs_refit,
    seed_epoch,
    start,
)
from cnnvit.training.probes import describe_job, fed_recipe, outputs
from cnnvit.training.remembering import image_keys, remember

PROGRESS_SECONDS = 2.0


def train_run(
    job: Job,
    run: RunFolder,
    machine: Machine,
    on_epoch: Callable[[pd.DataFrame], object] | None = None,
) -> Generator[Progress, None, None]:
    """Trains what is left of the run, yielding its progress every few seconds and every epoch."""
    with locked(run / files.LOCK, f"Another process is working on {job.title}."), isolated():
        if run.is_complete:
            verify(run, job.spec)
            return
        machine = replace(machine, known_layers=not job.spec.source)
        machine.reset_peak_memory()
        keep_freed_memory()
        recipe = fed_recipe(job)
        dataset = open_dataset(job.dataset, job.spec.recipe)
        count = len(dataset["train"])
        prior = log_prior(dataset["train"].labels, job.dataset.classes)
        terms = {"split": dataset.split_digest, "balanced": bool(prior)}
        code = describe_job(job, count).model_copy(update=terms)

        state, fitted = _start(job, dataset, machine, prior)
        if (run / files.CHECKPOINT).exists():
            _resume(job, run, state, dataset, code)
        attempt = _record_attempt(job, run, state, machine, code)
        extra_files = {}
        if fitted and job.spec.head == "frozen":  # its one epoch leaves the loop nothing to do
            spent = {"peak_memory_mib": round(machine.peak_memory_mib(), 1), "attempt": attempt}
            end_epoch(state, fitted.epoch(state) | spent)
            extra_files = fitted.files()
        del fitted  # and with it the features

        train, validation = examples(dataset["train"]), examples(dataset["validation"])
        per_epoch = len(batch_sizes(count, recipe.batch_size))
        steps = per_epoch * recipe.epochs
        first = per_epoch * len(state.history)
        started = reported = time.monotonic()
        is_set_up = False
        for step, epoch_ended in fit(state, recipe, job.seed, train, validation, machine):
            if not (is_set_up or epoch_ended):  # the first step may include minutes of compiling
                is_set_up, first = True, step
                started = reported = time.monotonic()
                continue
            if epoch_ended:
                peaks = [row["peak_memory_mib"] for row in state.history[:-1]]
                peak = max([round(machine.peak_memory_mib(), 1), *peaks])
                state.history[-1] |= {"peak_memory_mib": peak, "attempt": attempt}
                save_checkpoint(run / files.CHECKPOINT, state, job.spec.id, code)
                _write_history(run, state)
                if on_epoch:
                    on_epoch(pd.DataFrame(state.history))
            if epoch_ended or time.monotonic() - reported > PROGRESS_SECONDS:
                reported = time.monotonic()
                pace = (reported - started) / (step - first)
                progress = Progress(step=step, steps=steps, seconds_per_step=pace)
                with suppress(Refusal):  # it is only a hint, and a reader may hold it
                    write_sealed(run / files.PROGRESS, progress)
                yield progress
        _complete(job, run, state, dataset, per_epoch * len(state.history), extra_files)
        remember_run(state.model, job, run, dataset)


def _resume(job: Job, run: RunFolder, state: State, dataset: Dataset, today: Code) -> None:
    saved = load_checkpoint(run / files.CHECKPOINT, job.spec.id)
    then = Code(**saved["code"])
    reasons = other_terms(dataset, then)
    if not reasons and not is_trusted(then, job.spec):
        reasons = disagreements(then, today, same_model=True)
    if reasons:
        raise Outdated({job.title: reasons})
    restore(state, saved)


def _record_attempt(job: Job, run: RunFolder, state: State, machine: Machine, code: Code) -> int:
    """Returns its number."""
    earlier = run.attempts()
    numbers = [attempt.number for attempt in earlier] + [row["attempt"] for row in state.history]
    attempt = Attempt(
        number=1 + int(max(numbers, default=0)),
        started=provenance.now(),
        commit=provenance.commit(),
        versions=provenance.versions(),
        hardware=machine.hardware,
        precision=machine.precision,
        compiled=machine.compiled,
        threads=torch.get_num_threads(),
        code=code,
        pretrained=None if state.history else _pretrained_digest(job),
    )
    write_sealed(run / files.SPEC, job.spec)
    write_sealed(run / files.ATTEMPTS, Attempts(attempts=(*earlier, attempt)))
    return attempt.number


def _start(
    job: Job, dataset: Dataset, machine: Machine, prior: tuple[float, ...]
) -> tuple[State, finalist.Fitted | None]:
    seed_epoch(job.seed, 0)
    model = build_arch(job.study, job.arch, job.dataset.classes)
    recipe, fitted, loss = fed_recipe(job), None, None
    refits = needs_refit(model, recipe, len(dataset["train"]), bool(job.spec.weights))
    if job.spec.head:
        fitted = finalist.fit_head(job, dataset, model, machine)
        finalist.leave_last_layers(job, fitted)
        if job.spec.teacher:
            loss = finalist.teaching(job, fitted, machine)
    state = start(
        model, recipe, machine, refits, loss, log_prior=prior, loss_takes_rows=loss is not None
    )
    return state, fitted


def other_terms(dataset: Dataset, code: Code, split_digest: str | None = None) -> list[str]:
    """How the data would be used otherwise today. No probe shows that."""
    digest = split_digest or code.split
    if digest:
        is_same_split = digest == dataset.split_digest
    else:  # the run noted none, and only the split of a published data set never changes
        name = dataset.name
        is_same_split = name is not None and (name.digest in PUBLISHED or name.name in NAMES)
    if not is_same_split:
        return [OTHER_SPLIT]

    # A run that noted no split also chose its epoch without regard to the classes' sizes.
    other_choice = not code.split and is_uneven(dataset["validation"].labels)
    if other_choice or code.balanced != is_uneven(dataset["train"].labels):
        return ["it made up for uneven classes otherwise than today's code does"]
    return []


def remember_run(model: nn.Module, job: Job, run: RunFolder, dataset: Dataset | None) -> None:
    """Gives a finished run's model the record that `fit` gives, so that `evaluate` can use it."""
    done = run.completion()
    learnt = ("train", "validation") if files.FOLDS in done.checksums else ("train",)
    keys = [image_keys(dataset[name]).tobytes() for name in learnt] if dataset else []
    record = TrainingRecord(
        classes=job.dataset.class_names or done.data.classes,
        image_size=job.spec.recipe.image_size,
        normalisation=run.recipe().normalisation,
        log_prior=done.log_prior,
        data_digest=job.dataset.digest,
        split_digest=done.data.split_digest,
        image_keys=b"".join(keys),
    )
    remember(model, record)


def _pretrained_digest(job: Job) -> str | None:
    entry, size = job.study.models[job.arch], job.spec.recipe.image_size
    return weights_digest(read_weights(entry.model, entry.weights, size)) if entry.weights else None


def _write_history(run: RunFolder, state: State) -> str:
    text = pd.DataFrame(state.history).to_csv(index=False, lineterminator="\n")
    return write_atomic(run / files.HISTORY, text.encode())


def _complete(
    job: Job,
    run: RunFolder,
    state: State,
    dataset: Dataset,
    steps: int,
    extra_files: dict[str, bytes],
) -> None:
    normalisation = fed_recipe(job).normalisation
    model = state.model.cpu()
    model.load_state_dict(state.best)
    weights = save(state.best, {NORMALISATION_KEY: normalisation.model_dump_json()})
    checksums = {
        files.SPEC: write_sealed(run / files.SPEC, job.spec),
        files.HISTORY: _write_history(run, state),
        files.WEIGHTS: write_atomic(run / files.WEIGHTS, weights),
    }
    for name, content in extra_files.items():
        checksums[name] = write_atomic(run / name, content)
    groups = {name: dataset[name].groups for name in ("validation", "test")}
    data = DataRecord(
        name=job.dataset.name,
        classes=job.dataset.class_names or tuple(dataset.classes),
        superclasses=tuple(dataset.superclasses) if dataset.superclasses else None,
        counts={name: len(split) for name, split in dataset.splits.items()},
        split_digest=dataset.split_digest,
        broken=job.dataset.broken,
        reading=READING,
        depth=job.dataset.depth,
        with_relative={name: tuple(dataset.with_relative(name)) for name in groups},
        families={name: tuple(each.tolist()) for name, each in groups.items() if each is not None},
    )
    attempts = run.attempts()
    completion = Completion(
        id=job.spec.id,
        attempt=attempts[-1].number,
        checksums=checksums,
        best_epoch=state.best_epoch,
        steps=steps,
        params=count_params(model),
        macs=count_macs(model, job.spec.recipe.image_size),
        data=data,
        attempts=attempts,
        normalisation=normalisation if job.spec.self_normalised else None,
        outputs=outputs(model, job.spec.recipe.image_size),
        log_prior=state.log_prior,
    )
    write_sealed(run / files.COMPLETE, completion)
