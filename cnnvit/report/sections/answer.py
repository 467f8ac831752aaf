"""The answer, in a few sentences."""

from collections.abc import Iterator

from cnnvit.analysis.comparisons import Comparison
from cnnvit.analysis.findings import Findings
from cnnvit.analysis.robustness import adaptation_gains
from cnnvit.errors import counted
from cnnvit.records.timings import setting
from cnnvit.report.blocks import Block, Prose
from cnnvit.report.verdict import cautions, stated, why_tied
from cnnvit.report.words import MEASURES, against_guessing, listing, where
from cnnvit.study.datasets import TITLES, is_other_data

HEADLINES = ("clean", "balanced", "noise", "corruption", "ece", "scaled_ece", "latency_ms")


def answer(findings: Findings) -> Iterator[Block]:
    evidence = findings.evidence
    study, name = evidence.study, evidence.dataset.name
    if study.note:
        yield Prose(study.note, "note")
    if name not in study.data and is_other_data(study, [evidence.dataset]):
        yield Prose(f"Run on {name}, in place of the study's own {listing(study.data)}.", "note")
    yield from stated(findings)
    yield from cautions(findings)
    epochs = f"{'at most ' * bool(study.recipe.patience)}{counted(study.recipe.epochs, 'epoch')}"
    yield Prose(
        f"On {TITLES.get(name, name)}, after {epochs}, over "
        f"{counted(len(study.seeds), 'seed')} and {evidence.data.counts['test']:,} test images:"
    )
    if baseline := against_guessing(evidence.labels["test", "clean"]):
        yield Prose(baseline, "item")
    for measure in HEADLINES:
        if comparison := findings.closest(measure):
            yield Prose(_headline(findings, comparison), "item")
    if len(evidence.archs) == 1:
        for measure in ("clean", *["balanced"] * bool(baseline), "noise"):
            mean = findings.sample(measure, evidence.archs[0]).mean
            yield Prose(f"{MEASURES[measure].title}: {100 * mean:.2f}.", "item")
    for gain in adaptation_gains(evidence):
        if gain.overtakes:
            yield Prose(
                "If the noise is known beforehand, the ranking under it changes: with BatchNorm "
                f"statistics from noisy training images, {evidence.label(gain.arch)} reaches "
                f"{gain.adapted:.2%} and passes {evidence.label(gain.overtakes)}.",
                "item",
            )


def _headline(findings: Findings, comparison: Comparison) -> str:
    evidence, measure = findings.evidence, MEASURES[comparison.measure]
    first, second = evidence.label(comparison.leader), evidence.label(comparison.rival)
    about = {
        "noise": f"Top-1 under noise of σ = {evidence.study.evaluation.noise_sigma:g}",
        "ece": "Calibration error (ECE, lower is better)",
        "scaled_ece": "Calibration error after temperature scaling (ECE, lower is better)",
        "latency_ms": "Latency",
    }.get(comparison.measure, measure.name.capitalize())
    if comparison.measure == "latency_ms":
        about += f" {where(setting(evidence.timed))}"
    ours, theirs = map(measure.value, comparison.means)
    gap = measure.gap(comparison.interval)
    if comparison.is_tie:
        told = f"a tie. {first} has {ours} and {second} {theirs}, a gap of {gap}."
        return f"{about}: {told} {why_tied(comparison)}"
    return f"{about}: {first} leads with {ours} against {second}'s {theirs}, a gap of {gap}."
