"""What training took: FLOPs, and seconds where they were measured alike."""

from collections.abc import Iterable, Sequence

import pandas as pd

from cnnvit.analysis.evidence import Trained
from cnnvit.records.formats import Attempt

FLOPS_A_MAC = 6  # two for each product, which the backward pass does twice more


def _setting(work: Attempt) -> str:
    """In words. A GPU's pace needs one thread."""
    threads = f", {work.threads} thread{'s' * (work.threads > 1)} a run"
    how = f"{work.hardware}, {work.precision}{', compiled' * work.compiled}"
    return how + threads * (not work.hardware.accelerator)


def common_setting(runs: Iterable[Trained]) -> str | None:
    """How they were all trained; None if that differs, and their seconds with it."""
    first, *others = {_setting(attempt) for run in runs for attempt in run.attempts}
    return None if others else first


def spent(run: Trained) -> pd.DataFrame:
    """By the end of each epoch. The seconds count the optimiser and augmentation; FLOPs do not."""
    done, history = run.completion, run.history
    examples = done.data.counts["train"] * history["epoch"]
    seconds = history["train_seconds"].cumsum()
    tflops = FLOPS_A_MAC * (done.macs / 1e12) * examples
    return pd.DataFrame({"examples": examples, "tflops": tflops, "seconds": seconds})


def totals(runs: Sequence[Trained]) -> pd.DataFrame:
    """A row for each run: what it spent in all, its speed, and its memory."""
    whole = pd.DataFrame([spent(run).iloc[-1] for run in runs]).reset_index(drop=True)
    return whole.assign(
        images_per_second=whole["examples"] / whole["seconds"],
        minutes=whole["seconds"] / 60,
        peak_memory_mib=[run.history["peak_memory_mib"].max() for run in runs],
    )
