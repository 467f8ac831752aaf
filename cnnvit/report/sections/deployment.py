"""Each runtime's speed, accuracy and verdict."""

from collections.abc import Iterator

import pandas as pd

from cnnvit.analysis.comparisons import MEASURES
from cnnvit.analysis.findings import Findings
from cnnvit.analysis.results import TIMING_COLUMNS, timing_figures
from cnnvit.errors import counted
from cnnvit.records.timings import Occasion, noise, setting
from cnnvit.report.blocks import Block, Plot, Prose, Table
from cnnvit.report.figures.rows import row_dots
from cnnvit.report.verdict import in_short
from cnnvit.report.words import CLEAN, NOISY, RUNTIMES, listing, where
from cnnvit.stopwatch import BATCH

TITLES = "p50 (ms)", "p95 (ms)", "Images a second", "File (MiB)", "Memory (MiB)"


def _occasions(findings: Findings) -> list[Occasion]:
    def order(occasion: Occasion) -> tuple[bool, str, int]:
        timing = setting(occasion)
        return timing.imported, str(timing.hardware), list(RUNTIMES).index(timing.runtime)

    return sorted(findings.evidence.timings, key=order)


def _place(occasion: Occasion) -> dict[str, str]:
    timing = setting(occasion)
    return {"Hardware": str(timing.hardware), "Runtime": RUNTIMES[timing.runtime]}


def _without_int8(findings: Findings) -> list[str]:
    """The machines that ran the study and have no int8 timing, although a model survives int8."""
    evidence, timed = findings.evidence, list(map(setting, findings.evidence.timings))
    if len(evidence.unavailable("int8")) == len(evidence.records):
        return []
    ran = {str(t.hardware) for t in timed if t.runtime == "onnx" and not t.imported}
    return sorted(ran - {str(t.hardware) for t in timed if t.runtime == "int8"})


def speeds(findings: Findings) -> Iterator[Block]:
    evidence, rows = findings.evidence, []
    if not evidence.timings:
        yield Prose(
            "No one machine has timed every run. `cnnvit run` times them all."
            if evidence.study.is_timed
            else "Only the screen timed the models. To time the finalists as ONNX files too, set "
            "`evaluation: {exports: [onnx, int8]}` in a study file."
        )
        return
    for occasion in _occasions(findings):
        if reason := noise(occasion):
            yield Prose(
                f"The machine was too noisy to rank the models {where(setting(occasion))}: "
                f"{reason}. While it is idle, run latency.ipynb with again = True.",
                "note",
            )
        for arch, timings in occasion.items():
            means = pd.DataFrame(map(timing_figures, timings)).mean()
            rows.append({**_place(occasion), "Model": evidence.label(arch), **means})
    if machines := _without_int8(findings):
        yield Prose(
            f"int8 was not timed on {'; '.join(machines)}. Its files are made from the training "
            "images, so run the study there with `--data PATH`.",
            "note",
        )
    table = pd.DataFrame(rows).rename(columns=dict(zip(TIMING_COLUMNS, TITLES, strict=True)))
    runtimes, unit = table["Runtime"].unique(), "Median latency (ms)"
    drawn = {
        hardware: own.pivot_table("p50 (ms)", "Runtime", "Model", sort=False).reindex(runtimes)
        for hardware, own in table.groupby("Hardware", sort=False)
    }
    caption = "Means over seeds, at batch 1."
    yield Plot("runtimes", caption, lambda: row_dots(drawn, evidence.names, unit, zero=True))
    caption = (
        f"Means over seeds, on {counted(evidence.study.evaluation.timing.threads, 'thread')}. "
        f"Latency is at batch 1 and throughput at batch {BATCH}. Memory is the peak of a Python "
        "process that makes one prediction, its runtime included; on a GPU, of its tensors."
    )
    yield Table("runtimes", caption, table)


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
            clean = 100 * evidence.scores(arch, variant=runtime).mean()
            noisy = 100 * evidence.scores(arch, condition="noise", variant=runtime).mean()
            methods = listing(
                dict.fromkeys(run.exports[runtime].method or "fp32" for run in records)
            )
            change, other = clean - 100 * evidence.scores(arch).mean(), 100 * (own != plain).mean()
            kind = "int8, " * (runtime == "int8") + methods
            rows.append([evidence.label(arch), kind, clean, change, noisy, other])
    if rows:
        header = ["Model", "File", CLEAN, "Against PyTorch", NOISY, "Other answers (%)"]
        caption = (
            "The exported files themselves on test images, as means over seeds. The last column "
            "counts clean images that the file labels otherwise than PyTorch does."
        )
        table = pd.DataFrame(rows, columns=header)
        yield Table("exports", caption, table, formats={"Against PyTorch": "+z.2f"})
    elif evidence.study.is_timed and not evidence.study.evaluation.exports:
        yield Prose("This study exports no model.")


def verdicts(findings: Findings) -> Iterator[Block]:
    rows, measure = [], MEASURES[findings.verdict.measure]
    for occasion in _occasions(findings):
        under = findings.under(setting(occasion).runtime, str(setting(occasion).hardware))
        margin = dict.fromkeys(["Margin", "Low", "High"], float("nan"))
        if under.verdict.comparisons:
            margin = measure.columns(under.verdict.comparisons[0].interval, "Margin")
        excluded = ", ".join(map(findings.evidence.label, under.verdict.excluded))
        rows.append({**_place(occasion), "Choice": in_short(under), **margin, "Excluded": excluded})
    if not rows:
        return
    between = "is between the two most accurate contenders, in points of balanced accuracy"
    caption = (
        "The study's rule and limits, with each runtime's own accuracy and timings. The margin "
        f"{'is over the runner-up' if findings.is_weighted else between}, with its 95% interval."
    )
    yield Table("verdicts", caption, pd.DataFrame(rows), f".{measure.digits}f")
