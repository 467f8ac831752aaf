"""What training took: FLOPs, and seconds where they were measured alike."""

from collections.abc import Iterable, Sequence

import pandas as pd

from cnnvit.analysis.evidence import Trained
from cnnvit.records.formats import Attempt

FLOPS_A_MAC = 6  # two for each product, which the backward pass does twice more


def setting_of(work: Attempt) -> str:
    """In words. A GPU's pace needs one thread."""
    threads = f", {work.threads} thread{'s' * (work.threads > 1)} a run"
    how = f"{work.hardware}, {work.precision}{', compiled' * work.compiled}"
    return how + threads * (not work.hardware.accelerator)


def training_settings(run: Trained) -> set[str]:
    return set(map(setting_of, run.attempts))


def common_setting(runs: Iterable[Trained]) -> str | None:
    """How they were all trained; None if that differs, and their seconds with it."""
    first, *others = set().union(*map(training_settings, runs))
    return None if others else first


def spent(run: Trained) -> pd.DataFrame:
    """By the end of each epoch. The seconds count the optimiser and augmentation; FLOPs do not."""
    done, history = run.completion, run.history
    examples = done.data.counts["train"] * history["epoch"]
    seconds = history["train_seconds"].cumsum()
    tflops = FLOPS_A_MAC * (done.macs / 1e12) * examples
    return pd.DataFrame({"examples": examples, "tflops": tflops, "seconds": seconds})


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
