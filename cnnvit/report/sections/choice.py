"""What makes the verdict, and how firm it is."""

from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np
import pandas as pd

from cnnvit.analysis import selection
from cnnvit.analysis.comparisons import MEASURES
from cnnvit.analysis.findings import Findings
from cnnvit.analysis.verdict import MOST_GIVEN_UP
from cnnvit.report.blocks import Block, Plot, Prose, Table
from cnnvit.report.figures.curves import frontiers, lines
from cnnvit.report.figures.rows import stacked_bars
from cnnvit.report.verdict import stated
from cnnvit.report.words import CRITERIA, listing

COSTS = {"latency_ms": "Median latency (ms)", "macs": "MACs", "params": "Parameters"}


def _where_scored(
    section: Callable[[Findings], Iterator[Block]], findings: Findings
) -> Iterator[Block]:
    """The section for the study if a score chooses there, or else for each tier where one does."""
    if findings.is_weighted:
        yield from section(findings)
        return
    for place, (name, tier) in enumerate(findings.tiers.items(), 1):
        if tier.is_weighted:
            yield Prose(f"Within {name}", "heading")
            for b in section(tier):
                yield b if isinstance(b, Prose) else replace(b, name=f"{b.name}-tier{place}")


def score(findings: Findings) -> Iterator[Block]:
    """The verdict, the rule, and each model's figures under it."""
    if findings.evidence.screening and not findings.is_weighted:
        return
    yield from stated(findings)
    if not findings.is_weighted:
        yield from _accuracies(findings)
    yield from _where_scored(_scores, findings)


def _accuracies(findings: Findings) -> Iterator[Block]:
    evidence, verdict, measure = findings.evidence, findings.verdict, MEASURES["balanced"]
    why = "The study sets no weights and has no matched budget, so balanced accuracy chooses"
    if any(tier.is_weighted for tier in findings.tiers.values()):
        why = "Each matched tier chooses by the score. Among the tiers, balanced accuracy chooses"
    yield Prose(
        f"{why}: the mean recall of the classes, on {evidence.study.selection.split} images. "
        "Models that the evidence cannot separate from the leader tie with it, unless they are "
        f"far behind ({100 * MOST_GIVEN_UP:g} points at most). The cheapest in a tie is taken: by "
        "latency where that clearly differs, and then by multiply-accumulates and parameters. "
        "To weigh other things, move the sliders in explore.ipynb, or set selection.weights."
    )
    figures = findings.figures.sort_values("balanced", ascending=False, kind="stable")
    gaps = {c.rival: measure.columns(c.interval, "Behind the leader") for c in verdict.comparisons}
    standing = {
        **dict.fromkeys(figures.index, "not its tier's choice"),
        **{
            c.rival: "behind, but not proven" if c.is_tie else "behind" for c in verdict.comparisons
        },
        **dict.fromkeys(verdict.tied, "tied"),
        **dict.fromkeys(verdict.excluded, "excluded"),
        verdict.arch: "chosen",
    }
    balanced = (100 * figures["balanced"]).rename(measure.title)
    costs = figures.filter(list(COSTS)).rename(columns=COSTS)
    table = pd.concat([balanced, pd.DataFrame(gaps).T, costs], axis=1)
    table = table.assign(Standing=standing).rename(index=evidence.label).rename_axis("Model")
    caption = (
        f"Means over seeds. Guessing gets {findings.chance:.2%}. Low and High bound a 95% "
        "interval. Standings are Holm-corrected for every pair of contenders."
    )
    yield Table("standings", caption, table)


def _scores(findings: Findings) -> Iterator[Block]:
    evidence, choice = findings.evidence, findings.choice
    rule = evidence.study.selection
    fastest, fewest = "fastest latency", "fewest parameters"
    if rule.reference:
        fastest, fewest = f"{rule.reference.latency_ms:g} ms", f"{rule.reference.params:,}"
    utilities = {
        **CRITERIA,
        "calibration": "(1 − ECE after temperature scaling)" if findings.is_scaled else "(1 − ECE)",
        "latency": f"({fastest} / latency)",
        "params": f"({fewest} / parameters)",
    }
    terms = [f"{weight:g} × {utilities[c]}" for c, weight in choice.weights.items()]
    mode = (
        "Ratios stop at 1. With declared references, a new model cannot reorder the others."
        if rule.reference
        else "Fastest and fewest are among the eligible, so adding a model can reorder the others."
    )
    yield Prose(f"Score = {' + '.join(terms) or 0}, from means over seeds on {rule.split} images.")
    if choice.weights.keys() & {"latency", "params"}:
        yield Prose(mode)
    if not (choice.ranking and choice.weights):
        yield Prose("No model can be scored.")
        return
    parts = choice.components.rename(index=evidence.label, columns=CRITERIA)
    yield Plot("score", "Each criterion's weight times its value.", lambda: stacked_bars(parts))
    table = parts.rename(columns=str.capitalize).assign(Score=choice.scores.to_numpy())
    caption = "The score only ranks: its size means nothing."
    yield Table("score", caption, table.rename_axis("Model"), ".4f")
    if len(parts) > 1:
        columns = {
            "Criterion": parts.columns,
            "Part of the margin": choice.margin_parts.to_numpy(),
            "Share (%)": 100 * choice.margin_parts.to_numpy() / (choice.margin or np.nan),
            "Margin without it": choice.margin - choice.margin_parts.to_numpy(),
        }
        caption = (
            f"{parts.index[0]} leads {parts.index[1]} by {choice.margin:.4f}. Without a criterion, "
            "the other weights stay as they are."
        )
        yield Table("margin", caption, pd.DataFrame(columns), "+z.4f", {"Share (%)": "+z.0f"})


def flips(findings: Findings) -> Iterator[Block]:
    return _where_scored(_flips, findings)


def _flips(findings: Findings) -> Iterator[Block]:
    choice, evidence = findings.choice, findings.evidence
    if len(choice.ranking) < 2 or len(choice.weights) < 2:
        yield Prose("It takes two eligible models and two criteria for a weight to matter.")
        return
    found = selection.flips(choice)
    leads = {
        CRITERIA[c].capitalize(): selection.leads(choice, c).rename(columns=evidence.label)
        for c in choice.weights
    }
    marks = {title: [weight] for title, weight in zip(leads, found["weight"], strict=True)}
    winner = evidence.label(choice.ranking[0])
    caption = (
        f"Each model's score minus {winner}'s, as one weight runs from 0 to 1 and the others keep "
        "their proportions. The highest line wins. The dotted line is the study's weight."
    )
    names = "Its weight", "Score gap"
    yield Plot("flips", caption, lambda: lines(leads, evidence.names, names, marks))
    table = {
        "Criterion": [CRITERIA[criterion] for criterion in found.index],
        "Weight": found["weight"],
        "Flips at": found["flips_at"],
        "To": found["to"].map(evidence.label, na_action="ignore"),
    }
    caption = f"The nearest weight at which {winner} loses. A dash means that none does it."
    yield Table("flips", caption, pd.DataFrame(table), ".3f")


def acceptability(findings: Findings) -> Iterator[Block]:
    return _where_scored(_wins, findings)


def _wins(findings: Findings) -> Iterator[Block]:
    choice, evidence = findings.choice, findings.evidence
    if len(choice.ranking) < 2 or not choice.weights:
        yield Prose("With fewer than two scored models, there is no contest.")
        return
    wins = 100 * selection.acceptability(choice, findings.runs, evidence.study.selection)
    wins.columns = ["The study's weights (%)", "Weights near those (%)", "Any weights (%)"]
    table = wins.rename(index=evidence.label).rename_axis("Model")
    caption = (
        f"How often each model wins in {selection.DRAWS:,} draws. Each draw resamples whole runs, "
        "and in the last two columns also draws weights from a Dirichlet distribution. With few "
        "seeds that understates how much runs vary, so the verdict rests on the score's interval."
    )
    yield Table("wins", caption, table, ".1f")


def pareto(findings: Findings) -> Iterator[Block]:
    if (evidence := findings.evidence).screening:  # whose own figure has the whole shelf
        return
    figures = findings.figures.rename(index=evidence.label)
    barred = findings.guessing | findings.unavailable
    if (available := findings.figures.drop(index=list(barred))).empty:
        yield Prose("No model both beats guessing and is available in the study's runtime.")
        return
    accuracy = "clean" if findings.is_weighted else "balanced"
    costs_named = {"latency_ms": "latency", "macs": "MACs", "params": "size"}
    named = {"balanced": "balanced accuracy", **{c: costs_named[c] for c in findings.costs}}
    if any(each.is_weighted for each in (findings, *findings.tiers.values())):
        scored = {selection.FIGURE[c]: CRITERIA[c] for c in findings.choice.weights or ["clean"]}
        named = scored if findings.is_weighted else named | scored
    members = map(evidence.label, selection.pareto_set(available[list(named)]))
    guessers = " So is one that may be guessing." * bool(findings.guessing)
    yield Prose(
        f"The Pareto set is {listing(members)}. A model is outside it if another is as good on "
        f"each of {listing(named.values())}, and better on one.{guessers}"
    )
    costs = {"By size": (figures["params"] / 1e6).rename("Parameters (millions)")}
    if "latency_ms" in figures:
        costs["By speed"] = figures["latency_ms"].rename(COSTS["latency_ms"])
    top1 = (100 * figures[accuracy]).rename(MEASURES[accuracy].title)
    drawn = {title: pd.concat([cost, top1], axis=1) for title, cost in costs.items()}
    caption = (
        f"Means on {evidence.study.selection.split} images, ineligible models included. A line "
        "joins the models that no other beats on both axes."
    )
    yield Plot("pareto", caption, lambda: frontiers(drawn))
