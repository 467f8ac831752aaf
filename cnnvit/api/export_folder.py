"""The files of one export: the network, its limits, its script and its card."""

import inspect
import io
import json
import re
from dataclasses import replace
from importlib import import_module
from pathlib import Path

import numpy as np

from cnnvit.analysis.inspection import rate_of
from cnnvit.analysis.runs import ScoredRun, StudyRuns
from cnnvit.analysis.statuses import Refusals, Statuses, statuses_of
from cnnvit.data.dataset import Dataset
from cnnvit.data.pixels import READING
from cnnvit.deploy import script
from cnnvit.deploy.classifier import ABOUT, EXPORT_FORMAT, MODEL, SCRIPT, TRAINING
from cnnvit.records.files import checksum
from cnnvit.report.card import model_card, promises
from cnnvit.study.datasets import NAMES
from cnnvit.training.remembering import image_keys

CARD = "README.md"
OWN_IMPORT = re.compile(r"^from (cnnvit\S+) import (?:\([^)]*\)|.*)$", re.MULTILINE)


def write_folder(
    folder: Path, runs: StudyRuns, run: ScoredRun, runtime: str, dataset: Dataset | None
) -> list[str]:
    """Returns what its statuses promise. Without the images, no answer is `unfamiliar`."""
    files = {MODEL: runs.store.find(run.job).export_file(runtime).read_bytes()}
    limits: dict[str, float] = {}
    refusals = None
    if dataset:
        files, limits, refusals, run = _with_images(files[MODEL], runs, run, runtime, dataset)
    statuses = statuses_of(runs, run, runtime)

    about = _about(runs, run, runtime, statuses) | {"familiar": limits}
    about["sha256"] = checksum(files[MODEL])
    if TRAINING in files:
        about["training_sha256"] = checksum(files[TRAINING])
    files[ABOUT] = json.dumps(about, indent=1, ensure_ascii=False).encode() + b"\n"
    files[SCRIPT] = standalone_script()
    files[CARD] = model_card(runs, run, runtime, refusals).encode()
    folder.mkdir(exist_ok=True)
    for name, content in files.items():
        (folder / name).write_bytes(content)
    return list(promises(statuses, refusals))


def _with_images(
    content: bytes, runs: StudyRuns, run: ScoredRun, runtime: str, dataset: Dataset
) -> tuple[dict[str, bytes], dict[str, float], Refusals, ScoredRun]:
    """The files, the limits of `unfamiliar` and their results, and the run with its logits."""
    from cnnvit.deploy import familiarity  # ONNX takes seconds to import

    content = familiarity.with_features(content)
    recipe = runs.store.find(run.job).recipe()
    train = familiarity.see(content, familiarity.training_sample(dataset["train"]), recipe)
    validation = familiarity.see(content, dataset["validation"], recipe)
    test = familiarity.see(content, dataset["test"], recipe)
    unrelated = validation
    if not runs.judged("validation").all():  # relatives of training images would set it too tight
        unrelated = familiarity.see(
            content, dataset["validation"][runs.judged("validation")], recipe
        )
    fitted = familiarity.fit_familiarity(train, unrelated)

    groups = runs.units("test")
    own = rate_of(fitted.refuses(test), np.arange(len(test.labels)) if groups is None else groups)
    caught = familiarity.unseen_classes_caught(train, validation)
    refusals = Refusals(own, {runs.data.classes[label]: share for label, share in caught.items()})

    variant = "base" if runtime == "onnx" else runtime
    # A frozen model's head has learnt from the validation images, which the offsets undo.
    held_out = validation.logits + run.folds.offsets if run.folds else validation.logits
    computed = {(variant, "validation"): held_out, (variant, "test"): test.logits}
    run = replace(run, logits=computed | run.logits)

    related = dataset["test"][~runs.unrelated("test")]  # as good as seen
    seen = [dataset["train"], dataset["validation"], related]
    keys = np.concatenate([image_keys(split) for split in seen])
    stored = io.BytesIO()
    np.savez(stored, allow_pickle=False, image_keys=np.unique(keys), **fitted.statistics)
    return {MODEL: content, TRAINING: stored.getvalue()}, fitted.limits, refusals, run


def standalone_script() -> bytes:
    """The script, with the source of each module of cnnvit in place of its first import."""
    written = set()

    def source(found: re.Match[str]) -> str:
        if found[1] in written:
            return ""
        written.add(found[1])
        return OWN_IMPORT.sub(source, inspect.getsource(import_module(found[1]))) + "\n"

    return OWN_IMPORT.sub(source, inspect.getsource(script)).encode()


def _about(runs: StudyRuns, run: ScoredRun, runtime: str, statuses: Statuses) -> dict[str, object]:
    job, done = run.job, run.completion
    recipe = job.spec.recipe.fed(done.normalisation)
    steps = recipe.model_dump(include={"image_size", "mean", "std"})
    # Built-in data reads the same either way, so its models get today's conversion.
    steps["reading"] = READING if job.dataset.name in NAMES else done.data.reading
    steps["depth"] = done.data.depth
    return {
        "format": EXPORT_FORMAT,
        "study": runs.study.name,
        "arch": job.arch,
        "seed": job.seed,
        "run": job.spec.id,
        "runtime": runtime,
        "recorded_sha256": run.exports[runtime].checksum,  # before it got its second output
        "preprocessing": steps,
        "classes": runs.data.classes,
        "normal": runs.study.selection.normal,
        "temperature": statuses.temperature,
        "offsets": statuses.offsets,
        "log_prior": done.log_prior or 0,
        "min_confidence": statuses.min_confidence,
        "timing": runs.study.evaluation.timing.model_dump(),
    }
