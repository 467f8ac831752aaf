"""Makes each run's ONNX files, and scores each file itself."""

from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial

import numpy as np
import torch
from torch import Tensor, nn

from cnnvit import stopwatch
from cnnvit.data.dataset import Dataset, Split
from cnnvit.data.pixels import normalised, resize
from cnnvit.deploy import script
from cnnvit.deploy.convert import METHODS, Traces, Unconvertible, int8_share, to_int8, to_onnx
from cnnvit.errors import Refusal
from cnnvit.evaluation.evaluate import evaluate
from cnnvit.evaluation.scorer import Scorer, load_model, open_own_split
from cnnvit.lock import locked
from cnnvit.metrics import Array, spread
from cnnvit.records.files import checksum, write_atomic
from cnnvit.records.formats import MIN_INT8_SHARE, ExportRecord, Quantisation
from cnnvit.records.run import EXPORT_LOCK, LOCK, WEIGHTS, RunFolder
from cnnvit.study.datasets import DataName
from cnnvit.study.identity import Job
from cnnvit.study.recipe import Recipe
from cnnvit.study.schema import EXPORTS
from cnnvit.study.stages import Stage, export_stages
from cnnvit.training.device import Machine

CALIBRATION_IMAGES = 256
CHECKED_IMAGES = 16
MAX_TOP1_LOST = 0.01  # on validation images
CPU = Machine(torch.device("cpu"), "fp32")


class Exported(nn.Module):
    """An ONNX file where a model is expected. Like `predict`, it takes one image at a time."""

    def __init__(self, content: bytes) -> None:
        super().__init__()
        self.run = script.open_model(content, threads=1)

    def forward(self, images: Tensor) -> Tensor:
        threads = torch.get_num_threads()
        with ThreadPoolExecutor(threads) as pool:
            return torch.cat(list(pool.map(self._one_by_one, images.chunk(threads))))

    def _one_by_one(self, images: Tensor) -> Tensor:
        logits = [self.run(image[None].contiguous().numpy()) for image in images]
        return torch.from_numpy(np.concatenate(logits))


def export_runs(runs: list[tuple[Job, RunFolder]]) -> Iterator[str]:
    """Makes and scores the files that runs of one study lack, and yields how far it is.

    A run whose images are not here, split as it was trained on them, gets only its fp32 file.
    """
    traces: Traces = {}
    with_images: dict[DataName, list[tuple[Job, RunFolder]]] = defaultdict(list)
    for done, (job, run) in enumerate(runs, 1):
        dataset = _own_dataset(job, run)
        with locked(run / EXPORT_LOCK, f"Another process is exporting {job.title}."):
            if run.lacks_file("onnx"):
                _make_fp32(job, run, dataset, traces)
            if dataset and "int8" in job.study.exports_of(job.arch) and run.lacks_file("int8"):
                _make_int8(job, run, dataset)
        if dataset:
            with_images[job.dataset].append((job, run))
        yield f"{done} of {len(runs)} runs exported"
    for same_data in with_images.values():
        yield from _score_files(same_data)


def _own_dataset(job: Job, run: RunFolder) -> Dataset | None:
    try:
        return open_own_split(job, run)
    except Refusal:
        return None


def _score_files(runs: list[tuple[Job, RunFolder]]) -> Iterator[str]:
    first_job, _ = runs[0]
    for runtime in EXPORTS:
        asked = [(job, run) for job, run in runs if runtime in job.study.exports_of(job.arch)]
        with_file = [(job, run) for job, run in asked if run.has_file(runtime)]
        if not with_file:
            continue
        stages = export_stages(first_job.study, runtime)
        finished = evaluate(with_file, stages, CPU, partial(_load, runtime))
        for done, _ in enumerate(finished, 1):
            yield f"{first_job.dataset.name}: {done} of {len(stages)} evaluations in {runtime}"


def _load(runtime: str, job: Job, run: RunFolder) -> nn.Module:
    return Exported(run.export_file(runtime).read_bytes())


def _make_fp32(job: Job, run: RunFolder, dataset: Dataset | None, traces: Traces) -> None:
    # Seeds share a trace, but a user's model may hold what its seed drew outside its weights.
    trace_key = job.spec.id if job.spec.source else job.with_seed(0).spec.id
    model = load_model(job, run)
    try:
        content = to_onnx(model, real_inputs(dataset, run.recipe()), traces, trace_key)
    except Unconvertible as error:
        _store(run, "onnx", failure=f"it cannot be exported to ONNX ({error})")
    else:
        _store(run, "onnx", content)


def real_inputs(dataset: Dataset | None, recipe: Recipe) -> Array:
    """Validation images. Without the data, parts of the two photographs that scikit-learn ships."""
    if dataset:
        return _sample(dataset.splits["validation"], CHECKED_IMAGES, recipe)
    from sklearn.datasets import load_sample_images

    images = []
    for photo in load_sample_images().images:
        for half in np.array_split(photo, 2):
            images += [resize(part, recipe.image_size) for part in np.array_split(half, 4, axis=1)]
    return normalised(np.stack(images), recipe.mean, recipe.std)


def _sample(split: Split, count: int, recipe: Recipe) -> Array:
    images = split[spread(len(split), count)].images
    return normalised(images, recipe.mean, recipe.std)


def _make_int8(job: Job, run: RunFolder, dataset: Dataset) -> None:
    fp32 = run.export("onnx")
    if fp32 and fp32.failure:
        _store(run, "int8", failure=fp32.failure)
        return
    files, reasons = _quantise(run, dataset)

    earlier = run.export("int8")
    for method, content in files.items():
        if earlier and earlier.checksum == checksum(content):  # so its scores still hold
            _store(run, "int8", content, method=method, trials=earlier.trials)
            return
    for stage in export_stages(job.study, "int8"):  # these are the scores of another file
        (run / f"eval/{stage.name}.json").unlink(missing_ok=True)

    measured = _measure(job, run, dataset.splits["validation"], files) if files else ()
    best = choose(measured)
    if best:
        _store(run, "int8", files[best.method], method=best.method, trials=measured)
        return
    for each in measured:
        reasons.append(f"{each.method} int8 loses {100 * each.lost:.1f} points on validation")
    _store(run, "int8", failure=" and ".join(reasons), trials=measured)


def _quantise(run: RunFolder, dataset: Dataset) -> tuple[dict[str, bytes], list[str]]:
    """Each method's int8 file, and the reasons why the other methods give none."""
    fp32 = run.export_file("onnx").read_bytes()
    inputs = _sample(dataset.splits["train"], CALIBRATION_IMAGES, run.recipe())
    files, reasons = {}, []
    for method in METHODS:
        try:
            content = to_int8(fp32, method, inputs)
        except Unconvertible as error:
            reasons.append(f"{method} quantisation fails ({error})")
            continue
        share = int8_share(content)
        if share >= MIN_INT8_SHARE:
            files[method] = content
        else:
            reasons.append(f"{method} quantisation makes only {share:.0%} of the weights 8-bit")
    return files, reasons


def _measure(
    job: Job, run: RunFolder, validation: Split, files: dict[str, bytes]
) -> tuple[Quantisation, ...]:
    """The latency of each method's file, and the top-1 that it loses against PyTorch."""
    scores, _ = run.read_stage(Stage(kind="clean"), run.completion().checksums[WEIGHTS])
    ranks = scores.query("variant == 'base' and split == 'validation'")["rank"]
    right_in_pytorch = int((ranks == 1).sum())

    threads = job.study.evaluation.timing.threads
    openers = [
        cache(partial(script.open_model, content, threads, spin=False))
        for content in files.values()
    ]
    sizes = [validation.size] * len(openers)
    timings = stopwatch.take_turns(openers, sizes, warmups=3, repeats=25)

    measured = []
    for (method, content), timing in zip(files.items(), timings, strict=True):
        right = _count_right(Scorer(job, run.recipe(), Exported(content), CPU), validation)
        lost = (right_in_pytorch - right) / len(validation)
        latency_ms = float(np.median(timing["samples_ms"]))
        measured.append(Quantisation(method=method, lost=lost, latency_ms=latency_ms))
    return tuple(measured)


def _count_right(scorer: Scorer, split: Split) -> int:
    batch_size = scorer.job.study.evaluation.batch_size
    right = 0
    for start in range(0, len(split), batch_size):
        batch = split[start : start + batch_size]
        predictions = scorer.logits(batch.images).argmax(axis=1)
        right += int((predictions == batch.labels).sum())
    return right


def choose(measured: tuple[Quantisation, ...]) -> Quantisation | None:
    """The fastest that loses under a point."""
    accurate = [each for each in measured if round(each.lost, 9) < MAX_TOP1_LOST]
    return min(accurate, key=lambda each: each.latency_ms, default=None)


def _store(
    run: RunFolder,
    runtime: str,
    content: bytes = b"",
    *,
    failure: str | None = None,
    method: str | None = None,
    trials: tuple[Quantisation, ...] = (),
) -> None:
    with locked(run / LOCK, f"Another process is working on {run.folder}."):
        record = ExportRecord(
            runtime=runtime,
            weights=run.completion().checksums[WEIGHTS],
            checksum=write_atomic(run.export_file(runtime), content) if content else None,
            file_bytes=len(content),
            failure=failure,
            method=method,
            trials=trials,
            int8_share=int8_share(content) if method else None,
        )
        run.write_export(record)
