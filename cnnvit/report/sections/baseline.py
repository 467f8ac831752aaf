"""A study against its baseline: accuracy for the compute spent, and which findings survive."""

from collections.abc import Iterator

import pandas as pd

from cnnvit.analysis.claims import checks
from cnnvit.analysis.effort import common_setting, spent, totals
from cnnvit.analysis.evidence import Record
from cnnvit.analysis.findings import Findings
from cnnvit.analysis.intervals import difference
from cnnvit.records.timings import setting
from cnnvit.report.blocks import Block, Plot, Prose, Table
from cnnvit.report.figures.scaling import against_cost
from cnnvit.report.sections.reproduction import ours, published, subject
from cnnvit.report.words import MEASURES, listing
from cnnvit.study.datasets import is_other_data
from cnnvit.study.schema import Study

COSTS = {"tflops": "Training TFLOPs", "seconds": "Training seconds"}
FATES = {1: "survives", 0: "is a tie", -1: "is reversed"}


def against(findings: Findings, study: Study, baseline: Findings | None) -> Iterator[Block]:
    """`study` is the baseline. Its published claims can be tested without its runs."""
    yield Prose(f"How does it compare with the study {study.name}?", "question")
    if not baseline:
        yield Prose(
            f"The study {study.name} has no complete results on these test images, so its curves "
            "are missing. Running it on the same data and split adds them.",
            "note",
        )
    yield from compute(findings, baseline)
    same_data = baseline or study.data == findings.evidence.study.data
    if same_data and not is_other_data(study, [findings.evidence.dataset]):
        yield from survival(findings, study, baseline)


def _curve(runs: list[Record]) -> pd.DataFrame:
    """Means over seeds, for as long as all of them trained."""
    each = [spent(run).assign(top1=100 * run.history["val_top1"]) for run in runs]
    return pd.concat(each).groupby(level=0).mean().head(min(map(len, each)))


def _gains(findings: Findings, baseline: Findings, timed: bool) -> Iterator[Block]:
    evidence, other, clean = findings.evidence, baseline.evidence, MEASURES["clean"]
    for arch in (arch for arch in evidence.archs if arch in other.records):
        gain = difference(findings.sample("clean", arch), baseline.sample("clean", arch))
        own, theirs = (totals(each.records[arch]) for each in (evidence, other))
        share = own.mean() / theirs.mean()
        time = f" and {share['seconds']:.0%} of the time" * timed
        yield Prose(
            f"{evidence.label(arch)} gains {clean.gap(gain)} in {clean.name}, with "
            f"{share['tflops']:.0%} of the FLOPs{time} a run.",
            "item",
        )


def compute(findings: Findings, baseline: Findings | None) -> Iterator[Block]:
    evidence = findings.evidence
    studies = [evidence, baseline.evidence] if baseline else [evidence]
    every = (run for each in studies for run in each.all_records)
    how = common_setting(every)
    costs = {key: title for key, title in COSTS.items() if how or key != "seconds"}
    if baseline:
        yield from _gains(findings, baseline, bool(how))
    curves, rows = {}, []
    for each in studies:
        for arch, runs in each.records.items():
            label = (evidence if arch in evidence.records else each).label(arch)
            top1 = [100 * each.scores(arch, condition=c).mean() for c in ("clean", "noise")]
            curve, paid = _curve(runs), totals(runs)[list(costs)].mean()
            curves[each.study.name, label] = curve.assign(test=top1[0]).rename(columns=costs)
            search = totals(each.trials[arch])["tflops"].sum() if each.trials else None
            rows.append([each.study.name, label, *top1, *paid, search])
    timed = f"Seconds are of training steps, the optimiser's work included ({how})."
    untimed = "Time is left out, as the runs were not trained on the same hardware in the same way."
    caption = (
        "Lines are validation top-1 after each epoch, and markers the kept weights on test images; "
        f"means over seeds. FLOPs count the model alone. {timed if how else untimed}"
    )
    yield Plot("compute", caption, against_cost(curves, list(costs.values())))
    figures = dict.fromkeys([MEASURES["clean"].title, MEASURES["noise"].title], ".2f")
    figures |= dict.fromkeys([*costs.values(), "Search TFLOPs"], ",.1f")
    table = pd.DataFrame(rows, columns=["Study", "Model", *figures])
    yield Table("compute", "Means for one run; a search is paid once a model.", table, figures)


def survival(findings: Findings, study: Study, baseline: Findings | None) -> Iterator[Block]:
    name = findings.evidence.study.name
    claims = tuple(c for c in study.published.claims if c.models[1:]) if study.published else ()
    timed = findings.evidence.timed
    machine = setting(timed).hardware if timed else None
    before, now = (
        {c.claim: c for c in made if not c.timing or c.timing.hardware == machine}
        for made in (checks(baseline, claims) if baseline else [], checks(findings, claims))
    )
    fates = {claim: FATES[check.direction] for claim, check in now.items() if check.ours}
    if not fates:
        return
    yield Prose("Which published findings survive?", "heading")
    for fate in FATES.values():
        if names := [MEASURES[claim.measure].name for claim in fates if fates[claim] == fate]:
            yield Prose(f"The published order {fate} in {listing(names)}.", "item")
    if resized := [
        MEASURES[claim.measure].name
        for claim, check in now.items()
        if check.verdict == "holds in direction only"
    ]:
        told = f"In {listing(resized)}, the published size lies outside this study's interval."
        yield Prose(told, "item")
    rows = [
        (subject(c, study), published(c), ours(before[c]) if c in before else None, ours(now[c]), f)
        for c, f in fates.items()
    ]
    header = ["Figure", "Published", f"In {study.name}", "In this study", "The order"]
    caption = (
        "With 95% intervals, each on its own. The order survives if this study's interval puts "
        f"the two models as published. {name} scores on {findings.evidence.study.selection.split} "
        f"images, and {study.name} on {study.selection.split} images."
        + " As published, ECE and the score are without temperature scaling here."
        * findings.is_scaled
        + f" Latency was timed on {machine}." * bool(machine)
        + f" A dash means that {study.name} was not timed there."
        * bool(before and fates.keys() - before.keys())
    )
    table = pd.DataFrame(rows, columns=header).dropna(axis="columns", how="all")
    yield Table("survival", caption, table)
