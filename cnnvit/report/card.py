"""The model card of one exported file."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from cnnvit import metrics
from cnnvit.analysis.calibration import threshold_for
from cnnvit.analysis.results import summarise, timing_table
from cnnvit.analysis.runs import ScoredRun, StudyRuns
from cnnvit.analysis.tables import RUNTIMES
from cnnvit.report.answer import recommendation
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
python predict.py IMAGE_OR_FOLDER...    # add --json for JSON
```

`model.onnx` maps `images`, (batch, 3, {size}, {size}) float32, to `logits`. Turn an image upright,
convert it to RGB, resize it bicubically to that square without cropping, divide by 255, subtract
`mean` and divide by `std`. The answer is the largest logit. Its confidence is from the softmax of
`logits / temperature + log_prior`. Those values and the class names are in `model.json`. For
transparency and grey of over 8 bits, follow `decode` in `predict.py`."""
LIMITS = (
    "It names one of its classes for any image, even one of something else. The results and the "
    "confidence hold only for images like those it was tested on."
)


def model_card(runs: StudyRuns, run: ScoredRun, runtime: str) -> str:
    study, arch = runs.study, run.job.arch
    chosen, verdict = recommendation(runs)
    if arch != chosen:
        verdict.insert(0, f"This file is {runs.label(arch)}, which is not the study's choice.")

    parts = [f"# {markdown_text(f'{runs.label(arch)} on {runs.data.name}')}"]
    parts.append(markdown_text(_about(runs, run, runtime)))
    if study.note:
        parts.append(f"> {markdown_text(study.note)}")
    parts += ["## The study's verdict", *map(markdown_text, verdict)]
    parts += ["## Use", USE.format(size=run.job.spec.recipe.image_size)]
    parts += ["## Measured results", *_results(runs, run, runtime), *_speed(runs, run, runtime)]
    parts += ["## Licence", markdown_text(" ".join(_licence(runs, run)))]
    parts += ["## Limits", LIMITS]
    return "\n\n".join(part.strip() for part in parts) + "\n"


def _about(runs: StudyRuns, run: ScoredRun, runtime: str) -> str:
    data, done, export = runs.data, run.completion, run.exports[runtime]
    how = f"{RUNTIMES[runtime]} ({export.method})" if export.method else RUNTIMES[runtime]
    return (
        f"Run {done.id} of the study {runs.study.name}: seed {run.job.seed}, epoch "
        f"{done.best_epoch}, trained on {data.counts['train']:,} images of {data.name} in "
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
    yield "The terms of the images that it was trained on here may apply too."


def _results(runs: StudyRuns, run: ScoredRun, runtime: str) -> Iterator[str]:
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

    scaled = scaled_variant(runtime if is_scored else "base")
    held, test = (pd.DataFrame(run.scores[scaled, s, "clean"]) for s in ("validation", "test"))
    target = runs.study.evaluation.target_accuracy or 0.9
    least = threshold_for(held, target)
    answered = test[test["confidence"] >= least]
    if answered.empty:
        yield f"No confidence threshold gives {target:.0%} accuracy."
        return
    yield (
        f"A confidence of at least {least:.3f} was chosen on validation images for {target:.0%} "
        f"accuracy. It answers {len(answered) / len(test):.1%} of the test images, "
        f"{answered['correct'].mean():.1%} of them rightly."
    )


def _figures(runs: StudyRuns, run: ScoredRun, variant: str) -> dict[str, str]:
    labels, classes = runs.labels["test", "clean"], runs.dataset.classes
    scaled = run.scores[scaled_variant(variant), "test", "clean"]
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
