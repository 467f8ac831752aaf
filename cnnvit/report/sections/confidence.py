"""Whether a model's confidence can be believed, and when it should decline to answer."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from cnnvit.analysis.calibration import accuracy_at_coverage, ece_floor, reliability, threshold_for
from cnnvit.analysis.evidence import Evidence
from cnnvit.analysis.findings import Findings
from cnnvit.metrics import Array
from cnnvit.report.blocks import Block, Plot, Table
from cnnvit.report.figures.curves import lines
from cnnvit.report.figures.reliability import reliability_diagrams
from cnnvit.report.words import CONDITIONS

SCORES = {"ece": "ECE", "ece_equal_mass": "Equal-mass ECE", "nll": "NLL", "brier": "Brier"}
CASES = {
    "Clean": ("clean", "base"),
    "Clean, temperature-scaled": ("clean", "temperature"),
    "Noisy": ("noise", "base"),
}
COVERAGES = np.arange(2, 101) / 100


def _answers(
    evidence: Evidence, arch: str, condition: str, split: str = "test", variant: str = "base"
) -> tuple[Array, Array]:
    """Confidence and correctness, each (seeds, images)."""
    key = condition, split, variant
    return evidence.scores(arch, "confidence", *key), evidence.scores(arch, "correct", *key)


def calibration(findings: Findings) -> Iterator[Block]:
    evidence, rows = findings.evidence, []
    bins = {
        evidence.label(arch): {
            condition: reliability(*map(np.ravel, _answers(evidence, arch, condition)))
            for condition in CONDITIONS
        }
        for arch in evidence.archs
    }
    caption = (
        "Test images of all seeds, in 15 bins of equal width. Below the diagonal a model is "
        "overconfident. Bins with under 0.2% of the images are not drawn."
    )
    yield Plot("reliability", caption, reliability_diagrams(bins))

    for case, (condition, variant) in CASES.items():
        means = [findings.by_seed(score, condition, variant).mean() for score in SCORES]
        for arch, label in zip(evidence.archs, evidence.names, strict=True):
            confidence, _ = _answers(evidence, arch, condition, "test", variant)
            floor = np.mean([ece_floor(run) for run in confidence])
            fitted = np.mean([run.temperatures["base"] for run in evidence.records[arch]])
            temperature = fitted if variant == "temperature" else None
            rows.append([case, label, *(mean[label] for mean in means), floor, temperature])
    numbers = [*SCORES.values(), "ECE floor", "Temperature"]
    caption = (
        "Means over seeds; lower is better. The floor is the equal-mass ECE that a perfectly "
        "calibrated model would show on this many images. Each run's temperature is fitted on "
        "clean validation images, and stays 1 if it made no mistake there."
    )
    table = pd.DataFrame(rows, columns=["Test images", "Model", *numbers])
    yield Table("calibration", caption, table, dict.fromkeys(numbers, ".4f"))


def abstaining(findings: Findings) -> Iterator[Block]:
    evidence, rows = findings.evidence, []
    wanted = evidence.study.evaluation.target_accuracy

    def risk(arch: str, condition: str) -> Array:
        variant = "temperature" if condition == "clean" else "base"
        runs = zip(*_answers(evidence, arch, condition, "test", variant), strict=True)
        return 100 - 100 * np.mean([accuracy_at_coverage(*run, COVERAGES) for run in runs], axis=0)

    risks = {
        title: pd.DataFrame(
            {evidence.label(arch): risk(arch, condition) for arch in evidence.archs},
            index=100 * COVERAGES,
        )
        for condition, title in CONDITIONS.items()
    }
    names = ("Coverage: images answered (%)", "Risk: answers that are wrong (%)")
    caption = "A model answers only where it is most confident. Test images, means over seeds."
    yield Plot("risk-coverage", caption, lines(risks, evidence.names, names))

    for arch in evidence.archs:
        fitted, tested = (
            zip(*_answers(evidence, arch, "clean", split, "temperature"), strict=True)
            for split in ("validation", "test")
        )
        for seed, held_out, (sure, right) in zip(evidence.study.seeds, fitted, tested, strict=True):
            threshold = threshold_for(*held_out, wanted)
            answered = right[sure >= (np.inf if threshold is None else threshold)]
            reached = 100 * answered.mean() if len(answered) else None
            coverage = 100 * len(answered) / len(right)
            rows.append([evidence.label(arch), seed, threshold, coverage, reached])
    formats = {
        "Seed": "d",
        "Threshold": ".3f",
        "Answered (%)": ".1f",
        "Right among those (%)": ".1f",
    }
    caption = (
        f"For answers that are {100 * wanted:g}% right: the lowest temperature-scaled confidence "
        "that reaches this on validation images, and what it gives on clean test images. A dash "
        "means that no threshold reaches it."
    )
    yield Table("thresholds", caption, pd.DataFrame(rows, columns=["Model", *formats]), formats)
