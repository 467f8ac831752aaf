"""Each runtime's speed, accuracy and verdict."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from cnnvit.analysis.findings import Findings
from cnnvit.analysis.results import timing_table
from cnnvit.errors import counted
from cnnvit.records.timings import Occasion, noise, setting
from cnnvit.report.blocks import Block, Plot, Prose, Table
from cnnvit.report.figures.comparing import row_dots
from cnnvit.report.verdict import in_short
from cnnvit.report.words import MEASURES, RUNTIMES, listing, where
from cnnvit.stopwatch import BATCH

COLUMNS = {
    "p50_ms": ("p50 (ms)", ".3f"),
    "p95_ms": ("p95 (ms)", ".3f"),
    "images_per_second": ("Images a second", ",.0f"),
    "file_mib": ("File (MiB)", ".2f"),
    "memory_mib": ("Memory (MiB)", ",.0f"),
}


def occasions(findings: Findings) -> list[Occasion]:
    def order(occasion: Occasion) -> tuple[bool, str, int]:
        timing = setting(occasion)
        return timing.imported, str(timing.hardware), list(RUNTIMES).index(timing.runtime)

    return sorted(findings.evidence.timings, key=order)


def _without_int8(findings: Findings) -> list[str]:
    """The machines that ran the study and have no int8 timing, although a model survives int8."""
    evidence, timed = findings.evidence, [setting(each) for each in occasions(findings)]
    if len(evidence.unavailable("int8")) == len(evidence.records):
        return []
    ran = {str(t.hardware) for t in timed if t.runtime == "onnx" and not t.imported}
    return sorted(ran - {str(t.hardware) for t in timed if t.runtime == "int8"})


def speeds(findings: Findings) -> Iterator[Block]:
    evidence, timed = findings.evidence, occasions(findings)
    if not timed:
        yield Prose("No one machine has timed every run. `cnnvit run` times them all.")
        return
    for occasion in timed:
        if reason := noise(occasion):
            yield Prose(
                f"The machine was too noisy to rank the models {where(setting(occasion))}: "
                f"{reason}. Time them again while it is idle.",
                "note",
            )
    if machines := _without_int8(findings):
        yield Prose(
            f"int8 was not timed on {'; '.join(machines)}. Its files are made from the training "
            "images, so run the study there with `--data PATH`.",
            "note",
        )
    means = timing_table(evidence).groupby(["hardware", "runtime", "arch"])[list(COLUMNS)].mean()
    keys = [(str(setting(o).hardware), setting(o).runtime, a) for o in timed for a in o]
    table = means.loc[keys].rename(columns=lambda name: COLUMNS[name][0]).reset_index()
    table["runtime"], table["arch"] = (
        table["runtime"].map(RUNTIMES),
        table["arch"].map(evidence.label),
    )
    table = table.rename(columns={"hardware": "Hardware", "runtime": "Runtime", "arch": "Model"})
    rows = table["Runtime"].unique()
    drawn = {
        str(hardware): own.pivot(index="Runtime", columns="Model", values="p50 (ms)").reindex(rows)
        for hardware, own in table.groupby("Hardware", sort=False)
    }
    figure = row_dots(drawn, evidence.names, "Median latency (ms)")
    for axis in figure.axes:
        axis.set_xlim(left=0)
    yield Plot("runtimes", "Means over seeds, at batch 1.", figure)
    caption = (
        f"Means over seeds, on {counted(evidence.study.evaluation.timing.threads, 'thread')}. "
        f"Latency is at batch 1 and throughput at batch {BATCH}. Memory is the peak of a Python "
        "process that makes one prediction, its runtime included; on a GPU, of its tensors."
    )
    yield Table("runtimes", caption, table, dict(COLUMNS.values()))


def accuracies(findings: Findings) -> Iterator[Block]:
    evidence, rows = findings.evidence, []
    for runtime in evidence.study.evaluation.exports:
        lacking = evidence.unavailable(runtime)
        for arch, records in evidence.records.items():
            if arch in lacking:
                told = f"{evidence.label(arch)} is not available in {RUNTIMES[runtime]}"
                yield Prose(f"{told}: {lacking[arch]}.", "item")
                continue
            own, plain = (evidence.scores(arch, "prediction", variant=v) for v in (runtime, "base"))
            clean = evidence.scores(arch, variant=runtime).mean()
            noisy = evidence.scores(arch, condition="noise", variant=runtime).mean()
            methods = dict.fromkeys(run.exports[runtime].method or "fp32" for run in records)
            shares = [clean, clean - evidence.scores(arch).mean(), noisy, (own != plain).mean()]
            kind = " ".join(["int8,"] * (runtime == "int8") + [listing(methods)])
            rows.append([evidence.label(arch), kind, *(100 * np.array(shares))])
    if rows:
        titles = ["Clean top-1 (%)", "Against PyTorch", "Noisy top-1 (%)", "Other answers (%)"]
        formats = dict(zip(titles, (".2f", "+z.2f", ".2f", ".2f"), strict=True))
        caption = (
            "The exported files themselves on test images, as means over seeds. The last column "
            "counts clean images that the file labels otherwise than PyTorch does."
        )
        yield Table(
            "exports", caption, pd.DataFrame(rows, columns=["Model", "File", *titles]), formats
        )
    elif not evidence.study.evaluation.exports:
        yield Prose("This study exports no model.")


def verdicts(findings: Findings) -> Iterator[Block]:
    evidence, rows, measure = findings.evidence, [], MEASURES[findings.verdict.measure]
    for timing in map(setting, occasions(findings)):
        under = findings.under(timing.runtime, str(timing.hardware))
        closest = [c.interval for c in under.verdict.comparisons[:1]]
        ends = [(gap.estimate, gap.low, gap.high) for gap in closest] or [(np.nan,) * 3]
        rows.append(
            [
                *(str(timing.hardware), RUNTIMES[timing.runtime], in_short(under)),
                *(measure.scale * end for end in ends[0]),
                ", ".join(map(evidence.label, under.verdict.excluded)),
            ]
        )
    if not rows:
        yield Prose("Without timings, no runtime has a verdict of its own.")
        return
    figures = dict.fromkeys(("Margin", "Low", "High"), f".{measure.digits}f")
    table = pd.DataFrame(rows, columns=["Hardware", "Runtime", "Choice", *figures, "Excluded"])
    caption = (
        "The study's weights and limits, with each runtime's own accuracy and timings. The margin "
        "is over the runner-up, with its 95% interval."
        if findings.is_weighted
        else "The study's rule and limits, with each runtime's own accuracy and timings. The "
        "margin is between the two most accurate contenders, in points of balanced accuracy, with "
        "its 95% interval."
    )
    yield Table("verdicts", caption, table, figures)
