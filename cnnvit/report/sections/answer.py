"""The first screen: which model, how sure and why, with one picture. Then each measure's leader."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import pandas as pd

from cnnvit.analysis.comparisons import LOWER_IS_BETTER, MEASURES, Comparison
from cnnvit.analysis.findings import Findings
from cnnvit.analysis.intervals import mean_interval, share_interval
from cnnvit.analysis.robustness import adaptation_gains
from cnnvit.analysis.selection import FIGURE
from cnnvit.analysis.verdict import MOST_GIVEN_UP
from cnnvit.errors import counted
from cnnvit.records.timings import noise, setting
from cnnvit.report.blocks import Block, Plot, Prose, paragraphs
from cnnvit.report.figures.rows import answer_bars
from cnnvit.report.sections.screen import COSTS, shelf_plot
from cnnvit.report.style import GREY, looks, short
from cnnvit.report.verdict import cautions, in_short, stated, why_tied
from cnnvit.report.words import CRITERIA, against_guessing, listing, percent_interval, where
from cnnvit.study.datasets import TITLES, is_other_data
from cnnvit.study.schema import Study

# The measures that get a sentence each, and where their leader "does better".
HEADLINES = {
    "clean": "on clean images",
    "balanced": "when every class counts alike",
    "noise": "under noise",
    "corruption": "on average under corruptions",
    "ece": "in calibration",
    "scaled_ece": "in calibration",
    "latency_ms": "in speed",
}
READINGS = {
    "calibration": "ECE {:.3f} against {:.3f}",
    "latency": "{:.3g} against {:.3g} ms",
    "params": "{:,.0f} against {:,.0f}",
}


def notes(study: Study) -> list[Prose]:
    """The first is a caution, which comes before the answer. The others can wait."""
    return paragraphs(study.note or "", "note")


def overall(every: list[Findings]) -> Iterator[Block]:
    """For a study of several data sets, before each one's own answer."""
    choices: dict[str, list[str]] = {}
    for findings in every:
        choices.setdefault(in_short(findings), []).append(findings.evidence.dataset.name)
    if len(every) > 1:
        told = "; ".join(f"on {listing(names)} it is {name}" for name, names in choices.items())
        same = f"The choice is the same on every data set: {in_short(every[0])}."
        differ = len({findings.verdict.arch for findings in every}) > 1
        start = "depends on the data" if differ else "is the same on every data set"
        yield Prose(f"The choice {start}: {told}." if len(choices) > 1 else same)


def answer(findings: Findings) -> Iterator[Block]:
    evidence = findings.evidence
    study, name = evidence.study, evidence.dataset.name
    if name not in study.data and is_other_data(study, [evidence.dataset]):
        yield Prose(f"Run on {name}, in place of the study's own {listing(study.data)}.", "note")
    verdict, *within_tiers = stated(findings)
    yield verdict
    if findings.verdict.arch:
        yield Prose(" ".join(_what_to_expect(findings, findings.verdict.arch)))
    yield from cautions(findings)
    scored = findings.verdict.measure == "score" and findings.verdict.comparisons
    if evidence.screening and not scored:
        yield shelf_plot(findings, "answer", [COSTS["latency_ms"]])
    else:
        yield _margin(findings) if scored else _accuracies(findings)
    yield from within_tiers

    epochs = f"{'at most ' * bool(study.recipe.patience)}{counted(study.recipe.epochs, 'epoch')}"
    how = f"after {epochs}, over {counted(len(study.seeds), 'seed')} and"
    how = "for the finalists, over" if study.screen else how
    images = counted(evidence.data.counts["test"], "test image")
    yield Prose(f"In detail, on {TITLES.get(name, name)}, {how} {images}:")
    if baseline := against_guessing(evidence.labels["test", "clean"]):
        yield Prose(baseline, "item")
    for measure in HEADLINES:
        # Where the choice does not lead, it stands in for the runner-up.
        own = (c for c in findings.comparisons if c.measure == measure)
        behind = next((c for c in own if c.rival == findings.verdict.arch), None)
        if comparison := behind or findings.closest(measure):
            yield Prose(_headline(findings, comparison), "item")
    if len(evidence.archs) == 1:
        for measure in ("clean", *["balanced"] * bool(baseline), "noise"):
            mean = findings.sample(measure, evidence.archs[0]).mean
            some = measure == "noise" and study.evaluation.noise_images
            on = f", on {len(evidence.labels['test', 'noise']):,} of them" * bool(some)
            yield Prose(f"{MEASURES[measure].title}{on}: {100 * mean:.2f}.", "item")
    for gain in adaptation_gains(evidence):
        if gain.overtakes:
            yield Prose(
                "If the noise is known beforehand, the ranking under it changes: with BatchNorm "
                f"statistics from noisy training images, {evidence.label(gain.arch)} reaches "
                f"{gain.adapted:.2%} and passes {evidence.label(gain.overtakes)}.",
                "item",
            )


def _what_to_expect(findings: Findings, chosen: str) -> Iterator[str]:
    """Its accuracy, and wherever another model is shown to beat it."""
    evidence, label = findings.evidence, findings.evidence.label
    top1, data = evidence.scores(chosen).mean(), evidence.dataset.name
    low, high = share_interval(evidence.scores(chosen).mean(axis=0), evidence.groups())
    sure = f" {percent_interval(low, high)}" * bool(evidence.screening)
    name = "it" if evidence.screening else label(chosen)
    yield f"On {TITLES.get(data, data)}, {name} gets {top1:.1%} of the test images right{sure}."
    better: dict[str, list[str]] = {}
    for found in findings.comparisons:
        doubted = found.is_tie or (found.measure == "latency_ms" and noise(evidence.timed))
        eligible = found.leader not in findings.choice.excluded
        if found.measure.endswith("ece"):  # a model that knows far less is easily well calibrated
            eligible &= evidence.scores(found.leader).mean() > top1 - MOST_GIVEN_UP
        if found.measure in HEADLINES and found.rival == chosen and eligible and not doubted:
            better.setdefault(label(found.leader), []).append(HEADLINES[found.measure])
    if better:
        yield f"But {'; '.join(f'{n} does better {listing(how)}' for n, how in better.items())}."


def _margin(findings: Findings) -> Plot:
    """Why the score chooses as it does, and how sure the sum is."""
    evidence, closest = findings.evidence, findings.verdict.comparisons[0]
    pair, parts = [closest.leader, closest.rival], findings.choice.components
    leader, rival = (short(evidence.label(arch)) for arch in pair)
    colours = [looks(evidence.archs)[arch]["color"] for arch in pair]
    rows = {}
    for criterion, part in (parts.loc[pair[0]] - parts.loc[pair[1]]).items():
        own = findings.figures.loc[pair, FIGURE[criterion]]
        readings = READINGS.get(criterion, "{:.1%} against {:.1%}").format(*own)
        rows[f"{CRITERIA[criterion].capitalize()}\n{readings}"] = {
            "Value": part,
            "Colour": colours[int(part < 0)],
        }
    rows["Together"] = {**MEASURES["score"].columns(closest.interval, "Value"), "Colour": GREY}
    caption = (
        f"What each criterion adds to the score of {leader} over {rival}, on "
        f"{evidence.study.selection.split} images. The black line is the 95% interval of their sum."
    )
    table, unit = (
        pd.DataFrame.from_dict(rows, orient="index"),
        "Score gained (right) or lost (left)",
    )
    return Plot("answer", caption, lambda: answer_bars(table, f"{leader} against {rival}", unit))


def _accuracies(findings: Findings) -> Plot:
    evidence, verdict, measure = findings.evidence, findings.verdict, MEASURES["balanced"]
    split, rows = evidence.study.selection.split, {}
    for arch, look in looks(evidence.archs).items():
        own = measure.columns(mean_interval(findings.balanced(arch, split), 0, 1), "Value")
        standing = (
            " (chosen)" if arch == verdict.arch else " (excluded)" * (arch in verdict.excluded)
        )
        rows[short(evidence.label(arch)) + standing] = own | {"Colour": look["color"]}
    table = pd.DataFrame.from_dict(rows, orient="index")
    table = table.iloc[np.argsort(-table["Value"].round(9), kind="stable")]
    caption = "Black lines are each model's own 95% interval. The dotted line is guessing."
    title, chance = f"Balanced accuracy on {split} images", 100 * findings.chance
    return Plot("answer", caption, lambda: answer_bars(table, title, measure.title, chance))


def _headline(findings: Findings, comparison: Comparison) -> str:
    evidence, measure = findings.evidence, MEASURES[comparison.measure]
    first, second = evidence.label(comparison.leader), evidence.label(comparison.rival)
    about = {
        "noise": f"Top-1 under noise of σ = {evidence.study.evaluation.noise_sigma:g}",
        "ece": "Calibration error before temperature scaling (ECE, lower is better)",
        "scaled_ece": "Calibration error after temperature scaling (ECE, lower is better)",
    }.get(comparison.measure, measure.name.capitalize())
    if comparison.measure == "noise" and evidence.study.evaluation.noise_images:
        about += f", on {len(evidence.labels['test', 'noise']):,} of them"
    if comparison.measure == "latency_ms":
        about += f" {where(setting(evidence.timed))}"
        about += ", from timings too noisy to trust" * bool(noise(evidence.timed))
    ours, theirs = map(measure.value, comparison.means)
    lead = comparison.interval
    if comparison.measure in LOWER_IS_BETTER:
        lead = replace(lead, estimate=-lead.estimate, low=-lead.high, high=-lead.low)
    gap = measure.gap(lead)
    if comparison.is_tie:
        told = f"a tie. {first} has {ours} and {second} {theirs}, a gap of {gap}."
        return f"{about}: {told} {why_tied(comparison, not evidence.screening)}".strip()
    return f"{about}: {first} leads with {ours} against {second}'s {theirs}, a gap of {gap}."
