"""A study's runs as tidy DataFrames. Each has an `arch`, and its label as `model`."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pandas as pd

from cnnvit.analysis.results import timing_table
from cnnvit.analysis.runs import StudyRuns, TrainedRun
from cnnvit.errors import counted
from cnnvit.records.formats import Attempt
from cnnvit.records.timings import noise, setting
from cnnvit.study.schema import EXPORTS

FLOPS_A_MAC = 6  # two for each product, which the backward pass does twice more
PER_IMAGE = ("prediction", "correct", "confidence", "rank", "nll", "brier")
RUNTIMES = {
    "eager": "eager PyTorch",
    "cuda-graph": "a CUDA graph",
    "onnx": "ONNX Runtime fp32",
    "int8": "ONNX Runtime int8",
}


def _names(runs: StudyRuns, run: TrainedRun) -> dict[str, Any]:
    arch = run.job.arch
    return {"arch": arch, "model": runs.label(arch), "seed": run.job.seed}


def _spent(run: TrainedRun) -> dict[str, pd.Series]:
    """By each epoch's end. The seconds count the optimiser and augmentation; FLOPs do not."""
    examples = run.completion.data.counts["train"] * run.history["epoch"]
    flops_a_mac = 2 if run.job.spec.head == "frozen" else FLOPS_A_MAC
    return {
        "examples": examples,
        "tflops": flops_a_mac * (run.completion.macs / 1e12) * examples,
        "seconds": run.history["train_seconds"].cumsum(),
    }


def history_table(runs: StudyRuns) -> pd.DataFrame:
    """A row for each run and epoch. `kept` marks the epoch whose weights were kept."""
    tables = [
        run.history.assign(
            **_names(runs, run),
            **_spent(run),
            kept=run.history["epoch"] == run.completion.best_epoch,
        )
        for run in runs.all_records
    ]
    return pd.concat(tables, ignore_index=True)


def _trained_on(attempt: Attempt) -> str:
    """All that decides the speed of training. On a GPU the threads do not."""
    parts = [str(attempt.hardware), attempt.precision]
    if attempt.compiled:
        parts.append("compiled")
    if not attempt.hardware.accelerator:
        parts.append(f"{counted(attempt.threads, 'thread')} a run")
    return ", ".join(parts)


def _distinct(values: Iterable[object]) -> str:
    return "; ".join(dict.fromkeys(map(str, values)))


def runs_table(runs: StudyRuns, listed: Sequence[TrainedRun]) -> pd.DataFrame:
    """A row for each of these runs: what it is, what it cost, and what made it.

    `trained_on` is missing where a run's attempts were not all made in the same way.
    """
    rows = []
    for run in listed:
        spec, done, attempts = run.job.spec, run.completion, run.attempts
        ways = {_trained_on(attempt) for attempt in attempts}
        row = _names(runs, run) | {"id": done.id, "trial": run.job.trial}
        row |= {"tier": runs.study.models[run.job.arch].tier or "", "head": spec.head}
        row |= {"params": done.params, "macs": done.macs}
        row |= {"best_epoch": done.best_epoch, "epochs": spec.recipe.epochs}
        row |= {name: values.iloc[-1] for name, values in _spent(run).items()}
        row |= {
            "peak_memory_mib": run.history["peak_memory_mib"].max(),
            "temperature": getattr(run, "temperatures", {}).get("base", np.nan),
            "trained_on": ways.pop() if len(ways) == 1 else None,
            "attempts": len(attempts),
            "commit": _distinct(attempt.commit or "unknown" for attempt in attempts),
            "source": _distinct(attempt.code.fingerprint[:8] for attempt in attempts),
            "torch": _distinct(attempt.versions["torch"] for attempt in attempts),
            "precision": _distinct(
                f"{a.precision}, compiled" if a.compiled else a.precision for a in attempts
            ),
            "hardware": _distinct(attempt.hardware for attempt in attempts),
            "weights": spec.weights,
            "weights_digest": _distinct(a.pretrained[:12] for a in attempts if a.pretrained),
            "recipe": spec.recipe.fed(done.normalisation).model_dump(mode="json"),
        }
        rows.append(row)
    return pd.DataFrame(rows)


def trials_table(runs: StudyRuns) -> pd.DataFrame:
    """As `runs_table`, with each trial's best validation accuracy and whether it won."""
    trials = [trial for own in runs.trials.values() for trial in own]
    table = runs_table(runs, trials)
    # With uneven classes the balanced accuracy is recorded, and it chooses.
    balanced = any("val_balanced_top1" in trial.history for trial in trials)
    column = "val_balanced_top1" if balanced else "val_top1"
    table[column] = [trial.history[column].max() for trial in trials]
    table["won"] = [trial.job.spec == runs.records[trial.job.arch][0].job.spec for trial in trials]
    return table


def timings_table(runs: StudyRuns) -> pd.DataFrame:
    """timing.csv's rows, this machine's first. `chooses` marks those that the choice rests on.

    `noise` says why a timing cannot rank the models, and is empty if it can.
    """
    occasions = [each for each in runs.timings for own in each.values() for _ in own]
    table = timing_table(runs)
    table = table.assign(
        model=table["arch"].map(runs.study.labels),
        runtime_name=table["runtime"].map(RUNTIMES),
        chooses=np.array([each is runs.timed for each in occasions], bool),
        imported=np.array([setting(each).imported for each in occasions], bool),
    )
    reasons = {id(each): noise(each) or "" for each in runs.timings}
    table["noise"] = [reasons[id(each)] for each in occasions]
    order = table.assign(runtime=table["runtime"].map(list(RUNTIMES).index))
    order = order.sort_values(["imported", "hardware", "runtime"], kind="stable")
    return table.loc[order.index].reset_index(drop=True)


def exports_table(runs: StudyRuns) -> pd.DataFrame:
    """A row for each runtime and model: how its file was made, or why it is `missing`."""
    rows = []
    for runtime in (each for each in runs.study.evaluation.exports if each in EXPORTS):
        reasons = runs.unavailable(runtime)
        for arch, records in runs.records.items():
            made = [run.exports[runtime] for run in records if runtime in run.exports]
            methods = _distinct(export.method or "fp32" for export in made)
            rows.append((runtime, arch, runs.label(arch), methods, reasons.get(arch, "")))
    return pd.DataFrame(rows, columns=["runtime", "arch", "model", "method", "missing"])


def predictions_table(runs: StudyRuns, condition: str, variant: str, split: str) -> pd.DataFrame:
    """A row for each run that has these scores, and each image. Classes are given by number."""
    labels, tables = runs.labels[split, condition], []
    units = runs.units(split, len(labels))
    for run in runs.all_records:
        scores = run.scores.get((variant, split, condition))
        if scores is not None:
            columns = _names(runs, run) | {"image": np.arange(len(labels)), "label": labels}
            columns |= {name: scores[name] for name in PER_IMAGE if name in scores}
            if units is not None:
                columns["group"] = units
            tables.append(pd.DataFrame(columns))
    return pd.concat(tables, ignore_index=True)
