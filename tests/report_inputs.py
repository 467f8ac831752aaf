"""Reports on made-up studies, built from the tiny study's real records."""

from dataclasses import replace
from unittest.mock import patch

import nbformat
import numpy as np
from helpers import ROOT

from cnnvit import metrics
from cnnvit.report.display import Paragraph, Prose
from cnnvit.report.report import Report

EVEN, RARE = np.arange(400) % 2, (np.arange(400) % 20 == 0).astype(int)


def run_notebook(name, report, figures=False, **parameters):
    """A notebook's code on this report, in this process: its names, and what it displays."""
    shown = []
    names = {"print": shown_as_text(shown)}
    with (
        patch("cnnvit.load_report", lambda *_, **__: report),
        patch("IPython.display.display", lambda *things, **_: shown.extend(things)),
    ):
        for cell in nbformat.read(ROOT / f"notebooks/{name}.ipynb", 4).cells:
            tags = cell.metadata.get("tags", [])
            draws = any(tag.startswith("figure:") for tag in tags)
            if cell.cell_type == "code" and (figures or not draws):
                exec(cell.source, names)
            if "parameters" in tags:
                names.update(parameters)
    return names, shown


def shown_as_text(shown):
    return lambda *words: shown.append(Paragraph(" ".join(map(str, words))))


def text(shown):
    return "\n".join(str(each) for each in shown if isinstance(each, Paragraph | Prose))


def said(name, report):
    return text(run_notebook(name, report)[1])


def with_study(runs, **keys):
    return replace(runs, study=runs.study.model_copy(update=keys))


def with_dataset(runs, **keys):
    return replace(runs, dataset=runs.dataset.model_copy(update=keys))


def with_data(runs, **keys):
    """With other values in each run's record of its data."""

    def changed(run):
        data = run.completion.data.model_copy(update=keys)
        return replace(run, completion=run.completion.model_copy(update={"data": data}))

    return replace(runs, records={a: list(map(changed, own)) for a, own in runs.records.items()})


def weighted(runs):
    """As if the study had set the published weights itself."""
    rule = runs.study.selection
    return runs.under(rule.model_copy(update={"weights": rule.weights}))


def recast(runs, models, seeds=2, **selection):
    """The same real records as another grid: `models` maps each label to the arch behind it."""
    old = runs.study
    entries = {
        label: old.models[a].model_copy(update={"label": label}) for label, a in models.items()
    }
    rule = old.selection.model_copy(update=selection)
    study = with_study(runs, seeds=tuple(range(seeds)), models=entries, selection=rule).study

    def record(label, seed):
        real = runs.records[models[label]][seed % 2]
        spec = real.job.spec.model_copy(update={"seed": seed})
        return replace(real, job=replace(real.job, study=study, arch=label, spec=spec, seed=seed))

    records = {label: [record(label, seed) for seed in range(seeds)] for label in models}
    timings = [
        {k: [each[a][s % 2] for s in range(seeds)] for k, a in models.items() if a in each}
        for each in runs.timings
    ]
    return replace(runs, study=study, records=records, timings=list(filter(None, timings)))


def wrong(count, labels=EVEN, start=0):
    """The labels, with this many of them swapped."""
    places = np.arange(len(labels)) - start
    return np.where((places >= 0) & (places < count), 1 - labels, labels)


def staged(real, models, labels=EVEN, ms=None, busy=0, budget=None, **selection):
    """`models` maps each arch to its size and its answers: one row for both seeds, or one each."""
    runs = recast(real, dict.fromkeys(models, "cnn"), **selection)
    whole = [key for key in runs.labels if key[1] in ("clean", "noise")]

    def record(run, size, answers):
        own = metrics.per_image(3 * np.eye(10)[answers], labels) | {"correct": answers == labels}
        scores = {key: own if key[1:] in whole else old for key, old in run.scores.items()}
        done = run.completion.model_copy(update={"params": size, "macs": 10 * size})
        return replace(run, scores=scores, completion=done)

    def timed(arch, timing):
        samples = ((ms or {}).get(arch, 1.0),) * 5
        return timing.model_copy(update={"samples_ms": samples, "busy_cores": busy})

    records = {}
    for arch, (size, answers) in models.items():
        rows = zip(runs.records[arch], np.broadcast_to(answers, (2, len(labels))), strict=True)
        records[arch] = [record(run, size, row) for run, row in rows]
    timings = [{a: [timed(a, t) for t in own] for a, own in o.items()} for o in runs.timings]
    labels_now = runs.labels | dict.fromkeys(whole, labels)
    runs = replace(runs, records=records, labels=labels_now, timings=timings)
    return with_study(runs, budget=budget)


def answer_of(runs):
    report = Report([with_study(runs, note=None)])
    return report.choice, " ".join(str(report.answer).splitlines())
