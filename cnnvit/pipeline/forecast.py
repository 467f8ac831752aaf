"""What a study with a screen will download and how long it will take, told before it starts."""

import tempfile
from pathlib import Path

from cnnvit.analysis.screening import FIRST_IMAGES, ruled_out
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
SURVIVORS = 3  # that go through the whole screen. The slowest models usually are the best
PASSES_TO_SCORE, PASSES_AN_EPOCH = 1, 3
FIXED_SECONDS = 20  # for the kernels, loading the models and the report


def forecast(study: Study, store: Store, source: str, kernels: Kernels) -> str:
    images, classes = _count(study, source)
    costs = _costs(study, store, kernels).with_heads(classes)
    excluded = ruled_out(study, costs)
    lines = [f"{study.labels[arch]} is ruled out: {why}." for arch, why in excluded.items()]
    left = {arch: cost for arch, cost in costs.items() if arch not in excluded}
    if not left:
        raise Refusal("\n".join([*lines, "No model is left. Raise a limit, or add a model."]))
    untrained = [study.labels[arch] for arch in left if not study.models[arch].weights]
    if untrained:
        lines.append(
            f"Without pretrained weights, {' and '.join(untrained)} will be screened on random "
            "features. To train every model in full, extend photos-plain."
        )
    unfetched = [arch for arch in left if not is_fetched(study.models[arch].repository)]
    mib = sum(left[arch].download_mib for arch in unfetched)
    download = f"{mib:,.0f} MiB" if mib else "Nothing"
    seconds = _seconds(study, list(left.values()), images)
    lines.append(
        f"{study.name}: {counted(len(left), 'model')} to screen on {images:,} images. "
        f"{download} to download, and about {duration(seconds)} of work on this machine."
    )
    return "\n".join(lines)


def _seconds(study: Study, costs: list[Cost], images: int) -> float:
    assert study.screen
    paces = sorted((cost.batched_ms / 1e3 for cost in costs), reverse=True)
    slowest = paces[:SURVIVORS]
    screen = min(images, FIRST_IMAGES) * sum(paces) + images * sum(slowest)
    passes = PASSES_TO_SCORE
    if not study.screen.quick:
        passes += PASSES_TO_SCORE + PASSES_AN_EPOCH * study.recipe.epochs
    return FIXED_SECONDS + screen + passes * images * sum(slowest) / len(slowest)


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
