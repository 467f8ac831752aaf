"""The score and its parts, and how firm the choice is."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from cnnvit.analysis import firmness
from cnnvit.analysis.evidence import Evidence
from cnnvit.analysis.findings import Findings
from cnnvit.analysis.selection import Choice
from cnnvit.report.blocks import Block, Plot, Prose, Table
from cnnvit.report.figures.choosing import frontiers, score_parts
from cnnvit.report.figures.curves import lines
from cnnvit.report.words import CRITERIA, MEASURES, listing


def score(findings: Findings) -> Iterator[Block]:
    rule = findings.evidence.study.selection
    fastest, fewest = "fastest latency", "fewest parameters"
    if rule.reference:
        fastest, fewest = f"{rule.reference.latency_ms:g} ms", f"{rule.reference.params:,}"
    utilities = {
        **CRITERIA,
        "calibration": "(1 − ECE)",
        "latency": f"({fastest} / latency)",
        "params": f"({fewest} / parameters)",
    }
    terms = [f"{weight:g} × {utilities[c]}" for c, weight in findings.choice.weights.items()]
    mode = (
        "Ratios stop at 1. With declared references, a new model cannot reorder the others."
        if rule.reference
        else "Fastest and fewest are among the eligible, so adding a model can reorder the others."
    )
    yield Prose(f"Score = {' + '.join(terms) or 0}, from means over seeds on {rule.split} images.")
    if findings.choice.weights.keys() & {"latency", "params"}:
        yield Prose(mode)
    yield from decomposition(findings.evidence, findings.choice)


def decomposition(evidence: Evidence, choice: Choice) -> Iterator[Block]:
    for arch, reasons in choice.excluded.items():
        yield Prose(f"{evidence.label(arch)} is excluded: {'; '.join(reasons)}.", "item")
    if not (choice.ranking and choice.weights):
        yield Prose("No model can be scored.")
        return
    parts = choice.components.rename(index=evidence.label, columns=CRITERIA)
    yield Plot("score", "Each criterion's weight times its value.", score_parts(parts))
    table = parts.rename(columns=str.capitalize).assign(Score=choice.scores.to_numpy())
    formats = dict.fromkeys(table, ".4f")
    caption = "The score only ranks: its size means nothing."
    yield Table("score", caption, table.rename_axis("Model").reset_index(), formats)
    if len(parts) > 1:
        columns = {
            "Criterion": parts.columns,
            "Part of the margin": choice.margin_parts.to_numpy(),
            "Share (%)": 100 * choice.margin_parts.to_numpy() / (choice.margin or np.nan),
            "Margin without it": choice.margin - choice.margin_parts.to_numpy(),
        }
        formats = dict(zip(list(columns)[1:], ("+z.4f", "+z.0f", "+z.4f"), strict=True))
        caption = (
            f"{parts.index[0]} leads {parts.index[1]} by {choice.margin:.4f}. Without a criterion, "
            "the other weights stay as they are."
        )
        yield Table("margin", caption, pd.DataFrame(columns), formats)


def flips(findings: Findings) -> Iterator[Block]:
    choice, evidence = findings.choice, findings.evidence
    if len(choice.ranking) < 2 or len(choice.weights) < 2:
        yield Prose("It takes two eligible models and two criteria for a weight to matter.")
        return
    found = firmness.flips(choice)
    leads = {
        CRITERIA[c].capitalize(): firmness.leads(choice, c).rename(columns=evidence.label)
        for c in choice.weights
    }
    marks = {title: [weight] for title, weight in zip(leads, found["weight"], strict=True)}
    winner = evidence.label(choice.ranking[0])
    caption = (
        f"Each model's score minus {winner}'s, as one weight runs from 0 to 1 and the others keep "
        "their proportions. The highest line wins. The dotted line is the study's weight."
    )
    yield Plot("flips", caption, lines(leads, evidence.names, ("Its weight", "Score gap"), marks))
    table = {
        "Criterion": [CRITERIA[criterion] for criterion in found.index],
        "Weight": found["weight"],
        "Flips at": found["flips_at"],
        "To": found["to"].map(evidence.label, na_action="ignore"),
    }
    caption = f"The nearest weight at which {winner} loses. A dash means that none does it."
    yield Table("flips", caption, pd.DataFrame(table), {"Weight": ".3f", "Flips at": ".3f"})


def acceptability(findings: Findings) -> Iterator[Block]:
    choice, evidence = findings.choice, findings.evidence
    if len(choice.ranking) < 2 or not choice.weights:
        yield Prose("With fewer than two scored models, there is no contest.")
        return
    wins = 100 * firmness.acceptability(choice, findings.runs, evidence.study.selection)
    wins.columns = ["The study's weights (%)", "Weights near those (%)", "Any weights (%)"]
    table = wins.rename(index=evidence.label).rename_axis("Model").reset_index()
    caption = (
        f"How often each model wins in {firmness.DRAWS:,} draws. Each draw resamples whole runs, "
        "and in the last two columns also draws weights from a Dirichlet distribution."
    )
    yield Table("wins", caption, table, dict.fromkeys(wins, ".1f"))


def pareto(findings: Findings) -> Iterator[Block]:
    evidence = findings.evidence
    figures = findings.figures.rename(index=evidence.label)
    available = figures.drop(index=list(map(evidence.label, findings.unavailable)))
    if available.empty:
        yield Prose("No model is available in the study's runtime.")
        return
    criteria, members = firmness.pareto_set(available, evidence.study.selection)
    yield Prose(
        f"The Pareto set is {listing(members)}. A model is outside it if another is as good on "
        f"each of {listing(CRITERIA[c] for c in criteria)}, and better on one."
    )
    costs = pd.DataFrame({"Parameters (millions)": figures["params"] / 1e6})
    if "latency_ms" in figures:
        costs["Median latency (ms)"] = figures["latency_ms"]
    top1 = (100 * figures["clean"]).rename(MEASURES["clean"].title)
    best = costs.apply(lambda cost: firmness.pareto(pd.concat([-cost, top1], axis=1)))
    caption = (
        f"Means on {evidence.study.selection.split} images, ineligible models included. A line "
        "joins the models that no other beats on both axes."
    )
    yield Plot("pareto", caption, frontiers(costs, top1, best))
