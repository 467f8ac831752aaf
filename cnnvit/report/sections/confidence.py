"""Whether a model's confidence can be believed, and when it should decline to answer."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import pandas as pd

from cnnvit.analysis.calibration import (
    COVERAGES,
    accuracy_at_coverage,
    answering,
    ece_floor,
    reliability,
)
from cnnvit.analysis.evidence import Evidence
from cnnvit.analysis.findings import Findings
from cnnvit.metrics import Array
from cnnvit.report.blocks import Block, Plot, Table
from cnnvit.report.figures.curves import lines, reliability_diagrams
from cnnvit.report.style import Figure
from cnnvit.report.words import CONDITIONS

SCORES = {"ece": "ECE", "ece_equal_mass": "Equal-mass ECE", "nll": "NLL", "brier": "Brier"}
CASES = {
    "Clean": ("clean", "base"),
    "Clean, temperature-scaled": ("clean", "temperature"),
    "Noisy": ("noise", "base"),
}


def _answers(evidence: Evidence, arch: str, condition: str, variant: str = "base") -> list[Array]:
    """Confidence and correctness on test images, each (seeds, images)."""
    return [evidence.scores(arch, c, condition, "test", variant) for c in ("confidence", "correct")]


def calibration(findings: Findings) -> Iterator[Block]:
    evidence, rows = findings.evidence, []

    def draw() -> Figure:
        bins = {
            label: [reliability(*map(np.ravel, _answers(evidence, arch, c))) for c in CONDITIONS]
            for arch, label in evidence.study.labels.items()
        }
        return reliability_diagrams(bins)

    caption = (
        "Test images of all seeds, in 15 bins of equal width. Below the diagonal a model is "
        "overconfident. Bins with under 0.2% of the images are not drawn."
    )
    yield Plot("reliability", caption, draw)

    for case, key in CASES.items():
        means = {title: findings.by_seed(score, *key).mean() for score, title in SCORES.items()}
        for arch, label in evidence.study.labels.items():
            row = {"Test images": case, "Model": label, **{t: means[t][label] for t in means}}
            row["ECE floor"] = np.mean(list(map(ece_floor, _answers(evidence, arch, *key)[0])))
            fitted = np.mean([run.temperatures["base"] for run in evidence.records[arch]])
            rows.append(row | {"Temperature": fitted if "temperature" in key else np.nan})
    caption = (
        "Means over seeds; lower is better. The floor is the equal-mass ECE that a perfectly "
        "calibrated model would show on this many images. Each run's temperature is fitted on "
        "clean validation images, and stays 1 if it made no mistake there."
    )
    yield Table("calibration", caption, pd.DataFrame(rows), ".4f")


def abstaining(findings: Findings) -> Iterator[Block]:
    evidence, rows = findings.evidence, []
    wanted = evidence.study.evaluation.target_accuracy

    def risk(condition: str, arch: str) -> Array:
        variant = "temperature" if condition == "clean" else "base"
        runs = map(accuracy_at_coverage, *_answers(evidence, arch, condition, variant))
        return 100 - 100 * np.mean(list(runs), axis=0)

    risks = {t: evidence.by_model(partial(risk, c), 100 * COVERAGES) for c, t in CONDITIONS.items()}
    names = "Coverage: images answered (%)", "Risk: answers that are wrong (%)"
    caption = "A model answers only where it is most confident. Test images, means over seeds."
    yield Plot("risk-coverage", caption, lambda: lines(risks, evidence.names, names))

    for run in evidence.all_records:
        threshold, answered, right = answering(run, "temperature", wanted)
        row = {"Model": evidence.label(run.job.arch), "Seed": run.job.seed, "Threshold": threshold}
        rows.append(row | {"Answered (%)": 100 * answered, "Right among those (%)": 100 * right})
    caption = (
        f"For answers that are {100 * wanted:g}% right: the lowest temperature-scaled confidence "
        "that reaches this on validation images, and what it gives on clean test images. A dash "
        "means that no threshold reaches it."
    )
    yield Table("thresholds", caption, pd.DataFrame(rows), ".1f", {"Threshold": ".3f"})
