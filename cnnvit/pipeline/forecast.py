"""What a study with a screen will download and how long it will take, told before it starts."""

import tempfile
from pathlib import Path

from cnnvit.analysis.screening import FIRST_IMAGES, admit, may_teach
from cnnvit.data.cache import locate, prepare
from cnnvit.data.dataset import open_dataset
from cnnvit.data.sources.detect import find_source
from cnnvit.errors import Refusal, counted, duration
from cnnvit.models.hub import is_fetched
from cnnvit.pipeline.execute import Kernels, shipped
from cnnvit.records.formats import Cost, Costs
from cnnvit.records.provenance import allowed_threads, hardware
from cnnvit.records.resolved import write_resolved
from cnnvit.records.screens import read_costs
from cnnvit.records.store import Store
from cnnvit.study.datasets import NAMES
from cnnvit.study.schema import Study

# In batched forward passes over all the images, as measured with `photos`.
SURVIVORS = 2  # that go through the whole screen
PASSES_TO_SCORE, PASSES_AN_EPOCH = 0.5, 1.3
PASSES_IF_TAUGHT = 5  # times as many, for more epochs at a larger size
FIXED_SECONDS = 20  # for the kernels, loading the models and the report


def forecast(study: Study, store: Store, source: str, kernels: Kernels) -> str:
    images, classes = _count(study, source)
    measured = _costs(study, store, kernels).with_heads(classes)
    costs = {arch: measured[arch] for arch in study.models}
    admission = admit(study, costs)
    teachers = may_teach(study, admission)
    lines = [f"{study.labels[a]} is ruled out: {why}." for a, why in admission.ruled_out.items()]
    if not admission.eligible:
        raise Refusal("\n".join([*lines, "No model is left. Raise a limit, or add a model."]))
    if admission.as_int8:
        names = ", ".join(study.labels[arch] for arch in admission.as_int8)
        lines.append(f"Within the limits only as int8: {names}.")
    if teachers:
        lines.append(
            "Those that are ruled out are screened too, as the best may teach a smaller one. "
            f"{_download(study, costs, teachers)} is downloaded for that. --quick does not."
        )
    left = [*admission.eligible, *teachers]
    untrained = [study.labels[arch] for arch in left if not study.models[arch].weights]
    if untrained:
        lines.append(
            f"Without pretrained weights, {' and '.join(untrained)} will be screened on random "
            "features. To train every model in full, extend photos-plain."
        )
    download = _download(study, costs, left)
    seconds = _seconds(study, costs, admission.eligible, teachers, images)
    lines.append(
        f"{study.name}: {counted(len(left), 'model')} to screen on {images:,} images. "
        f"{download} to download, and about {duration(seconds)} of work on this machine."
    )
    return "\n".join(lines)


def _download(study: Study, costs: dict[str, Cost], archs: list[str]) -> str:
    unfetched = [arch for arch in archs if not is_fetched(study.models[arch].repository)]
    mib = sum(costs[arch].download_mib for arch in unfetched)
    return f"{mib:,.0f} MiB" if mib else "Nothing"


def _seconds(
    study: Study, costs: dict[str, Cost], eligible: list[str], teachers: list[str], images: int
) -> float:
    """The slowest models usually are the best."""
    assert study.screen
    paces = {arch: costs[arch].batched_ms / 1e3 for arch in (*eligible, *teachers)}
    slowest = sorted(paces.values(), reverse=True)[:SURVIVORS]
    seconds = min(images, FIRST_IMAGES) * sum(paces.values()) + images * sum(slowest)
    passes = PASSES_TO_SCORE
    if not study.screen.quick:
        passes += PASSES_TO_SCORE + PASSES_AN_EPOCH * study.recipe.epochs
    if teachers:
        passes *= PASSES_IF_TAUGHT
    return FIXED_SECONDS + seconds + passes * images * max(paces[arch] for arch in eligible)


def _costs(study: Study, store: Store, kernels: Kernels) -> Costs:
    costs = read_costs(study)
    if costs and costs.hardware.cpu == hardware(None).cpu:
        return costs
    print(f"Timing {counted(len(study.models), 'model')} on this machine")
    with tempfile.TemporaryDirectory() as scratch:
        file = write_resolved(study, store, Path(scratch, "study.json"))
        parameters = {"study": str(file), "measure_only": True}
        output = Path(scratch, "screen.ipynb")
        kernels.main.execute(shipped("screen"), output, parameters, allowed_threads()).result()
    costs = read_costs(study)
    assert costs
    return costs


def _count(study: Study, source: str) -> tuple[int, int]:
    """The images and the classes. The user's own images are only listed, and not decoded."""
    if source in NAMES:
        data = open_dataset(prepare(source, study.recipe.image_size, study), study.recipe)
        return sum(map(len, data.splits.values())), len(data.classes)
    _, read = find_source(locate(source), study)
    found = read()
    if found.notes.stops:
        raise Refusal("\n".join(found.notes.stops))
    return sum(len(part.labels) for part in found.parts.values()), len(found.classes)
