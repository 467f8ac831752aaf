"""What only some studies have: several data sets, pretrained models' twins, several budgets."""

from collections.abc import Iterator

import pandas as pd

from cnnvit.analysis.claims import possible
from cnnvit.analysis.comparisons import MEASURES, compare, differences_table
from cnnvit.analysis.evidence import Evidence
from cnnvit.analysis.findings import Findings
from cnnvit.analysis.intervals import ALPHA, difference_interval, holm, mean_interval
from cnnvit.analysis.selection import pareto
from cnnvit.records.timings import setting
from cnnvit.report.blocks import Block, Plot, Prose, Table
from cnnvit.report.figures.curves import frontiers, lines
from cnnvit.report.style import Figure
from cnnvit.report.words import MIB_A_PARAMETER, listing, where
from cnnvit.study.datasets import TITLES

METRICS = {"top1": "Top-1 (%)", "top5": "Top-5 (%)", "macro_f1": "Macro F1 (%)"}


def _title(evidence: Evidence) -> str:
    return TITLES.get(evidence.dataset.name, evidence.dataset.name)


def _standings(findings: Findings) -> pd.DataFrame:
    evidence, measured = findings.evidence, set(findings.results["metric"])
    table = pd.DataFrame(
        {title: 100 * findings.by_seed(m).mean() for m, title in METRICS.items() if m in measured}
    )
    if evidence.majority_share:
        table["Majority baseline (%)"] = 100 * evidence.majority_share
        table["Balanced top-1 (%)"] = 100 * findings.by_seed("balanced_top1").mean()
    table["Parameters"] = evidence.sizes["params"].to_numpy()
    table["MiB"] = table["Parameters"] * MIB_A_PARAMETER
    table["GMACs"] = evidence.sizes["macs"].to_numpy() / 1e9
    table["Pareto"] = pareto(table[["Top-1 (%)", "Parameters"]] * [1, -1])
    return table


def data_sets(every: list[Findings]) -> Iterator[Block]:
    if len(every) < 2:
        return
    tables = {_title(findings.evidence): _standings(findings) for findings in every}
    drawn = {title: table[["MiB", "Top-1 (%)"]] for title, table in tables.items()}
    yield Prose("All data sets", "heading")
    caption = "Test images. A line joins the models that no other beats on both size and accuracy."
    yield Plot("overview", caption, lambda: frontiers(drawn))
    table = pd.concat(tables, names=["Data", "Model"])
    table["Pareto"] = table.pop("Pareto").map({True: "yes", False: ""})
    caption = (
        "Means over seeds on clean test images. MiB is 4 bytes a parameter, and GMACs are for one "
        f"{every[0].evidence.study.recipe.image_size}-pixel image."
    )
    yield Table("overview", caption, table, formats={"GMACs": ".4f"})


def pretraining(every: list[Findings]) -> Iterator[Block]:
    """Each pretrained model against the one with the same model and arguments but no weights."""
    study, rows, p_values = every[0].evidence.study, [], []
    twins = {
        arch: twin
        for arch, entry in study.models.items()
        for twin, other in study.models.items()
        if entry.weights and not other.weights
        if (entry.model, entry.args) == (other.model, other.args)
    }
    for evidence in (findings.evidence for findings in every):
        for arch, twin in twins.items():
            for k in (k for k in (1, 5) if k < evidence.dataset.classes):
                ours, theirs = (evidence.scores(each, "rank") <= k for each in (arch, twin))
                gain = difference_interval(ours, theirs, evidence.groups())
                row = {"Data": _title(evidence), "Model": study.labels[arch], "Measure": f"Top-{k}"}
                means = {"Pretrained (%)": 100 * ours.mean(), "Scratch (%)": 100 * theirs.mean()}
                rows.append(row | means | MEASURES["top1"].columns(gain, "Gain"))
                p_values.append(gain.p_value)
    if rows:
        verdicts = ["tie" if p >= ALPHA else "holds" for p in holm(p_values)]
        names = listing(dict.fromkeys(study.labels[twin] for twin in twins.values()))
        caption = (
            f"Each pretrained model against its twin from random weights ({names}), under one "
            "recipe, on test images. Gains are in points, with 95% intervals; verdicts are "
            "Holm-corrected within this table."
        )
        yield Prose("Pretrained against scratch", "heading")
        yield Table("pretraining", caption, pd.DataFrame(rows).assign(Verdict=verdicts))


def _lines(evidence: Evidence) -> pd.Series:
    """Each label's line, as in "CNN 60k to CNN 1M": one model of its kind from each tier."""
    entries = pd.DataFrame(map(dict, evidence.study.models.values()), evidence.names)
    entries = entries.assign(label=evidence.names).iloc[evidence.sizes["params"].argsort()]
    kinds = entries.groupby(["model", entries.groupby(["tier", "model"]).cumcount()])["label"]
    return kinds.transform(lambda own: " to ".join(own.iloc[[0, -1]].unique()))[evidence.names]


def sizes(findings: Findings) -> Iterator[Block]:
    if not findings.tiers:
        return
    evidence = findings.evidence
    measured = {"clean": evidence.archs, "noise": evidence.archs, "latency_ms": [*evidence.timed]}
    samples = {m: {a: findings.sample(m, a) for a in archs} for m, archs in measured.items()}
    table = pd.DataFrame(
        {
            "Measure": MEASURES[measure].title,
            "Model": evidence.label(arch),
            "Parameters": evidence.records[arch][0].completion.params,
            **MEASURES[measure].columns(mean_interval(own, *possible(evidence, measure)), "Mean"),
        }
        for measure, by_arch in samples.items()
        for arch, own in by_arch.items()
    )

    def draw() -> Figure:
        names = _lines(evidence)
        points = table.assign(Line=table["Model"].map(names)).set_index("Parameters").sort_index()
        mean, low, high = (
            {
                title: dict(list(points[points["Measure"] == title].groupby("Line")[column]))
                for title in table["Measure"].unique()
            }
            for column in ("Mean", "Low", "High")
        )
        bands = {title: (low[title], high[title]) for title in mean}
        return lines(mean, list(names.unique()), ("Parameters", ""), {}, bands, True)

    yield Prose("Does the answer change with the budget?", "question")
    timed = f" Latency is {where(setting(evidence.timed))}." if evidence.timed else ""
    yield Plot("sizes", f"Test images, shaded to their 95% intervals.{timed}", draw)
    if len(evidence.study.seeds) == 1:  # one has no spread to judge it by
        del samples["latency_ms"]
    within = compare(
        (measure, {arch: by_arch[arch] for arch in archs if arch in by_arch})
        for measure, by_arch in samples.items()
        for archs in evidence.study.tiers.values()
    )
    if within:
        caption = "Within each tier, with 95% intervals. Verdicts are Holm-corrected in this table."
        yield Table("tiers", caption, differences_table(within, evidence.label), "+.4f")
    yield Table("sizes", "The figure's points, with their 95% intervals.", table)
