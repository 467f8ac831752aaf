"""Makes each run's ONNX files, and scores each file itself."""

import hashlib
import timeit
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from cnnvit.data.dataset import Dataset, Split
from cnnvit.data.pixels import normalised, resize
from cnnvit.deploy import script
from cnnvit.deploy.convert import Traces, Unconvertible, converting, to_onnx
from cnnvit.deploy.loss import top1_loss
from cnnvit.deploy.quantise import Quantiser, int8_share
from cnnvit.errors import Refusal
from cnnvit.evaluation.conditions import pieces
from cnnvit.evaluation.evaluate import evaluate
from cnnvit.evaluation.scorer import load_model, open_own_split, open_scorer
from cnnvit.lock import locked
from cnnvit.metrics import Array, spread
from cnnvit.records.files import checksum, write_atomic
from cnnvit.records.formats import MIN_INT8_SHARE, ExportRecord, Quantisation
from cnnvit.records.run import EXPORT_LOCK, LOCK, LOGIT, WEIGHTS, RunFolder
from cnnvit.study.datasets import DataName
from cnnvit.study.identity import Job
from cnnvit.study.recipe import Recipe
from cnnvit.study.schema import EXPORTS
from cnnvit.study.stages import core_stages, export_stages
from cnnvit.training.device import Machine

CALIBRATION_IMAGES = 64
CHECKED_IMAGES = 16
MIN_SPEEDUP = 1.05  # for which a bolder method is tried before a more careful one
TIMED_TURNS = 4
TIMED_CALLS = 5  # in a turn
CPU = Machine(torch.device("cpu"), "fp32")
# The logits that were computed to judge a file: by its checksum, and then by each image's digest.
Answers = dict[str, dict[bytes, Array]]


class Exported(nn.Module):
    """An ONNX file where a model is expected. Like `predict`, it takes one image at a time."""

    def __init__(self, content: bytes, answers: Answers, remembers: bool = False) -> None:
        """It looks each image up in `answers`, and adds to them if it `remembers`."""
        super().__init__()
        self.run = script.open_model(content, threads=1)
        self.known = answers.setdefault(checksum(content), {})
        self.remembers = remembers

    def forward(self, images: Tensor) -> Tensor:
        threads = torch.get_num_threads()
        with ThreadPoolExecutor(threads) as pool:
            return torch.cat(list(pool.map(self._one_by_one, images.chunk(threads))))

    def _one_by_one(self, images: Tensor) -> Tensor:
        logits = [self._logits(image[None].contiguous().numpy()) for image in images]
        return torch.from_numpy(np.concatenate(logits))

    def _logits(self, image: Array) -> Array:
        digest = hashlib.sha256(image.data).digest()
        logits: Array = self.known[digest] if digest in self.known else self.run(image)
        if self.remembers:
            self.known[digest] = logits
        return logits


def export_runs(runs: list[tuple[Job, RunFolder]]) -> Iterator[str]:
    """Makes and scores the files that runs of one study lack, and yields how far it is.

    A run whose images are not here, split as it was trained on them, gets only its fp32 file.
    """
    traces: Traces = {}
    answers: Answers = {}
    with_images: dict[DataName, list[tuple[Job, RunFolder]]] = defaultdict(list)
    for done, (job, run) in enumerate(runs, 1):
        dataset = _own_dataset(job, run)
        with locked(run / EXPORT_LOCK, f"Another process is exporting {job.title}."):
            if run.lacks_file("onnx"):
                _make_fp32(job, run, dataset, traces)
            if dataset and "int8" in job.study.exports_of(job.arch) and run.lacks_file("int8"):
                _make_int8(job, run, dataset, answers)
        if dataset:
            with_images[job.dataset].append((job, run))
        yield f"{done} of {len(runs)} runs exported"
    for same_data in with_images.values():
        yield from _score_files(same_data, answers)


def _own_dataset(job: Job, run: RunFolder) -> Dataset | None:
    try:
        return open_own_split(job, run)
    except Refusal:
        return None


def _score_files(runs: list[tuple[Job, RunFolder]], answers: Answers) -> Iterator[str]:
    first_job, _ = runs[0]
    for runtime in EXPORTS:
        asked = [(job, run) for job, run in runs if runtime in job.study.exports_of(job.arch)]
        with_file = [(job, run) for job, run in asked if run.has_file(runtime)]
        if not with_file:
            continue
        stages = export_stages(first_job.study, runtime)
        finished = evaluate(with_file, stages, CPU, partial(_load, runtime, answers))
        for done, _ in enumerate(finished, 1):
            yield f"{first_job.dataset.name}: {done} of {len(stages)} evaluations in {runtime}"


def _load(runtime: str, answers: Answers, job: Job, run: RunFolder) -> nn.Module:
    return Exported(run.export_file(runtime).read_bytes(), answers)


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


def _make_int8(job: Job, run: RunFolder, dataset: Dataset, answers: Answers) -> None:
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
    if not files:
        _store(run, "int8", failure=" and ".join(reasons))
        return

    validation = dataset.splits["validation"]
    before = _fp32_logits(job, run, validation, answers)
    image = _sample(validation, 1, run.recipe())
    latencies_ms = _latencies_ms(files, image, job.study.evaluation.timing.threads)
    trials = []
    for method in worth_trying(latencies_ms):
        after = _held_out_logits(job, run, files[method], validation, answers)
        loss = top1_loss(before, after, validation.labels, run.completion().log_prior)
        trial = Quantisation(
            method=method,
            lost=loss.counted,
            expected_lost=loss.expected,
            latency_ms=latencies_ms[method],
        )
        trials.append(trial)
        if loss.is_small:
            _store(run, "int8", files[method], method=method, trials=tuple(trials))
            return
    failure = (
        f"even {method} int8 loses {100 * loss.counted:.1f} points on validation images, "
        f"and is expected to lose {100 * loss.expected:.1f} on others"
    )
    _store(run, "int8", failure=failure, trials=tuple(trials))


def _quantise(run: RunFolder, dataset: Dataset) -> tuple[dict[str, bytes], list[str]]:
    """Each method's int8 file, boldest first, and the reasons why the other methods give none."""
    inputs = _sample(dataset.splits["train"], CALIBRATION_IMAGES, run.recipe())
    try:
        with converting():
            quantiser = Quantiser(run.export_file("onnx").read_bytes(), inputs)
    except Unconvertible as error:
        return {}, [f"quantisation fails ({error})"]
    files, reasons = {}, []
    for method in quantiser.methods:
        try:
            with converting():
                content = quantiser.make(method)
                script.open_model(content, threads=1)(inputs[:1])
        except Unconvertible as error:
            reasons.append(f"{method} quantisation fails ({error})")
            continue
        share = int8_share(content)
        if share >= MIN_INT8_SHARE:
            files[method] = content
        else:
            reasons.append(f"{method} quantisation makes only {share:.0%} of the weights 8-bit")
    return files, reasons


def _latencies_ms(files: dict[str, bytes], image: Array, threads: int) -> dict[str, float]:
    """The files take turns, and each gets the median of its best turn."""
    models = {name: script.open_model(file, threads, spin=False) for name, file in files.items()}
    best = dict.fromkeys(models, np.inf)
    for _ in range(TIMED_TURNS):
        for method, model in models.items():
            seconds = timeit.repeat(partial(model, image), number=1, repeat=TIMED_CALLS)
            best[method] = min(best[method], 1e3 * float(np.median(seconds)))
    return best


def worth_trying(latencies_ms: dict[str, float]) -> list[str]:
    """Of methods from the boldest to the most careful, those that beat all later ones for speed."""
    methods: list[str] = []
    for method in reversed(latencies_ms):
        if not methods or MIN_SPEEDUP * latencies_ms[method] < latencies_ms[methods[-1]]:
            methods.append(method)
    return methods[::-1]


def _fp32_logits(job: Job, run: RunFolder, validation: Split, answers: Answers) -> Array:
    """Held out, for the validation images. Some studies have stored them."""
    clean = core_stages(job.study)[0]
    if clean.logits:
        scores, _ = run.read_scores(clean, run.completion().checksums[WEIGHTS])
        columns = scores["base", "validation", "clean"]
        return np.stack([columns[f"{LOGIT}{label}"] for label in range(job.dataset.classes)], 1)
    return _held_out_logits(job, run, run.export_file("onnx").read_bytes(), validation, answers)


def _held_out_logits(
    job: Job, run: RunFolder, content: bytes, validation: Split, answers: Answers
) -> Array:
    scorer = open_scorer(job, run, CPU, lambda *_: Exported(content, answers, remembers=True))
    logits = np.concatenate([scorer.logits(piece.images) for piece in pieces(validation)])
    return scorer.held_out(logits, "validation", np.arange(len(validation)))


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
