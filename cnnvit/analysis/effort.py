"""What training took: FLOPs, and seconds where they were measured alike."""

from collections.abc import Iterable, Sequence

import pandas as pd

from cnnvit.analysis.evidence import Trained

FLOPS_A_MAC = 6  # two for each product, which the backward pass does twice more


def training_settings(run: Trained) -> set[str]:
    """In words, how each attempt that trained an epoch did so. A GPU's pace needs one thread."""
    used = set(run.history["attempt"])
    return {
        f"{a.hardware}, {a.precision}{', compiled' * a.compiled}"
        + f", {a.threads} thread{'s' * (a.threads > 1)} a run" * (not a.hardware.accelerator)
        for a in run.completion.attempts
        if a.number in used
    }


def common_setting(runs: Iterable[Trained]) -> str | None:
    """How they were all trained; None if that differs, and their seconds with it."""
    first, *others = set().union(*map(training_settings, runs))
    return None if others else first


def spent(run: Trained) -> pd.DataFrame:
    """By the end of each epoch. The seconds count the optimiser and augmentation; FLOPs do not."""
    done, history = run.completion, run.history
    examples = done.data.counts["train"] * history["epoch"]
    return pd.DataFrame(
        {
            "examples": examples,
            "tflops": FLOPS_A_MAC * (done.macs / 1e12) * examples,
            "seconds": history["train_seconds"].cumsum(),
        }
    )


def totals(runs: Iterable[Trained]) -> pd.DataFrame:
    """A row for each run, indexed by arch."""
    return pd.DataFrame([spent(run).iloc[-1].rename(run.job.arch) for run in runs])


def training_table(runs: Sequence[Trained]) -> pd.DataFrame:
    """Each run's speed and memory, indexed by arch."""
    whole = totals(runs)
    return pd.DataFrame(
        {
            "images_per_second": whole["examples"] / whole["seconds"],
            "train_minutes": whole["seconds"] / 60,
            "peak_memory_mib": [run.history["peak_memory_mib"].max() for run in runs],
        }
    )
