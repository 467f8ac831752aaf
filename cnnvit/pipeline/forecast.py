"""What a funnel will download and how long it will take, told before any of it is done."""

import timeit
from collections.abc import Iterable
from contextlib import suppress
from itertools import islice

from cnnvit.analysis.shelf import funnel_seconds, priced, ruled_out, run_seconds
from cnnvit.data.cache import locate, prepare
from cnnvit.data.dataset import TEST_FRACTION, open_dataset
from cnnvit.data.pixels import UNREADABLE
from cnnvit.data.sources.forms import find_source
from cnnvit.errors import OFFLINE, Refusal, counted, duration
from cnnvit.pipeline import warm
from cnnvit.pipeline.execute import executing
from cnnvit.pipeline.preloads import SCREEN
from cnnvit.records.formats import Shelf
from cnnvit.records.provenance import cores, hardware
from cnnvit.records.store import Store
from cnnvit.study.datasets import NAMES
from cnnvit.study.identity import Job
from cnnvit.study.schema import Study

DECODING = 2.5  # times the bare decoding, with the hash, the sketch and the resizing


def forecast(study: Study, store: Store, source: str) -> str:
    """Bad data is refused first, and so is a shelf of which nothing can be fetched."""
    from cnnvit.models.hub import in_reach, is_fetched

    warm.preload(SCREEN)
    counts, classes, decoding = _count(study, source)
    names = [entry.repository for entry in study.models.values()]
    if all(names) and not any(map(is_fetched, names)) and not in_reach():
        raise Refusal(f"No checkpoint is here, and the Hugging Face Hub is not in reach. {OFFLINE}")
    costs = priced(_shelf(study, store), classes)
    out = ruled_out(study, costs)
    lines = [f"{study.labels[arch]} is ruled out: {why}." for arch, why in out.items()]
    if bare := [study.labels[a] for a in costs if a not in out and not study.models[a].weights]:
        lines.append(
            f"Without pretrained weights, {' and '.join(bare)} will be screened on random "
            "features. To train every model in full, extend photos-plain."
        )
    if not (left := {arch: cost for arch, cost in costs.items() if arch not in out}):
        raise Refusal("\n".join([*lines, "No model is left. Raise a limit, or add a model."]))
    mib = sum(left[a].download_mib for a in left if not is_fetched(study.models[a].repository))
    seconds = decoding + funnel_seconds(study, list(left.values()), counts, classes)
    return "\n".join(
        [
            *lines,
            f"{study.name}: {counted(len(left), 'model')} to screen on "
            f"{sum(counts.values()):,} images. {f'{mib:,.0f} MiB' if mib else 'Nothing'} to "
            f"download, and about {duration(seconds)} of work on this machine.",
        ]
    )


def time_left(jobs: Iterable[Job], store: Store) -> str:
    """For finalists that have yet to be trained."""
    seconds = 0.0
    for job in jobs:
        study, splits = job.study, open_dataset(job.dataset, job.spec.recipe).splits
        cost = _shelf(study.unscreened, store).costs[study.on_shelf(job.arch)]
        counts = {name: len(split) for name, split in splits.items()}
        seconds += run_seconds(study, cost, counts, job.spec.head == "frozen")
    return f"That is about {duration(seconds)} of work on this machine, with nothing to download."


def _shelf(study: Study, store: Store) -> Shelf:
    if not ((shelf := store.shelf(study)) and shelf.hardware.cpu == hardware(None).cpu):
        print(f"Timing {counted(len(study.models), 'model')} on this machine")
        parameters = {"study": str(study.path), "runs": str(store.folder), "measure_only": True}
        with executing("screen", store.study_folder(study) / "shelf.ipynb", parameters) as shown:
            shown.check()
        shelf = store.shelf(study)
    assert shelf
    return shelf


def _count(study: Study, source: str) -> tuple[dict[str, int], int, float]:
    """About how many images each split will have, the classes, and the seconds to decode them."""
    if source in NAMES:
        data = open_dataset(prepare(source, study.recipe.image_size, study), study.recipe)
        return {name: len(split) for name, split in data.splits.items()}, len(data.classes), 0
    found = find_source(locate(source), study)[1]()
    counts = {name: len(part.labels) for name, part in found.parts.items()}
    whole, seconds = sum(counts.values()), []
    for load in islice(next(iter(found.parts.values())).loaders, 4):
        with suppress(*UNREADABLE):
            seconds.append(timeit.timeit(load, number=1))
    test = counts.get("test", round(TEST_FRACTION * whole))
    held = counts.get("validation", round(study.recipe.validation_fraction * whole))
    decoding = DECODING * min(seconds, default=0) * whole / min(4, cores())
    return (
        {"train": whole - test - held, "validation": held, "test": test},
        len(found.classes),
        decoding,
    )
