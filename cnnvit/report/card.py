"""The model card of one exported file."""

import math
from collections.abc import Iterator

import numpy as np
import pandas as pd

from cnnvit import metrics
from cnnvit.analysis.inspection import rate_of
from cnnvit.analysis.results import summarise, timing_table
from cnnvit.analysis.runs import ScoredRun, StudyRuns
from cnnvit.analysis.statuses import NEVER, Refusals, Statuses, statuses_of
from cnnvit.analysis.tables import RUNTIMES
from cnnvit.errors import counted
from cnnvit.report.answer import describe_inspection, recommendation
from cnnvit.report.display import Table, flat, markdown_text
from cnnvit.stopwatch import BATCH
from cnnvit.study.datasets import CREDITS
from cnnvit.study.stages import scaled_variant
from cnnvit.study.values import is_file

SPEED = {
    "hardware": "Hardware",
    "threads": "Threads",
    "p50_ms": "p50 (ms)",
    "p95_ms": "p95 (ms)",
    "images_per_second": f"Images a second, batch {BATCH}",
    "memory_mib": "Peak memory (MiB)",
}
USE = """\
```sh
pip install onnxruntime numpy pillow
python predict.py IMAGE_OR_FOLDER...    # also --json, --csv and --heatmaps DIR
```

```python
from predict import Classifier  # the file in this folder

classifier = Classifier("THIS_FOLDER")  # once; threads may share it
(answer,) = classifier.predict(["photo.jpg"])  # paths, bytes, PIL images or arrays
print(answer["label"], answer["confidence"], answer["status"], answer["probabilities"])
```

`model.onnx` maps `images`, (batch, 3, {size}, {size}) float32, to `logits`. Turn an image upright,
convert it to RGB, resize it bicubically to that square without cropping, divide by 255, subtract
`mean` and divide by `std`. The probabilities are the softmax of `(logits + offsets) / temperature`,
and the label is the likeliest class. Those values and the class names are in `model.json`. For the
status, for transparency and for grey of over 8 bits, follow `Classifier` in `predict.py`."""
LIMITS = (
    "The label is always one of its classes, even for an image of something else, so read the "
    "status too. The rates hold only for images like those it was tested on, with the classes "
    "about as frequent. Check them on new images from time to time, with `cnnvit score`."
)


def model_card(
    runs: StudyRuns, run: ScoredRun, runtime: str, refusals: Refusals | None = None
) -> str:
    statuses = statuses_of(runs, run, runtime)
    study, arch = runs.study, run.job.arch
    # A card is passed on with its model, so its commands name none of this machine's folders.
    public = runs.changed(study=study.model_copy(update={"is_public": True}))
    _, verdict = recommendation(public, arch)

    parts = [f"# {markdown_text(f'{runs.label(arch)} on {runs.data.name}')}"]
    parts.append(markdown_text(_about(runs, run, runtime)))
    if study.note:
        parts.append(f"> {markdown_text(study.note)}")
    parts += ["## The study's verdict", *map(markdown_text, verdict)]
    parts += ["## Use", USE.format(size=run.job.spec.recipe.image_size)]
    parts += ["## When to trust an answer", *_statuses(run, statuses, refusals)]
    parts += ["## Measured results", *_results(runs, run, runtime, statuses)]
    parts += _speed(runs, run, runtime)
    parts += ["## Licence", markdown_text(" ".join(_licence(runs, run)))]
    parts += ["## Limits", LIMITS]
    return "\n\n".join(part.strip() for part in parts) + "\n"


def promises(statuses: Statuses, refusals: Refusals | None) -> Iterator[str]:
    """A paragraph for each limit, with what it did on the test images."""
    if statuses.inspection:
        yield " ".join(describe_inspection(statuses.inspection))
    yield " ".join(_unsure(statuses))
    yield " ".join(_unfamiliar(refusals))


def _unsure(statuses: Statuses) -> Iterator[str]:
    sure, test = statuses.sure, statuses.test
    if sure is None or test is None:
        yield "No answer is marked unsure, because that needs the images and they were not used."
        return
    held_out = counted(statuses.held_out_images, "held-out image")
    provable = math.ceil(1000 * sure.error_rate - 1e-9) / 1000
    if statuses.min_confidence == NEVER:
        yield (
            f"Every answer is marked unsure: {held_out} are too few, or the model is too often "
            f"wrong, to promise the {1 - sure.wanted:.1%} that evaluation.target_accuracy asks "
            f"for. The most that can be promised is {1 - provable:.1%}. Add images, or lower or "
            "remove that key, and run and export the study again."
        )
        return
    yield f"An answer is unsure if its confidence is under {sure.confidence:.3f}."
    if not sure.is_as_wanted:
        yield f"{held_out} are too few to promise half the model's own rate of errors."
    yield (
        f"Under {provable:.1%} of the ok answers are wrong, with 95% confidence, judging by "
        f"{held_out}."
    )
    is_sure = test["confidence"] >= statuses.min_confidence
    yield f"Of the test images, {1 - is_sure.mean():.1%} are unsure."
    if is_sure.any():
        wrong = rate_of(~test["correct"][is_sure].to_numpy(), test["group"][is_sure].to_numpy())
        yield f"Of the others, {wrong} are wrong, against {1 - test['correct'].mean():.1%} of all."


def _unfamiliar(refusals: Refusals | None) -> Iterator[str]:
    if refusals is None:
        yield (
            "No answer is marked unfamiliar, because that needs the training images and they were "
            "not used. To get it, export this one model where its images are."
        )
        return
    yield (
        "An image is unfamiliar if it is unlike the training images. That turns away "
        f"{refusals.own} of the test images."
    )
    if refusals.unseen_classes:
        caught = np.mean(list(refusals.unseen_classes.values()))
        yield (
            f"It catches {caught:.0%} of a new class of the same kind, as measured by leaving out "
            f"each of {len(refusals.unseen_classes)} classes in turn."
        )


def _statuses(run: ScoredRun, statuses: Statuses, refusals: Refusals | None) -> Iterator[str]:
    yield from map(markdown_text, promises(statuses, refusals))
    if refusals and refusals.unseen_classes:
        if run.job.spec.head != "frozen":
            yield "The network itself was trained on those classes, so expect less on a new one."
        caught = {name: f"{share:.0%}" for name, share in refusals.unseen_classes.items()}
        yield str(Table(pd.DataFrame(caught.items(), columns=["Class left out", "Caught"])))
    if run.completion.log_prior:
        yield (
            "The probabilities treat all classes as equally common, as the label does. For "
            "probabilities at the training images' frequencies, multiply by `exp(log_prior)` from "
            "`model.json`, and scale them to sum to 1."
        )
    if statuses.inspection:
        yield "The probability of the normal class is scaled so that it leads when an image passes."


def _about(runs: StudyRuns, run: ScoredRun, runtime: str) -> str:
    data, done, export = runs.data, run.completion, run.exports[runtime]
    how = f"{RUNTIMES[runtime]} ({export.method})" if export.method else RUNTIMES[runtime]
    learnt = data.counts["train"] + (data.counts["validation"] if run.folds else 0)
    return (
        f"Run {done.id} of the study {runs.study.name}: seed {run.job.seed}, epoch "
        f"{done.best_epoch}, trained on {learnt:,} images of {data.name} in "
        f"{len(data.classes)} classes. It has {done.params:,} parameters, and the file, for {how}, "
        f"is {export.file_bytes / 2**20:.2f} MiB. {CREDITS.get(data.name, '')}"
    )


def _licence(runs: StudyRuns, run: ScoredRun) -> Iterator[str]:
    spec, entry = run.job.spec, runs.study.models[run.job.arch]
    if not spec.weights:
        yield "It was trained from random weights."
    else:
        yield f"It started from the weights {spec.weights} of {spec.model}."
        if entry.licence:
            yield f"The study gives their licence as {entry.licence}."
        else:
            yield "The study does not give their licence, so look it up where they came from."
        if entry.weights and not is_file(entry.weights):
            yield (
                "That licence may not be all. Most published weights were trained on ImageNet, "
                "whose terms allow only non-commercial research and education, and timm says to "
                "assume that a data set's terms apply to weights trained on it. Check what these "
                "were trained on before any commercial use."
            )
    if entry.teacher:
        teacher = entry.teacher
        yield (
            f"It was taught by {teacher.label or teacher.model}, whose licence the study "
            + (f"gives as {teacher.licence}." if teacher.licence else "does not give.")
        )
    yield "The terms of the images that it was trained on here may apply too."


def _results(runs: StudyRuns, run: ScoredRun, runtime: str, statuses: Statuses) -> Iterator[str]:
    is_scored = (runtime, "test", "clean") in run.scores
    variants = {"This file": runtime, "PyTorch": "base"} if is_scored else {"PyTorch": "base"}
    yield f"On {runs.data.counts['test']:,} test images, for this one run."
    if not is_scored:
        yield (
            "This file itself was not scored, because the images were not at hand when it was "
            "made. These are the figures of the same weights in PyTorch."
        )
    table = pd.DataFrame({title: _figures(runs, run, own) for title, own in variants.items()})
    yield str(Table(flat(table.rename_axis("Measure"))))
    if statuses.inspection and runs.has_noise:
        yield "The figure under noise is without the threshold for the normal class."
    if run.completion.log_prior and not statuses.inspection:
        yield "That calibration error is of the probabilities at the classes' real frequencies."


def _figures(runs: StudyRuns, run: ScoredRun, variant: str) -> dict[str, str]:
    labels, classes = runs.labels["test", "clean"], runs.dataset.classes
    scaled = run.scores[scaled_variant(variant), "test", "clean"]
    exported = statuses_of(runs, run, variant).test if runs.study.selection.normal else None
    if exported is not None:  # its threshold changes labels
        scaled = {str(name): column.to_numpy() for name, column in exported.items()}
    figures = summarise(scaled, labels, classes)
    shares = {"Top-1": figures["top1"]}
    if runs.majority_share:
        shares["Top-1 of the majority baseline"] = runs.majority_share
        shares["Balanced top-1"] = figures["balanced_top1"]
    others = scaled["correct"][runs.unrelated()]
    if 0 < len(others) < len(labels):
        shares[f"Top-1 on the {len(others):,} without a relative in training"] = others.mean()
    shares["Macro F1"] = figures["macro_f1"]
    recall = metrics.class_accuracy(labels, scaled["correct"], classes)
    shares["Recall of the worst class"] = np.nanmin(recall)
    if runs.has_noise:
        noisy = run.scores[variant, "test", "noise"]["correct"].mean()
        shares[f"Top-1 under noise of σ = {runs.study.evaluation.noise_sigma:g}"] = noisy
    written = {name: f"{share:.2%}" for name, share in shares.items()}
    return written | {"Calibration error (ECE), with the temperature": f"{figures['ece']:.4f}"}


def _speed(runs: StudyRuns, run: ScoredRun, runtime: str) -> Iterator[str]:
    table, own = timing_table(runs), [run.job.arch, run.job.seed, runtime]
    table = table[(table[["arch", "seed", "runtime"]] == own).all(axis=1)]
    if len(table):
        table = flat(table[list(SPEED)].rename(columns=SPEED))
        yield str(Table(table, floats=",.0f", formats={"p50 (ms)": ".3f", "p95 (ms)": ".3f"}))
