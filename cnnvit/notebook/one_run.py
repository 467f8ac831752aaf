"""What train.ipynb shows of the run that it trained."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from cnnvit.analysis.guessing import SPLITS, Answers, guessers, tries
from cnnvit.analysis.results import summarise
from cnnvit.errors import counted
from cnnvit.metrics import Array, majority_share
from cnnvit.notebook.showing import show_blocks
from cnnvit.records.run import WEIGHTS, Run
from cnnvit.report.blocks import Block, Plot, Table
from cnnvit.report.figures.training import learning_curves
from cnnvit.study.identity import Job
from cnnvit.study.stages import Stage, core_stages

SHOWN = {
    "top1": "Top-1",
    "baseline": "Majority baseline",
    "balanced_top1": "Balanced top-1",
    "ece": "ECE",
    "nll": "NLL",
    "brier": "Brier",
}


def print_checks(job: Job, run: Run) -> None:
    """Properties that hold on every machine, although the digits behind them differ."""
    history, answer = run.history(), {True: "yes", False: "NO"}
    print(f"Completed {counted(len(history), 'epoch')}, {counted(run.completion().steps, 'step')}")
    if len(history) > 1:
        print("Training loss fell:", answer[history["train_loss"].iloc[[0, -1]].argmin() == 1])
    if not job.trial:  # a trial keeps no predictions to judge
        clean = _scored(run, core_stages(job.study)[0])
        held, test = (clean[split]["prediction"][None] for split in SPLITS)
        answers = {job.arch: Answers(held, test, (tries(history, len(job.study.trials)),))}
        guessing = guessers(answers, {split: clean[split]["label"] for split in SPLITS})
        print("Validation top-1 is above chance:", answer[not guessing])
        for reason in guessing.values():
            print(f"{reason[0].upper()}{reason[1:]}.")


def _scored(run: Run, stage: Stage) -> dict[str, dict[str, Array]]:
    """The per-image columns of each split."""
    table, _ = run.read_stage(stage, run.completion().checksums[WEIGHTS])
    base = table[table["variant"] == "base"].assign(correct=lambda rows: rows["rank"] == 1)
    parts = base.groupby("split", observed=True)
    return {str(split): {name: part[name].to_numpy() for name in part} for split, part in parts}


def show_results(job: Job, run: Run) -> None:
    show_blocks(_results(job, run))


def _results(job: Job, run: Run) -> Iterator[Block]:
    done, history = run.completion(), run.history()
    caption = (
        f"Epoch {done.best_epoch} was kept. Training steps took "
        f"{history['train_seconds'].sum():,.0f} s, and memory peaked at "
        f"{history['peak_memory_mib'].max():,.0f} MiB."
    )
    figure = learning_curves({job.study.labels[job.arch]: [(history, done.best_epoch)]})
    yield Plot("curves", caption, figure)
    if job.trial:
        return
    rows = []
    for stage in core_stages(job.study):
        for split, columns in _scored(run, stage).items():
            figures = summarise(columns, columns["label"], job.dataset.classes)
            figures["baseline"] = majority_share(columns["label"]) or np.nan
            rows.append([split, stage.kind, *(figures[name] for name in SHOWN)])
    results = pd.DataFrame(rows, columns=["Images", "Condition", *SHOWN.values()])
    caption = f"The kept weights. Noise is Gaussian, σ = {job.study.evaluation.noise_sigma:g}."
    if results[SHOWN["baseline"]].isna().all():
        results = results.drop(columns=[SHOWN["baseline"], SHOWN["balanced_top1"]])
    else:
        caption += " The majority baseline always names the largest class."
    yield Table("results", caption, results, dict.fromkeys(SHOWN.values(), ".4f"))
