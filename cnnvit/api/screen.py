"""A study's screen: what each model costs here, and how good it is frozen."""

import time
import timeit
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import torch

from cnnvit import places
from cnnvit.analysis.screening import can_be_scored, hopeless, pick_finalists, rounds, ruled_out
from cnnvit.api.live import show_progress
from cnnvit.api.studies import on_one_dataset
from cnnvit.data.dataset import Dataset, open_dataset
from cnnvit.deploy.eager import eager
from cnnvit.errors import OFFLINE, Refusal, calmly, counted
from cnnvit.lock import locked
from cnnvit.metrics import balanced_top1
from cnnvit.models.budget import build_arch, check_logits
from cnnvit.models.cost import count_macs, count_params
from cnnvit.models.pretrained import published_classes
from cnnvit.records import provenance
from cnnvit.records.files import write_sealed
from cnnvit.records.formats import Cost, Costs, Progress, Screened, Screening
from cnnvit.records.resolved import save_resolved
from cnnvit.records.screens import (
    costs_file,
    progress_file,
    read_costs,
    read_screening,
    screen_file,
)
from cnnvit.records.store import Store
from cnnvit.study.arguments import checked
from cnnvit.study.identity import plan_job
from cnnvit.study.load import load_study
from cnnvit.study.schema import Study
from cnnvit.training.device import Machine, choose_machine
from cnnvit.training.fast.layers import accelerated, keep_freed_memory, place
from cnnvit.training.frozen import BATCH, Frozen, head_of
from cnnvit.training.loop import predict

CLASSES = 7  # any number that no hidden layer has
TIMINGS = 5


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
    costs = _costs(study, choose_machine(device)).with_heads(2)
    table = pd.DataFrame.from_dict({arch: dict(cost) for arch, cost in costs.items()}, "index")
    table["licence"] = [entry.licence for entry in study.models.values()]
    table["ruled_out"] = pd.Series(ruled_out(study, costs), dtype=str)
    return table.drop(columns="params_a_class").fillna("").rename_axis("arch")


def _costs(study: Study, machine: Machine) -> Costs:
    costs = read_costs(study)
    if costs and costs.hardware == machine.hardware:
        return costs
    keep_freed_memory()
    models = {arch: _measure(study, arch, machine) for arch in study.models}
    costs = Costs(hardware=machine.hardware, models=models)
    with locked(costs_file(study).with_suffix(".lock")):
        write_sealed(costs_file(study), costs)
    return costs


def _measure(study: Study, arch: str, machine: Machine) -> Cost:
    entry, size = study.models[arch], study.recipe.image_size
    model = build_arch(study, arch, CLASSES, loaded=False)
    try:
        check_logits(model, size, CLASSES)
        head = head_of(model, CLASSES)
        macs = count_macs(model, size)
    except Refusal as error:
        raise Refusal(f"{study.path}: models.{arch}: {error}") from error

    # One image is timed as in the latency step.
    exact = machine if machine.device.type == "cuda" else Machine(machine.device, "fp32")
    runtime = eager(model.to(machine.device).eval(), exact)
    one_image = partial(runtime, np.zeros((1, 3, size, size), "f"))
    threads = torch.get_num_threads()
    torch.set_num_threads(study.evaluation.timing.threads)
    latency = min(timeit.repeat(one_image, number=1, repeat=TIMINGS))
    torch.set_num_threads(threads)

    # A batch is timed as the screen will run it.
    images = torch.zeros((BATCH, size, size, 3), dtype=torch.uint8)
    with accelerated(place(model, machine, size), machine):
        one_batch = partial(predict, model, images, study.recipe, machine, BATCH)
        pace = min(timeit.repeat(one_batch, number=1, repeat=2)) / BATCH

    a_class = head.in_features + 1
    params = count_params(model) - CLASSES * a_class
    outputs = published_classes(entry.model, entry.weights)
    download_mib = 0 if outputs is None else 4 * (params + outputs * a_class) / 2**20
    return Cost(
        params=params,
        params_a_class=a_class,
        macs=macs,
        latency_ms=round(1e3 * latency, 2),
        batched_ms=round(1e3 * pace, 2),
        download_mib=round(download_mib, 1),
    )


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
    >>> cnnvit.screen_study(study)["images"].tolist()
    [1438, 1438]
    """
    given, store = _with_screen(study), Store(places.runs(runs))
    machine = choose_machine(device)
    study = on_one_dataset(given, data, store)
    dataset = open_dataset(study.datasets[0], study.recipe)
    screening = read_screening(study, store, use_published=False)
    if not (screening and screening.is_current(dataset.split_digest)):
        with torch.random.fork_rng(devices=[]), calmly("The features so far are kept."):
            show_progress(_screen(study, dataset, machine, store))
        screening = read_screening(study, store)
    if not given.datasets:
        save_resolved(study, store, by_command=False)
    assert screening
    columns = {"images", "accuracy", "dropped"}
    rows = {arch: own.model_dump(include=columns) for arch, own in screening.models.items()}
    table = pd.DataFrame.from_dict(rows, "index").rename_axis("arch")
    return table.sort_values(["images", "accuracy"], ascending=False)


def _screen(study: Study, dataset: Dataset, machine: Machine, store: Store) -> Iterator[str]:
    """Stores the screening, and yields how far it is."""
    assert study.screen
    (name,) = study.datasets
    costs = _costs(study, machine).with_heads(name.classes)
    found = {a: Screened(cost=costs[a], dropped=why) for a, why in ruled_out(study, costs).items()}
    left: dict[str, Frozen] = {}
    unfetched = []
    keep_freed_memory()
    for arch in [arch for arch in study.models if arch not in found]:
        yield f"Loading {study.labels[arch]}"
        try:
            torch.manual_seed(0)
            model = build_arch(study, arch, name.classes)
            left[arch] = Frozen(plan_job(study, arch, 0, name), dataset, model, machine)
        except Refusal as error:
            found[arch] = Screened(cost=costs[arch], dropped=str(error.__cause__ or error))
            unfetched.append(arch)
    if not left:
        told = "".join(f"- {study.labels[arch]}: {own.dropped}\n" for arch, own in found.items())
        raise Refusal(f"No model is left:\n{told}{OFFLINE if unfetched else 'Raise a limit.'}")

    pool = next(iter(left.values()))
    total, started = len(pool.order), time.monotonic()
    for count in rounds(total, name.classes):
        rows = pool.order[:count]
        scored = can_be_scored(pool.labels[rows], pool.families[rows])
        labels = pool.labels[rows][scored]
        correct = {}
        for arch, frozen in left.items():
            for done in frozen.extend(count):
                at = f"{study.labels[arch]}, image {done:,} of {count:,}"
                yield f"Screening {counted(len(left), 'model')}: {at}"
            correct[arch] = frozen.cross_validated(count)[scored]
            accuracy = round(balanced_top1(labels, correct[arch]), 9)
            found[arch] = Screened(cost=costs[arch], images=count, accuracy=accuracy)
            _note_progress(study, store, found, left, total, time.monotonic() - started)
        if count == total:
            break
        for arch, gap in hopeless(correct, labels, study.screen.finalists).items():
            why = f"{100 * gap:.1f} points behind"
            found[arch] = found[arch].model_copy(update={"dropped": why})
            del left[arch]

    frozen_archs, tuned_archs = pick_finalists(correct, labels, costs, study.screen.finalists)
    screening = Screening(
        hardware=machine.hardware,
        commit=provenance.commit(),
        split_digest=dataset.split_digest,
        models={arch: found[arch] for arch in study.models},
        unfetched=tuple(unfetched),
        frozen=tuple(frozen_archs),
        tuned=tuple(tuned_archs),
    )
    write_sealed(screen_file(study, store), screening)
    progress_file(study, store).unlink(missing_ok=True)


def _note_progress(
    study: Study,
    store: Store,
    found: dict[str, Screened],
    left: dict[str, Frozen],
    total: int,
    seconds: float,
) -> None:
    """In images, as if no more models were dropped."""
    done = sum(own.images for own in found.values())
    to_do = sum(total - len(frozen.features) for frozen in left.values())
    progress = Progress(step=done, steps=done + to_do, seconds_per_step=seconds / done)
    write_sealed(progress_file(study, store), progress)
