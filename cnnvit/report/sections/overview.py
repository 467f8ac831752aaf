"""What only some studies have: several data sets side by side, and pretrained models' twins."""

from collections.abc import Iterator

import pandas as pd

from cnnvit.analysis.findings import Findings
from cnnvit.analysis.firmness import pareto
from cnnvit.analysis.pretraining import pretraining_gains
from cnnvit.report.blocks import Block, Plot, Prose, Table
from cnnvit.report.figures.choosing import frontiers_by_data
from cnnvit.report.words import MIB_A_PARAMETER, listing
from cnnvit.study.datasets import TITLES

METRICS = {"top1": "Top-1 (%)", "top5": "Top-5 (%)", "macro_f1": "Macro F1 (%)"}
UNEVEN = ("Majority baseline (%)", "Balanced top-1 (%)")


def _standings(findings: Findings) -> pd.DataFrame:
    evidence = findings.evidence
    done = [runs[0].completion for runs in evidence.records.values()]
    measured = set(findings.results["metric"])
    table = pd.DataFrame(
        {title: 100 * findings.by_seed(m).mean() for m, title in METRICS.items() if m in measured}
    )
    if evidence.majority_share:
        table[UNEVEN[0]] = 100 * evidence.majority_share
        table[UNEVEN[1]] = 100 * findings.by_seed("balanced_top1").mean()
    table["Parameters"] = [run.params for run in done]
    table["MiB"] = table["Parameters"] * MIB_A_PARAMETER
    table["GMACs"] = [run.macs / 1e9 for run in done]
    table["Pareto"] = pareto(table[["Top-1 (%)", "Parameters"]] * [1, -1])
    return table


def data_sets(every: list[Findings]) -> Iterator[Block]:
    if len(every) < 2:
        return
    names = [findings.evidence.dataset.name for findings in every]
    tables = {TITLES.get(n, n): _standings(f) for n, f in zip(names, every, strict=True)}
    yield Prose("All data sets", "heading")
    caption = "Test images. A line joins the models that no other beats on both size and accuracy."
    yield Plot("overview", caption, frontiers_by_data(tables, "MiB", "Top-1 (%)"))
    table = pd.concat(tables, names=["Data", "Model"]).reset_index()
    table["Pareto"] = table.pop("Pareto").map({True: "yes", False: ""})
    formats = {
        **dict.fromkeys([*METRICS.values(), *UNEVEN], ".2f"),
        "Parameters": ",",
        "MiB": ".2f",
    }
    caption = (
        "Means over seeds on clean test images. MiB is 4 bytes a parameter, and GMACs are for one "
        f"{every[0].evidence.study.recipe.image_size}-pixel image."
    )
    yield Table("overview", caption, table, {**formats, "GMACs": ".4f"})


def pretraining(every: list[Findings]) -> Iterator[Block]:
    if not (gains := pretraining_gains([findings.evidence for findings in every])):
        return
    label = every[0].evidence.label
    rows = [
        [
            *(TITLES.get(gain.data, gain.data), label(gain.arch), f"Top-{gain.k}"),
            *(100 * mean for mean in gain.means),
            *(100 * end for end in (gain.interval.estimate, gain.interval.low, gain.interval.high)),
            "tie" if gain.is_tie else "holds",
        ]
        for gain in gains
    ]
    figures = ["Pretrained (%)", "Scratch (%)", "Gain", "Low", "High"]
    table = pd.DataFrame(rows, columns=["Data", "Model", "Measure", *figures, "Verdict"])
    formats = dict(zip(figures, (".2f", ".2f", "+.2f", "+.2f", "+.2f"), strict=True))
    twins = listing(dict.fromkeys(label(gain.twin) for gain in gains))
    caption = (
        f"Each pretrained model against its twin from random weights ({twins}), under one recipe, "
        "on test images. Gains are in points, with 95% intervals; verdicts are Holm-corrected "
        "within this table."
    )
    yield Prose("Pretrained against scratch", "heading")
    yield Table("pretraining", caption, table, formats)
