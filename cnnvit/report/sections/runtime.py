"""Throughput, latency and memory, where they were measured alike."""

from collections.abc import Iterator

import pandas as pd

from cnnvit.analysis.effort import common_setting, training_table
from cnnvit.analysis.findings import Findings
from cnnvit.errors import counted
from cnnvit.records.timings import setting
from cnnvit.report.blocks import Block, Plot, Prose, Table
from cnnvit.report.figures.comparing import seed_dots
from cnnvit.report.words import where

TRAINING = {
    "images_per_second": ("Training images a second", ",.0f"),
    "peak_memory_mib": ("Peak training memory (MiB)", ",.0f"),
    "train_minutes": ("Training minutes a run", ",.1f"),
}


def runtime(findings: Findings) -> Iterator[Block]:
    evidence, runs, formats, how = findings.evidence, {}, {}, []
    if evidence.timed:
        for title, percentile in (("Median latency (ms)", 50), ("p95 latency (ms)", 95)):
            runs[title] = {
                evidence.label(arch): evidence.latency_ms(arch, percentile)
                for arch in evidence.timed
            }
            formats[title] = ".2f"
        timing = setting(evidence.timed)
        how.append(
            f"Latency: {where(timing)}, {timing.precision}, "
            f"{counted(timing.settings.threads, 'thread')}, batch 1, "
            f"{counted(timing.settings.repeats, 'timing')} a run."
        )
    elif not evidence.timings:
        yield Prose(
            "No latency is reported: no one machine has timed every run, and incompatible "
            "hardware profiles are not pooled. `cnnvit run` times them all.",
            "note",
        )
    if not (trained := common_setting(evidence.all_records)):
        yield Prose(
            "No training speed or memory is reported: the runs have incompatible hardware "
            "profiles (their machine, precision, compilation or thread count differs).",
            "note",
        )
    else:
        training = training_table(evidence.all_records)
        for column, (title, spec) in TRAINING.items():
            formats[title] = spec
            runs[title] = {
                evidence.label(arch): training.loc[[arch], column].to_numpy()
                for arch in evidence.archs
            }
        how.append(
            f"Training: {trained}, by the clock on the wall, so whatever shared the machine "
            "slowed it."
        )
    if runs:
        drawn = {t: v for t, v in runs.items() if not t.startswith(("p95", "Training minutes"))}
        caption = "A marker for each seed, and a tick at their mean."
        yield Plot("runtime", caption, seed_dots(drawn, evidence.names, zero=True))
        means = {t: {name: own.mean() for name, own in each.items()} for t, each in runs.items()}
        table = pd.DataFrame(means, evidence.names).rename_axis("Model").reset_index()
        yield Table("runtime", " ".join(["Means over seeds.", *how]), table, formats)
