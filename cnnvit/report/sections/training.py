"""What the models cost, and how they learnt."""

from collections.abc import Iterator

import pandas as pd

from cnnvit.analysis.effort import totals
from cnnvit.analysis.findings import Findings
from cnnvit.report.blocks import Block, Plot, Table
from cnnvit.report.figures.training import learning_curves
from cnnvit.report.words import MIB_A_PARAMETER, listing


def budgets(findings: Findings) -> Iterator[Block]:
    evidence = findings.evidence
    study = evidence.study
    costs = pd.DataFrame(
        [
            (runs[0].completion.params, runs[0].completion.macs)
            for runs in evidence.records.values()
        ],
        columns=["params", "macs"],
    )
    tiers = pd.Series([entry.tier or "" for entry in study.models.values()])
    excess = 100 * (costs / costs.groupby(tiers).transform("min") - 1)
    table = {
        "Model": evidence.names,
        "Parameters": costs["params"],
        "MiB in fp32": costs["params"] * MIB_A_PARAMETER,
        "Over the fewest (%)": excess["params"],
        "MACs": costs["macs"],
        "Over the least (%)": excess["macs"],
        "Training TFLOPs a run": [
            totals(runs)["tflops"].mean() for runs in evidence.records.values()
        ],
    }
    matched = (
        f"The study requires a match within {study.budget.tolerance:.1%}." if study.budget else ""
    )
    caption = (
        f"MACs are for one {study.recipe.image_size}-pixel image. Training FLOPs are 6 × MACs × "
        f"the examples seen. {matched or 'The study declares no matched budget.'}"
        + " Each model is held against its own tier."
        * bool(tiers.any())
    )
    formats = dict(zip(list(table)[1:], (",", ".2f", ".2f", ",", ".2f", ",.1f"), strict=True))
    yield Table("budgets", caption, pd.DataFrame(table), formats)


def curves(findings: Findings) -> Iterator[Block]:
    runs = dict(zip(findings.evidence.names, findings.evidence.records.values(), strict=True))
    kept = "; ".join(
        f"{label} {listing(run.completion.best_epoch for run in own)}"
        for label, own in runs.items()
    )
    figure = learning_curves(
        {label: [(r.history, r.completion.best_epoch) for r in own] for label, own in runs.items()}
    )
    caption = f"A line for each seed. Markers show the epochs that were kept: {kept}."
    yield Plot("learning-curves", caption, figure)
