"""The answer, in a few sentences."""

from collections.abc import Iterator

from cnnvit.analysis.findings import Comparison, Findings
from cnnvit.analysis.intervals import ALPHA
from cnnvit.analysis.robustness import adaptation_gains
from cnnvit.plural import counted
from cnnvit.records.timings import noise, setting
from cnnvit.report.blocks import Block, Prose
from cnnvit.report.words import CRITERIA, MEASURES, RUNTIMES, listing, where
from cnnvit.study.datasets import TITLES, is_other_data

HEADLINES = ("clean", "noise", "corruption", "ece", "latency_ms")


def answer(findings: Findings) -> Iterator[Block]:
    evidence = findings.evidence
    study, name = evidence.study, evidence.dataset.name
    if study.note:
        yield Prose(study.note, "note")
    if name not in study.data and is_other_data(study, [evidence.dataset]):
        yield Prose(f"Run on {name}, in place of the study's own {listing(study.data)}.", "note")
    for tier, within in findings.tiers.items():
        yield Prose(" ".join([f"Within {tier}:", *_verdict(within)]), "answer")
    if findings.tiers:
        yield Prose(" ".join(["Across the tiers:", *_across(findings)]))
    else:
        yield Prose(" ".join(_verdict(findings)), "answer")
    epochs = f"{'at most ' * bool(study.recipe.patience)}{counted(study.recipe.epochs, 'epoch')}"
    yield Prose(
        f"On {TITLES.get(name, name)}, after {epochs}, over "
        f"{counted(len(study.seeds), 'seed')} and {evidence.data.counts['test']:,} test images:"
    )
    for measure in HEADLINES:
        if comparison := findings.closest(measure):
            told = [_headline(findings, comparison), *_after_scaling(findings, comparison)]
            yield Prose(" ".join(told), "item")
    if len(evidence.archs) == 1:
        for measure in ("clean", "noise"):
            mean = evidence.scores(evidence.archs[0], condition=measure).mean()
            yield Prose(f"{MEASURES[measure].title}: {100 * mean:.2f}.", "item")
    for gain in adaptation_gains(evidence):
        if gain.overtakes:
            yield Prose(
                "If the noise is known beforehand, the ranking under it changes: with BatchNorm "
                f"statistics from noisy training images, {evidence.label(gain.arch)} reaches "
                f"{gain.adapted:.2%} and passes {evidence.label(gain.overtakes)}.",
                "item",
            )
    if len(study.seeds) == 1:
        yield Prose("With one seed, the intervals leave out how much training varies.", "note")


def _after_scaling(findings: Findings, comparison: Comparison) -> Iterator[str]:
    """Scaling is nearly free, so a lead in calibration that it undoes should not stand alone."""
    if comparison.measure == "ece" and not comparison.is_tie:
        first, second = map(findings.evidence.label, (comparison.leader, comparison.rival))
        scaled = findings.by_seed("ece", variant="temperature").mean()
        if scaled[second] <= scaled[first]:
            yield (
                f"Temperature scaling takes that lead away: {first} then has "
                f"{scaled[first]:.4f} and {second} {scaled[second]:.4f}."
            )


def _settling(comparison: Comparison) -> str:
    if comparison.seeds_needed:
        return f"About {comparison.seeds_needed} seeds for each model would settle it."
    if not comparison.interval.covers_seeds:
        return "One seed cannot show how many would settle it."
    return "More seeds would not settle it on these images."


def _why_tied(comparison: Comparison) -> str:
    """An interval is for one comparison, so it can leave out zero in a tie."""
    corrected = "With so many comparisons, that may be chance. "
    return corrected * (comparison.interval.p_value < ALPHA) + _settling(comparison)


def _scores(findings: Findings, comparison: Comparison) -> str:
    label, runtime = findings.evidence.label, findings.evidence.study.selection.runtime
    return (
        f"Under the study's weights, in {RUNTIMES[runtime]}, {label(comparison.leader)} scores "
        f"{comparison.means[0]:.4f} and {label(comparison.rival)} {comparison.means[1]:.4f}, a "
        f"margin of {MEASURES['score'].gap(comparison.interval)}."
    )


def _across(findings: Findings) -> Iterator[str]:
    """The leader against the best of another tier. Its own tier has had its answer."""
    tier = {arch: entry.tier for arch, entry in findings.evidence.study.models.items()}
    others = [
        c for c in findings.comparisons if c.measure == "score" and tier[c.leader] != tier[c.rival]
    ]
    if not others:
        yield "Fewer than two of them have an eligible model."
        return
    first, tied = others[0], [c for c in others if c.is_tie]
    best = dict.fromkeys(str(tier[arch]) for arch in (first.leader, *(c.rival for c in tied)))
    yield f"It is a tie between {listing(best)}." if tied else f"{listing(best)} scores highest."
    yield _scores(findings, first)
    if tied:
        yield _why_tied(tied[0])
    else:
        parts = findings.choice.components
        ahead = parts.loc[first.leader] - parts.loc[first.rival]
        yield f"The largest part of it comes from {CRITERIA[ahead.idxmax()]}."


def _verdict(findings: Findings) -> Iterator[str]:
    choice, evidence = findings.choice, findings.evidence
    label, rule = evidence.label, evidence.study.selection
    if not choice.ranking:
        yield "No model is eligible."
    elif not (comparison := findings.closest("score")):
        yield f"Choose {label(choice.ranking[0])}, the only eligible model."
    else:
        if len(findings.winners) > 1:
            yield f"It is a tie between {listing(map(label, findings.winners))}."
        else:
            yield f"Choose {label(comparison.leader)}."
        yield _scores(findings, comparison)
        if comparison.is_tie:
            yield _why_tied(comparison)
        elif choice.margin > 0:
            largest = choice.margin_parts.idxmax()
            share = choice.margin_parts[largest] / choice.margin
            if share > 1:
                instead = label(choice.leader_without(largest))
                yield f"It rests on {CRITERIA[largest]}: without that, {instead} would lead."
            else:
                yield f"The largest part of it, {share:.0%}, comes from {CRITERIA[largest]}."
    for arch, reasons in choice.excluded.items():
        yield f"{label(arch)} is excluded: {'; '.join(reasons)}."
    if evidence.timed:
        if rule.weights.latency and noise(evidence.timed):
            yield "The machine was too noisy to rank their latencies."
    elif evidence.timings and (rule.hardware or choice.ranking):
        known = listing(sorted({where(setting(occasion)) for occasion in evidence.timings}))
        asked = f"{RUNTIMES[rule.runtime]}{f' on {rule.hardware!r}' * bool(rule.hardware)}"
        yield f"Latency is left out of the score, as no single timing fits {asked}."
        yield f"The runs were timed {known}."
    elif rule.weights.latency and not evidence.timings:
        yield "Latency is left out of the score, as no one machine has timed every run."


def _headline(findings: Findings, comparison: Comparison) -> str:
    evidence, measure = findings.evidence, MEASURES[comparison.measure]
    first, second = evidence.label(comparison.leader), evidence.label(comparison.rival)
    about = {
        "noise": f"Top-1 under noise of σ = {evidence.study.evaluation.noise_sigma:g}",
        "ece": "Calibration error (ECE, lower is better)",
        "latency_ms": "Latency",
    }.get(comparison.measure, measure.name.capitalize())
    if comparison.measure == "latency_ms":
        about += f" {where(setting(evidence.timed))}"
    ours, theirs = map(measure.value, comparison.means)
    gap = measure.gap(comparison.interval)
    if comparison.is_tie:
        told = f"a tie. {first} has {ours} and {second} {theirs}, a gap of {gap}."
        return f"{about}: {told} {_why_tied(comparison)}"
    return f"{about}: {first} leads with {ours} against {second}'s {theirs}, a gap of {gap}."
