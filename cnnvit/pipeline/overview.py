"""`cnnvit status`: which data a study is on, and where it stands there. It changes nothing."""

import json
from typing import Any

from cnnvit.data.changes import has_changed
from cnnvit.pipeline.execute import Kernels
from cnnvit.pipeline.forecast import forecast
from cnnvit.pipeline.status import describe_follow_ups, describe_runs
from cnnvit.records.resolved import after_screen, resolutions, source_of, sources_of
from cnnvit.records.screens import read_screening
from cnnvit.records.store import Store
from cnnvit.study.load import with_flags
from cnnvit.study.schema import Study


def describe_study(
    study: Study, store: Store, data: str | None, flags: dict[str, Any]
) -> list[str]:
    """As the last `cnnvit run` had it, unless `data` or `flags` ask for something else."""
    asked = with_flags(study, flags)
    every = [*resolutions(study, store, by_command=True), *resolutions(study, store)]
    if data:
        every = [each for each in every if data in map(source_of, each.datasets)]
    has_run = bool(every)
    if flags:
        every = [each for each in every if each.flags == flags]
    resolved = every[0] if every else None

    if resolved and (not study.screen or read_screening(resolved, store)):
        told = f"This is on {sources_of(resolved)}"
        if resolved.flags:
            told += f", with {json.dumps(resolved.flags, ensure_ascii=False)}"
        runs = describe_runs(after_screen(resolved, store), store)
        return [*runs, f"{told}.", *changed_data(resolved)]

    source = data or (sources_of(resolved) if resolved else ", ".join(study.data))
    which = " with these flags" if has_run and flags else ""
    lines = [f"{study.name} has no runs on {source}{which} yet."]
    if study.screen:
        with Kernels() as kernels:
            lines.append(forecast(resolved or asked, store, source, kernels))
    return lines + describe_follow_ups(study, store)


def changed_data(study: Study) -> list[str]:
    return [
        f"The files in {dataset.path} have changed since {study.name} ran on them. These runs are "
        "of the earlier images. `cnnvit run` brings them up to date."
        for dataset in study.datasets
        if has_changed(dataset)
    ]
