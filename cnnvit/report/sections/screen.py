"""A funnel's screen: every model on the shelf, what it costs, and what became of it."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from cnnvit.analysis.findings import Findings
from cnnvit.analysis.intervals import mean_interval
from cnnvit.analysis.selection import pareto
from cnnvit.errors import counted
from cnnvit.report.blocks import Block, Plot, Prose, Table
from cnnvit.report.figures.shelf import shelf_map
from cnnvit.report.verdict import BALANCED, contender

COSTS = {"latency_ms": "Latency (ms)", "params": "Parameters", "file_mib": "File (MiB)"}


def shelf_table(findings: Findings) -> pd.DataFrame:
    """A row for each model as it was screened, and one for each that was fine-tuned."""
    study, screening = findings.evidence.study, findings.evidence.screening
    rows: dict[str, dict[str, Any]] = {}
    assert screening
    best = max(own.accuracy or 0 for own in screening.models.values() if own.correct)
    for arch, sample in findings.contenders.items():
        interval = mean_interval(sample, 0, 1)
        rows[arch] = BALANCED.columns(interval, BALANCED.title) | {"Images": len(screening.labels)}
        rows[arch]["Fate"] = "chosen" if arch == findings.verdict.arch else "screened"
    for arch in findings.evidence.archs:
        if arch != findings.verdict.arch:
            rows[arch]["Fate"] = "; ".join(findings.verdict.excluded.get(arch, ["finalist"]))
    for arch, own in screening.models.items():
        if own.dropped:
            guess = np.nan if own.behind is None else 100 * (best - own.behind)
            rows[f"{arch}-frozen"] = {
                BALANCED.title: guess,
                "Images": own.images,
                "Fate": own.dropped,
            }
    for arch, row in rows.items():
        cost = screening.models[study.on_shelf(arch)].cost.figures
        row |= {title: cost[key] for key, title in COSTS.items()}
        row |= {"Model": contender(study, arch), "Name": arch}
        row["Licence"] = study.shelf[study.on_shelf(arch)].licence
    order = ["Model", BALANCED.title, "Low", "High", *COSTS.values(), "Images", "Fate", "Licence"]
    table = pd.DataFrame.from_dict(rows, "index")[order]
    table[BALANCED.title] = table[BALANCED.title].clip(0, 100)
    return table.sort_values(BALANCED.title, ascending=False, kind="stable")


def shelf_plot(findings: Findings, name: str, costs: list[str]) -> Plot:
    table, screening = (
        shelf_table(findings).dropna(subset=BALANCED.title),
        findings.evidence.screening,
    )
    assert screening
    threads = findings.evidence.study.evaluation.timing.threads
    caption = (
        "The dark line joins the best model at each cost. Models are frozen unless it says "
        "otherwise. An open marker was dropped early, and is placed by its gap to the leader then. "
        f"Latency is for one image, in PyTorch on {counted(threads, 'thread')}; the machine is "
        f"{screening.hardware}."
    )
    best = {cost: pareto(table[[cost, BALANCED.title]] * [-1, 1]) for cost in costs}
    return Plot(name, caption, lambda: shelf_map(table, BALANCED.title, best))


def screen(findings: Findings) -> Iterator[Block]:
    study, screening = findings.evidence.study, findings.evidence.screening
    if not (screening and study.screen):
        return
    yield Prose("Which models were tried, and what became of them?", "question")
    tuned = (
        "This was a quick run, so none was fine-tuned. Running the study without --quick does that."
        if study.screen.quick
        else f"The best were then fine-tuned from their fitted heads, with "
        f"{counted(len(study.seeds), 'seed')}. A fine-tuned model's figure is its frozen form's, "
        f"plus what it gained over that on the {findings.evidence.data.counts['validation']:,} "
        "validation images."
    )
    yield Prose(
        f"Each model within the limits was frozen, given a linear head, and ranked by "
        f"cross-validation over {len(screening.labels):,} training and validation images. Those "
        f"that fell clearly behind were dropped early. {tuned} No test image played a part."
    )
    yield shelf_plot(findings, "screen", [COSTS["latency_ms"], COSTS["params"]])
    caption = (
        "Low and High bound each model's own 95% interval, and Images is how many screened it. The "
        "rest of this report is about the finalists. A checkpoint's licence covers what is made of "
        "it."
    )
    yield Table("screen", caption, shelf_table(findings).reset_index(drop=True), ".1f")
