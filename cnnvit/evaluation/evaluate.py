"""Does the evaluations that runs lack. A stage's images are made once, for all the runs."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd
import torch
from scipy.optimize import minimize_scalar

from cnnvit import metrics
from cnnvit.data.dataset import Dataset
from cnnvit.errors import Refusal
from cnnvit.evaluation.conditions import adaptation_images, chunks
from cnnvit.evaluation.scorer import Loader, Scorer, load_model, open_own_split, open_scorer
from cnnvit.lock import locked
from cnnvit.metrics import Array
from cnnvit.records.run import KEYS, LOCK, LOGIT, WEIGHTS, Key, RunFolder
from cnnvit.study.identity import Job
from cnnvit.study.stages import Stage, scaled_variant
from cnnvit.training.device import Machine
from cnnvit.training.frozen import Frozen

TEMPERATURES = (0.05, 20.0)
IN_FULL = ("clean", "noise")  # in other stages, only correctness is stored


def evaluate(
    runs: list[tuple[Job, RunFolder]],
    stages: list[Stage],
    machine: Machine,
    load: Loader = load_model,
) -> Iterator[Stage]:
    """For runs of one study on one data set. Yields each stage when all the runs have it."""
    scorers: dict[RunFolder, Scorer] = {}
    datasets: dict[int, Dataset] = {}  # by image size
    for stage in stages:
        lacking = {run: job for job, run in runs if not run.has_stage(stage)}
        by_size: dict[int, dict[RunFolder, Scorer]] = defaultdict(dict)
        for run, job in lacking.items():
            size = job.spec.recipe.image_size
            if run not in scorers:
                scorers[run] = open_scorer(job, run, machine, load)
                datasets[size] = open_own_split(job, run)
            by_size[size][run] = scorers[run]
        for size, own in by_size.items():
            _evaluate_stage(stage, own, datasets[size])
        yield stage


def fit_temperature(logits: Array, labels: Array, log_prior: Sequence[float] = ()) -> float:
    """The divisor of the logits with the least NLL: one bounded search, in float64.

    Without a single mistake the NLL falls for ever as the temperature does, so 1 is kept.
    """
    if (logits.argmax(axis=1) == labels).all():
        return 1.0
    exact, rows = logits.astype(np.float64), np.arange(len(labels))

    def nll(log_temperature: float) -> float:
        scaled = exact / np.exp(log_temperature)
        return float(-metrics.log_softmax(scaled, log_prior)[rows, labels].mean())

    low, high = np.log(TEMPERATURES)
    return float(np.exp(minimize_scalar(nll, bounds=(low, high), method="bounded").x))


def _variants(stage: Stage, scorer: Scorer, adapt_to: dict[str, Array]) -> dict[str, Scorer]:
    if stage.kind != "adaptation":
        return {stage.variant: scorer}
    return {name: scorer.adapted(x) for name, x in adapt_to.items() if scorer.has_batch_norm}


def _evaluate_stage(stage: Stage, scorers: dict[RunFolder, Scorer], dataset: Dataset) -> None:
    adapt_to = adaptation_images(stage, dataset) if stage.kind == "adaptation" else {}
    variants = {run: _variants(stage, scorer, adapt_to) for run, scorer in scorers.items()}
    outputs: dict[RunFolder, dict[Key, list[tuple[Array, Array]]]] = {
        r: defaultdict(list) for r in scorers
    }
    if stage.kind == "clean" and stage.variant == "base":
        for run in [run for run, scorer in scorers.items() if scorer.offsets is not None]:
            _write_stage(stage, scorers[run].job, run, _from_features(run, scorers[run], dataset))
            del scorers[run]
    if not scorers:
        return
    for chunk in chunks(stage, dataset, next(iter(scorers.values())).job.study):
        for run in scorers:
            for variant, scorer in variants[run].items():
                logits = scorer.logits(chunk.images)
                if not np.isfinite(logits).all():
                    raise Refusal(f"{scorer.job.title} gives NaN on {chunk.condition} images.")
                logits = scorer.held_out(logits, chunk.split, chunk.places)
                kept = logits if stage.kind in IN_FULL else logits.argmax(axis=1)
                outputs[run][variant, chunk.split, chunk.condition].append((kept, chunk.labels))

    for run, scorer in scorers.items():
        whole = {}
        for key, parts in outputs[run].items():
            answers, labels = zip(*parts, strict=True)
            whole[key] = np.concatenate(answers), np.concatenate(labels)
        _write_stage(stage, scorer.job, run, whole)


def _from_features(
    run: RunFolder, scorer: Scorer, dataset: Dataset
) -> dict[Key, tuple[Array, Array]]:
    """A frozen run has its validation answers, and its features of test images are kept."""
    folds, validation, test = run.folds(), dataset["validation"], dataset["test"]
    assert folds
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        logits = Frozen(scorer.job, [test], scorer.model, scorer.machine).logits()
    return {
        ("base", "validation", "clean"): (folds.logits[-len(validation) :], validation.labels),
        ("base", "test", "clean"): (logits, test.labels),
    }


def _write_stage(
    stage: Stage, job: Job, run: RunFolder, outputs: dict[Key, tuple[Array, Array]]
) -> None:
    """`outputs` has logits, or else predictions, with their labels."""
    temperature, prior = None, run.completion().log_prior
    if stage.kind == "clean":
        logits, labels = outputs[stage.variant, "validation", "clean"]
        temperature = fit_temperature(logits, labels, prior)
        for (_, split, condition), (logits, labels) in list(outputs.items()):
            scaled = logits.astype(np.float64) / temperature
            outputs[scaled_variant(stage.variant), split, condition] = scaled, labels

    tables = []
    for (variant, split, condition), (answers, labels) in outputs.items():
        if stage.kind not in IN_FULL:
            columns = _correctness(answers, labels)
        elif stage.variant == "base":
            columns = metrics.per_image(answers, labels, prior)
        else:
            columns = _answers(answers, labels, prior)
        if stage.logits:
            by_class = answers.T.astype(np.float32)
            columns |= {f"{LOGIT}{label}": own for label, own in enumerate(by_class)}
        key = {"variant": variant, "split": split, "condition": condition}
        tables.append(pd.DataFrame({**key, **columns}))
    table = pd.concat(tables) if tables else pd.DataFrame(columns=KEYS, dtype="string")
    with locked(run / LOCK, f"Another process is working on {job.title}."):
        run.write_stage(stage, table, run.completion().checksums[WEIGHTS], temperature)


def _answers(logits: Array, labels: Array, log_prior: Sequence[float]) -> dict[str, Array]:
    """Of an exported file, only what the selector reads is stored: it halves the record."""
    every = metrics.per_image(logits, labels, log_prior)
    kept = {name: every[name] for name in ("prediction", "confidence")}
    return _correctness(every["prediction"], labels) | kept


def _correctness(predictions: Array, labels: Array) -> dict[str, Array]:
    return {"label": labels.astype(np.int32), "correct": predictions == labels}
