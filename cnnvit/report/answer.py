"""The choice in words: the same in the terminal, the page, the explorer and an export's card."""

from collections.abc import Iterator
from shlex import quote

import numpy as np

from cnnvit import metrics
from cnnvit.analysis.choice import Choice, by_guessing, choose, is_noisy
from cnnvit.analysis.comparisons import MEASURES, Difference
from cnnvit.analysis.inspection import Inspection, inspection
from cnnvit.analysis.intervals import ALPHA
from cnnvit.analysis.runs import MATCHED, StudyRuns
from cnnvit.analysis.tables import RUNTIMES
from cnnvit.analysis.thresholds import defects_needed
from cnnvit.errors import counted
from cnnvit.records.formats import TimingRecord
from cnnvit.records.timings import setting
from cnnvit.report.commands import export_command
from cnnvit.report.display import Paragraph, listing
from cnnvit.report.expectation import cautions, is_ready, not_ready, shipped_correct, what_to_expect
from cnnvit.study.datasets import is_other_data
from cnnvit.study.schema import SMALL_MIB

CRITERIA = {
    "clean": "clean accuracy",
    "noise": "noisy accuracy",
    "corruption": "corruption accuracy",
    "calibration": "calibration",
    "latency": "latency",
    "params": "size",
}
COSTS = {
    "latency_ms": "measured latency ({:.3g} ms)",
    "macs": "multiply-accumulates ({:,.0f} an image)",
    "params": "parameters ({:,.0f})",
}


def recommendation(runs: StudyRuns, exported: str | None = None) -> tuple[str | None, list[str]]:
    """The chosen arch, or None, and the paragraphs that say so, with their cautions."""
    choice = choose(runs)
    return choice.arch, [paragraph.text for paragraph in answer(choice, exported)]


def answer(choice: Choice, exported: str | None = None) -> Iterator[Paragraph]:
    """Beside an `exported` model, the figures after the verdict are that model's."""
    runs, study = choice.runs, choice.runs.study
    arch = exported or choice.arch
    if arch != choice.arch:
        told = f"This file is {runs.label(arch)}, which is not the study's choice."
        yield Paragraph(told, "note")
    if runs.dataset.name not in study.data and is_other_data(study, [runs.dataset]):
        own = listing(study.data)
        yield Paragraph(f"Run on {runs.dataset.name}, in place of the study's own {own}.", "note")

    sentences = [*_verdict(choice), *_timing(choice), *_candidates(runs)]
    if choice.tiers:
        sentences.insert(0, "Across the size tiers:")
    if choice.arch and not is_ready(runs, choice.arch):
        yield Paragraph(" ".join(not_ready(runs, choice.arch)), "answer")
        yield Paragraph(" ".join(["If you need one all the same:", *sentences]))
    else:
        yield Paragraph(" ".join(sentences), "answer")
    if arch:
        parts = [[*what_to_expect(choice, arch), *how_it_is_made(runs, arch)]]
        if not exported:  # a file states the rates of its own threshold
            parts.append(list(passing(runs, arch)))
        if arch == choice.arch:
            parts.append(list(small_alternative(choice)))
        yield from (Paragraph(" ".join(part)) for part in parts if part)
    for name, tier in choice.tiers.items():
        yield Paragraph(" ".join([f"Within {name}:", *_verdict(tier)]), "item")
    of_tiers = [told for tier in choice.tiers.values() for told in _timing(tier)]
    unsaid = [told for told in dict.fromkeys(of_tiers) if told not in sentences]
    if unsaid:
        yield Paragraph(" ".join(unsaid))
    for caution in cautions(runs):
        yield Paragraph(caution, "note")


def how_it_is_made(runs: StudyRuns, arch: str) -> Iterator[str]:
    entry = runs.study.models[arch]
    if entry.teacher:
        teacher = entry.teacher.label or entry.teacher.model
        yield f"It was taught by {teacher}, which it does not need once it is trained."
    if entry.int8:
        yield "It ships as an int8 file, since only that meets the limits."
    elif runs.study.runtime_of(arch) == "int8":
        yield "It ships as an int8 file."


def passing(runs: StudyRuns, arch: str) -> Iterator[str]:
    """Nothing, unless the study has a normal class."""
    found = inspection(runs, arch)
    if found:
        yield from describe_inspection(found)


def describe_inspection(found: Inspection) -> Iterator[str]:
    normal, limit = f'"{found.normal}"', f"{100 * found.max_miss:g}%"
    defects = counted(found.held_out_defects, "held-out image")
    if found.promised_miss <= found.max_miss:
        yield (
            f"{found.model} lets under {limit} of the images that are not {normal} pass as "
            f"{normal}, with 95% confidence, judging by {defects} of that kind."
        )
    else:
        yield (
            f"There are too few images to promise that {found.model} lets under {limit} of those "
            f"that are not {normal} pass as {normal}. That takes "
            f"{defects_needed(found.max_miss):,} unrelated held-out ones. It misses none of the "
            f"{defects} that it has, which promises only a rate under {found.promised_miss:.1%}."
        )
    if found.passed.images:
        yield f"Of {found.passed.images:,} {normal} test images, it passes {found.passed}."
    if found.missed.images:
        yield f"Of the {found.missed.images:,} other test images, it misses {found.missed}."


def small_alternative(choice: Choice) -> Iterator[str]:
    """Nothing, unless a screen has kept a small model beside a larger choice."""
    runs, small, chosen = choice.runs, choice.small, choice.arch
    if not (small and chosen):
        return
    sizes = choice.criteria["file_mib"]
    yield (
        f"The best model under {SMALL_MIB} MiB is {runs.label(small)}, at {sizes[small]:.1f} MiB "
        f"against {sizes[chosen]:.1f}."
    )
    ours, theirs = (shipped_correct(runs, arch) for arch in (small, chosen))
    yield f"It gets {ours.mean():.1%} of the test images right, against {theirs.mean():.1%}."
    own, other = inspection(runs, small), inspection(runs, chosen)
    if own and other and own.passed.images:
        yield (
            f'It passes {own.passed.share:.1%} of the "{own.normal}" ones, against '
            f"{other.passed.share:.1%}."
        )
    if runs.study.models[small].head == "frozen":
        without = " and without --quick" if runs.study.is_quick else ""
        yield f"With --max-file-mib {SMALL_MIB}{without}, the best model would teach a small one."
    yield f"To take it: {export_command(runs, small)}"


def in_short(choice: Choice) -> str:
    """For a table's cell."""
    outcome, label = choice.outcome, choice.runs.label
    if outcome.arch is None:
        return "none"
    if outcome.tied:
        others = listing(label(arch) for arch in outcome.tied if arch != outcome.arch)
        return f"{label(outcome.arch)}, in a tie with {others}"
    if outcome.unproven:
        return f"{label(outcome.arch)}, by an unproven lead"
    return label(outcome.arch)


def where(timing: TimingRecord) -> str:
    kind = "GPU" if timing.hardware.accelerator else "CPU"
    return f"in {RUNTIMES[timing.runtime]} on a {kind} ({timing.hardware})"


def _verdict(choice: Choice) -> Iterator[str]:
    runs, outcome, label = choice.runs, choice.outcome, choice.runs.label
    if outcome.arch is None and not choice.criteria["above_chance"].any():
        yield from _guessing(runs)
        return
    if outcome.arch is None:
        yield "No model is eligible, so none is recommended."
    elif outcome.tied and (runs.is_weighted or runs.study.selection.ties == "cheapest"):
        yield f"It is a tie between {listing(map(label, outcome.tied))}."
        yield f"Take {label(outcome.arch)}, {_tie_break(choice)}."
    elif outcome.tied or outcome.unproven:
        yield f"Choose {label(outcome.arch)}, though its lead is not proven."
    elif outcome.leads:
        yield f"Choose {label(outcome.arch)}."
        luck = "luck" if len(runs.study.seeds) > 1 else "the luck of the images"
        yield f"Its lead is too large to be {luck}."
    elif len(choice.excluded) + 1 < len(runs.archs):
        yield f"Choose {label(outcome.arch)}, as no other tier has an eligible model."
    elif runs.study.candidates and not choice.excluded:
        yield f"Choose {label(outcome.arch)}."
    else:
        yield f"Choose {label(outcome.arch)}, the only eligible model."

    if outcome.leads:
        yield from _scores(choice) if runs.is_weighted else _accuracies(choice)
    if not choice.tiers:  # or each tier says its own
        for arch, reasons in choice.excluded.items():
            yield f"{label(arch)} is excluded: {'; '.join(reasons)}."
    if len(runs.archs) > 1 and runs.study.budget and not runs.is_matched:
        yield f"Sizes that differ by over {MATCHED - 1:.0%} do not count as a matched budget."


def _guessing(runs: StudyRuns) -> Iterator[str]:
    yield "No model is shown to do better than guessing, so none is recommended."
    kept, units = runs.unrelated(), runs.units()
    if not kept.all():
        yield (
            f"A related photo is in training for {np.count_nonzero(~kept):,} of the test images, "
            "so those do not count."
        )
    if not kept.any():
        return
    labels = runs.labels["test", "clean"][kept]
    best = max(metrics.balanced_top1(labels, runs.scores(arch)[:, kept]) for arch in runs.archs)
    images = counted(len(labels), "test image" if kept.all() else "other test image")
    if units is not None:
        images += f" in {counted(len(set(units[kept])), 'group')} of related photos"
    yield (
        f"On {images}, the best balanced accuracy (the mean over classes) is {best:.1%}, where "
        f"guessing gets {metrics.guessing(labels):.1%}."
    )
    if best > metrics.guessing(labels):
        yield "On this many, that lead may be luck."


def _tie_break(choice: Choice) -> str:
    outcome = choice.outcome
    if choice.runs.is_weighted:
        return "which scores highest"
    if outcome.cheapest_by:
        return f"the cheapest by {_costs(choice)}"
    for tier in choice.tiers.values():
        if tier.runs.is_weighted and tier.outcome.tied == outcome.tied:
            return "which scores highest in their tier"
    return "as it is at least as accurate and they cost about the same"


def _costs(choice: Choice) -> str:
    own = choice.criteria.loc[choice.outcome.cheapest]
    return " and then by ".join(COSTS[c].format(own[c]) for c in choice.outcome.cheapest_by)


def _why_tied(lead: Difference) -> Iterator[str]:
    """An interval is for one comparison, so it can leave out zero in a tie."""
    if lead.is_noisy:
        return
    if lead.interval.p_value < ALPHA:
        yield "With so many comparisons, that may be chance."
    if lead.seeds_needed:
        yield f"About {lead.seeds_needed} seeds for each model would settle it."
    elif lead.interval.covers_seeds:
        yield "More seeds would not settle it on these images."


def _scores(choice: Choice) -> Iterator[str]:
    first, label = choice.outcome.leads[0], choice.runs.label
    runtime = choice.runs.study.selection.runtime
    weighed = listing([CRITERIA[criterion] for criterion in choice.weights] or ["nothing"])
    if runtime != "eager":
        weighed += f" in {RUNTIMES[runtime]}"
    yield (
        f"Weighing {weighed}, {label(first.leader)} scores {first.means[0]:.4f} and "
        f"{label(first.rival)} {first.means[1]:.4f}, a margin of "
        f"{MEASURES['score'].gap(first.interval)}."
    )
    tied = [lead for lead in choice.outcome.leads if lead.is_tie]
    if tied:
        yield from _why_tied(tied[0])
        return
    gaps = choice.parts.loc[first.leader] - choice.parts.loc[first.rival]
    largest, share = gaps.idxmax(), gaps.max() / gaps.sum()
    if share > 1:
        instead = label(choice.parts.drop(columns=largest).sum(axis=1).idxmax())
        yield f"It rests on {CRITERIA[largest]}: without that, {instead} would lead."
    else:
        yield f"The largest part of it, {share:.0%}, comes from {CRITERIA[largest]}."


def _accuracies(choice: Choice) -> Iterator[str]:
    outcome, runs, label = choice.outcome, choice.runs, choice.runs.label
    rule = runs.study.selection
    shown = next((lead for lead in outcome.leads if lead.rival == outcome.arch), outcome.leads[0])
    measure = MEASURES[shown.measure]
    ours, theirs = map(measure.value, shown.means)
    name = "balanced accuracy (the mean over classes)"
    if rule.normal is not None:
        name = f'the share of "{rule.normal}" passed at {100 * rule.max_miss:g}% of misses'
    yield (
        f"In {name} on {rule.split} images, {label(shown.leader)} has {ours} and "
        f"{label(shown.rival)} {theirs}, a gap of {measure.gap(shown.interval)}."
    )
    if shown.rival == outcome.arch:
        most = min(shown.interval.high, 1 - by_guessing(runs))
        yield f"So taking {label(shown.rival)} may cost up to {100 * most:.1f} points."
    if shown.is_tie and runs.study.selection.ties == "cheapest":
        yield from _why_tied(shown)
    if outcome.cheapest != outcome.arch:
        yield (
            f"Of the models that tie with it, {label(outcome.cheapest)} is the cheapest by "
            f"{_costs(choice)}. To take that, add --arch {quote(str(outcome.cheapest))} to "
            "`cnnvit export`."
        )
    behind = [f"{label(each.rival)} ({measure.value(each.means[1])})" for each in outcome.unproven]
    if behind:
        yield f"Not proven worse, but too far behind to take: {listing(behind)}."


def _timing(choice: Choice) -> Iterator[str]:
    runs, rule = choice.runs, choice.runs.study.selection
    if runs.is_weighted:
        matters = bool(choice.arch and rule.weights.latency)
    else:
        matters = bool(choice.outcome.tied and rule.ties == "cheapest")
    left_out = f"Latency is left out of the {'score' if runs.is_weighted else 'choice'}"
    decides = runs.is_weighted or "latency_ms" in choice.outcome.cheapest_by
    if runs.timed and matters and is_noisy(runs):
        yield "The machine was too noisy to rank their latencies."
    elif runs.timed and matters and decides:
        yield f"Latency was measured {where(setting(runs.timed))}."
    elif not runs.timed and runs.timings and (rule.hardware or matters):
        asked = RUNTIMES[rule.runtime] + (f" on {rule.hardware!r}" if rule.hardware else "")
        yield f"{left_out}, as no single timing fits {asked}."
        known = listing(sorted({where(setting(occasion)) for occasion in runs.timings}))
        yield f"The runs were timed {known}."
    elif not runs.timed and matters:
        yield f"{left_out}, as no one machine has timed every run."


def _candidates(runs: StudyRuns) -> Iterator[str]:
    candidates = runs.study.candidates
    tried = [each for each in candidates if each.images]
    if len(tried) > 1:
        yield f"In all, {len(tried)} models were tried."
    over = [each for each in candidates if each.fate == "over a limit"]
    if over:
        many = f"{len(over)} models, such as " if len(over) > 1 else ""
        yield f"The limits ruled out {many}{over[0].label} ({over[0].reason})."
    missing = [each.label for each in candidates if each.fate == "not loaded"]
    if missing:
        yield f"Not tried, as the weights could not be loaded: {listing(missing)}."
    if runs.study.is_quick:
        yield "This was a quick run. Without --quick, the best model is also fine-tuned."
