"""Makes each run's ONNX files, and scores each file itself."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial

import numpy as np
import torch
from torch import Tensor, nn

from cnnvit import stopwatch
from cnnvit.data.dataset import Dataset, is_cached, open_dataset
from cnnvit.data.pixels import normalised, resize
from cnnvit.deploy import script
from cnnvit.deploy.convert import METHODS, Traces, Unconvertible, to_int8, to_onnx
from cnnvit.evaluation.scorer import Scorer, load_model, open_own_split
from cnnvit.evaluation.stages import evaluate
from cnnvit.lock import locked
from cnnvit.metrics import Array, spread
from cnnvit.records.files import checksum, write_atomic
from cnnvit.records.formats import ExportRecord, Trial
from cnnvit.records.run import EXPORT_LOCK, LOCK, WEIGHTS, Run
from cnnvit.study.identity import Job
from cnnvit.study.recipe import Recipe
from cnnvit.study.stages import Stage, export_stages
from cnnvit.training.device import Machine

CALIBRATION_IMAGES, CHECKED_IMAGES = 256, 16
MOST_LOST = 0.01  # of validation top-1
CPU = Machine(torch.device("cpu"), "fp32")


class Exported(nn.Module):
    """An ONNX file where a model is expected. Like `predict`, it takes one image at a time."""

    def __init__(self, content: bytes) -> None:
        super().__init__()
        self.run = script.open_model(content, threads=1)

    def forward(self, images: Tensor) -> Tensor:
        def each(some: Tensor) -> list[Tensor]:
            return [torch.from_numpy(self.run(x[None].contiguous().numpy())) for x in some]

        with ThreadPoolExecutor(threads := torch.get_num_threads()) as pool:
            done = pool.map(each, images.chunk(threads))
        return torch.cat([logits for share in done for logits in share])


def export_runs(runs: list[tuple[Job, Run]]) -> Iterator[str]:
    """Makes and scores what runs of one study lack, and yields how far it is.

    Without the data, it makes only the fp32 files.
    """
    traces: Traces = {}
    for done, (job, run) in enumerate(runs, 1):
        _make_files(job, run, traces)
        yield f"{done} of {len(runs)} runs exported"
    for dataset, study in {job.dataset: job.study for job, _ in runs}.items():
        for runtime in study.evaluation.exports:
            made = [(j, run) for j, run in runs if j.dataset == dataset and run.has_file(runtime)]
            if made and is_cached(dataset.digest, study.recipe):
                stages = export_stages(study, runtime)
                for done, _ in enumerate(evaluate(made, stages, CPU, partial(_load, runtime)), 1):
                    yield f"{dataset.name}: {done} of {len(stages)} evaluations in {runtime}"


def _make_files(job: Job, run: Run, traces: Traces) -> None:
    asked, recipe = job.study.evaluation.exports, job.spec.recipe
    has_data = is_cached(job.dataset.digest, recipe)
    with locked(run / EXPORT_LOCK, f"Another process is exporting {job.title}."):
        if run.lacks_file("onnx"):
            # A user's model may hold what its seed drew outside its weights.
            key = job.spec.id if job.spec.source else job.with_seed(0).spec.id
            try:
                model, inputs = load_model(job, run), real_inputs(job, run.recipe())
                _store(run, "onnx", to_onnx(model, inputs, traces, key))
            except Unconvertible as error:
                _store(run, "onnx", None, failure=f"it cannot be exported to ONNX ({error})")
        if "int8" in asked and has_data and run.lacks_file("int8"):
            _quantise(job, run, open_own_split(job, run))


def real_inputs(job: Job, recipe: Recipe) -> Array:
    """Validation images. Without the data, parts of the two photographs that scikit-learn ships."""
    if is_cached(job.dataset.digest, recipe):
        held = open_dataset(job.dataset, recipe).splits["validation"]
        images = held[spread(len(held), CHECKED_IMAGES)].images
    else:
        from sklearn.datasets import load_sample_images

        halves = [
            half for photo in load_sample_images().images for half in np.array_split(photo, 2)
        ]
        parts = [part for half in halves for part in np.array_split(half, 4, axis=1)]
        images = np.stack([resize(part, recipe.image_size) for part in parts])
    return normalised(images, recipe.mean, recipe.std)


def _load(runtime: str, job: Job, run: Run) -> nn.Module:
    return Exported(run.export_file(runtime).read_bytes())


def _store(
    run: Run,
    runtime: str,
    content: bytes | None,
    failure: str | None = None,
    method: str | None = None,
    trials: tuple[Trial, ...] = (),
) -> None:
    with locked(run / LOCK, f"Another process is working on {run.folder}."):
        record = ExportRecord(
            runtime=runtime,
            weights=run.completion().checksums[WEIGHTS],
            checksum=write_atomic(run.export_file(runtime), content) if content else None,
            file_bytes=len(content or b""),
            failure=failure,
            method=method,
            trials=trials,
        )
        run.write_export(record)


def choose(trials: tuple[Trial, ...]) -> Trial | None:
    """The fastest that loses under a point."""
    good = [trial for trial in trials if round(trial.lost, 9) < MOST_LOST]
    return min(good, key=lambda trial: trial.latency_ms, default=None)


def _quantise(job: Job, run: Run, dataset: Dataset) -> None:
    if (plain := run.export("onnx")) and plain.failure:
        return _store(run, "int8", None, plain.failure)
    recipe, train = run.recipe(), dataset.splits["train"]
    images = train[spread(len(train), CALIBRATION_IMAGES)].images
    inputs = normalised(images, recipe.mean, recipe.std)
    files, reasons = {}, []
    for method in METHODS:
        try:
            files[method] = to_int8(run.export_file("onnx").read_bytes(), method, inputs)
        except Unconvertible as error:
            reasons.append(f"{method} quantisation fails ({error})")
    if (then := run.export("int8")) and checksum(files.get(f"{then.method}", b"")) == then.checksum:
        return _store(run, "int8", files[f"{then.method}"], None, then.method, then.trials)
    for stage in export_stages(job.study, "int8"):  # those of another file
        (run / f"eval/{stage.name}.json").unlink(missing_ok=True)
    trials = tuple(_try(job, run, dataset, files))
    if kept := choose(trials):
        return _store(run, "int8", files[kept.method], None, kept.method, trials)
    reasons += [f"{t.method} int8 loses {100 * t.lost:.1f} points on validation" for t in trials]
    return _store(run, "int8", None, " and ".join(reasons), None, trials)


def _try(job: Job, run: Run, dataset: Dataset, files: dict[str, bytes]) -> Iterator[Trial]:
    table, _ = run.read_stage(Stage(kind="clean"), run.completion().checksums[WEIGHTS])
    plain = table.query("variant == 'base' and split == 'validation'")["rank"] == 1
    validation, settings = dataset.splits["validation"], job.study.evaluation
    threads = settings.timing.threads
    openers = [cache(partial(script.open_model, f, threads, spin=False)) for f in files.values()]
    timings = stopwatch.take_turns(openers, validation.size, warmups=3, repeats=25)
    for (method, content), timing in zip(files.items(), timings, strict=True):
        scorer = Scorer(job, run.recipe(), Exported(content), CPU)
        step, right = settings.batch_size, 0
        for part in (validation[at : at + step] for at in range(0, len(validation), step)):
            right += int((scorer.logits(part.images).argmax(axis=1) == part.labels).sum())
        lost = (int(plain.sum()) - right) / len(validation)
        yield Trial(method=method, lost=lost, latency_ms=np.median(timing["samples_ms"]))
