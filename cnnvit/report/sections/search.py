"""Every trial of a study's search, and what it took."""

from collections.abc import Iterator

import pandas as pd

from cnnvit.analysis.effort import common_setting, totals
from cnnvit.analysis.findings import Findings
from cnnvit.errors import counted
from cnnvit.report.blocks import Block, Plot, Prose, Table
from cnnvit.report.figures.comparing import row_dots
from cnnvit.report.words import duration, listing, settings

TOP1 = "Validation top-1 (%)"


def search(findings: Findings) -> Iterator[Block]:
    evidence, study = findings.evidence, findings.evidence.study
    if not evidence.trials:
        return
    every = [trial for own in evidence.trials.values() for trial in own]
    spent, setting = totals(every), common_setting(every)
    took = f", and {duration(spent['seconds'].sum())} of steps ({setting})" if setting else ""
    yield Prose("What did the search try?", "question")
    yield Prose(
        f"Each model had the same {counted(len(study.trials), 'trial')}, with seed "
        f"{study.seeds[0]}, judged on {evidence.data.counts['validation']:,} validation images "
        f"alone. Together they took {spent['tflops'].sum():,.1f} TFLOPs{took}."
    )
    rows = []
    for arch, own in evidence.trials.items():
        won = evidence.records[arch][0].job.spec
        edges = [
            key
            for key, values in study.search.items()
            if len(values) > 1 and all(type(value) in (int, float) for value in values)
            if getattr(won.recipe, key) in (min(values), max(values))
        ]
        further = f" A wider search may do better: it ends there for {listing(edges or [''])}."
        chosen = settings(won.recipe, include=set(study.search))
        yield Prose(f"{evidence.label(arch)} runs with {chosen}.{further * bool(edges)}", "item")
        for trial in own:
            tried = settings(trial.job.spec.recipe, include=set(study.search))
            top1, mark = 100 * trial.history["val_top1"].max(), "yes" * (trial.job.spec == won)
            rows.append([evidence.label(arch), trial.job.trial, tried, top1, mark])
    table = pd.DataFrame(rows, columns=["Model", "Trial", "Settings", TOP1, "Winner"])
    table["TFLOPs"] = spent["tflops"].to_numpy()
    if setting:
        table["Seconds"] = spent["seconds"].to_numpy()
    drawn = table.pivot(index="Trial", columns="Model", values=TOP1)[evidence.names]
    figure = row_dots({"": drawn.rename(index="Trial {}".format)}, evidence.names, TOP1)
    yield Plot("trials", "Each trial's best epoch.", figure)
    caption = "One seed a trial, so trials within about a point may rank otherwise with another."
    formats = {"Trial": "d", TOP1: ".2f", "TFLOPs": ",.1f", "Seconds": ",.1f"}
    yield Table("trials", caption, table, formats)
