"""What train.ipynb shows of the run that it trained."""

from collections.abc import Iterator

import pandas as pd

from cnnvit.analysis.results import summarise
from cnnvit.notebook.showing import show_blocks
from cnnvit.plural import counted
from cnnvit.records.run import WEIGHTS, Run
from cnnvit.report.blocks import Block, Plot, Table
from cnnvit.report.figures.training import learning_curves
from cnnvit.study.identity import Job
from cnnvit.study.stages import core_stages

SHOWN = {"top1": "Top-1", "ece": "ECE", "nll": "NLL", "brier": "Brier"}


def print_checks(job: Job, run: Run) -> None:
    """Properties that hold on every machine, although the digits behind them differ."""
    history, answer = run.history(), {True: "yes", False: "NO"}
    print(f"Completed {counted(len(history), 'epoch')}, {counted(run.completion().steps, 'step')}")
    if len(history) > 1:
        print("Training loss fell:", answer[history["train_loss"].iloc[[0, -1]].argmin() == 1])
    above_chance = history["val_top1"].max() > 1 / job.dataset.classes
    print("Validation top-1 is above chance:", answer[above_chance])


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
        table, _ = run.read_stage(stage, done.checksums[WEIGHTS])
        for split, part in table[table["variant"] == "base"].groupby("split", observed=True):
            columns = {name: part[name].to_numpy() for name in part}
            columns["correct"] = columns["rank"] == 1
            figures = summarise(columns, columns["label"], job.dataset.classes)
            rows.append([split, stage.kind, *(figures[name] for name in SHOWN)])
    results = pd.DataFrame(rows, columns=["Images", "Condition", *SHOWN.values()])
    caption = f"The kept weights. Noise is Gaussian, σ = {job.study.evaluation.noise_sigma:g}."
    yield Table("results", caption, results, dict.fromkeys(SHOWN.values(), ".4f"))
