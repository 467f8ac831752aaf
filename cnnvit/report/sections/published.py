"""A study against a publication's figures, against its baselines, and its own appendix."""

from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from itertools import groupby, product
from typing import Any

import numpy as np
import pandas as pd

from cnnvit.analysis.claims import TIMED, Check, checks
from cnnvit.analysis.collect import collect
from cnnvit.analysis.comparisons import MEASURES
from cnnvit.analysis.evidence import Evidence, Record, common_setting, totals
from cnnvit.analysis.findings import Findings
from cnnvit.analysis.intervals import difference
from cnnvit.errors import Refusal, counted
from cnnvit.records.resolved import open_study
from cnnvit.records.timings import setting
from cnnvit.report.blocks import Block, Plot, Prose, Table, paragraphs
from cnnvit.report.figures.curves import against_cost
from cnnvit.report.words import CLEAN, NOISY, RUNTIMES, listing
from cnnvit.study.datasets import TITLES, is_other_data
from cnnvit.study.load import baselines
from cnnvit.study.schema import Study

COSTS = {"tflops": "Training TFLOPs", "seconds": "Training seconds"}
FATES = {1: "survives", 0: "is a tie", -1: "is reversed"}


def _row(check: Check, study: Study, title: str) -> dict[str, Any]:
    """The claim with the digits that it was given, and under `title` what was measured."""
    claim, measure = check.claim, MEASURES[check.claim.measure]
    known = (study.published.labels if study.published else {}) | study.labels
    labels = [known[arch] for arch in claim.models]
    if labels[2:]:
        closest = "highest" if claim.order == "higher" else "lowest"
        labels[1:] = [f"the {closest} of {listing(labels[1:])}"]
    subject = (" ÷ " if claim.measure == "latency_ratio" else " − ").join(labels)
    figures = ", ".join(f"{measure.scale * x:g}" for x in claim.figure).replace("-", "−")
    ours = measure.columns(check.ours, title) if check.ours else {}
    return {
        "Figure": f"{measure.gap_title if labels[1:] else measure.title}: {subject}",
        "Published": figures or claim.order,
        **{key: round(ours.get(key, np.nan), measure.digits) for key in (title, "Low", "High")},
    }


def reproduction(every: list[Findings]) -> Iterator[Block]:
    study = every[0].evidence.study
    own = {
        name: findings
        for findings in every
        if (name := findings.evidence.dataset.name) in study.data
        or not is_other_data(study, [findings.evidence.dataset])
    }
    if not (study.published and own):
        return
    rows: list[tuple[str, Check]] = []
    for data, group in groupby(study.published.claims, lambda claim: claim.data):
        claims = tuple(group)
        for name in [data] if data else own:
            made = checks(own.get(name, every[0]), claims)  # on other data, they are not run
            rows += [(TITLES.get(name, name), check) for check in made]
    titles, found = zip(*sorted(rows, key=lambda row: not row[1].is_run), strict=True)
    counts = Counter(check.verdict for check in found).most_common()
    yield Prose("Do the published findings hold?", "question")
    tally = "; ".join(f"{kind}, {n}" for kind, n in counts)
    yield Prose(f"Of {counted(len(found), 'row')}: {tally}.")
    table = pd.DataFrame([_row(check, study, "Ours") for check in found])
    if len(set(titles)) > 1:
        table.insert(0, "Data", titles)
    if timed := any(check.claim.measure in TIMED for check in found):
        table["Timed on"] = [str(check.timing.hardware) if check.timing else "" for check in found]
    table["Verdict"] = [check.verdict for check in found]
    how = f" Our latencies are in {RUNTIMES[study.selection.runtime]}, on the hardware named."
    caption = (
        f"Published: {study.published.setting}.{how * timed} A figure holds if our 95% "
        "interval (Low to High) reaches it, or the span of its runs. It holds in direction only if "
        "our interval misses it but puts the models in the same order. That is strict, since a "
        "published figure has noise of its own. No row is corrected for the others."
    )
    yield Table("reproduction", caption, table, "g")
    causes: dict[str, dict[str, None]] = {}
    for check in found:
        if check.claim.cause and check.ours and check.verdict != "holds":
            causes.setdefault(check.claim.cause, {})[MEASURES[check.claim.measure].name] = None
    if causes:
        yield Prose("Likely causes, where we differ", "heading")
    for cause, names in causes.items():
        about = listing(names)
        yield Prose(f"{about[0].upper()}{about[1:]}. {cause}", "item")


def appendix(every: list[Findings]) -> Iterator[Block]:
    for number, part in enumerate(every[0].evidence.study.appendix, 1):
        yield Prose(part.question, "question")
        yield from paragraphs(part.text)
        if part.table:
            table = pd.DataFrame(part.table[1:], columns=list(map(str, part.table[0])))
            caption = f"{part.caption or ''} These figures are given in the study file.".strip()
            yield Table(f"appendix-{number}", caption, table, ",")


def _stored(study: Study, evidence: Evidence) -> Findings | None:
    """A baseline's runs count only if they were scored on the same test images."""
    images = evidence.dataset.digest, evidence.data.split_digest
    with suppress(Refusal):
        for other in collect(*open_study(study, evidence.store.folder)):
            if (other.dataset.digest, other.data.split_digest) == images:
                return Findings(other)
    return None


def baseline(findings: Findings) -> Iterator[Block]:
    if studies := baselines(findings.evidence.study):
        yield from against(findings, [(each, _stored(each, findings.evidence)) for each in studies])


def against(findings: Findings, earlier: list[tuple[Study, Findings | None]]) -> Iterator[Block]:
    """The baseline, then its own. Their published claims can be tested without their runs."""
    names = listing(study.name for study, _ in earlier)
    yield Prose(
        f"How does it compare with the stud{'ies' if earlier[1:] else 'y'} {names}?", "question"
    )
    for study in (study for study, found in earlier if not found):
        yield Prose(
            f"The study {study.name} has no complete results on these test images, so its curves "
            "are missing. Running it on the same data and split adds them.",
            "note",
        )
    yield from compute(findings, [found for _, found in earlier if found])
    for study, found in [pair for pair in earlier if pair[0].published][:1]:
        same_data = found or study.data == findings.evidence.study.data
        if same_data and not is_other_data(study, [findings.evidence.dataset]):
            yield from survival(findings, study, found)


def _curve(runs: list[Record]) -> pd.DataFrame:
    """Means over seeds, for as long as all of them trained."""
    each = [run.spent.assign(top1=100 * run.history["val_top1"]) for run in runs]
    return pd.concat(each).groupby(level=0).mean().head(min(map(len, each)))


def compute(findings: Findings, earlier: list[Findings]) -> Iterator[Block]:
    evidence, curves, rows = findings.evidence, {}, []
    studies = [each.evidence for each in (findings, *earlier)]
    how = common_setting(run for each in studies for run in each.all_records)
    costs = {key: title for key, title in COSTS.items() if how or key != "seconds"}
    for other, arch in product(earlier, evidence.archs):
        if arch in other.evidence.records:
            gain = difference(findings.sample("clean", arch), other.sample("clean", arch))
            own, theirs = (totals(each.evidence.records[arch]).mean() for each in (findings, other))
            time = f" and {own['seconds'] / theirs['seconds']:.0%} of the time" * bool(how)
            over = f" over {other.evidence.study.name}" * (len(earlier) > 1)
            yield Prose(
                f"{evidence.label(arch)} gains {MEASURES['clean'].gap(gain)} in clean top-1{over}, "
                f"with {own['tflops'] / theirs['tflops']:.0%} of the FLOPs{time} a run.",
                "item",
            )
    for each in studies:
        for arch, runs in each.records.items():
            label = (evidence if arch in evidence.records else each).label(arch)
            top1 = [100 * each.scores(arch, condition=c).mean() for c in ("clean", "noise")]
            curves[each.study.name, label] = _curve(runs).assign(test=top1[0]).rename(columns=costs)
            search = totals(each.trials[arch])["tflops"].sum() if each.trials else np.nan
            rows.append([each.study.name, label, *top1, *totals(runs)[list(costs)].mean(), search])
    timed = f"Seconds are of training steps, the optimiser's work included ({how})."
    untimed = "Time is left out, as the runs were not trained on the same hardware in the same way."
    caption = (
        "Lines are validation top-1 after each epoch, and markers the kept weights on test images; "
        f"means over seeds. FLOPs count the model alone. {timed if how else untimed}"
    )
    yield Plot("compute", caption, lambda: against_cost(curves, list(costs.values())))
    header = ["Study", "Model", CLEAN, NOISY, *costs.values(), "Search TFLOPs"]
    caption = "Means for one run. Search TFLOPs leave out whatever was tried before the study."
    yield Table("compute", caption, pd.DataFrame(rows, columns=header))


def survival(findings: Findings, study: Study, baseline: Findings | None) -> Iterator[Block]:
    own = findings.evidence.study
    if own.selection.runtime != study.selection.runtime:  # which the claims are about
        findings = findings.what_if(
            own.selection.model_copy(update={"runtime": study.selection.runtime})
        )
    timed = findings.evidence.timed
    claims = tuple(c for c in study.published.claims if c.models[1:]) if study.published else ()
    machine = setting(timed).hardware if timed else None
    before, now = (
        {c.claim: c for c in made if c.ours and (not c.timing or c.timing.hardware == machine)}
        for made in (checks(baseline, claims) if baseline else [], checks(findings, claims))
    )
    if not now:
        return
    yield Prose("Which published findings survive?", "heading")
    names = {claim: MEASURES[claim.measure].name for claim in now}
    for direction, fate in FATES.items():
        if found := [names[claim] for claim in now if now[claim].direction == direction]:
            yield Prose(f"The published order {fate} in {listing(found)}.", "item")
    if found := [names[claim] for claim in now if now[claim].verdict == "holds in direction only"]:
        told = f"In {listing(found)}, the published size lies outside this study's interval."
        yield Prose(told, "item")
    table = pd.DataFrame([_row(check, study, "In this study") for check in now.values()])
    if before:
        theirs = [_row(before.get(claim, Check(claim, None)), study, "")[""] for claim in now]
        table.insert(2, f"In {study.name}", theirs)
    table["The order"] = [FATES[check.direction] for check in now.values()]
    caption = (
        "Low and High bound this study's 95% intervals, each on its own. The order survives if the "
        f"interval puts the two models as published. {own.name} scores on {own.selection.split} "
        f"images, and {study.name} on {study.selection.split} images."
    )
    if findings.is_scaled:
        caption += " As published, ECE and the score are without temperature scaling here."
    if machine:
        runtime = RUNTIMES[study.selection.runtime]
        caption = f"Every latency and score of ours here is in {runtime} on {machine}. {caption}"
    if before and now.keys() - before.keys():
        caption += f" A dash means that {study.name} was not timed there."
    yield Table("survival", caption, table, "g")
