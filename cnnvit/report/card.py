"""The model card of one exported file."""

import numpy as np
import pandas as pd

from cnnvit import metrics
from cnnvit.analysis.calibration import answering
from cnnvit.analysis.evidence import Evidence, Record
from cnnvit.analysis.findings import Findings
from cnnvit.analysis.results import summarise, timing_table
from cnnvit.report.blocks import Table, markdown_text
from cnnvit.report.verdict import recommendation
from cnnvit.report.words import RUNTIMES, against_guessing
from cnnvit.stopwatch import BATCH
from cnnvit.study.datasets import CREDITS
from cnnvit.study.stages import scaled_variant

SPEED = {
    **{"hardware": "Hardware", "threads": "Threads", "p50_ms": "p50 (ms)", "p95_ms": "p95 (ms)"},
    **{"images_per_second": f"Images a second, batch {BATCH}", "memory_mib": "Peak memory (MiB)"},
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


def model_card(evidence: Evidence, record: Record, runtime: str) -> str:
    study, job, export = evidence.study, record.job, record.exports[runtime]
    data, done = evidence.data, record.completion
    how = f"{RUNTIMES[runtime]}{f' ({export.method})' * bool(export.method)}"
    about = (
        f"Run {done.id} of the study {study.name}: seed {job.seed}, epoch {done.best_epoch}, "
        f"trained on {data.counts['train']:,} images of {data.name} in {len(data.classes)} "
        f"classes. It has {done.params:,} parameters, and the file, for {how}, is "
        f"{export.file_bytes / 2**20:.2f} MiB. {CREDITS.get(data.name, '')}"
    )
    if job.spec.weights:
        about += f" It started from the weights {job.spec.weights}, whose licence applies"
        about += f" ({licence})." if (licence := study.models[job.arch].licence) else "."
    parts = [
        f"# {markdown_text(f'{evidence.label(job.arch)} on {data.name}')}",
        markdown_text(about),
        *([f"> {markdown_text(study.note)}"] if study.note else []),
        "## The study's verdict",
        *map(markdown_text, _verdict(evidence, job.arch)),
        "## Use",
        USE.format(size=study.recipe.image_size),
        "## Measured results",
        f"On {data.counts['test']:,} test images, for this one run. "
        + against_guessing(evidence.labels["test", "clean"]),
        _accuracy(evidence, record, runtime),
        _threshold(evidence, record, runtime),
        *_speed(evidence, record, runtime),
        "## Limits",
        "It names one of its classes for any image, even one of something else. The results and "
        "the confidence hold only for images like those it was tested on.",
    ]
    return "\n\n".join(part.strip() for part in parts) + "\n"


def _verdict(evidence: Evidence, arch: str) -> list[str]:
    chosen, told = recommendation(Findings(evidence))
    other = f"This file is {evidence.label(arch)}, which is not the study's choice."
    return [*[other] * (arch != chosen), *told]


def _accuracy(evidence: Evidence, record: Record, runtime: str) -> str:
    labels, classes = evidence.labels["test", "clean"], evidence.dataset.classes
    sigma, baseline, table = evidence.study.evaluation.noise_sigma, evidence.majority_share, {}
    for title, variant in (("This file", runtime), ("PyTorch", "base")):
        scaled = record.scores[scaled_variant(variant), "test", "clean"]
        figures = summarise(scaled, labels, classes)
        recall = metrics.class_accuracy(labels, scaled["correct"], classes)
        noisy = record.scores[variant, "test", "noise"]["correct"].mean()
        uneven = {
            "Top-1 of the majority baseline": f"{baseline or 0:.2%}",
            "Balanced top-1": f"{figures['balanced_top1']:.2%}",
        }
        table[title] = {
            "Top-1": f"{figures['top1']:.2%}",
            **(uneven if baseline else {}),
            "Macro F1": f"{figures['macro_f1']:.2%}",
            "Recall of the worst class": f"{np.nanmin(recall):.2%}",
            f"Top-1 under noise of σ = {sigma:g}": f"{noisy:.2%}",
            "Calibration error (ECE), with the temperature": f"{figures['ece']:.4f}",
        }
    return str(Table("", "", pd.DataFrame(table).rename_axis("Measure")))


def _threshold(evidence: Evidence, record: Record, runtime: str) -> str:
    target = evidence.study.evaluation.target_accuracy
    least, answered, right = answering(record, scaled_variant(runtime), target)
    if not answered:
        return f"No confidence threshold gives {target:.0%} accuracy."
    return (
        f"A confidence of at least {least:.3f} was chosen on validation images for {target:.0%} "
        f"accuracy. It answers {answered:.1%} of the test images, {right:.1%} of them rightly."
    )


def _speed(evidence: Evidence, record: Record, runtime: str) -> list[str]:
    table, own = timing_table(evidence), [record.job.arch, record.job.seed, runtime]
    table = table[(table[["arch", "seed", "runtime"]] == own).all(axis=1)]
    return (
        [str(Table("", "", table[list(SPEED)].rename(columns=SPEED), ",.0f"))] if len(table) else []
    )
