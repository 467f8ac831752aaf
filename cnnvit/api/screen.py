"""A study's screen: what each model costs here, and how good it is frozen."""

from pathlib import Path

import pandas as pd
import torch

from cnnvit import places
from cnnvit.analysis.screening import admit
from cnnvit.api.live import show_progress
from cnnvit.api.studies import on_one_dataset
from cnnvit.data.dataset import open_dataset
from cnnvit.errors import Refusal, calmly
from cnnvit.records.resolved import save_resolved
from cnnvit.records.screens import (
    read_screening,
)
from cnnvit.records.store import Store
from cnnvit.screening.costs import costs_of
from cnnvit.screening.race import screen
from cnnvit.study.arguments import checked
from cnnvit.study.load import load_study
from cnnvit.study.schema import Study
from cnnvit.training.device import choose_machine


def _with_screen(study: Study | str | Path) -> Study:
    study = load_study(study)
    if not study.screen:
        raise Refusal(f"{study.name} has no `screen`. Try photos, or a study that extends it.")
    return study


@checked
def measure_shelf(
    study: Study | str | Path, *, device: str = "auto", runs: str | Path | None = None
) -> pd.DataFrame:
    """Each model's size, its speed here, its download, and the limit that rules it out, if any.

    It needs no image, and downloads nothing.

    >>> study = cnnvit.load_study("demo", screen={}, budget=None, selection={"max_params": 9000})
    >>> cnnvit.measure_shelf(study).at["vit", "ruled_out"]
    '... parameters, over max_params 9,000'
    """
    study = _with_screen(study)
    costs = costs_of(study, list(study.models), choose_machine(device)).with_heads(2)
    table = pd.DataFrame.from_dict({arch: dict(cost) for arch, cost in costs.items()}, "index")
    table["licence"] = [entry.licence for entry in study.models.values()]
    table["ruled_out"] = pd.Series(admit(study, costs).ruled_out, dtype=str)
    return table.drop(columns="params_a_class").fillna("").rename_axis("arch")


@checked
def screen_study(
    study: Study | str | Path,
    *,
    data: str | Path | None = None,
    device: str = "auto",
    runs: str | Path | None = None,
) -> pd.DataFrame:
    """Ranks the models within the study's limits, frozen, by cross-validation.

    No test image plays a part. Returns a row a model, with the reason if it was dropped.

    >>> study = cnnvit.load_study("demo", screen={}, budget=None)
    >>> cnnvit.screen_study(study)["images"].tolist()[0]
    1438
    """
    given, store = _with_screen(study), Store(places.runs(runs))
    machine = choose_machine(device)
    study = on_one_dataset(given, data, store)
    dataset = open_dataset(study.datasets[0], study.recipe)
    screening = read_screening(study, store, use_published=False)
    if not (screening and screening.is_current(study, dataset.split_digest)):
        with torch.random.fork_rng(devices=[]), calmly("The features so far are kept."):
            show_progress(screen(study, machine, store))
        screening = read_screening(study, store)
    if not given.datasets:
        save_resolved(study, store, by_command=False)
    assert screening
    columns = {"images", "accuracy", "dropped"}
    rows = {arch: own.model_dump(include=columns) for arch, own in screening.models.items()}
    table = pd.DataFrame.from_dict(rows, "index").rename_axis("arch")
    return table.sort_values(["images", "accuracy"], ascending=False)
