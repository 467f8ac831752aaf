"""What the models cost, how they learnt, what a search tried, and how fast they are."""

from collections.abc import Iterator
from functools import partial

import pandas as pd

from cnnvit.analysis.evidence import common_setting, totals
from cnnvit.analysis.findings import Findings
from cnnvit.errors import counted, duration
from cnnvit.records.timings import setting
from cnnvit.report.blocks import Block, Plot, Prose, Table
from cnnvit.report.figures.curves import learning_curves
from cnnvit.report.figures.rows import row_dots, seed_dots
from cnnvit.report.words import MIB_A_PARAMETER, listing, settings, where

TOP1 = "Validation top-1 (%)"
LATENCIES = {"Median latency (ms)": 50, "p95 latency (ms)": 95}
TRAINING = {
    "Training images a second": "images_per_second",
    "Peak training memory (MiB)": "peak_memory_mib",
    "Training minutes a run": "minutes",
}


def budgets(findings: Findings) -> Iterator[Block]:
    evidence, study, sizes = findings.evidence, findings.evidence.study, findings.evidence.sizes
    tiers = {arch: entry.tier or "" for arch, entry in study.models.items()}
    excess = 100 * (sizes / sizes.groupby(tiers).transform("min") - 1)
    table = {
        "Model": evidence.names,
        "Parameters": sizes["params"],
        "MiB in fp32": sizes["params"] * MIB_A_PARAMETER,
        "Over the fewest (%)": excess["params"],
        "MACs": sizes["macs"],
        "Over the least (%)": excess["macs"],
        "Training TFLOPs": [totals(runs)["tflops"].mean() for runs in evidence.records.values()],
    }
    matched = "The study declares no matched budget."
    if study.budget:
        matched = f"The study requires a match within {study.budget.tolerance:.1%}."
    caption = (
        f"MACs are for one {study.recipe.image_size}-pixel image. Training FLOPs are 6 × MACs × "
        f"the examples that one run saw. {matched}"
    )
    caption += " Each model is held against its own tier." * any(tiers.values())
    yield Table("budgets", caption, pd.DataFrame(table))


def curves(findings: Findings) -> Iterator[Block]:
    runs = {
        findings.evidence.label(arch): [(run.history, run.completion.best_epoch) for run in own]
        for arch, own in findings.evidence.records.items()
        if own[0].job.spec.head != "frozen"
    }
    if not runs:
        yield Prose("A frozen model's head is fitted in one step, so it has no curve.")
        return
    kept = "; ".join(f"{name} {listing(epoch for _, epoch in own)}" for name, own in runs.items())
    caption = f"A line for each seed. Markers show the epochs that were kept: {kept}."
    yield Plot("learning-curves", caption, lambda: learning_curves(runs, findings.evidence.names))


def search(findings: Findings) -> Iterator[Block]:
    evidence, study, rows = findings.evidence, findings.evidence.study, []
    if not (every := [trial for own in evidence.trials.values() for trial in own]):
        return
    spent, alike = totals(every), common_setting(every)
    took = f", and {duration(spent['seconds'].sum())} of steps ({alike})" if alike else ""
    yield Prose("What did the search try?", "question")
    yield Prose(
        f"Each model had the same {counted(len(study.trials), 'trial')}, with seed "
        f"{study.seeds[0]}, judged on {evidence.data.counts['validation']:,} validation images "
        f"alone. Together they took {spent['tflops'].sum():,.1f} TFLOPs{took}."
    )
    for arch, own in evidence.trials.items():
        won = evidence.records[arch][0].job.spec
        edges = [
            key
            for key, values in study.search.items()
            if len(values) > 1 and all(type(value) in (int, float) for value in values)
            if getattr(won.recipe, key) in (min(values), max(values))
        ]
        more = (
            f" A wider search may do better: it ends there for {listing(edges)}." if edges else ""
        )
        chosen = settings(won.recipe, include=set(study.search))
        yield Prose(f"{evidence.label(arch)} runs with {chosen}.{more}", "item")
        for trial in own:
            tried = settings(trial.job.spec.recipe, include=set(study.search))
            top1, mark = 100 * trial.history["val_top1"].max(), "yes" * (trial.job.spec == won)
            rows.append([evidence.label(arch), trial.job.trial, tried, top1, mark])
    table = pd.DataFrame(rows, columns=["Model", "Trial", "Settings", TOP1, "Winner"])
    table["TFLOPs"] = spent["tflops"].to_numpy()
    if alike:
        table["Seconds"] = spent["seconds"].to_numpy()
    drawn = table.pivot(index="Trial", columns="Model", values=TOP1).add_prefix("Trial ", axis=0)
    yield Plot(
        "trials", "Each trial's best epoch.", partial(row_dots, {"": drawn}, evidence.names, TOP1)
    )
    caption = "One seed a trial, so trials within about a point may rank otherwise with another."
    yield Table("trials", caption, table)


def runtime(findings: Findings) -> Iterator[Block]:
    evidence, runs, how = findings.evidence, {}, ["Means over seeds."]
    if evidence.timed:
        for title, percentile in LATENCIES.items():
            own = {evidence.label(a): evidence.latency_ms(a, percentile) for a in evidence.timed}
            runs[title] = pd.DataFrame(own, columns=evidence.names, dtype=float)
        timing = setting(evidence.timed)
        how.append(
            f"Latency: {where(timing)}, {timing.precision}, "
            f"{counted(timing.settings.threads, 'thread')}, batch 1, "
            f"{counted(timing.settings.repeats, 'timing')} a run."
        )
    elif not evidence.study.is_timed:
        yield Prose("Their latencies are in the table of the models that were tried.")
    elif not evidence.timings:
        yield Prose(
            "No latency is reported: no one machine has timed every run, and incompatible "
            "hardware profiles are not pooled. `cnnvit run` times them all.",
            "note",
        )
    if trained := common_setting(evidence.all_records):
        spent = {evidence.label(arch): totals(own) for arch, own in evidence.records.items()}
        for title, column in TRAINING.items():
            runs[title] = pd.DataFrame({label: own[column] for label, own in spent.items()})
        how.append(
            f"Training: {trained}, by the clock on the wall, so whatever shared the machine "
            "slowed it."
        )
    else:
        yield Prose(
            "No training speed or memory is reported: the runs have incompatible hardware "
            "profiles (their machine, precision, compilation or thread count differs).",
            "note",
        )
    if runs:
        drawn = {t: v for t, v in runs.items() if not t.startswith(("p95", "Training minutes"))}
        caption = "A marker for each seed, and a tick at their mean."
        yield Plot("runtime", caption, lambda: seed_dots(drawn, zero=True))
        means = pd.DataFrame({title: seeds.mean() for title, seeds in runs.items()})
        yield Table("runtime", " ".join(how), means.rename_axis("Model"), ",.1f")
