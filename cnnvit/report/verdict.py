"""The verdict in words: the same in the terminal, the report, the explorer and an export."""

from collections.abc import Iterator

from cnnvit.analysis.comparisons import MEASURES, Comparison
from cnnvit.analysis.findings import MATCHED, Findings
from cnnvit.analysis.intervals import ALPHA, difference, mean_interval
from cnnvit.errors import counted
from cnnvit.records.timings import noise, setting
from cnnvit.report.blocks import Prose
from cnnvit.report.words import CRITERIA, RUNTIMES, listing, percent_interval, where
from cnnvit.study.schema import Study
from cnnvit.study.values import LIBRARIES

BALANCED = MEASURES["balanced"]
COSTS = {
    "latency_ms": "measured latency ({:.3g} ms)",
    "macs": "multiply-accumulates ({:,.0f} an image)",
    "params": "parameters ({:,.0f})",
}


def recommendation(findings: Findings) -> tuple[str | None, list[str]]:
    """The chosen arch, or None, and the paragraphs that say so, with their cautions."""
    return findings.verdict.arch, [block.text for block in (*stated(findings), *cautions(findings))]


def stated(findings: Findings) -> Iterator[Prose]:
    """The study's verdict, and then each tier's."""
    overall = ["Across the tiers:"] * bool(findings.tiers)
    yield Prose(" ".join([*overall, *_sentences(findings)]), "answer")
    for tier, within in findings.tiers.items():
        yield Prose(" ".join([f"Within {tier}:", *_sentences(within)]), "item")


def cautions(findings: Findings) -> Iterator[Prose]:
    evidence = findings.evidence
    if leaks := evidence.dataset.leaks:
        yield Prose(
            f"The scores are flattered: {counted(len(leaks), 'picture')} can be found in more than "
            f"one of the data's own splits, as {listing(leaks[0][:2])}. The report lists every "
            "pair. Keep each picture's copies in one split, and run the study again.",
            "note",
        )
    for doubt in evidence.dataset.doubts:
        yield Prose(doubt, "note")
    if evidence.dataset.resplit:
        yield Prose(
            "The scores may be flattered: these runs were made before copies of a picture were all "
            "kept on one side of the split. `cnnvit run` with --retrain trains them anew.",
            "note",
        )
    if any(
        (run.job.spec.weights or run.job.spec.model.startswith(LIBRARIES))
        and not attempt.code.split
        for run in evidence.all_records
        for attempt in run.attempts
    ):
        yield Prose(
            "Some models may be ranked too low: they were trained before cnnvit 0.4.0, which mends "
            "oversized heads and lagging BatchNorm statistics. `cnnvit run` names them.",
            "note",
        )
    drawn = any(run.job.spec.head != "frozen" for run in evidence.all_records)
    if len(evidence.study.seeds) == 1 and drawn:
        yield Prose("With one seed, the intervals leave out how much training varies.", "note")


def in_short(findings: Findings) -> str:
    """For a table's cell."""
    verdict, label = findings.verdict, findings.evidence.label
    if verdict.arch is None:
        return "none"
    if verdict.tied:
        others = listing(label(arch) for arch in verdict.tied if arch != verdict.arch)
        return f"{label(verdict.arch)}, in a tie with {others}"
    return label(verdict.arch) + ", by an unproven lead" * bool(verdict.unproven)


def why_tied(comparison: Comparison, advise: bool = True) -> str:
    """An interval is for one comparison, so it can leave out zero in a tie."""
    told = "With so many comparisons, that may be chance. " * (comparison.interval.p_value < ALPHA)
    if not advise:
        return told
    if comparison.seeds_needed:
        return f"{told}About {comparison.seeds_needed} seeds for each model would settle it."
    if not comparison.interval.covers_seeds:
        return f"{told}One seed cannot show how many would settle it."
    return f"{told}More seeds would not settle it on these images."


def _sentences(findings: Findings) -> Iterator[str]:
    verdict, evidence = findings.verdict, findings.evidence
    label = evidence.label
    if verdict.arch is None:
        guessing = len(findings.guessing) == len(evidence.archs)
        why = "is shown to do better than guessing" if guessing else "is eligible"
        yield f"No model {why}, so none is recommended."
    elif evidence.screening and verdict.measure == "balanced":
        yield from _screened(findings, verdict.arch)
        return
    elif verdict.certainty == "tie":
        yield f"It is a tie between {listing(map(label, verdict.tied))}."
        yield f"Take {label(verdict.arch)}, {_tie_break(findings)}."
    else:
        how = {"alone": ", the only eligible model", "unproven": ", though its lead is not proven"}
        among = verdict.certainty == "alone" and len(verdict.excluded) + 1 < len(evidence.archs)
        after = ", as no other tier has an eligible model" if among else how.get(verdict.certainty)
        yield f"Choose {label(verdict.arch)}{after or ''}."
    if verdict.certainty == "clear":
        luck = "luck" if len(evidence.study.seeds) > 1 else "the luck of the images"
        yield f"Its lead is too large to be {luck}."
    if verdict.comparisons:
        yield from _scores(findings) if verdict.measure == "score" else _accuracies(findings)
    if not findings.tiers:  # or each tier says its own
        for arch, reasons in verdict.excluded.items():
            yield f"{label(arch)} is excluded: {'; '.join(reasons)}."
    if len(evidence.archs) > 1 and evidence.study.budget and not findings.is_matched:
        yield f"Sizes that differ by over {MATCHED - 1:.0%} do not count as a matched budget."
    yield from _timing(findings)


def contender(study: Study, arch: str) -> str:
    """The label of a funnel's model, frozen or fine-tuned."""
    return study.finals([arch]).labels[arch]


def _screened(findings: Findings, chosen: str) -> Iterator[str]:
    evidence, samples, verdict = findings.evidence, findings.contenders, findings.verdict
    study, screening = evidence.study, evidence.screening
    assert screening
    tried = sum(bool(own.images) for own in screening.models.values())
    yield f"Choose {evidence.label(chosen)}."
    own = mean_interval(samples[chosen], 0, 1)
    among = f"Of the {tried} models" if tried > 1 else "As the only model"
    yield (
        f"{among} tried on {evidence.dataset.name}, it has {'the best' if tried > 1 else 'this'} "
        f"balanced accuracy without the test images: {min(1, own.estimate):.1%} "
        f"{percent_interval(own.low, own.high)}."
    )
    if rivals := [arch for arch in samples if arch != chosen and arch not in verdict.excluded]:
        second = max(rivals, key=lambda arch: samples[arch].mean)
        lead = difference(samples[chosen], samples[second])
        sure = "which is too large to be luck" if lead.low > 0 else "which may be luck"
        yield f"It leads {contender(study, second)} by {BALANCED.gap(lead)}, {sure}."
    if (cheap := str(findings.cheapest.arch)) != chosen:
        costs = [findings.figures.loc[arch] for arch in (cheap, chosen)]
        by = findings.cheapest.cheapest_in[0]
        unit = {"latency_ms": "{:.3g} ms", "macs": "{:,.0f} MACs", "params": "{:,.0f} parameters"}[
            by
        ]
        yield (
            f"The cheapest that ties with it is {evidence.label(cheap)}: "
            f"{samples[cheap].mean:.1%}, with {unit.format(costs[0][by])} against "
            f"{unit.format(costs[1][by])}. To take that, add --arch {cheap} to `cnnvit export`."
        )
    elif tried > 1:
        yield "No model that ties with it is much cheaper."
    untried = [a for a, own in screening.models.items() if not own.images]
    if out := [arch for arch in untried if arch not in screening.unfetched]:
        first = f"{study.unscreened.labels[out[0]]} ({screening.models[out[0]].dropped})"
        yield f"The limits ruled out {f'{len(out)} models, such as ' * bool(out[1:])}{first}."
    for arch, reasons in verdict.excluded.items():
        yield f"{evidence.label(arch)} is excluded: {'; '.join(reasons)}."
    if screening.unfetched:
        names = listing(study.unscreened.labels[arch] for arch in screening.unfetched)
        yield f"Not tried, as the weights could not be loaded: {names}."
    if study.screen and study.screen.quick:
        yield "This was a quick run: without --quick, the best is also fine-tuned."


def _tie_break(findings: Findings) -> str:
    verdict = findings.verdict
    own = next((t.verdict for t in findings.tiers.values() if t.verdict.arch == verdict.arch), None)
    if verdict.measure == "score":
        return "which scores highest"
    if verdict.cheapest_in:
        costs = (COSTS[c].format(findings.figures.at[verdict.arch, c]) for c in verdict.cheapest_in)
        return f"the cheapest by {' and then by '.join(costs)}"
    if own and own.measure == "score" and own.tied == verdict.tied:
        return "which scores highest in their tier"
    return "as it is at least as accurate and they cost about the same"


def _scores(findings: Findings) -> Iterator[str]:
    choice, first = findings.choice, findings.verdict.comparisons[0]
    label, runtime = findings.evidence.label, findings.evidence.study.selection.runtime
    weighed = listing([CRITERIA[criterion] for criterion in choice.weights] or ["nothing"])
    yield (
        f"Weighing {weighed}{f' in {RUNTIMES[runtime]}' * (runtime != 'eager')}, "
        f"{label(first.leader)} scores {first.means[0]:.4f} and {label(first.rival)} "
        f"{first.means[1]:.4f}, a margin of {MEASURES['score'].gap(first.interval)}."
    )
    if tied := [c for c in findings.verdict.comparisons if c.is_tie]:
        yield why_tied(tied[0])
    elif choice.margin > 0:
        largest = choice.margin_parts.idxmax()
        share = choice.margin_parts[largest] / choice.margin
        if share > 1:
            instead = label(choice.leader_without(largest))
            yield f"It rests on {CRITERIA[largest]}: without that, {instead} would lead."
        else:
            yield f"The largest part of it, {share:.0%}, comes from {CRITERIA[largest]}."


def _accuracies(findings: Findings) -> Iterator[str]:
    verdict, label = findings.verdict, findings.evidence.label
    rule = findings.evidence.study.selection
    shown = next((c for c in verdict.comparisons if c.rival == verdict.arch), None)
    shown = shown or verdict.comparisons[0]
    ours, theirs = map(BALANCED.value, shown.means)
    yield (
        f"In balanced accuracy on {rule.split} images, {label(shown.leader)} has {ours} and "
        f"{label(shown.rival)} {theirs}, a gap of {BALANCED.gap(shown.interval)}."
    )
    if shown.rival == verdict.arch:
        most = 100 * min(shown.interval.high, 1 - findings.chance)
        yield f"So taking {label(shown.rival)} may cost up to {most:.1f} points."
    if shown.is_tie:
        yield why_tied(shown)
    if behind := [f"{label(c.rival)} ({BALANCED.value(c.means[1])})" for c in verdict.unproven]:
        yield f"Not proven worse, but too far behind to take: {listing(behind)}."


def _timing(findings: Findings) -> Iterator[str]:
    evidence, verdict = findings.evidence, findings.verdict
    rule, scored = evidence.study.selection, verdict.measure == "score"
    counts = bool(verdict.arch and rule.weights.latency if scored else verdict.tied)
    left_out = f"Latency is left out of the {'score' if scored else 'choice'}"
    if evidence.timed:
        if counts and noise(evidence.timed):
            yield "The machine was too noisy to rank their latencies."
    elif evidence.timings and (rule.hardware or counts):
        known = listing(sorted({where(setting(occasion)) for occasion in evidence.timings}))
        asked = f"{RUNTIMES[rule.runtime]}{f' on {rule.hardware!r}' * bool(rule.hardware)}"
        yield f"{left_out}, as no single timing fits {asked}."
        yield f"The runs were timed {known}."
    elif counts:
        yield f"{left_out}, as no one machine has timed every run."
