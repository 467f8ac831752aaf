"""Accuracy overall and by class, and which differences hold."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from cnnvit.analysis.findings import Findings
from cnnvit.analysis.robustness import class_accuracy
from cnnvit.metrics import guessing
from cnnvit.report.blocks import Block, Plot, Prose, Table
from cnnvit.report.figures.comparing import forest, seed_dots
from cnnvit.report.figures.curves import lines
from cnnvit.report.style import short
from cnnvit.report.words import CONDITIONS, MEASURES, against_guessing, listing


def accuracy(findings: Findings) -> Iterator[Block]:
    evidence = findings.evidence
    baseline, labels = evidence.majority_share, evidence.labels["test", "clean"]
    runs = {MEASURES["clean"].title: 100 * findings.by_seed("top1")}
    if baseline:
        runs[MEASURES["balanced"].title] = 100 * findings.by_seed("balanced_top1")
    runs[MEASURES["noise"].title] = 100 * findings.by_seed("top1", "noise")
    if evidence.families():
        runs[MEASURES["corruption"].title] = 100 * findings.by_seed("top1", "corruptions")
    dots = {title: {label: t[label].to_numpy() for label in t} for title, t in runs.items()}
    caption = "Test images. A marker for each seed, and a tick at their mean."
    marks = {}
    if baseline:
        marks = {MEASURES[condition].title: 100 * baseline for condition in CONDITIONS}
        marks[MEASURES["balanced"].title] = 100 * guessing(labels)
        caption += " The dotted line is what always naming the largest class gets."
    yield Plot("accuracy", caption, seed_dots(dots, evidence.names, marks=marks))

    columns = {}
    for title, table in runs.items():
        columns[title] = table.mean()
        columns[f"{title.split()[0].replace('Mean', 'Corruption')} SD"] = table.std()
        if baseline and title == MEASURES["clean"].title:
            columns["Majority baseline (%)"] = 100 * baseline
    if evidence.dataset.classes > 5:
        columns["Clean top-5 (%)"] = 100 * findings.by_seed("top5").mean()
    columns["Clean macro F1 (%)"] = 100 * findings.by_seed("macro_f1").mean()
    caption = "Means over seeds. SD is the standard deviation between seeds, in points."
    caption = f"{caption} {against_guessing(labels)}".strip()
    summary = pd.DataFrame(columns).rename_axis("Model").reset_index()
    yield Table("accuracy", caption, summary, dict.fromkeys(columns, ".2f"))


def differences(findings: Findings) -> Iterator[Block]:
    label, rows = findings.evidence.label, []
    if not findings.comparisons:
        yield Prose("With one model there is nothing to compare.")
        return
    for found in findings.comparisons:
        measure, interval = MEASURES[found.measure], found.interval
        ends = [measure.scale * end for end in (interval.estimate, interval.low, interval.high)]
        verdict = "tie" if found.is_tie else "holds"
        names = measure.title.replace("%", "points"), label(found.leader), label(found.rival)
        rows.append([*names, *ends, found.holm_p, verdict, found.seeds_needed])
    header = ["Measure", "Leader", "Rival", "Gap", "Low", "High", "Holm p", "Verdict"]
    table = pd.DataFrame(rows, columns=[*header, "Seeds to settle"])
    drawn = table.assign(tie=table["Verdict"] == "tie").set_index("Rival")
    gaps = {
        f"{measure}\n{short(leader)} minus": part[["Gap", "Low", "High", "tie"]]
        for (measure, leader), part in drawn.groupby(["Measure", "Leader"], sort=False)
    }
    caption = "Each measure's leader minus each rival, with 95% intervals. An open marker is a tie."
    yield Plot("differences", caption, forest(gaps, findings.evidence.names))
    caption = (
        "Low and High bound each 95% interval on its own. A gap holds if its p-value stays under "
        "0.05 after Holm's correction for all pairs and measures. Seeds to settle: for each "
        "model, to show a gap of this size with 80% power."
    )
    formats = {**dict.fromkeys(header[3:6], "+.4f"), "Holm p": ".2g", "Seeds to settle": ".0f"}
    yield Table("differences", caption, table, formats)


def classes(findings: Findings) -> Iterator[Block]:
    evidence = findings.evidence
    recall = {
        title: {evidence.label(a): class_accuracy(evidence, a, condition) for a in evidence.archs}
        for condition, title in CONDITIONS.items()
    }
    means = {
        title: pd.DataFrame({label: 100 * runs.mean(axis=0) for label, runs in models.items()})
        for title, models in recall.items()
    }
    ranked = {
        title: pd.DataFrame(-np.sort(-t.to_numpy(), axis=0), t.index + 1, t.columns)
        for title, t in means.items()
    }
    figure = lines(ranked, evidence.names, ("Classes, from each model's best", "Top-1 (%)"))
    yield Plot("classes", "Each class's test accuracy, as a mean over seeds.", figure)

    zeros = {
        f"{title}: classes at zero": [listing((runs == 0).sum(axis=1)) for runs in models.values()]
        for title, models in recall.items()
    }
    caption = (
        f"How many of the {evidence.dataset.classes} classes a run never gets right, for "
        f"seeds {listing(evidence.study.seeds)}."
    )
    yield Table("classes-at-zero", caption, pd.DataFrame({"Model": evidence.names, **zeros}))

    table = pd.concat([t.add_suffix(f", {title.lower()}") for title, t in means.items()], axis=1)
    formats = dict.fromkeys(table, ".1f")
    table.insert(0, "Class", evidence.data.classes)
    yield Table("classes", "Each class's top-1 (%), as a mean over seeds.", table, formats)
