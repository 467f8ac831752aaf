"""The first steps of a funnel: what each model on the shelf costs, and how good it is frozen."""

import timeit
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import torch

from cnnvit.analysis import funnel
from cnnvit.analysis.shelf import priced, ruled_out
from cnnvit.api.live import show_progress
from cnnvit.data.cache import locate, prepare
from cnnvit.data.dataset import Dataset, open_dataset
from cnnvit.deploy.eager import eager
from cnnvit.errors import OFFLINE, Refusal, calmly, counted
from cnnvit.metrics import balanced_top1
from cnnvit.models.budget import build_arch, check_logits
from cnnvit.models.cost import count_macs, count_params
from cnnvit.models.pretrained import published_classes
from cnnvit.records import provenance
from cnnvit.records.formats import Cost, Screened, Screening, Shelf
from cnnvit.records.store import Store, open_study
from cnnvit.study.arguments import checked
from cnnvit.study.datasets import NAMES, DataName
from cnnvit.study.identity import plan_job
from cnnvit.study.schema import Study
from cnnvit.training.device import Machine, choose_machine
from cnnvit.training.fast.layers import accelerated, keep_freed_memory, place
from cnnvit.training.frozen import BATCH, Frozen, head_of
from cnnvit.training.loop import predict

CLASSES = 7  # any number that no hidden layer has
TIMINGS = 5


def _opened(study: Study | str | Path, runs: str | Path | None) -> tuple[Study, Store]:
    study, store = open_study(study, runs)
    if not study.screen:
        raise Refusal(f"{study.name} has no `screen`. Try photos, or a study that extends it.")
    return study.unscreened, store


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
    (study, store), machine = _opened(study, runs), choose_machine(device)
    if not ((shelf := store.shelf(study)) and shelf.hardware == machine.hardware):
        keep_freed_memory()
        costs = {arch: _measure(study, arch, machine) for arch in study.models}
        store.write_shelf(study, shelf := Shelf(hardware=machine.hardware, costs=costs))
    costs = priced(shelf, 2)
    table = pd.DataFrame.from_dict({arch: dict(cost) for arch, cost in costs.items()}, "index")
    table["licence"] = [entry.licence for entry in study.models.values()]
    table["ruled_out"] = pd.Series(ruled_out(study, costs), dtype=str)
    return table.drop(columns="params_a_class").fillna("").rename_axis("arch")


def _measure(study: Study, arch: str, machine: Machine) -> Cost:
    model, size = build_arch(study, arch, CLASSES, loaded=False), study.recipe.image_size
    entry, threads = study.models[arch], torch.get_num_threads()
    try:
        check_logits(model, size, CLASSES)
        head, macs = head_of(model, CLASSES), count_macs(model, size)
    except Refusal as error:
        raise Refusal(f"{study.path}: models.{arch}: {error}") from error
    # Timed as in the latency step, and then as the screen will run it.
    exact = machine if machine.device.type == "cuda" else Machine(machine.device, "fp32")
    one = partial(eager(model.to(machine.device).eval(), exact), np.zeros((1, 3, size, size), "f"))
    torch.set_num_threads(study.evaluation.timing.threads)
    latency = min(timeit.repeat(one, number=1, repeat=TIMINGS))
    torch.set_num_threads(threads)
    images = torch.zeros((BATCH, size, size, 3), dtype=torch.uint8)
    with accelerated(place(model, machine), machine):
        many = partial(predict, model, images, study.recipe, machine, BATCH)
        pace = min(timeit.repeat(many, number=1, repeat=2)) / BATCH
    params, a_class = count_params(model), head.in_features + 1
    outputs = published_classes(entry.model, entry.weights)
    return Cost(
        params=params - CLASSES * a_class,
        params_a_class=a_class,
        macs=macs,
        latency_ms=round(1e3 * latency, 2),
        batched_ms=round(1e3 * pace, 2),
        download_mib=round(4 * (params + outputs * a_class) / 2**20, 1)
        if outputs is not None
        else 0,
    )


@checked
def screen_study(
    study: Study | str | Path,
    *,
    data: str | Path | None = None,
    device: str = "auto",
    runs: str | Path | None = None,
) -> pd.DataFrame:
    """Ranks the models within the study's limits, frozen, by cross-validation. No test image plays
    a part. Returns a row a model, with the reason if it was dropped.

    >>> study = cnnvit.load_study("demo", screen={}, budget=None)
    >>> cnnvit.screen_study(study)["images"].tolist()
    [1438, 1438]
    """
    (study, store), machine = _opened(study, runs), choose_machine(device)
    bound = store.binding(study)
    source = str(data or (bound.sources if bound and bound.sources else study.data)[0])
    name = prepare(source, study.recipe.image_size, study)
    store.bind(study, {name: source if source in NAMES else str(locate(source))}, keep_others=True)
    dataset, found = open_dataset(name, study.recipe), store.screening(study, name, own=True)
    if not (found and found.is_current(dataset.split_digest)):
        measure_shelf(study, device=device, runs=runs)
        with torch.random.fork_rng(devices=[]), calmly("The features so far are kept."):
            show_progress(_screen(study, name, dataset, machine, store))
        found = store.screening(study, name, own=True)
    assert found
    keys = {"images", "accuracy", "dropped"}
    rows = {arch: own.model_dump(include=keys) for arch, own in found.models.items()}
    table = pd.DataFrame.from_dict(rows, "index").rename_axis("arch")
    return table.sort_values(["images", "accuracy"], ascending=False)


def _screen(
    study: Study, name: DataName, dataset: Dataset, machine: Machine, store: Store
) -> Iterator[str]:
    shelf = store.shelf(study)
    assert study.screen and shelf
    costs, left, unfetched = priced(shelf, name.classes), {}, list[str]()
    found = {a: Screened(cost=costs[a], dropped=why) for a, why in ruled_out(study, costs).items()}
    keep_freed_memory()
    for arch in (arch for arch in study.models if arch not in found):
        yield f"Loading {study.labels[arch]}"
        try:
            torch.manual_seed(0)
            model = build_arch(study, arch, name.classes)
            left[arch] = Frozen(plan_job(study, arch, 0, name), dataset, model, machine)
        except Refusal as error:
            why = str(error).removeprefix(f"{study.path}: models.{arch}: ")
            found[arch], unfetched = Screened(cost=costs[arch], dropped=why), [*unfetched, arch]
    if not left:
        told = "".join(f"- {study.labels[arch]}: {own.dropped}\n" for arch, own in found.items())
        raise Refusal(f"No model is left:\n{told}{OFFLINE if unfetched else 'Raise a limit.'}")

    pool = next(iter(left.values()))
    for count in funnel.rounds(len(pool.order), name.classes):
        correct, labels = {}, pool.labels[pool.order[:count]]
        for arch, frozen in left.items():
            for done in frozen.extend(count):
                at = f"{study.labels[arch]}, image {done:,} of {count:,}"
                yield f"Screening {counted(len(left), 'model')}: {at}"
            correct[arch] = frozen.cross_validated(count)
            accuracy = round(balanced_top1(labels, correct[arch]), 9)
            found[arch] = Screened(cost=costs[arch], images=count, accuracy=accuracy)
        behind = funnel.hopeless(correct, labels, study.screen.finalists)
        for arch, gap in behind.items() if count < len(pool.order) else ():
            why = f"{100 * gap:.1f} points behind"
            found[arch] = found[arch].model_copy(update={"dropped": why, "behind": gap})
            del left[arch]
    for arch, frozen in left.items():
        held = frozen.fit()[1].argmax(dim=1).numpy() == dataset["validation"].labels
        hits = {"correct": correct[arch][np.argsort(pool.order)], "held": held}
        ticks = {key: "".join(map(str, own.astype(int))) for key, own in hits.items()}
        found[arch] = found[arch].model_copy(update=ticks)

    screening = Screening(
        hardware=shelf.hardware,
        commit=provenance.commit(),
        split_digest=dataset.split_digest,
        labels=pool.labels.tolist(),
        owners=() if dataset["train"].groups is None else pool.families.tolist(),
        models={arch: found[arch] for arch in study.models},
        unfetched=tuple(unfetched),
    )
    frozen_archs, tuned = funnel.finalists(screening, study.screen.finalists)
    chosen = {"frozen": tuple(frozen_archs), "tuned": tuple(tuned)}
    store.write_screening(study, name, screening.model_copy(update=chosen))
