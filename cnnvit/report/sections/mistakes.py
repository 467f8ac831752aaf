"""Where the wrong answers go."""

from collections.abc import Iterator

import pandas as pd

from cnnvit.analysis import robustness
from cnnvit.analysis.findings import Findings
from cnnvit.report.blocks import Block, Plot, Prose, Table
from cnnvit.report.figures.comparing import row_dots, top_bars
from cnnvit.report.words import CONDITIONS, listing

BARS, NAMED, PAIRS = 8, 3, 5


def collapse(findings: Findings) -> Iterator[Block]:
    evidence, tables = findings.evidence, {}
    for arch, label in zip(evidence.archs, evidence.names, strict=True):
        clean, noisy = (
            pd.DataFrame(100 * robustness.prediction_shares(evidence, arch, condition).T)
            for condition in CONDITIONS
        )
        top = noisy.mean(axis=1).round(9).sort_values(ascending=False, kind="stable").index[:BARS]
        tables[label] = noisy.loc[top].rename(index=lambda i: evidence.data.classes[i])
        under_noise, without = (t.loc[top[:NAMED]].sum().mean() for t in (noisy, clean))
        yield Prose(
            f"Under noise, {label} gives {under_noise:.1f}% of its answers to "
            f"{listing(tables[label].index[:NAMED])}. On clean images they get {without:.1f}%.",
            "item",
        )
    caption = (
        "The commonest answers on noisy test images: bars are means, and dots are seeds. The "
        "dotted line is an even share."
    )
    figure = top_bars(tables, "Share of answers (%)", 100 / evidence.dataset.classes)
    yield Plot("collapse", caption, figure)


def coarse_groups(findings: Findings) -> Iterator[Block]:
    evidence = findings.evidence
    if not evidence.data.groups:
        yield Prose("This data set does not group its classes.")
        return
    tables = {
        title: pd.DataFrame(
            {
                evidence.label(arch): 100 * robustness.group_accuracy(evidence, arch, condition)
                for arch in evidence.archs
            }
        ).rename(index=lambda group: group.replace("_", " "))
        for condition, title in CONDITIONS.items()
    }
    order = tables["Clean"].mean(axis=1).round(9).sort_values(ascending=False, kind="stable").index
    tables = {title: table.loc[order] for title, table in tables.items()}
    caption = "Top-1 (%) of the fine class, among each group's test images; means over seeds."
    yield Plot("groups", caption, row_dots(tables, evidence.names, "Top-1 (%)"))
    both = pd.concat([t.add_suffix(f", {title.lower()}") for title, t in tables.items()], axis=1)
    formats = dict.fromkeys(both, ".1f")
    yield Table("groups", caption, both.rename_axis("Group").reset_index(), formats)


def confusions(findings: Findings) -> Iterator[Block]:
    evidence = findings.evidence
    names = evidence.data.classes
    rows = [
        (title, evidence.label(arch), names[label], names[prediction], 100 * share)
        for condition, title in CONDITIONS.items()
        for arch in evidence.archs
        for _, label, prediction, share in robustness.confused_pairs(
            evidence, arch, condition, PAIRS
        ).itertuples()
    ]
    share = "Share of the class (%)"
    table = pd.DataFrame(rows, columns=["Images", "Model", "Class", "Taken for", share])
    caption = "The wrong answers that take most of a class's test images, over all seeds."
    yield Table("confusions", caption, table, {share: ".1f"})
